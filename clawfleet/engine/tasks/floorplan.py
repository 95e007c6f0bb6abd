"""The rooms and doors of a house: a day wing of connected rooms, then along +x a hall lined with bedrooms."""

import math
from dataclasses import dataclass
from itertools import combinations
from random import Random
from typing import Literal

from clawfleet.engine.tasks.geometry import Point, Rect, union

WALL = 0.06  # each room builds its own half of a wall
DOOR_WIDTH = 1.1
RISER, TREAD = 0.2, 0.3
_LANDING = 1.7  # between the stairwell's door and the first riser
_JAMB = 0.3  # the least wall beside a door

Kind = Literal["living", "kitchen", "dining", "study", "lobby", "bedroom", "bathroom", "hall", "stairwell"]


@dataclass(frozen=True)
class Room:
    kind: Kind
    rect: Rect  # to the middle of its walls
    floor: float = 0.0

    @property
    def inside(self) -> Rect:
        return self.rect.grown(-WALL)


@dataclass(frozen=True)
class Door:
    gap: Rect  # the opening: a line on the boundary of two rooms
    floor: float
    framed: bool = True  # otherwise the whole wall is left out

    def opens_into(self, room: Room) -> bool:
        return room.rect.grown(1e-6).contains(self.gap)


@dataclass(frozen=True)
class Stairs:
    """A straight flight that rises from the ground along +x."""

    rect: Rect  # from the first riser to the last
    risers: int

    @property
    def rise(self) -> float:
        return self.risers * RISER


@dataclass(frozen=True)
class FloorPlan:
    rooms: tuple[Room, ...]
    doors: tuple[Door, ...]
    stairs: Stairs | None

    @property
    def bounds(self) -> Rect:
        return union(room.rect for room in self.rooms)


@dataclass(frozen=True)
class Size:
    columns: tuple[int, ...]  # rooms in each column of the day wing
    night_rooms: int


SIZES = (Size((2,), 2), Size((2,), 3), Size((1, 2), 3), Size((2, 2), 4), Size((2, 1, 2), 4), Size((1, 2, 1, 1), 5))


def floor_plan(rng: Random, size: Size, *, raised: bool) -> FloorPlan:
    day = _day_wing(rng, size.columns)
    doors = _connect(rng, day)
    last = rng.choice(day[-size.columns[-1] :]).rect
    width = rng.uniform(1.9, 2.3)
    z = rng.uniform(last.z0 + width / 2, last.z1 - width / 2)
    mouth = Rect(last.x1, z - width / 2, last.x1, z + width / 2)
    doors.append(Door(Rect(last.x1, z - DOOR_WIDTH / 2, last.x1, z + DOOR_WIDTH / 2), 0.0))
    stairs = None
    if raised:
        risers = rng.randint(3, 5)
        end = mouth.x0 + _LANDING + (risers - 1) * TREAD
        stairs = Stairs(mouth._replace(x0=mouth.x0 + _LANDING, x1=end), risers)
        day.append(Room("stairwell", mouth._replace(x1=end)))
        mouth = mouth._replace(x0=end, x1=end)
        doors.append(Door(mouth, stairs.rise, framed=False))
    night, night_doors = _night_wing(rng, mouth, size.night_rooms, stairs.rise if stairs else 0.0)
    return FloorPlan((*day, *night), (*doors, *night_doors), stairs)


def _day_wing(rng: Random, columns: tuple[int, ...]) -> list[Room]:
    rects, x = [], 0.0
    for count in columns:
        width, z = rng.uniform(4.4, 5.6), rng.uniform(-0.8, 0.8)
        if count == 1:
            half = rng.uniform(2.3, 3.0)
            rects.append(Rect(x, z - half, x + width, z + half))
        else:
            rects.append(Rect(x, z - rng.uniform(3.9, 4.9), x + width, z))
            rects.append(Rect(x, z, x + width, z + rng.uniform(3.9, 4.9)))
        x += width
    others: list[Kind] = ["kitchen", "dining", "study", "lobby"]
    kinds = rng.sample(others[: len(rects) - 1], len(rects) - 1)
    kinds.insert(max(range(len(rects)), key=lambda i: math.prod(rects[i].size)), "living")
    return [Room(kind, rect) for kind, rect in zip(kinds, rects, strict=True)]


def _connect(rng: Random, rooms: list[Room]) -> list[Door]:
    """Doors along a random spanning tree of the rooms, and now and then one that closes a loop."""
    doors, group = [], list(range(len(rooms)))
    pairs = list(combinations(range(len(rooms)), 2))
    rng.shuffle(pairs)
    for i, j in pairs:
        a, b = rooms[i].rect, rooms[j].rect
        shared = Rect(max(a.x0, b.x0), max(a.z0, b.z0), min(a.x1, b.x1), min(a.z1, b.z1))
        adjacent = min(shared.size) == 0 and max(shared.size) >= DOOR_WIDTH + 2 * _JAMB
        if adjacent and (group[i] != group[j] or rng.random() < 0.25):
            doors.append(Door(_gap(rng, shared), 0.0))
            group = [group[i] if member == group[j] else member for member in group]
    return doors


def _gap(rng: Random, wall: Rect) -> Rect:
    start = rng.uniform(_JAMB, max(wall.size) - _JAMB - DOOR_WIDTH)
    if wall.x0 == wall.x1:
        return wall._replace(z0=wall.z0 + start, z1=wall.z0 + start + DOOR_WIDTH)
    return wall._replace(x0=wall.x0 + start, x1=wall.x0 + start + DOOR_WIDTH)


def _night_wing(rng: Random, mouth: Rect, count: int, floor: float) -> tuple[list[Room], list[Door]]:
    wanted: list[Kind] = ["bedroom", "bathroom", "bedroom", "study", rng.choice(["bedroom", "bathroom"])]
    rooms, doors = [], []
    ends = [mouth.x0, mouth.x0]  # how far each side of the hall is built
    for kind in rng.sample(wanted[:count], count):
        width, depth = _night_room_size(rng, kind)
        side = rng.randrange(2) if ends[0] == ends[1] else ends.index(min(ends))
        x, z = ends[side], (mouth.z0, mouth.z1)[side]
        rooms.append(Room(kind, Rect(x, z, x + width, z + depth) if side else Rect(x, z - depth, x + width, z), floor))
        # No door opens straight onto the top of the stairs.
        landing = 0.9 if floor and x == mouth.x0 else 0.0
        doors.append(Door(_gap(rng, Rect(x + landing, z, x + width, z)), floor))
        ends[side] += width
    return [Room("hall", mouth._replace(x1=max(ends)), floor), *rooms], doors


def _night_room_size(rng: Random, kind: Kind) -> Point:
    if kind == "bathroom":
        return rng.uniform(2.7, 3.2), rng.uniform(2.9, 3.5)
    return rng.uniform(3.7, 4.7), rng.uniform(3.9, 4.7)
