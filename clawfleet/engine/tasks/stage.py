"""The building itself: floors, walls, ceilings, door frames and stairs, and what lies or hangs flat on them."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

from clawfleet.engine.tasks import palette
from clawfleet.engine.tasks.floorplan import RISER, TREAD, WALL, Door, FloorPlan, Room, Stairs
from clawfleet.engine.tasks.geometry import Color, Rect, footprint, shade, slab, top
from clawfleet.engine.tasks.palette import WHITE
from clawfleet.engine.world.scene import Part, SceneObject

_HEIGHT = 2.6
_DOOR_HEIGHT = 2.1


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
    # One unseen slab carries each level, so that feet meet no seam between rooms.
    parts = [slab(plan.bounds, -0.2, 0.0, WHITE, solid=True, visible=False)]
    tall = [footprint(thing) for thing in objects if thing.position[1] + max(map(top, thing.parts)) > 0.95]
    planks = rng.choice(palette.PLANKS)
    for room in plan.rooms:
        parts += _room(rng, plan, room, planks, tall)
    for door in plan.doors:
        if door.framed:
            parts += _frame(door)
    if plan.stairs:
        parts += _flight(plan.stairs, shade(planks, 0.8))
        upper = plan.bounds._replace(x0=plan.stairs.rect.x1)
        parts.append(slab(upper, 0.0, plan.stairs.rise, WHITE, solid=True, visible=False))
    return tuple(parts)


def _room(rng: Random, plan: FloorPlan, room: Room, planks: Color, tall: list[Rect]) -> Iterator[Part]:
    rect, floor = room.rect, room.floor
    doors = [door for door in plan.doors if door.opens_into(room)]
    ceiling = max(door.floor for door in doors) + _HEIGHT
    paint = rng.choice(palette.BATHROOM_WALLS if room.kind == "bathroom" else palette.WALLS)
    if room.kind in ("bathroom", "kitchen"):
        yield slab(rect, floor - 0.02, floor, rng.choice(palette.TILES), pattern="tiles")
    elif room.kind == "bedroom" and rng.random() < 0.5:
        yield slab(rect, floor - 0.02, floor, rng.choice(palette.CARPETS))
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
                yield from _hanging(rng, plan, room, wall._replace(start=start, end=end), tall)


def _rug(rng: Random, room: Room) -> Iterator[Part]:
    rect, color = room.inside.grown(-rng.uniform(1.15, 1.35)), rng.choice(palette.FABRICS)
    red, green, blue = ((channel + 2 * 196) // 3 for channel in color)  # faded, so that furniture stands out on it
    yield slab(rect, room.floor, room.floor + 0.003, shade((red, green, blue), 0.75))
    yield slab(rect.grown(-0.12), room.floor, room.floor + 0.005, (red, green, blue))


def _hanging(rng: Random, plan: FloorPlan, room: Room, wall: _Wall, tall: list[Rect]) -> Iterator[Part]:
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
        yield panel(inset, 1.15, 1.85, 0.012, palette.WOODS[2])
        yield panel(inset + 0.03, 1.18, 1.82, 0.016, WHITE)
        yield panel(inset + 0.1, 1.26, 1.74, 0.018, rng.choice(palette.FABRICS))
        yield panel(inset + 0.16, 1.34, 1.52, 0.02, shade(rng.choice(palette.FABRICS), 1.35))


def _frame(door: Door) -> Iterator[Part]:
    gap, lintel = door.gap, door.floor + _DOOR_HEIGHT
    along_x = gap.z0 == gap.z1
    wall = _Wall(True, gap.z0, 1, gap.x0, gap.x1) if along_x else _Wall(False, gap.x0, 1, gap.z0, gap.z1)
    depth, wood = WALL + 0.018, (150, 112, 78)
    yield slab(wall.rect(wall.start - 0.08, wall.start + 0.005, -depth, depth), door.floor, lintel, wood)
    yield slab(wall.rect(wall.end - 0.005, wall.end + 0.08, -depth, depth), door.floor, lintel, wood)
    yield slab(wall.rect(wall.start - 0.08, wall.end + 0.08, -depth, depth), lintel - 0.005, lintel + 0.08, wood)


def _flight(stairs: Stairs, wood: Color) -> Iterator[Part]:
    """White risers under wooden treads with a dark edge, which shows each step from above and from below."""
    for step in range(stairs.risers):
        x, height = stairs.rect.x0 + step * TREAD, (step + 1) * RISER
        last = step == stairs.risers - 1  # the upper level is the last tread
        tread = stairs.rect._replace(x0=x - 0.002, x1=x + 0.05) if last else stairs.rect._replace(x0=x)
        yield slab(tread, height - RISER, height - 0.001 * last, WHITE, solid=not last)
        if not last:
            yield slab(tread._replace(x1=x + TREAD), height, height + 0.002, wood)
        yield slab(tread._replace(x0=x - 0.012, x1=x + 0.04), height - 0.03, height + 0.004, shade(wood, 0.55))
