import math
import os
import subprocess
import sys
from itertools import combinations

import numpy as np
import pytest

from clawfleet.engine.tasks.episode import CATEGORIES, SEAT_CATEGORIES
from clawfleet.engine.tasks.houses import SCENE_IDS, house, house_plan
from clawfleet.engine.tasks.houses.building import RISER, TREAD
from clawfleet.engine.tasks.houses.geometry import footprint, outline, top
from clawfleet.engine.world.camera import Camera
from clawfleet.engine.world.render.draw import SKY, draw_scene
from clawfleet.engine.world.scene import Shapes
from clawfleet.errors import InputError


@pytest.fixture(scope="module", params=SCENE_IDS)
def scene(request):
    return house(request.param)


def solid_bounds(thing):
    """Low and high corners in the world, measured by the world's own code."""
    shapes = Shapes.of([[part for part in thing.parts if part.solid]])
    return shapes.placed(np.array([thing.position]), np.array([thing.rotation])).bounds(0)


def room_of(plan, thing):
    (room,) = (room for room in plan.rooms if room.inside.contains(footprint(thing)))
    return room


def test_a_house_has_every_category_and_keeps_to_its_budget(scene):
    parts = [*scene.stage, *(part for thing in scene.objects for part in thing.parts)]
    assert {thing.category for thing in scene.objects} == {*CATEGORIES, None}
    assert len({thing.name for thing in scene.objects}) == len(scene.objects) <= 80
    assert 15 <= sum(thing.mass is not None for thing in scene.objects) <= 25
    assert len(parts) <= 1100 and sum(part.solid for part in parts) <= 220
    assert min(min(part.size) for part in parts) > 0


def test_nothing_overlaps_another_object_or_a_wall(scene):
    walls = [Shapes.of([[part]]).bounds(0) for part in scene.stage if part.solid]
    things = [solid_bounds(thing) for thing in scene.objects]
    for a, b in [*combinations(things, 2), *((thing, wall) for thing in things for wall in walls)]:
        assert (np.minimum(a[1], b[1]) - np.maximum(a[0], b[0])).min() < 1e-6


def test_loose_objects_rest_exactly_on_their_floor(scene):
    plan = house_plan(scene.scene_id)
    for thing in scene.objects:
        if thing.mass is not None:
            assert solid_bounds(thing)[0, 1] == pytest.approx(room_of(plan, thing).floor, abs=1e-6)


def test_seats_are_static_and_at_sitting_height(scene):
    for thing in scene.objects:
        if thing.category in SEAT_CATEGORIES:
            assert thing.mass is None
            assert thing.parts[0].solid and 0.42 <= top(thing.parts[0]) <= 0.55


def test_rooms_do_not_overlap_and_each_door_joins_two(scene):
    plan = house_plan(scene.scene_id)
    assert not any(a.rect.overlaps(b.rect) for a, b in combinations(plan.rooms, 2))
    assert all(sum(door.opens_into(room) for room in plan.rooms) == 2 for door in plan.doors)


def test_a_third_of_the_houses_have_stairs_that_rise_evenly():
    flights = {scene_id: stairs for scene_id in SCENE_IDS if (stairs := house_plan(scene_id).stairs)}
    assert len(flights) == 14
    for scene_id, stairs in list(flights.items())[:4]:
        solid = [part for part in house(scene_id).stage if part.solid]
        for step in range(stairs.risers + 1):
            x, z = stairs.rect.x0 + (step - 0.5) * TREAD, stairs.rect.center[1]
            assert max(top(part) for part in solid if outline(part).distance(x, z) == 0) == pytest.approx(step * RISER)


@pytest.mark.parametrize("scene_id", ["house00", "house09"])
def test_no_view_from_inside_reaches_the_sky(scene_id):
    for room in house_plan(scene_id).rooms:
        x, z = room.rect.center
        eye = np.array([x, room.floor + 1.9, z])
        for bearing in np.arange(4) * math.pi / 2:
            camera = Camera(
                eye=eye, target=eye + np.array([math.sin(bearing), 0, math.cos(bearing)]), width=64, height=64
            )
            assert not (np.asarray(draw_scene(house(scene_id), camera)) == SKY).all(axis=-1).any()


def test_another_process_builds_the_same_house():
    code = "from clawfleet.engine.tasks.houses import house; print(house('house04'))"
    environment = {**os.environ, "PYTHONHASHSEED": "7"}
    printed = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert printed.stdout.strip() == repr(house("house04"))


def test_an_unknown_scene_is_an_input_error():
    with pytest.raises(InputError, match="'house41': not a generated house"):
        house("house41")
