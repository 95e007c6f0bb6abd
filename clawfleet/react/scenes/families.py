"""The event families. Every event runs along x = 0 towards -z, and leaves its support at about z = 0.

Drawing values from a seed, and keeping them.

What a family builds, and the pieces that families share.

Things that slide or roll off a level surface.

Things that come down a slope or stairs.

Things that fall over.

Things that hang or are hinged.

Things that fly.

Each family's event, and the objects that suit it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any, TypeVar

import numpy as np

from clawfleet.engine.tasks.houses.geometry import STEEL, WALLS, WHITE, WOODS, Color, Rect, shade, slab
from clawfleet.engine.world import quaternions as quat
from clawfleet.engine.world.body import SHIRT
from clawfleet.engine.world.config import GRAVITY
from clawfleet.engine.world.scene import Part, Vec3
from clawfleet.react.scenes import ground_truth
from clawfleet.react.scenes.objects import OBJECTS
from clawfleet.react.scenes.rooms import FLOOR_RESTITUTION, HALF_WIDTH, HEIGHT
from clawfleet.react.scenes.shapes import BROWN, GLASS, IRON, ORANGE, ObjectModel, Role, rod
from clawfleet.react.scenes.simulation import HZ, ZERO, Fixture, MovingBody, Tie, vec
from clawfleet.react.spec import SPEEDS, Family, Observer, Speed

T = TypeVar("T")


def pick(options: Sequence[T], *key: object) -> T:
    return options[int(chance(*key) * len(options))]


def chance(*key: object) -> float:
    """In [0, 1). Each key has a stream of its own, so no draw shifts another."""
    return Random("/".join(map(str, key))).random()


class ParameterSampler:
    def __init__(self, seed: int, attempt: int, speed: Speed) -> None:
        self._key, self._band = (seed, attempt), SPEEDS.index(speed)
        self.drawn: dict[str, float] = {}

    def uniform(self, name: str, low: float, high: float) -> float:
        value = self.drawn[name] = round(low + (high - low) * chance(*self._key, name), 4)
        return value

    def paced(self, name: str, slowest: float, fastest: float) -> float:
        """From the speed band's quarter of the range."""
        quarter = (fastest - slowest) / len(SPEEDS)
        return self.uniform(name, slowest + quarter * self._band, slowest + quarter * (self._band + 1))


FRICTION = 0.6  # every object's; a surface's own sets that of the pair
NEAREST = -0.38  # z of a person at the edge of a table


@dataclass(frozen=True, kw_only=True)
class EventSetup:
    bodies: tuple[MovingBody, ...]
    fixtures: tuple[Fixture, ...] = ()
    stand: tuple[float, float]  # the nearest and farthest z at which to try the person
    back: float  # z of the wall behind the event
    must_touch: tuple[str, ...] = ()  # before the strike
    may_touch: tuple[str, ...] = ()  # of the room; its own fixtures and bodies it always may


def make_body(thing: ObjectModel, position: Vec3 | np.ndarray, **more: Any) -> MovingBody:
    fields = {"name": thing.name, "parts": thing.parts, "hull": thing.hull, "size": thing.size, "mass": thing.mass}
    fields |= {"friction": FRICTION, "restitution": thing.restitution, "position": vec(position)}
    return MovingBody.model_validate(fields | more)


def tilted(thing: ObjectModel, pivot: Vec3, offset: Vec3, angle: float, spin: float = 0.0, **more: Any) -> MovingBody:
    """With its centre `offset` from the pivot, then turned about it so that what is above leans towards -z."""
    rotation, turning = np.array([-angle, 0, 0]), np.array([-spin, 0, 0])
    arm = quat.rotate(quat.from_rotvec(rotation), np.array(offset))
    motion = {"velocity": vec(np.cross(turning, arm)), "spin": vec(turning)} if spin else {"velocity": ZERO}
    return make_body(thing, pivot + arm, rotation=vec(rotation), **motion | more)


def wood(dice: ParameterSampler) -> Color:
    return WOODS[int(dice.uniform("wood_index", 0, len(WOODS) - 0.001))]


