"""NavSR: the body ends next to a target, and the agent chose to stop."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from clawfleet.engine.metrics.rules import PAPER_SCORING, Scoring


def box_distance(points: ArrayLike, boxes: ArrayLike) -> float:
    """The least distance from any of (N, 3) points to any of (M, 2, 3) axis-aligned boxes."""
    at = np.asarray(points, dtype=np.float64).reshape(-1, 1, 3)
    corners = np.sort(np.asarray(boxes, dtype=np.float64).reshape(-1, 2, 3), axis=1)
    if not len(at) or not len(corners):
        raise ValueError("a distance needs at least one body point and one target")
    gaps = np.maximum(np.maximum(corners[:, 0] - at, at - corners[:, 1]), 0.0)
    return float(np.linalg.norm(gaps, axis=-1).min())


def nav_scores(distance: float, active_stop: bool, rules: Scoring = PAPER_SCORING) -> dict[str, Any]:
    return {
        "nav_sr_20cm": distance <= rules.nav_distance_m and active_stop,
        "geo_nav_sr_20cm": distance <= rules.nav_distance_m,
        "nav_sr_1m": distance < rules.nav_relaxed_distance_m and active_stop,
        "final_body_target_aabb_distance_m": distance,
        "active_stop": active_stop,
    }
