"""The two agents that need no model: a random one, and an oracle that knows the map and its own position.

The oracle uses the same eight actions as a model. A `Navigator` takes it across the house, and a `TouchGoal` or
`SitGoal` chooses its last few steps.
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
# The random agent's actions, with weights in percent. Parameters are uniform over each action's range.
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
_DECLARED_WEIGHT = 2  # the weight of each declared skill, on top of those 100
_SEEN_PIXELS = 100  # the benchmark's threshold for a target in view


class RandomAgent:
    """Ignores the view. Its actions depend only on the run's seed and the episode."""

    def __init__(self, seed: int, episode_key: str, declared: DeclaredActions = ()) -> None:
        extra = [(_DECLARED_WEIGHT, partial(_random_declared_action, skill)) for skill in declared]
        self._choices: _Choices = (*_CHOICES, *extra)
        self._rng = random.Random(f"{seed}/{episode_key}")  # a string seed gives the same draws in every process

    async def decide(self, view: View) -> Decision:
        [(_, draw)] = self._rng.choices(self._choices, [weight for weight, _ in self._choices])
        action = draw(self._rng)
        return Decision(action=action, proposed=action, visible_state="")


def _random_declared_action(skill: DeclaredAction, rng: random.Random) -> Action:
    return skill.action([rng.uniform(parameter.min, parameter.max) for parameter in skill.declaration.parameters])


