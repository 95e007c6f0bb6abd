"""A house without its furniture: the floor plan, and the floors, walls, doors and stairs that are built from it.

A house has a day wing of connected rooms and then, along +x, a night wing: a hall lined with bedrooms.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from random import Random
from typing import Literal, NamedTuple

from clawfleet.engine.tasks.houses.geometry import (
    BATHROOM_WALLS,
    CARPETS,
    FABRICS,
    PLANKS,
    TILES,
    WALLS,
    WHITE,
    WOODS,
    Color,
    Point,
    Rect,
    footprint,
    shade,
    slab,
    top,
    union,
)
from clawfleet.engine.world.scene import Part, SceneObject

WALL = 0.06  # each room builds its own half of a wall
DOOR_WIDTH = 1.1
RISER, TREAD = 0.2, 0.3
_HEIGHT = 2.6
_DOOR_HEIGHT = 2.1
_LANDING = 1.7  # between the stairwell's door and the first riser
_JAMB = 0.3  # the least wall beside a door

RoomKind = Literal["living", "kitchen", "dining", "study", "lobby", "bedroom", "bathroom", "hall", "stairwell"]


@dataclass(frozen=True)
class Room:
    kind: RoomKind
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
class HouseSize:
    columns: tuple[int, ...]  # rooms in each column of the day wing
    night_rooms: int


SIZES = (
    HouseSize((2,), 2),
    HouseSize((2,), 3),
    HouseSize((1, 2), 3),
    HouseSize((2, 2), 4),
    HouseSize((2, 1, 2), 4),
    HouseSize((1, 2, 1, 1), 5),
)


def floor_plan(rng: Random, size: HouseSize, *, raised: bool) -> FloorPlan:
    day = _day_wing(rng, size.columns)
    doors = _connect(rng, day)
    last = rng.choice(day[-size.columns[-1] :]).rect
    width = rng.uniform(1.9, 2.3)
    z = rng.uniform(last.z0 + width / 2, last.z1 - width / 2)
    entrance = Rect(last.x1, z - width / 2, last.x1, z + width / 2)
    doors.append(Door(Rect(last.x1, z - DOOR_WIDTH / 2, last.x1, z + DOOR_WIDTH / 2), 0.0))
    stairs = None
    if raised:
        risers = rng.randint(3, 5)
        end = entrance.x0 + _LANDING + (risers - 1) * TREAD
        stairs = Stairs(entrance._replace(x0=entrance.x0 + _LANDING, x1=end), risers)
        day.append(Room("stairwell", entrance._replace(x1=end)))
        entrance = entrance._replace(x0=end, x1=end)
        doors.append(Door(entrance, stairs.rise, framed=False))
    night, night_doors = _night_wing(rng, entrance, size.night_rooms, stairs.rise if stairs else 0.0)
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
    others: list[RoomKind] = ["kitchen", "dining", "study", "lobby"]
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
            doors.append(Door(_door_opening(rng, shared), 0.0))
            group = [group[i] if member == group[j] else member for member in group]
    return doors


def _door_opening(rng: Random, wall: Rect) -> Rect:
    start = rng.uniform(_JAMB, max(wall.size) - _JAMB - DOOR_WIDTH)
    if wall.x0 == wall.x1:
        return wall._replace(z0=wall.z0 + start, z1=wall.z0 + start + DOOR_WIDTH)
    return wall._replace(x0=wall.x0 + start, x1=wall.x0 + start + DOOR_WIDTH)


def _night_wing(rng: Random, entrance: Rect, count: int, floor: float) -> tuple[list[Room], list[Door]]:
    wanted: list[RoomKind] = ["bedroom", "bathroom", "bedroom", "study", rng.choice(["bedroom", "bathroom"])]
    rooms, doors = [], []
    ends = [entrance.x0, entrance.x0]  # how far each side of the hall is built
    for kind in rng.sample(wanted[:count], count):
        width, depth = _night_room_size(rng, kind)
        side = rng.randrange(2) if ends[0] == ends[1] else ends.index(min(ends))
        x, z = ends[side], (entrance.z0, entrance.z1)[side]
        rooms.append(Room(kind, Rect(x, z, x + width, z + depth) if side else Rect(x, z - depth, x + width, z), floor))
        # No door opens straight onto the top of the stairs.
        landing = 0.9 if floor and x == entrance.x0 else 0.0
        doors.append(Door(_door_opening(rng, Rect(x + landing, z, x + width, z)), floor))
        ends[side] += width
    return [Room("hall", entrance._replace(x1=max(ends)), floor), *rooms], doors


def _night_room_size(rng: Random, kind: RoomKind) -> Point:
    if kind == "bathroom":
        return rng.uniform(2.7, 3.2), rng.uniform(2.9, 3.5)
    return rng.uniform(3.7, 4.7), rng.uniform(3.9, 4.7)


class _Wall(NamedTuple):
    """One side of a room. Places on it are `along` its axis and `out` from its middle into the room."""

    along_x: bool
    at: float
    inward: int
    start: float
    end: float

    def rect(self, start: float, end: float, near: float, far: float) -> Rect:
        low, high = sorted((self.at + self.inward * near, self.at + self.inward * far))
        return Rect(start, low, end, high) if self.along_x else Rect(low, start, high, end)

    def span(self, rect: Rect) -> tuple[float, float]:
        return (rect.x0, rect.x1) if self.along_x else (rect.z0, rect.z1)


def build_stage(rng: Random, plan: FloorPlan, objects: Sequence[SceneObject]) -> tuple[Part, ...]:
    """The building's parts: floors, walls, ceilings, door frames and stairs, with rugs, windows and pictures."""
    # One invisible slab carries each level, so that feet meet no seam between rooms.
    parts = [slab(plan.bounds, -0.2, 0.0, WHITE, solid=True, visible=False)]
    tall = [footprint(thing) for thing in objects if thing.position[1] + max(map(top, thing.parts)) > 0.95]
    planks = rng.choice(PLANKS)
    for room in plan.rooms:
        parts += _room_parts(rng, plan, room, planks, tall)
    for door in plan.doors:
        if door.framed:
            parts += _door_frame(door)
    if plan.stairs:
        parts += _stair_parts(plan.stairs, shade(planks, 0.8))
        upper = plan.bounds._replace(x0=plan.stairs.rect.x1)
        parts.append(slab(upper, 0.0, plan.stairs.rise, WHITE, solid=True, visible=False))
    return tuple(parts)


