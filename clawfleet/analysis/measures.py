"""What `compare` estimates: a task's rates and means, and the columns of HumanCLAW's Table 2 that are not rates."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from clawfleet.analysis.base import EpisodeMetrics, TaskAnalysis, scene_of
from clawfleet.analysis.humanclaw import COLLISION, COLUMNS, HUMANCLAW, TASK_SUCCESS
from clawfleet.analysis.statistics import (
    Interval,
    difference_interval,
    mean_interval,
    ratio_difference_interval,
    ratio_interval,
)


class EpisodeScore(NamedTuple):
    """What one episode adds to a measure, averaged over its seeds and rollouts."""

    value: float
    weight: float  # 1, unless the measure is per step or per object
    scene: str


@dataclass(frozen=True)
class Measure:
    """A rate, which is shown in percent, or else a mean in its own unit."""

    task: TaskAnalysis
    key: str
    heading: str
    is_rate: bool = True
    decimals: int = 1

    def observe(self, metrics: EpisodeMetrics) -> tuple[float, float] | None:
        """One rollout's value and weight, or None if it does not count."""
        return None if (value := self.task.value(metrics, self.key)) is None else (value, 1.0)

    def score(self, repeats: Sequence[EpisodeMetrics], episode: str) -> EpisodeScore | None:
        if not (found := [*filter(None, map(self.observe, repeats))]):
            return None
        value, weight = (math.fsum(column) / len(found) for column in zip(*found, strict=True))
        return EpisodeScore(value, weight, scene_of(repeats[0], episode))

    def estimate(self, scores: Collection[EpisodeScore]) -> float | None:
        """None if there is nothing to average over, as for the path length when no object was disturbed."""
        weight = math.fsum(score.weight for score in scores)
        return (100 if self.is_rate else 1) * (math.fsum(score.value for score in scores) / weight) if weight else None

    def interval(self, scores: Collection[EpisodeScore]) -> Interval:
        return self.task.interval([(score.value, score.scene) for score in scores], not self.is_rate)

    def difference(self, own: Sequence[EpisodeScore], other: Sequence[EpisodeScore], alpha: float) -> Interval:
        """`own` and `other` are two arms' scores in the same episodes."""
        gaps = [a.value - b.value for a, b in zip(own, other, strict=True)]
        return difference_interval(gaps, [a.scene for a in own], alpha) if self.is_rate else mean_interval(gaps, alpha)


@dataclass(frozen=True, kw_only=True)
class RatioMeasure(Measure):
    """The total of a field of `metrics.json` over the total of another, as the release's summary computes it."""

    section: str
    numerator: str
    denominator: str | None = None  # None divides by the number of episodes

    def observe(self, metrics: EpisodeMetrics) -> tuple[float, float] | None:
        if self.section != "cost" and not (metrics.get("body_scene") or {}).get("physical_metrics_eligible"):
            return None
        row = metrics.get(self.section) or {}
        value = row.get(self.numerator)
        found = (value or 0, row.get(self.denominator) or 0) if self.denominator else (value, 1)
        return None if found[0] is None or not math.isfinite(found[0]) else (found[0], found[1])

    def interval(self, scores: Collection[EpisodeScore]) -> Interval:
        values, weights, scenes = zip(*scores, strict=True)
        return ratio_interval(values, weights, scenes)

    def difference(self, own: Sequence[EpisodeScore], other: Sequence[EpisodeScore], alpha: float) -> Interval:
        pairs = ([score[:2] for score in scores] for scores in (own, other))
        return ratio_difference_interval(next(pairs), next(pairs), [score.scene for score in own], alpha)


def _ratio(key: str, heading: str, decimals: int, field: str, per: str | None = None) -> RatioMeasure:
    section, numerator = field.split(".")
    return RatioMeasure(HUMANCLAW, key, heading, False, decimals, section=section, numerator=numerator, denominator=per)


# The keys are those of metrics_summary.json.
RATIOS = [
    _ratio("disturbed_objects_per_episode", "#Dtb", 2, "body_scene.affected_dynamic_object_count"),
    _ratio(
        "disturbed_object_path_length_mean_m",
        "dDtb (m)",
        2,
        "body_scene.affected_object_path_length_sum_m",
        per="mapped_affected_dynamic_object_count",
    ),
    _ratio("motion_jerk_m_s3", "Jerk (m/s^3)", 1, "action_quality.motion_jerk_m_s3"),
    _ratio("average_steps", "Steps", 1, "cost.decision_steps"),
    _ratio("input_tokens_per_step", "Input tokens/step", 0, "cost.input_tokens", per="decision_steps"),
    _ratio(
        "visible_output_tokens_per_step", "Output tokens/step", 0, "cost.visible_output_tokens", per="decision_steps"
    ),
]
TABLE_2 = ["find_sr", "nav_sr_20cm", "interact_sr", COLLISION, *(measure.key for measure in RATIOS)]
TABLE_4 = ["geo_find_sr", "geo_nav_sr_20cm", "nav_sr_1m", "geo_interact_sr"]
HUMANCLAW_MEASURES = {
    key: Measure(HUMANCLAW, key, COLUMNS.get(key) or TASK_SUCCESS[key]) for key in COLUMNS | TASK_SUCCESS
}
HUMANCLAW_MEASURES |= {measure.key: measure for measure in RATIOS}


def task_measures(task: TaskAnalysis, episodes: Sequence[EpisodeMetrics]) -> dict[str, Measure]:
    """All that can be compared in these episodes, by key."""
    if task is HUMANCLAW:
        return HUMANCLAW_MEASURES
    means = task.means(episodes)
    return {
        key: Measure(task, key, heading, key not in means, 2 if key in means else 1)
        for key, heading in task.columns(episodes).items()
    }


def ratio_intervals(episodes: Iterable[EpisodeMetrics]) -> dict[str, Interval]:
    """The interval of each of `RATIOS` that these rollouts of one run define."""
    rows = [*episodes]
    scores = {measure: [*filter(None, (measure.score([row], "") for row in rows))] for measure in RATIOS}
    return {measure.key: measure.interval(own) for measure, own in scores.items() if measure.estimate(own) is not None}