class OracleAgent:
    """Its actions depend only on the body's poses, so a replay without rendering repeats them."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._policy: _OraclePolicy | None = None

    async def decide(self, view: View) -> Decision:
        action = await asyncio.to_thread(self._act, view)
        name = self._episode.object_category.replace("_", " ")
        state = f"The {name} is in view." if view.target_pixels >= _SEEN_PIXELS else f"The {name} is not visible."
        return Decision(action=action, proposed=action, visible_state=state)

    def _act(self, view: View) -> Action:
        self._policy = self._policy or _OraclePolicy(_map_of(self._episode.scene_id), self._episode.object_category)
        return self._policy.act(view)


@lru_cache(maxsize=8)
def _map_of(scene_id: str) -> OccupancyMap:
    return OccupancyMap(house_plan(scene_id), house(scene_id))


_WALK_SHARE = 14 / 15  # the share of a walk that is covered: physics skips the first frame of its chunk
_STRIDE = actions.WALK_METRES["slow"] * _WALK_SHARE  # metres; slow, normal and fast walks cover 1, 2 and 3 strides
_PELVIS_HEIGHT = 0.94  # metres above the floor, when standing


class GroundPose(NamedTuple):
    """The pelvis on the ground plane. Turning left increases the heading, and +x is to the left at heading 0."""

    x: float
    z: float
    heading: float

    def after(self, left: float, ahead: float) -> "GroundPose":
        dx, dz = rotate_xz(left, ahead, self.heading)
        return GroundPose(self.x + dx, self.z + dz, self.heading)

    def offset_of(self, x: float, z: float) -> tuple[float, float]:
        """How far a point is to the left of this pose, and how far ahead of it."""
        return rotate_xz(x - self.x, z - self.z, -self.heading)

    def degrees_to(self, heading: float) -> float:
        return math.degrees(math.remainder(heading - self.heading, math.tau))


def _walk_strides(strides: int) -> Action:
    """The longest walk that covers at most this many strides, but at least a slow one."""
    return actions.walk("fast" if strides >= 3 else "normal" if strides == 2 else "slow")


def _displacement(action: Action) -> tuple[float, float]:
    """The distance (left, ahead) that an action should move the body on level ground."""
    if action.skill == "side_walk" and isinstance(action.cond, float):
        return action.cond, 0.0
    if action.skill in ("walk_forward", "step_back") and isinstance(action.cond, list):
        return 0.0, action.cond[1] * _WALK_SHARE
    return 0.0, 0.0


def _turn_steps(degrees: np.ndarray) -> np.ndarray:
    return np.ceil(np.abs(degrees) / 120)


def _to_ground(x: np.ndarray, z: np.ndarray, heading: np.ndarray, left: np.ndarray, ahead: np.ndarray) -> np.ndarray:
    """The world (x, z) of points given relative to poses. All five arguments broadcast."""
    cos, sin = np.cos(heading), np.sin(heading)
    return np.array([x + left * cos + ahead * sin, z + ahead * cos - left * sin])


_COMFORTABLE = 0.45  # metres of clearance below which a path costs extra
_TIGHT = 0.2  # metres of clearance below which the body does not fit
_LATER_STEP_COST = 1.5  # the cost of each step after the planned leg; above 1, to allow for turns
_STAIR_MARGIN = 0.24  # walks stop this far from a staircase, since the toes reach 0.19 m ahead

# A leg of a route is an optional opening move (a turn or a dodge), followed by a straight walk.
_LEG_TURNS = np.array([0, *range(10, 181, 4), *range(-10, -180, -4)])
_DODGES = [*(actions.side_step(metres) for metres in (-0.3, -0.15, 0.15, 0.3)), actions.step_back(0.3)]
_OPENINGS = [None, *(actions.turn(float(degrees)) for degrees in _LEG_TURNS[1:]), *_DODGES]
_OPENING_TURN = np.radians([*_LEG_TURNS, *[0] * len(_DODGES)])[:, None]
_OPENING_SHIFT = np.array([(0.0, 0.0)] * len(_LEG_TURNS) + [_displacement(dodge) for dodge in _DODGES])
_OPENING_STEPS = np.array([*_turn_steps(_LEG_TURNS), *[1.3] * len(_DODGES)])[:, None]
_STRIDES = np.arange(1, 37)


def _clearance_cost(clearance: np.ndarray) -> np.ndarray:
    """The extra cost, in metres, of walking one metre with this clearance."""
    return 12 * (np.maximum(_COMFORTABLE - clearance, 0) / (_COMFORTABLE - _TIGHT)) ** 2


class Navigator:
    """Follows a field of costs to the goal in long straight legs, and remembers the obstacles it has bumped into."""

    def __init__(self, grid: OccupancyMap, goals: np.ndarray) -> None:
        self.grid = grid
        self.clearance = grid.clearance
        self._goals = goals
        self._update_field()

    def remaining(self, pose: GroundPose) -> float:
        """The approximate distance to the goal, in metres."""
        return float(self._field[self.grid.node(pose.x, pose.z)])

    def avoid(self, x: float, z: float) -> None:
        """Records an obstacle at this point that the map does not show."""
        gap = np.hypot(self.grid.x[:, None] - x, self.grid.z - z)
        # Make the place costly but not impassable: the obstacle may move, or may lie on the only route.
        self.clearance = np.minimum(self.clearance, np.maximum(gap, _TIGHT))
        self._update_field()

    def advance(self, pose: GroundPose, height: float) -> Action:
        return self._on_stairs(pose, height) or self._best_leg(pose)

    def _update_field(self) -> None:
        cost = np.where(self.clearance >= _TIGHT, 1 + _clearance_cost(self.clearance), np.inf)
        field = self.grid.cost_to_goals(self._goals, cost)
        # Impassable nodes lead to the nearest passable one, so that a body pressed against something can get out.
        away, nearest = ndimage.distance_transform_edt(~np.isfinite(field), sampling=CELL, return_indices=True)
        self._field = field[tuple(nearest)] + 12 * away

    def _best_leg(self, pose: GroundPose) -> Action:
        start = _to_ground(*map(np.asarray, pose), *_OPENING_SHIFT.T)[..., None]
        x, z = _to_ground(start[0], start[1], pose.heading + _OPENING_TURN, np.zeros(1), _STRIDES * _STRIDE)
        clearance = self.grid.sample(self.clearance, x, z)
        barred = clearance < _TIGHT - 0.05
        if stairs := self.grid.plan.stairs:
            barred |= stairs.rect.distance(x, z) < _STAIR_MARGIN
        extra = np.cumsum(_clearance_cost(clearance) * _STRIDE + 100 * barred, axis=1)
        extra += _clearance_cost(self.grid.sample(self.clearance, *start)) * np.hypot(*_OPENING_SHIFT.T)[:, None]
        left = self.grid.sample(self._field, x, z)
        steps = _OPENING_STEPS + np.ceil(_STRIDES / 3) + _LATER_STEP_COST * (extra + left) / (3 * _STRIDE)
        # A leg that stops short of the goal needs one more turn, and a leg that makes no progress needs two.
        steps += np.minimum(left / 0.5, 1) + 2 * (left > self.remaining(pose) - 0.1)
        opening, last = np.unravel_index(steps.argmin(), steps.shape)
        return _OPENINGS[opening] or _walk_strides(int(_STRIDES[last]))

    def _on_stairs(self, pose: GroundPose, height: float) -> Action | None:
        """The action for a body that is on the staircase or about to take it, or else None."""
        stairs = self.grid.plan.stairs
        if stairs is None or stairs.rect.distance(pose.x, pose.z) > _STAIR_MARGIN + _STRIDE:
            return None
        if not stairs.rect.z0 < pose.z < stairs.rect.z1:
            return None
        up = self.remaining(pose._replace(x=pose.x + 0.2)) < self.remaining(pose._replace(x=pose.x - 0.2))
        degrees, level = pose.degrees_to(math.pi / 2 if up else -math.pi / 2), height - _PELVIS_HEIGHT
        at_top = pose.x > stairs.rect.x1 - 0.15 and level > stairs.rise - 0.1
        at_foot = pose.x < stairs.rect.x0 and level < 0.1
        if at_top if up else at_foot:
            return _walk_strides(3) if abs(degrees) < 45 else None
        if abs(degrees) > 7:
            return actions.turn(degrees)
        if up and stairs.rect.x0 - pose.x > 0.45:
            return _walk_strides(1)
        return actions.climb_up() if up else actions.climb_down()


_TOUCH = 0.2  # NavSR's threshold, in metres from a body point to a target's box
_AIM = 0.15  # the distance to aim for, which leaves a margin for error

# The standing body from above, as discs: left, ahead, radius. The trunk, the arms, then the toes.
_DISCS = np.array([(0, 0, 0.17), (0.22, 0, 0.08), (-0.22, 0, 0.08), (0.1, 0.14, 0.07), (-0.1, 0.14, 0.07)])
_TURNS = np.array([0, *range(10, 181, 10), *range(-10, -180, -10)])
_SIDE_STEPS = [actions.side_step(side * cm / 100) for cm in range(10, 51, 5) for side in (1, -1)]
_MOVES = [_walk_strides(1), _walk_strides(2), _walk_strides(3), *_SIDE_STEPS]
_SHIFTS = np.array([(0.0, 0.0), *map(_displacement, _MOVES)])

_STAND_OFF = 0.2  # from a seat's edge to the pelvis before sitting, which moves it 0.36 m back
_PELVIS_DEPTH = 0.16  # from the pelvis joint down to the seat, when seated
_MAX_CORRECTIONS = 8  # of its position; after these it sits wherever it is


def _gap(points: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """The least distance from each set of points (..., N, 3) to any of the boxes."""
    points = points[..., None, :]
    outside = np.maximum(np.maximum(boxes[:, 0] - points, points - boxes[:, 1]), 0)
    return np.sqrt((outside**2).sum(axis=-1).min(axis=(-1, -2)))


class TouchGoal:
    """Brings some part of the body close to any target, without bumping into it."""

    def __init__(self, grid: OccupancyMap, category: str) -> None:
        self.goals = grid.near(grid.targets(category), 0.6) & (grid.clearance >= 0.35)

    def finish(self, navigator: Navigator, pose: GroundPose, view: View) -> Action | None:
        """Stop, or the first action of the cheapest turn and move that end close enough. None if still too far."""
        now = _gap(view.body_points, view.target_boxes)
        if now <= _TOUCH:
            return actions.stop()
        if navigator.remaining(pose) > (1.0 if now > 0.35 else 2.5):  # the field climbs steeply beside furniture
            return None
        heading = pose.heading + np.radians(_TURNS)[:, None, None]
        x, z = _to_ground(np.asarray(pose.x), np.asarray(pose.z), heading, *_SHIFTS.T[..., None])  # (turns, moves, 1)
        left, ahead = rotate_xz(view.body_points[:, 0] - pose.x, view.body_points[:, 2] - pose.z, -pose.heading)
        px, pz = _to_ground(x, z, heading, left, ahead)
        nearest = view.target_boxes[np.argsort([_gap(view.body_points, box[None]) for box in view.target_boxes])[:2]]
        gap = _gap(np.stack([px, np.broadcast_to(view.body_points[:, 1], px.shape), pz], axis=-1), nearest)
        discs = _to_ground(x, z, heading, *_DISCS.T[:2])
        room = (navigator.grid.sample(navigator.clearance, *discs) - _DISCS[:, 2]).min(axis=-1)
        steps = _turn_steps(_TURNS)[:, None] + _SHIFTS.any(axis=1)
        cost = steps + 30 * np.maximum(0.05 - room, 0) + 40 * np.maximum(gap - _AIM, 0) + gap
        cost[(gap > _TOUCH - 0.01) | (room < -0.08)] = np.inf
        turn, move = np.unravel_index(cost.argmin(), cost.shape)
        if cost[turn, move] > (2.5 if navigator.remaining(pose) > 0.1 and now > 0.35 else 10):
            return None
        return actions.turn(float(_TURNS[turn])) if turn else _MOVES[move - 1]


class SitGoal:
    """Turns its back to a seat, backs up to it, sits, and stops once it is seated."""

    def __init__(self, grid: OccupancyMap, category: str) -> None:
        self._sit_poses = [place for thing in grid.targets(category) for place in _sit_poses(grid, thing)]
        self._chosen: tuple[GroundPose, float] | None = None
        self._corrections = 0
        self._sat = False
        self.goals = np.zeros(grid.clearance.shape, bool)
        for place, _ in self._sit_poses:
            self.goals[grid.node(*place.after(0, 0.4)[:2])] = True

    def finish(self, navigator: Navigator, pose: GroundPose, view: View) -> Action | None:
        self._chosen = self._chosen or self._choose(navigator, pose)
        if self._chosen is None:
            return None
        place, seat = self._chosen
        left, ahead = pose.offset_of(place.x, place.z)
        if self._sat:
            # The view has no contacts, so count the body as seated if the pelvis is over the seat at resting height.
            if 0.2 < ahead < 0.6 and abs(left) < 0.25 and 0.05 < view.root[1] - seat < _PELVIS_DEPTH + 0.04:
                return actions.stop()
            self._chosen, self._sat, self._corrections = None, False, 0
            return _walk_strides(3)
        self._corrections += 1
        degrees = pose.degrees_to(place.heading)
        if self._corrections <= _MAX_CORRECTIONS:
            if abs(degrees) > 15:
                return actions.turn(degrees)
            if abs(left) > 0.1:
                return actions.side_step(left)
            if ahead < -0.07:
                return actions.step_back(-ahead / _WALK_SHARE)
        self._sat = True
        floor = float(navigator.grid.floor[navigator.grid.node(place.x, place.z)])
        return actions.sit(seat - floor)  # lower than the pelvis can go, so that it presses on the seat

    def _choose(self, navigator: Navigator, pose: GroundPose) -> tuple[GroundPose, float] | None:
        """The sitting position that is best lined up with the body, if one is close and the way to it is clear."""
        if navigator.remaining(pose) > 0.8:
            return None
        options = []
        for place, seat in self._sit_poses:
            left, ahead = place.offset_of(pose.x, pose.z)
            if abs(left) <= 0.45 and -0.05 <= ahead <= 0.6 and (abs(left) < 0.1 or navigator.remaining(pose) < 0.4):
                options.append((abs(left), place, seat))
        return min(options)[1:] if options else None


def _sit_poses(grid: OccupancyMap, thing: SceneObject) -> Iterator[tuple[GroundPose, float]]:
    """Yields each pose from which a sit lands on the object and has enough room, with the seat's height."""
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


class _OraclePolicy:
    def __init__(self, grid: OccupancyMap, category: str) -> None:
        self._goal = SitGoal(grid, category) if category in SEAT_CATEGORIES else TouchGoal(grid, category)
        self._navigator = Navigator(grid, self._goal.goals)
        self._walked: tuple[GroundPose, float] | None = None  # the start and length of the last step, if it was a walk

    def act(self, view: View) -> Action:
        pose = GroundPose(view.root[0], view.root[2], view.heading)
        action = self._goal.finish(self._navigator, pose, view)
        if action is None and self._blocked(pose):
            self._navigator.avoid(*pose.after(0, 0.3)[:2])
            action = actions.step_back(0.25)
        action = action or self._navigator.advance(pose, view.root[1])
        self._walked = (pose, _displacement(action)[1]) if action.skill == "walk_forward" else None
        return action

    def _blocked(self, pose: GroundPose) -> bool:
        return self._walked is not None and math.dist(pose[:2], self._walked[0][:2]) < 0.4 * self._walked[1]