def _room_parts(rng: Random, plan: FloorPlan, room: Room, planks: Color, tall: list[Rect]) -> Iterator[Part]:
    rect, floor = room.rect, room.floor
    doors = [door for door in plan.doors if door.opens_into(room)]
    ceiling = max(door.floor for door in doors) + _HEIGHT
    paint = rng.choice(BATHROOM_WALLS if room.kind == "bathroom" else WALLS)
    if room.kind in ("bathroom", "kitchen"):
        yield slab(rect, floor - 0.02, floor, rng.choice(TILES), pattern="tiles")
    elif room.kind == "bedroom" and rng.random() < 0.5:
        yield slab(rect, floor - 0.02, floor, rng.choice(CARPETS))
    else:
        yield slab(rect, floor - 0.02, floor, shade(planks, rng.uniform(0.94, 1.06)), pattern="planks")
    yield slab(rect, ceiling, ceiling + 0.05, WHITE)
    if room.kind in ("living", "dining", "study", "lobby"):
        yield from _rug(rng, room)
    for wall in (
        _Wall(True, rect.z0, 1, rect.x0, rect.x1),
        _Wall(True, rect.z1, -1, rect.x0, rect.x1),
        _Wall(False, rect.x0, 1, rect.z0, rect.z1),
        _Wall(False, rect.x1, -1, rect.z0, rect.z1),
    ):
        line = wall.rect(wall.start, wall.end, 0, 0).grown(1e-6)
        gaps = sorted(wall.span(door.gap) for door in doors if line.contains(door.gap))
        if gaps == [(wall.start, wall.end)]:
            continue
        for start, end in gaps:
            yield slab(wall.rect(start, end, 0, WALL), floor + _DOOR_HEIGHT, ceiling, paint)
        edges = [wall.start, *(edge for gap in gaps for edge in gap), wall.end]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            yield slab(wall.rect(start, end, 0, WALL), floor, ceiling, paint, solid=True)
            yield slab(wall.rect(start, end, WALL, WALL + 0.012), floor, floor + 0.09, WHITE)
            if room.kind != "stairwell":
                yield from _window_or_picture(rng, plan, room, wall._replace(start=start, end=end), tall)