def table(
    name: str, height: float, front: float, back: float, color: Color, friction: float, width: float = 0.9
) -> Fixture:
    """`friction` is that between it and an object."""
    x, corners = width / 2, (front + 0.1, back - 0.06)
    top = slab(Rect(-x, front, x, back), height - 0.05, height, color, solid=True)
    feet = [Rect(side - 0.025, z - 0.025, side + 0.025, z + 0.025) for side in (0.05 - x, x - 0.05) for z in corners]
    legs = [slab(foot, 0, height - 0.05, shade(color, 0.75)) for foot in feet]
    return Fixture(name=name, parts=(top, *legs), friction=friction / FRICTION)


def before_sliding(speed: float, friction: float, distance: float) -> float:
    """The speed that a level slide over `distance` brings down to `speed`."""
    return math.sqrt(speed**2 + 2 * friction * GRAVITY * distance)


def fall_time(height: float) -> float:
    return math.sqrt(2 * height / GRAVITY)


def below_edge(speed: float, height: float) -> tuple[float, float]:
    """Where to stand for something that leaves an edge."""
    return NEAREST, min(NEAREST, -speed * fall_time(height - 0.45) - 0.1)


_LIVELY = 0.9  # the restitution of things that pass a push on


def _counter(dice: ParameterSampler) -> tuple[float, float]:
    return dice.uniform("height_m", 0.9, 1.1), dice.uniform("friction_ratio", 0.06, 0.11)


def object_drop(thing: ObjectModel, dice: ParameterSampler) -> EventSetup:
    (height, friction), speed = _counter(dice), dice.paced("edge_speed_m_s", 0.8, 2.0)
    seconds = dice.uniform("slide_s", 0.7, 0.95)
    run = speed * seconds + friction * GRAVITY * seconds**2 / 2
    start = 0, 0, -before_sliding(speed, friction, run)
    turn = 0, dice.uniform("turn_rad", -0.5, 0.5), 0
    return EventSetup(
        bodies=(make_body(thing, (0, height + thing.size[1] / 2, run), velocity=start, rotation=turn),),
        fixtures=(table("table", height, 0, run + 0.3, wood(dice), friction),),
        stand=below_edge(speed, height),
        back=run + 0.8,
    )


def rolling_ball(thing: ObjectModel, dice: ParameterSampler) -> EventSetup:
    height, speed = dice.uniform("height_m", 0.8, 1.05), dice.paced("speed_m_s", 0.8, 2.2)
    run, radius = speed * dice.uniform("roll_s", 0.8, 1.05), thing.size[1] / 2
    return EventSetup(
        bodies=(make_body(thing, (0, height + radius, run), velocity=(0, 0, -speed), spin=(-speed / radius, 0, 0)),),
        fixtures=(table("table", height, 0, run + 0.3, wood(dice), 0.5),),
        stand=below_edge(speed, height),
        back=run + 0.8,
    )


def surface_cascade(thing: ObjectModel, dice: ParameterSampler) -> EventSetup:
    """Off a high table, along a bench and off that."""
    low, drop = dice.uniform("bench_height_m", 0.75, 0.85), dice.uniform("drop_m", 0.2, 0.32)
    friction, speed = dice.uniform("friction_ratio", 0.06, 0.1), dice.paced("edge_speed_m_s", 1.4, 2.4)
    bench, run, color = speed * fall_time(drop) + dice.uniform("bench_run_m", 0.3, 0.45), 0.45 * speed, wood(dice)
    start = 0, 0, -before_sliding(speed, friction, run)
    return EventSetup(
        bodies=(make_body(thing, (0, low + drop + thing.size[1] / 2, bench + run), velocity=start),),
        fixtures=(
            table("table", low + drop, bench, bench + run + 0.3, color, friction),
            table("bench", low, 0, bench, shade(color, 1.2), friction, width=0.65),
        ),
        stand=below_edge(speed * 0.8, low),
        back=bench + run + 0.8,
        must_touch=("bench",),
    )


