"""The first page of a HumanCLAW report: scores, failures, body, cost, time and health."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from clawfleet.analysis.arms import load_arms
from clawfleet.analysis.base import scene_of
from clawfleet.analysis.causes import CAUSES, RECONSTRUCTION, read_trail
from clawfleet.analysis.episodes import (
    analyse,
    analysis_notes,
    breakdown,
    cause_counts,
)
from clawfleet.analysis.humanclaw import (
    PAPER_SCORES,
    SUCCESS,
    TABLES,
    TASK_SUCCESS,
    TASK_SUCCESS_TITLE,
    extreme_cells,
    rate_intervals,
    summary_cell,
)
from clawfleet.analysis.measures import ratio_intervals
from clawfleet.analysis.protocols import protocol_name, protocol_sentence
from clawfleet.analysis.report.content import (
    Bar,
    Bars,
    Block,
    Cell,
    Label,
    Notes,
    ReportContent,
    Section,
    StackedBars,
    Table,
    TableRow,
    Term,
)
from clawfleet.analysis.report.humanclaw_list import (
    AGAINST,
    HEADLINE,
    HEALTH_COUNTS,
    TOOL_COUNTS,
    AnalysedRun,
    episode_listing,
)
from clawfleet.analysis.report.humanclaw_viewer import BODY_PARTS
from clawfleet.analysis.report.meanings import CAUSE_NAMES, HUMANCLAW_MEANINGS
from clawfleet.analysis.report.runs import common_sections, report_runs, report_warnings
from clawfleet.analysis.statistics import ONE_SCENE, Interval, rate_interval
from clawfleet.engine.agent.actions import DeclaredAction
from clawfleet.engine.metrics.score import BODY_GROUPS
from clawfleet.engine.motion.manifest import MAX_SKILLS
from clawfleet.engine.motion.skills import parse_declaration
from clawfleet.engine.store.journal import journal_path
from clawfleet.engine.store.manifest import MANIFEST_FILE, read_manifest
from clawfleet.engine.store.rollout import rollout_path
from clawfleet.utils.markup import unescape_markdown
from clawfleet.utils.validation import JsonFields

# For each stage of the funnel: the flag of the episodes that it counts, if not all, and the rates that they must pass.
_FUNNEL = {
    "Found the target": (None, {"find_sr": "Find"}),
    "… and stopped at it": (None, {"find_sr": "Find", "nav_sr_20cm": "Nav"}),
    "… and sat on it": ("is_interact_episode", {"find_sr": "Find", "nav_sr_20cm": "Nav", "interact_sr": "Interact"}),
}
_STAGES = {"find": "Not found", "nav": "Found, not reached", "interact": "Reached, not seated"}
_OUTCOMES = ("won", "lost", "tied")
_SKILLS_NOTE = "These are not part of the paper's benchmark. Uses are counted over finished episodes."
_TOOL_NOTE = "A rejected call costs no step. An episode that ends early is scored without a Stop."
_TASK_SUCCESS_NOTE = (
    "Navigation is NavSR@20cm over the episodes that ask for no seat, and Interaction is InteractSR over the rest. "
    "Overall counts both, over all episodes."
)
_HARMLESS = ("verifier_overrides", "repeated_attempts", "faults_retried")  # counts that cannot change a score
_HEALTH_NOTE = (
    "Each count links to its episodes. Red ones can change a score. After an unusable answer the model is asked again, "
    "and after the fifth a fallback is used. A fault is a failure of the network or the server, and never reaches the "
    "agent. Replies and steps are counted in finished episodes."
)


def humanclaw_report(
    folders: Sequence[Path], release: Path | None = None, dataset: Path | None = None
) -> ReportContent:
    """`release` and `dataset` locate Habitat's scenes, in case a map has to be built."""
    loaded = report_runs(load_arms(folders))
    runs = []
    for run, found in zip(loaded, analyse([run.result for run in loaded], release, dataset), strict=True):
        rates = rate_intervals(run.judged) | ratio_intervals(run.judged.episodes.values())
        runs.append(AnalysedRun(run.label, run.compared, protocol_name(run.result), rates, found))
    scored = [run for run in runs if run.judged.summary]
    success, body, motion = (_paper_table(runs, title) for title in TABLES)
    body_blocks: list[Block] = [body, _collisions(scored), motion] if scored else []
    headline = [run.rates.get(HEADLINE) for run in runs]
    scores = [success, *_task_success(scored), *_worst_and_best(runs), *_won_and_lost(scored)]
    sections = [
        Section("Scores", [*scores, _funnel(scored)] if scored else []),
        Section("Failures", _failure_blocks(scored) if scored else [], RECONSTRUCTION),
        Section("Body", body_blocks + _skill_tables(runs)),
        *common_sections(runs, headline, SUCCESS[HEADLINE], "episode", _health_tables(runs)),
    ]
    return ReportContent(
        task="HumanCLAW",
        runs=[run.label for run in runs],
        folders=[run.result.output for run in runs],
        warnings=report_warnings(runs),
        sections=sections,
        listing=episode_listing(runs),
        lead=_protocols(runs),
        meanings=HUMANCLAW_MEANINGS,
    )


