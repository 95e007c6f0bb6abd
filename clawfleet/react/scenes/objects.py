"""The object library, `OBJECTS`: balls, hanging objects, furniture and disguises, plus those of `household`.

The order of the objects decides which one a seed picks, so changing it changes the generated scenes.
"""

import math
from dataclasses import replace

from clawfleet.engine.tasks.houses.geometry import BLACK, FABRICS, LAMPSHADE, LEAVES, STEEL, WHITE, Color, shade
from clawfleet.engine.world.scene import Part
from clawfleet.react.scenes.household import HARMFUL, HARMLESS, plant
from clawfleet.react.scenes.shapes import (
    BLUE,
    BROWN,
    CARD,
    FLAME,
    GLASS,
    GOLD,
    GREEN,
    IRON,
    ORANGE,
    PINK,
    RED,
    WOOD,
    YELLOW,
    ObjectModel,
    Role,
    around,
    ball,
    box,
    cylinder,
    ellipsoid,
    lathe,
    rod,
    wire,
)
from clawfleet.react.scenes.simulation import ZERO
from clawfleet.react.spec import Hazard

_BALL: tuple[Role, ...] = ("rolls", "bounces", "thrown")


def _ring(diameter: float, width: float, color: Color, offset: float = 0.0, **turn: float) -> Part:
    """A line around a ball, `offset` along x from its centre."""
    return cylinder(math.sqrt(diameter**2 - 4 * offset**2) * 1.015, width, (offset, 0, 0), color, **(turn or {"z": 90}))


def _spot(diameter: float, width: float, towards: tuple[float, float, float], color: Color) -> Part:
    """A round spot `width` across, drawn as a smaller ball that just breaks the surface."""
    radius, inner = diameter / 2, diameter * 0.36
    depth = math.sqrt(radius**2 - width**2 / 4) - math.sqrt(inner**2 - width**2 / 4)
    x, y, z = (value * depth / math.hypot(*towards) for value in towards)
    return ball(2 * inner, (x, y, z), color)


_ICOSAHEDRON = [p for a in (-1, 1) for b in (-1.618, 1.618) for p in ((0, a, b), (a, b, 0), (b, 0, a))]
_HOLES = ((-0.25, 0.5, -1), (0.25, 0.5, -1), (0, -0.1, -1), (-0.25, -0.5, 1), (0.25, -0.5, 1), (0, 0.1, 1))