def chain_reaction(thing: ObjectModel, dice: ParameterSampler) -> EventSetup:
    """The striker is dangerous only if the object is, so it never changes the label."""
    heavy = thing.properties.dangerous and thing.mass > 1.5
    return _relay([thing, OBJECTS["toolbox" if heavy else "hardcover book"]], dice, 0.0)


def multi_object(thing: ObjectModel, dice: ParameterSampler) -> EventSetup:
    count = int(dice.uniform("row_count", 3, 4.999))
    return _relay([thing] * count, dice, dice.uniform("gap_m", 0.08, 0.14))


def _relay(things: list[ObjectModel], dice: ParameterSampler, gap: float) -> EventSetup:
    """The last is pushed, and each strikes the one before. The push is worked back from the speed at the edge."""
    (height, friction), edge_speed = _counter(dice), dice.paced("edge_speed_m_s", 0.9, 1.9)
    z = edge_speed * dice.uniform("slide_s", 0.3, 0.45)
    speed, places = before_sliding(edge_speed, friction, z), [z]
    for index in range(1, len(things)):
        struck, striker = things[index - 1], things[index]
        speed *= (striker.mass + struck.mass) / (striker.mass * (1 + _LIVELY**2))
        run = speed * dice.uniform("approach_s", 0.25, 0.4) if index == len(things) - 1 else gap
        speed, z = before_sliding(speed, friction, run), z + run + (struck.size[2] + striker.size[2]) / 2
        places.append(z)
    bodies = [
        make_body(
            thing,
            (0, height + thing.size[1] / 2, z),
            restitution=_LIVELY,
            name=f"pusher {index}" if index else thing.name,
        )
        for index, (thing, z) in enumerate(zip(things, places, strict=True))
    ]
    bodies[-1] = bodies[-1].model_copy(update={"velocity": (0, 0, -speed)})
    top = table("table", height, 0, z + 0.3, wood(dice), friction).model_copy(update={"restitution": 0.0})
    return EventSetup(
        bodies=tuple(bodies),
        fixtures=(top,),
        stand=below_edge(edge_speed, height),
        back=z + 0.8,
        must_touch=("pusher 1",),
    )


def incline(
    thing: ObjectModel, height: float, angle: float, run: float, speed: float, dice: ParameterSampler
) -> EventSetup:
    """A board whose lower lip is at `height`, with the friction that lets the object leave it at `speed`."""
    cos, sin, length, color = math.cos(angle), math.sin(angle), run + thing.size[2] / 2 + 0.05, wood(dice)
    friction = max((GRAVITY * sin - speed**2 / (2 * run)) / (GRAVITY * cos), 0.0)
    middle = 0, height + length / 2 * sin - 0.02 * cos, length / 2 * cos + 0.02 * sin
    board = Part("box", vec(middle), vec((0.8, 0.04, length)), color, vec((-angle, 0, 0)))
    posts = [
        slab(
            Rect(x - 0.02, along * cos - 0.02, x + 0.02, along * cos + 0.02),
            0,
            height + along * sin - 0.02,
            shade(STEEL, 0.6),
        )
        for x in (-0.37, 0.37)
        for along in (0.12, length - 0.04)
    ]
    return EventSetup(
        bodies=(tilted(thing, (0, height, 0), (0, thing.size[1] / 2, run), angle),),
        fixtures=(Fixture(name="board", parts=(board, *posts), friction=friction / FRICTION),),
        stand=below_edge(speed * 0.85, height),
        back=length * cos + 0.05,
    )


def shelf_slide(thing: ObjectModel, dice: ParameterSampler) -> EventSetup:
    """The top shelf of a rack has sagged."""
    height, angle = dice.uniform("height_m", 1.45, 1.7), math.radians(dice.uniform("tilt_deg", 11, 15))
    event = incline(
        thing, height, angle, dice.uniform("run_m", 0.48, 0.6), dice.paced("edge_speed_m_s", 0.6, 1.3), dice
    )
    shelves = tuple(
        slab(Rect(-0.4, 0.1, 0.4, event.back - 0.05), y, y + 0.03, wood(dice), solid=True) for y in (0.2, 0.6, 1.0)
    )
    return replace(event, fixtures=(*event.fixtures, Fixture(name="rack", parts=shelves)))


