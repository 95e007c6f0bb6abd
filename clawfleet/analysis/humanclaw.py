"""The analysis of HumanCLAW runs: the paper's rates and tables, and scoring a run again under other thresholds."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import fields, replace
from functools import partial, reduce
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError, ValidationInfo, model_validator

from clawfleet.analysis.base import (
    EpisodeMetrics,
    Json,
    RecordedAction,
    RunResult,
    TaskAnalysis,
    recorded_verdict,
    run_label,
    scene_of,
    with_marks,
)
from clawfleet.analysis.protocols import protocol_name, protocol_sentence
from clawfleet.analysis.statistics import ONE_SCENE, Interval
from clawfleet.engine.metrics.config import ScoringConfig
from clawfleet.engine.metrics.score import BODY_GROUPS, SEAT_METRICS, score, summarise
from clawfleet.engine.release.profile import MetricsSection
from clawfleet.engine.store import journal
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.engine.store.trajectories import BEFORE, TrajectoryFile
from clawfleet.engine.tasks.episode import SEAT_CATEGORIES, Episode
from clawfleet.errors import InputError
from clawfleet.utils.markup import markdown, markdown_table
from clawfleet.utils.pool import WorkerPool
from clawfleet.utils.strict_model import describe_error

# key in the summary: column heading
SUCCESS = {
    "find_sr": "FindSR",
    "geo_find_sr": "GeoFindSR",
    "nav_sr_20cm": "NavSR@20cm",
    "geo_nav_sr_20cm": "GeoNavSR@20cm",
    "nav_sr_1m": "NavSR@1m",
    "interact_sr": "InteractSR",
    "geo_interact_sr": "GeoInteractSR",
}
# As the work on tool-calling agents counts success: NavSR@20cm where no sitting is asked for, else InteractSR.
TASK_SUCCESS = {"navigation_sr": "Navigation", "interact_sr": "Interaction", "overall_sr": "Overall"}
TASK_SUCCESS_TITLE = "Success (%) as tool-calling agents report it, with 95% intervals"
COLLISION = "collision_step_percent"
COLUMNS = SUCCESS | {COLLISION: "Coll. %"}

_SUCCESS, _GROUP = "high_level_success_percent.", "body_scene.collision_by_body_group_percent."
# title: {column heading: (dotted path in the summary, decimals)}
TABLES = {
    "Success (%)": {
        "Episodes": ("counts.episodes", 0),
        **{column: (_SUCCESS + rate, 1) for rate, column in SUCCESS.items()},
    },
    "Body and scene": {
        "Coll. %": ("body_scene.collision_step_percent", 1),
        "Hand/arm %": (_GROUP + "hand_arm", 1),
        "Torso %": (_GROUP + "torso", 1),
        "Leg %": (_GROUP + "leg", 1),
        "Head %": (_GROUP + "head", 1),
        "#Dtb": ("body_scene.disturbed_objects_per_episode", 2),
        "dDtb (m)": ("body_scene.disturbed_object_path_length_mean_m", 2),
    },
    "Motion and cost": {
        "Jerk (m/s^3)": ("action_quality.motion_jerk_m_s3", 1),
        "Steps": ("cost.average_steps", 1),
        "Input tokens/step": ("cost.input_tokens_per_step", 0),
        "Output tokens/step": ("cost.visible_output_tokens_per_step", 0),
    },
}
# title: {rate: column heading}
_INTERVAL_TABLES = {
    "Success (%), 95% interval": SUCCESS,
    "Collisions (%), 95% interval": {
        path.rpartition(".")[2]: column for column, (path, _) in TABLES["Body and scene"].items() if "%" in column
    },
}

# Tables 2 and 4 of the HumanCLAW paper (arXiv 2607.27180), under our column headings.
_PAPER_COLUMNS = (*COLUMNS.values(), "#Dtb", "dDtb (m)", *TABLES["Motion and cost"])
_PAPER_ROWS = {
    "GPT-5.5": (55.1, 63.2, 13.9, 27.7, 15.5, 3.4, 9.7, 43.4, 1.53, 1.56, 4.2, 82.4, 4360, 354),
    "Gemini-3.1": (64.9, 69.9, 42.4, 44.7, 52.5, 16.8, 21.4, 39.5, 1.50, 1.22, 5.7, 59.1, 5890, 311),
    "Gemini-2.5": (58.5, 66.4, 21.6, 23.6, 31.0, 3.5, 4.5, 37.7, 1.35, 3.03, 8.7, 71.3, 6412, 401),
    "Claude-4.8": (32.6, 55.7, 8.6, 13.5, 11.4, 1.5, 2.2, 44.2, 1.73, 2.76, 5.3, 81.0, 7047, 625),
    "Gemma-4-31B": (58.1, 67.7, 28.7, 35.6, 33.4, 11.1, 17.9, 40.1, 1.66, 1.86, 4.8, 78.5, 4632, 322),
    "Qwen3.6-27B": (51.0, 62.8, 20.9, 34.8, 24.2, 0.2, 0.3, 43.0, 1.95, 2.16, 6.5, 81.6, 4862, 482),
    "Qwen3.6-35B-A3B": (44.6, 59.0, 5.8, 14.0, 11.4, 0.0, 0.0, 34.6, 1.45, 2.38, 7.4, 74.0, 4766, 477),
    "Qwen3.5-27B": (37.8, 48.9, 13.5, 17.7, 19.2, 0.0, 0.0, 34.5, 0.93, 2.38, 6.8, 37.6, 4641, 473),
    "InternVL3.5-38B": (46.8, 59.1, 0.8, 12.6, 1.6, 0.0, 0.0, 51.2, 1.90, 2.56, 7.2, 93.0, 4459, 309),
}
PAPER_SCORES = {model: dict(zip(_PAPER_COLUMNS, row, strict=True)) for model, row in _PAPER_ROWS.items()}

# field of the planner's reply: its label in videos and reports
PLANNER_LABELS = {
    "visible_state": "Sees",
    "mid_level_progress_analysis": "Progress",
    "mid_level_goal": "Aim",
    "low_level_action_reasoning": "Reasoning",
}

_SEAT_KEY = re.compile(rf"_({'|'.join(SEAT_CATEGORIES)})(_r\d+|/rollout_\d+)?$")  # our keys, and the release's folders

Count = Annotated[int, Field(ge=0, le=2**53)]


class _MetricsSection(BaseModel, strict=True):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, row: Any, info: ValidationInfo) -> Any:
        """With a true validation context, a null counts as an absent field, as it does for the release."""
        if not isinstance(row, dict):
            raise ValueError(f"expected a JSON object, found {type(row).__name__}")
        return {key: value for key, value in row.items() if value is not None} if info.context else row


class _SuccessSection(_MetricsSection):
    find_sr: bool = False
    geo_find_sr: bool = False
    nav_sr_20cm: bool = False
    geo_nav_sr_20cm: bool = False
    nav_sr_1m: bool = False
    is_interact_episode: bool = False
    interact_sr: bool = False
    geo_interact_sr: bool = False
    active_stop: bool | None = None
    n_sit: Count | None = None
    max_target_pixel_count: Count | None = None
    find_pixel_threshold: int | None = None
    final_body_target_aabb_distance_m: float | None = None


class _BodySection(_MetricsSection):
    physical_metrics_eligible: bool = False
    collision_step_fraction: float | None = None
    by_body_group_step_fraction: dict[str, float | None] = {}
    affected_dynamic_object_count: Count | None = None
    mapped_affected_dynamic_object_count: Count = 0
    affected_object_path_length_sum_m: float = 0.0


class _QualitySection(_MetricsSection):
    motion_jerk_m_s3: float | None = None


class _CostSection(_MetricsSection):
    decision_steps: Count | None = None
    input_tokens: Count = 0
    visible_output_tokens: Count = 0
    token_source: str | None = None


class HumanClawMetricsFile(_MetricsSection):
    """The fields of a `metrics.json` that summaries and episode rows read."""

    profile: str | None = None
    episode: dict[str, Any] = {}
    success: _SuccessSection
    body_scene: _BodySection = _BodySection()
    action_quality: _QualitySection = _QualitySection()
    cost: _CostSection = _CostSection()


def validate_metrics(row: EpisodeMetrics, path: Path) -> EpisodeMetrics:
    """The fields of `HumanClawMetricsFile`, with defaults for those that are absent or null. Errors name `path`."""
    try:
        return HumanClawMetricsFile.model_validate(row, context=True).model_dump()
    except ValidationError as error:
        raise InputError(f"metrics {path}: {describe_error(error)}") from None


class HumanClawAnalysis(TaskAnalysis):
    """Its exported rows and breakdowns need maps of the scenes, and are in `analysis/episodes.py`."""

    metrics_file = HumanClawMetricsFile
    scores_key = "success"
    success = SUCCESS
    default_metric = "nav_sr_20cm"
    running = {"find_sr": "Find", "nav_sr_20cm": "Nav", "interact_sr": "Interact"}  # noqa: RUF012
    has_actions = True

    def value(self, metrics: EpisodeMetrics, metric: str) -> float | None:
        """`metric` may also be a body group, for that group's share of steps with a collision."""
        if metric in ("navigation_sr", "overall_sr"):
            if not metrics["success"].get("is_interact_episode"):
                return self.value(metrics, "nav_sr_20cm")
            return self.value(metrics, "interact_sr") if metric == "overall_sr" else None
        if metric in SUCCESS:
            success = metrics["success"]
            counts = metric not in SEAT_METRICS or success.get("is_interact_episode")
            return float(bool(success.get(metric))) if counts else None
        body = metrics.get("body_scene") or {}
        groups = body.get("by_body_group_step_fraction") or {}
        share = body.get("collision_step_fraction") if metric == COLLISION else groups.get(metric)
        counts = body.get("physical_metrics_eligible") and share is not None and math.isfinite(share)
        return min(max(share or 0.0, 0.0), 1.0) if counts else None

    def columns(self, episodes: Sequence[EpisodeMetrics]) -> dict[str, str]:
        return COLUMNS

    def means(self, episodes: Sequence[EpisodeMetrics]) -> Collection[str]:
        return ()

    def summarise(self, episodes: Sequence[EpisodeMetrics]) -> Json:
        return summarise(episodes)

    def tables(self, results: Sequence[RunResult]) -> list[str]:
        judged, labels, blocks = [*map(self.judged, results)], [*map(run_label, results)], []
        if not any(result.summary for result in judged):
            return []

        names = [markdown(result.name) for result in results]
        protocols = protocol_sentence(zip(names, map(protocol_name, results), strict=True))

        def add(title: str, columns: Iterable[str], rows: Iterable[list[str]]) -> None:
            if labelled := [[label, *row] for label, row in zip(labels, rows, strict=True) if row]:
                blocks.append(markdown_table(title, [["Agent", *columns], *labelled]))

        for title, paths in TABLES.items():
            add(title, paths, ([summary_cell(result.summary, *path) for path in paths.values()] for result in judged))
        intervals = [*map(rate_intervals, judged)]
        for title, rates in _INTERVAL_TABLES.items():
            cells = ([own[rate].bounds_text("-") if rate in own else "n/a" for rate in rates] for own in intervals)
            add(title, rates.values(), cells)
        if any(result.protocol for result in results):
            add(TASK_SUCCESS_TITLE, TASK_SUCCESS.values(), map(_task_success_cells, intervals))
        if any(interval.scenes == 1 for own in intervals for interval in own.values()):
            blocks.append(ONE_SCENE)
        title = "Success (%), worst and best case: the unfinished episodes all fail, or all succeed"
        add(title, SUCCESS.values(), (extreme_cells(result, "-") for result in results))
        return [*blocks, protocols]

    def statistics(self, result: RunResult) -> Json:
        return {
            "intervals": {rate: interval._asdict() for rate, interval in rate_intervals(self.judged(result)).items()},
            "extremes": {rate: {"worst": low, "best": high} for rate, (low, high) in rate_extremes(result).items()},
        }

    def report(self, folders: Sequence[Path], release: Path | None, dataset: Path | None) -> Any:
        return resolve_name("clawfleet.analysis.report.humanclaw:humanclaw_report")(folders, release, dataset)

    def actions(self, folder: Path, metrics: EpisodeMetrics) -> list[RecordedAction] | None:
        if (actions := read_actions(folder)) is None:
            return None
        if metrics["success"].get("active_stop"):
            actions.append(RecordedAction("stand", "", "Stop"))
        elif ((metrics.get("cost") or {}).get("decision_steps") or 0) > len(actions):
            actions.append(RecordedAction("", "", "ended early"))
        return actions

    def counts_toward(self, episode: Episode, metric: str) -> bool:
        return metric not in SEAT_METRICS or episode.object_category in SEAT_CATEGORIES


