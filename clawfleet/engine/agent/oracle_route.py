"""The oracle's way across a house: a field of costs to the goal, followed in long straight legs."""

import math

import numpy as np
from scipy import ndimage

from clawfleet.engine.agent import actions
from clawfleet.engine.agent.decision import Action
from clawfleet.engine.agent.oracle_body import PELVIS_HEIGHT, STRIDE, Pose, placed, shift, turn_steps, walk
from clawfleet.engine.tasks.occupancy import CELL, OccupancyMap

_COMFORT = 0.45  # with less clearance than this, a metre costs more
_TIGHT = 0.2  # with less than this, the body does not fit
_UNKNOWN = 1.5  # a step left to the field counts as more than one, for the turns that it hides
_STAIR_MARGIN = 0.24  # walks end this far from a flight: the toes reach 0.19 m ahead

# A leg is one opening move, or none, and then a straight walk of some strides.
_TURNS = np.array([0, *range(10, 181, 4), *range(-10, -180, -4)])
_DODGES = [*(actions.side_step(metres) for metres in (-0.3, -0.15, 0.15, 0.3)), actions.step_back(0.3)]
_OPENINGS = [None, *(actions.turn(float(degrees)) for degrees in _TURNS[1:]), *_DODGES]
_OPENING_TURN = np.radians([*_TURNS, *[0] * len(_DODGES)])[:, None]
_OPENING_SHIFT = np.array([(0.0, 0.0)] * len(_TURNS) + [shift(dodge) for dodge in _DODGES])
_OPENING_STEPS = np.array([*turn_steps(_TURNS), *[1.3] * len(_DODGES)])[:, None]
_STRIDES = np.arange(1, 37)


def _crowding(clearance: np.ndarray) -> np.ndarray:
    """The extra cost of a metre, in metres."""
    return 12 * (np.maximum(_COMFORT - clearance, 0) / (_COMFORT - _TIGHT)) ** 2


class Route:
    """One episode's own copy of the map, with whatever it has bumped into."""

    def __init__(self, grid: OccupancyMap, goals: np.ndarray) -> None:
        self.grid = grid
        self.clearance = grid.clearance
        self._goals = goals
        self._spread()

    def remaining(self, pose: Pose) -> float:
        """About how many metres are left."""
        return float(self._field[self.grid.node(pose.x, pose.z)])

    def avoid(self, x: float, z: float) -> None:
        """Something that the map does not show is at this point."""
        gap = np.hypot(self.grid.x[:, None] - x, self.grid.z - z)
        # It is only ever costly, never closed: it may be gone, and may lie on the only way.
        self.clearance = np.minimum(self.clearance, np.maximum(gap, _TIGHT))
        self._spread()

    def advance(self, pose: Pose, height: float) -> Action:
        return self._on_stairs(pose, height) or self._best_leg(pose)

    def _spread(self) -> None:
        cost = np.where(self.clearance >= _TIGHT, 1 + _crowding(self.clearance), np.inf)
        field = self.grid.spread(self._goals, cost)
        # Closed nodes lead to the nearest open one, so that a body pressed against something finds its way out.
        away, nearest = ndimage.distance_transform_edt(~np.isfinite(field), sampling=CELL, return_indices=True)
        self._field = field[tuple(nearest)] + 12 * away

    def _best_leg(self, pose: Pose) -> Action:
        start = placed(*map(np.asarray, pose), *_OPENING_SHIFT.T)[..., None]
        x, z = placed(start[0], start[1], pose.heading + _OPENING_TURN, np.zeros(1), _STRIDES * STRIDE)
        clearance = self.grid.sample(self.clearance, x, z)
        barred = clearance < _TIGHT - 0.05
        if stairs := self.grid.plan.stairs:
            barred |= stairs.rect.distance(x, z) < _STAIR_MARGIN
        extra = np.cumsum(_crowding(clearance) * STRIDE + 100 * barred, axis=1)
        extra += _crowding(self.grid.sample(self.clearance, *start)) * np.hypot(*_OPENING_SHIFT.T)[:, None]
        left = self.grid.sample(self._field, x, z)
        steps = _OPENING_STEPS + np.ceil(_STRIDES / 3) + _UNKNOWN * (extra + left) / (3 * STRIDE)
        # A leg that stops short of the goal ends in a turn, and one that gains nothing only puts off two.
        steps += np.minimum(left / 0.5, 1) + 2 * (left > self.remaining(pose) - 0.1)
        opening, last = np.unravel_index(steps.argmin(), steps.shape)
        return _OPENINGS[opening] or walk(int(_STRIDES[last]))

    def _on_stairs(self, pose: Pose, height: float) -> Action | None:
        """The action for a body that is on the flight, or at one end and bound for the other."""
        stairs = self.grid.plan.stairs
        if stairs is None or stairs.rect.distance(pose.x, pose.z) > _STAIR_MARGIN + STRIDE:
            return None
        if not stairs.rect.z0 < pose.z < stairs.rect.z1:
            return None
        up = self.remaining(pose._replace(x=pose.x + 0.2)) < self.remaining(pose._replace(x=pose.x - 0.2))
        degrees, level = pose.degrees_to(math.pi / 2 if up else -math.pi / 2), height - PELVIS_HEIGHT
        at_top = pose.x > stairs.rect.x1 - 0.15 and level > stairs.rise - 0.1
        at_foot = pose.x < stairs.rect.x0 and level < 0.1
        if at_top if up else at_foot:
            return walk(3) if abs(degrees) < 45 else None
        if abs(degrees) > 7:
            return actions.turn(degrees)
        if up and stairs.rect.x0 - pose.x > 0.45:
            return walk(1)
        return actions.climb_up() if up else actions.climb_down()
