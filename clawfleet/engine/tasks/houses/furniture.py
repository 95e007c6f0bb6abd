"""The furniture of the generated houses. Each piece stands on the origin and faces +z.

First come the six target categories, where a seat is always the first part of its piece. Then comes fixed furniture
that is never a target, and last the light, loose clutter that a body can knock over.
"""

import math
from random import Random

from clawfleet.engine.tasks.houses.geometry import (
    BLACK,
    CABINETS,
    FABRICS,
    LAMPSHADE,
    LEAVES,
    POTS,
    STEEL,
    WHITE,
    WOODS,
    Color,
    box,
    collider,
    cylinder,
    ellipsoid,
    legs,
    piece,
    shade,
)
from clawfleet.engine.world.scene import Part, SceneObject, Vec3

_WATER = (168, 204, 220)
_LANDSCAPES = (((36, 74, 140), (26, 66, 58)), ((58, 112, 168), (150, 124, 70)), ((120, 66, 70), (34, 28, 54)))


def bed(rng: Random, width: float) -> SceneObject:
    length, height = rng.uniform(1.95, 2.1), rng.uniform(0.47, 0.54)
    wood, cover = rng.choice(WOODS), rng.choice(FABRICS)
    head, board = -length / 2, rng.uniform(0.95, 1.15)
    duvet = length - 0.62
    parts = [
        collider((width, height, length), (0, 0, 0)),
        box((width + 0.08, board, 0.07), (0, 0, head - 0.035), wood, solid=True),
        box((width - 0.1, board - height - 0.2, 0.02), (0, height + 0.12, head + 0.01), shade(wood, 1.2)),
        *legs(width, length, 0.1, 0.08, shade(wood, 0.7)),
        box((width, 0.16, length), (0, 0.1, 0), wood),
        box((width - 0.04, height - 0.28, length - 0.03), (0, 0.26, 0), WHITE),
        box((width + 0.02, 0.2, duvet), (0, height - 0.2, length / 2 - duvet / 2 + 0.01), cover),
        box((width + 0.03, 0.2, 0.24), (0, height - 0.188, length / 2 - duvet + 0.1), shade(WHITE, 0.94)),
        box((width + 0.03, 0.22, 0.34), (0, height - 0.212, length / 2 - 0.32), shade(cover, 0.68)),
    ]
    for x in (-width / 4, width / 4) if width > 1.3 else (0.0,):
        base = (x, height - 0.04, head + 0.26)
        parts.append(ellipsoid((0.64, 0.2, 0.42), base, shade(WHITE, 1.04), rotation=(0.3, 0, 0)))
    return piece("bed", parts, category="bed")


def _upholstery(rng: Random, seats: int, seat_width: float) -> list[Part]:
    """Feet, base, arms and back, and for each seat a cushion to sit on and one to lean on."""
    fabric, arm = rng.choice(FABRICS), rng.uniform(0.15, 0.22)
    inner, depth, height = seats * seat_width, rng.uniform(0.86, 0.94), rng.uniform(0.43, 0.48)
    frame, back = shade(fabric, 0.8), -depth / 2
    parts = [
        collider((inner, height, depth - 0.2), (0, 0, 0.1)),
        collider((inner + 2 * arm, 0.84, 0.28), (0, 0, back + 0.14)),
        *legs(inner + 2 * arm - 0.06, depth - 0.06, 0.08, 0.06, WOODS[3]),
        box((inner, height - 0.22, depth - 0.04), (0, 0.08, 0), frame),
        box((inner + 2 * arm, 0.72, 0.17), (0, 0.08, back + 0.085), frame),
    ]
    for x in (-(inner + arm) / 2, (inner + arm) / 2):
        parts.append(box((arm, 0.5, depth - 0.17), (x, 0.08, 0.085), frame, solid=True))
        roll = (arm + 0.03, depth - 0.16, arm + 0.03)
        parts.append(Part("cylinder", (x, 0.57, 0.085), roll, fabric, rotation=(math.pi / 2, 0, 0), solid=False))
    for seat in range(seats):
        x = (seat - (seats - 1) / 2) * seat_width
        parts.append(box((seat_width - 0.03, 0.14, depth - 0.2), (x, height - 0.14, 0.1), shade(fabric, 1.12)))
        parts.append(box((seat_width - 0.04, 0.44, 0.14), (x, height, back + 0.22), fabric, rotation=(-0.2, 0, 0)))
    return parts


