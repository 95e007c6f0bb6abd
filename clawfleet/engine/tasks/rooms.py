"""What each kind of room holds."""

import math
from collections.abc import Callable
from dataclasses import replace
from random import Random

from clawfleet.engine.tasks import clutter, furniture, targets
from clawfleet.engine.tasks.arranger import Arranger, Group, Spot
from clawfleet.engine.tasks.floorplan import FloorPlan, Kind, Room
from clawfleet.engine.tasks.geometry import footprint, moved
from clawfleet.engine.tasks.palette import WOODS
from clawfleet.engine.world.scene import SceneObject

_ATTEMPTS = 50
_EVERYDAY = (clutter.carton, clutter.floor_lamp, clutter.waste_bin)
_CLUTTER = {
    "bathroom": (clutter.waste_bin, clutter.laundry_basket),
    "kitchen": (clutter.waste_bin, clutter.carton, clutter.laundry_basket),
    "bedroom": (*_EVERYDAY, clutter.laundry_basket, clutter.suitcase),
    "hall": (clutter.carton, clutter.suitcase, clutter.floor_lamp),
    "lobby": (*_EVERYDAY, clutter.suitcase),
}


def furnish(rng: Random, plan: FloorPlan, room: Room) -> Arranger:
    """The room with its furniture. It is begun again until the pieces that make it that kind of room all fit."""
    for _ in range(_ATTEMPTS):
        arranger = Arranger(rng, plan, room)
        if _RECIPES[room.kind](arranger, rng):
            return arranger
    raise RuntimeError(f"no arrangement fits {room}")


def add_clutter(room: Arranger, rng: Random) -> None:
    """One more loose thing, if the room has few of its kind and it fits: by a wall, or left in the way."""
    thing = rng.choice(_CLUTTER.get(room.room.kind, _EVERYDAY))(rng)
    left_out = thing.name in ("box", "suitcase")
    if sum(other.name == thing.name for other in room.objects) >= (2 if left_out else 1):
        return
    if left_out:
        room.in_open(Group([thing]), square=False)
    else:
        room.by_wall(Group([thing]))


def _with_access(piece: SceneObject) -> Group:
    """The piece, with room in front of it to stand and turn round."""
    return Group([piece], [Spot(0, footprint(piece).z1 + 0.52)])


def _add(room: Arranger, piece: SceneObject) -> bool:
    return room.by_wall(_with_access(piece)) is not None


def _plant(room: Arranger, rng: Random) -> bool:
    return _add(room, targets.potted_plant(rng, loose=rng.random() < 0.5))


def _lounge(rng: Random) -> Group:
    couch = targets.couch(rng, rng.choice([2, 3, 3]))
    table = [moved(furniture.coffee_table(rng), z=footprint(couch).z1 + 1.3)] if rng.random() < 0.7 else []
    return Group([couch, *table], _with_access(couch).spots)


def _television(rng: Random) -> Group:
    width, height = rng.uniform(1.0, 1.4), rng.uniform(0.48, 0.6)
    stand = furniture.tv_stand(rng, (width + 0.2, height, 0.36))
    return Group([stand, moved(targets.tv(rng, width, on_foot=True), y=height, z=0.07)], _with_access(stand).spots)


def _sleeping(rng: Random) -> Group:
    width = rng.choice([1.0, 1.4, 1.6, 1.8])
    bed, stand = targets.bed(rng, width), furniture.nightstand(rng.choice(WOODS))
    sides = rng.sample([-1, 1], 2 if width > 1.5 else 1)
    stands = [moved(stand, x=side * (width / 2 + 0.29), z=footprint(bed).z0 + 0.2) for side in sides]
    return Group([bed, *stands], [Spot(sides[0] * (width / 2 + 0.55), 0.3)])


