"""Furnishing a room: what each kind of room holds, and how it is placed.

Nothing overlaps, and a body can walk to every door and target.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random
from typing import NamedTuple

import numpy as np

from clawfleet.engine.tasks.houses import furniture
from clawfleet.engine.tasks.houses.building import FloorPlan, Room, RoomKind
from clawfleet.engine.tasks.houses.geometry import WOODS, Rect, footprint, moved, rotate_xz, union
from clawfleet.engine.world.scene import SceneObject

LANE = 0.42  # half the width of the narrowest way that is kept open
_CELL = 0.1
_GAP = 0.03  # between two pieces, and between a piece and a wall
_TRIES = 30  # to place one group
_ATTEMPTS = 1000  # to furnish one room. A few of the training houses need over 50, and all of them fit within this
_EVERYDAY = (furniture.carton, furniture.floor_lamp, furniture.waste_bin)
_CLUTTER = {
    "bathroom": (furniture.waste_bin, furniture.laundry_basket),
    "kitchen": (furniture.waste_bin, furniture.carton, furniture.laundry_basket),
    "bedroom": (*_EVERYDAY, furniture.laundry_basket, furniture.suitcase),
    "hall": (furniture.carton, furniture.suitcase, furniture.floor_lamp),
    "lobby": (*_EVERYDAY, furniture.suitcase),
}


class FreeSpot(NamedTuple):
    """A disc of floor that stays empty and can be walked to."""

    x: float
    z: float
    radius: float = 0.5


class FurnitureGroup(NamedTuple):
    """Pieces that are placed together, facing +z."""

    pieces: Sequence[SceneObject]
    spots: Sequence[FreeSpot] = ()


class Arranger:
    """Places furniture in one room at random, rejecting any place that overlaps something or blocks a way."""

    def __init__(self, rng: Random, plan: FloorPlan, room: Room) -> None:
        self.rng = rng
        self.room = room
        self.objects: list[SceneObject] = []
        self._taken: list[Rect] = []
        self._spots: list[FreeSpot] = []
        inside = room.inside
        lanes = inside.grown(-LANE)
        self._x = np.arange(lanes.x0, lanes.x1, _CELL)[:, None]
        self._z = np.arange(lanes.z0, lanes.z1, _CELL)[None, :]
        self._open = np.ones((self._x.size, self._z.size), bool)
        for door in plan.doors:
            if door.opens_into(room):
                (x, z), near = door.gap.center, inside.grown(-0.5)
                x, z = min(max(x, near.x0), near.x1), min(max(z, near.z0), near.z1)
                self._spots.append(FreeSpot(x, z, 0.75 if door.framed else 1.5))

    def by_wall(self, group: FurnitureGroup, facing: float | None = None) -> float | None:
        """Stands the group with its back to a wall. Returns the yaw that it faces, or None if it found no room."""
        own = union(footprint(piece) for piece in group.pieces)
        for _ in range(_TRIES):
            yaw = self.rng.randrange(4) * math.pi / 2 if facing is None else facing
            width, depth = self.room.inside.size[:: 1 if abs(math.cos(yaw)) > 0.5 else -1]
            slack = (width - own.size[0]) / 2 - _GAP
            # Clamping a wider draw sends some pieces into corners.
            along = max(-slack, min(slack, self.rng.uniform(-1.25, 1.25) * slack))
            dx, dz = rotate_xz(along - own.center[0], _GAP - depth / 2 - own.z0, yaw)
            x, z = self.room.inside.center
            if self._place(group, x + dx, z + dz, yaw):
                return yaw
        return None

    def in_open(self, group: FurnitureGroup, *, square: bool) -> bool:
        """Stands the group anywhere, square to the walls or at any angle."""
        area = self.room.inside.grown(-1.6 if square else 0.0)  # large pieces keep to the middle
        for _ in range(_TRIES):
            yaw = self.rng.randrange(4) * math.pi / 2 if square else self.rng.uniform(0, math.tau)
            if self._place(group, self.rng.uniform(area.x0, area.x1), self.rng.uniform(area.z0, area.z1), yaw):
                return True
        return False

    def _place(self, group: FurnitureGroup, x: float, z: float, yaw: float) -> bool:
        pieces = [moved(piece, x, self.room.floor, z, yaw) for piece in group.pieces]
        rects = []
        for piece in pieces:
            rect = footprint(piece)
            if not self.room.inside.contains(rect) or any(rect.grown(_GAP).overlaps(other) for other in self._taken):
                return False
            rects.append(rect)
        spots = [
            FreeSpot(x + dx, z + dz, spot.radius) for spot in group.spots for dx, dz in [rotate_xz(spot.x, spot.z, yaw)]
        ]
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

    def _connected(self, cells: np.ndarray, spots: list[FreeSpot]) -> bool:
        from scipy import ndimage  # slow to import, and importing any module of this package imports this one

        regions, _ = ndimage.label(cells)
        found = {regions[abs(self._x - spot.x).argmin(), abs(self._z - spot.z).argmin()] for spot in spots}
        return len(found) == 1 and 0 not in found


def furnish(rng: Random, plan: FloorPlan, room: Room) -> Arranger:
    """Furnishes a room. It starts again until all the pieces that this kind of room needs have fitted."""
    for _ in range(_ATTEMPTS):
        arranger = Arranger(rng, plan, room)
        if _RECIPES[room.kind](arranger, rng):
            return arranger
    raise RuntimeError(f"no arrangement fits {room}")


def add_clutter(arranger: Arranger, rng: Random) -> None:
    """Adds one loose object, by a wall or in the open, if it fits and the room has few of its kind."""
    thing = rng.choice(_CLUTTER.get(arranger.room.kind, _EVERYDAY))(rng)
    in_open_floor = thing.name in ("box", "suitcase")
    if sum(other.name == thing.name for other in arranger.objects) >= (2 if in_open_floor else 1):
        return
    if in_open_floor:
        arranger.in_open(FurnitureGroup([thing]), square=False)
    else:
        arranger.by_wall(FurnitureGroup([thing]))


def _with_access(piece: SceneObject) -> FurnitureGroup:
    """The piece, with room in front of it to stand and turn round."""
    return FurnitureGroup([piece], [FreeSpot(0, footprint(piece).z1 + 0.52)])


def _add(arranger: Arranger, piece: SceneObject) -> bool:
    return arranger.by_wall(_with_access(piece)) is not None


def _plant(arranger: Arranger, rng: Random) -> bool:
    return _add(arranger, furniture.potted_plant(rng, loose=rng.random() < 0.5))


def _lounge(rng: Random) -> FurnitureGroup:
    couch = furniture.couch(rng, rng.choice([2, 3, 3]))
    table = [moved(furniture.coffee_table(rng), z=footprint(couch).z1 + 1.3)] if rng.random() < 0.7 else []
    return FurnitureGroup([couch, *table], _with_access(couch).spots)


def _television(rng: Random) -> FurnitureGroup:
    width, height = rng.uniform(1.0, 1.4), rng.uniform(0.48, 0.6)
    stand = furniture.tv_stand(rng, (width + 0.2, height, 0.36))
    screen = moved(furniture.tv(rng, width, on_foot=True), y=height, z=0.07)
    return FurnitureGroup([stand, screen], _with_access(stand).spots)


def _sleeping(rng: Random) -> FurnitureGroup:
    width = rng.choice([1.0, 1.4, 1.6, 1.8])
    bed, stand = furniture.bed(rng, width), furniture.nightstand(rng.choice(WOODS))
    sides = rng.sample([-1, 1], 2 if width > 1.5 else 1)
    stands = [moved(stand, x=side * (width / 2 + 0.29), z=footprint(bed).z0 + 0.2) for side in sides]
    return FurnitureGroup([bed, *stands], [FreeSpot(sides[0] * (width / 2 + 0.55), 0.3)])


def _dining(rng: Random, per_side: int) -> FurnitureGroup:
    table, chair = furniture.dining_table(rng, 0.3 + 0.65 * per_side, 0.85), furniture.chair(rng)
    seats = [(seat - (per_side - 1) / 2) * 0.65 for seat in range(per_side)]
    chairs = [
        moved(moved(moved(chair, yaw=rng.uniform(-0.15, 0.15)), x=x, z=-0.72), yaw=yaw)
        for yaw in (0.0, math.pi)
        for x in seats
    ]
    return FurnitureGroup([table, *chairs], [FreeSpot(seats[0], 1.5)])


def _workplace(rng: Random) -> FurnitureGroup:
    chair = moved(furniture.chair(rng), z=0.68, yaw=math.pi + rng.uniform(-0.5, 0.5))
    return FurnitureGroup([furniture.desk(rng, 0.62), chair], [FreeSpot(0, 1.52)])


def _living(arranger: Arranger, rng: Random) -> bool:
    facing = arranger.by_wall(_lounge(rng))
    if facing is None or arranger.by_wall(_television(rng), facing + math.pi) is None or not _plant(arranger, rng):
        return False
    if rng.random() < 0.6:
        _add(arranger, furniture.armchair(rng))
    _add(arranger, furniture.bookcase(rng))
    arranger.by_wall(FurnitureGroup([furniture.side_table(rng)]))
    arranger.by_wall(FurnitureGroup([furniture.dresser(rng)]))
    return True


def _kitchen(arranger: Arranger, rng: Random) -> bool:
    fitted = _add(arranger, furniture.counter(rng)) and _add(arranger, furniture.fridge(rng))
    if not fitted or not arranger.in_open(_dining(rng, 1), square=True):
        return False
    _add(arranger, furniture.washing_machine())
    _add(arranger, furniture.dresser(rng))
    return True


def _dining_room(arranger: Arranger, rng: Random) -> bool:
    if not arranger.in_open(_dining(rng, 2), square=True):
        return False
    _add(arranger, furniture.dresser(rng))
    arranger.by_wall(FurnitureGroup([furniture.side_table(rng)]))
    if rng.random() < 0.5:
        _plant(arranger, rng)
    return True


def _study(arranger: Arranger, rng: Random) -> bool:
    if arranger.by_wall(_workplace(rng)) is None:
        return False
    if rng.random() < 0.25:
        _add(arranger, furniture.couch(rng, 2))
    _add(arranger, furniture.bookcase(rng))
    _add(arranger, furniture.dresser(rng))
    arranger.by_wall(FurnitureGroup([furniture.side_table(rng)]))
    if rng.random() < 0.4:
        _plant(arranger, rng)
    return True


def _lobby(arranger: Arranger, rng: Random) -> bool:
    _add(arranger, furniture.wardrobe(rng))
    _add(arranger, furniture.dresser(rng))
    _add(arranger, furniture.armchair(rng))
    arranger.by_wall(FurnitureGroup([furniture.side_table(rng)]))
    return _plant(arranger, rng)


def _bedroom(arranger: Arranger, rng: Random) -> bool:
    facing = arranger.by_wall(_sleeping(rng))
    if facing is None:
        return False
    if rng.random() < 0.2:
        screen = replace(furniture.tv(rng, rng.uniform(0.9, 1.1), on_foot=False), position=(0.0, 0.95, 0.0))
        arranger.by_wall(_with_access(screen), facing + math.pi)
    _add(arranger, furniture.wardrobe(rng))
    _add(arranger, furniture.dresser(rng))
    if rng.random() < 0.25:
        _add(arranger, furniture.chair(rng))
    if rng.random() < 0.2:
        _plant(arranger, rng)
    return True


def _bathroom(arranger: Arranger, rng: Random) -> bool:
    toilet = furniture.toilet(rng)
    if arranger.by_wall(FurnitureGroup([toilet], [FreeSpot(0, footprint(toilet).z1 + 0.52, 0.58)])) is None:
        return False
    _add(arranger, furniture.bathtub(rng))
    return _add(arranger, furniture.washbasin(rng))


def _hall(arranger: Arranger, rng: Random) -> bool:
    arranger.by_wall(FurnitureGroup([rng.choice([furniture.dresser, furniture.side_table])(rng)]))
    return True


_RECIPES: dict[RoomKind, Callable[[Arranger, Random], bool]] = {
    "living": _living,
    "kitchen": _kitchen,
    "dining": _dining_room,
    "study": _study,
    "lobby": _lobby,
    "bedroom": _bedroom,
    "bathroom": _bathroom,
    "hall": _hall,
}