def couch(rng: Random, seats: int) -> SceneObject:
    seat_width = rng.uniform(0.58, 0.68)
    parts, accent = _upholstery(rng, seats, seat_width), rng.choice([WHITE, (232, 204, 120), (222, 210, 190)])
    for side in (-1, 1):
        base = (side * (seats * seat_width / 2 - 0.18), 0.44, -0.08)
        parts.append(ellipsoid((0.36, 0.34, 0.15), base, accent, rotation=(-0.35, -side * 0.5, 0)))
    return piece("couch", parts, category="couch")


def armchair(rng: Random) -> SceneObject:
    return piece("armchair", _upholstery(rng, 1, rng.uniform(0.5, 0.56)), category="chair")


def toilet(rng: Random) -> SceneObject:
    height, tank = rng.uniform(0.43, 0.46), rng.uniform(0.36, 0.44)
    china, seat = (250, 250, 248), rng.choice([(232, 232, 228), (232, 232, 228), WOODS[0]])
    parts = [
        collider((0.38, height, 0.52), (0, 0, 0.1)),
        collider((0.42, height + tank, 0.2), (0, 0, -0.26)),
        cylinder((0.25, 0.26, 0.42), (0, 0, 0.03), shade(china, 0.92)),
        box((0.22, height - 0.03, 0.3), (0, 0, -0.18), shade(china, 0.92)),
        ellipsoid((0.38, 0.3, 0.5), (0, height - 0.33, 0.1), china),
        cylinder((0.38, 0.15, 0.5), (0, height - 0.18, 0.1), china),
        cylinder((0.41, 0.03, 0.52), (0, height - 0.03, 0.1), seat),
        cylinder((0.26, 0.004, 0.35), (0, height - 0.002, 0.11), (150, 160, 168)),
        cylinder((0.16, 0.004, 0.21), (0, height, 0.1), (104, 164, 200)),
        Part("cylinder", (0, height + 0.21, -0.145), (0.37, 0.025, 0.44), seat, (math.pi / 2, 0, 0), solid=False),
        box((0.42, tank, 0.18), (0, height - 0.03, -0.26), china),
        box((0.45, 0.035, 0.2), (0, height + tank - 0.03, -0.26), shade(china, 0.95)),
        cylinder((0.06, 0.012, 0.06), (0, height + tank + 0.005, -0.26), shade(STEEL, 0.7)),
    ]
    return piece("toilet", parts, category="toilet")


def chair(rng: Random) -> SceneObject:
    wood, pad = rng.choice([*WOODS, WHITE]), rng.choice(FABRICS)
    width, height = rng.uniform(0.42, 0.46), rng.uniform(0.88, 0.98)
    back = 0.02 - width / 2
    parts = [
        collider((width, 0.46, width), (0, 0, 0)),
        collider((width, height - 0.46, 0.04), (0, 0.46, back)),
        *legs(width, width, 0.4, 0.04, wood),
        box((width, 0.04, width), (0, 0.4, 0), wood),
        box((width - 0.05, 0.025, width - 0.07), (0, 0.44, 0.015), pad),
        *(box((0.04, height - 0.44, 0.04), (x, 0.44, back), wood) for x in (back, -back)),
        box((width - 0.08, 0.12, 0.025), (0, height - 0.13, back), wood),
        box((width - 0.08, 0.06, 0.025), (0, height - 0.3, back), wood),
    ]
    return piece("chair", parts, category="chair", mass=5.0)


