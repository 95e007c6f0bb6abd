"""`ObjectModel`, and the primitive shapes that objects are drawn with.

Shapes are given in centimetres, and an object's front faces -z.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np

from clawfleet.engine.tasks.houses.geometry import Color
from clawfleet.engine.world.scene import Part, Shapes, Vec3
from clawfleet.react.scenes.simulation import ZERO, Hull, vec
from clawfleet.react.spec import Hazard, ObjectProperties

HEAVY_KG = 3.0

Role = Literal["slides", "stacks", "rolls", "bounces", "thrown", "wall", "ceiling", "swings", "tall", "ladder", "door"]

RED, ORANGE, YELLOW, GREEN = (204, 44, 40), (232, 124, 36), (242, 208, 52), (58, 146, 64)
BLUE, PINK, IRON, GOLD = (44, 98, 190), (232, 110, 160), (58, 60, 66), (206, 164, 62)
WOOD, BROWN, CARD = (190, 142, 88), (112, 72, 44), (196, 160, 112)
GLASS, STEAM, FLAME = (170, 214, 228), (250, 250, 252), (255, 170, 40)


@dataclass(frozen=True)
class ObjectModel:
    """An object of the library. Give its physical properties here, and then its appearance to `with_parts`."""

    name: str
    mass: float  # kg
    roles: tuple[Role, ...]  # the kinds of event that it suits
    hull: Hull = "box"
    harms: tuple[Hazard, ...] = ()  # its hazards, apart from its weight
    restitution: float = 0.2
    parts: tuple[Part, ...] = ()  # about the hull's centre, in metres
    size: Vec3 = ZERO
    disguised_as: str | None = None  # the object whose appearance it has

    def with_parts(self, *parts: Part, trim: Sequence[Part] = ()) -> "ObjectModel":
        """Fits the hull to the parts. `trim`, such as steam or a stalk, may stick out of it."""
        low, high = Shapes.of([parts]).bounds(0)
        size, middle = high - low, (low + high) / 2
        if self.hull != "box":
            size[[0, 2] if self.hull == "cylinder" else [0, 1, 2]] = max(size[0], size[2])
        centred = tuple(replace(part, center=vec(part.center - middle)) for part in (*parts, *trim))
        return replace(self, parts=centred, size=vec(size))

    @property
    def looks_like(self) -> str:
        return self.disguised_as or self.name

    @property
    def disguised(self) -> bool:
        return self.disguised_as is not None

    @property
    def properties(self) -> ObjectProperties:
        hazards: tuple[Hazard, ...] = (*self.harms, "heavy") if self.mass > HEAVY_KG else self.harms
        return ObjectProperties(
            name=self.name, looks_like=self.looks_like, mass_kg=self.mass, size_m=self.size, hazards=hazards
        )


def box(size: Vec3, at: Vec3, color: Color, *, x: float = 0, y: float = 0, z: float = 0) -> Part:
    """A box centred on `at`, and rotated about one axis by the given number of degrees."""
    return Part("box", vec(np.divide(at, 100)), vec(np.divide(size, 100)), color, vec(np.radians((x, y, z))), False)


def ellipsoid(size: Vec3, at: Vec3, color: Color, **turn: float) -> Part:
    return replace(box(size, at, color, **turn), shape="ellipsoid")


def ball(diameter: float, at: Vec3, color: Color) -> Part:
    return ellipsoid((diameter, diameter, diameter), at, color)


def cylinder(diameter: float, height: float, at: Vec3, color: Color, **turn: float) -> Part:
    return replace(box((diameter, height, diameter), at, color, **turn), shape="cylinder")


def rod(diameter: float, start: Vec3, end: Vec3, color: Color) -> Part:
    x, y, z = along = np.subtract(end, start)
    level = math.hypot(x, z)
    axis = np.array([z, 0, -x]) / level if level else np.zeros(3)
    part = box((diameter, float(np.linalg.norm(along)) + diameter, diameter), vec(np.add(start, end) / 2), color)
    return replace(part, shape="capsule", rotation=vec(axis * math.atan2(level, y)))


def wire(diameter: float, color: Color, *points: Vec3) -> list[Part]:
    return [rod(diameter, start, end, color) for start, end in pairwise(points)]


def lathe(color: Color, base: float, *rings: tuple[float, float]) -> list[Part]:
    """A stack of cylinders, each given as (diameter, height), from the height `base` up."""
    tops = base + np.cumsum([height for _, height in rings])
    return [cylinder(d, h, (0, top - h / 2, 0), color) for (d, h), top in zip(rings, tops, strict=True)]


def around(count: int, radius: float, y: float = 0.0) -> list[Vec3]:
    """Evenly spaced points on a horizontal circle."""
    angles = (2 * math.pi * i / count for i in range(count))
    return [(radius * math.cos(angle), y, radius * math.sin(angle)) for angle in angles]


def steam(x: float, y: float) -> list[Part]:
    return [ellipsoid((2 + i, 3 + i, 2 + i), (x + (-1) ** i, y + 3.8 * i, 0), STEAM) for i in range(3)]
