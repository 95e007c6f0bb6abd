"""Cubic curves over one chunk, for many bodies at once. Time runs from 0 (the last history frame) to 1."""

from itertools import pairwise

import numpy as np

FRAMES = 15
TIMES = np.arange(1, FRAMES + 1) / FRAMES

Value = float | np.ndarray  # one number for all bodies, or (N,)
Knot = tuple[Value, Value, Value]  # time, value, slope per chunk


def spline(*knots: Knot) -> np.ndarray:
    """The Hermite curve through the knots, held before the first and after the last: (N, 15)."""
    columns = [[np.reshape(part, (-1, 1)) for part in knot] for knot in knots]
    curve = columns[0][1]
    for (t0, p0, v0), (t1, p1, v1) in pairwise(columns):
        span = t1 - t0
        u = np.clip((TIMES - t0) / span, 0, 1)
        curve = curve + (p1 - p0) * u * u * (3 - 2 * u) + span * u * (1 - u) * (v0 * (1 - u) - v1 * u)
    return curve


def hump(height: Value) -> np.ndarray:
    """Rises to `height` in mid-chunk and is level at both ends: (N, 15)."""
    return np.reshape(height, (-1, 1)) * np.sin(np.pi * TIMES) ** 2


def coast(slope: np.ndarray) -> np.ndarray:
    """Sets off at `slope` and soon returns to rest at zero: (N, 15)."""
    return slope[:, None] * TIMES * (1 - TIMES) ** 3
