"""The fields of a `metrics.json` that summaries and episode rows read.

A run's rates: what each episode adds to them, their intervals, and how far unfinished episodes could move them.

Tables 2 and 4 of the HumanCLAW paper (arXiv 2607.27180), by the column names of our tables.

A run scored again from its journals, under other thresholds. Nothing is written.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import reduce
from itertools import repeat
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError, ValidationInfo, model_validator

from clawfleet.analysis.base import EpisodeMetrics, RunResult, scene_of
from clawfleet.analysis.react import results as measures
from clawfleet.analysis.statistics import Interval, rate_interval
from clawfleet.engine.metrics.config import ScoringConfig
from clawfleet.engine.metrics.score import BODY_GROUPS, SEAT_METRICS, score, summarise
from clawfleet.engine.release.profile import MetricsSection
from clawfleet.engine.store import journal
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.engine.tasks.episode import SEAT_CATEGORIES
from clawfleet.errors import InputError
from clawfleet.utils.pool import process_map
from clawfleet.utils.strict_model import describe_error

PLANNER_LABELS = {
    "visible_state": "Sees",
    "mid_level_progress_analysis": "Progress",
    "mid_level_goal": "Aim",
    "low_level_action_reasoning": "Reasoning",
}

Count = Annotated[int, Field(ge=0, le=2**53)]


class _MetricsSection(BaseModel, strict=True):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, row: Any, info: ValidationInfo) -> Any:
        if not isinstance(row, dict):
            raise ValueError(f"expected a JSON object, found {type(row).__name__}")
        return {key: value for key, value in row.items() if value is not None} if info.context else row


class _Success(_MetricsSection):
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


class _BodyScene(_MetricsSection):
    physical_metrics_eligible: bool = False
    collision_step_fraction: float | None = None
    by_body_group_step_fraction: dict[str, float | None] = {}
    affected_dynamic_object_count: Count | None = None
    mapped_affected_dynamic_object_count: Count = 0
    affected_object_path_length_sum_m: float = 0.0


class _Quality(_MetricsSection):
    motion_jerk_m_s3: float | None = None


class _Cost(_MetricsSection):
    decision_steps: Count | None = None
    input_tokens: Count = 0
    visible_output_tokens: Count = 0
    token_source: str | None = None


class HumanClawMetricsFile(_MetricsSection):
    profile: str | None = None
    episode: dict[str, Any] = {}
    success: _Success
    body_scene: _BodyScene = _BodyScene()
    action_quality: _Quality = _Quality()
    cost: _Cost = _Cost()


def validate_metrics(
    row: dict[str, Any], path: Path, *, null_is_absent: bool, form: type[BaseModel] = HumanClawMetricsFile
) -> dict[str, Any]:
    """Those fields of `row`, none absent. `path` is for the error."""
    try:
        return form.model_validate(row, context=null_is_absent).model_dump()
    except ValidationError as error:
        raise InputError(f"metrics {path}: {describe_error(error)}") from None


# key in the summary: column of the tables
SUCCESS = {
    "find_sr": "FindSR",
    "geo_find_sr": "GeoFindSR",
    "nav_sr_20cm": "NavSR@20cm",
    "geo_nav_sr_20cm": "GeoNavSR@20cm",
    "nav_sr_1m": "NavSR@1m",
    "interact_sr": "InteractSR",
    "geo_interact_sr": "GeoInteractSR",
}
COLLISION = "collision_step_percent"
COLUMNS = SUCCESS | {COLLISION: "Coll. %"}
_SEAT_KEY = re.compile(rf"_({'|'.join(SEAT_CATEGORIES)})(_r\d+|/rollout_\d+)?$")  # our keys, and the release's folders


def rate_named(name: str, among: dict[str, str]) -> str:
    """From its key or its column, in any case."""
    for key, column in among.items():
        if name.strip().lower() in (key, column.lower()):
            return key
    raise ValueError(f"expected one of {', '.join(among)}")


def episode_value(metrics: EpisodeMetrics, rate: str) -> float | None:
    """From 0 to 1, or None if the episode does not count. `rate` may also be a body group, for its collisions."""
    if rate in measures.COLUMNS:
        return measures.scene_value(metrics, rate)
    if rate in SUCCESS:
        success = metrics["success"]
        return (
            float(bool(success.get(rate))) if rate not in SEAT_METRICS or success.get("is_interact_episode") else None
        )
    body = metrics.get("body_scene") or {}
    groups = body.get("by_body_group_step_fraction") or {}
    share = body.get("collision_step_fraction") if rate == COLLISION else groups.get(rate)
    counts = body.get("physical_metrics_eligible") and share is not None and math.isfinite(share)
    return min(max(share or 0.0, 0.0), 1.0) if counts else None


def rate_intervals(result: RunResult) -> dict[str, Interval]:
    """For each rate that some episode counts toward."""
    found = {}
    for rate in *SUCCESS, COLLISION, *BODY_GROUPS:
        rows = [(x, scene_of(row)) for row in result.episodes.values() if (x := episode_value(row, rate)) is not None]
        if rows:
            found[rate] = rate_interval([x for x, _ in rows], [scene for _, scene in rows])
    return found


def rate_extremes(result: RunResult) -> dict[str, tuple[float, float]]:
    """Each success rate in percent, were every unfinished episode to fail, and were every one to succeed."""
    found = {}
    for rate in SUCCESS if result.unfinished else ():
        known = [x for row in result.episodes.values() if (x := episode_value(row, rate)) is not None]
        left = sum(rate not in SEAT_METRICS or bool(_SEAT_KEY.search(key)) for key in result.unfinished)
        if total := len(known) + left:
            found[rate] = (100 * sum(known) / total, 100 * (sum(known) + left) / total)
    return found


_COLUMNS = (*COLUMNS.values(), "#Dtb", "dDtb (m)", "Jerk (m/s^3)", "Steps", "Input tokens/step", "Output tokens/step")
_ROWS = {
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
PAPER_SCORES = {model: dict(zip(_COLUMNS, row, strict=True)) for model, row in _ROWS.items()}

_SUCCESS_PATH, _GROUP = "high_level_success_percent.", "body_scene.collision_by_body_group_percent."
# title: {column: (place in the summary, decimals)}
TABLES = {
    "Success (%)": {
        "Episodes": ("counts.episodes", 0),
        **{column: (_SUCCESS_PATH + rate, 1) for rate, column in SUCCESS.items()},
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


def summary_cell(summary: Any, place: str, decimals: int) -> str:
    if not summary:
        return "0" if place == "counts.episodes" else "n/a"
    value = reduce(dict.__getitem__, place.split("."), summary)
    return "n/a" if value is None else f"{value:.{decimals}f}"


THRESHOLDS = tuple(field.name for field in fields(ScoringConfig) if field.name in MetricsSection.model_fields)
_BYTES_PER_PROCESS = 32 << 20  # of journals; fewer are read sooner than a process starts

Thresholds = dict[str, float]
Rescored = tuple[dict[str, Any], Thresholds]  # the scores, and those thresholds that are not the episode's own


def parse_thresholds(settings: Sequence[str]) -> Thresholds:
    """Each is NAME=VALUE, within a profile's limits."""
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
    journals = [*map(_journals, results)]
    paths = [path for own in journals for path in own.values()]
    processes = min(cores, sum(path.stat().st_size for path in paths if path.exists()) // _BYTES_PER_PROCESS)
    with process_map(processes, chunksize=8) as each:
        found = dict(zip(paths, each(_rescore, paths, repeat(thresholds)), strict=True))
    return [
        _with_scores(result, own, {key: found[path] for key, path in own.items()})
        for result, own in zip(results, journals, strict=True)
    ]


def _journals(result: RunResult) -> dict[str, Path]:
    if result.planned is None:
        raise InputError(f"--recompute: {result.output} holds rollouts without journals, as the release writes them")
    manifest = read_manifest(result.output)
    if not manifest.settings.metrics:
        raise InputError(f"--recompute: {result.output} was run with --no-metrics, so its journals hold no contacts")
    return {e.key: journal.journal_path(result.output, e) for e in manifest.episodes if e.key in result.episodes}


def _rescore(path: Path, thresholds: Any) -> Rescored | str:
    """A text says why the journal gives no scores."""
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


def _with_scores(result: RunResult, paths: dict[str, Path], found: dict[str, Rescored | str]) -> RunResult:
    """An episode whose journal is lost or damaged is left without a score."""
    scored = {key: each for key, each in found.items() if not isinstance(each, str)}
    if lost := {key: each for key, each in found.items() if isinstance(each, str)}:
        cause = "a journal is lost or damaged, so its episode cannot be scored again"
        result = replace(
            result,
            unfinished=result.unfinished | dict.fromkeys(lost, cause),
            cause=result.cause or cause,
            damaged=result.damaged | {paths[key].relative_to(result.output).as_posix(): lost[key] for key in lost},
        )
    if not scored:
        return replace(result, episodes={}, summary=None)
    changes = list(dict.fromkeys(f"{name}={value}" for _, own in scored.values() for name, value in own.items()))
    episodes = {key: metrics for key, (metrics, _) in scored.items()}
    return replace(
        result,
        name=f"{result.name} ({', '.join(changes)})" if changes else result.name,
        episodes=episodes,
        summary=summarise([*episodes.values()]) | ({"simulated": True} if result.simulated else {}),
        comparable=result.comparable and not changes,
        differences=[*result.differences, *(f"scored again with {change}" for change in changes)],
    )
