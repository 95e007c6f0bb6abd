"""What generated scenes are built from: colours, rectangles on the ground plane (x, z), and helpers for parts."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from clawfleet.engine.world.scene import Part, SceneObject, Vec3

Color = tuple[int, int, int]
Point = tuple[float, float]
WHITE = (244, 244, 240)
BLACK = (24, 24, 28)
STEEL = (176, 182, 188)
LAMPSHADE = (252, 236, 188)

WOODS = ((168, 122, 76), (122, 82, 52), (196, 158, 108), (92, 62, 44), (150, 98, 60))
FABRICS = (
    (62, 98, 156),
    (168, 62, 58),
    (54, 122, 126),
    (204, 152, 58),
    (120, 84, 146),
    (104, 112, 128),
    (196, 108, 72),
    (186, 108, 134),
)
LEAVES = ((48, 128, 54), (70, 150, 62), (36, 108, 60), (92, 158, 58))
POTS = ((186, 98, 60), (228, 224, 214), (70, 74, 86), (62, 104, 150))
CABINETS = ((232, 230, 222), (122, 146, 134), (78, 98, 124), (188, 156, 112))
WALLS = (
    (232, 224, 206),
    (208, 220, 228),
    (212, 224, 204),
    (234, 214, 202),
    (222, 216, 230),
    (226, 226, 222),
    (236, 226, 186),
)
BATHROOM_WALLS = ((150, 192, 206), (156, 198, 182), (172, 184, 208))  # darker than the white fittings
PLANKS = ((190, 154, 112), (160, 120, 86), (208, 182, 142), (142, 112, 90))
TILES = ((150, 158, 166), (186, 172, 150), (128, 144, 150))
CARPETS = ((178, 170, 156), (150, 156, 168), (170, 154, 148))


class Rect(NamedTuple):
    x0: float
    z0: float
    x1: float
    z1: float

    @property
    def center(self) -> Point:
        return (self.x0 + self.x1) / 2, (self.z0 + self.z1) / 2

    @property
    def size(self) -> Point:
        return self.x1 - self.x0, self.z1 - self.z0

    def grown(self, margin: float) -> "Rect":
        return Rect(self.x0 - margin, self.z0 - margin, self.x1 + margin, self.z1 + margin)

    def overlaps(self, other: "Rect") -> bool:
        return self.x0 < other.x1 and other.x0 < self.x1 and self.z0 < other.z1 and other.z0 < self.z1

    def contains(self, other: "Rect") -> bool:
        return self.x0 <= other.x0 and other.x1 <= self.x1 and self.z0 <= other.z0 and other.z1 <= self.z1

    def distance(self, x: Any, z: Any) -> Any:
        """The distance from points (numbers or arrays) to the rectangle; 0 inside it."""
        dx = np.maximum(np.maximum(self.x0 - x, x - self.x1), 0.0)
        dz = np.maximum(np.maximum(self.z0 - z, z - self.z1), 0.0)
        return np.sqrt(dx * dx + dz * dz)


def _bounding_rect(points: Iterable[Point]) -> Rect:
    xs, zs = zip(*points, strict=True)
    return Rect(min(xs), min(zs), max(xs), max(zs))


def union(rects: Iterable[Rect]) -> Rect:
    return _bounding_rect(corner for r in rects for corner in ((r.x0, r.z0), (r.x1, r.z1)))


def rotate_xz(x: Any, z: Any, yaw: float) -> tuple[Any, Any]:
    """(x, z) rotated about +y, which takes +z towards +x."""
    cos, sin = math.cos(yaw), math.sin(yaw)
    return x * cos + z * sin, z * cos - x * sin


def shade(color: Color, factor: float) -> Color:
    red, green, blue = (min(255, round(channel * factor)) for channel in color)
    return red, green, blue


def box(size: Vec3, base: Vec3, color: Color, *, solid: bool = False, **more: Any) -> Part:
    """A box whose underside is centred on `base`. Most parts are only drawn, so that is the default."""
    return Part("box", (base[0], base[1] + size[1] / 2, base[2]), size, color, solid=solid, **more)


def cylinder(size: Vec3, base: Vec3, color: Color, **more: Any) -> Part:
    return replace(box(size, base, color, **more), shape="cylinder")


def ellipsoid(size: Vec3, base: Vec3, color: Color, **more: Any) -> Part:
    """An ellipsoid whose lowest point is `base`."""
    return replace(box(size, base, color, **more), shape="ellipsoid")


def collider(size: Vec3, base: Vec3) -> Part:
    """An invisible box that collides in place of several drawn parts."""
    return box(size, base, (0, 0, 0), solid=True, visible=False)


def slab(rect: Rect, low: float, high: float, color: Color, **more: Any) -> Part:
    """A box that covers `rect`, between two heights."""
    (x, z), (width, depth) = rect.center, rect.size
    return box((width, high - low, depth), (x, low, z), color, **more)


def legs(width: float, depth: float, height: float, thickness: float, color: Color) -> list[Part]:
    """Four legs just inside the corners of a width × depth rectangle."""
    x, z = (width - thickness) / 2, (depth - thickness) / 2
    return [box((thickness, height, thickness), (i * x, 0, j * z), color) for i in (-1, 1) for j in (-1, 1)]


def outline(part: Part) -> Rect:
    """What the part covers from above, in its owner's frame. A rotated part gets the square of its longest axis."""
    (x, _, z), (width, _, depth) = part.center, part.size
    if any(part.rotation):
        width = depth = max(part.size)
    return Rect(x - width / 2, z - depth / 2, x + width / 2, z + depth / 2)


def top(part: Part) -> float:
    return part.center[1] + part.size[1] / 2


def to_world(thing: SceneObject, x: float, z: float) -> Point:
    dx, dz = rotate_xz(x, z, thing.yaw)
    return thing.position[0] + dx, thing.position[2] + dz


def footprint(thing: SceneObject) -> Rect:
    """A rectangle on the world's axes that covers the whole object."""
    own = union(outline(part) for part in thing.parts)
    return _bounding_rect(to_world(thing, x, z) for x in (own.x0, own.x1) for z in (own.z0, own.z1))


def moved(thing: SceneObject, x: float = 0.0, y: float = 0.0, z: float = 0.0, yaw: float = 0.0) -> SceneObject:
    """The object turned by `yaw` about the origin, then shifted."""
    dx, dz = rotate_xz(thing.position[0], thing.position[2], yaw)
    return replace(thing, position=(x + dx, y + thing.position[1], z + dz), yaw=thing.yaw + yaw)


def piece(name: str, parts: Iterable[Part], *, category: str | None = None, mass: float | None = None) -> SceneObject:
    """A piece of furniture that stands on the origin and faces +z."""
    return SceneObject(name=name, category=category, parts=tuple(parts), position=(0.0, 0.0, 0.0), mass=mass)
