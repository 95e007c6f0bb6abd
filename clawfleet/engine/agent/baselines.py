"""The floor of every table: an agent that never looks.

The oracle's idea of its body: where each action takes it, and how near it comes to things.

The oracle's way across a house: a field of costs to the goal, followed in long straight legs.

The oracle's last steps: coming within reach of a target, or backing onto a seat.

A baseline that knows the map and where it is, and acts through the same eight actions as a model.
"""

import asyncio
import math
import random
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from clawfleet.engine.agent import actions
from clawfleet.engine.agent.actions import DeclaredAction, DeclaredActions
from clawfleet.engine.agent.decision import Action, Decision
from clawfleet.engine.tasks.episode import SEAT_CATEGORIES, Episode
from clawfleet.engine.tasks.houses import house, house_plan
from clawfleet.engine.tasks.houses.geometry import outline, rotate_xz, to_world, top
from clawfleet.engine.tasks.houses.occupancy import CELL, OccupancyMap
from clawfleet.engine.world.interface import View
from clawfleet.engine.world.scene import SceneObject

_Choices = tuple[tuple[int, Callable[[random.Random], Action]], ...]
# Weights in percent. Parameters are uniform over each action's range.
_CHOICES: _Choices = (
    (50, lambda rng: actions.walk(rng.choice(list(actions.WALK_METRES)))),
    (29, lambda rng: actions.turn(rng.choice((-1, 1)) * rng.uniform(10, 120))),
    (8, lambda rng: actions.side_step(rng.choice((-1, 1)) * rng.uniform(0.10, 0.50))),
    (6, lambda rng: actions.step_back(rng.uniform(0.10, 0.60))),
    (2, lambda rng: actions.sit(rng.uniform(0.15, 0.85))),
    (2, lambda rng: actions.climb_up()),
    (2, lambda rng: actions.climb_down()),
    (1, lambda rng: actions.stop()),
)
_DECLARED_WEIGHT = 2  # of each, beside those hundred


class RandomAgent:
    def __init__(self, seed: int, episode_key: str, declared: DeclaredActions = ()) -> None:
        self._choices: _Choices = (*_CHOICES, *((_DECLARED_WEIGHT, partial(_draw, skill)) for skill in declared))
        self._rng = random.Random(f"{seed}/{episode_key}")  # a text seed is hashed alike in every process

    async def decide(self, view: View) -> Decision:
        [(_, draw)] = self._rng.choices(self._choices, [weight for weight, _ in self._choices])
        action = draw(self._rng)
        return Decision(action=action, proposed=action, visible_state="")


def _draw(skill: DeclaredAction, rng: random.Random) -> Action:
    return skill.action([rng.uniform(parameter.min, parameter.max) for parameter in skill.declaration.parameters])


CARRY = 14 / 15  # physics drops the first frame of a flowing gait's chunk
STRIDE = actions.WALK_METRES["slow"] * CARRY  # the three walks cover one, two and three of these
PELVIS_HEIGHT = 0.94  # over the floor, standing


class GroundPose(NamedTuple):
    """The pelvis on the ground plane. Turning left raises the heading, and +x is to the left at heading 0."""

    x: float
    z: float
    heading: float

    def after(self, left: float, ahead: float) -> "GroundPose":
        dx, dz = rotate_xz(left, ahead, self.heading)
        return GroundPose(self.x + dx, self.z + dz, self.heading)

    def offset_of(self, x: float, z: float) -> tuple[float, float]:
        """How far a point is to the left, and ahead."""
        return rotate_xz(x - self.x, z - self.z, -self.heading)

    def degrees_to(self, heading: float) -> float:
        return math.degrees(math.remainder(heading - self.heading, math.tau))


def _walk_strides(strides: int) -> Action:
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


_COMFORT = 0.45  # with less clearance than this, a metre costs more
_TIGHT = 0.2  # with less than this, the body does not fit
_UNKNOWN = 1.5  # a step left to the field counts as more than one, for the turns that it hides
_STAIR_MARGIN = 0.24  # walks end this far from a flight: the toes reach 0.19 m ahead