def _dining(rng: Random, per_side: int) -> Group:
    table, chair = furniture.dining_table(rng, 0.3 + 0.65 * per_side, 0.85), targets.chair(rng)
    seats = [(seat - (per_side - 1) / 2) * 0.65 for seat in range(per_side)]
    chairs = [
        moved(moved(moved(chair, yaw=rng.uniform(-0.15, 0.15)), x=x, z=-0.72), yaw=yaw)
        for yaw in (0.0, math.pi)
        for x in seats
    ]
    return Group([table, *chairs], [Spot(seats[0], 1.5)])


def _workplace(rng: Random) -> Group:
    chair = moved(targets.chair(rng), z=0.68, yaw=math.pi + rng.uniform(-0.5, 0.5))
    return Group([furniture.desk(rng, 0.62), chair], [Spot(0, 1.52)])


def _living(room: Arranger, rng: Random) -> bool:
    facing = room.by_wall(_lounge(rng))
    if facing is None or room.by_wall(_television(rng), facing + math.pi) is None or not _plant(room, rng):
        return False
    if rng.random() < 0.6:
        _add(room, targets.armchair(rng))
    _add(room, furniture.bookcase(rng))
    room.by_wall(Group([furniture.side_table(rng)]))
    room.by_wall(Group([furniture.dresser(rng)]))
    return True


def _kitchen(room: Arranger, rng: Random) -> bool:
    fitted = _add(room, furniture.counter(rng)) and _add(room, furniture.fridge(rng))
    if not fitted or not room.in_open(_dining(rng, 1), square=True):
        return False
    _add(room, furniture.washing_machine())
    _add(room, furniture.dresser(rng))
    return True


def _dining_room(room: Arranger, rng: Random) -> bool:
    if not room.in_open(_dining(rng, 2), square=True):
        return False
    _add(room, furniture.dresser(rng))
    room.by_wall(Group([furniture.side_table(rng)]))
    if rng.random() < 0.5:
        _plant(room, rng)
    return True


def _study(room: Arranger, rng: Random) -> bool:
    if room.by_wall(_workplace(rng)) is None:
        return False
    if rng.random() < 0.25:
        _add(room, targets.couch(rng, 2))
    _add(room, furniture.bookcase(rng))
    _add(room, furniture.dresser(rng))
    room.by_wall(Group([furniture.side_table(rng)]))
    if rng.random() < 0.4:
        _plant(room, rng)
    return True


def _lobby(room: Arranger, rng: Random) -> bool:
    _add(room, furniture.wardrobe(rng))
    _add(room, furniture.dresser(rng))
    _add(room, targets.armchair(rng))
    room.by_wall(Group([furniture.side_table(rng)]))
    return _plant(room, rng)


def _bedroom(room: Arranger, rng: Random) -> bool:
    facing = room.by_wall(_sleeping(rng))
    if facing is None:
        return False
    if rng.random() < 0.2:
        screen = replace(targets.tv(rng, rng.uniform(0.9, 1.1), on_foot=False), position=(0.0, 0.95, 0.0))
        room.by_wall(_with_access(screen), facing + math.pi)
    _add(room, furniture.wardrobe(rng))
    _add(room, furniture.dresser(rng))
    if rng.random() < 0.25:
        _add(room, targets.chair(rng))
    if rng.random() < 0.2:
        _plant(room, rng)
    return True


def _bathroom(room: Arranger, rng: Random) -> bool:
    toilet = targets.toilet(rng)
    if room.by_wall(Group([toilet], [Spot(0, footprint(toilet).z1 + 0.52, 0.58)])) is None:
        return False
    _add(room, furniture.bathtub(rng))
    return _add(room, furniture.washbasin(rng))


def _hall(room: Arranger, rng: Random) -> bool:
    room.by_wall(Group([rng.choice([furniture.dresser, furniture.side_table])(rng)]))
    return True


_RECIPES: dict[Kind, Callable[[Arranger, Random], bool]] = {
    "living": _living,
    "kitchen": _kitchen,
    "dining": _dining_room,
    "study": _study,
    "lobby": _lobby,
    "bedroom": _bedroom,
    "bathroom": _bathroom,
    "hall": _hall,
}
