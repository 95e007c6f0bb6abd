"""The controller's work on rotations in each frame, compiled by Numba: in NumPy it is a hundred calls on tiny arrays.

The order of every sum and product is the release's, and gives its bits. Quaternions are xyzw.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit

Vector = tuple[float, float, float]
Quaternion = tuple[float, float, float, float]

_compiled: Callable[..., Callable[..., Any]] = njit(cache=True, error_model="numpy")
_INNER_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_inner: Callable[..., Callable[..., Any]] = njit(**_INNER_OPTIONS)


def aim(present: np.ndarray, wanted: np.ndarray, seconds: float, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """How (J, 4) joints close their gaps in `seconds`, by the shorter arc.

    Gives their angular velocities, (J, 3) in each child link's axes, and (steps, J, 4) their poses as each step begins.
    """
    gaps, spins, path = np.empty_like(present), np.empty((len(present), 3)), np.empty((steps, *present.shape))
    _find_gaps(present, wanted, gaps)
    # On some processors NumPy has an arccosine of its own, whose last bit differs from the C library's.
    _follow(present, gaps, np.arccos(np.minimum(gaps[:, 3], 1.0)), seconds, spins, path)
    return spins, path


@_compiled
def _find_gaps(present: np.ndarray, wanted: np.ndarray, gaps: np.ndarray) -> None:
    for joint in range(len(present)):
        gap = _unit(_multiply(_unit(_row(wanted, joint)), _invert(_unit(_row(present, joint)))))
        for axis in range(4):
            gaps[joint, axis] = -gap[axis] if gap[3] < 0 else gap[axis]


@_compiled
def _follow(
    present: np.ndarray, gaps: np.ndarray, half_angles: np.ndarray, seconds: float, spins: np.ndarray, path: np.ndarray
) -> None:
    h = seconds / len(path)
    for joint in range(len(present)):
        pose, (x, y, z, _) = _row(present, joint), _row(gaps, joint)
        sine, rate = math.sin(half_angles[joint]), 2 * half_angles[joint] / seconds
        sine = 1.0 if sine < 1e-6 else sine
        spin = _rotate(_invert(_unit(pose)), (x / sine * rate, y / sine * rate, z / sine * rate))
        spins[joint, 0], spins[joint, 1], spins[joint, 2] = spin
        for step in range(len(path)):
            path[step, joint, 0], path[step, joint, 1], path[step, joint, 2], path[step, joint, 3] = pose
            x, y, z = _rotate(pose, spin)
            speed = min(max(math.sqrt(x * x + y * y + z * z), 1e-30), math.pi / 2 / h)  # Bullet's limit for one step
            scale = math.sin(speed / 2 * h) / speed
            pose = _unit(_multiply((x * scale, y * scale, z * scale, math.cos(speed / 2 * h)), pose))


@_compiled
def cap(spins: np.ndarray, limit: float) -> None:
    """Scales each of (N, 3) down to the length `limit`, in place."""
    for row in range(len(spins)):
        x, y, z = spins[row, 0], spins[row, 1], spins[row, 2]
        scale = limit / max(math.sqrt(x * x + y * y + z * z), limit)
        spins[row, 0], spins[row, 1], spins[row, 2] = x * scale, y * scale, z * scale


@_compiled
def turn_between(present: Quaternion, frame: Quaternion, rotvec: Vector) -> Quaternion:
    """The turn, in world axes, that takes `present` to `frame` times `rotvec`."""
    x, y, z = rotvec
    angle = max(math.sqrt(x * x + y * y + z * z), 1e-30)
    scale = math.sin(angle / 2) / angle
    return _multiply(_multiply(frame, (x * scale, y * scale, z * scale, math.cos(angle / 2))), _invert(present))


@_inner
def _row(rows: np.ndarray, index: int) -> Quaternion:
    return rows[index, 0], rows[index, 1], rows[index, 2], rows[index, 3]


@_inner
def _multiply(a: Quaternion, b: Quaternion) -> Quaternion:
    (x, y, z, w), (i, j, k, r) = a, b
    return (
        w * i + x * r + y * k - z * j,
        w * j - x * k + y * r + z * i,
        w * k + x * j - y * i + z * r,
        w * r - x * i - y * j - z * k,
    )


@_inner
def _invert(q: Quaternion) -> Quaternion:
    x, y, z, w = q
    square = x * x + y * y + z * z + w * w
    return -x / square, -y / square, -z / square, w / square


@_inner
def _unit(q: Quaternion) -> Quaternion:
    x, y, z, w = q
    length = math.sqrt(x * x + y * y + z * z + w * w)
    return x / length, y / length, z / length, w / length


@_inner
def _rotate(q: Quaternion, vector: Vector) -> Vector:
    (x, y, z, w), (a, b, c) = q, vector
    i, j, k = y * c - z * b, z * a - x * c, x * b - y * a
    return a + 2 * (w * i + (y * k - z * j)), b + 2 * (w * j + (z * i - x * k)), c + 2 * (w * k + (x * j - y * i))