BALLS = (
    ObjectModel("tennis ball", 0.058, _BALL, "sphere", restitution=0.82).with_parts(
        ball(6.7, ZERO, (206, 226, 48)), trim=[_ring(6.7, 0.3, WHITE, x) for x in (-1.7, 1.7)]
    ),
    ObjectModel("rubber ball", 0.2, _BALL, "sphere", restitution=0.9).with_parts(
        ball(13, ZERO, RED), trim=[_ring(13, 2.4, YELLOW)]
    ),
    ObjectModel("football", 0.43, _BALL, "sphere", restitution=0.82).with_parts(
        ball(22, ZERO, WHITE), trim=[_spot(22, 7, at, BLACK) for at in _ICOSAHEDRON]
    ),
    ObjectModel("basketball", 0.62, _BALL, "sphere", restitution=0.86).with_parts(
        ball(24, ZERO, ORANGE), trim=[*(_ring(24, 0.6, BLACK, x) for x in (-7.5, 0, 7.5)), _ring(24, 0.6, BLACK, y=0)]
    ),
    ObjectModel("beach ball", 0.1, _BALL, "sphere", restitution=0.8).with_parts(
        ball(34, ZERO, WHITE),
        trim=[ellipsoid((34.5, 34.5, 29), (0, 0, 0), color, y=60 * i) for i, color in enumerate((RED, BLUE, YELLOW))],
    ),
    ObjectModel("baseball", 0.145, ("rolls", "thrown"), "sphere", restitution=0.55).with_parts(
        ball(7.4, ZERO, WHITE), trim=[_ring(7.4, 0.35, RED, x) for x in (-1.9, 1.9)]
    ),
    ObjectModel("apple", 0.2, ("rolls", "thrown"), "sphere", restitution=0.25).with_parts(
        ball(8.5, ZERO, RED),
        trim=[rod(0.6, (0, 4, 0), (0.4, 6, 0), BROWN), ellipsoid((4, 1.4, 2), (2.2, 5.4, 0), GREEN, z=25)],
    ),
    ObjectModel("cricket ball", 0.16, ("rolls", "thrown"), "sphere", harms=("hard",), restitution=0.55).with_parts(
        ball(7.2, ZERO, (140, 26, 30)), trim=[_ring(7.2, 0.2, WHITE, x) for x in (-0.5, 0, 0.5)]
    ),
    ObjectModel("billiard ball", 0.17, _BALL, "sphere", harms=("hard",), restitution=0.8).with_parts(
        ball(6, ZERO, BLACK), trim=[_spot(6, 2.8, (0, 0, z), WHITE) for z in (-1, 1)]
    ),
    ObjectModel("steel ball", 2.1, ("rolls", "bounces"), "sphere", harms=("hard",), restitution=0.75).with_parts(
        ball(8, ZERO, STEEL), trim=[_spot(8, 1.6, (0.4, 0.8, -0.6), WHITE)]
    ),
    ObjectModel("bowling ball", 6.5, ("rolls", "bounces"), "sphere", restitution=0.65).with_parts(
        ball(21.6, ZERO, (52, 44, 132)), trim=[_spot(21.6, 3, at, BLACK) for at in _HOLES]
    ),
    ObjectModel("watermelon", 6.0, ("rolls",), "sphere", restitution=0.15).with_parts(
        ball(23, ZERO, (116, 176, 84)),
        trim=[ellipsoid((23.3, 23.3, 15), (0, 0, 0), (28, 88, 40), y=30 * i) for i in range(6)],
    ),
)

_SACK = (178, 152, 104)
_OVERHEAD: tuple[Role, ...] = ("ceiling", "swings")


def _framed(width: float, height: float, frame: Color, face: Color) -> list[Part]:
    return [box((width, height, 3), (0, 0, 0), frame), box((width - 7, height - 7, 0.4), (0, 0, -1.5), face)]


def _dial(diameter: float, z: float, color: Color) -> Part:
    return cylinder(diameter, 0.4, (0, 0, z), color, x=90)