# A leg is one opening move, or none, and then a straight walk of some strides.
_LEG_TURNS = np.array([0, *range(10, 181, 4), *range(-10, -180, -4)])
_DODGES = [*(actions.side_step(metres) for metres in (-0.3, -0.15, 0.15, 0.3)), actions.step_back(0.3)]
_OPENINGS = [None, *(actions.turn(float(degrees)) for degrees in _LEG_TURNS[1:]), *_DODGES]
_OPENING_TURN = np.radians([*_LEG_TURNS, *[0] * len(_DODGES)])[:, None]
_OPENING_SHIFT = np.array([(0.0, 0.0)] * len(_LEG_TURNS) + [shift(dodge) for dodge in _DODGES])
_OPENING_STEPS = np.array([*turn_steps(_LEG_TURNS), *[1.3] * len(_DODGES)])[:, None]
_STRIDES = np.arange(1, 37)


def _crowding(clearance: np.ndarray) -> np.ndarray:
    """The extra cost of a metre, in metres."""
    return 12 * (np.maximum(_COMFORT - clearance, 0) / (_COMFORT - _TIGHT)) ** 2


class Navigator:
    """One episode's own copy of the map, with whatever it has bumped into."""

    def __init__(self, grid: OccupancyMap, goals: np.ndarray) -> None:
        self.grid = grid
        self.clearance = grid.clearance
        self._goals = goals
        self._spread()

    def remaining(self, pose: GroundPose) -> float:
        """About how many metres are left."""
        return float(self._field[self.grid.node(pose.x, pose.z)])

    def avoid(self, x: float, z: float) -> None:
        """Something that the map does not show is at this point."""
        gap = np.hypot(self.grid.x[:, None] - x, self.grid.z - z)
        # It is only ever costly, never closed: it may be gone, and may lie on the only way.
        self.clearance = np.minimum(self.clearance, np.maximum(gap, _TIGHT))
        self._spread()

    def advance(self, pose: GroundPose, height: float) -> Action:
        return self._on_stairs(pose, height) or self._best_leg(pose)

    def _spread(self) -> None:
        cost = np.where(self.clearance >= _TIGHT, 1 + _crowding(self.clearance), np.inf)
        field = self.grid.spread(self._goals, cost)
        # Closed nodes lead to the nearest open one, so that a body pressed against something finds its way out.
        away, nearest = ndimage.distance_transform_edt(~np.isfinite(field), sampling=CELL, return_indices=True)
        self._field = field[tuple(nearest)] + 12 * away

    def _best_leg(self, pose: GroundPose) -> Action:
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
        return _OPENINGS[opening] or _walk_strides(int(_STRIDES[last]))

    def _on_stairs(self, pose: GroundPose, height: float) -> Action | None:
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
            return _walk_strides(3) if abs(degrees) < 45 else None
        if abs(degrees) > 7:
            return actions.turn(degrees)
        if up and stairs.rect.x0 - pose.x > 0.45:
            return _walk_strides(1)
        return actions.climb_up() if up else actions.climb_down()


_TOUCH = 0.2  # the benchmark's distance from a body point to a target's box
_AIM = 0.15  # plans come this near, which leaves room for error

# The standing body from above, as discs: left, ahead, radius. The trunk, the arms, then the toes.
_DISCS = np.array([(0, 0, 0.17), (0.22, 0, 0.08), (-0.22, 0, 0.08), (0.1, 0.14, 0.07), (-0.1, 0.14, 0.07)])
_TURNS = np.array([0, *range(10, 181, 10), *range(-10, -180, -10)])
_SIDE_STEPS = [actions.side_step(side * cm / 100) for cm in range(10, 51, 5) for side in (1, -1)]
_MOVES = [_walk_strides(1), _walk_strides(2), _walk_strides(3), *_SIDE_STEPS]
_SHIFTS = np.array([(0.0, 0.0), *map(shift, _MOVES)])

