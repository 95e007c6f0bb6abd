"""Procedural gaits: a footstep planner that gives the rig's controls for one chunk of any skill.

A chunk is one step, from mid-stance to mid-stance. It ends with the pelvis over a planted foot and the other foot
beside it, planted or in mid-swing. That is why any skill can follow any other and still meet its command.

Each skill turns its command into a `Stride`, and `plan_chunk` turns that into cubic curves. Everything works on N
bodies at once. Time runs from 0, the last history frame, to 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from clawfleet.engine.motion.manifest import FUTURE, HISTORY
from clawfleet.engine.motion.rig import (
    CONTROLS,
    LEAN,
    LEFT,
    PITCH,
    RIGHT,
    SEATED,
    SIDES,
    SWING,
    YAW,
    X,
    Y,
    Z,
    axis_rotation,
    highest_pelvis,
    hip_heading,
    rotate,
)

TIMES = np.arange(1, FUTURE + 1) / FUTURE

Value = float | np.ndarray  # one number for all bodies, or (N,)
Knot = tuple[Value, Value, Value]  # time, value, slope per chunk

_STANDING = 0.922  # pelvis height over the toe joints, with the knees slightly bent
_TOES_AHEAD = 0.13  # how far the toe joints are ahead of a standing pelvis
_SIT_BACK = 0.36  # how far a sit takes the pelvis behind where it stood
_TOES_APART, _TOE_OUT = 0.1, 0.08  # metres from the midline; radians
_SETTLE = 0.2  # the time by which a trailing foot that starts in the air is down
_SWAY = 0.05  # the pelvis's sideways speed between steps, metres a chunk


def spline(*knots: Knot) -> np.ndarray:
    """The Hermite curve through the knots, held before the first and after the last: (N, 15)."""
    columns = [[np.reshape(part, (-1, 1)) for part in knot] for knot in knots]
    curve = columns[0][1]
    for (t0, p0, v0), (t1, p1, v1) in pairwise(columns):
        span = t1 - t0
        u = np.clip((TIMES - t0) / span, 0, 1)
        curve = curve + (p1 - p0) * u * u * (3 - 2 * u) + span * u * (1 - u) * (v0 * (1 - u) - v1 * u)
    return curve


def _hump(height: Value) -> np.ndarray:
    """A curve (N, 15) that rises to `height` in mid-chunk and is flat at both ends."""
    return np.reshape(height, (-1, 1)) * np.sin(np.pi * TIMES) ** 2


def _coast(slope: np.ndarray) -> np.ndarray:
    """A curve (N, 15) that starts with `slope` and soon comes to rest at zero."""
    return slope[:, None] * TIMES * (1 - TIMES) ** 3


@dataclass(frozen=True, kw_only=True)
class Stride:
    """What a skill asks of one chunk: where the body goes, which foot leads, and how the feet roll and lift.

    The leading foot swings and lands, then the trailing one leaves the ground. Times are fractions of the chunk.
    """

    lead: np.ndarray  # +1 the left foot, -1 the right
    x: Value = 0.0  # the pelvis's goal
    z: Value = 0.0
    yaw: Value = 0.0
    rise: Value = 0.0  # how far the ground rises
    height: Value = _STANDING  # of the pelvis over the new ground
    feet_ahead: Value = 0.0  # how far the feet land ahead of their usual place under the pelvis
    seated: Value = 0.0
    lean: Value = 0.0
    swing: Value = 0.0  # of the arms, radians
    # The pelvis's final speed over its mean speed. Above 0 the body keeps moving: the trailing foot ends in mid-swing.
    flow: float = 0.0
    land: float = 0.48  # when the leading foot lands
    leave: float = 0.52  # when the trailing foot leaves the ground
    strike: Value = 0.1  # pitch of the leading foot as it lands
    push: Value = 0.2  # pitch of the trailing foot as it leaves
    clearance: float = 0.045  # height of a swinging foot
    carry: Value = 0.0  # height of the trailing foot over the new ground at the end
    carry_pitch: Value = 0.0


def _ankle_lift(foot: np.ndarray) -> np.ndarray:
    """About how far the ankle is above that of a planted foot."""
    return foot[:, Y] + 0.1 * foot[:, PITCH]


def _free_foot(now: np.ndarray) -> np.ndarray:
    """The foot in the air, or the left when both are down."""
    return np.where(_ankle_lift(now[:, RIGHT]) - _ankle_lift(now[:, LEFT]) > 0.03, -1, 1)


def _over_feet(now: np.ndarray) -> np.ndarray:
    """The z at which the pelvis would stand: over the feet if it is seated behind them, or else where it is."""
    ahead = (now[:, LEFT][:, Z] + now[:, RIGHT][:, Z]) / 2 - _TOES_AHEAD
    return np.where(ahead > 0.15, ahead, 0)


def _walk(now: np.ndarray, command: np.ndarray) -> Stride:
    x, z, degrees = command.T
    pace = z / 0.6
    return Stride(
        lead=_free_foot(now),
        x=x,
        z=z,
        yaw=np.radians(degrees),
        feet_ahead=-0.015 * pace,
        lean=0.03 * pace,
        swing=0.05 + 0.27 * pace,
        flow=1.0,
        leave=0.6,
        strike=-0.32 * pace,
        push=0.2 + 0.65 * pace,
        clearance=0.035,
        carry=0.045,
        carry_pitch=0.2 + 0.3 * pace,
    )


def _step_back(now: np.ndarray, command: np.ndarray) -> Stride:
    x, z = command.T
    pace = -z / 0.6
    return Stride(
        lead=_free_foot(now),
        x=x,
        z=z,
        swing=-0.2 * pace,
        flow=0.8,
        leave=0.55,
        strike=0.15 + 0.45 * pace,
        push=-0.3 * pace,
        carry=0.05,
        carry_pitch=0.2,
    )


def _side_walk(now: np.ndarray, command: np.ndarray) -> Stride:
    return Stride(lead=np.sign(command[:, 0]), x=command[:, 0])


def _turn(now: np.ndarray, command: np.ndarray) -> Stride:
    return Stride(lead=np.sign(command[:, 0]), yaw=np.radians(command[:, 0]))


def _climb_up(now: np.ndarray, command: np.ndarray) -> Stride:
    rise, run = command.T
    # Physics drops a chunk's first frame, so a low `flow` keeps nearly all of the run.
    return Stride(
        lead=_free_foot(now),
        z=run,
        rise=rise,
        lean=0.06,
        swing=0.15,
        flow=0.4,
        land=0.5,
        leave=0.54,
        strike=0.0,
        push=0.7,
        carry=0.5 * rise,
        carry_pitch=0.3,
    )


def _climb_down(now: np.ndarray, command: np.ndarray) -> Stride:
    drop, run = command.T
    return Stride(
        lead=_free_foot(now),
        z=run,
        rise=-drop,
        swing=0.12,
        flow=0.8,
        land=0.58,
        leave=0.62,
        strike=0.4,
        push=0.6,
        carry=0.8 * drop,
        carry_pitch=0.45,
    )


def _sit(now: np.ndarray, command: np.ndarray) -> Stride:
    height = command[:, 0]
    back = np.interp(height, [0.65, 0.85], [_SIT_BACK, 0.22])  # from a high seat the legs reach less far
    # The goal is set from the feet, so a second sit stays where the first ended.
    return Stride(
        lead=_free_foot(now),
        z=_over_feet(now) - back,
        height=height,
        feet_ahead=back,
        seated=np.interp(height, [0.5, _STANDING], [1, 0]),
        land=0.35,
    )


def _crouch(now: np.ndarray, command: np.ndarray) -> Stride:
    height = command[:, 0]
    return Stride(lead=_free_foot(now), z=_over_feet(now), height=height, lean=0.5 * (_STANDING - height), land=0.35)


def _stand(now: np.ndarray, command: np.ndarray) -> Stride:
    return Stride(lead=_free_foot(now), z=_over_feet(now))


# skill: (controls now (N, 17), commands (N, k)) -> the stride
_STRIDES: dict[str, Callable[[np.ndarray, np.ndarray], Stride]] = {
    "walk_forward": _walk,
    "side_walk": _side_walk,
    "step_back": _step_back,
    "turn": _turn,
    "step_climb_up": _climb_up,
    "step_climb_down": _climb_down,
    "sit": _sit,
    "stand": _stand,
    "crouch": _crouch,  # not one of the paper's
}


@dataclass(frozen=True)
class GaitState:
    """The rig's controls over some frames, for N bodies."""

    controls: np.ndarray  # (N, T, 17)
    rates: np.ndarray  # (N, 17), per chunk, at the last frame