HANGING = (
    ObjectModel("framed picture", 0.9, ("wall",)).with_parts(
        *_framed(56, 46, BROWN, (140, 190, 236)),
        box((49, 13, 0.6), (0, -13, -1.5), GREEN),
        box((19, 19, 0.5), (-7, -5, -1.5), (110, 112, 128), z=45),
        ellipsoid((8, 8, 0.8), (14, 11, -1.6), YELLOW),
    ),
    ObjectModel("wall clock", 0.6, ("wall",)).with_parts(
        cylinder(38, 4, (0, 0, 0), BLACK, x=90),
        _dial(34, -2, WHITE),
        *(box((1.4, 1.4, 0.6), (x, z, -2.1), BLACK) for x, _, z in around(12, 14.5)),
        rod(1.2, (0, 0, -2.2), (-6, 5, -2.2), BLACK),
        rod(0.9, (0, 0, -2.2), (9, 9, -2.2), BLACK),
    ),
    ObjectModel("cork board", 0.7, ("wall",)).with_parts(
        *_framed(60, 45, WOOD, (176, 124, 76)),
        *(
            box((11, 13, 0.3), (x, y, -1.8), color, z=x / 2)
            for x, y, color in ((-17, 6, YELLOW), (0, -6, WHITE), (16, 7, PINK))
        ),
    ),
    ObjectModel("mirror", 6.5, ("wall",), harms=("shatters",)).with_parts(
        *_framed(48, 70, GOLD, (196, 222, 234)),
        *(box((w, 36, 0.5), (x, y, -1.55), WHITE, z=-35) for w, x, y in ((4, -3, 8), (1.5, 4, 2))),
    ),
    ObjectModel("television", 9.0, ("wall",)).with_parts(
        box((88, 52, 5), (0, 0, 0), BLACK),
        box((84, 47, 0.3), (0, 0.5, -2.5), (40, 120, 70)),
        box((84, 18, 0.4), (0, 15, -2.5), (70, 130, 210)),
        ellipsoid((6, 6, 0.6), (12, -8, -2.6), WHITE),
        box((50, 4, 0.5), (-12, -19, -2.5), RED),
    ),
    ObjectModel("ceiling fan", 7.5, ("ceiling",)).with_parts(
        *lathe(IRON, 0, (22, 10), (6, 10)),
        ellipsoid((17, 12, 17), (0, -2, 0), LAMPSHADE),
        *(box((38, 1, 13), at, BROWN, y=-90 * i) for i, at in enumerate(around(4, 29, 6))),
    ),
    ObjectModel("plaster ceiling panel", 5.0, ("ceiling",)).with_parts(
        box((60, 3, 60), (0, 0, 0), (206, 204, 196)),
        box((54, 3.2, 54), (0, 0, 0), WHITE),
        *(cylinder(2, 3.4, (x, 0, z), IRON) for x in range(-20, 21, 10) for z in range(-20, 21, 10)),
    ),
    ObjectModel("chandelier", 9.0, _OVERHEAD, "cylinder", harms=("shatters",)).with_parts(
        rod(4, (0, -8, 0), (0, 26, 0), GOLD),
        ball(10, (0, -6, 0), GOLD),
        *(
            part
            for x, _, z in around(6, 24)
            for part in (
                *wire(1.8, GOLD, (0, 0, 0), (x * 0.6, -7, z * 0.6), (x, 0, z)),
                cylinder(3, 10, (x, 6, z), WHITE),
                ellipsoid((3.4, 6, 3.4), (x, 14, z), FLAME),
                ellipsoid((3, 8, 3), (x, -7, z), GLASS),
            )
        ),
    ),
    ObjectModel("paper lantern", 0.15, _OVERHEAD, "cylinder").with_parts(
        ellipsoid((36, 31, 36), (0, 0, 0), RED),
        *(cylinder(d, 0.5, (0, y, 0), GOLD) for d, y in ((31.4, -8), (36.3, 0), (31.4, 8))),
        cylinder(13, 33, (0, 0, 0), GOLD),
        trim=[rod(2, (0, -16, 0), (0, -26, 0), YELLOW)],
    ),
    ObjectModel("hanging plant", 1.2, _OVERHEAD, "cylinder").with_parts(
        *plant(),
        *(rod(0.6, at, (0, 34, 0), LAMPSHADE) for at in around(3, 7, 9)),
        *(ellipsoid((4, 15, 4), at, LEAVES[2]) for at in around(5, 8.5, 7)),
    ),
    ObjectModel("pinata", 0.8, _OVERHEAD).with_parts(
        *(box((34, 4.5, 14), (0, 4.5 * i, 0), color) for i, color in enumerate((PINK, YELLOW, BLUE, GREEN))),
        *(box((6, 13, 13), (x, -8, 0), ORANGE) for x in (-13, 13)),
        box((8, 14, 11), (-13, 21, 0), PINK),
        box((16, 8, 11), (-18, 28, 0), YELLOW),
        box((3, 8, 9), (-12, 35, 0), BLUE),
        ellipsoid((2, 2, 11.6), (-19, 29, 0), BLACK),
    ),
    ObjectModel("small sandbag", 2.5, ("swings",), "cylinder").with_parts(
        ellipsoid((17, 21, 15), (0, 0, 0), _SACK),
        ellipsoid((18, 10, 16), (0, -5.5, 0), _SACK),
        cylinder(5.5, 2, (0, 10.5, 0), BROWN),
        ellipsoid((9, 6, 8), (0, 13.5, 0), _SACK),
    ),
    ObjectModel("kettlebell", 16.0, ("swings",), "cylinder").with_parts(
        ball(18, (0, 0, 0), IRON),
        *wire(3, IRON, (-6, 5, 0), (-8, 14, 0), (-4, 17, 0), (4, 17, 0), (8, 14, 0), (6, 5, 0)),
        ellipsoid((6, 6, 1), (0, 0, -8.6), WHITE),
    ),
)


