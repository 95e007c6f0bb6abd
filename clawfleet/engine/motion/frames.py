"""From chunk to chunk: placing generated frames in the world, and re-centring the last five as the next history."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from clawfleet.engine.motion.manifest import HISTORY

# The columns of a frame. Y is up, +Z forward, +X to the body's left.
TRANSLATION = slice(0, 3)
ORIENTATION = slice(3, 6)  # axis-angle
POSE = slice(6, 75)  # 23 joint rotations, axis-angle
POSITIONS = slice(75, 147)  # 24 joints, metres
VELOCITIES = slice(147, 219)  # metres a frame

_NECK_AND_HEAD = [POSE.start + 3 * joint + axis for joint in (11, 14) for axis in range(3)]
_UP = np.array([0.0, 1.0, 0.0])


@dataclass(frozen=True, eq=False)
class MotionState:
    """A point p of `history` is at `rotation @ (p + (0, floor, 0)) + translation` in the world."""

    history: np.ndarray  # (5, 219) float32
    rotation: np.ndarray  # (3, 3) float64
    translation: np.ndarray  # (3,) float64
    floor: float


def start(seed: np.ndarray, init_offset: Sequence[float], init_yaw: float) -> tuple[MotionState, np.ndarray]:
    """An episode's first state, and its first pose in the world, (75,) float32. The yaw is in degrees."""
    a, b, c = init_offset
    rotation = Rotation.from_rotvec(init_yaw * _UP, degrees=True).as_matrix()
    state = MotionState(_level_head(seed).astype(np.float32), rotation, np.array([a, c, -b], dtype=float), 0.0)
    return state, place(state, state.history)[0, : POSE.stop].astype(np.float32)


def advance(state: MotionState, future: np.ndarray) -> tuple[MotionState, np.ndarray]:
    """The state after a generated chunk (15, 219), and that chunk's poses in the world, (15, 75) float32."""
    if not np.isfinite(future).all():
        raise FloatingPointError("the motion model generated NaN or infinity")
    world = place(state, future)
    return recentre(world[-HISTORY:]), world[:, : POSE.stop].astype(np.float32)


def recentre(world: np.ndarray) -> MotionState:
    """World frames (N, 219) as seen from the last one: under its translation, square to its hips, on its floor."""
    joints = world[-1, POSITIONS].reshape(-1, 3)
    hips = joints[1] - joints[2]
    rotation = Rotation.from_rotvec(np.arctan2(-hips[2], hips[0]) * _UP).as_matrix()
    translation = world[-1, TRANSLATION] * [1.0, 0.0, 1.0]
    floor = float(joints[:, 1].min())
    history = transform(world, rotation.T, -rotation.T @ translation - floor * _UP)
    return MotionState(history.astype(np.float32), rotation, translation, floor)


def transform(frames: np.ndarray, rotation: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Frames (N, 219) turned by a matrix and then shifted, in float64."""
    moved = frames.astype(float)
    for columns, offset in (TRANSLATION, shift), (POSITIONS, shift), (VELOCITIES, 0.0):
        moved[:, columns] = (moved[:, columns].reshape(-1, 3) @ rotation.T + offset).reshape(len(frames), -1)
    moved[:, ORIENTATION] = (Rotation.from_matrix(rotation) * Rotation.from_rotvec(moved[:, ORIENTATION])).as_rotvec()
    return moved


def place(state: MotionState, frames: np.ndarray) -> np.ndarray:
    """Generated frames (N, 219) in the world, in float64."""
    # The rotation is about Y, so the floor can be added after it.
    return transform(_level_head(frames), state.rotation, state.translation + state.floor * _UP)


def _level_head(frames: np.ndarray) -> np.ndarray:
    level = frames.copy()
    level[:, _NECK_AND_HEAD] = 0
    return level