# Scores


def _protocols(runs: Sequence[AnalysedRun]) -> str:
    return protocol_sentence((run.label.name, run.protocol) for run in runs)


def _paper_table(runs: Sequence[AnalysedRun], title: str) -> Table:
    """One of the paper's tables, with the published rows if any run is comparable with them."""
    columns = TABLES[title]
    rows: list[TableRow] = [(run.label, [_score_cell(run, *path) for path in columns.values()]) for run in runs]
    cells = [cell for _, own in rows for cell in own]
    notes = ["Under each figure is its 95% interval."] * any(cell.below for cell in cells)
    notes.append(_protocols(runs))
    notes += [ONE_SCENE] * any(cell.below.endswith("^") for cell in cells)
    if comparable := [run for run in runs if run.judged.comparable]:
        rows.append(("Published in the paper", []))
        for model, row in PAPER_SCORES.items():
            figures = [f"{row[name]:.{decimals}f}" if name in row else "" for name, (_, decimals) in columns.items()]
            rows.append((Label(model), [*map(Cell, figures)]))
        for is_complete, words in (True, "Comparable with the published rows"), (False, "Comparable once complete"):
            if names := [run.label.name for run in comparable if run.result.complete == is_complete]:
                notes.append(f"{words}: {', '.join(names)}.")
    return Table(title, ["Run", *columns], rows, " ".join(notes))


def _score_cell(run: AnalysedRun, path: str, decimals: int) -> Cell:
    rate = run.rates.get(path.rpartition(".")[2])
    return Cell(
        summary_cell(run.judged.summary, path, decimals),
        rate.bounds_text("–", decimals) if rate and math.isfinite(rate.high) else "",
    )


def _task_success(runs: Sequence[AnalysedRun]) -> list[Table]:
    def cell(rate: Interval | None) -> Cell:
        return Cell(f"{rate.estimate:.1f}", rate.bounds_text("–")) if rate else Cell("n/a")

    rows = [(run.label, [cell(run.rates.get(rate)) for rate in TASK_SUCCESS]) for run in runs]
    table = Table(TASK_SUCCESS_TITLE, ["Run", *TASK_SUCCESS.values()], rows, f"{_TASK_SUCCESS_NOTE} {_protocols(runs)}")
    return [table] if any(run.result.protocol for run in runs) else []


def _worst_and_best(runs: Sequence[AnalysedRun]) -> list[Table]:
    rows = [(run.label, [*map(Cell, cells)]) for run in runs if (cells := extreme_cells(run.result, "–"))]
    title = "Success (%) if the unfinished episodes all fail, or all succeed"
    return [Table(title, ["Run", *SUCCESS.values()], rows)] if rows else []


def _won_and_lost(runs: Sequence[AnalysedRun]) -> list[Table]:
    rows: list[TableRow] = []
    for run in runs[1:]:
        if counts := Counter(run.outcomes(runs[0]).values()):
            links = {outcome: run.filters({AGAINST: outcome}) for outcome in counts}
            rows.append((run.label, [Cell(f"{counts[each]:,}", filters=links.get(each)) for each in _OUTCOMES]))
    if not rows:
        return []
    title = f"Episodes won and lost against {runs[0].label.name}, by {SUCCESS[HEADLINE]}"
    note = "The first run is the baseline. Each count links to its episodes, which open with the baseline beside them."
    return [Table(title, ["Run", *map(str.capitalize, _OUTCOMES)], rows, note)]


