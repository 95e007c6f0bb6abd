"""Turns a plan into target frames for the half-physics controller, within the body's limits. No motion model is used.

The walk command gives the pelvis's path and the footsteps. The keyframes give the knee bend and the palms' paths, which
the trunk's lean and two-bone inverse kinematics then reach for.

Every curve has a row for each frame, from the freeze on. The rig's frame is the body's at the freeze: x left, y up, z
forward, with the toe joints at y = 0.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from clawfleet.engine.motion import rig
from clawfleet.engine.motion.frames import stated_joints
from clawfleet.engine.motion.rig import LEAN, PITCH, SIDES, YAW, X, Y, Z
from clawfleet.engine.skeleton import FPS, JOINTS, PELVIS_OFFSET, REST_JOINTS, SOLE_DEPTH
from clawfleet.engine.world.frames import TargetMotion
from clawfleet.react.act import limits
from clawfleet.react.plan import REST_LEFT, REST_RIGHT, Plan
from clawfleet.react.spec import CHEST_HEIGHT, Observer

STEP_FRAMES = 7
STEP_HEIGHT = 0.07
STAGGER = 0.05  # m ahead or behind for each m/s sideways, so that one foot passes the other
CROUCH_LEAN, CROUCH_BACK = 1.1, 0.4  # radians forward and metres back, for each metre that the hips sink

_TOES = REST_JOINTS[JOINTS.index("left_foot")]
STANDING = -_TOES[Y]  # the pelvis's height

PALM = 0.08  # m beyond the wrist
MIN_REACH = 0.16  # m from the shoulder: an elbow folds no further
EASY_REACH = limits.ARM_REACH - 0.02  # the trunk leans before the elbow is straight

_REST_JOINTS = dict(zip(JOINTS, REST_JOINTS, strict=True))
_UPPER_ARM = float(_REST_JOINTS["left_elbow"][X] - _REST_JOINTS["left_shoulder"][X])
_FOREARM = float(_REST_JOINTS["left_wrist"][X] - _REST_JOINTS["left_elbow"][X]) + PALM
_LEANS = np.linspace(0, limits.MAX_LEAN, 21)
_SHOULDERS = [JOINTS.index(f"{name}_shoulder") for name, _, _ in SIDES]

MAX_TARGET = 1.3  # m from the standing chest, beyond any reach. Farther targets are clamped to it

_REST_HANDS = np.array([REST_LEFT, REST_RIGHT])
_TO_RIG = [1, 2, 0]  # the body frame's axes, as left, up and forward
_HALF_TURN = Rotation.from_rotvec((0, np.pi, 0))  # from the world to the frame of generated motion


@dataclass(frozen=True)
class Movement:
    motion: TargetMotion  # frame 0 is the freeze
    reaching: np.ndarray  # (frames, 2): whether the left and the right hand are held out, ready to close


def plan_movement(plan: Plan, observer: Observer, frames: int) -> Movement:
    base, yaw = walk_path(plan, frames)
    controls = _walk_controls(plan, base, yaw)
    hands = _hand_paths(plan, frames)
    reaching = np.linalg.norm(hands - _REST_HANDS, axis=-1) > limits.REACHING
    carried = hands[..., _TO_RIG] + (0, CHEST_HEIGHT - SOLE_DEPTH, 0)
    palms = base[:, None] + rig.rotate(rig.axis_rotation(Y, yaw)[:, None], carried)
    controls[:, LEAN] = _trunk_lean(controls, palms, reaching)
    rows = rig.to_frames(controls[None])[0]
    _pose_arms(rows, palms)

    facing = Rotation.from_rotvec((0, observer.yaw, 0))
    pelvis = facing.apply(controls[:, :3]) + observer.position + (0, SOLE_DEPTH, 0)
    rows[:, :3] = _HALF_TURN.apply(pelvis) - PELVIS_OFFSET
    rows[:, 3:6] = (_HALF_TURN * facing * Rotation.from_rotvec(rows[:, 3:6])).as_rotvec()
    return Movement(TargetMotion.of(rows[:, :75]), reaching)


def _hand_paths(plan: Plan, frames: int) -> np.ndarray:
    """(frames, 2, 3): the left and right palm, in the body frame."""
    times = [key.t for key in plan.keyframes]
    points = np.reshape([(key.left_hand, key.right_hand) for key in plan.keyframes], (-1, 2, 3))
    points = _clamp_length(points, MAX_TARGET)
    paths = [
        follow(rest, interpolate(rest, times, points[:, hand], frames), limits.HAND_SPEED, limits.HAND_ACCELERATION)
        for hand, rest in enumerate(_REST_HANDS)
    ]
    return np.stack(paths, axis=1)


def _clamp_length(vectors: np.ndarray, limit: float) -> np.ndarray:
    """Shortens each vector along the last axis to `limit`, if it is longer."""
    return vectors * (limit / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), limit))


def interpolate(start: ArrayLike, times: Sequence[float], points: ArrayLike, frames: int) -> np.ndarray:
    """(frames, D): straight lines from `start` through the points, and then staying at the last."""
    knots = np.vstack([start, np.reshape(points, (len(times), np.size(start)))])
    return np.column_stack([np.interp(np.arange(frames) / FPS, [-1e-9, *times], column) for column in knots.T])


def follow(start: ArrayLike, wanted: np.ndarray, speed: float, acceleration: float) -> np.ndarray:
    """A path from rest at `start` that tracks `wanted` within the limits, and makes up any lag as soon as it can."""
    path, change = np.empty_like(wanted), acceleration / FPS
    path[0], velocity = start, np.zeros(wanted.shape[1])
    ahead = np.diff(wanted, axis=0, append=wanted[-1:]) * FPS
    for frame in range(1, len(path)):
        # Close the gap no faster than it can brake from, so that it also slows down before the target stops.
        gap = (wanted[frame] - path[frame - 1]) * FPS - ahead[frame]
        closing = math.sqrt(2 * change * math.hypot(*gap) + change**2 / 4) - change / 2
        aim = _clamp_length(ahead[frame] + _clamp_length(gap, max(closing, change)), speed)
        velocity = velocity + _clamp_length(aim - velocity, change)
        path[frame] = path[frame - 1] + velocity / FPS
    return path


def _velocity_ramp(velocity: ArrayLike, seconds: float, frames: int, speed: float, acceleration: float) -> np.ndarray:
    """(frames, D): the velocity during each frame. It accelerates to `velocity`, and brakes after `seconds`."""
    wanted = _clamp_length(np.asarray(velocity, float), speed)
    top, times = max(float(np.linalg.norm(wanted)), 1e-9), (np.arange(frames) - 0.5) / FPS
    rising = np.minimum(acceleration * np.minimum(times, seconds), top)
    return np.maximum(rising - acceleration * np.maximum(times - seconds, 0), 0)[:, None] * wanted / top


def walk_path(plan: Plan, frames: int) -> tuple[np.ndarray, np.ndarray]:
    """The path of the point on the floor under the body frame, (frames, 3), and its yaw, (frames,)."""
    forward, left, turn = plan.walking_cmd
    seconds = plan.walking_duration
    yaw = np.cumsum(_velocity_ramp([turn], seconds, frames, limits.TURN_SPEED, limits.TURN_ACCELERATION)) / FPS
    velocity = _velocity_ramp([left, 0, forward], seconds, frames, limits.WALK_SPEED, limits.WALK_ACCELERATION)
    return np.cumsum(rig.rotate(rig.axis_rotation(Y, yaw), velocity), axis=0) / FPS, yaw


def _walk_controls(plan: Plan, base: np.ndarray, yaw: np.ndarray) -> np.ndarray:
    """(frames, CONTROLS): the rig's controls for walking and crouching along a path from `walk_path`."""
    depths = [min(max(key.knee_bend, 0), 1) * limits.CROUCH_DEPTH for key in plan.keyframes]
    wanted = interpolate([0.0], [key.t for key in plan.keyframes], depths, len(base))
    depth = follow([0.0], wanted, limits.CROUCH_SPEED, limits.CROUCH_ACCELERATION)[:, 0]
    turns = rig.axis_rotation(Y, yaw)
    controls = np.zeros((len(base), rig.CONTROLS))
    controls[:, :3] = base - CROUCH_BACK * depth[:, None] * turns[..., Z]
    controls[:, Y], controls[:, YAW], controls[:, LEAN] = STANDING - depth, yaw, CROUCH_LEAN * depth
    sideways = np.sum(np.gradient(base, axis=0) * turns[..., X], axis=1) * FPS
    leading_side = 1 if (plan.walking_cmd[1] or plan.walking_cmd[2]) >= 0 else -1
    for _, side, foot in SIDES:
        under = base + turns @ (side * _TOES[X], 0, _TOES[Z]) + side * STAGGER * abs(sideways)[:, None] * turns[..., Z]
        first_lift = 0 if side == leading_side else STEP_FRAMES
        controls[:, foot][:, :PITCH] = _foot_path(np.column_stack([under, yaw]), first_lift)
    controls[:, Y] = np.minimum(controls[:, Y], rig.highest_pelvis(controls))
    return controls


