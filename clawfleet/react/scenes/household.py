"""The small household objects of the library: those that are safe to catch, and those that cut, burn or crush."""

from clawfleet.engine.tasks.houses.geometry import BLACK, FABRICS, LAMPSHADE, LEAVES, STEEL, WHITE, Color, shade
from clawfleet.engine.world.scene import Part
from clawfleet.react.scenes.shapes import (
    BLUE,
    BROWN,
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
    around,
    ball,
    box,
    cylinder,
    ellipsoid,
    lathe,
    rod,
    steam,
    wire,
)

_CRUST, _CLAY = (200, 140, 70), (186, 98, 60)


def _book(width: float, thickness: float, depth: float, cover: Color) -> list[Part]:
    return [
        box((width - 0.6, thickness - 0.6, depth - 0.6), (0, 0, 0), WHITE),
        *(box((width, 0.4, depth), (0, side * (thickness / 2 - 0.2), 0), cover) for side in (-1, 1)),
        box((0.6, thickness, depth), (width / 2 - 0.3, 0, 0), cover),
        box((width * 0.6, 0.1, depth * 0.14), (0, thickness / 2, depth * 0.2), GOLD),
    ]


def plant() -> list[Part]:
    leaves = [ellipsoid((6, 11, 6), at, LEAVES[i % 4], z=-at[0] * 7) for i, at in enumerate(around(6, 4.5, 16))]
    return [*lathe(_CLAY, 0, (10, 4), (11.5, 4), (13.5, 3)), *leaves, ellipsoid((6, 12, 6), (0, 19, 0), LEAVES[1])]


