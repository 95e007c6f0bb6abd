"""The first page of a HumanCLAW report: scores, failures, body, cost, time, health, and the list of episodes."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from clawfleet.analysis.arms import load_arms
from clawfleet.analysis.base import scene_of
from clawfleet.analysis.causes import CAUSES, RECONSTRUCTION, TIERS, read_trail
from clawfleet.analysis.episodes import (
    UNRATED,
    EpisodeRow,
    RunAnalysis,
    analyse,
    analysis_notes,
    breakdown,
    cause_counts,
    episode_table,
    write_csv,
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
from clawfleet.analysis.report.content import (
    Bar,
    Bars,
    Block,
    Cell,
    Column,
    Label,
    Listing,
    ListingEntry,
    Notes,
    ReportContent,
    Section,
    StackedBars,
    Table,
    TableRow,
    Term,
    Value,
)
from clawfleet.analysis.report.humanclaw_viewer import BODY_PARTS, EpisodeFiles, episode_detail
from clawfleet.analysis.report.runs import ReportRun, common_sections, report_runs, report_warnings, unfinished_values
from clawfleet.analysis.statistics import ONE_SCENE, Interval, rate_interval
from clawfleet.engine.agent.actions import DeclaredAction
from clawfleet.engine.agent.kinds import TOOLS_PROTOCOL
from clawfleet.engine.metrics.score import BODY_GROUPS, episode_health
from clawfleet.engine.motion.manifest import MAX_SKILLS
from clawfleet.engine.motion.skills import parse_declaration
from clawfleet.engine.store.journal import journal_path
from clawfleet.engine.store.journal import read as read_journal
from clawfleet.engine.store.manifest import MANIFEST_FILE, read_manifest
from clawfleet.engine.store.rollout import rollout_path
from clawfleet.engine.tasks.houses import is_house
from clawfleet.engine.tasks.split import GENERATED_SPLITS
from clawfleet.errors import InputError
from clawfleet.utils.markup import unescape_markdown
from clawfleet.utils.validation import JsonFields, read_object

_HEADLINE = "nav_sr_20cm"  # the rate for charts that show only one
# For each stage of the funnel: the flag of the episodes that it counts, if not all, and the rates that they must pass.
_FUNNEL = {
    "Found the target": (None, {"find_sr": "Find"}),
    "… and stopped at it": (None, {"find_sr": "Find", "nav_sr_20cm": "Nav"}),
    "… and sat on it": ("is_interact_episode", {"find_sr": "Find", "nav_sr_20cm": "Nav", "interact_sr": "Interact"}),
}
_STAGES = {"find": "Not found", "nav": "Found, not reached", "interact": "Reached, not seated"}
_CAUSE_NAMES = {key: f"{cause.stage}: {cause.name}" for key, cause in CAUSES.items()}
_SKILLS_NOTE = "These are not part of the paper's benchmark. Uses are counted over finished episodes."
_HEALTH = {
    "planner_fallbacks": "Planner fallbacks",
    "verifier_fallbacks": "Verifier fallbacks",
    "truncations": "Truncations",
    "refusals": "Refusals",
    "broken_replies_read_as_stop": "Broken replies read as Stop",
    "actions_misread": "Actions misread",
    "actions_guessed": "Actions guessed",
    "falls": "Falls",
    "verifier_overrides": "Verifier overrides",
    "repeated_attempts": "Asked again",
    "faults_retried": "Faults retried",
}
_TOOL_HEALTH = {
    "calls_rejected": "Rejected tool calls",
    "turns_ended_early": "Ended with no tool call",
    "attempts_used_up": "Ended after five attempts",
}
_TOOL_NOTE = "A rejected call costs no step. An episode that ends early is scored without a Stop."
_TASK_SUCCESS_NOTE = (
    "Navigation is NavSR@20cm over the episodes that ask for no seat, and Interaction is InteractSR over the rest. "
    "Overall counts both, over all episodes."
)
_HARMLESS = ("verifier_overrides", "repeated_attempts", "faults_retried")  # counts that cannot change a score
_HEALTH_NOTE = (
    "Each count links to its episodes. Red ones can change a score. After an unusable answer the model is asked again, "
    "and after the fifth a fallback is used. A fault is a failure of the network or the server, and never reaches the "
    "agent. All but the first column count finished episodes."
)
_FLAGS = {"Find": "find_sr", "Nav": "nav_sr_20cm", "Interact": "interact_sr"}
_COUNTS = _HEALTH | _TOOL_HEALTH | {"steps": "Steps"}


@dataclass(frozen=True)
class AnalysedRun(ReportRun):
    """A run with its rates and the analysis of its episodes."""

    rates: dict[str, Interval]
    analysis: RunAnalysis

    @property
    def calls_tools(self) -> bool:
        return self.result.protocol == TOOLS_PROTOCOL

    def filters(self, values: dict[str, str]) -> dict[str, str]:
        return {"Run": self.label.name, **values}


def humanclaw_report(
    folders: Sequence[Path], release: Path | None = None, dataset: Path | None = None
) -> ReportContent:
    """`release` and `dataset` locate Habitat's scenes, in case a map has to be built."""
    loaded = report_runs(load_arms(folders))
    runs = [
        AnalysedRun(run.label, run.compared, rate_intervals(run.judged), found)
        for run, found in zip(loaded, analyse([run.result for run in loaded], release, dataset), strict=True)
    ]
    scored = [run for run in runs if run.judged.summary]
    success, body, motion = (_paper_table(runs, title) for title in TABLES)
    body_blocks: list[Block] = [body, _collisions(scored), motion] if scored else []
    headline = [run.rates.get(_HEADLINE) for run in runs]
    sections = [
        Section("Scores", [success, *_task_success(scored), *_worst_and_best(runs), _funnel(scored)] if scored else []),
        Section("Failures", _failure_blocks(scored) if scored else [], RECONSTRUCTION),
        Section("Body", body_blocks + _skill_tables(runs)),
        *common_sections(runs, headline, SUCCESS[_HEADLINE], "episode", _health_tables(runs)),
    ]
    table = episode_table(row for run in runs for row in run.analysis.rows)
    return ReportContent(
        task="HumanCLAW",
        runs=[run.label for run in runs],
        folders=[run.result.output for run in runs],
        warnings=report_warnings(runs),
        sections=sections,
        listing=_listing(runs),
        downloads={"episodes.csv": partial(write_csv, table=table)},
    )