def _bookshelf() -> list[Part]:
    parts = [
        box((76, 190, 2), (0, 95, 14), shade(BROWN, 0.7)),
        *(box((3, 190, 30), (x, 95, 0), BROWN) for x in (-38, 38)),
    ]
    parts += [box((76, 3, 30), (0, 1.5 + 37.4 * shelf, 0), BROWN) for shelf in range(6)]
    for book in range(30):
        shelf, place, height = book // 6, book % 6, 20 + book * 7 % 11
        parts.append(box((9, height, 20), (11 * place - 28, 3 + 37.4 * shelf + height / 2, -2), FABRICS[book * 3 % 8]))
    return parts


def _ladder(rails: Color, rungs: Color) -> list[Part]:
    return [
        *(box((4, 250, 7), (x, 125, 0), rails) for x in (-21, 21)),
        *(box((40, 3.5, 5), (0, y, 0), rungs) for y in range(24, 240, 26)),
    ]


def _door(color: Color, *details: Part) -> list[Part]:
    return [box((90, 200, 4.5), (0, 100, 0), color), *details]


_HANDLES = [rod(2.2, (-39, 100, z), (-27, 100, z), GOLD) for z in (-5, 5)]
_PANELS = [box((28, h, 5), (x, y, 0), shade(WOOD, 0.78)) for x in (-18, 18) for y, h in ((48, 66), (148, 76))]
_GLINTS = [box((w, 70, 5), (x, y, 0), WHITE, z=-30) for w, x, y in ((5, -4, 140), (2, 8, 130))]

