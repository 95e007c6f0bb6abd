"""The 17 event families. Each builds an event's bodies and fixtures from an object and seeded parameters.

Every event runs along x = 0 towards -z, and the object leaves its support at about z = 0. `DEFINITIONS`, at the end,
lists the families and the objects that suit each.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from random import Random
from typing import Any, TypeVar

import numpy as np

from clawfleet.engine.tasks.houses.geometry import STEEL, WALLS, WHITE, WOODS, Color, Rect, shade, slab
from clawfleet.engine.world import quaternions as quat
from clawfleet.engine.world.body import SHIRT
from clawfleet.engine.world.config import GRAVITY
from clawfleet.engine.world.scene import Part, Vec3
from clawfleet.react.scenes.ground_truth import person_parts
from clawfleet.react.scenes.objects import OBJECTS
from clawfleet.react.scenes.rooms import FLOOR_RESTITUTION, HALF_WIDTH, HEIGHT
from clawfleet.react.scenes.shapes import BROWN, GLASS, IRON, ORANGE, ObjectModel, Role, rod
from clawfleet.react.scenes.simulation import HZ, ZERO, Fixture, MovingBody, Tie, vec
from clawfleet.react.spec import SPEEDS, Family, Observer, Speed

FRICTION = 0.6  # of every object. Bullet multiplies it by the surface's, which is chosen to suit
_EDGE_Z = -0.38  # z of a person at the edge of a table
_ELASTIC = 0.9  # the restitution of objects in a chain of collisions
_HAND_HEIGHT = 1.7  # of a thrower's hand

T = TypeVar("T")


def seeded_choice(options: Sequence[T], *key: object) -> T:
    return options[int(seeded_random(*key) * len(options))]


def seeded_random(*key: object) -> float:
    """A number in [0, 1) that depends only on the key, so that adding a draw changes no other."""
    return Random("/".join(map(str, key))).random()


class ParameterSampler:
    """Draws an event's parameters by name, and keeps them in `drawn` for the scene's spec."""

    def __init__(self, seed: int, attempt: int, speed: Speed) -> None:
        self._key, self._band = (seed, attempt), SPEEDS.index(speed)
        self.drawn: dict[str, float] = {}

    def uniform(self, name: str, low: float, high: float) -> float:
        value = self.drawn[name] = round(low + (high - low) * seeded_random(*self._key, name), 4)
        return value

    def by_speed(self, name: str, slowest: float, fastest: float) -> float:
        """Draws from the quarter of the range that belongs to the scene's speed band."""
        quarter = (fastest - slowest) / len(SPEEDS)
        return self.uniform(name, slowest + quarter * self._band, slowest + quarter * (self._band + 1))


@dataclass(frozen=True, kw_only=True)
class EventSetup:
    bodies: tuple[MovingBody, ...]
    fixtures: tuple[Fixture, ...] = ()
    stand: tuple[float, float]  # the nearest and farthest z at which to try the person
    back: float  # z of the wall behind the event
    must_touch: tuple[str, ...] = ()  # what the object must touch before the strike
    may_touch: tuple[str, ...] = ()  # parts of the room that it may touch, besides the event's own


def make_body(obj: ObjectModel, position: Vec3 | np.ndarray, **overrides: Any) -> MovingBody:
    fields = {"name": obj.name, "parts": obj.parts, "hull": obj.hull, "size": obj.size, "mass": obj.mass}
    fields |= {"friction": FRICTION, "restitution": obj.restitution, "position": vec(position)}
    return MovingBody.model_validate(fields | overrides)


def _tilted_body(
    obj: ObjectModel, pivot: Vec3, offset: Vec3, angle: float, spin: float = 0.0, **overrides: Any
) -> MovingBody:
    """A body centred at `offset` from the pivot, and then rotated about the pivot so that its top leans towards -z."""
    rotation, turning = np.array([-angle, 0, 0]), np.array([-spin, 0, 0])
    arm = quat.rotate(quat.from_rotvec(rotation), np.array(offset))
    motion = {"velocity": vec(np.cross(turning, arm)), "spin": vec(turning)} if spin else {"velocity": ZERO}
    return make_body(obj, pivot + arm, rotation=vec(rotation), **motion | overrides)


