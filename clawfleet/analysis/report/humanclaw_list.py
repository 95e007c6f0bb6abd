"""The list of episodes in a HumanCLAW report: its columns, and a row for every planned episode."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from clawfleet.analysis.causes import TIERS
from clawfleet.analysis.episodes import (
    UNRATED,
    EpisodeRow,
    RunAnalysis,
    episode_table,
)
from clawfleet.analysis.report.content import (
    Column,
    Listing,
    ListingEntry,
    Value,
)
from clawfleet.analysis.report.humanclaw_viewer import EpisodeFiles, episode_detail
from clawfleet.analysis.report.meanings import CAUSE_NAMES
from clawfleet.analysis.report.runs import ReportRun, unfinished_values
from clawfleet.analysis.statistics import Interval
from clawfleet.engine.agent.kinds import TOOLS_PROTOCOL
from clawfleet.engine.metrics.score import episode_health
from clawfleet.engine.store.journal import journal_path
from clawfleet.engine.store.journal import read as read_journal
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.engine.store.rollout import rollout_path
from clawfleet.engine.tasks.houses import is_house
from clawfleet.engine.tasks.split import GENERATED_SPLITS
from clawfleet.errors import InputError
from clawfleet.utils.validation import read_object

HEADLINE = "nav_sr_20cm"  # the rate for what can show only one
AGAINST = "Against baseline"  # the title of a column
# key in health.json: column title
HEALTH_COUNTS = {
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
TOOL_COUNTS = {
    "calls_rejected": "Rejected tool calls",
    "turns_ended_early": "Left without a Stop",
    "attempts_used_up": "Ended after too many tries",
}
_COUNTS = HEALTH_COUNTS | TOOL_COUNTS | {"steps": "Steps"}
_FLAGS = {"Find": "find_sr", "Nav": "nav_sr_20cm", "Interact": "interact_sr"}


@dataclass(frozen=True)
class AnalysedRun(ReportRun):
    """A run with its rates and the analysis of its episodes."""

    protocol: str
    rates: dict[str, Interval]  # and the columns of Table 2 that are not rates
    analysis: RunAnalysis

    @property
    def calls_tools(self) -> bool:
        return self.result.protocol == TOOLS_PROTOCOL

    @cached_property
    def successes(self) -> dict[str, bool]:
        """Whether each scored episode succeeded by the headline rate, by its key in the list."""
        pairs = zip(self.compared.rollouts, self.analysis.rows, strict=True)
        return {rollout.key: getattr(row, HEADLINE) for rollout, row in reversed([*pairs])}

    def outcomes(self, baseline: "AnalysedRun") -> dict[str, str]:
        """Won, lost or tied, for each episode that both runs have scored."""
        gaps = {key: own - baseline.successes[key] for key, own in self.successes.items() if key in baseline.successes}
        return {key: {1: "won", -1: "lost", 0: "tied"}[gap] for key, gap in gaps.items()}

    def filters(self, values: dict[str, str]) -> dict[str, str]:
        return {"Run": self.label.name, **values}


def episode_listing(runs: Sequence[AnalysedRun]) -> Listing:
    baseline = next((run for run in runs if run.successes), runs[0])
    entries: list[ListingEntry] = []
    for index, run in enumerate(runs):
        outcomes = {} if run is baseline else run.outcomes(baseline)
        for entry in _release_entries(index, run) if run.result.from_release else _run_entries(index, run):
            entries.append(replace(entry, values={**entry.values, AGAINST: outcomes.get(entry.key)}))
    any_unscored = any(entry.values["Status"] != "scored" for entry in entries)
    counts = HEALTH_COUNTS | (TOOL_COUNTS if any(run.calls_tools for run in runs) else {})
    columns = [
        Column("Category", "choice", listed=False, fact=False),
        Column("Scene", "choice", listed=False, fact=False),
        Column("Status", "choice", listed=any_unscored, fact=any_unscored),
        Column("Difficulty", "choice", order=[*TIERS, UNRATED]),
        *(Column(title, "flag") for title in _FLAGS),
        Column("Cause", "choice", order=[*CAUSE_NAMES.values()]),
        Column(AGAINST, "choice", order=("won", "lost", "tied"), listed=False, fact=False),
        Column("Steps", "number"),
        Column("Left (m)", "number", 2),
        Column("Coll. %", "number"),
        *(Column(title, "number", listed=False) for title in counts.values()),
        Column("Unfinished because", "text", listed=False),
    ]
    return Listing(columns, entries, csv_columns=[*episode_table([]).columns, "status"])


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
        yield _entry(index, run, key, values, files, rows.get(key))


def _release_entries(index: int, run: AnalysedRun) -> Iterator[ListingEntry]:
    """The release's episodes get the keys that ours have, so that the two can be viewed side by side."""
    output, seen = run.judged.output, set()
    for rollout, row in zip(run.compared.rollouts, run.analysis.rows, strict=True):
        files = EpisodeFiles(output, rollout.folder, None, row.scene, row.category, is_house(row.scene))
        values = {"Category": row.category, "Scene": row.scene, **_score_values(row)}
        key = row.key if rollout.key in seen else rollout.key  # shards may hold a rollout twice
        yield _entry(index, run, key, values, files, row)
        seen.add(key)
    for key, cause in run.judged.unfinished.items():
        yield _entry(index, run, key, unfinished_values(cause), EpisodeFiles(output, output / key), None)


def _entry(
    index: int, run: AnalysedRun, key: str, values: Mapping[str, Value], files: EpisodeFiles, row: EpisodeRow | None
) -> ListingEntry:
    started = files.folder.exists() or (files.journal and files.journal.exists())
    detail = partial(episode_detail, files) if started else None
    known = vars(row) if row else {"run": run.label.name, "key": key, "scene": files.scene, "category": files.category}
    exported = known | {"status": values["Status"]}
    return ListingEntry(run=index, key=key, values=values, exported=exported, detail=detail, sources=files.paths)


def _score_values(row: EpisodeRow | None) -> dict[str, Value]:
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


def _health_values(folder: Path, journal: Path) -> dict[str, Value]:
    try:
        counts = read_object(folder / "health.json", "rollout")["counts"]
        return {title: float(counts.get(key, 0)) for key, title in _COUNTS.items()}
    except (InputError, AttributeError, KeyError, TypeError, ValueError):  # recount, as the totals do
        log = read_journal(journal)[0]
        return {_COUNTS[key]: count for key, count in (episode_health(log) if log else {}).items() if key in _COUNTS}
