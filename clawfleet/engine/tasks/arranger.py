"""Puts furniture in a room so that nothing overlaps and a body can walk to every door and target."""

import math
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from clawfleet.engine.tasks.floorplan import FloorPlan, Room
from clawfleet.engine.tasks.geometry import Rect, footprint, moved, turned, union
from clawfleet.engine.world.scene import SceneObject

LANE = 0.42  # half the width of the narrowest way that is kept open
_CELL = 0.1
_GAP = 0.03  # between two pieces, and between a piece and a wall
_TRIES = 30


class Spot(NamedTuple):
    """A disc of floor that stays empty and can be walked to."""

    x: float
    z: float
    radius: float = 0.5


class Group(NamedTuple):
    """Pieces that are placed together, facing +z."""

    pieces: Sequence[SceneObject]
    spots: Sequence[Spot] = ()


class Arranger:
    def __init__(self, rng: Random, plan: FloorPlan, room: Room) -> None:
        self.rng = rng
        self.room = room
        self.objects: list[SceneObject] = []
        self._taken: list[Rect] = []
        self._spots: list[Spot] = []
        inside = room.inside
        self._lanes = inside.grown(-LANE)
        self._x = np.arange(self._lanes.x0, self._lanes.x1, _CELL)[:, None]
        self._z = np.arange(self._lanes.z0, self._lanes.z1, _CELL)[None, :]
        self._open = np.ones((self._x.size, self._z.size), bool)
        for door in plan.doors:
            if door.opens_into(room):
                (x, z), near = door.gap.center, inside.grown(-0.5)
                spot = Spot(min(max(x, near.x0), near.x1), min(max(z, near.z0), near.z1), 0.75 if door.framed else 1.5)
                self._spots.append(spot)

    def by_wall(self, group: Group, facing: float | None = None) -> float | None:
        """Stand the group with its back to a wall. Returns the yaw that it faces, or None if it found no room."""
        own = union(footprint(piece) for piece in group.pieces)
        for _ in range(_TRIES):
            yaw = self.rng.randrange(4) * math.pi / 2 if facing is None else facing
            width, depth = self.room.inside.size[:: 1 if abs(math.cos(yaw)) > 0.5 else -1]
            slack = (width - own.size[0]) / 2 - _GAP
            # Clamping a wider draw sends some pieces into corners.
            along = max(-slack, min(slack, self.rng.uniform(-1.25, 1.25) * slack))
            dx, dz = turned(along - own.center[0], _GAP - depth / 2 - own.z0, yaw)
            x, z = self.room.inside.center
            if self._place(group, x + dx, z + dz, yaw):
                return yaw
        return None

    def in_open(self, group: Group, *, square: bool) -> bool:
        """Stand the group anywhere, square to the walls or at any angle."""
        area = self.room.inside.grown(-1.6 if square else 0.0)  # large pieces keep to the middle
        for _ in range(_TRIES):
            yaw = self.rng.randrange(4) * math.pi / 2 if square else self.rng.uniform(0, math.tau)
            if self._place(group, self.rng.uniform(area.x0, area.x1), self.rng.uniform(area.z0, area.z1), yaw):
                return True
        return False

    def _place(self, group: Group, x: float, z: float, yaw: float) -> bool:
        pieces = [moved(piece, x, self.room.floor, z, yaw) for piece in group.pieces]
        rects = []
        for piece in pieces:
            rect = footprint(piece)
            if not self.room.inside.contains(rect) or any(rect.grown(_GAP).overlaps(other) for other in self._taken):
                return False
            rects.append(rect)
        spots = [Spot(x + dx, z + dz, spot.radius) for spot in group.spots for dx, dz in [turned(spot.x, spot.z, yaw)]]
        if not all(self.room.inside.contains(Rect(s.x, s.z, s.x, s.z).grown(s.radius)) for s in spots):
            return False
        pairs = [(s, r) for s in self._spots for r in rects] + [(s, r) for s in spots for r in self._taken]
        if any(rect.distance(spot.x, spot.z) < spot.radius for spot, rect in pairs):
            return False
        still_open = self._open.copy()
        for rect in rects:
            still_open &= rect.distance(self._x, self._z) >= LANE
        if not self._connected(still_open, self._spots + spots):
            return False
        self.objects += pieces
        self._taken += rects
        self._spots += spots
        self._open = still_open
        return True

    def _connected(self, cells: np.ndarray, spots: list[Spot]) -> bool:
        regions, _ = ndimage.label(cells)
        found = {regions[abs(self._x - spot.x).argmin(), abs(self._z - spot.z).argmin()] for spot in spots}
        return len(found) == 1 and 0 not in found
