"""What the half-physics controller needs of a physics engine. World frame; quaternions are xyzw.

Where a world's time goes.

The half-physics controller: it turns wanted frames into velocities, and lets contacts decide what comes of them.

Rotations are absolute and translation is relative, so a blocked body walks on the spot and never catches up.

Contacts grow a last-bit difference into millimetres within a second. The formulas here, their precisions and the order
of their terms give the release's bits on Habitat; one that is only equal on paper does not.

The controller's work on rotations in each frame, compiled by Numba: in NumPy it is a hundred calls on tiny arrays.

The order of every sum and product is the release's, and gives its bits. Quaternions are xyzw.
"""

import math
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, Protocol

import numpy as np
from numba import njit
from scipy.spatial.transform import Rotation

from clawfleet.engine.skeleton import FPS, POSE_JOINTS
from clawfleet.engine.world import quaternions as quat
from clawfleet.engine.world.config import GRAVITY, ControllerConfig
from clawfleet.engine.world.frames import FRAME_SWAP, TargetMotion, swap_frame
from clawfleet.engine.world.interface import Contact, Poses


class Physics(Protocol):
    """One body in one scene. The body has a free root and J spherical joints; the scene has K loose objects."""

    joints: tuple[str, ...]  # each named as its child link, in the order of every (J, ...) array
    loose: tuple[str, ...]  # sorted, in the order of every (K, ...) array

    def place(self, position: np.ndarray, rotation: np.ndarray, joints: np.ndarray) -> None:
        """Put the body, at rest, in a pose: (3,), (4,), (J, 4)."""

    def pose(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The body's pose, as `place` takes it."""

    def velocity(self) -> Sequence[float]:
        """The root's linear velocity."""

    def set_velocity(self, velocity: Sequence[float]) -> None: ...

    def root_turn(self, orient: np.ndarray) -> np.ndarray:
        """The rotation vector, in world axes, from the root's rotation to `orient`, one in the trajectory frame."""

    def begin_frame(self, velocity: Sequence[float], root_spin: np.ndarray, joint_spins: np.ndarray) -> None:
        """Write every velocity: the root's two in world axes, and (J, 3), each in its child link's axes."""

    def drive(self, targets: Sequence[Sequence[float]], gains: Sequence[float]) -> None:
        """Aim the motors at (J, 4). In one step of h, each changes its joint's velocity by 0.2·gain·error/h."""

    def step(self, seconds: float) -> None:
        """Advance once. Loose objects feel gravity; the body feels only contacts and its motors."""

    def object_poses(self) -> tuple[np.ndarray, np.ndarray]:
        """(K, 3) centres and (K, 4) rotations."""

    def contacts(self, frame: int) -> tuple[list[Contact], list[tuple[int, str, str]]]:
        """Detect collisions now: the body's contact points, and the pairs of loose objects that touch."""


TIMED_STAGES = ("physics", "contacts", "render", "png")


class LapTimer:
    def __init__(self) -> None:
        self.start()

    def start(self) -> None:
        self.seconds = dict.fromkeys(TIMED_STAGES, 0.0)
        self._last = perf_counter()

    def lap(self, stage: str) -> None:
        """Gives the stage all the time since the last lap."""
        before, self._last = self._last, perf_counter()
        self.seconds[stage] += self._last - before


Vector = tuple[float, float, float]
Quaternion = tuple[float, float, float, float]

_compiled: Callable[..., Callable[..., Any]] = njit(cache=True, error_model="numpy")
_INNER_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_inner: Callable[..., Callable[..., Any]] = njit(**_INNER_OPTIONS)


def plan_joint_motion(
    present: np.ndarray, wanted: np.ndarray, seconds: float, steps: int
) -> tuple[np.ndarray, np.ndarray]:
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
def limit_speeds(spins: np.ndarray, limit: float) -> None:
    """Scales each of (N, 3) down to the length `limit`, in place."""
    for row in range(len(spins)):
        x, y, z = spins[row, 0], spins[row, 1], spins[row, 2]
        scale = limit / max(math.sqrt(x * x + y * y + z * z), limit)
        spins[row, 0], spins[row, 1], spins[row, 2] = x * scale, y * scale, z * scale


@_compiled
def rotation_between(present: Quaternion, frame: Quaternion, rotvec: Vector) -> Quaternion:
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


DT = 1 / FPS
MAX_SPIN = np.pi / 6 / DT  # rad/s

_Snapshot = tuple[np.ndarray, ...]  # the port's pose, then its object poses


class Controller:
    def __init__(self, physics: Physics, shift: np.ndarray, tuning: ControllerConfig | None = None) -> None:
        """`shift` goes from a motion's translation to the body's root, in the trajectory frame."""
        self.watch = LapTimer()  # starts again with each chunk
        self._physics = physics
        self._shift = FRAME_SWAP.apply(shift)
        self._tuning = tuning = tuning or ControllerConfig()
        self._entries = [POSE_JOINTS.index(name) for name in physics.joints]
        self._gains = [tuning.gains.get(name, tuning.gain) for name in physics.joints]
        self._h = DT / tuning.substeps
        falling = {"pre": (DT, 0, 0), "substep": (0, self._h, 0), "midpoint": (0, self._h / 2, self._h / 2)}
        # What gravity takes from the root's velocity before a frame, before a substep and after one.
        self._pulls = [GRAVITY * seconds * tuning.gravity_scale for seconds in falling[tuning.gravity_mode]]

    def reset(self, motion: TargetMotion) -> Poses:
        """Place the body in the first frame. It is not settled: it falls during the first chunk."""
        root = FRAME_SWAP * Rotation.from_rotvec(motion.global_orient[0].astype(float))
        position = self._shift + FRAME_SWAP.apply(motion.transl[0].astype(float))
        self._physics.place(position, root.as_quat(), self._joints(motion)[0])
        return self._poses([(*self._physics.pose(), *self._physics.object_poses())])

    def step(self, motion: TargetMotion, *, contacts: bool) -> tuple[Poses, list[Contact], list[tuple[int, str, str]]]:
        """Follow one chunk. Returns what each frame left: poses, the body's contacts, and touching loose objects."""
        self.watch.start()
        physics, snapshots, touches, pairs = self._physics, [], [], []
        moves = swap_frame(np.diff(motion.transl, axis=0, prepend=motion.transl[:1]))  # so the first frame stands still
        pose = physics.pose()
        for frame, wanted in enumerate(zip(moves, motion.global_orient, self._joints(motion), strict=True)):
            self._frame(pose, *wanted)
            if contacts:
                self.watch.lap("physics")
                touching, paired = physics.contacts(frame)
                touches += touching
                pairs += paired
                self.watch.lap("contacts")
            pose = physics.pose()
            snapshots.append((*pose, *physics.object_poses()))
        return self._poses(snapshots), touches, pairs

    def _frame(self, pose: _Snapshot, move: np.ndarray, orient: np.ndarray, joints: np.ndarray) -> None:
        physics, tuning, (position, _, present) = self._physics, self._tuning, pose
        before_frame, before_step, after_step = self._pulls
        position = position.astype(np.float32)
        command = (((position + move) - position) / np.float32(DT)).tolist()
        if tuning.keep_falling:
            command[1] += min(0.0, physics.velocity()[1])
        command[1] -= before_frame
        spins, path = plan_joint_motion(
            present, joints, DT, tuning.substeps
        )  # the path is not capped: the motors make up the rest
        root_spin = physics.root_turn(orient) / DT
        limit_speeds(spins, MAX_SPIN)
        limit_speeds(root_spin[np.newaxis], MAX_SPIN)
        physics.begin_frame(command, root_spin, spins)

        for substep, targets in enumerate(path.tolist()):
            x, y, z = physics.velocity()
            if substep in tuning.command_substeps:
                x, _, z = command  # friction has eaten into them
            physics.set_velocity((x, y - before_step, z))
            physics.drive(targets, self._gains)
            physics.step(self._h)
            x, y, z = physics.velocity()
            physics.set_velocity((x, y - after_step, z))

    def _joints(self, motion: TargetMotion) -> np.ndarray:
        """(T, J, 4)."""
        rotvecs = motion.body_pose[:, self._entries].astype(float)
        return Rotation.from_rotvec(rotvecs.reshape(-1, 3)).as_quat().reshape(len(rotvecs), -1, 4)

    def _poses(self, snapshots: Sequence[_Snapshot]) -> Poses:
        position, root, joints, centers, rotations = (np.array(column) for column in zip(*snapshots, strict=True))
        body_pose = np.zeros((len(snapshots), len(POSE_JOINTS), 3), np.float32)
        body_pose[:, self._entries] = quat.to_rotvec(joints)
        back = FRAME_SWAP.inv()
        return Poses(
            transl=back.apply(position - self._shift).astype(np.float32),
            global_orient=(back * Rotation.from_quat(root)).as_rotvec().astype(np.float32),
            body_pose=body_pose,
            object_position=swap_frame(centers).astype(np.float32),
            object_rotation=quat.multiply(back.as_quat(), quat.unit(rotations)).astype(np.float32),
        )