def _rug(rng: Random, room: Room) -> Iterator[Part]:
    rect, color = room.inside.grown(-rng.uniform(1.15, 1.35)), rng.choice(FABRICS)
    red, green, blue = ((channel + 2 * 196) // 3 for channel in color)  # faded, so that furniture stands out on it
    yield slab(rect, room.floor, room.floor + 0.003, shade((red, green, blue), 0.75))
    yield slab(rect.grown(-0.12), room.floor, room.floor + 0.005, (red, green, blue))


def _window_or_picture(rng: Random, plan: FloorPlan, room: Room, wall: _Wall, tall: list[Rect]) -> Iterator[Part]:
    """A window if the stretch of wall has the outdoors behind it, else perhaps a picture."""
    width = rng.uniform(0.9, 1.4)
    if wall.end - wall.start < width + 0.7:
        return
    start = rng.uniform(wall.start + 0.35, wall.end - 0.35 - width)
    end = start + width
    if any(wall.rect(start, end, 0, 0.4).overlaps(rect) for rect in tall):
        return

    def panel(inset: float, low: float, high: float, depth: float, color: Color) -> Part:
        rect = wall.rect(start + inset, end - inset, WALL, WALL + depth)
        return slab(rect, room.floor + low, room.floor + high, color)

    if not any(wall.rect(start, end, -0.3, -0.1).overlaps(other.rect) for other in plan.rooms):
        yield panel(0, 0.95, 2.15, 0.012, WHITE)
        yield panel(0.06, 1.01, 2.09, 0.016, (176, 218, 250))
        yield panel(width / 2 - 0.02, 1.01, 2.09, 0.022, WHITE)
        yield panel(0.06, 1.55, 1.59, 0.02, WHITE)
    elif room.kind != "bathroom" and rng.random() < 0.7:
        # Light frames and a white mount keep pictures from passing for TVs.
        inset = width / 2 - rng.uniform(0.25, 0.35)
        yield panel(inset, 1.15, 1.85, 0.012, WOODS[2])
        yield panel(inset + 0.03, 1.18, 1.82, 0.016, WHITE)
        yield panel(inset + 0.1, 1.26, 1.74, 0.018, rng.choice(FABRICS))
        yield panel(inset + 0.16, 1.34, 1.52, 0.02, shade(rng.choice(FABRICS), 1.35))


def _door_frame(door: Door) -> Iterator[Part]:
    gap, lintel = door.gap, door.floor + _DOOR_HEIGHT
    along_x = gap.z0 == gap.z1
    wall = _Wall(True, gap.z0, 1, gap.x0, gap.x1) if along_x else _Wall(False, gap.x0, 1, gap.z0, gap.z1)
    depth, wood = WALL + 0.018, (150, 112, 78)
    yield slab(wall.rect(wall.start - 0.08, wall.start + 0.005, -depth, depth), door.floor, lintel, wood)
    yield slab(wall.rect(wall.end - 0.005, wall.end + 0.08, -depth, depth), door.floor, lintel, wood)
    yield slab(wall.rect(wall.start - 0.08, wall.end + 0.08, -depth, depth), lintel - 0.005, lintel + 0.08, wood)


def _stair_parts(stairs: Stairs, wood: Color) -> Iterator[Part]:
    """White risers under wooden treads with a dark edge, which shows each step from above and from below."""
    for step in range(stairs.risers):
        x, height = stairs.rect.x0 + step * TREAD, (step + 1) * RISER
        last = step == stairs.risers - 1  # the upper level is the last tread
        tread = stairs.rect._replace(x0=x - 0.002, x1=x + 0.05) if last else stairs.rect._replace(x0=x)
        yield slab(tread, height - RISER, height - 0.001 * last, WHITE, solid=not last)
        if not last:
            yield slab(tread._replace(x1=x + TREAD), height, height + 0.002, wood)
        yield slab(tread._replace(x0=x - 0.012, x1=x + 0.04), height - 0.03, height + 0.004, shade(wood, 0.55))
