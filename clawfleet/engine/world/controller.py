"""The half-physics controller: it turns target poses into velocities, and lets contacts decide where the body goes.

Rotations are absolute and translation is relative, so a blocked body walks on the spot and never catches up.

Contacts grow a difference in the last bit into millimetres within a second. The formulas here, their precisions and the
order of their terms reproduce the release bit for bit on Habitat. A formula that is only mathematically equal does not.
Quaternions are xyzw.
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

TIMED_STAGES = ("physics", "contacts", "render", "png")
DT = 1 / FPS
MAX_ANGULAR_SPEED = np.pi / 6 / DT  # rad/s
_Snapshot = tuple[np.ndarray, ...]  # `Physics.pose`, then `Physics.object_poses`
Vector = tuple[float, float, float]
Quaternion = tuple[float, float, float, float]


class Physics(Protocol):
    """What the controller needs from a physics engine that holds one body in one scene. All is in the world frame.

    The body has a free root and J spherical joints. The scene has K loose objects, which are those that can move.
    """

    joints: tuple[str, ...]  # each named as its child link, in the order of every (J, ...) array
    loose: tuple[str, ...]  # sorted, in the order of every (K, ...) array

    def place(self, position: np.ndarray, rotation: np.ndarray, joints: np.ndarray) -> None:
        """Put the body, at rest, in a pose: (3,), (4,), (J, 4)."""

    def pose(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The body's pose, as `place` takes it."""

    def velocity(self) -> Sequence[float]:
        """The root's linear velocity."""

    def set_velocity(self, velocity: Sequence[float]) -> None: ...

    def root_rotation_to(self, orient: np.ndarray) -> np.ndarray:
        """The rotation vector, in world axes, from the root's rotation to `orient`, given in the trajectory frame."""

    def begin_frame(self, velocity: Sequence[float], root_angular: np.ndarray, joint_angular: np.ndarray) -> None:
        """Set the root's linear and angular velocity, in world axes, and the joints' (J, 3), in their child links'."""

    def set_motor_targets(self, targets: Sequence[Sequence[float]], gains: Sequence[float]) -> None:
        """Aim the motors at (J, 4). In a step of h seconds, each changes its joint's velocity by 0.2·gain·error/h."""

    def step(self, seconds: float) -> None:
        """Advance once. Loose objects feel gravity; the body feels only contacts and its motors."""

    def object_poses(self) -> tuple[np.ndarray, np.ndarray]:
        """(K, 3) centres and (K, 4) rotations."""

    def contacts(self, frame: int) -> tuple[list[Contact], list[tuple[int, str, str]]]:
        """Detect collisions now: the body's contact points, and the pairs of loose objects that touch."""


class LapTimer:
    """Splits the time of one chunk among `TIMED_STAGES`, for `clawfleet bench world`."""

    def __init__(self) -> None:
        self.start()

    def start(self) -> None:
        self.seconds = dict.fromkeys(TIMED_STAGES, 0.0)
        self._last = perf_counter()

    def lap(self, stage: str) -> None:
        """Adds all the time since the last lap to `stage`."""
        before, self._last = self._last, perf_counter()
        self.seconds[stage] += self._last - before


# Numba compiles the rest of this file: in NumPy, each frame would take a hundred calls on tiny arrays.
_compiled: Callable[..., Callable[..., Any]] = njit(cache=True, error_model="numpy")
_INNER_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_inner: Callable[..., Callable[..., Any]] = njit(**_INNER_OPTIONS)