def standing(count: int) -> GaitState:
    controls = np.zeros((count, HISTORY, CONTROLS))
    controls[..., Y] = _STANDING
    for _, side, foot in SIDES:
        controls[..., foot] = side * _TOES_APART, 0, _TOES_AHEAD, side * _TOE_OUT, 0
    return GaitState(controls, np.zeros((count, CONTROLS)))


def recentre(bodies: GaitState) -> GaitState:
    """The last five frames, re-centred as the engine would for the next chunk."""
    controls, rates = bodies.controls[:, -HISTORY:].copy(), bodies.rates.copy()
    last = bodies.controls[:, -1]
    heading = hip_heading(last)
    undo = axis_rotation(Y, -heading)
    origin = np.stack([last[:, X], np.minimum(last[:, LEFT][:, Y], last[:, RIGHT][:, Y]), last[:, Z]], -1)
    for first in (X, LEFT.start, RIGHT.start):
        place = slice(first, first + 3)
        controls[..., place] = rotate(undo[:, None], controls[..., place] - origin[:, None])
        controls[..., first + YAW] -= heading[:, None]
        rates[:, place] = rotate(undo, rates[:, place])
    return GaitState(controls, rates)


def plan_chunk(bodies: GaitState, skill: str, commands: np.ndarray) -> GaitState:
    """The next 15 frames of re-centred bodies; `commands` is (N, k), in the units of the skill's condition."""
    now, rates = bodies.controls[:, -1], bodies.rates
    stride = _STRIDES[skill](now, commands)
    controls, end_rates = np.zeros((len(now), FUTURE, CONTROLS)), np.zeros_like(rates)
    controls[..., : LEFT.start], end_rates[:, : LEFT.start] = _trunk(stride, now, rates)

    left_leads = stride.lead[:, None] > 0

    def by_role(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        left, right = values[:, LEFT], values[:, RIGHT]
        return np.where(left_leads, left, right), np.where(left_leads, right, left)

    (lead, trail), (lead_rate, trail_rate) = by_role(now), by_role(rates)
    # The leading foot waits for the other to take the weight, or for the body to be off its seat.
    wait = 0.7 * _SETTLE * np.clip(_ankle_lift(trail) / 0.03 - 1, 0, 1) + 0.3 * np.maximum(stride.height - now[:, Y], 0)
    leading = _leading_foot(stride, lead, lead_rate, wait)
    trailing, trail_end_rate = _trailing_foot(stride, trail, trail_rate, wait)
    for _, side, foot in SIDES:
        leads = stride.lead == side
        controls[..., foot] = np.where(leads[:, None, None], leading, trailing)
        end_rates[:, foot] = np.where(leads[:, None], 0, trail_end_rate)

    # Lower the pelvis by the smallest smooth dip that keeps both feet within reach.
    excess = controls[..., Y] - highest_pelvis(controls)
    controls[..., Y] -= _hump(np.max(np.maximum(excess, 0) / np.maximum(_hump(1.0), 0.4), axis=1))
    return GaitState(controls, end_rates)


def _vectors(stride: Stride, *parts: Value) -> np.ndarray:
    """Stacks scalars and (N,) arrays as the columns of an array (N, len(parts))."""
    return np.stack(np.broadcast_arrays(*parts, stride.lead)[:-1], -1).astype(float)


def _travel(stride: Stride) -> np.ndarray:
    """The mean velocity (N, 3) that the next chunk would have if it repeated this stride."""
    return rotate(axis_rotation(Y, np.asarray(stride.yaw / 2)), _vectors(stride, stride.x, 0, stride.z))


def _trunk(stride: Stride, now: np.ndarray, rates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The curves (N, 15, 7) of the controls other than the feet, and their final slopes."""
    goal = _vectors(stride, stride.x, stride.rise + stride.height, stride.z, stride.yaw, stride.lean, 0, stride.seated)
    first, last = np.zeros_like(goal), np.zeros_like(goal)  # slopes of the steady gait
    first[:, :3] = stride.flow * _vectors(stride, stride.x, 0, stride.z)
    last[:, :3] = stride.flow * _travel(stride)
    for column, speed in ((X, _SWAY * stride.flow), (SWING, -4 * stride.swing)):
        first[:, column] -= stride.lead * speed
        last[:, column] += stride.lead * speed
    curves = [
        spline((0, now[:, c], first[:, c]), (1, goal[:, c], last[:, c])) + _coast(rates[:, c] - first[:, c])
        for c in (X, Y, Z, YAW, LEAN, SWING, SEATED)
    ]
    # A stair is climbed once the foot is on it, and descended before the foot lands. Knees bend a little at each step.
    curves[Y] -= _hump(0.2 * np.abs(stride.rise) + 0.006 * stride.flow)
    # Sitting down and getting up, the chest goes forward over the feet, and the hips are back while they are low.
    change = stride.height - now[:, Y]
    curves[Y] += _hump(0.12 * np.maximum(change, 0))
    curves[LEAN] += _hump(0.45 * np.tanh(2 * np.abs(change)))
    curves[Z] += _hump(0.15 * np.tanh(4 * np.minimum(change, 0)) * np.abs(stride.z))
    # Leaving a seat for a place behind the feet, the body first comes up over them.
    feet = _over_feet(now)
    curves[Z] += _hump(0.3 * (feet > 0) * np.maximum(feet - stride.z - stride.feet_ahead, 0))
    return np.stack(curves, -1), last


def _footprint(stride: Stride, side: np.ndarray) -> np.ndarray:
    """A foot's standing place at the goal, (N, 5)."""
    offset = _vectors(stride, side * _TOES_APART, 0, _TOES_AHEAD + stride.feet_ahead)
    place = _vectors(stride, stride.x, stride.rise, stride.z) + rotate(axis_rotation(Y, np.asarray(stride.yaw)), offset)
    return np.concatenate([place, _vectors(stride, stride.yaw + side * _TOE_OUT, 0)], -1)


def _step_size(stride: Stride, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """From 0 for a foot that is already in place, and so stays down, to 1 for one that takes a full step."""
    distance = np.linalg.norm((end - start)[:, [X, Z]], axis=-1) + 0.3 * np.abs(end[:, YAW] - start[:, YAW])
    return np.clip((distance - 0.03) / 0.04, float(stride.flow > 0), 1)


def _pivot(stride: Stride) -> np.ndarray:
    """The part of a wide turn that each foot makes by pivoting on its ball, to limit the twist of the hips."""
    return 0.4 * (stride.yaw - np.clip(stride.yaw, -0.9, 0.9))


def _leading_foot(stride: Stride, now: np.ndarray, rate: np.ndarray, wait: np.ndarray) -> np.ndarray:
    goal = _footprint(stride, stride.lead)
    effort = _step_size(stride, now, goal)
    land = stride.land + 0.4 * wait
    apex = wait + 0.55 * (land - wait)
    climb = np.maximum(goal[:, Y], 0)

    def start(column: int) -> Knot:
        return wait, now[:, column], rate[:, column]

    x, z = (spline(start(c), (land, goal[:, c], 0)) for c in (X, Z))
    # Going up a stair, the foot rises before it reaches forward.
    z -= np.tanh(5 * climb)[:, None] * spline((0, 0, 0), (0.5 * land, 0.3 * (goal - now)[:, Z], 0), (land, 0, 0))
    top = np.maximum(climb, 0.3 * now[:, Y]) + effort * stride.clearance
    fall = np.minimum(goal[:, Y] - now[:, Y], 0) / land
    y = spline(start(Y), (apex, top + 0.2 * np.minimum(goal[:, Y], 0), fall), (land, goal[:, Y], 0))
    yaw = spline(start(YAW), (land, goal[:, YAW] - _pivot(stride), 0), (1, goal[:, YAW], 0))
    pitch = spline(start(PITCH), (land, effort * stride.strike, 0), (land + 0.25, 0, 0))
    return np.stack([x, y, z, yaw, pitch], -1)


def _trailing_foot(
    stride: Stride, now: np.ndarray, rate: np.ndarray, wait: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    planted = now + rate * _SETTLE / 2
    goal = _footprint(stride, -stride.lead)
    effort = _step_size(stride, planted, goal)
    leave = stride.leave + 0.3 * wait
    end_rate = np.zeros_like(rate)
    if stride.flow:
        goal[:, :3] -= 0.25 * _travel(stride)
        goal[:, Y] += stride.carry
        goal[:, PITCH] = stride.carry_pitch
        end_rate[:, :3] = 3 * stride.flow * _travel(stride)
        end_rate[:, Y] = 2 * stride.rise
        end_rate[:, PITCH] = stride.carry_pitch - stride.push

    def settle(column: int, value: Value) -> tuple[Knot, Knot]:
        return (0, now[:, column], rate[:, column]), (_SETTLE, value, 0)

    def end(column: int) -> Knot:
        return 1, goal[:, column], end_rate[:, column]

    reach = leave + 0.5 * np.maximum(stride.rise, 0)  # the toes first rise past the nose of a stair
    x, z = (spline(*settle(c, planted[:, c]), (reach, planted[:, c], 0), end(c)) for c in (X, Z))
    y = spline(*settle(Y, 0), (leave, 0, 0), end(Y))
    y += spline((leave, 0, 0), ((leave + 1) / 2, effort * (stride.clearance - 0.02 * stride.flow), 0), (1, 0, 0))
    yaw = spline(*settle(YAW, planted[:, YAW]), (leave, planted[:, YAW] + _pivot(stride), 0), end(YAW))
    pitch = spline(*settle(PITCH, 0), (leave - 0.3, 0, 0), (leave + 0.13, effort * stride.push, 0), end(PITCH))
    return np.stack([x, y, z, yaw, pitch], -1), end_rate