def _funnel(runs: Sequence[AnalysedRun]) -> Bars:
    note = (
        "Unlike the rates above, each stage requires the stages before it. The last is a share of the episodes that "
        "ask for a seat. Lines are 95% intervals."
    )
    panels = [(run.label, [_funnel_bar(run, stage) for stage in _FUNNEL]) for run in runs]
    return Bars("Find → navigate → interact", panels, note)


def _funnel_bar(run: AnalysedRun, stage: str) -> Bar:
    among, needs = _FUNNEL[stage]
    rows = [row for row in run.judged.episodes.values() if not among or row["success"].get(among)]
    if not rows:
        return Bar.of(stage, None)
    passed = [all(row["success"].get(rate) for rate in needs) for row in rows]
    rate = rate_interval(passed, [*map(scene_of, rows)])
    text = f"{sum(passed):,} of {len(rows):,} · {rate.estimate:.0f}%"
    filters = run.filters(dict.fromkeys(needs.values(), "yes"))
    return Bar(stage, rate.estimate, text, (rate.low, rate.high), filters if any(passed) else None)


# Failures


def _failure_blocks(runs: Sequence[AnalysedRun]) -> list[Block]:
    stages = [(run.label, Counter(row.failed_stage for row in run.analysis.rows)) for run in runs]
    outcomes = [(label, [counts[stage] for stage in (None, *_STAGES)]) for label, counts in stages]
    notes = [*map(unescape_markdown, analysis_notes([run.analysis for run in runs]))]
    return [
        StackedBars("How episodes ended", ["Success", *_STAGES.values()], outcomes),
        *_cause_tables(runs),
        _by_difficulty(runs),
        _by_category(runs),
        *([Notes("About these labels", notes, folded=len(notes) > 3)] if notes else []),
    ]


def _cause_tables(runs: Sequence[AnalysedRun]) -> list[Table]:
    counts = [cause_counts(run.analysis.rows) for run in runs]
    totals = [len(run.analysis.rows) for run in runs]
    shares = [{key: count / total for key, count in own.items()} for total, own in zip(totals, counts, strict=True)]
    largest = max((share for own in shares for share in own.values()), default=0)

    def cell(index: int, key: str) -> Cell:
        if not (share := shares[index].get(key)):
            return Cell("0")
        filters = runs[index].filters({"Cause": CAUSE_NAMES[key]})
        return Cell(f"{counts[index][key]:,}", f"{share:.1%}", shade=share / largest, filters=filters)

    rows: list[TableRow] = []
    for stage, title in _STAGES.items():
        seen = [key for key, cause in CAUSES.items() if cause.stage == stage and any(key in own for own in counts)]
        rows += [(title, [])] if seen else []
        for key in seen:
            rows.append((Term(CAUSES[key].name, CAUSES[key].meaning), [cell(index, key) for index in range(len(runs))]))
    note = "Each failed episode has one cause: the first that applies. Each count links to its episodes."
    return [Table("Root causes", ["Cause", *(run.label for run in runs)], rows, note)] if rows else []


def _by_difficulty(runs: Sequence[AnalysedRun]) -> Bars:
    panels: dict[str, list[Bar]] = {name: [] for name in _groups(runs, "difficulty")}
    for run in runs:
        for name, group in breakdown(run.analysis.rows, "difficulty").items():
            panels[name].append(Bar.of(run.label, group.rates[HEADLINE], run.filters({"Difficulty": name})))
    return Bars(f"{SUCCESS[HEADLINE]} by difficulty", [(name.capitalize(), bars) for name, bars in panels.items()])


def _by_category(runs: Sequence[AnalysedRun]) -> Table:
    names, rows = _groups(runs, "category"), []
    for run in runs:
        cells = dict.fromkeys(names, Cell("n/a"))
        for name, group in breakdown(run.analysis.rows, "category").items():
            rate = group.rates[HEADLINE]
            cells[name] = Cell(f"{rate.estimate:.1f}", rate.bounds_text("–"), filters=run.filters({"Category": name}))
        rows.append((run.label, [*cells.values()]))
    return Table(f"{SUCCESS[HEADLINE]} by category (%)", ["Run", *names], rows)