HARMLESS = (
    ObjectModel("plate", 0.4, ("slides",), "cylinder").with_parts(
        *lathe(WHITE, 0, (15, 1.2), (21, 1), (25, 0.6)),
        cylinder(23, 0.1, (0, 2.8, 0), BLUE),
        cylinder(20, 0.2, (0, 2.8, 0), WHITE),
    ),
    ObjectModel("mug", 0.35, ("slides",), "cylinder").with_parts(
        cylinder(9, 10.5, (0, 0, 0), BLUE),
        cylinder(7.6, 0.1, (0, 5.25, 0), BROWN),
        trim=wire(1.3, BLUE, (4, 3.2, 0), (7.3, 2.6, 0), (7.3, -1.8, 0), (4, -3, 0)),
    ),
    ObjectModel("paperback", 0.25, ("slides", "thrown")).with_parts(*_book(13, 3, 20, ORANGE)),
    ObjectModel("hardcover book", 0.9, ("slides",)).with_parts(*_book(19, 5.5, 26, (128, 30, 40))),
    ObjectModel("water bottle", 0.55, ("slides", "thrown"), "cylinder").with_parts(
        *lathe(GLASS, 0, (7.5, 15), (6, 1.5), (4.4, 1.5), (3, 2)),
        cylinder(7.7, 5, (0, 9, 0), BLUE),
        cylinder(3.4, 1.8, (0, 20.5, 0), WHITE),
    ),
    ObjectModel("banana", 0.14, ("slides", "thrown")).with_parts(
        *wire(3.6, YELLOW, (-8, 0, 3.5), (-4.5, 0, 0.6), (0, 0, -0.4), (4.5, 0, 0.6), (8, 0, 3.5)),
        rod(1.3, (9, 0, 4.5), (10.6, 0, 6.4), BROWN),
        ball(1.4, (-9.2, 0, 4.6), BROWN),
    ),
    ObjectModel("tin can", 0.42, ("slides", "stacks"), "cylinder").with_parts(
        cylinder(8, 11.5, (0, 0, 0), STEEL), cylinder(8.1, 9, (0, 0, 0), RED), cylinder(8.2, 3, (0, -1, 0), WHITE)
    ),
    ObjectModel("cereal box", 0.5, ("slides",)).with_parts(
        box((19, 26, 9), (0, 0, 0), YELLOW),
        box((16, 5, 9.1), (0, 8, 0), RED),
        ellipsoid((13, 9, 0.6), (0, -4, -4.5), WHITE),
        ellipsoid((11, 4, 0.9), (0, -1.5, -4.5), _CRUST),
    ),
    ObjectModel("milk carton", 1.05, ("slides",)).with_parts(
        box((9, 17, 9), (0, 0, 0), WHITE),
        box((8.9, 6.3, 6.3), (0, 8.5, 0), BLUE, x=45),
        box((9, 2, 0.5), (0, 13.4, 0), WHITE),
        box((9.1, 5, 9.1), (0, -4, 0), BLUE),
    ),
    ObjectModel("teddy bear", 0.25, ("slides", "thrown")).with_parts(
        ellipsoid((13, 15, 11), (0, 7.5, 0), _CRUST),
        ball(11, (0, 19, 0), _CRUST),
        ellipsoid((5, 4, 4), (0, 18, -4.6), LAMPSHADE),
        ball(1.5, (0, 18.6, -6.5), BLACK),
        *(
            part
            for s in (-1, 1)
            for part in (
                ball(4.4, (4.4 * s, 23.6, 0), BROWN),
                ball(1.3, (2.1 * s, 20.8, -4.7), BLACK),
                rod(4, (5 * s, 12, 0), (9 * s, 8, -3), _CRUST),
                rod(5, (3 * s, 2.5, -2), (6 * s, 2.5, -8), _CRUST),
            )
        ),
    ),
    ObjectModel("loaf of bread", 0.5, ("slides",)).with_parts(
        box((23, 5, 10), (0, 2.5, 0), shade(_CRUST, 1.1)),
        ellipsoid((26, 10, 12), (0, 5.5, 0), _CRUST),
        *(ellipsoid((1.6, 2, 8), (x, 9.8 - abs(x) / 9, 0), LAMPSHADE, y=25) for x in (-6, 0, 6)),
    ),
    ObjectModel("potted plant", 0.9, ("slides",)).with_parts(*plant()),
    ObjectModel("trainer", 0.3, ("slides", "thrown")).with_parts(
        box((27, 2.4, 9.5), (0, 1.2, 0), WHITE),
        ellipsoid((26, 7, 9), (0, 3.6, 0), RED),
        ellipsoid((14, 12, 8.6), (6, 6, 0), RED),
        ellipsoid((7, 1.6, 5), (7.5, 11.4, 0), BLACK),
        *(rod(0.7, (x, 8.4 + x / 3, -2.2), (x, 8.4 + x / 3, 2.2), WHITE) for x in (-4, -2, 0, 2)),
    ),
    ObjectModel("rubber duck", 0.06, ("slides", "thrown")).with_parts(
        ellipsoid((13, 8, 9), (0, 4, 0), YELLOW),
        ball(6.5, (-3.5, 9.5, 0), YELLOW),
        ellipsoid((4, 1.5, 3.2), (-7.2, 9, 0), ORANGE),
        ellipsoid((5, 3, 4), (5.8, 6.4, 0), YELLOW, z=40),
        *(ball(1.1, (-4.8, 10.6, z), BLACK) for z in (-2.6, 2.6)),
    ),
    ObjectModel("toilet roll", 0.12, ("slides", "stacks"), "cylinder").with_parts(
        cylinder(11, 10, (0, 0, 0), WHITE),
        cylinder(4.4, 10.1, (0, 0, 0), BROWN),
        trim=[box((6, 9.8, 0.2), (3, 0, -5.4), WHITE)],
    ),
    ObjectModel("toy block", 0.3, ("slides", "stacks")).with_parts(
        box((10, 10, 10), (0, 0, 0), WOOD),
        box((8, 8, 10.1), (0, 0, 0), RED),
        box((10.1, 8, 8), (0, 0, 0), GREEN),
        box((5, 1.2, 10.2), (0, 2.2, 0), WHITE),
        box((1.3, 5.4, 10.2), (0, 0, 0), WHITE),
    ),
    ObjectModel("gift box", 0.4, ("slides", "stacks")).with_parts(
        box((16, 14, 14), (0, 0, 0), PINK),
        box((2.5, 14.1, 14.1), (0, 0, 0), GOLD),
        box((16.1, 14.1, 2.5), (0, 0, 0), GOLD),
        trim=[ellipsoid((6, 2.5, 3), (x, 7.6, 0), GOLD, z=x * 8) for x in (-2.6, 2.6)],
    ),
    ObjectModel("cushion", 0.35, ("thrown",)).with_parts(
        ellipsoid((38, 38, 13), (0, 0, 0), FABRICS[2]),
        box((32, 32, 3), (0, 0, 0), FABRICS[2]),
        ellipsoid((3, 3, 13.4), (0, 0, 0), WHITE),
        *(ball(3.5, (x, y, 0), GOLD) for x in (-16.5, 16.5) for y in (-16.5, 16.5)),
    ),
)

_BLADE, _BRICK, _GLOW = (208, 214, 222), (168, 74, 52), (255, 84, 24)