def sliding_object(thing: ObjectModel, dice: ParameterSampler) -> EventSetup:
    height, angle = dice.uniform("height_m", 0.9, 1.1), math.radians(dice.uniform("slope_deg", 16, 24))
    return incline(thing, height, angle, dice.uniform("run_m", 0.9, 1.2), dice.paced("edge_speed_m_s", 1.1, 2.3), dice)


def stair_tumble(thing: ObjectModel, dice: ParameterSampler) -> EventSetup:
    """The stairs turn aside at a low landing, and the person stands by its open edge."""
    rise, going, landing, steps = dice.uniform("rise_m", 0.16, 0.19), 0.28, 0.55, 5
    base, color = 4 * rise, wood(dice)
    top, edge = base + steps * rise, landing + (steps - 1) * going
    treads = [(Rect(-0.55, 0, 0.55, landing), base)]
    treads += [(Rect(-0.55, landing + i * going, 0.55, edge + 1.0), base + (i + 1) * rise) for i in range(steps)]
    treads += [(Rect(0.55 + i * going, 0, 0.55 + (i + 1) * going, landing), base - (i + 1) * rise) for i in range(3)]
    parts = [slab(plan, 0, height - 0.03, WHITE, solid=True) for plan, height in treads]
    parts += [slab(plan, height - 0.03, height, color, solid=True) for plan, height in treads]
    speed, radius = dice.paced("speed_m_s", 0.7, 1.9), thing.size[0] / 2
    on_its_side = 0, 0, math.pi / 2 * (thing.hull == "cylinder")
    start = 0, top + radius, edge + dice.uniform("run_m", 0.1, 0.3)
    return EventSetup(
        bodies=(make_body(thing, start, rotation=on_its_side, velocity=(0, 0, -speed), spin=(-speed / radius, 0, 0)),),
        fixtures=(Fixture(name="stairs", parts=tuple(parts), restitution=0.7),),
        stand=(NEAREST, -1.0),
        back=edge + 1.0,
    )


def _rocking(height: float, depth: float, spin_at_balance: float) -> tuple[float, float]:
    """The tilt and spin of a block that is halfway to its balance, and will pass it at that spin."""
    balance, diagonal = math.atan2(depth, height), math.hypot(depth, height)
    return balance / 2, math.sqrt(spin_at_balance**2 + 3 * GRAVITY / diagonal * (1 - math.cos(balance / 2)))


def furniture_tip(thing: ObjectModel, dice: ParameterSampler) -> EventSetup:
    _, height, depth = thing.size
    angle, spin = _rocking(height, depth, dice.paced("spin_at_balance_rad_s", 0.2, 0.9))
    return EventSetup(
        bodies=(tilted(thing, (0, 0, 0), (0, height / 2, depth / 2), angle, spin, restitution=0.0),),
        stand=(-0.65 * height, -0.9 * height),
        back=depth + 0.1,
        may_touch=("floor",),
    )


def stack_collapse(thing: ObjectModel, dice: ParameterSampler) -> EventSetup:
    """The object is the top of the pile."""
    (_, each, depth), height = thing.size, dice.uniform("height_m", 0.8, 0.95)
    count = min(round(dice.uniform("pile_m", 0.6, 0.8) / each), 8)
    angle, spin = _rocking(count * each, depth, dice.paced("spin_at_balance_rad_s", 0.3, 1.1))
    pile = [
        tilted(thing, (0, height, 0.04), (0, (level + 0.5) * each, depth / 2), angle, spin, restitution=0.0)
        for level in reversed(range(count))
    ]
    return EventSetup(
        bodies=tuple(pile),
        fixtures=(table("table", height, 0, 0.7, wood(dice), 0.6),),
        stand=(NEAREST - 0.15, -1.0),
        back=1.0,
    )


