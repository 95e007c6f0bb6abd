"""The plan that a scene's ground truth implies, from `spec.json` alone and with no trial in the simulator.

The two plans that every result is held against.
"""

from collections.abc import Callable

import numpy as np

from clawfleet.react.act import limits
from clawfleet.react.plan import Keyframe, Plan
from clawfleet.react.spec import CATCH, DODGE, Spec

ESCAPE_S = 0.6
HANDS_APART = 0.06  # m between the middles of the palms, which then just meet
LOWEST_UPRIGHT = -0.3  # m from the chest. For a lower point the knees bend
CLOSE = 0.15  # m ahead of the chest: hands that rise here pass in front of a shelf
RISE_S = 0.2
_STILL = (0.0, 0.0, 0.0)


def oracle_plan(spec: Spec) -> Plan:
    truth, name = spec.ground_truth, spec.object.name
    walk, seconds, keyframes, intent = _STILL, 0.0, [], "Stay still and watch, since it cannot reach me."
    if truth.correct_action == CATCH and truth.impact_point_body:
        keyframes, intent = _reach(np.array(truth.impact_point_body)), "Reach out and catch it with both hands."
    elif truth.correct_action == DODGE and truth.escape_body:
        forward, left, _ = np.multiply(truth.escape_body, limits.WALK_SPEED).tolist()
        walk, seconds, intent = (forward, left, 0.0), ESCAPE_S, "Dodge: step out of the way to avoid it."
    return Plan(
        object_identified=name,
        intent=intent,
        confidence=1.0,
        walking_cmd=walk,
        walking_duration=seconds,
        keyframes=tuple(keyframes),
    )


def _reach(point: np.ndarray) -> list[Keyframe]:
    """As soon as they can, the hands go to the point, and wait there."""
    apart = np.array([0, HANDS_APART / 2, 0])
    bend = np.clip((LOWEST_UPRIGHT - point[2]) / limits.CROUCH_DEPTH, 0, 1)
    close = np.minimum(point, (CLOSE, np.inf, np.inf))
    path = [(0.0, close), (RISE_S, close), (RISE_S + 0.01, point)] if point[2] > 0 else [(0.0, point)]
    return [
        Keyframe(t=t, left_hand=(middle + apart).tolist(), right_hand=(middle - apart).tolist(), knee_bend=bend)
        for t, middle in path
    ]


_RETREAT = Plan(intent="Dodge: step back, whatever it is.", walking_cmd=(-2, 0, 0), walking_duration=0.6, keyframes=())

BASELINE_PLANS: dict[str, Callable[[Spec], Plan]] = {"always-dodge": lambda spec: _RETREAT, "oracle": oracle_plan}