HUMANCLAW = HumanClawAnalysis("HumanCLAW")


def read_actions(folder: Path) -> list[RecordedAction] | None:
    """A rollout's actions, without the Stop, from the only file in which the release keeps them. None if it is lost."""
    keys = [f"step_action_{name}" for name in ("skill", "cond_json", "text")]
    try:
        return [*map(RecordedAction, *map(TrajectoryFile(folder / BEFORE, keys).texts, keys))]
    except InputError:
        return None


def rate_intervals(result: RunResult) -> dict[str, Interval]:
    """The interval of each rate that some episode counts toward."""
    found = {}
    for rate in *(COLUMNS | TASK_SUCCESS), *BODY_GROUPS:
        rows = [(x, scene_of(row)) for row in result.episodes.values() if (x := HUMANCLAW.value(row, rate)) is not None]
        if rows:
            found[rate] = HUMANCLAW.interval(rows, is_mean=False)
    return found


def _task_success_cells(intervals: dict[str, Interval]) -> list[str]:
    found = map(intervals.get, TASK_SUCCESS)
    return [f"{each.estimate:.1f} ({each.bounds_text('-')})" if each else "n/a" for each in found]


def rate_extremes(result: RunResult) -> dict[str, tuple[float, float]]:
    """Each success rate in percent if every unfinished episode fails, and if every one succeeds."""
    if result.complete:
        return {}
    found = {}
    for rate in SUCCESS:
        known = [x for x, _ in HUMANCLAW.values(result.episodes.values(), rate)]
        left = sum(rate not in SEAT_METRICS or bool(_SEAT_KEY.search(key)) for key in result.unfinished)
        if total := len(known) + left:
            found[rate] = (100 * sum(known) / total, 100 * (sum(known) + left) / total)
    return found