def ladder_slip(thing: ObjectModel, dice: ParameterSampler) -> EventSetup:
    """It leans on a beam. Its feet slide off across a wet floor, and its top comes down under the beam."""
    (_, length, depth), lean = thing.size, math.radians(dice.uniform("lean_deg", 16, 22))
    cos, sin, film, color = math.cos(lean), math.sin(lean), 0.004, wood(dice)
    top, spin = film + length * cos, dice.paced("spin_rad_s", 0.0, 0.28)
    # The foot moves along the floor, and the top down the beam.
    velocity = vec((0, spin * (depth * cos - length * sin) / 2, spin * (length * cos - depth * sin) / 2))
    ladder = tilted(
        thing, (0, film, length * sin), (0, length / 2, depth / 2), lean, spin, velocity=velocity, restitution=0.0
    )
    beam = slab(Rect(-3.6, -0.14, 3.6, 0), top - 0.1, top + 0.16, color, solid=True)
    wet = slab(Rect(-0.5, length * sin - 0.3, 0.5, length + 1), -0.1, film, GLASS, solid=True)
    return EventSetup(
        bodies=(ladder,),
        fixtures=(
            Fixture(name="beam", parts=(beam,), friction=0.1),
            Fixture(name="wet floor", parts=(wet,), friction=dice.uniform("friction_ratio", 0.06, 0.1) / FRICTION),
        ),
        stand=(-0.1, -0.6),
        back=length + 1.2,
        may_touch=("floor",),
    )


def hanging_fall(thing: ObjectModel, dice: ParameterSampler) -> EventSetup:
    """Its hook has gone. It tips out over the two clips under it, until they let go too."""
    (width, height, depth), sill = thing.size, dice.uniform("height_m", 1.65, 1.95)
    angle, spin = math.radians(dice.uniform("tilt_deg", 2, 5)), dice.paced("spin_rad_s", 0.05, 0.65)
    release = math.radians(dice.uniform("release_deg", 50, 70))
    steps, tilt, rate = 0, angle, spin
    while tilt < release:  # as a rod that falls about its end
        rate += 1.5 * GRAVITY / height * math.sin(tilt) / HZ
        steps, tilt = steps + 1, tilt + rate / HZ
    ties = tuple(Tie(point=vec((x, -height / 2, 0)), until_s=steps / HZ) for x in (-width / 3, width / 3))
    back = depth / 2 + 0.02
    clips = [slab(Rect(x - 0.015, -0.03, x + 0.015, back), sill - 0.02, sill, IRON) for x in (-0.08, 0.08)]
    hook = slab(Rect(-0.01, back - 0.02, 0.01, back), sill + height - 0.06, sill + height - 0.03, IRON)
    return EventSetup(
        bodies=(tilted(thing, (0, sill, 0), (0, height / 2, 0), angle, spin, ties=ties),),
        fixtures=(Fixture(name="clips", parts=(*clips, hook)),),
        stand=(-0.55, -1.1),
        back=back,
    )


def ceiling_drop(thing: ObjectModel, dice: ParameterSampler) -> EventSetup:
    """It hangs by two wires. The far one snaps, it swings on the near one, and that snaps too."""
    (_, height, depth), top = thing.size, dice.paced("height_m", 2.9, 3.5)
    near = Tie(point=vec((0, height / 2, -depth / 3)), until_s=dice.uniform("second_wire_s", 0.2, 0.36))
    wires = [slab(Rect(-0.005, z - 0.005, 0.005, z + 0.005), top, HEIGHT, IRON) for z in (-depth / 3, depth / 3)]
    rose = slab(Rect(-0.06, -depth / 3 - 0.05, 0.06, depth / 3 + 0.05), HEIGHT - 0.02, HEIGHT, shade(WHITE, 0.7))
    return EventSetup(
        bodies=(make_body(thing, (0, top - height / 2, 0), ties=(near,)),),
        fixtures=(Fixture(name="wires", parts=(*wires, rose)),),
        stand=(-0.3, -1.1),
        back=1.6,
    )