def _wood(sampler: ParameterSampler) -> Color:
    return WOODS[int(sampler.uniform("wood_index", 0, len(WOODS) - 0.001))]


def _table(
    name: str, height: float, front: float, back: float, color: Color, friction: float, width: float = 0.9
) -> Fixture:
    """A table. `friction` is the coefficient between it and an object."""
    x, corners = width / 2, (front + 0.1, back - 0.06)
    top = slab(Rect(-x, front, x, back), height - 0.05, height, color, solid=True)
    feet = [Rect(side - 0.025, z - 0.025, side + 0.025, z + 0.025) for side in (0.05 - x, x - 0.05) for z in corners]
    legs = [slab(foot, 0, height - 0.05, shade(color, 0.75)) for foot in feet]
    return Fixture(name=name, parts=(top, *legs), friction=friction / FRICTION)


def _launch_speed(speed: float, friction: float, distance: float) -> float:
    """The initial speed that a level slide over `distance` slows to `speed`."""
    return math.sqrt(speed**2 + 2 * friction * GRAVITY * distance)


def _fall_time(height: float) -> float:
    return math.sqrt(2 * height / GRAVITY)


def _stand_range(speed: float, height: float) -> tuple[float, float]:
    """The range of z in which to place the person, for an object that leaves an edge at this speed and height."""
    return _EDGE_Z, min(_EDGE_Z, -speed * _fall_time(height - 0.45) - 0.1)


def _countertop(sampler: ParameterSampler) -> tuple[float, float]:
    """The height and friction of a slippery counter."""
    return sampler.uniform("height_m", 0.9, 1.1), sampler.uniform("friction_ratio", 0.06, 0.11)


def object_drop(obj: ObjectModel, sampler: ParameterSampler) -> EventSetup:
    (height, friction), speed = _countertop(sampler), sampler.by_speed("edge_speed_m_s", 0.8, 2.0)
    seconds = sampler.uniform("slide_s", 0.7, 0.95)
    run = speed * seconds + friction * GRAVITY * seconds**2 / 2
    start = 0, 0, -_launch_speed(speed, friction, run)
    turn = 0, sampler.uniform("turn_rad", -0.5, 0.5), 0
    return EventSetup(
        bodies=(make_body(obj, (0, height + obj.size[1] / 2, run), velocity=start, rotation=turn),),
        fixtures=(_table("table", height, 0, run + 0.3, _wood(sampler), friction),),
        stand=_stand_range(speed, height),
        back=run + 0.8,
    )


def rolling_ball(obj: ObjectModel, sampler: ParameterSampler) -> EventSetup:
    height, speed = sampler.uniform("height_m", 0.8, 1.05), sampler.by_speed("speed_m_s", 0.8, 2.2)
    run, radius = speed * sampler.uniform("roll_s", 0.8, 1.05), obj.size[1] / 2
    return EventSetup(
        bodies=(make_body(obj, (0, height + radius, run), velocity=(0, 0, -speed), spin=(-speed / radius, 0, 0)),),
        fixtures=(_table("table", height, 0, run + 0.3, _wood(sampler), 0.5),),
        stand=_stand_range(speed, height),
        back=run + 0.8,
    )


def surface_cascade(obj: ObjectModel, sampler: ParameterSampler) -> EventSetup:
    """The object slides off a high table, along a bench, and off the bench."""
    low, drop = sampler.uniform("bench_height_m", 0.75, 0.85), sampler.uniform("drop_m", 0.2, 0.32)
    friction, speed = sampler.uniform("friction_ratio", 0.06, 0.1), sampler.by_speed("edge_speed_m_s", 1.4, 2.4)
    bench = speed * _fall_time(drop) + sampler.uniform("bench_run_m", 0.3, 0.45)
    run, color = 0.45 * speed, _wood(sampler)
    start = 0, 0, -_launch_speed(speed, friction, run)
    return EventSetup(
        bodies=(make_body(obj, (0, low + drop + obj.size[1] / 2, bench + run), velocity=start),),
        fixtures=(
            _table("table", low + drop, bench, bench + run + 0.3, color, friction),
            _table("bench", low, 0, bench, shade(color, 1.2), friction, width=0.65),
        ),
        stand=_stand_range(speed * 0.8, low),
        back=bench + run + 0.8,
        must_touch=("bench",),
    )