def potted_plant(rng: Random, *, loose: bool) -> SceneObject:
    pot, leaf = rng.choice(POTS), rng.choice(LEAVES)
    width, height, stem = rng.uniform(0.3, 0.38), rng.uniform(0.3, 0.4), rng.uniform(0.3, 0.6)
    parts = [
        collider((width * 0.85, height, width * 0.85), (0, 0, 0)),
        cylinder((width * 0.85, height - 0.06, width * 0.85), (0, 0, 0), pot),
        cylinder((width, 0.06, width), (0, height - 0.06, 0), shade(pot, 1.08)),
        cylinder((width - 0.05, 0.004, width - 0.05), (0, height, 0), (58, 42, 30)),
        cylinder((0.03, stem, 0.03), (0, height, 0), (92, 84, 44)),
    ]
    count = rng.randint(10, 13)
    for index in range(count):
        # Leaves spiral up the stem by the golden angle, and the higher ones stand straighter.
        along, bearing = index / (count - 1), index * 2.4
        lean, length = 1.2 - 0.95 * along, rng.uniform(0.3, 0.38)
        reach, rise = length / 2 * math.sin(lean), length / 2 * math.cos(lean)
        sin, cos = math.sin(bearing), math.cos(bearing)
        center = (reach * sin, height + stem * (0.3 + 0.7 * along) + rise, reach * cos)
        color = shade(leaf, rng.uniform(0.8, 1.25))
        parts.append(Part("ellipsoid", center, (0.11, length, 0.09), color, (lean * cos, 0, -lean * sin), solid=False))
    return piece("plant", parts, category="potted_plant", mass=6.0 if loose else None)


def tv(rng: Random, width: float, *, on_foot: bool) -> SceneObject:
    """A flat screen that shows a landscape."""
    height, lift = width * 0.58, 0.08 if on_foot else 0.0
    sky, land = rng.choice(_LANDSCAPES)
    parts = [
        box((width, height, 0.05), (0, lift, 0), BLACK, solid=True),
        box((width - 0.07, height - 0.08, 0.004), (0, lift + 0.045, 0.026), sky),
        box((width - 0.07, height * 0.3, 0.004), (0, lift + 0.045, 0.028), land),
        box((0.05, 0.012, 0.004), (0, lift + 0.015, 0.026), STEEL),
    ]
    if on_foot:
        parts += [box((0.1, 0.06, 0.04), (0, 0.02, 0), BLACK), box((width * 0.42, 0.02, 0.22), (0, 0, 0), BLACK)]
    return piece("tv", parts, category="tv")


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
    parts = [collider((width, 1.66, 0.32), (0, 0, 0)), box((width - 0.02, 1.64, 0.02), (0, 0, -0.15), shade(wood, 0.6))]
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
        collider(size, (0, 0, 0)),
        box((width, 0.04, depth), (0, height - 0.04, 0), wood),
        *legs(width - 0.06, depth - 0.06, height - 0.04, 0.06, shade(wood, 0.8)),
    ]


def coffee_table(rng: Random) -> SceneObject:
    book = box((0.26, 0.03, 0.19), (rng.uniform(-0.2, 0.2), 0.38, 0), rng.choice(FABRICS))
    return piece("coffee_table", [*_table((rng.uniform(0.8, 1.1), 0.38, 0.5), rng.choice(WOODS)), book])


def dining_table(rng: Random, width: float, depth: float) -> SceneObject:
    bowl = [
        cylinder((0.28, 0.05, 0.28), (0, 0.75, 0), WHITE),
        ellipsoid((0.18, 0.1, 0.16), (0, 0.77, 0), (226, 132, 40)),
    ]
    return piece("dining_table", _table((width, 0.75, depth), rng.choice(WOODS)) + bowl)


