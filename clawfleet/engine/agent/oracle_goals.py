"""The oracle's last steps: coming within reach of a target, or backing onto a seat."""

import math
from collections.abc import Iterator

import numpy as np

from clawfleet.engine.agent import actions
from clawfleet.engine.agent.decision import Action
from clawfleet.engine.agent.oracle_body import CARRY, Pose, placed, shift, turn_steps, walk
from clawfleet.engine.agent.oracle_route import Route
from clawfleet.engine.tasks.geometry import outline, to_world, top, turned
from clawfleet.engine.tasks.occupancy import OccupancyMap
from clawfleet.engine.world.readings import View
from clawfleet.engine.world.scene import SceneObject

_TOUCH = 0.2  # the benchmark's distance from a body point to a target's box
_AIM = 0.15  # plans come this near, which leaves room for error

# The standing body from above, as discs: left, ahead, radius. The trunk, the arms, then the toes.
_DISCS = np.array([(0, 0, 0.17), (0.22, 0, 0.08), (-0.22, 0, 0.08), (0.1, 0.14, 0.07), (-0.1, 0.14, 0.07)])
_TURNS = np.array([0, *range(10, 181, 10), *range(-10, -180, -10)])
_SIDE_STEPS = [actions.side_step(side * cm / 100) for cm in range(10, 51, 5) for side in (1, -1)]
_MOVES = [walk(1), walk(2), walk(3), *_SIDE_STEPS]
_SHIFTS = np.array([(0.0, 0.0), *map(shift, _MOVES)])

_STAND_OFF = 0.2  # from the edge of a seat to the pelvis before it sits, which takes it 0.36 m back
_PELVIS_DEPTH = 0.16  # from the pelvis joint down to the seat that holds it
_PATIENCE = 8  # corrections, after which it sits where it is


def _gap(points: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """From the nearest of each set of points (..., N, 3) to the nearest box."""
    points = points[..., None, :]
    outside = np.maximum(np.maximum(boxes[:, 0] - points, points - boxes[:, 1]), 0)
    return np.sqrt((outside**2).sum(axis=-1).min(axis=(-1, -2)))


class Touch:
    """Gets some part of the body near any target, without bumping into it."""

    def __init__(self, grid: OccupancyMap, category: str) -> None:
        self.goals = grid.near(grid.targets(category), 0.6) & (grid.clearance >= 0.35)

    def finish(self, route: Route, pose: Pose, view: View) -> Action | None:
        """Stop, or the start of the cheapest turn and move that end near enough; None if there is none yet."""
        now = _gap(view.body_points, view.target_boxes)
        if now <= _TOUCH:
            return actions.stop()
        if route.remaining(pose) > (1.0 if now > 0.35 else 2.5):  # the field climbs steeply beside furniture
            return None
        heading = pose.heading + np.radians(_TURNS)[:, None, None]
        x, z = placed(np.asarray(pose.x), np.asarray(pose.z), heading, *_SHIFTS.T[..., None])  # (turns, moves, 1)
        left, ahead = turned(view.body_points[:, 0] - pose.x, view.body_points[:, 2] - pose.z, -pose.heading)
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


class Sit:
    """Turns its back on a seat, steps up to it, sits, and stops once the seat holds it."""

    def __init__(self, grid: OccupancyMap, category: str) -> None:
        self._places = [place for thing in grid.targets(category) for place in _places(grid, thing)]
        self._chosen: tuple[Pose, float] | None = None
        self._corrections = 0
        self._sat = False
        self.goals = np.zeros(grid.clearance.shape, bool)
        for place, _ in self._places:
            self.goals[grid.node(*place.after(0, 0.4)[:2])] = True

    def finish(self, route: Route, pose: Pose, view: View) -> Action | None:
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
            return walk(3)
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

    def _choose(self, route: Route, pose: Pose) -> tuple[Pose, float] | None:
        """The place most nearly in line, if the body is in front of one with a clear way to it."""
        if route.remaining(pose) > 0.8:
            return None
        options = []
        for place, seat in self._places:
            left, ahead = place.offset_of(pose.x, pose.z)
            if abs(left) <= 0.45 and -0.05 <= ahead <= 0.6 and (abs(left) < 0.1 or route.remaining(pose) < 0.4):
                options.append((abs(left), place, seat))
        return min(options)[1:] if options else None


def _places(grid: OccupancyMap, thing: SceneObject) -> Iterator[tuple[Pose, float]]:
    """Each pose from which a sit lands on the object and that has room about it, with the height of the seat."""
    seat = thing.parts[0]
    rect = outline(seat)
    for yaw in (0.0, math.pi / 2, -math.pi / 2) if thing.category == "bed" else (0.0,):
        width, depth = rect.size[:: -1 if yaw else 1]
        middle = Pose(*to_world(thing, *rect.center), thing.yaw + yaw).after(0, depth / 2 + _STAND_OFF)
        count = max(0, int((width / 2 - 0.42) / 0.1))  # the arms need room at the ends
        for index in range(-count, count + 1):
            place = middle.after(index * 0.1, 0)
            probes = [place.after(0, 0.35), place.after(0.22, 0.1), place.after(-0.22, 0.1), place.after(0, 0.15)]
            x, z, _ = np.transpose(probes)
            if (grid.sample(grid.clearance, x, z) >= [0.4, 0.2, 0.2, 0.3]).all():
                yield place, thing.position[1] + top(seat)