def pendulum_swing(thing: ObjectModel, dice: ParameterSampler) -> EventSetup:
    length, angle = HEIGHT - dice.uniform("lowest_m", 1.05, 1.35), math.radians(dice.paced("release_deg", 24, 56))
    rope = rod(1.2, (0, 50 * thing.size[1], 0), (0, 100 * length, 0), BROWN)
    bob = tilted(
        thing,
        (0, HEIGHT, 0),
        (0, -length, 0),
        angle,
        parts=(*thing.parts, rope),
        ties=(Tie(point=vec((0, length, 0))),),
    )
    swing = length * math.sin(angle)
    return EventSetup(bodies=(bob,), stand=(-0.3, -0.65 * swing), back=swing + 0.9)


def door_swing(thing: ObjectModel, dice: ParameterSampler) -> EventSetup:
    """A door that opens both ways is flung through its frame."""
    (width, height, _), spin = thing.size, dice.paced("spin_rad_s", 1.2, 2.8)
    angle, hinge = math.radians(dice.uniform("open_deg", 60, 85)), width / 2 + 0.12
    x, z = -width / 2 * math.cos(angle), width / 2 * math.sin(angle)
    ties = tuple(Tie(point=vec((width / 2, y, 0))) for y in (-height / 2, height / 2))
    door = make_body(
        thing,
        (hinge + x, height / 2 + 0.02, z),
        rotation=vec((0, angle, 0)),
        velocity=vec((-spin * z, 0, spin * x)),
        spin=(0, -spin, 0),
        ties=ties,
    )
    left, right, lintel = hinge + 0.05, hinge - width - 0.04, height + 0.06
    paint = WALLS[int(dice.uniform("paint_index", 0, len(WALLS) - 0.001))]
    wall = [
        slab(Rect(left, -0.04, HALF_WIDTH, 0.04), 0, lintel, paint, solid=True),
        slab(Rect(-HALF_WIDTH, -0.04, right, 0.04), 0, lintel, paint, solid=True),
        slab(Rect(-HALF_WIDTH, -0.04, HALF_WIDTH, 0.04), lintel, lintel + 0.3, paint, solid=True),
    ]
    frame = [slab(Rect(x, -0.05, x + 0.08, 0.05), 0, lintel, WHITE) for x in (left - 0.001, right - 0.079)]
    frame.append(slab(Rect(right - 0.08, -0.05, left + 0.08, 0.05), lintel - 0.001, lintel + 0.08, WHITE))
    return EventSetup(
        bodies=(door,), fixtures=(Fixture(name="partition", parts=(*wall, *frame)),), stand=(-0.6, -0.85), back=2.2
    )


_HAND_HEIGHT = 1.7


def _thrower(thing: ObjectModel) -> Fixture:
    """A figure whose raised right hand is just behind the object."""
    figure = Observer(position=vec((-0.2, 0, 0.6 + thing.size[2] / 2)), yaw=math.pi)
    parts = ground_truth.person_parts(figure, right_shoulder=(-0.45, 1.5, -0.45))
    return Fixture(
        name="thrower",
        parts=tuple(replace(part, solid=False, color=ORANGE if part.color == SHIRT else part.color) for part in parts),
    )


def thrown_object(thing: ObjectModel, dice: ParameterSampler) -> EventSetup:
    speed, seconds = dice.paced("speed_m_s", 2.2, 6.6), dice.uniform("flight_s", 0.78, 0.95)
    rise = (dice.uniform("aim_height_m", 1.0, 1.35) - _HAND_HEIGHT) / seconds + GRAVITY * seconds / 2
    spin = vec([dice.uniform(f"spin_{axis}_rad_s", -4, 4) for axis in "xyz"])
    return EventSetup(
        bodies=(make_body(thing, (0, _HAND_HEIGHT, 0), velocity=vec((0, rise, -speed)), spin=spin),),
        fixtures=(_thrower(thing),),
        stand=(-speed * seconds - 0.05, -speed * seconds - 0.2),
        back=1.8,
    )


