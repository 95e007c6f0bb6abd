"""Furniture of the six target categories. Each stands on the origin and faces +z; a seat is its first part."""

import math
from random import Random

from clawfleet.engine.tasks.geometry import blob, box, cylinder, hull, legs, piece, shade
from clawfleet.engine.tasks.palette import BLACK, FABRICS, LEAVES, POTS, STEEL, WHITE, WOODS
from clawfleet.engine.world.scene import Part, SceneObject


def bed(rng: Random, width: float) -> SceneObject:
    length, height = rng.uniform(1.95, 2.1), rng.uniform(0.47, 0.54)
    wood, cover = rng.choice(WOODS), rng.choice(FABRICS)
    head, board = -length / 2, rng.uniform(0.95, 1.15)
    duvet = length - 0.62
    parts = [
        hull((width, height, length), (0, 0, 0)),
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
        parts.append(blob((0.64, 0.2, 0.42), (x, height - 0.04, head + 0.26), shade(WHITE, 1.04), rotation=(0.3, 0, 0)))
    return piece("bed", parts, category="bed")


def _upholstery(rng: Random, seats: int, seat_width: float) -> list[Part]:
    """Feet, base, arms and back, and for each seat a cushion to sit on and one to lean on."""
    fabric, arm = rng.choice(FABRICS), rng.uniform(0.15, 0.22)
    inner, depth, height = seats * seat_width, rng.uniform(0.86, 0.94), rng.uniform(0.43, 0.48)
    frame, back = shade(fabric, 0.8), -depth / 2
    parts = [
        hull((inner, height, depth - 0.2), (0, 0, 0.1)),
        hull((inner + 2 * arm, 0.84, 0.28), (0, 0, back + 0.14)),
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
        parts.append(blob((0.36, 0.34, 0.15), base, accent, rotation=(-0.35, -side * 0.5, 0)))
    return piece("couch", parts, category="couch")


def armchair(rng: Random) -> SceneObject:
    return piece("armchair", _upholstery(rng, 1, rng.uniform(0.5, 0.56)), category="chair")


def toilet(rng: Random) -> SceneObject:
    height, tank = rng.uniform(0.43, 0.46), rng.uniform(0.36, 0.44)
    china, seat = (250, 250, 248), rng.choice([(232, 232, 228), (232, 232, 228), WOODS[0]])
    parts = [
        hull((0.38, height, 0.52), (0, 0, 0.1)),
        hull((0.42, height + tank, 0.2), (0, 0, -0.26)),
        cylinder((0.25, 0.26, 0.42), (0, 0, 0.03), shade(china, 0.92)),
        box((0.22, height - 0.03, 0.3), (0, 0, -0.18), shade(china, 0.92)),
        blob((0.38, 0.3, 0.5), (0, height - 0.33, 0.1), china),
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
        hull((width, 0.46, width), (0, 0, 0)),
        hull((width, height - 0.46, 0.04), (0, 0.46, back)),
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
        hull((width * 0.85, height, width * 0.85), (0, 0, 0)),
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
    sky, land = rng.choice(
        [((36, 74, 140), (26, 66, 58)), ((58, 112, 168), (150, 124, 70)), ((120, 66, 70), (34, 28, 54))]
    )
    parts = [
        box((width, height, 0.05), (0, lift, 0), BLACK, solid=True),
        box((width - 0.07, height - 0.08, 0.004), (0, lift + 0.045, 0.026), sky),
        box((width - 0.07, height * 0.3, 0.004), (0, lift + 0.045, 0.028), land),
        box((0.05, 0.012, 0.004), (0, lift + 0.015, 0.026), STEEL),
    ]
    if on_foot:
        parts += [box((0.1, 0.06, 0.04), (0, 0.02, 0), BLACK), box((width * 0.42, 0.02, 0.22), (0, 0, 0), BLACK)]
    return piece("tv", parts, category="tv")