def _foot_path(under: np.ndarray, first: int) -> np.ndarray:
    """A foot's position and yaw. Every other step it swings to where it will be `under` the body in mid-stance."""
    foot = np.tile(under[0], (len(under), 1))
    for lift in range(first, len(foot), 2 * STEP_FRAMES):
        stride = under[min(lift + 3 * STEP_FRAMES // 2, len(foot) - 1)] - foot[lift]
        phase = np.minimum(np.arange(len(foot) - lift) / STEP_FRAMES, 1)
        foot[lift:] += np.outer(phase * phase * (3 - 2 * phase), stride)
        foot[lift:, Y] += min(STEP_HEIGHT, np.linalg.norm(stride) / 2) * np.sin(np.pi * phase)
    return foot


def _leaning_shoulders() -> np.ndarray:
    """(leans, 2, 3): both shoulders relative to the pelvis, at each angle in `_LEANS`."""
    controls = np.zeros((len(_LEANS), rig.CONTROLS))
    controls[:, Y], controls[:, LEAN] = 0.8, _LEANS
    joints = stated_joints(rig.to_frames(controls[None])[0])
    return joints[:, _SHOULDERS] - joints[:, :1]


_SHOULDERS_BY_LEAN = _leaning_shoulders()


def _trunk_lean(controls: np.ndarray, palms: np.ndarray, reaching: np.ndarray) -> np.ndarray:
    """For each frame, the least lean that brings the `reaching` palms (T, 2, 3) within reach, or nearest to it."""
    targets = (palms - controls[:, None, :3]) @ rig.axis_rotation(Y, controls[:, YAW])
    distances = np.linalg.norm(targets[:, None] - _SHOULDERS_BY_LEAN, axis=-1)
    shortfall = np.maximum(distances - EASY_REACH, 0) * reaching[:, None]
    wanted = np.maximum(_LEANS[shortfall.sum(axis=-1).argmin(axis=1)], controls[:, LEAN])
    step, leans = limits.LEAN_SPEED / FPS, np.zeros(len(wanted))
    for frame in range(1, len(leans)):
        leans[frame] = min(max(wanted[frame], leans[frame - 1] - step), leans[frame - 1] + step)
    return leans


def _pose_arms(frames: np.ndarray, palms: np.ndarray) -> None:
    """Sets the shoulder and elbow rotations in `frames`. An arm that is too short points at its target."""
    turns = frames[:, 3:69].reshape(len(frames), -1, 3)  # a view
    chest = Rotation.from_rotvec(turns[:, 0])
    for name in ("spine1", "spine2", "spine3"):
        chest = chest * Rotation.from_rotvec(turns[:, JOINTS.index(name)])
    for index, ((name, side, _), shoulder) in enumerate(zip(SIDES, _SHOULDERS, strict=True)):
        arm = chest.inv().apply(palms[:, index] - stated_joints(frames)[:, shoulder])
        distance = np.maximum(np.linalg.norm(arm, axis=1), 1e-9)
        length = np.clip(distance, MIN_REACH, limits.ARM_REACH)
        inward = np.arccos((_UPPER_ARM**2 + length**2 - _FOREARM**2) / (2 * _UPPER_ARM * length))
        bend = np.arccos((length**2 - _UPPER_ARM**2 - _FOREARM**2) / (2 * _UPPER_ARM * _FOREARM))
        # The arm swings by the shortest arc from straight ahead, where the elbow points down and a little outward.
        # That is smooth everywhere but straight behind the shoulder.
        along = arm / distance[:, None]
        swing = Rotation.from_quat(np.column_stack([-along[:, 1], along[:, 0], 0 * length, 1 + 1e-9 + along[:, 2]]))
        ahead = Rotation.from_euler("yz", [-side * np.pi / 2, -side * 1.3])
        turns[:, shoulder] = (swing * ahead * Rotation.from_rotvec(np.outer(inward, (0, side, 0)))).as_rotvec()
        turns[:, JOINTS.index(f"{name}_elbow")] = np.outer(bend, (0, -side, 0))
