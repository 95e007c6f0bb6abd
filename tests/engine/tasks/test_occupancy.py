import math

import numpy as np
import pytest

from clawfleet.engine.tasks.houses import house, house_plan
from clawfleet.engine.tasks.houses.building import FloorPlan, Room
from clawfleet.engine.tasks.houses.geometry import Rect, box, moved, piece, slab
from clawfleet.engine.tasks.houses.occupancy import CELL, RADIUS, REACH, OccupancyMap
from clawfleet.engine.world.scene import Scene

GREY = (128, 128, 128)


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
