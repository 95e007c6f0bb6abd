"""Fixed furniture that is never a target. Each piece stands on the origin and faces +z."""

import math
from random import Random

from clawfleet.engine.tasks.geometry import Color, blob, box, cylinder, hull, legs, piece, shade
from clawfleet.engine.tasks.palette import BLACK, CABINETS, FABRICS, LAMPSHADE, STEEL, WHITE, WOODS
from clawfleet.engine.world.scene import Part, SceneObject, Vec3

_WATER = (168, 204, 220)


def _cabinet(size: Vec3, color: Color, columns: int, rows: int) -> list[Part]:
    """A carcass on a plinth that leaves room for toes, with a grid of doors or drawers."""
    width, height, depth = size
    plinth = 0.14
    parts = [
        box((width - 0.04, plinth, depth - 0.14), (0, 0, -0.07), shade(color, 0.5), solid=True),
        box((width, height - plinth, depth), (0, plinth, 0), shade(color, 0.86), solid=True),
    ]
    across, up = width / columns, (height - plinth) / rows
    for column in range(columns):
        for row in range(rows):
            x, y = (column + 0.5) * across - width / 2, plinth + row * up
            parts.append(box((across - 0.03, up - 0.03, 0.012), (x, y + 0.015, depth / 2), color))
            parts.append(box((0.1, 0.02, 0.02), (x, y + min(up * 0.7, 0.9), depth / 2 + 0.01), shade(STEEL, 0.5)))
    return parts


def nightstand(wood: Color) -> SceneObject:
    lamp = [cylinder((0.07, 0.18, 0.07), (0, 0.5, 0), STEEL), cylinder((0.22, 0.17, 0.22), (0, 0.68, 0), LAMPSHADE)]
    return piece("nightstand", _cabinet((0.42, 0.5, 0.38), wood, 1, 1) + lamp)


def wardrobe(rng: Random) -> SceneObject:
    return piece("wardrobe", _cabinet((rng.uniform(1.0, 1.4), 2.0, 0.56), rng.choice(WOODS + CABINETS), 2, 1))


def dresser(rng: Random) -> SceneObject:
    return piece("dresser", _cabinet((rng.uniform(0.8, 1.2), 0.85, 0.42), rng.choice(WOODS), 1, 3))


def tv_stand(rng: Random, size: Vec3) -> SceneObject:
    return piece("tv_stand", _cabinet(size, rng.choice(WOODS), 2, 1))


def bookcase(rng: Random) -> SceneObject:
    width, wood = rng.uniform(0.8, 1.1), rng.choice(WOODS)
    parts = [hull((width, 1.66, 0.32), (0, 0, 0)), box((width - 0.02, 1.64, 0.02), (0, 0, -0.15), shade(wood, 0.6))]
    parts += [box((0.03, 1.66, 0.32), (side * (width / 2 - 0.015), 0, 0), wood) for side in (-1, 1)]
    parts += [box((width - 0.06, 0.04, 0.32), (0, 0.54 * shelf, 0), wood) for shelf in range(4)]
    for shelf in range(3):
        for x in (-0.3, -0.02, 0.26):
            size = (width * rng.uniform(0.12, 0.26), rng.uniform(0.22, 0.36), 0.22)
            parts.append(box(size, (x * width, 0.04 + 0.54 * shelf, 0), rng.choice(FABRICS)))
    return piece("bookcase", parts)


def _table(size: Vec3, wood: Color) -> list[Part]:
    width, height, depth = size
    return [
        hull(size, (0, 0, 0)),
        box((width, 0.04, depth), (0, height - 0.04, 0), wood),
        *legs(width - 0.06, depth - 0.06, height - 0.04, 0.06, shade(wood, 0.8)),
    ]


def coffee_table(rng: Random) -> SceneObject:
    book = box((0.26, 0.03, 0.19), (rng.uniform(-0.2, 0.2), 0.38, 0), rng.choice(FABRICS))
    return piece("coffee_table", [*_table((rng.uniform(0.8, 1.1), 0.38, 0.5), rng.choice(WOODS)), book])


def dining_table(rng: Random, width: float, depth: float) -> SceneObject:
    bowl = [cylinder((0.28, 0.05, 0.28), (0, 0.75, 0), WHITE), blob((0.18, 0.1, 0.16), (0, 0.77, 0), (226, 132, 40))]
    return piece("dining_table", _table((width, 0.75, depth), rng.choice(WOODS)) + bowl)


