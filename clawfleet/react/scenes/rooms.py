"""The room around an event. Its furniture stands by the walls, clear of the event and of the person's escape."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random
from typing import Literal

import numpy as np

from clawfleet.engine.tasks.houses import furniture, geometry
from clawfleet.engine.tasks.houses.geometry import Color, Rect, footprint, shade, slab
from clawfleet.engine.world import quaternions as quat
from clawfleet.engine.world.scene import Part, SceneObject
from clawfleet.react.scenes.shapes import GLASS
from clawfleet.react.scenes.simulation import Fixture, vec

HALF_WIDTH, HEIGHT = 3.6, 3.6
FLOOR_RESTITUTION = 0.95  # high, so that a ball's own restitution decides its bounce


@dataclass(frozen=True)
class _Style:
    floors: tuple[Color, ...]
    pattern: Literal["plain", "planks", "tiles"]
    pieces: tuple[Callable[[Random], SceneObject], ...]


def _desk(rng: Random) -> SceneObject:
    return furniture.desk(rng, 0.6)


def _plant(rng: Random) -> SceneObject:
    return furniture.potted_plant(rng, loose=False)


ROOMS = {
    "kitchen": _Style(
        geometry.TILES, "tiles", (furniture.counter, furniture.fridge, furniture.counter, furniture.waste_bin)
    ),
    "living_room": _Style(
        geometry.PLANKS, "planks", (lambda rng: furniture.couch(rng, 2), furniture.armchair, _plant, furniture.dresser)
    ),
    "office": _Style(geometry.CARPETS, "plain", (_desk, furniture.bookcase, furniture.chair, _plant)),
    "hallway": _Style(
        geometry.PLANKS, "planks", (furniture.dresser, furniture.suitcase, furniture.wardrobe, furniture.side_table)
    ),
    "garage": _Style(
        geometry.TILES, "plain", (_desk, furniture.carton, lambda _: furniture.washing_machine(), furniture.carton)
    ),
}


def room(name: str, seed: int, rear: float, back: float) -> list[Fixture]:
    """A room from z = `rear`, behind the person, to the wall at z = `back`. The first fixture is the floor."""
    style, rng = ROOMS[name], Random(f"{seed}/room")
    paint, x, outer = rng.choice(geometry.WALLS), HALF_WIDTH, HALF_WIDTH + 0.3
    whole = Rect(-outer, rear - 0.3, outer, back + 0.3)
    sides = (
        Rect(-outer, rear, -x, back),
        Rect(x, rear, outer, back),
        Rect(-x, back, x, back + 0.3),
        Rect(-x, rear - 0.3, x, rear),
    )
    walls = [slab(side, 0, HEIGHT, paint, solid=True) for side in sides]
    walls += [slab(Rect(s.x0 - 0.01, s.z0 - 0.01, s.x1 + 0.01, s.z1 + 0.01), 0, 0.1, geometry.WHITE) for s in sides]
    for wall in (-x, x):
        for z in np.arange(back - 1.6, rear + 1, -2.6).tolist():
            walls.append(slab(Rect(wall - 0.02, z - 0.6, wall + 0.02, z + 0.6), 1.2, 2.6, geometry.WHITE))
            walls.append(slab(Rect(wall - 0.03, z - 0.53, wall + 0.03, z + 0.53), 1.27, 2.53, GLASS))
    floor = slab(whole, -0.5, 0, rng.choice(style.floors), solid=True, pattern=style.pattern)
    ceiling = slab(whole, HEIGHT, 9, shade(geometry.WHITE, 0.97), solid=True, pattern="tiles")
    return [
        Fixture(name="floor", parts=(floor,), friction=1.0, restitution=FLOOR_RESTITUTION),
        Fixture(name="wall", parts=tuple(walls)),
        Fixture(name="ceiling", parts=(ceiling,)),
        Fixture(name="furniture", parts=tuple(_furnished(style, rng, back))),
    ]


def _furnished(style: _Style, rng: Random, back: float) -> list[Part]:
    """Two pieces of furniture against the back wall, one on each side of the event."""
    parts = []
    half_turn = quat.from_rotvec(np.array([0, math.pi, 0]))
    for side, make in zip((-1, 1), rng.sample(style.pieces, 2), strict=True):
        piece = make(rng)
        plan = footprint(piece)
        at = np.array([side * (1.35 + plan.size[0] / 2) + plan.center[0], 0, back + plan.z0 - 0.02])
        for part in piece.parts:
            turn = quat.multiply(half_turn, quat.from_rotvec(np.array(part.rotation)))
            center = at + quat.rotate(half_turn, np.array(part.center))
            parts.append(replace(part, center=vec(center), size=vec(part.size), rotation=vec(quat.to_rotvec(turn))))
    return parts
