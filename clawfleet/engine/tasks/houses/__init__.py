"""The generated houses. Each is a pure function of its id, so any change here changes the benchmark.

`building` draws the floor plan and builds the walls, `rooms` arranges the pieces of `furniture`, `occupancy` finds
shortest paths, and `sampling` draws the episodes.
"""

from dataclasses import replace
from functools import lru_cache
from random import Random

from clawfleet.engine.tasks.houses.building import SIZES, FloorPlan, build_stage, floor_plan
from clawfleet.engine.tasks.houses.rooms import add_clutter, furnish
from clawfleet.engine.world.scene import Scene
from clawfleet.errors import InputError

SCENE_IDS = tuple(f"house{index:02}" for index in range(41))  # of the test split
TRAINING_SCENE_IDS = tuple(f"train{index:04}" for index in range(5000))
_INDEX = {scene_id: index for ids in (SCENE_IDS, TRAINING_SCENE_IDS) for index, scene_id in enumerate(ids)}


def is_house(scene_id: str) -> bool:
    """Whether the id names a generated house, of the test split or of the training split."""
    return scene_id in _INDEX


def house_plan(scene_id: str) -> FloorPlan:
    if not is_house(scene_id):
        known = ", or ".join(f"{ids[0]} to {ids[-1]}" for ids in (SCENE_IDS, TRAINING_SCENE_IDS))
        raise InputError(f"scene {scene_id!r}: not a generated house ({known})")
    # The houses cycle through the sizes, and every third house of a size has stairs.
    rounds, size = divmod(_INDEX[scene_id], len(SIZES))
    return floor_plan(Random(f"{scene_id} plan"), SIZES[size], raised=(rounds + size) % 3 == 1)


@lru_cache(maxsize=8)
def house(scene_id: str) -> Scene:
    plan, rng = house_plan(scene_id), Random(f"{scene_id} contents")
    rooms = [furnish(rng, plan, room) for room in plan.rooms if room.kind != "stairwell"]
    loose = min(25, 11 + len(rooms) + rng.randint(0, 3))
    for _ in range(200):
        if sum(thing.mass is not None for room in rooms for thing in room.objects) >= loose:
            break
        add_clutter(rng.choice(rooms), rng)
    things = [thing for room in rooms for thing in room.objects]
    objects = tuple(replace(thing, name=f"{thing.name}_{index:02}") for index, thing in enumerate(things))
    return Scene(scene_id=scene_id, stage=build_stage(rng, plan, objects), objects=objects)