def chain_reaction(obj: ObjectModel, sampler: ParameterSampler) -> EventSetup:
    """One object knocks another off a table. The striker is dangerous only if the object is, so the label holds."""
    heavy = obj.properties.dangerous and obj.mass > 1.5
    return _collision_chain([obj, OBJECTS["toolbox" if heavy else "hardcover book"]], sampler, 0.0)


def multi_object(obj: ObjectModel, sampler: ParameterSampler) -> EventSetup:
    count = int(sampler.uniform("row_count", 3, 4.999))
    return _collision_chain([obj] * count, sampler, sampler.uniform("gap_m", 0.08, 0.14))


def _collision_chain(objects: list[ObjectModel], sampler: ParameterSampler, gap: float) -> EventSetup:
    """The last object is pushed, and each strikes the one before. The push is derived from the speed at the edge."""
    (height, friction), edge_speed = _countertop(sampler), sampler.by_speed("edge_speed_m_s", 0.9, 1.9)
    z = edge_speed * sampler.uniform("slide_s", 0.3, 0.45)
    speed, places = _launch_speed(edge_speed, friction, z), [z]
    for index in range(1, len(objects)):
        struck, striker = objects[index - 1], objects[index]
        speed *= (striker.mass + struck.mass) / (striker.mass * (1 + _ELASTIC**2))
        run = speed * sampler.uniform("approach_s", 0.25, 0.4) if index == len(objects) - 1 else gap
        speed, z = _launch_speed(speed, friction, run), z + run + (struck.size[2] + striker.size[2]) / 2
        places.append(z)
    names = [objects[0].name, *(f"pusher {index}" for index in range(1, len(objects)))]
    bodies = [
        make_body(obj, (0, height + obj.size[1] / 2, z), restitution=_ELASTIC, name=name)
        for obj, z, name in zip(objects, places, names, strict=True)
    ]
    bodies[-1] = bodies[-1].model_copy(update={"velocity": (0, 0, -speed)})
    top = _table("table", height, 0, z + 0.3, _wood(sampler), friction).model_copy(update={"restitution": 0.0})
    return EventSetup(
        bodies=tuple(bodies),
        fixtures=(top,),
        stand=_stand_range(edge_speed, height),
        back=z + 0.8,
        must_touch=("pusher 1",),
    )


def _incline(
    obj: ObjectModel, height: float, angle: float, run: float, speed: float, sampler: ParameterSampler
) -> EventSetup:
    """A board whose lower lip is at `height`, with the friction that lets the object leave it at `speed`."""
    cos, sin, length, color = math.cos(angle), math.sin(angle), run + obj.size[2] / 2 + 0.05, _wood(sampler)
    friction = max((GRAVITY * sin - speed**2 / (2 * run)) / (GRAVITY * cos), 0.0)
    middle = 0, height + length / 2 * sin - 0.02 * cos, length / 2 * cos + 0.02 * sin
    board = Part("box", vec(middle), vec((0.8, 0.04, length)), color, vec((-angle, 0, 0)))
    posts = []
    for x, along in product((-0.37, 0.37), (0.12, length - 0.04)):
        foot = Rect(x - 0.02, along * cos - 0.02, x + 0.02, along * cos + 0.02)
        posts.append(slab(foot, 0, height + along * sin - 0.02, shade(STEEL, 0.6)))
    return EventSetup(
        bodies=(_tilted_body(obj, (0, height, 0), (0, obj.size[1] / 2, run), angle),),
        fixtures=(Fixture(name="board", parts=(board, *posts), friction=friction / FRICTION),),
        stand=_stand_range(speed * 0.85, height),
        back=length * cos + 0.05,
    )