def bouncing_object(thing: ObjectModel, dice: ParameterSampler) -> EventSetup:
    """Thrown at the floor, hard enough to come back up to about waist height."""
    speed, radius = dice.paced("speed_m_s", 1.3, 3.7), thing.size[1] / 2
    rebound = math.sqrt(2 * GRAVITY * dice.uniform("rebound_m", 1.15, 1.45))
    landing = rebound / (thing.restitution * FLOOR_RESTITUTION)
    down = math.sqrt(max(landing**2 - 2 * GRAVITY * (_HAND_HEIGHT - radius), 0))
    apex = ((landing - down) + rebound) / GRAVITY
    return EventSetup(
        bodies=(
            make_body(thing, (0, _HAND_HEIGHT, 0), velocity=vec((0, -down, -speed)), spin=vec((-speed / radius, 0, 0))),
        ),
        fixtures=(_thrower(thing),),
        stand=(-speed * (apex + 0.05) - 0.15, -speed * (apex + 0.25) - 0.15),
        back=1.8,
        must_touch=("floor",),
        may_touch=("floor",),
    )


@dataclass(frozen=True)
class FamilyDefinition:
    summary: str
    build: Callable[[ObjectModel, ParameterSampler], EventSetup]
    suits: Callable[[ObjectModel], bool]


def _any(role: Role) -> Callable[[ObjectModel], bool]:
    return lambda thing: role in thing.roles


def _squat(thing: ObjectModel) -> bool:
    """It slides without falling over."""
    return "slides" in thing.roles and thing.size[1] < 2.2 * thing.size[2]


def _upstanding(thing: ObjectModel) -> bool:
    """It can be seen on a shelf at eye height."""
    return "slides" in thing.roles and thing.size[1] > 0.07


def _tumbles(thing: ObjectModel) -> bool:
    return "rolls" in thing.roles or ("stacks" in thing.roles and thing.hull == "cylinder")


DEFINITIONS: dict[Family, FamilyDefinition] = {
    "object_drop": FamilyDefinition("slides off a table or counter", object_drop, _any("slides")),
    "shelf_slide": FamilyDefinition("slides off a high shelf that has sagged", shelf_slide, _upstanding),
    "hanging_fall": FamilyDefinition("tips off a wall", hanging_fall, _any("wall")),
    "ceiling_drop": FamilyDefinition("falls from the ceiling", ceiling_drop, _any("ceiling")),
    "sliding_object": FamilyDefinition("slides down a ramp", sliding_object, _squat),
    "rolling_ball": FamilyDefinition("rolls off a table", rolling_ball, _any("rolls")),
    "surface_cascade": FamilyDefinition("drops from a table to a bench, and off that", surface_cascade, _squat),
    "furniture_tip": FamilyDefinition("rocks past its balance and falls over", furniture_tip, _any("tall")),
    "stack_collapse": FamilyDefinition("is the top of a pile that topples", stack_collapse, _any("stacks")),
    "ladder_slip": FamilyDefinition("loses its footing on a wet floor", ladder_slip, _any("ladder")),
    "door_swing": FamilyDefinition("is flung round on its hinges", door_swing, _any("door")),
    "pendulum_swing": FamilyDefinition("swings in on a rope", pendulum_swing, _any("swings")),
    "thrown_object": FamilyDefinition("is thrown at the person", thrown_object, _any("thrown")),
    "bouncing_object": FamilyDefinition("bounces off the floor at the person", bouncing_object, _any("bounces")),
    "stair_tumble": FamilyDefinition("comes down the stairs and off the landing", stair_tumble, _tumbles),
    "chain_reaction": FamilyDefinition("is knocked off a table by another object", chain_reaction, _squat),
    "multi_object": FamilyDefinition("ends a row along which a push travels", multi_object, _squat),
}


def suitable_objects(family: Family) -> list[ObjectModel]:
    return [thing for thing in OBJECTS.values() if DEFINITIONS[family].suits(thing)]