def _groups(runs: Sequence[AnalysedRun], by: str) -> list[str]:
    """The values of `by` in any run, in the order that `breakdown` uses."""
    return [*breakdown([*{getattr(row, by): row for run in runs for row in run.analysis.rows}.values()], by)]


# Body and health


def _collisions(runs: Sequence[AnalysedRun]) -> Bars:
    highest = max((run.rates[group].high for run in runs for group in BODY_GROUPS if group in run.rates), default=100)
    full = 10 * math.ceil(highest / 10) or 100
    panels = [(name, [Bar.of(run.label, run.rates.get(group)) for run in runs]) for group, name in BODY_PARTS.items()]
    note = (
        f"The share of steps in which that part touched something fixed; a full bar is {full}%. As in the paper, "
        "stairs and seats count."
    )
    return Bars("Collisions by body part", panels, note, full)


def _skill_tables(runs: Sequence[AnalysedRun]) -> list[Block]:
    """The skills that each run's weights declare, and how often its agent used them. Empty if there are none."""
    rows = [row for run in runs if not run.result.from_release for row in _skill_rows(run)]
    return [Table("Declared skills", ["Action", "Id", "Steps", "Episodes"], rows, _SKILLS_NOTE)] if rows else []


def _skill_rows(run: AnalysedRun) -> Iterator[TableRow]:
    output = run.judged.output
    manifest = read_manifest(output)
    if not manifest.settings.skills:
        return
    trails = (
        read_trail(rollout_path(output, episode), journal_path(output, episode), manifest.settings.generated)
        for episode in manifest.episodes
        if episode.key not in run.judged.unfinished
    )
    used = [trail.skills for trail in trails if trail]
    yield run.label, []
    for name, stored in manifest.settings.skills.items():
        fields = JsonFields(f"run {output / MANIFEST_FILE}: settings.skills.{name}.", stored)
        action_id = fields.count("id", 2 * MAX_SKILLS)
        skill = DeclaredAction(action_id, name, parse_declaration(fields.section("declaration")))
        steps, episodes = sum(skills.count(name) for skills in used), sum(name in skills for skills in used)
        cells = [Cell(str(skill.action_id)), Cell(f"{steps:,}"), Cell(f"{episodes:,} of {len(used):,}")]
        yield Term(skill.form, skill.explanation), cells


def _health_tables(runs: Sequence[AnalysedRun]) -> list[Block]:
    """The counts that show how far each run's scores can be trusted."""
    starts = [int(run.result.health.get("fresh_starts", 0)) for run in runs]
    rows = []
    for run, count in zip(runs, starts, strict=True):
        fresh = [Cell(f"{count:,}", alert=bool(count))] * any(starts)
        rows.append((run.label, [_unfinished_cell(run), *fresh, *(_health_cell(run, key) for key in HEALTH_COUNTS)]))
    columns = ["Run", "Unfinished episodes", *["Fresh starts"] * any(starts), *HEALTH_COUNTS.values()]
    table = Table("What went wrong on the way", columns, rows, _HEALTH_NOTE)
    rows = [(run.label, [_health_cell(run, key) for key in TOOL_COUNTS]) for run in runs if run.calls_tools]
    return [table, Table("Tool calls", ["Run", *TOOL_COUNTS.values()], rows, _TOOL_NOTE)] if rows else [table]


def _unfinished_cell(run: AnalysedRun) -> Cell:
    count = len(run.judged.unfinished)
    filters = run.filters({"Status": "unfinished"}) if count else None
    return Cell(f"{count:,}", alert=bool(count) and not run.compared.verdict, filters=filters)


def _health_cell(run: AnalysedRun, key: str) -> Cell:
    count = run.judged.health.get(key)
    if not count:
        return Cell("n/a" if count is None else "0")
    filters = None if run.result.from_release else run.filters({(HEALTH_COUNTS | TOOL_COUNTS)[key]: "some"})
    return Cell(f"{count:,}", alert=key not in _HARMLESS, filters=filters)