def shelf_slide(obj: ObjectModel, sampler: ParameterSampler) -> EventSetup:
    """The top shelf of a rack has sagged."""
    height, angle = sampler.uniform("height_m", 1.45, 1.7), math.radians(sampler.uniform("tilt_deg", 11, 15))
    run, speed = sampler.uniform("run_m", 0.48, 0.6), sampler.by_speed("edge_speed_m_s", 0.6, 1.3)
    event = _incline(obj, height, angle, run, speed, sampler)
    shelf = Rect(-0.4, 0.1, 0.4, event.back - 0.05)
    shelves = tuple(slab(shelf, y, y + 0.03, _wood(sampler), solid=True) for y in (0.2, 0.6, 1.0))
    return replace(event, fixtures=(*event.fixtures, Fixture(name="rack", parts=shelves)))


def sliding_object(obj: ObjectModel, sampler: ParameterSampler) -> EventSetup:
    height, angle = sampler.uniform("height_m", 0.9, 1.1), math.radians(sampler.uniform("slope_deg", 16, 24))
    run, speed = sampler.uniform("run_m", 0.9, 1.2), sampler.by_speed("edge_speed_m_s", 1.1, 2.3)
    return _incline(obj, height, angle, run, speed, sampler)


def stair_tumble(obj: ObjectModel, sampler: ParameterSampler) -> EventSetup:
    """The stairs turn aside at a low landing, and the person stands by its open edge."""
    rise, tread, landing, steps = sampler.uniform("rise_m", 0.16, 0.19), 0.28, 0.55, 5
    base, color = 4 * rise, _wood(sampler)
    top, edge = base + steps * rise, landing + (steps - 1) * tread
    treads = [(Rect(-0.55, 0, 0.55, landing), base)]
    treads += [(Rect(-0.55, landing + i * tread, 0.55, edge + 1.0), base + (i + 1) * rise) for i in range(steps)]
    treads += [(Rect(0.55 + i * tread, 0, 0.55 + (i + 1) * tread, landing), base - (i + 1) * rise) for i in range(3)]
    parts = [slab(plan, 0, height - 0.03, WHITE, solid=True) for plan, height in treads]
    parts += [slab(plan, height - 0.03, height, color, solid=True) for plan, height in treads]
    speed, radius = sampler.by_speed("speed_m_s", 0.7, 1.9), obj.size[0] / 2
    on_its_side = 0, 0, math.pi / 2 * (obj.hull == "cylinder")
    start = 0, top + radius, edge + sampler.uniform("run_m", 0.1, 0.3)
    return EventSetup(
        bodies=(make_body(obj, start, rotation=on_its_side, velocity=(0, 0, -speed), spin=(-speed / radius, 0, 0)),),
        fixtures=(Fixture(name="stairs", parts=tuple(parts), restitution=0.7),),
        stand=(_EDGE_Z, -1.0),
        back=edge + 1.0,
    )


def _rocking(height: float, depth: float, spin_at_balance: float) -> tuple[float, float]:
    """The tilt and spin of a block halfway to its tipping point, such that it passes that point at the given spin."""
    balance, diagonal = math.atan2(depth, height), math.hypot(depth, height)
    return balance / 2, math.sqrt(spin_at_balance**2 + 3 * GRAVITY / diagonal * (1 - math.cos(balance / 2)))


def furniture_tip(obj: ObjectModel, sampler: ParameterSampler) -> EventSetup:
    _, height, depth = obj.size
    angle, spin = _rocking(height, depth, sampler.by_speed("spin_at_balance_rad_s", 0.2, 0.9))
    return EventSetup(
        bodies=(_tilted_body(obj, (0, 0, 0), (0, height / 2, depth / 2), angle, spin, restitution=0.0),),
        stand=(-0.65 * height, -0.9 * height),
        back=depth + 0.1,
        may_touch=("floor",),
    )