_STAND_OFF = 0.2  # from the edge of a seat to the pelvis before it sits, which takes it 0.36 m back
_PELVIS_DEPTH = 0.16  # from the pelvis joint down to the seat that holds it
_PATIENCE = 8  # corrections, after which it sits where it is


def _gap(points: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """From the nearest of each set of points (..., N, 3) to the nearest box."""
    points = points[..., None, :]
    outside = np.maximum(np.maximum(boxes[:, 0] - points, points - boxes[:, 1]), 0)
    return np.sqrt((outside**2).sum(axis=-1).min(axis=(-1, -2)))


class TouchGoal:
    """Gets some part of the body near any target, without bumping into it."""

    def __init__(self, grid: OccupancyMap, category: str) -> None:
        self.goals = grid.near(grid.targets(category), 0.6) & (grid.clearance >= 0.35)

    def finish(self, route: Navigator, pose: GroundPose, view: View) -> Action | None:
        """Stop, or the start of the cheapest turn and move that end near enough; None if there is none yet."""
        now = _gap(view.body_points, view.target_boxes)
        if now <= _TOUCH:
            return actions.stop()
        if route.remaining(pose) > (1.0 if now > 0.35 else 2.5):  # the field climbs steeply beside furniture
            return None
        heading = pose.heading + np.radians(_TURNS)[:, None, None]
        x, z = placed(np.asarray(pose.x), np.asarray(pose.z), heading, *_SHIFTS.T[..., None])  # (turns, moves, 1)
        left, ahead = rotate_xz(view.body_points[:, 0] - pose.x, view.body_points[:, 2] - pose.z, -pose.heading)
        px, pz = placed(x, z, heading, left, ahead)
        nearest = view.target_boxes[np.argsort([_gap(view.body_points, box[None]) for box in view.target_boxes])[:2]]
        gap = _gap(np.stack([px, np.broadcast_to(view.body_points[:, 1], px.shape), pz], axis=-1), nearest)
        room = (route.grid.sample(route.clearance, *placed(x, z, heading, *_DISCS.T[:2])) - _DISCS[:, 2]).min(axis=-1)
        steps = turn_steps(_TURNS)[:, None] + _SHIFTS.any(axis=1)
        cost = steps + 30 * np.maximum(0.05 - room, 0) + 40 * np.maximum(gap - _AIM, 0) + gap
        cost[(gap > _TOUCH - 0.01) | (room < -0.08)] = np.inf
        turn, move = np.unravel_index(cost.argmin(), cost.shape)
        if cost[turn, move] > (2.5 if route.remaining(pose) > 0.1 and now > 0.35 else 10):
            return None
        return actions.turn(float(_TURNS[turn])) if turn else _MOVES[move - 1]


class SitGoal:
    """Turns its back on a seat, steps up to it, sits, and stops once the seat holds it."""

    def __init__(self, grid: OccupancyMap, category: str) -> None:
        self._places = [place for thing in grid.targets(category) for place in _places(grid, thing)]
        self._chosen: tuple[GroundPose, float] | None = None
        self._corrections = 0
        self._sat = False
        self.goals = np.zeros(grid.clearance.shape, bool)
        for place, _ in self._places:
            self.goals[grid.node(*place.after(0, 0.4)[:2])] = True

    def finish(self, route: Navigator, pose: GroundPose, view: View) -> Action | None:
        self._chosen = self._chosen or self._choose(route, pose)
        if self._chosen is None:
            return None
        place, seat = self._chosen
        left, ahead = pose.offset_of(place.x, place.z)
        if self._sat:
            # The view lists no contacts. A pelvis that is over the seat and no higher than it rests there is on it.
            if 0.2 < ahead < 0.6 and abs(left) < 0.25 and 0.05 < view.root[1] - seat < _PELVIS_DEPTH + 0.04:
                return actions.stop()
            self._chosen, self._sat, self._corrections = None, False, 0
            return _walk_strides(3)
        self._corrections += 1
        degrees = pose.degrees_to(place.heading)
        if self._corrections <= _PATIENCE:
            if abs(degrees) > 15:
                return actions.turn(degrees)
            if abs(left) > 0.1:
                return actions.side_step(left)
            if ahead < -0.07:
                return actions.step_back(-ahead / CARRY)
        self._sat = True
        floor = float(route.grid.floor[route.grid.node(place.x, place.z)])
        return actions.sit(seat - floor)  # lower than the pelvis can get, so that it ends pressed to the seat

    def _choose(self, route: Navigator, pose: GroundPose) -> tuple[GroundPose, float] | None:
        """The place most nearly in line, if the body is in front of one with a clear way to it."""
        if route.remaining(pose) > 0.8:
            return None
        options = []
        for place, seat in self._places:
            left, ahead = place.offset_of(pose.x, pose.z)
            if abs(left) <= 0.45 and -0.05 <= ahead <= 0.6 and (abs(left) < 0.1 or route.remaining(pose) < 0.4):
                options.append((abs(left), place, seat))
        return min(options)[1:] if options else None


def _places(grid: OccupancyMap, thing: SceneObject) -> Iterator[tuple[GroundPose, float]]:
    """Each pose from which a sit lands on the object and that has room about it, with the height of the seat."""
    seat = thing.parts[0]
    rect = outline(seat)
    for yaw in (0.0, math.pi / 2, -math.pi / 2) if thing.category == "bed" else (0.0,):
        width, depth = rect.size[:: -1 if yaw else 1]
        middle = GroundPose(*to_world(thing, *rect.center), thing.yaw + yaw).after(0, depth / 2 + _STAND_OFF)
        count = max(0, int((width / 2 - 0.42) / 0.1))  # the arms need room at the ends
        for index in range(-count, count + 1):
            place = middle.after(index * 0.1, 0)
            probes = [place.after(0, 0.35), place.after(0.22, 0.1), place.after(-0.22, 0.1), place.after(0, 0.15)]
            x, z, _ = np.transpose(probes)
            if (grid.sample(grid.clearance, x, z) >= [0.4, 0.2, 0.2, 0.3]).all():
                yield place, thing.position[1] + top(seat)


_SEEN_PIXELS = 100  # the benchmark's threshold for a target in view


class OracleAgent:
    """Its actions depend on the body's poses alone, never on the image, so a replay without rendering repeats them."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._pilot: _OraclePolicy | None = None

    async def decide(self, view: View) -> Decision:
        action = await asyncio.to_thread(self._act, view)
        name = self._episode.object_category.replace("_", " ")
        state = f"The {name} is in view." if view.target_pixels >= _SEEN_PIXELS else f"The {name} is not visible."
        return Decision(action=action, proposed=action, visible_state=state)

    def _act(self, view: View) -> Action:
        self._pilot = self._pilot or _OraclePolicy(_map_of(self._episode.scene_id), self._episode.object_category)
        return self._pilot.act(view)


@lru_cache(maxsize=8)
def _map_of(scene_id: str) -> OccupancyMap:
    return OccupancyMap(house_plan(scene_id), house(scene_id))


class _OraclePolicy:
    def __init__(self, grid: OccupancyMap, category: str) -> None:
        self._goal = SitGoal(grid, category) if category in SEAT_CATEGORIES else TouchGoal(grid, category)
        self._route = Navigator(grid, self._goal.goals)
        self._walked: tuple[GroundPose, float] | None = (
            None  # where the last step began and its length, if it was a walk
        )

    def act(self, view: View) -> Action:
        pose = GroundPose(view.root[0], view.root[2], view.heading)
        action = self._goal.finish(self._route, pose, view)
        if action is None and self._blocked(pose):
            self._route.avoid(*pose.after(0, 0.3)[:2])
            action = actions.step_back(0.25)
        action = action or self._route.advance(pose, view.root[1])
        self._walked = (pose, shift(action)[1]) if action.skill == "walk_forward" else None
        return action

    def _blocked(self, pose: GroundPose) -> bool:
        return self._walked is not None and math.dist(pose[:2], self._walked[0][:2]) < 0.4 * self._walked[1]