def summary_cell(summary: Any, path: str, decimals: int) -> str:
    """The number at a dotted path in the summary, as text."""
    if not summary:
        return "0" if path == "counts.episodes" else "n/a"
    value = reduce(dict.__getitem__, path.split("."), summary)
    return "n/a" if value is None else f"{value:.{decimals}f}"


def extreme_cells(result: RunResult, dash: str) -> list[str]:
    """The worst and best case of each success rate, as text. Empty if the run is complete or was stopped early."""
    if recorded_verdict(result) or not (found := rate_extremes(result)):
        return []
    return [f"{found[rate][0]:.1f}{dash}{found[rate][1]:.1f}" if rate in found else "n/a" for rate in SUCCESS]


# Scoring again under other thresholds

THRESHOLDS = tuple(field.name for field in fields(ScoringConfig) if field.name in MetricsSection.model_fields)
_BYTES_PER_PROCESS = 32 << 20  # of journals; reading less than this is quicker than starting a process

Thresholds = dict[str, float]
Rescored = tuple[EpisodeMetrics, Thresholds]  # an episode's new metrics, and the thresholds that were changed for it


def parse_thresholds(settings: Sequence[str]) -> Thresholds:
    """Parses the NAME=VALUE of each `--threshold`, and checks it against a profile's limits."""
    typed: dict[str, str] = {}
    for setting in settings:
        name, equals, value = map(str.strip, setting.partition("="))
        if not equals or name not in THRESHOLDS:
            raise InputError(f"--threshold {setting!r}: expected NAME=VALUE, with one of {', '.join(THRESHOLDS)}")
        if name in typed:
            raise InputError(f"--threshold {name}: it is given twice")
        typed[name] = value
    try:
        return MetricsSection.model_validate(typed).model_dump(include=set(typed))
    except ValidationError as error:
        raise InputError(f"--threshold {describe_error(error, MetricsSection)}") from None


