"""From the `metrics.json` of many episodes to `metrics_summary.json`."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from clawfleet.engine.metrics.collision import GROUPS

Row = dict[str, Any]

_ALL_EPISODES = ("find_sr", "geo_find_sr", "nav_sr_20cm", "geo_nav_sr_20cm", "nav_sr_1m")
SEATED = ("interact_sr", "geo_interact_sr")  # over seat episodes only


def summarise(episodes: Sequence[Row]) -> Row:
    success = [episode.get("success", {}) for episode in episodes]
    interact = [row for row in success if row.get("is_interact_episode")]
    physical = [episode for episode in episodes if episode.get("body_scene", {}).get("physical_metrics_eligible")]
    scenes = [episode["body_scene"] for episode in physical]
    by_group = [scene.get("by_body_group_step_fraction", {}) for scene in scenes]
    costs = [episode.get("cost", {}) for episode in episodes]
    return {
        "schema": "humanclaw_paper_metrics_summary_v1",
        "counts": {
            "episodes": len(episodes),
            "interact_episodes": len(interact),
            "physical_metric_episodes": len(physical),
            "initial_penetration_excluded": len(episodes) - len(physical),
        },
        "high_level_success_percent": {
            **{key: _rate(success, key) for key in _ALL_EPISODES},
            **{key: _rate(interact, key) for key in SEATED},
        },
        "body_scene": {
            "collision_step_percent": _percent(scenes, "collision_step_fraction"),
            "collision_by_body_group_percent": {group: _percent(by_group, group) for group in GROUPS},
            "disturbed_objects_per_episode": _mean(s.get("affected_dynamic_object_count") for s in scenes),
            "disturbed_object_path_length_mean_m": _ratio(
                scenes, "affected_object_path_length_sum_m", "mapped_affected_dynamic_object_count"
            ),
        },
        "action_quality": {
            "motion_jerk_m_s3": _mean(e.get("action_quality", {}).get("motion_jerk_m_s3") for e in physical)
        },
        "cost": {
            "average_steps": _mean(cost.get("decision_steps") for cost in costs),
            "input_tokens_per_step": _ratio(costs, "input_tokens", "decision_steps"),
            "visible_output_tokens_per_step": _ratio(costs, "visible_output_tokens", "decision_steps"),
            "token_sources": sorted({str(cost.get("token_source")) for cost in costs}),
        },
    }


def _mean(values: Iterable[float | None]) -> float | None:
    # fsum is exact, so the order in which episodes finished cannot move the last digit.
    known = [value for value in values if value is not None and math.isfinite(value)]
    return math.fsum(known) / len(known) if known else None


def _rate(rows: Sequence[Row], key: str) -> float | None:
    return 100.0 * sum(bool(row.get(key)) for row in rows) / len(rows) if rows else None


def _percent(rows: Sequence[Row], key: str) -> float | None:
    return 100.0 * (_mean(row.get(key) for row in rows) or 0.0) if rows else None


def _ratio(rows: Sequence[Row], over: str, under: str) -> float | None:
    total = math.fsum(row.get(under) or 0 for row in rows)
    return math.fsum(row.get(over) or 0 for row in rows) / total if total else None