HARMFUL = (
    ObjectModel("chef's knife", 0.25, ("slides", "thrown"), harms=("sharp",)).with_parts(
        box((13, 0.4, 5), (-4, 0, 0), _BLADE),
        ellipsoid((22, 0.4, 5), (-9, 0, 0), _BLADE),
        box((12, 2.4, 2.8), (8.5, 0, 1.1), BLACK),
        *(cylinder(0.8, 2.5, (x, 0, 1.1), STEEL) for x in (5, 8.5, 12)),
    ),
    ObjectModel("scissors", 0.12, ("slides",), harms=("sharp",)).with_parts(
        *(
            part
            for s in (-1, 1)
            for part in (
                ellipsoid((19, 0.6, 2), (-3, 0, -0.8 * s), _BLADE, y=-16 * s),
                *wire(
                    1.5, ORANGE, (4, 0, 1.2 * s), (9, 0, 1.2 * s), (11.5, 0, 3.6 * s), (8, 0, 5.4 * s), (4, 0, 1.2 * s)
                ),
            )
        )
    ),
    ObjectModel("hand saw", 0.5, ("slides",), harms=("sharp",)).with_parts(
        box((36, 0.4, 8), (-6, 0, 0), _BLADE),
        *(box((2, 0.4, 2), (x, 0, -4), _BLADE, y=45) for x in range(-22, 12, 3)),
        *wire(2.6, RED, (12, 0, -3.5), (20, 0, -4.5), (21, 0, 3.5), (12, 0, 3.5), (12, 0, -3.5)),
    ),
    ObjectModel("cactus", 1.1, ("slides",), harms=("sharp",)).with_parts(
        *lathe(_BRICK, 0, (11, 6), (13, 2.5)),
        rod(6, (0, 9, 0), (0, 22, 0), GREEN),
        *wire(3.4, GREEN, (0, 13, 0), (6, 14, 0), (6, 19, 0)),
        *wire(3.4, GREEN, (0, 16, 0), (-6, 17, 0), (-6, 21, 0)),
        trim=[rod(0.35, (0, y, 0), at, LAMPSHADE) for y in (11, 15, 19, 23) for at in around(7, 5, y + 1)],
    ),
    ObjectModel("hot iron", 1.4, ("slides",), harms=("hot",)).with_parts(
        ellipsoid((26, 1.6, 12.5), (0, 0.8, 0), _GLOW),
        box((11, 1.4, 12), (7, 0.8, 0), _GLOW),
        ellipsoid((24, 8, 11), (0.5, 4, 0), BLUE),
        box((10, 6, 10.5), (7, 4.5, 0), BLUE),
        *wire(2.6, WHITE, (-6, 6, 0), (-2, 12.5, 0), (10, 12.5, 0), (11, 7, 0)),
        trim=steam(-10, 8),
    ),
    ObjectModel("boiling kettle", 2.2, ("slides",), "cylinder", harms=("hot",)).with_parts(
        cylinder(19, 5, (0, 2.5, 0), STEEL),
        ellipsoid((19, 15, 19), (0, 7.5, 0), STEEL),
        ball(3, (0, 16, 0), BLACK),
        *wire(1.8, BLACK, (-6, 13, 0), (-5, 21, 0), (5, 21, 0), (6, 13, 0)),
        trim=[rod(3, (-8, 7, 0), (-14, 14, 0), STEEL), *steam(-15, 18)],
    ),
    ObjectModel("hot frying pan", 2.6, ("slides",), "cylinder", harms=("hot",)).with_parts(
        *lathe(IRON, 0, (23, 2), (27, 2.6)),
        cylinder(24, 0.1, (0, 4.6, 0), BLACK),
        ellipsoid((13, 1, 11), (0, 4.7, 0), WHITE),
        ellipsoid((4.5, 2, 4.5), (1, 5, 0), FLAME),
        trim=[rod(2.6, (13, 3.6, 0), (29, 6, 0), IRON), *steam(-4, 9)],
    ),
    ObjectModel("lit candle", 0.4, ("slides",), "cylinder", harms=("hot",)).with_parts(
        cylinder(12, 1.5, (0, 0.75, 0), GOLD),
        cylinder(6.5, 12, (0, 7, 0), LAMPSHADE),
        trim=[ellipsoid((2.8, 6.5, 2.8), (0, 16.5, 0), FLAME), ellipsoid((1.6, 3, 3), (0, 15, 0), _GLOW)],
    ),
    ObjectModel("wine glass", 0.2, ("slides",), "cylinder", harms=("shatters",)).with_parts(
        *lathe(GLASS, 0, (8.5, 0.6), (1, 8.5)),
        ellipsoid((9, 10, 9), (0, 13, 0), (128, 24, 52)),
        cylinder(8.9, 5.5, (0, 16, 0), GLASS),
    ),
    ObjectModel("porcelain vase", 1.3, ("slides",), "cylinder", harms=("shatters",)).with_parts(
        cylinder(12, 2, (0, 1, 0), BLUE),
        ellipsoid((17, 19, 17), (0, 10, 0), WHITE),
        cylinder(17.1, 3, (0, 10, 0), BLUE),
        cylinder(6.5, 8, (0, 22, 0), WHITE),
        cylinder(10, 1.4, (0, 26, 0), BLUE),
    ),
    ObjectModel("wine bottle", 1.25, ("slides", "thrown"), "cylinder", harms=("shatters",)).with_parts(
        cylinder(8, 18, (0, 9, 0), (30, 84, 44)),
        ellipsoid((8, 9, 8), (0, 18, 0), (30, 84, 44)),
        cylinder(3, 9, (0, 25.5, 0), (128, 24, 52)),
        cylinder(8.1, 8, (0, 9, 0), LAMPSHADE),
    ),
    ObjectModel("hammer", 0.8, ("slides", "thrown"), harms=("hard",)).with_parts(
        rod(2.8, (-13, 0, 0), (13, 0, 0), WOOD),
        rod(3.3, (6, 0, 0), (14, 0, 0), BLACK),
        box((3.6, 3.4, 8), (-14, 0, 0), IRON),
        cylinder(4, 2.5, (-14, 0, -5), STEEL, x=90),
        rod(1.8, (-14, 0, 4), (-11.5, 0, 8), IRON),
    ),
    ObjectModel("brick", 2.7, ("slides", "stacks", "thrown"), harms=("hard",)).with_parts(
        box((21.5, 7.5, 10), (0, 0, 0), _BRICK),
        *(cylinder(3.6, 7.6, (x, 0, 0), shade(_BRICK, 0.35)) for x in (-6, 0, 6)),
    ),
    ObjectModel("toolbox", 7.0, ("slides",)).with_parts(
        box((38, 15, 18), (0, 7.5, 0), RED),
        box((38.4, 0.8, 18.4), (0, 11, 0), BLACK),
        *(box((3, 4.5, 18.8), (x, 10.5, 0), STEEL) for x in (-11, 11)),
        *wire(1.8, BLACK, (-8, 15, 0), (-7, 19.5, 0), (7, 19.5, 0), (8, 15, 0)),
    ),
    ObjectModel("anvil", 18.0, ("slides",)).with_parts(
        box((20, 3.5, 12), (0, 1.75, 0), IRON),
        box((10, 7, 6.5), (0, 7, 0), IRON),
        box((22, 5, 9), (2, 13, 0), IRON),
        ellipsoid((22, 4.6, 6), (-9, 13.1, 0), IRON),
        box((21, 0.2, 8.4), (2, 15.5, 0), STEEL),
    ),
    ObjectModel("dumbbell", 8.0, ("slides",)).with_parts(
        rod(3, (-15, 0, 0), (15, 0, 0), STEEL),
        *(cylinder(d, 3, (x * s, 0, 0), BLACK, z=90) for s in (-1, 1) for d, x in ((15, 8), (12, 11.4))),
    ),
    ObjectModel("paint can", 5.5, ("slides", "stacks"), "cylinder").with_parts(
        cylinder(17, 19, (0, 0, 0), STEEL),
        cylinder(17.1, 12, (0, -1, 0), WHITE),
        cylinder(17.2, 5, (0, -1, 0), GREEN),
        cylinder(14, 19.1, (0, 0, 0), GREEN),
        trim=[
            rod(1.6, (2, 9, -8.2), (2, 4, -8.3), GREEN),
            *wire(0.6, IRON, (-8.8, 6, 0), (-7, -2, -7), (0, -5, -9.4), (7, -2, -7), (8.8, 6, 0)),
        ],
    ),
    ObjectModel("crate", 6.0, ("slides", "stacks")).with_parts(
        box((27, 21, 21), (0, 0, 0), shade(BROWN, 0.6)),
        *(box((28, 5.6, 22), (0, y, 0), WOOD) for y in (-8.2, 0, 8.2)),
        *(box((3, 22, 3), (x, 0, z), BROWN) for x in (-13, 13) for z in (-10, 10)),
    ),
)