def recompute(results: Sequence[RunResult], thresholds: Thresholds, cores: int = 1) -> list[RunResult]:
    """Scores runs again from their journals, under other thresholds. It writes nothing."""
    journals = [*map(_journals, results)]
    paths = [path for own in journals for path in own.values()]
    processes = min(cores, sum(path.stat().st_size for path in paths if path.exists()) // _BYTES_PER_PROCESS)
    with WorkerPool(processes if processes > 1 else 0) as pool:
        found = dict(zip(paths, pool.map(partial(_rescore, thresholds), paths, chunksize=8), strict=True))
    return [_with_scores(result, own, found) for result, own in zip(results, journals, strict=True)]


def _journals(result: RunResult) -> dict[str, Path]:
    if result.from_release:
        raise InputError(f"--recompute: {result.output} holds rollouts without journals, as the release writes them")
    manifest = read_manifest(result.output)
    if not manifest.settings.metrics:
        raise InputError(f"--recompute: {result.output} was run with --no-metrics, so its journals hold no contacts")
    return {e.key: journal.journal_path(result.output, e) for e in manifest.episodes if e.key in result.episodes}


def _rescore(thresholds: Any, path: Path) -> Rescored | str:
    """Scores one journal, or returns the reason why it cannot be scored."""
    try:
        log = journal.decode(path.read_bytes())[0]
    except (OSError, ValueError) as error:
        return getattr(error, "strerror", str(error))
    if not log or not log.finished:
        return "it ends before its episode does"
    if journal.journal_path(path.parents[1], log.start.episode) != path:
        return f"it is that of {log.start.episode.key}"
    changed = {name: value for name, value in thresholds.items() if value != getattr(log.start.scoring, name)}
    log.start = replace(log.start, scoring=replace(log.start.scoring, **thresholds))
    return score(log), changed


def _with_scores(result: RunResult, paths: dict[str, Path], found: dict[Path, Rescored | str]) -> RunResult:
    """An episode whose journal is lost or damaged is left without a score."""
    scored = {key: rescored for key, path in paths.items() if not isinstance(rescored := found[path], str)}
    if lost := {key: reason for key, path in paths.items() if isinstance(reason := found[path], str)}:
        cause = "a journal is lost or damaged, so its episode cannot be scored again"
        result = replace(
            result,
            unfinished=result.unfinished | dict.fromkeys(lost, cause),
            cause=result.cause or cause,
            damaged=result.damaged | {paths[key].relative_to(result.output).as_posix(): lost[key] for key in lost},
        )
    changes = list(dict.fromkeys(f"{name}={value}" for _, own in scored.values() for name, value in own.items()))
    episodes = {key: metrics for key, (metrics, _) in scored.items()}
    return replace(
        result,
        name=with_marks(result.name, changes),
        episodes=episodes,
        summary=HUMANCLAW.summary(episodes.values(), result.simulated),
        comparable=result.comparable and not changes,
        differences=[*result.differences, *(f"scored again with {change}" for change in changes)],
    )