def plan_joint_motion(
    current: np.ndarray, target: np.ndarray, seconds: float, steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """Plans how (J, 4) joints turn from `current` to `target` in `seconds`, by the shorter arc.

    Returns their angular velocities, (J, 3) in each child link's axes, and their poses at the start of each step,
    (steps, J, 4).
    """
    gaps, angular, path = np.empty_like(current), np.empty((len(current), 3)), np.empty((steps, *current.shape))
    _remaining_rotations(current, target, gaps)
    # On some processors NumPy has an arccosine of its own, whose last bit differs from the C library's.
    _integrate_joints(current, gaps, np.arccos(np.minimum(gaps[:, 3], 1.0)), seconds, angular, path)
    return angular, path


@_compiled
def _remaining_rotations(current: np.ndarray, target: np.ndarray, gaps: np.ndarray) -> None:
    for joint in range(len(current)):
        gap = _unit(_multiply(_unit(_row(target, joint)), _invert(_unit(_row(current, joint)))))
        for axis in range(4):
            gaps[joint, axis] = -gap[axis] if gap[3] < 0 else gap[axis]


@_compiled
def _integrate_joints(
    current: np.ndarray,
    gaps: np.ndarray,
    half_angles: np.ndarray,
    seconds: float,
    angular: np.ndarray,
    path: np.ndarray,
) -> None:
    h = seconds / len(path)
    for joint in range(len(current)):
        pose, (x, y, z, _) = _row(current, joint), _row(gaps, joint)
        sine, rate = math.sin(half_angles[joint]), 2 * half_angles[joint] / seconds
        sine = 1.0 if sine < 1e-6 else sine
        spin = _rotate(_invert(_unit(pose)), (x / sine * rate, y / sine * rate, z / sine * rate))
        angular[joint, 0], angular[joint, 1], angular[joint, 2] = spin
        for step in range(len(path)):
            path[step, joint, 0], path[step, joint, 1], path[step, joint, 2], path[step, joint, 3] = pose
            x, y, z = _rotate(pose, spin)
            speed = min(max(math.sqrt(x * x + y * y + z * z), 1e-30), math.pi / 2 / h)  # Bullet's limit for one step
            scale = math.sin(speed / 2 * h) / speed
            pose = _unit(_multiply((x * scale, y * scale, z * scale, math.cos(speed / 2 * h)), pose))


@_compiled
def limit_speeds(angular: np.ndarray, limit: float) -> None:
    """Scales each of (N, 3) velocities down to at most the length `limit`, in place."""
    for row in range(len(angular)):
        x, y, z = angular[row, 0], angular[row, 1], angular[row, 2]
        scale = limit / max(math.sqrt(x * x + y * y + z * z), limit)
        angular[row, 0], angular[row, 1], angular[row, 2] = x * scale, y * scale, z * scale


@_compiled
def rotation_between(current: Quaternion, frame: Quaternion, rotvec: Vector) -> Quaternion:
    """The rotation, in world axes, that takes `current` to `frame` times `rotvec`."""
    x, y, z = rotvec
    angle = max(math.sqrt(x * x + y * y + z * z), 1e-30)
    scale = math.sin(angle / 2) / angle
    return _multiply(_multiply(frame, (x * scale, y * scale, z * scale, math.cos(angle / 2))), _invert(current))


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


class Controller:
    def __init__(self, physics: Physics, shift: np.ndarray, config: ControllerConfig | None = None) -> None:
        """`shift` goes from a motion's translation to the body's root, in the trajectory frame."""
        self.timer = LapTimer()  # starts again with each chunk
        self._physics = physics
        self._shift = FRAME_SWAP.apply(shift)
        self._config = config = config or ControllerConfig()
        self._pose_indices = [POSE_JOINTS.index(name) for name in physics.joints]
        self._gains = [config.gains.get(name, config.gain) for name in physics.joints]
        self._h = DT / config.substeps
        falling = {"pre": (DT, 0, 0), "substep": (0, self._h, 0), "midpoint": (0, self._h / 2, self._h / 2)}
        # What gravity takes from the root's velocity before a frame, before a substep and after one.
        self._gravity_steps = [GRAVITY * seconds * config.gravity_scale for seconds in falling[config.gravity_mode]]

    def reset(self, motion: TargetMotion) -> Poses:
        """Places the body in the first frame. It is not settled, so it falls during the first chunk."""
        root = FRAME_SWAP * Rotation.from_rotvec(motion.global_orient[0].astype(float))
        position = self._shift + FRAME_SWAP.apply(motion.transl[0].astype(float))
        self._physics.place(position, root.as_quat(), self._joint_quaternions(motion)[0])
        return self._poses([(*self._physics.pose(), *self._physics.object_poses())])

    def step(self, motion: TargetMotion, *, contacts: bool) -> tuple[Poses, list[Contact], list[tuple[int, str, str]]]:
        """Simulates one chunk. Returns each frame's poses, the body's contacts, and the loose objects that touch."""
        self.timer.start()
        physics, snapshots, body_contacts, pairs = self._physics, [], [], []
        moves = swap_frame(np.diff(motion.transl, axis=0, prepend=motion.transl[:1]))  # so the first frame stands still
        pose = physics.pose()
        for frame, target in enumerate(zip(moves, motion.global_orient, self._joint_quaternions(motion), strict=True)):
            self._step_frame(pose, *target)
            if contacts:
                self.timer.lap("physics")
                touching, paired = physics.contacts(frame)
                body_contacts += touching
                pairs += paired
                self.timer.lap("contacts")
            pose = physics.pose()
            snapshots.append((*pose, *physics.object_poses()))
        return self._poses(snapshots), body_contacts, pairs

    def _step_frame(self, pose: _Snapshot, move: np.ndarray, orient: np.ndarray, joints: np.ndarray) -> None:
        physics, config, (position, _, current) = self._physics, self._config, pose
        before_frame, before_step, after_step = self._gravity_steps
        position = position.astype(np.float32)
        command = (((position + move) - position) / np.float32(DT)).tolist()
        if config.keep_falling:
            command[1] += min(0.0, physics.velocity()[1])
        command[1] -= before_frame
        # Only the velocities are limited. The motors follow the whole path, and so make up the rest.
        angular, path = plan_joint_motion(current, joints, DT, config.substeps)
        root_angular = physics.root_rotation_to(orient) / DT
        limit_speeds(angular, MAX_ANGULAR_SPEED)
        limit_speeds(root_angular[np.newaxis], MAX_ANGULAR_SPEED)
        physics.begin_frame(command, root_angular, angular)

        for substep, targets in enumerate(path.tolist()):
            x, y, z = physics.velocity()
            if substep in config.command_substeps:
                x, _, z = command  # friction has reduced them
            physics.set_velocity((x, y - before_step, z))
            physics.set_motor_targets(targets, self._gains)
            physics.step(self._h)
            x, y, z = physics.velocity()
            physics.set_velocity((x, y - after_step, z))

    def _joint_quaternions(self, motion: TargetMotion) -> np.ndarray:
        """The target rotations of the simulated joints, (T, J, 4)."""
        rotvecs = motion.body_pose[:, self._pose_indices].astype(float)
        return Rotation.from_rotvec(rotvecs.reshape(-1, 3)).as_quat().reshape(len(rotvecs), -1, 4)

    def _poses(self, snapshots: Sequence[_Snapshot]) -> Poses:
        position, root, joints, centers, rotations = (np.array(column) for column in zip(*snapshots, strict=True))
        body_pose = np.zeros((len(snapshots), len(POSE_JOINTS), 3), np.float32)
        body_pose[:, self._pose_indices] = quat.to_rotvec(joints)
        back = FRAME_SWAP.inv()
        return Poses(
            transl=back.apply(position - self._shift).astype(np.float32),
            global_orient=(back * Rotation.from_quat(root)).as_rotvec().astype(np.float32),
            body_pose=body_pose,
            object_position=swap_frame(centers).astype(np.float32),
            object_rotation=quat.multiply(back.as_quat(), quat.unit(rotations)).astype(np.float32),
        )
