"""The oracle's idea of its body: where each action takes it, and how near it comes to things."""

import math
from typing import NamedTuple

import numpy as np

from clawfleet.engine.agent import actions
from clawfleet.engine.agent.decision import Action
from clawfleet.engine.tasks.geometry import turned

CARRY = 14 / 15  # physics drops the first frame of a flowing gait's chunk
STRIDE = actions.WALK_METRES["slow"] * CARRY  # the three walks cover one, two and three of these
PELVIS_HEIGHT = 0.94  # over the floor, standing


class Pose(NamedTuple):
    """The pelvis on the ground plane. Turning left raises the heading, and +x is to the left at heading 0."""

    x: float
    z: float
    heading: float

    def after(self, left: float, ahead: float) -> "Pose":
        dx, dz = turned(left, ahead, self.heading)
        return Pose(self.x + dx, self.z + dz, self.heading)

    def offset_of(self, x: float, z: float) -> tuple[float, float]:
        """How far a point is to the left, and ahead."""
        return turned(x - self.x, z - self.z, -self.heading)

    def degrees_to(self, heading: float) -> float:
        return math.degrees(math.remainder(heading - self.heading, math.tau))


def walk(strides: int) -> Action:
    """The longest walk that covers at most this many strides, and at least one."""
    return actions.walk("fast" if strides >= 3 else "normal" if strides == 2 else "slow")


def shift(action: Action) -> tuple[float, float]:
    """How far an action should carry the body on the level: to the left, and ahead."""
    if action.skill == "side_walk" and isinstance(action.cond, float):
        return action.cond, 0.0
    if action.skill in ("walk_forward", "step_back") and isinstance(action.cond, list):
        return 0.0, action.cond[1] * CARRY
    return 0.0, 0.0


def turn_steps(degrees: np.ndarray) -> np.ndarray:
    return np.ceil(np.abs(degrees) / 120)


def placed(x: np.ndarray, z: np.ndarray, heading: np.ndarray, left: np.ndarray, ahead: np.ndarray) -> np.ndarray:
    """The (x, z) of points given relative to poses. All five broadcast."""
    cos, sin = np.cos(heading), np.sin(heading)
    return np.array([x + left * cos + ahead * sin, z + ahead * cos - left * sin])