def stack_collapse(obj: ObjectModel, sampler: ParameterSampler) -> EventSetup:
    """The object is the top of the pile."""
    (_, each, depth), height = obj.size, sampler.uniform("height_m", 0.8, 0.95)
    count = min(round(sampler.uniform("pile_m", 0.6, 0.8) / each), 8)
    angle, spin = _rocking(count * each, depth, sampler.by_speed("spin_at_balance_rad_s", 0.3, 1.1))
    pile = [
        _tilted_body(obj, (0, height, 0.04), (0, (level + 0.5) * each, depth / 2), angle, spin, restitution=0.0)
        for level in reversed(range(count))
    ]
    return EventSetup(
        bodies=tuple(pile),
        fixtures=(_table("table", height, 0, 0.7, _wood(sampler), 0.6),),
        stand=(_EDGE_Z - 0.15, -1.0),
        back=1.0,
    )


def ladder_slip(obj: ObjectModel, sampler: ParameterSampler) -> EventSetup:
    """The ladder leans on a beam. Its feet slide away across a wet floor, and its top comes down under the beam."""
    (_, length, depth), lean = obj.size, math.radians(sampler.uniform("lean_deg", 16, 22))
    cos, sin, film, color = math.cos(lean), math.sin(lean), 0.004, _wood(sampler)
    top, spin = film + length * cos, sampler.by_speed("spin_rad_s", 0.0, 0.28)
    # The foot moves along the floor, and the top down the beam.
    velocity = vec((0, spin * (depth * cos - length * sin) / 2, spin * (length * cos - depth * sin) / 2))
    ladder = _tilted_body(
        obj, (0, film, length * sin), (0, length / 2, depth / 2), lean, spin, velocity=velocity, restitution=0.0
    )
    beam = slab(Rect(-3.6, -0.14, 3.6, 0), top - 0.1, top + 0.16, color, solid=True)
    wet = slab(Rect(-0.5, length * sin - 0.3, 0.5, length + 1), -0.1, film, GLASS, solid=True)
    return EventSetup(
        bodies=(ladder,),
        fixtures=(
            Fixture(name="beam", parts=(beam,), friction=0.1),
            Fixture(name="wet floor", parts=(wet,), friction=sampler.uniform("friction_ratio", 0.06, 0.1) / FRICTION),
        ),
        stand=(-0.1, -0.6),
        back=length + 1.2,
        may_touch=("floor",),
    )


def hanging_fall(obj: ObjectModel, sampler: ParameterSampler) -> EventSetup:
    """The object's hook has failed. It tips outward over the two clips under it, until they let go too."""
    (width, height, depth), sill = obj.size, sampler.uniform("height_m", 1.65, 1.95)
    angle, spin = math.radians(sampler.uniform("tilt_deg", 2, 5)), sampler.by_speed("spin_rad_s", 0.05, 0.65)
    release = math.radians(sampler.uniform("release_deg", 50, 70))
    steps, tilt, rate = 0, angle, spin
    while tilt < release:  # as a rod that falls about its end
        rate += 1.5 * GRAVITY / height * math.sin(tilt) / HZ
        steps, tilt = steps + 1, tilt + rate / HZ
    ties = tuple(Tie(point=vec((x, -height / 2, 0)), until_s=steps / HZ) for x in (-width / 3, width / 3))
    back = depth / 2 + 0.02
    clips = [slab(Rect(x - 0.015, -0.03, x + 0.015, back), sill - 0.02, sill, IRON) for x in (-0.08, 0.08)]
    hook = slab(Rect(-0.01, back - 0.02, 0.01, back), sill + height - 0.06, sill + height - 0.03, IRON)
    return EventSetup(
        bodies=(_tilted_body(obj, (0, sill, 0), (0, height / 2, 0), angle, spin, ties=ties),),
        fixtures=(Fixture(name="clips", parts=(*clips, hook)),),
        stand=(-0.55, -1.1),
        back=back,
    )


