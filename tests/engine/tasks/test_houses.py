import math
import os
import subprocess
import sys
from itertools import combinations

import numpy as np
import pytest

from clawfleet.engine.tasks.episode import CATEGORIES, SEAT_CATEGORIES
from clawfleet.engine.tasks.houses import SCENE_IDS, house, house_plan
from clawfleet.engine.tasks.houses.building import RISER, TREAD, FloorPlan, Room
from clawfleet.engine.tasks.houses.geometry import Rect, box, footprint, moved, outline, piece, slab, top
from clawfleet.engine.tasks.houses.occupancy import CELL, RADIUS, REACH, OccupancyMap
from clawfleet.engine.tasks.split import builtin_episodes
from clawfleet.engine.world.camera import Camera
from clawfleet.engine.world.render.draw import SKY, draw_scene
from clawfleet.engine.world.scene import Scene, Shapes
from clawfleet.errors import InputError

EPISODES = builtin_episodes()


GREY = (128, 128, 128)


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
    walls = Shapes.of([[part] for part in scene.stage if part.solid]).boxes()
    things = np.array([solid_bounds(thing) for thing in scene.objects])
    for index, (low, high) in enumerate(things):
        others = np.concatenate([things[index + 1 :], walls])
        assert (np.minimum(high, others[:, 1]) - np.maximum(low, others[:, 0])).min(axis=1).max() < 1e-6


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


def test_every_start_is_clear_and_at_its_stated_distance_from_a_target(scene):
    episodes = sorted((e for e in EPISODES if e.scene_id == scene.scene_id), key=lambda e: int(e.episode_id))
    grid = OccupancyMap(house_plan(scene.scene_id), scene)
    assert len(episodes) in (28, 30)
    assert [e.episode_id for e in episodes] == [str(index) for index in range(len(episodes))]
    fields = {category: grid.geodesic(category) for category in CATEGORIES}
    for episode in episodes:
        a, b, c = episode.init_offset
        node = grid.node(-a, b)
        assert grid.clearance[node] >= 0.5
        assert c == pytest.approx(grid.floor[node] + 0.03)
        assert fields[episode.object_category][node] == pytest.approx(episode.geodesic_distance, abs=1e-3)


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


def block(size, x, z, yaw=0.0, category=None):
    return moved(piece("block", [box(size, (0, 0, 0), GREY, solid=True)], category=category), x=x, z=z, yaw=yaw)


def two_rooms(*objects, wall_to=0.0):
    """Two 5 × 6 m rooms. The wall between them, at x = 5, runs from z = 0 to `wall_to`."""
    plan = FloorPlan((Room("living", Rect(0, 0, 5, 6)), Room("study", Rect(5, 0, 10, 6))), (), None)
    stage = (slab(Rect(4.99, 0, 5.01, wall_to), 0, 2.6, GREY, solid=True),) if wall_to else ()
    return OccupancyMap(plan, Scene(scene_id="test", stage=stage, objects=objects))


def test_clearance_follows_a_turned_object():
    grid = two_rooms(block((2.0, 1.0, 0.2), 3, 3, yaw=math.pi / 4))
    # Its long axis now runs from (-x, +z) to (+x, -z).
    found = grid.sample(grid.clearance, np.array([3.5, 3.5]), np.array([2.5, 3.5]))
    assert found == pytest.approx([0, math.sqrt(0.5) - 0.1], abs=0.01)


def test_in_the_open_the_geodesic_is_the_straight_line():
    grid = two_rooms(block((0.01, 1.0, 0.01), 1, 1, category="tv"))
    field = grid.geodesic("tv")
    for x, z in (9, 1), (9, 3), (6, 5), (2, 5):
        straight = math.hypot(x - 1, z - 1) - REACH
        # Sixteen directions add up to 2.8%, and the last node may lie up to a cell inside the reach.
        assert straight <= field[grid.node(x, z)] <= 1.028 * (straight + CELL)


def test_the_geodesic_goes_round_a_wall():
    grid = two_rooms(block((0.01, 1.0, 0.01), 2, 1, category="tv"), wall_to=4.0)
    round_the_end = 2 * math.hypot(3, 3) + RADIUS * math.pi / 2 - REACH
    assert grid.geodesic("tv")[grid.node(8, 1)] == pytest.approx(round_the_end, rel=0.03)


def test_a_target_is_not_reached_through_a_wall():
    grid = two_rooms(block((0.05, 1.0, 1.0), 4.96, 3, category="tv"), wall_to=6.0)
    field = grid.geodesic("tv")
    assert field[grid.node(4.6, 3)] == 0
    assert field[grid.node(5.3, 3)] == math.inf


def test_the_floor_rises_with_the_stairs():
    plan = house_plan("house01")
    grid, stairs = OccupancyMap(plan, house("house01")), plan.stairs
    x = stairs.rect.x0 + 0.3 * np.arange(stairs.risers + 1) - 0.15
    assert grid.floor[grid.node(x, stairs.rect.center[1])] == pytest.approx(0.2 * np.arange(stairs.risers + 1))
