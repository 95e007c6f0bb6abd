"""Going where a plan asks, no faster than a body can. Every curve has a row for each frame, from the freeze on.

The walk command and the knee bend as controls of the rig: the pelvis's path, and steps that keep up with it.

The rig's frame is the body's at the freeze: x left, y up, z forward, with the toe joints at y = 0.

Putting the palms on their points: the trunk's lean, and two-bone IK. In the rig's frame: x left, y up, z forward.

A plan as frames for the half-physics controller.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from clawfleet.engine.motion import rig
from clawfleet.engine.motion.rig import LEAN, PITCH, SIDES, YAW, X, Y, Z
from clawfleet.engine.skeleton import FPS, JOINTS, PELVIS_OFFSET, REST_JOINTS, SOLE_DEPTH
from clawfleet.engine.world.frames import TargetMotion
from clawfleet.react.act import limits
from clawfleet.react.plan import REST_LEFT, REST_RIGHT, Plan
from clawfleet.react.spec import CHEST_HEIGHT, Observer


def clamp_length(vectors: np.ndarray, limit: float) -> np.ndarray:
    """Each vector along the last axis, shortened to `limit` if it is longer."""
    return vectors * (limit / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), limit))


def interpolate(start: ArrayLike, times: Sequence[float], points: ArrayLike, frames: int) -> np.ndarray:
    """(frames, D): straight lines from `start` through the points. The last is held."""
    knots = np.vstack([start, np.reshape(points, (len(times), np.size(start)))])
    return np.column_stack([np.interp(np.arange(frames) / FPS, [-1e-9, *times], column) for column in knots.T])


def follow(start: ArrayLike, wanted: np.ndarray, speed: float, acceleration: float) -> np.ndarray:
    """From rest at `start`. It keeps to `wanted` where it can, and otherwise makes up the lag as soon as it can."""
    path, change = np.empty_like(wanted), acceleration / FPS
    path[0], velocity = start, np.zeros(wanted.shape[1])
    ahead = np.diff(wanted, axis=0, append=wanted[-1:]) * FPS
    for frame in range(1, len(path)):
        # Relative to the wanted point, no faster than it could stop from. So it slows down ahead of a halt, too.
        gap = (wanted[frame] - path[frame - 1]) * FPS - ahead[frame]
        closing = math.sqrt(2 * change * math.hypot(*gap) + change**2 / 4) - change / 2
        aim = clamp_length(ahead[frame] + clamp_length(gap, max(closing, change)), speed)
        velocity = velocity + clamp_length(aim - velocity, change)
        path[frame] = path[frame - 1] + velocity / FPS
    return path


def velocity_ramp(velocity: ArrayLike, seconds: float, frames: int, speed: float, acceleration: float) -> np.ndarray:
    """(frames, D) velocities over the frame that ends there: up to `velocity`, and down again after `seconds`."""
    wanted = clamp_length(np.asarray(velocity, float), speed)
    top, times = max(float(np.linalg.norm(wanted)), 1e-9), (np.arange(frames) - 0.5) / FPS
    rising = np.minimum(acceleration * np.minimum(times, seconds), top)
    return np.maximum(rising - acceleration * np.maximum(times - seconds, 0), 0)[:, None] * wanted / top


STEP_FRAMES = 7
STEP_HEIGHT = 0.07
STAGGER = 0.05  # m ahead or behind for each m/s sideways, so that one foot passes the other
CROUCH_LEAN, CROUCH_BACK = 1.1, 0.4  # radians forward and metres back, for each metre that the hips sink

_TOES = REST_JOINTS[JOINTS.index("left_foot")]
STANDING = -_TOES[Y]  # the pelvis's height


def walk_path(plan: Plan, frames: int) -> tuple[np.ndarray, np.ndarray]:
    """The point on the floor that carries the body frame, (frames, 3), and its yaw."""
    forward, left, turn = plan.walking_cmd
    seconds = plan.walking_duration
    yaw = np.cumsum(velocity_ramp([turn], seconds, frames, limits.TURN_SPEED, limits.TURN_ACCELERATION)) / FPS
    velocity = velocity_ramp([left, 0, forward], seconds, frames, limits.WALK_SPEED, limits.WALK_ACCELERATION)
    return np.cumsum(rig.rotate(rig.axis_rotation(Y, yaw), velocity), axis=0) / FPS, yaw


def walk_controls(plan: Plan, base: np.ndarray, yaw: np.ndarray) -> np.ndarray:
    """(frames, CONTROLS) along a path from `travel`."""
    depths = [min(max(key.knee_bend, 0), 1) * limits.CROUCH_DEPTH for key in plan.keyframes]
    wanted = interpolate([0.0], [key.t for key in plan.keyframes], depths, len(base))
    sunk = follow([0.0], wanted, limits.CROUCH_SPEED, limits.CROUCH_ACCELERATION)[:, 0]
    turns = rig.axis_rotation(Y, yaw)
    controls = np.zeros((len(base), rig.CONTROLS))
    controls[:, :3] = base - CROUCH_BACK * sunk[:, None] * turns[..., Z]
    controls[:, Y], controls[:, YAW], controls[:, LEAN] = STANDING - sunk, yaw, CROUCH_LEAN * sunk
    sideways = np.sum(np.gradient(base, axis=0) * turns[..., X], axis=1) * FPS
    leader = 1 if (plan.walking_cmd[1] or plan.walking_cmd[2]) >= 0 else -1
    for _, side, foot in SIDES:
        under = base + turns @ (side * _TOES[X], 0, _TOES[Z]) + side * STAGGER * abs(sideways)[:, None] * turns[..., Z]
        controls[:, foot][:, :PITCH] = _steps(np.column_stack([under, yaw]), 0 if side == leader else STEP_FRAMES)
    controls[:, Y] = np.minimum(controls[:, Y], rig.highest_pelvis(controls))
    return controls


def _steps(under: np.ndarray, first: int) -> np.ndarray:
    """A foot's place and yaw. It swings every other step, to where it will be `under` the body in mid-stance."""
    foot = np.tile(under[0], (len(under), 1))
    for lift in range(first, len(foot), 2 * STEP_FRAMES):
        stride = under[min(lift + 3 * STEP_FRAMES // 2, len(foot) - 1)] - foot[lift]
        phase = np.minimum(np.arange(len(foot) - lift) / STEP_FRAMES, 1)
        foot[lift:] += np.outer(phase * phase * (3 - 2 * phase), stride)
        foot[lift:, Y] += min(STEP_HEIGHT, np.linalg.norm(stride) / 2) * np.sin(np.pi * phase)
    return foot


_ARM_SIDES = (("left", 1), ("right", -1))
PALM = 0.08  # m beyond the wrist
NEAREST = 0.16  # m from the shoulder: an elbow folds no further
EASY_REACH = limits.ARM_REACH - 0.02  # the trunk leans before the elbow is straight

_REST_JOINTS = dict(zip(JOINTS, REST_JOINTS, strict=True))
_UPPER = float(_REST_JOINTS["left_elbow"][X] - _REST_JOINTS["left_shoulder"][X])
_LOWER = float(_REST_JOINTS["left_wrist"][X] - _REST_JOINTS["left_elbow"][X]) + PALM
_LEANS = np.linspace(0, limits.MAX_LEAN, 21)
_SHOULDERS = [JOINTS.index(f"{name}_shoulder") for name, _ in _ARM_SIDES]


def joints_of(frames: np.ndarray) -> np.ndarray:
    """(T, 24, 3) of the rig's frames."""
    return frames[:, 75:147].reshape(len(frames), -1, 3)


def _leaning_shoulders() -> np.ndarray:
    """(leans, 2, 3), from the pelvis."""
    controls = np.zeros((len(_LEANS), rig.CONTROLS))
    controls[:, Y], controls[:, LEAN] = 0.8, _LEANS
    joints = joints_of(rig.to_frames(controls[None])[0])
    return joints[:, _SHOULDERS] - joints[:, :1]


_LEANING = _leaning_shoulders()


def trunk_lean(controls: np.ndarray, palms: np.ndarray, reaching: np.ndarray) -> np.ndarray:
    """For each frame, the least lean that brings the `reaching` palms (T, 2, 3) within reach, or nearest to it."""
    seen = (palms - controls[:, None, :3]) @ rig.axis_rotation(Y, controls[:, rig.YAW])
    short = np.maximum(np.linalg.norm(seen[:, None] - _LEANING, axis=-1) - EASY_REACH, 0) * reaching[:, None]
    wanted = np.maximum(_LEANS[short.sum(axis=-1).argmin(axis=1)], controls[:, LEAN])
    step, leans = limits.LEAN_SPEED / FPS, np.zeros(len(wanted))
    for frame in range(1, len(leans)):
        leans[frame] = min(max(wanted[frame], leans[frame - 1] - step), leans[frame - 1] + step)
    return leans


def pose_arms(frames: np.ndarray, palms: np.ndarray) -> None:
    """Turns the shoulders and elbows of the rig's frames. An arm that is too short points at its target."""
    turns = frames[:, 3:69].reshape(len(frames), -1, 3)  # a view
    chest = Rotation.from_rotvec(turns[:, 0])
    for name in ("spine1", "spine2", "spine3"):
        chest = chest * Rotation.from_rotvec(turns[:, JOINTS.index(name)])
    for index, ((name, side), shoulder) in enumerate(zip(_ARM_SIDES, _SHOULDERS, strict=True)):
        arm = chest.inv().apply(palms[:, index] - joints_of(frames)[:, shoulder])
        distance = np.maximum(np.linalg.norm(arm, axis=1), 1e-9)
        length = np.clip(distance, NEAREST, limits.ARM_REACH)
        inward = np.arccos((_UPPER**2 + length**2 - _LOWER**2) / (2 * _UPPER * length))
        bend = np.arccos((length**2 - _UPPER**2 - _LOWER**2) / (2 * _UPPER * _LOWER))
        # The arm swings by the shortest arc from straight ahead, where the elbow points down and a little outward.
        # That is smooth everywhere but straight behind the shoulder.
        along = arm / distance[:, None]
        swing = Rotation.from_quat(np.column_stack([-along[:, 1], along[:, 0], 0 * length, 1 + 1e-9 + along[:, 2]]))
        ahead = Rotation.from_euler("yz", [-side * np.pi / 2, -side * 1.3])
        turns[:, shoulder] = (swing * ahead * Rotation.from_rotvec(np.outer(inward, (0, side, 0)))).as_rotvec()
        turns[:, JOINTS.index(f"{name}_elbow")] = np.outer(bend, (0, -side, 0))


FARTHEST = 1.3  # m from the standing chest: beyond any reach, and the floor. It keeps a far target's direction

_REST_HANDS = np.array([REST_LEFT, REST_RIGHT])
_TO_RIG = [1, 2, 0]  # the body frame's axes, as left, up and forward
_HALF_TURN = Rotation.from_rotvec((0, np.pi, 0))  # from the world to the frame of generated motion


@dataclass(frozen=True)
class Movement:
    motion: TargetMotion  # frame 0 is the freeze
    reaching: np.ndarray  # (frames, 2): whether the left and the right hand are held out, ready to close


def plan_movement(plan: Plan, observer: Observer, frames: int) -> Movement:
    base, yaw = walk_path(plan, frames)
    controls = walk_controls(plan, base, yaw)
    hands = _hands(plan, frames)
    reaching = np.linalg.norm(hands - _REST_HANDS, axis=-1) > limits.REACHING
    carried = hands[..., _TO_RIG] + (0, CHEST_HEIGHT - SOLE_DEPTH, 0)
    palms = base[:, None] + rig.rotate(rig.axis_rotation(rig.Y, yaw)[:, None], carried)
    controls[:, rig.LEAN] = trunk_lean(controls, palms, reaching)
    rows = rig.to_frames(controls[None])[0]
    pose_arms(rows, palms)

    facing = Rotation.from_rotvec((0, observer.yaw, 0))
    pelvis = facing.apply(controls[:, :3]) + observer.position + (0, SOLE_DEPTH, 0)
    rows[:, :3] = _HALF_TURN.apply(pelvis) - PELVIS_OFFSET
    rows[:, 3:6] = (_HALF_TURN * facing * Rotation.from_rotvec(rows[:, 3:6])).as_rotvec()
    return Movement(TargetMotion.of(rows[:, :75]), reaching)


def _hands(plan: Plan, frames: int) -> np.ndarray:
    """(frames, 2, 3), in the body frame."""
    times = [key.t for key in plan.keyframes]
    points = clamp_length(np.reshape([(key.left_hand, key.right_hand) for key in plan.keyframes], (-1, 2, 3)), FARTHEST)
    paths = [
        follow(rest, interpolate(rest, times, points[:, hand], frames), limits.HAND_SPEED, limits.HAND_ACCELERATION)
        for hand, rest in enumerate(_REST_HANDS)
    ]
    return np.stack(paths, axis=1)