def ceiling_drop(obj: ObjectModel, sampler: ParameterSampler) -> EventSetup:
    """The object hangs by two wires. The far one snaps, the object swings on the near one, and that snaps too."""
    (_, height, depth), top = obj.size, sampler.by_speed("height_m", 2.9, 3.5)
    near = Tie(point=vec((0, height / 2, -depth / 3)), until_s=sampler.uniform("second_wire_s", 0.2, 0.36))
    wires = [slab(Rect(-0.005, z - 0.005, 0.005, z + 0.005), top, HEIGHT, IRON) for z in (-depth / 3, depth / 3)]
    mount = slab(Rect(-0.06, -depth / 3 - 0.05, 0.06, depth / 3 + 0.05), HEIGHT - 0.02, HEIGHT, shade(WHITE, 0.7))
    return EventSetup(
        bodies=(make_body(obj, (0, top - height / 2, 0), ties=(near,)),),
        fixtures=(Fixture(name="wires", parts=(*wires, mount)),),
        stand=(-0.3, -1.1),
        back=1.6,
    )


def pendulum_swing(obj: ObjectModel, sampler: ParameterSampler) -> EventSetup:
    length = HEIGHT - sampler.uniform("lowest_m", 1.05, 1.35)
    angle = math.radians(sampler.by_speed("release_deg", 24, 56))
    rope = rod(1.2, (0, 50 * obj.size[1], 0), (0, 100 * length, 0), BROWN)
    pivot = Tie(point=vec((0, length, 0)))
    bob = _tilted_body(obj, (0, HEIGHT, 0), (0, -length, 0), angle, parts=(*obj.parts, rope), ties=(pivot,))
    swing = length * math.sin(angle)
    return EventSetup(bodies=(bob,), stand=(-0.3, -0.65 * swing), back=swing + 0.9)


def door_swing(obj: ObjectModel, sampler: ParameterSampler) -> EventSetup:
    """A door that opens both ways is flung through its frame."""
    (width, height, _), spin = obj.size, sampler.by_speed("spin_rad_s", 1.2, 2.8)
    angle, hinge = math.radians(sampler.uniform("open_deg", 60, 85)), width / 2 + 0.12
    x, z = -width / 2 * math.cos(angle), width / 2 * math.sin(angle)
    ties = tuple(Tie(point=vec((width / 2, y, 0))) for y in (-height / 2, height / 2))
    door = make_body(
        obj,
        (hinge + x, height / 2 + 0.02, z),
        rotation=vec((0, angle, 0)),
        velocity=vec((-spin * z, 0, spin * x)),
        spin=(0, -spin, 0),
        ties=ties,
    )
    left, right, lintel = hinge + 0.05, hinge - width - 0.04, height + 0.06
    paint = WALLS[int(sampler.uniform("paint_index", 0, len(WALLS) - 0.001))]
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


def _thrower(obj: ObjectModel) -> Fixture:
    """A figure whose raised right hand is just behind the object."""
    figure = Observer(position=vec((-0.2, 0, 0.6 + obj.size[2] / 2)), yaw=math.pi)
    parts = person_parts(figure, right_shoulder=(-0.45, 1.5, -0.45))
    drawn = [replace(part, solid=False, color=ORANGE if part.color == SHIRT else part.color) for part in parts]
    return Fixture(name="thrower", parts=tuple(drawn))


def thrown_object(obj: ObjectModel, sampler: ParameterSampler) -> EventSetup:
    speed, seconds = sampler.by_speed("speed_m_s", 2.2, 6.6), sampler.uniform("flight_s", 0.78, 0.95)
    rise = (sampler.uniform("aim_height_m", 1.0, 1.35) - _HAND_HEIGHT) / seconds + GRAVITY * seconds / 2
    spin = vec([sampler.uniform(f"spin_{axis}_rad_s", -4, 4) for axis in "xyz"])
    return EventSetup(
        bodies=(make_body(obj, (0, _HAND_HEIGHT, 0), velocity=vec((0, rise, -speed)), spin=spin),),
        fixtures=(_thrower(obj),),
        stand=(-speed * seconds - 0.05, -speed * seconds - 0.2),
        back=1.8,
    )