def desk(rng: Random, depth: float) -> SceneObject:
    """It has no monitor, which would pass for a TV."""
    things = [
        box((0.3, 0.004, 0.22), (0, 0.74, 0.08), WHITE),
        box((0.2, 0.08, 0.26), (0.4, 0.74, -0.08), rng.choice(FABRICS)),
        cylinder((0.08, 0.1, 0.08), (-0.38, 0.74, -0.1), rng.choice(FABRICS)),
    ]
    return piece("desk", _table((rng.uniform(1.15, 1.45), 0.74, depth), rng.choice(WOODS)) + things)


def _tap(x: float, y: float, z: float) -> list[Part]:
    return [cylinder((0.035, 0.18, 0.035), (x, y, z), STEEL), box((0.03, 0.025, 0.15), (x, y + 0.16, z + 0.06), STEEL)]


def counter(rng: Random) -> SceneObject:
    """A run of kitchen units with a sink and a hob."""
    units, color = rng.randint(3, 4), rng.choice(CABINETS)
    width = 0.6 * units
    sink, hob = 0.55 - width / 2, width / 2 - 0.4
    parts = [
        *_cabinet((width, 0.87, 0.6), color, units, 1),
        box((width, 0.03, 0.62), (0, 0.87, 0.01), rng.choice([(84, 84, 90), (216, 210, 198)])),
        box((0.56, 0.006, 0.4), (sink, 0.9, 0.03), STEEL),
        box((0.48, 0.008, 0.32), (sink, 0.9, 0.03), shade(STEEL, 0.65)),
        *_tap(sink, 0.9, -0.22),
        box((0.56, 0.008, 0.48), (hob, 0.9, 0.02), BLACK),
        *(
            cylinder((0.17, 0.014, 0.17), (hob + x, 0.9, z), shade(STEEL, 0.6))
            for x in (-0.14, 0.14)
            for z in (-0.1, 0.14)
        ),
    ]
    return piece("counter", parts)


def fridge(rng: Random) -> SceneObject:
    color = rng.choice([WHITE, STEEL])
    parts = [
        box((0.68, 1.8, 0.64), (0, 0, 0), color, solid=True),
        box((0.68, 0.015, 0.006), (0, 0.7, 0.32), BLACK),
        *(box((0.03, 0.32, 0.03), (-0.26, y, 0.335), shade(STEEL, 0.55)) for y in (0.3, 0.82)),
    ]
    return piece("fridge", parts)


def washbasin(rng: Random) -> SceneObject:
    parts = [
        *_cabinet((0.7, 0.82, 0.46), rng.choice(WOODS + CABINETS[1:]), 2, 1),
        box((0.72, 0.05, 0.47), (0, 0.82, 0.005), WHITE),
        cylinder((0.44, 0.004, 0.28), (0, 0.87, 0.04), (190, 200, 206)),
        *_tap(0, 0.87, -0.17),
        box((0.56, 0.7, 0.015), (0, 1.15, -0.22), (214, 232, 240)),
    ]
    return piece("washbasin", parts)


def bathtub(rng: Random) -> SceneObject:
    length = rng.uniform(1.5, 1.7)
    parts = [
        hull((length, 0.58, 0.74), (0, 0, 0)),
        *(box((length, 0.58, 0.08), (0, 0, z), WHITE) for z in (-0.33, 0.33)),
        *(box((0.1, 0.58, 0.58), (side * (length / 2 - 0.05), 0, 0), WHITE) for side in (-1, 1)),
        box((length - 0.2, 0.36, 0.58), (0, 0, 0), _WATER),
        *_tap(0, 0.58, -0.33),
    ]
    return piece("bathtub", parts)


def washing_machine() -> SceneObject:
    facing = (math.pi / 2, 0, 0)
    parts = [
        box((0.6, 0.85, 0.56), (0, 0, 0), shade(WHITE, 0.95), solid=True),
        Part("cylinder", (0, 0.42, 0.28), (0.44, 0.03, 0.44), STEEL, facing, solid=False),
        Part("cylinder", (0, 0.42, 0.29), (0.33, 0.03, 0.33), (44, 56, 74), facing, solid=False),
        box((0.54, 0.08, 0.006), (0, 0.73, 0.28), STEEL),
    ]
    return piece("washing_machine", parts)


def side_table(rng: Random) -> SceneObject:
    lamp = [cylinder((0.1, 0.22, 0.1), (0, 0.55, 0), WHITE), cylinder((0.26, 0.2, 0.26), (0, 0.77, 0), LAMPSHADE)]
    return piece("side_table", _table((0.45, 0.55, 0.45), rng.choice(WOODS)) + lamp)
