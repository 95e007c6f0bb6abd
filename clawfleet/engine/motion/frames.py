"""The layout of a motion frame, conversion between the model's coordinates and the world's, and forward kinematics.

The model generates each chunk relative to the last frame of its history. So a chunk is first placed in the world, and
its last five frames are then re-centred to become the next history.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from clawfleet.engine.motion.manifest import HISTORY
from clawfleet.engine.skeleton import JOINTS, PARENTS, PELVIS_OFFSET, REST_JOINTS

# The columns of a frame. Y is up, +Z forward, +X to the body's left.
TRANSLATION = slice(0, 3)
ORIENTATION = slice(3, 6)  # axis-angle
POSE = slice(6, 75)  # 23 joint rotations, axis-angle
POSITIONS = slice(75, 147)  # 24 joints, metres
VELOCITIES = slice(147, 219)  # metres a frame

TOES = [JOINTS.index("left_foot"), JOINTS.index("right_foot")]
BUILTIN_REST = REST_JOINTS + PELVIS_OFFSET  # the built-in body's rest joints, relative to a frame's translation

_NECK_AND_HEAD = [POSE.start + 3 * joint + axis for joint in (11, 14) for axis in range(3)]
_UP = np.array([0.0, 1.0, 0.0])


@dataclass(frozen=True, eq=False)
class MotionState:
    """What an episode carries from chunk to chunk: the re-centred history, and its place in the world.

    A point p of `history` is at `rotation @ (p + (0, floor, 0)) + translation` in the world.
    """

    history: np.ndarray  # (5, 219) float32
    rotation: np.ndarray  # (3, 3) float64
    translation: np.ndarray  # (3,) float64
    floor: float


def initial_state(seed: np.ndarray, init_offset: Sequence[float], init_yaw: float) -> tuple[MotionState, np.ndarray]:
    """An episode's first state, and its first pose in the world, (75,) float32. The yaw is in degrees."""
    a, b, c = init_offset
    rotation = Rotation.from_rotvec(init_yaw * _UP, degrees=True).as_matrix()
    state = MotionState(_level_head(seed).astype(np.float32), rotation, np.array([a, c, -b], dtype=float), 0.0)
    return state, to_world(state, state.history)[0, : POSE.stop].astype(np.float32)


def advance_all(states: Sequence[MotionState], futures: np.ndarray) -> list[tuple[MotionState, np.ndarray]]:
    """For each generated chunk of (B, 15, 219), the state after it and its poses in the world, (15, 75) float32.

    It takes a batch because a SciPy call costs more than one chunk's arithmetic.
    """
    if not np.isfinite(futures).all():
        raise FloatingPointError("the motion model generated NaN or infinity")
    worlds = _to_world(states, futures)
    return list(zip(recentre(worlds[:, -HISTORY:]), worlds[..., : POSE.stop].astype(np.float32), strict=True))


def recentre(worlds: np.ndarray, frame: int = -1) -> list[MotionState]:
    """Re-centres each sequence of world frames (B, N, 219) on its frame number `frame`.

    The new origin is under that frame's translation, at the height of its lowest joint, with X along its hip line.
    """
    joints = stated_joints(worlds[:, frame])
    angles = [np.arctan2(-z, x) for x, _, z in joints[:, 1] - joints[:, 2]]  # SIMD could round differently
    rotations = Rotation.from_rotvec(np.array(angles)[:, None] * _UP).as_matrix()
    translations, floors = worlds[:, frame, TRANSLATION] * [1.0, 0.0, 1.0], joints[..., 1].min(1)
    back = rotations.swapaxes(1, 2)
    centred = transform(worlds, back, (-back @ translations[..., None])[..., 0] - floors[:, None] * _UP)
    return list(map(MotionState, centred.astype(np.float32), rotations, translations, floors.tolist()))


def to_world(state: MotionState, frames: np.ndarray) -> np.ndarray:
    """Converts generated frames (N, 219) to world coordinates, in float64."""
    return _to_world([state], frames[None])[0]


def transform(frames: np.ndarray, rotation: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Rotates frames (..., N, 219) by a matrix (..., 3, 3) and then shifts them by (..., 3), in float64."""
    moved, (*batch, count, _), shift = frames.astype(float), frames.shape, shift[..., None, :]
    for columns, offset in (TRANSLATION, shift), (POSITIONS, shift), (VELOCITIES, 0.0):
        points = moved[..., columns].reshape(*batch, -1, 3)
        moved[..., columns] = (points @ rotation.swapaxes(-1, -2) + offset).reshape(*batch, count, -1)
    turns = Rotation.from_matrix(rotation.reshape(-1, 3, 3))
    turned = turns[np.arange(len(turns)).repeat(count)] * Rotation.from_rotvec(moved[..., ORIENTATION].reshape(-1, 3))
    moved[..., ORIENTATION] = turned.as_rotvec().reshape(*batch, count, 3)
    return moved


def _to_world(states: Sequence[MotionState], frames: np.ndarray) -> np.ndarray:
    # The rotation is about Y, so the floor can be added after it.
    shifts = np.array([state.translation + state.floor * _UP for state in states])
    return transform(_level_head(frames), np.array([state.rotation for state in states]), shifts)


def _level_head(frames: np.ndarray) -> np.ndarray:
    level = frames.copy()
    level[..., _NECK_AND_HEAD] = 0
    return level


def stated_joints(frames: np.ndarray) -> np.ndarray:
    """The joint positions (..., 24, 3) stored in frames (..., 219). They may disagree with the rotations."""
    return frames[..., POSITIONS].reshape(*frames.shape[:-1], -1, 3)


def rest_joints(frame: np.ndarray) -> np.ndarray:
    """Recovers from one frame (219,) its skeleton's rest joints (24, 3), relative to the translation."""
    stated, world = stated_joints(frame).astype(float), _world_rotations(frame[None])
    rest = [stated[0] - frame[TRANSLATION]]
    for j, parent in enumerate(PARENTS[1:], 1):
        rest.append(rest[parent] + (stated[j] - stated[parent]) @ world[parent][0])
    return np.array(rest)


def posed_joints(frames: np.ndarray, rest: np.ndarray = BUILTIN_REST) -> np.ndarray:
    """Forward kinematics: joint positions from the translation and rotations, which are all that physics gets."""
    flat = frames.reshape(-1, frames.shape[-1])
    world, places = _world_rotations(flat), [flat[:, TRANSLATION] + rest[0]]
    for j, parent in enumerate(PARENTS[1:], 1):
        places.append(places[parent] + world[parent] @ (rest[j] - rest[parent]))
    return np.stack(places, 1).reshape(*frames.shape[:-1], -1, 3)


def heading(frames: np.ndarray) -> np.ndarray:
    """The direction that the root faces in frames (T, 219): radians, unwrapped."""
    ahead = Rotation.from_rotvec(frames[:, ORIENTATION]).apply([0, 0, 1])
    return np.unwrap(np.arctan2(ahead[:, 0], ahead[:, 2]))


def _world_rotations(frames: np.ndarray) -> list[np.ndarray]:
    """Each joint's rotation matrices (N, 3, 3) in world coordinates, for frames (N, 219)."""
    local = Rotation.from_rotvec(frames[:, 3:75].reshape(-1, 3)).as_matrix().reshape(len(frames), -1, 3, 3)
    world = [local[:, 0]]
    for j, parent in enumerate(PARENTS[1:], 1):
        world.append(world[parent] @ local[:, j])
    return world