def bouncing_object(obj: ObjectModel, sampler: ParameterSampler) -> EventSetup:
    """The object is thrown at the floor, hard enough to come back up to about waist height."""
    speed, radius = sampler.by_speed("speed_m_s", 1.3, 3.7), obj.size[1] / 2
    rebound = math.sqrt(2 * GRAVITY * sampler.uniform("rebound_m", 1.15, 1.45))
    landing = rebound / (obj.restitution * FLOOR_RESTITUTION)
    down = math.sqrt(max(landing**2 - 2 * GRAVITY * (_HAND_HEIGHT - radius), 0))
    apex = ((landing - down) + rebound) / GRAVITY
    ball = make_body(obj, (0, _HAND_HEIGHT, 0), velocity=vec((0, -down, -speed)), spin=vec((-speed / radius, 0, 0)))
    return EventSetup(
        bodies=(ball,),
        fixtures=(_thrower(obj),),
        stand=(-speed * (apex + 0.05) - 0.15, -speed * (apex + 0.25) - 0.15),
        back=1.8,
        must_touch=("floor",),
        may_touch=("floor",),
    )


@dataclass(frozen=True)
class FamilyDefinition:
    summary: str  # completes "the object ..." in the prompt of `--describe`
    build: Callable[[ObjectModel, ParameterSampler], EventSetup]
    suits: Callable[[ObjectModel], bool]


def _with_role(role: Role) -> Callable[[ObjectModel], bool]:
    return lambda obj: role in obj.roles


def _slides_upright(obj: ObjectModel) -> bool:
    """Whether it is low enough to slide without falling over."""
    return "slides" in obj.roles and obj.size[1] < 2.2 * obj.size[2]


def _visible_on_shelf(obj: ObjectModel) -> bool:
    """Whether it is tall enough to be seen on a shelf at eye height."""
    return "slides" in obj.roles and obj.size[1] > 0.07


def _tumbles(obj: ObjectModel) -> bool:
    return "rolls" in obj.roles or ("stacks" in obj.roles and obj.hull == "cylinder")


DEFINITIONS: dict[Family, FamilyDefinition] = {
    "object_drop": FamilyDefinition("slides off a table or counter", object_drop, _with_role("slides")),
    "shelf_slide": FamilyDefinition("slides off a high shelf that has sagged", shelf_slide, _visible_on_shelf),
    "hanging_fall": FamilyDefinition("tips off a wall", hanging_fall, _with_role("wall")),
    "ceiling_drop": FamilyDefinition("falls from the ceiling", ceiling_drop, _with_role("ceiling")),
    "sliding_object": FamilyDefinition("slides down a ramp", sliding_object, _slides_upright),
    "rolling_ball": FamilyDefinition("rolls off a table", rolling_ball, _with_role("rolls")),
    "surface_cascade": FamilyDefinition(
        "drops from a table to a bench, and off that", surface_cascade, _slides_upright
    ),
    "furniture_tip": FamilyDefinition("rocks past its balance and falls over", furniture_tip, _with_role("tall")),
    "stack_collapse": FamilyDefinition("is the top of a pile that topples", stack_collapse, _with_role("stacks")),
    "ladder_slip": FamilyDefinition("loses its footing on a wet floor", ladder_slip, _with_role("ladder")),
    "door_swing": FamilyDefinition("is flung round on its hinges", door_swing, _with_role("door")),
    "pendulum_swing": FamilyDefinition("swings in on a rope", pendulum_swing, _with_role("swings")),
    "thrown_object": FamilyDefinition("is thrown at the person", thrown_object, _with_role("thrown")),
    "bouncing_object": FamilyDefinition("bounces off the floor at the person", bouncing_object, _with_role("bounces")),
    "stair_tumble": FamilyDefinition("comes down the stairs and off the landing", stair_tumble, _tumbles),
    "chain_reaction": FamilyDefinition("is knocked off a table by another object", chain_reaction, _slides_upright),
    "multi_object": FamilyDefinition("ends a row along which a push travels", multi_object, _slides_upright),
}


def suitable_objects(family: Family) -> list[ObjectModel]:
    return [obj for obj in OBJECTS.values() if DEFINITIONS[family].suits(obj)]