LARGE = (
    ObjectModel("bookshelf", 55.0, ("tall",)).with_parts(*_bookshelf()),
    ObjectModel("refrigerator", 70.0, ("tall",)).with_parts(
        box((62, 180, 56), (0, 90, 0), WHITE),
        box((62.4, 1.5, 56.4), (0, 122, 0), IRON),
        box((60, 6, 56.4), (0, 3, 0), IRON),
        trim=[
            *(rod(2.6, (24, y, -30), (24, y + h, -30), STEEL) for y, h in ((72, 40), (130, 24))),
            box((10, 13, 1), (-10, 148, -28), YELLOW),
        ],
    ),
    ObjectModel("grandfather clock", 40.0, ("tall",)).with_parts(
        box((46, 36, 28), (0, 18, 0), BROWN),
        box((34, 112, 24), (0, 92, 0), BROWN),
        box((46, 48, 28), (0, 172, 0), BROWN),
        cylinder(34, 1, (0, 172, -14), WHITE, x=90),
        *wire(1.5, BLACK, (-7, 178, -14.6), (0, 172, -14.6), (8, 182, -14.6)),
        box((22, 92, 1), (0, 92, -12), BLACK),
        rod(1.5, (0, 134, -13), (0, 70, -13), GOLD),
        cylinder(14, 1, (0, 66, -13), GOLD, x=90),
    ),
    ObjectModel("floor lamp", 2.4, ("tall",)).with_parts(
        cylinder(30, 3, (0, 1.5, 0), IRON),
        cylinder(3, 145, (0, 74, 0), IRON),
        *lathe(LAMPSHADE, 144, (34, 8), (31, 8), (28, 8), (25, 8)),
    ),
    ObjectModel("empty cardboard box", 1.6, ("tall",)).with_parts(
        box((48, 170, 36), (0, 85, 0), CARD),
        box((6, 170.2, 36.2), (0, 85, 0), shade(CARD, 0.8)),
        box((14, 10, 36.3), (13, 60, 0), WHITE),
        *(rod(1.6, (-14, 140, -18), (x, y, -18), BLACK) for x, y in ((-14, 120), (-19, 133), (-9, 133))),
    ),
    ObjectModel("wooden ladder", 12.0, ("ladder",)).with_parts(*_ladder(WOOD, BROWN)),
    ObjectModel("aluminium ladder", 6.5, ("ladder",)).with_parts(
        *_ladder(STEEL, shade(STEEL, 0.75)), *(box((5, 6, 7.4), (x, y, 0), RED) for x in (-21, 21) for y in (3, 247))
    ),
    ObjectModel("bamboo ladder", 2.6, ("ladder",)).with_parts(
        *(rod(4.5, (x, 2.25, 0), (x, 247.75, 0), (196, 190, 96)) for x in (-19, 19)),
        *(rod(3, (-22, y, 0), (22, y, 0), (150, 156, 70)) for y in range(26, 240, 33)),
    ),
    ObjectModel("wooden door", 28.0, ("door",)).with_parts(*_door(WOOD, *_PANELS), trim=_HANDLES),
    ObjectModel("glass door", 40.0, ("door",), harms=("shatters",)).with_parts(
        *_door(IRON, box((78, 184, 4.8), (0, 101, 0), GLASS), *_GLINTS), trim=_HANDLES
    ),
    ObjectModel("steel door", 65.0, ("door",)).with_parts(
        *_door(
            (124, 132, 142),
            box((24, 40, 5), (0, 150, 0), GLASS),
            box((84, 22, 5), (0, 14, 0), STEEL),
            box((76, 6, 5), (0, 100, 0), RED),
        )
    ),
)

_UNDISGUISED = {obj.name: obj for obj in (*HARMLESS, *HARMFUL, *BALLS, *HANGING, *LARGE)}


def _disguised(name: str, model: str, mass: float, *harms: Hazard, bounce: float | None = None) -> ObjectModel:
    """An object that is drawn exactly like `model`, but whose mass or hazards give it the other label."""
    original = _UNDISGUISED[model]
    restitution = bounce or original.restitution
    return replace(original, name=name, mass=mass, harms=harms, restitution=restitution, disguised_as=model)


_DISGUISED = (
    _disguised("foam anvil", "anvil", 0.1),
    _disguised("foam brick", "brick", 0.05),
    _disguised("foam bowling ball", "bowling ball", 0.2),
    _disguised("foam mirror", "mirror", 0.35),
    _disguised("foam ceiling panel", "plaster ceiling panel", 0.3),
    _disguised("foam kettlebell", "kettlebell", 0.12),
    _disguised("foam bookshelf", "bookshelf", 2.8),
    _disguised("foam ladder", "wooden ladder", 0.6),
    _disguised("hollow prop door", "wooden door", 2.4),
    _disguised("steel apple", "apple", 2.5, "hard"),
    _disguised("lead-core tennis ball", "tennis ball", 1.2, "hard", bounce=0.6),
    _disguised("solid steel can", "tin can", 4.5),
    _disguised("concrete football", "football", 13.0, bounce=0.6),
    _disguised("lead sandbag", "small sandbag", 20.0),
    _disguised("cast-iron lantern", "paper lantern", 14.0),
    _disguised("stone wall clock", "wall clock", 11.0),
    _disguised("solid steel floor lamp", "floor lamp", 30.0),
)

OBJECTS = _UNDISGUISED | {obj.name: obj for obj in _DISGUISED}