# Scores


def _paper_table(runs: Sequence[AnalysedRun], title: str) -> Table:
    """One of the paper's tables, with the published rows if any run is comparable with them."""
    columns = TABLES[title]
    rows: list[TableRow] = [(run.label, [_score_cell(run, *path) for path in columns.values()]) for run in runs]
    cells = [cell for _, own in rows for cell in own]
    notes = ["Under each rate is its 95% interval."] * any(cell.below for cell in cells)
    notes += [ONE_SCENE] * any(cell.below.endswith("^") for cell in cells)
    if comparable := [run.label.name for run in runs if run.judged.comparable]:
        rows.append(("Published in the paper", []))
        for model, row in PAPER_SCORES.items():
            figures = [f"{row[name]:.{decimals}f}" if name in row else "" for name, (_, decimals) in columns.items()]
            rows.append((Label(model), [*map(Cell, figures)]))
        notes.append(f"Comparable with the published rows: {', '.join(comparable)}.")
    return Table(title, ["Run", *columns], rows, " ".join(notes))


def _score_cell(run: AnalysedRun, path: str, decimals: int) -> Cell:
    rate = run.rates.get(path.rpartition(".")[2])
    return Cell(summary_cell(run.judged.summary, path, decimals), rate.bounds_text("–") if rate else "")


def _task_success(runs: Sequence[AnalysedRun]) -> list[Table]:
    def cell(rate: Interval | None) -> Cell:
        return Cell(f"{rate.estimate:.1f}", rate.bounds_text("–")) if rate else Cell("n/a")

    rows = [(run.label, [cell(run.rates.get(rate)) for rate in TASK_SUCCESS]) for run in runs]
    table = Table(TASK_SUCCESS_TITLE, ["Run", *TASK_SUCCESS.values()], rows, _TASK_SUCCESS_NOTE)
    return [table] if any(run.result.protocol for run in runs) else []


def _worst_and_best(runs: Sequence[AnalysedRun]) -> list[Table]:
    rows = [(run.label, [*map(Cell, cells)]) for run in runs if (cells := extreme_cells(run.result, "–"))]
    title = "Success (%) if the unfinished episodes all fail, or all succeed"
    return [Table(title, ["Run", *SUCCESS.values()], rows)] if rows else []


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
        filters = runs[index].filters({"Cause": _CAUSE_NAMES[key]})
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
            panels[name].append(Bar.of(run.label, group.rates[_HEADLINE], run.filters({"Difficulty": name})))
    return Bars(f"{SUCCESS[_HEADLINE]} by difficulty", [(name.capitalize(), bars) for name, bars in panels.items()])


def _by_category(runs: Sequence[AnalysedRun]) -> Table:
    names, rows = _groups(runs, "category"), []
    for run in runs:
        cells = dict.fromkeys(names, Cell("n/a"))
        for name, group in breakdown(run.analysis.rows, "category").items():
            rate = group.rates[_HEADLINE]
            cells[name] = Cell(f"{rate.estimate:.1f}", rate.bounds_text("–"), filters=run.filters({"Category": name}))
        rows.append((run.label, [*cells.values()]))
    return Table(f"{SUCCESS[_HEADLINE]} by category (%)", ["Run", *names], rows)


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
    rows = [(run.label, [_unfinished_cell(run), *(_health_cell(run, key) for key in _HEALTH)]) for run in runs]
    table = Table("What went wrong on the way", ["Run", "Unfinished episodes", *_HEALTH.values()], rows, _HEALTH_NOTE)
    rows = [(run.label, [_health_cell(run, key) for key in _TOOL_HEALTH]) for run in runs if run.calls_tools]
    return [table, Table("Tool calls", ["Run", *_TOOL_HEALTH.values()], rows, _TOOL_NOTE)] if rows else [table]