def desk(rng: Random, depth: float) -> SceneObject:
    """A desk without a monitor, which could be mistaken for a TV."""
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
    sink, hob, ring = 0.55 - width / 2, width / 2 - 0.4, shade(STEEL, 0.6)
    parts = [
        *_cabinet((width, 0.87, 0.6), color, units, 1),
        box((width, 0.03, 0.62), (0, 0.87, 0.01), rng.choice([(84, 84, 90), (216, 210, 198)])),
        box((0.56, 0.006, 0.4), (sink, 0.9, 0.03), STEEL),
        box((0.48, 0.008, 0.32), (sink, 0.9, 0.03), shade(STEEL, 0.65)),
        *_tap(sink, 0.9, -0.22),
        box((0.56, 0.008, 0.48), (hob, 0.9, 0.02), BLACK),
        *(cylinder((0.17, 0.014, 0.17), (hob + x, 0.9, z), ring) for x in (-0.14, 0.14) for z in (-0.1, 0.14)),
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
        collider((length, 0.58, 0.74), (0, 0, 0)),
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


def floor_lamp(rng: Random) -> SceneObject:
    height = rng.uniform(1.15, 1.35)
    parts = [
        collider((0.26, 0.04, 0.26), (0, 0, 0)),
        collider((0.05, height + 0.2, 0.05), (0, 0.04, 0)),
        cylinder((0.3, 0.04, 0.3), (0, 0, 0), BLACK),
        cylinder((0.03, height, 0.03), (0, 0.04, 0), BLACK),
        cylinder((0.34, 0.28, 0.34), (0, height, 0), LAMPSHADE),
    ]
    return piece("lamp", parts, mass=3.0)


def carton(rng: Random) -> SceneObject:
    width, height, depth = rng.uniform(0.3, 0.46), rng.uniform(0.22, 0.4), rng.uniform(0.26, 0.36)
    card = shade((192, 150, 100), rng.uniform(0.88, 1.08))
    tape = box((width + 0.004, 0.08, 0.06), (0, height - 0.078, 0), shade(card, 1.22))
    return piece("box", [box((width, height, depth), (0, 0, 0), card, solid=True), tape], mass=1.5)


def waste_bin(rng: Random) -> SceneObject:
    width, height = rng.uniform(0.22, 0.28), rng.uniform(0.3, 0.42)
    parts = [
        collider((width * 0.85, height, width * 0.85), (0, 0, 0)),
        cylinder((width, height, width), (0, 0, 0), rng.choice([STEEL, (70, 76, 88), (70, 110, 160)])),
        cylinder((width - 0.03, 0.003, width - 0.03), (0, height, 0), BLACK),
    ]
    return piece("bin", parts, mass=1.0)


def laundry_basket(rng: Random) -> SceneObject:
    width, height, wicker = rng.uniform(0.36, 0.44), rng.uniform(0.26, 0.34), (206, 176, 122)
    parts = [
        box((width, height, 0.3), (0, 0, 0), wicker, solid=True),
        box((width + 0.02, 0.03, 0.32), (0, height - 0.028, 0), shade(wicker, 0.75)),
        box((width - 0.08, 0.04, 0.22), (0, height, 0), WHITE),
        box((width - 0.14, 0.04, 0.18), (0, height + 0.04, 0), rng.choice(FABRICS)),
    ]
    return piece("basket", parts, mass=2.0)


def suitcase(rng: Random) -> SceneObject:
    height, color = rng.uniform(0.5, 0.62), rng.choice(FABRICS)
    parts = [
        box((0.42, height, 0.22), (0, 0, 0), color, solid=True),
        box((0.426, height, 0.02), (0, 0.003, 0), BLACK),
        *(box((0.02, 0.22, 0.02), (x, height, -0.07), STEEL) for x in (-0.09, 0.09)),
        box((0.2, 0.03, 0.03), (0, height + 0.22, -0.07), BLACK),
    ]
    return piece("suitcase", parts, mass=4.0)
