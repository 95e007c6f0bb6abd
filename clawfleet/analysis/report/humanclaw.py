"""The HumanCLAW runs of a report, with their rates and rows.

The report on HumanCLAW runs.

The paper's tables, the funnel, and collisions by body part.

Where and why episodes failed, and which kinds fail most.

The skills that each run's weights declared, and how much its agent used them.

The counts that say how far each run's scores can be trusted.

A row for every planned episode, scored or not.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from clawfleet.analysis.arms import Arm, load_arms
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
from clawfleet.analysis.humanclaw import PAPER_SCORES, SUCCESS, TABLES, rate_extremes, rate_intervals, summary_cell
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
    Section,
    Stack,
    Table,
    TableRow,
    Term,
    Value,
    interval_text,
)
from clawfleet.analysis.report.humanclaw_viewer import BODY_PARTS, EpisodeFiles, episode_detail
from clawfleet.analysis.report.runs import (
    ReportRun,
    cost_blocks,
    note_blocks,
    report_runs,
    report_warnings,
    time_blocks,
)
from clawfleet.analysis.report.writer import ReportContent
from clawfleet.analysis.statistics import ONE_SCENE, Interval, rate_interval
from clawfleet.engine.agent.actions import DeclaredAction
from clawfleet.engine.metrics.score import BODY_GROUPS, episode_health
from clawfleet.engine.motion.manifest import MAX_SKILLS
from clawfleet.engine.motion.skills import parse_declaration
from clawfleet.engine.store.journal import journal_path
from clawfleet.engine.store.journal import read as read_journal
from clawfleet.engine.store.manifest import MANIFEST_FILE, read_manifest
from clawfleet.engine.store.rollout import rollout_path
from clawfleet.engine.tasks.houses import SCENE_IDS
from clawfleet.engine.tasks.split import SPLIT_FILE
from clawfleet.errors import InputError
from clawfleet.utils.markup import unescape_markdown
from clawfleet.utils.validation import JsonFields, read_object

HEADLINE = "nav_sr_20cm"  # the rate for charts that show only one


@dataclass(frozen=True)
class AnalysedRun(ReportRun):
    rates: dict[str, Interval]
    rows: dict[str, EpisodeRow]  # by the keys of `judged.episodes`
    analysis: RunAnalysis

    def filters(self, values: dict[str, str]) -> dict[str, str]:
        return {"Run": self.label.name, **values}


def subjects_of(arms: Sequence[Arm], release: Path | None, dataset: Path | None) -> list[AnalysedRun]:
    entrants = report_runs(arms)
    analyses = analyse([replace(each.run.result, name=each.label.name) for each in entrants], release, dataset)
    return [
        AnalysedRun(
            **vars(each), rates=rate_intervals(each.judged), rows={row.key: row for row in found.rows}, analysis=found
        )
        for each, found in zip(entrants, analyses, strict=True)
    ]


# stage: (the episodes that it is a share of, what they must pass)
_FUNNEL = {
    "Found the target": (None, {"find_sr": "Find"}),
    "… and stopped at it": (None, {"find_sr": "Find", "nav_sr_20cm": "Nav"}),
    "… and sat on it": ("is_interact_episode", {"find_sr": "Find", "nav_sr_20cm": "Nav", "interact_sr": "Interact"}),
}


def paper_table(subjects: Sequence[AnalysedRun], title: str) -> Table:
    places = TABLES[title]
    rows: list[TableRow] = [
        (subject.label, [_cell(subject, *place) for place in places.values()]) for subject in subjects
    ]
    cells = [cell for _, own in rows for cell in own]
    notes = ["Under each rate is its 95% interval."] * any(cell.below for cell in cells)
    notes += [ONE_SCENE] * any(cell.below.endswith("^") for cell in cells)
    if comparable := [subject.label.name for subject in subjects if subject.judged.comparable]:
        rows.append(("Published in the paper", []))
        for model, row in PAPER_SCORES.items():
            figures = [f"{row[name]:.{decimals}f}" if name in row else "" for name, (_, decimals) in places.items()]
            rows.append((Label(model), [*map(Cell, figures)]))
        notes.append(f"Comparable with the published rows: {', '.join(comparable)}.")
    return Table(title, ["Run", *places], rows, " ".join(notes))


def worst_and_best(subjects: Sequence[AnalysedRun]) -> list[Table]:
    rows = [
        (subject.label, [Cell("{:.1f}–{:.1f}".format(*found[rate]) if rate in found else "n/a") for rate in SUCCESS])
        for subject in subjects
        if not subject.run.verdict and (found := rate_extremes(subject.judged))
    ]
    title = "Success (%), were the unfinished episodes all to fail, or all to succeed"
    return [Table(title, ["Run", *SUCCESS.values()], rows)] if rows else []


def funnel(subjects: Sequence[AnalysedRun]) -> Bars:
    note = (
        "Each stage needs those before it, unlike the rates above. The last is a share of the episodes that ask for "
        "a seat. Lines are 95% intervals."
    )
    panels = [(subject.label, [_stage(subject, stage) for stage in _FUNNEL]) for subject in subjects]
    return Bars("Find → navigate → interact", panels, note)


def collisions(subjects: Sequence[AnalysedRun]) -> Bars:
    highest = max((s.rates[group].high for s in subjects for group in BODY_GROUPS if group in s.rates), default=100)
    full = 10 * math.ceil(highest / 10) or 100
    panels = [(name, [Bar.of(s.label, s.rates.get(group)) for s in subjects]) for group, name in BODY_PARTS.items()]
    note = (
        f"The share of steps in which that part touched something fixed; a full bar is {full}%. As in the paper, "
        "stairs and seats count."
    )
    return Bars("Collisions by body part", panels, note, full)


def _cell(subject: AnalysedRun, place: str, decimals: int) -> Cell:
    rate = subject.rates.get(place.rpartition(".")[2])
    return Cell(summary_cell(subject.judged.summary, place, decimals), interval_text(rate) if rate else "")


def _stage(subject: AnalysedRun, stage: str) -> Bar:
    among, needs = _FUNNEL[stage]
    rows = [row for row in subject.judged.episodes.values() if not among or row["success"].get(among)]
    if not rows:
        return Bar.of(stage, None)
    passed = [all(row["success"].get(rate) for rate in needs) for row in rows]
    rate = rate_interval(passed, [*map(scene_of, rows)])
    text = f"{sum(passed):,} of {len(rows):,} · {rate.estimate:.0f}%"
    filters = subject.filters(dict.fromkeys(needs.values(), "yes"))
    return Bar(stage, rate.estimate, text, (rate.low, rate.high), filters if any(passed) else None)


STAGES = {"find": "Not found", "nav": "Found, not reached", "interact": "Reached, not seated"}
CAUSE_NAMES = {key: f"{cause.stage}: {cause.name}" for key, cause in CAUSES.items()}


def failure_blocks(subjects: Sequence[AnalysedRun]) -> list[Block]:
    stages = [(subject.label, Counter(row.failed_stage for row in subject.rows.values())) for subject in subjects]
    outcomes = [(label, [counts[stage] for stage in (None, *STAGES)]) for label, counts in stages]
    said = [*map(unescape_markdown, analysis_notes([subject.analysis for subject in subjects]))]
    return [
        Stack("How episodes ended", ["Success", *STAGES.values()], outcomes),
        *_causes(subjects),
        _by_difficulty(subjects),
        _by_category(subjects),
        *([Notes("About these labels", said, folded=len(said) > 3)] if said else []),
    ]


def _causes(subjects: Sequence[AnalysedRun]) -> list[Table]:
    counts = [cause_counts([*subject.rows.values()]) for subject in subjects]
    shares = [{key: count / len(s.rows) for key, count in own.items()} for s, own in zip(subjects, counts, strict=True)]
    largest = max((share for own in shares for share in own.values()), default=0)

    def cell(at: int, key: str) -> Cell:
        if not (share := shares[at].get(key)):
            return Cell("0")
        filters = subjects[at].filters({"Cause": CAUSE_NAMES[key]})
        return Cell(f"{counts[at][key]:,}", f"{share:.1%}", shade=share / largest, filters=filters)

    rows: list[TableRow] = []
    for stage, title in STAGES.items():
        met = [key for key, cause in CAUSES.items() if cause.stage == stage and any(key in own for own in counts)]
        rows += [(title, [])] if met else []
        for key in met:
            rows.append((Term(CAUSES[key].name, CAUSES[key].meaning), [cell(at, key) for at in range(len(subjects))]))
    note = "Each failed episode has one cause: the first that holds. A count leads to its episodes."
    return [Table("Root causes", ["Cause", *(subject.label for subject in subjects)], rows, note)] if rows else []


def _by_difficulty(subjects: Sequence[AnalysedRun]) -> Bars:
    panels: dict[str, list[Bar]] = {name: [] for name in _groups(subjects, "difficulty")}
    for subject in subjects:
        for name, group in breakdown([*subject.rows.values()], "difficulty").items():
            panels[name].append(Bar.of(subject.label, group.rates[HEADLINE], subject.filters({"Difficulty": name})))
    return Bars(f"{SUCCESS[HEADLINE]} by difficulty", [(name.capitalize(), bars) for name, bars in panels.items()])


def _by_category(subjects: Sequence[AnalysedRun]) -> Table:
    names, rows = _groups(subjects, "category"), []
    for subject in subjects:
        cells = dict.fromkeys(names, Cell("n/a"))
        for name, group in breakdown([*subject.rows.values()], "category").items():
            rate = group.rates[HEADLINE]
            cells[name] = Cell(f"{rate.estimate:.1f}", interval_text(rate), filters=subject.filters({"Category": name}))
        rows.append((subject.label, [*cells.values()]))
    return Table(f"{SUCCESS[HEADLINE]} by category (%)", ["Run", *names], rows)


def _groups(subjects: Sequence[AnalysedRun], by: str) -> list[str]:
    """In the order that a breakdown gives them."""
    return [*breakdown([*{getattr(row, by): row for s in subjects for row in s.rows.values()}.values()], by)]


_SKILLS_NOTE = "They are no part of the paper's benchmark. Uses are counted over finished episodes."


def skill_tables(subjects: Sequence[AnalysedRun]) -> list[Block]:
    """Empty if no run has a declared skill."""
    rows = [row for subject in subjects if subject.run.is_ours for row in _rows(subject)]
    return [Table("Declared skills", ["Action", "Id", "Steps", "Episodes"], rows, _SKILLS_NOTE)] if rows else []


def _rows(subject: AnalysedRun) -> Iterator[TableRow]:
    output = subject.judged.output
    manifest = read_manifest(output)
    if not manifest.settings.skills:
        return
    finished = [episode for episode in manifest.episodes if episode.key not in subject.judged.unfinished]
    generated = manifest.settings.generated
    trails = (read_trail(rollout_path(output, each), journal_path(output, each), generated) for each in finished)
    played = [trail.skills for trail in trails if trail]
    yield subject.label, []
    for name, stored in manifest.settings.skills.items():
        fields = JsonFields(f"run {output / MANIFEST_FILE}: settings.skills.{name}.", stored)
        skill = DeclaredAction(
            fields.count("id", 2 * MAX_SKILLS), name, parse_declaration(fields.section("declaration"))
        )
        steps, episodes = sum(each.count(name) for each in played), sum(name in each for each in played)
        cells = [Cell(str(skill.action_id)), Cell(f"{steps:,}"), Cell(f"{episodes:,} of {len(played):,}")]
        yield Term(skill.form, skill.explanation), cells


HEALTH = {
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
_ORDINARY = ("verifier_overrides", "repeated_attempts", "faults_retried")
_HEALTH_NOTE = (
    "A count leads to its episodes. Red ones can change a score. An unusable answer is asked again, and a fallback "
    "follows the fifth; a fault is the network's or the server's, and never reaches the agent. All but the first "
    "column count finished episodes."
)


def health_table(subjects: Sequence[AnalysedRun]) -> Table:
    rows = [(subject.label, [_unfinished(subject), *(_count(subject, key) for key in HEALTH)]) for subject in subjects]
    return Table("What went wrong on the way", ["Run", "Unfinished episodes", *HEALTH.values()], rows, _HEALTH_NOTE)


def _unfinished(subject: AnalysedRun) -> Cell:
    count = len(subject.judged.unfinished)
    filters = subject.filters({"Status": "unfinished"}) if count else None
    return Cell(f"{count:,}", alert=bool(count) and not subject.run.verdict, filters=filters)


def _count(subject: AnalysedRun, key: str) -> Cell:
    count = subject.judged.health.get(key)
    if not count:
        return Cell("n/a" if count is None else "0")
    filters = subject.filters({HEALTH[key]: "some"}) if subject.run.is_ours else None
    return Cell(f"{count:,}", alert=key not in _ORDINARY, filters=filters)


_FLAGS = {"Find": "find_sr", "Nav": "nav_sr_20cm", "Interact": "interact_sr"}
_COUNTS = HEALTH | {"steps": "Steps"}


def listing(subjects: Sequence[AnalysedRun]) -> Listing:
    entries = [entry for at, s in enumerate(subjects) for entry in (_own if s.run.is_ours else _released)(at, s)]
    gaps = any(entry.values["Status"] != "scored" for entry in entries)
    columns = [
        Column("Category", "choice", listed=False, fact=False),
        Column("Scene", "choice", listed=False, fact=False),
        Column("Status", "choice", listed=gaps, fact=gaps),
        Column("Difficulty", "choice", order=[*TIERS, UNRATED]),
        *(Column(title, "flag") for title in _FLAGS),
        Column("Cause", "choice", order=[*CAUSE_NAMES.values()]),
        Column("Steps", "number"),
        Column("Left (m)", "number", 2),
        Column("Coll. %", "number"),
        *(Column(title, "number", listed=False) for title in HEALTH.values()),
        Column("Unfinished because", "text", listed=False),
    ]
    return Listing(columns, entries)


def _own(index: int, subject: AnalysedRun) -> Iterator[ListingEntry]:
    result = subject.judged
    manifest = read_manifest(result.output)
    generated = manifest.settings.generated and manifest.settings.split == SPLIT_FILE.stem
    for episode in manifest.episodes:
        key, journal, folder = episode.key, journal_path(result.output, episode), rollout_path(result.output, episode)
        values: dict[str, Value] = {"Category": episode.object_category, "Scene": episode.scene_id}
        if key in result.unfinished:
            values |= {"Status": "unfinished", "Unfinished because": result.unfinished[key]}
        else:
            values |= _health(folder, journal) | _scores(subject.rows.get(key))
        origin = EpisodeFiles(result.output, folder, journal, episode.scene_id, episode.object_category, generated)
        yield _entry(index, key, values, origin)


def _released(index: int, subject: AnalysedRun) -> Iterator[ListingEntry]:
    """Under the keys that our runs have, so that the two can be viewed side by side."""
    output, seen = subject.judged.output, set()
    for play, row in zip(subject.run.rollouts, subject.rows.values(), strict=True):
        key = play.episode + (f"_r{play.rollout:02d}" if play.rollout else "")
        origin = EpisodeFiles(output, play.folder, None, row.scene, row.category, row.scene in SCENE_IDS)
        values = {"Category": row.category, "Scene": row.scene, **_scores(row)}
        yield _entry(index, row.key if key in seen else key, values, origin)  # shards may hold a rollout twice
        seen.add(key)
    for key, cause in subject.judged.unfinished.items():
        yield _entry(
            index, key, {"Status": "unfinished", "Unfinished because": cause}, EpisodeFiles(output, output / key)
        )


def _entry(index: int, key: str, values: Mapping[str, Value], origin: EpisodeFiles) -> ListingEntry:
    started = origin.folder.exists() or (origin.journal and origin.journal.exists())
    detail = partial(episode_detail, origin) if started else None
    return ListingEntry(run=index, key=key, values=values, detail=detail, sources=origin.files)


def _scores(row: EpisodeRow | None) -> dict[str, Value]:
    if not row:
        return {"Status": "not scored"}
    share, distance = row.collision_step_fraction, row.final_distance_m
    return {
        "Status": "scored",
        "Difficulty": row.difficulty or UNRATED,
        **{title: getattr(row, rate) for title, rate in _FLAGS.items()},
        "Cause": row.cause and CAUSE_NAMES[row.cause],
        "Steps": row.steps,
        "Left (m)": distance and round(distance, 3),
        "Coll. %": share and round(100 * share, 1),
    }


def _health(folder: Path, journal: Path) -> dict[str, Value]:
    try:
        counts = read_object(folder / "health.json", "rollout")["counts"]
        return {title: float(counts.get(key, 0)) for key, title in _COUNTS.items()}
    except (InputError, AttributeError, KeyError, TypeError, ValueError):  # as the totals are, then
        log = read_journal(journal)[0]
        return {_COUNTS[key]: count for key, count in (episode_health(log) if log else {}).items() if key in _COUNTS}


def humanclaw_report(
    folders: Sequence[Path], release: Path | None = None, dataset: Path | None = None
) -> ReportContent:
    """`release` and `dataset` say where Habitat's scenes are now, should one have to be mapped."""
    subjects = subjects_of(load_arms(folders), release, dataset)
    scored = [subject for subject in subjects if subject.judged.summary]
    success, body, motion = (paper_table(subjects, title) for title in TABLES)
    timings = [(subject.label, subject.judged.timing) for subject in subjects]
    bodily: list[Block] = [body, collisions(scored), motion] if scored else []
    sections = [
        Section("Scores", [success, *worst_and_best(subjects), funnel(scored)] if scored else []),
        Section("Failures", failure_blocks(scored) if scored else [], RECONSTRUCTION),
        Section("Body", bodily + skill_tables(subjects)),
        Section("Cost", cost_blocks([s.spending(s.rates.get(HEADLINE)) for s in subjects], SUCCESS[HEADLINE])),
        Section("Time", time_blocks(timings)),
        Section("Health", [health_table(subjects), *note_blocks(subjects)]),
    ]
    return ReportContent(
        task="HumanCLAW",
        runs=[subject.label for subject in subjects],
        warnings=report_warnings(subjects),
        sections=sections,
        listing=listing(subjects),
        downloads={
            "episodes.csv": partial(write_csv, table=episode_table(r for s in subjects for r in s.rows.values()))
        },
    )
