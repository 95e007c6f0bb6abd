"""Light, loose things that a body can knock over. Each stands on the origin."""

from random import Random

from clawfleet.engine.tasks.geometry import box, cylinder, hull, piece, shade
from clawfleet.engine.tasks.palette import BLACK, FABRICS, LAMPSHADE, STEEL, WHITE
from clawfleet.engine.world.scene import SceneObject


def floor_lamp(rng: Random) -> SceneObject:
    height = rng.uniform(1.15, 1.35)
    parts = [
        hull((0.26, 0.04, 0.26), (0, 0, 0)),
        hull((0.05, height + 0.2, 0.05), (0, 0.04, 0)),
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
        hull((width * 0.85, height, width * 0.85), (0, 0, 0)),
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