def _unfinished_cell(run: AnalysedRun) -> Cell:
    count = len(run.judged.unfinished)
    filters = run.filters({"Status": "unfinished"}) if count else None
    return Cell(f"{count:,}", alert=bool(count) and not run.compared.verdict, filters=filters)


def _health_cell(run: AnalysedRun, key: str) -> Cell:
    count = run.judged.health.get(key)
    if not count:
        return Cell("n/a" if count is None else "0")
    filters = None if run.result.from_release else run.filters({_COUNTS[key]: "some"})
    return Cell(f"{count:,}", alert=key not in _HARMLESS, filters=filters)


# The list of episodes


def _listing(runs: Sequence[AnalysedRun]) -> Listing:
    calls_tools = any(run.calls_tools for run in runs)
    """A row for every planned episode, scored or not."""
    entries: list[ListingEntry] = []
    for index, run in enumerate(runs):
        entries += _release_entries(index, run) if run.result.from_release else _run_entries(index, run)
    any_unscored = any(entry.values["Status"] != "scored" for entry in entries)
    columns = [
        Column("Category", "choice", listed=False, fact=False),
        Column("Scene", "choice", listed=False, fact=False),
        Column("Status", "choice", listed=any_unscored, fact=any_unscored),
        Column("Difficulty", "choice", order=[*TIERS, UNRATED]),
        *(Column(title, "flag") for title in _FLAGS),
        Column("Cause", "choice", order=[*_CAUSE_NAMES.values()]),
        Column("Steps", "number"),
        Column("Left (m)", "number", 2),
        Column("Coll. %", "number"),
        *(Column(title, "number", listed=False) for title in _HEALTH.values()),
        *(Column(title, "number", listed=False) for title in _TOOL_HEALTH.values() if calls_tools),
        Column("Unfinished because", "text", listed=False),
    ]
    return Listing(columns, entries)


def _run_entries(index: int, run: AnalysedRun) -> Iterator[ListingEntry]:
    result, rows = run.judged, {row.key: row for row in run.analysis.rows}
    manifest = read_manifest(result.output)
    generated = manifest.settings.generated and manifest.settings.split in GENERATED_SPLITS
    for episode in manifest.episodes:
        key, journal, folder = episode.key, journal_path(result.output, episode), rollout_path(result.output, episode)
        values: dict[str, Value] = {"Category": episode.object_category, "Scene": episode.scene_id}
        if key in result.unfinished:
            values |= unfinished_values(result.unfinished[key])
        else:
            values |= _health_values(folder, journal) | _score_values(rows.get(key))
        files = EpisodeFiles(result.output, folder, journal, episode.scene_id, episode.object_category, generated)
        yield _entry(index, key, values, files)


def _release_entries(index: int, run: AnalysedRun) -> Iterator[ListingEntry]:
    """The release's episodes get the keys that ours have, so that the two can be viewed side by side."""
    output, seen = run.judged.output, set()
    for rollout, row in zip(run.compared.rollouts, run.analysis.rows, strict=True):
        key = rollout.key
        files = EpisodeFiles(output, rollout.folder, None, row.scene, row.category, is_house(row.scene))
        values = {"Category": row.category, "Scene": row.scene, **_score_values(row)}
        yield _entry(index, row.key if key in seen else key, values, files)  # shards may hold a rollout twice
        seen.add(key)
    for key, cause in run.judged.unfinished.items():
        yield _entry(index, key, unfinished_values(cause), EpisodeFiles(output, output / key))


def _entry(index: int, key: str, values: Mapping[str, Value], files: EpisodeFiles) -> ListingEntry:
    started = files.folder.exists() or (files.journal and files.journal.exists())
    detail = partial(episode_detail, files) if started else None
    return ListingEntry(run=index, key=key, values=values, detail=detail, sources=files.paths)


def _score_values(row: EpisodeRow | None) -> dict[str, Value]:
    if not row:
        return {"Status": "not scored"}
    share, distance = row.collision_step_fraction, row.final_distance_m
    return {
        "Status": "scored",
        "Difficulty": row.difficulty or UNRATED,
        **{title: getattr(row, rate) for title, rate in _FLAGS.items()},
        "Cause": row.cause and _CAUSE_NAMES[row.cause],
        "Steps": row.steps,
        "Left (m)": distance and round(distance, 3),
        "Coll. %": share and round(100 * share, 1),
    }


def _health_values(folder: Path, journal: Path) -> dict[str, Value]:
    try:
        counts = read_object(folder / "health.json", "rollout")["counts"]
        return {title: float(counts.get(key, 0)) for key, title in _COUNTS.items()}
    except (InputError, AttributeError, KeyError, TypeError, ValueError):  # recount, as the totals do
        log = read_journal(journal)[0]
        return {_COUNTS[key]: count for key, count in (episode_health(log) if log else {}).items() if key in _COUNTS}
