"""Disturbance: loose objects that the body touched, directly or through others, and how far they then travelled."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np


def disturbance_scores(
    touches: Iterable[tuple[int, str]], pairs: Iterable[tuple[int, str, str]], tracks: Mapping[str, np.ndarray]
) -> dict[str, Any]:
    """Frames count from the episode's first. A track is an object's (T, 3) positions, NaN where unknown."""
    touched: dict[int, set[str]] = defaultdict(set)
    touching: dict[int, list[tuple[str, str]]] = defaultdict(list)
    for frame, name in touches:
        touched[frame].add(name)
    for frame, a, b in pairs:
        touching[frame].append((a, b))

    first_frame: dict[str, int] = {}
    for frame in sorted({*touched, *touching}):
        reached = touched[frame]
        while True:
            for name in reached:
                first_frame.setdefault(name, frame)
            reached = {
                b if a in first_frame else a for a, b in touching[frame] if (a in first_frame) != (b in first_frame)
            }
            if not reached:
                break

    lengths = [
        _path_length(tracks[name][frame:])
        for name, frame in sorted(first_frame.items())
        if name in tracks and np.isfinite(tracks[name]).all(axis=1).any()
    ]
    direct = len(set().union(*touched.values()))
    return {
        "affected_dynamic_object_count": len(first_frame),
        "direct_dynamic_object_count": direct,
        "indirect_dynamic_object_count": len(first_frame) - direct,
        "mapped_affected_dynamic_object_count": len(lengths),
        "affected_object_path_length_sum_m": sum(lengths, 0.0),
        "affected_object_path_length_mean_m": sum(lengths) / len(lengths) if lengths else None,
    }


def _path_length(track: np.ndarray) -> float:
    known = track[np.isfinite(track).all(axis=1)].astype(np.float64)
    return float(np.linalg.norm(np.diff(known, axis=0), axis=1).sum())
