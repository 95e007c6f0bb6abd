import json
import pickle
import subprocess
import sys
from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

import clawfleet
from clawfleet.engine.world import config
from clawfleet.engine.world.body import SHIRT, posed_parts
from clawfleet.engine.world.embedded import EmbeddedWorld
from clawfleet.engine.world.scene import Part, Shapes
from tests.commands import invoke
from tests.data import ROOT
from tests.engine.world.small_scenes import (
    FLOOR,
    FORWARD,
    GREY,
    STANDING,
    STILL,
    block,
    glide,
    pose,
    scene,
    simulate,
    touched,
)


def spawned(where, category="bed", start=None, **options):
    world = EmbeddedWorld(where, category, **options)
    world.reset(pose() if start is None else start)
    return world


def test_the_root_is_the_motions_pelvis_and_the_soles_are_on_the_floor():
    start = pose(2.0)
    start[0], start[4] = 1.0, np.pi / 2
    spawn = EmbeddedWorld(scene(), "bed").reset(start)
    assert spawn.view.root == pytest.approx((-1, STANDING, -2), abs=1e-6)
    assert spawn.view.heading == pytest.approx(-np.pi / 2, abs=1e-6)
    assert spawn.body_min_y == pytest.approx(0, abs=0.005)
    assert spawn.floor_hits == pytest.approx((0,), abs=1e-4)
    np.testing.assert_allclose(spawn.poses.transl[0], [1, -2, start[1]], atol=1e-6)


def test_the_floor_ray_lists_every_storey_and_not_the_body():
    stage = [replace(FLOOR, center=(0, y - 0.1, 0)) for y in (-3, 0, 3)]
    assert EmbeddedWorld(scene(stage=stage), "bed").reset(pose()).floor_hits == pytest.approx((3, 0, -3), abs=1e-4)


def test_dropping_in_and_crossing_a_seam_is_never_a_collision():
    halves = [Part("box", (0, -0.1, z - 0.7), (12, 0.2, 6), GREY) for z in (-3, 3)]
    world = spawned(scene(stage=halves), start=pose(height=STANDING + 0.2))
    steps = simulate(world, [STILL, FORWARD, FORWARD, FORWARD])
    assert max(contact.height for result in steps for contact in result.contacts) < 0.001
    assert {contact.part.split("_")[1] for result in steps for contact in result.contacts} == {"ankle", "foot"}
    assert steps[-1].view.root == pytest.approx((0, STANDING, -1.45), abs=0.05)


def test_a_wall_blocks_the_body_and_it_never_catches_up():
    world = spawned(scene(stage=(FLOOR, Part("box", (0, 1.3, -0.85), (6, 2.6, 0.1), GREY))))
    blocked = simulate(world, [FORWARD] * 4)[-1]
    assert -0.8 < blocked.view.root[2] < -0.5
    assert max(contact.height for contact in blocked.contacts) > 0.0205
    retreated = world.step(FORWARD[::-1], render=False)
    assert retreated.view.root[2] - blocked.view.root[2] == pytest.approx(0.48, abs=0.06)


def test_a_stage_of_hundreds_of_parts_loads_whole():
    posts = [Part("box", (5, 1, z), (0.01, 2, 0.01), GREY) for z in np.linspace(-5, 4, 300)]
    assert spawned(scene(stage=(*posts, FLOOR))).step(STILL, render=False).view.root[1] == pytest.approx(STANDING, 0.01)


def test_an_unsupported_body_falls_freely_and_out_of_the_world():
    world = spawned(scene(stage=()))
    assert world.step(STILL).view.root[1] == pytest.approx(STANDING - 9.8 * 0.5**2 / 2, abs=0.002)
    assert world.step(STILL).view.root[1] == pytest.approx(STANDING - 9.8 / 2, abs=0.005)


@pytest.mark.parametrize("height", [0.35, 0.45, 0.55])
def test_a_seat_holds_the_pelvis(height):
    bent = {"left_hip": (-1.5, 0, 0), "right_hip": (-1.5, 0, 0), "left_knee": (0.8, 0, 0), "right_knee": (0.8, 0, 0)}
    seated = pose(-0.35, height, left_elbow=(0, -1.3, 0), right_elbow=(0, 1.3, 0), **bent)
    world = spawned(scene(block("couch", (0, 0, 0.45), (1.5, height, 0.6), category="couch")), "couch")
    last = simulate(world, [glide(pose(), seated), glide(seated, seated)])[-1]
    assert (14, "pelvis", "couch", False) in {contact[:4] for contact in last.contacts}
    assert last.view.root[1] == pytest.approx(height + 0.16, abs=0.02)


def test_a_sleeping_object_is_knocked_over_and_passes_the_blow_on():
    lamp = block("lamp", (0, 0, -0.7), (0.3, 1.2, 0.15), category="potted_plant", mass=2.0)
    world = spawned(scene(lamp, block("box", (0, 0, -1.8), (0.3, 0.2, 0.3), mass=0.3)), "potted_plant")
    before = simulate(world, [STILL, STILL])[-1]
    steps = simulate(world, [glide(pose(), pose(0.9)), STILL, STILL, STILL])
    assert {contact.dynamic for result in steps for contact in result.contacts if contact.other == "lamp"} == {True}
    assert "box" not in touched(steps)
    assert ("box", "lamp") in {pair[1:] for result in steps for pair in result.pairs}
    assert before.view.target_boxes[0, 1, 1] == pytest.approx(1.2, abs=0.002)
    assert steps[-1].view.target_boxes[0, 1, 1] < 0.6


def test_what_lies_on_a_table_falls_when_the_table_is_pushed_away():
    table = block("table", (0, 0, -0.6), (0.5, 0.9, 0.2), mass=3.0)
    world = spawned(scene(table, block("book", (0, 0.9, -0.6), (0.1, 0.05, 0.1), mass=0.2)))
    resting = simulate(world, [STILL, STILL])[-1]
    assert (14, "book", "table") in resting.pairs
    assert simulate(world, [FORWARD, FORWARD, STILL, STILL])[-1].poses.object_position[-1, 0, 2] < 0.3


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ("box", (0.3, 0.4, 0.2)),
        ("cylinder", (0.3, 0.4, 0.3)),
        ("cylinder", (0.3, 0.4, 0.2)),
        ("ellipsoid", (0.4, 0.2, 0.3)),
    ],
)
def test_an_untouched_object_comes_to_a_dead_rest_where_it_was_put(shape, size):
    world = spawned(scene(block("thing", (2, 0, -1), size, mass=1.0, yaw=0.7, shape=shape)))
    poses = simulate(world, [STILL] * 3)[-1].poses
    np.testing.assert_allclose(poses.object_position[-1, 0], (-2, -1, size[1] / 2), atol=0.003)
    assert not np.ptp(poses.object_position, axis=0).any()
    assert not np.ptp(poses.object_rotation, axis=0).any()


def test_a_turned_part_collides_where_it_is_drawn():
    beam = Part("cylinder", (1, 1.2, 0), (0.1, 1.0, 0.1), GREY, rotation=(0, 0, np.pi / 2))  # from x = 0.5 to 1.5
    thing = replace(block("beam", (0, 0, 0), (1, 1, 1), category="tv"), parts=(beam,), yaw=np.pi / 2)
    steps = simulate(spawned(scene(thing), "tv"), [FORWARD, FORWARD])
    np.testing.assert_allclose(steps[-1].view.target_boxes, [[[-0.05, 1.15, -1.5], [0.05, 1.25, -0.5]]], atol=1e-9)
    assert "beam" in touched(steps)
    assert steps[-1].view.root[2] == pytest.approx(-0.4, abs=0.06)


def test_parts_that_are_not_solid_do_not_collide():
    curtain = Part("box", (0, 1, -0.3), (2, 2, 0.1), GREY, solid=False)
    thing = replace(block("curtain", (0, 0, 0), (1, 1, 1)), parts=(curtain,))
    assert spawned(scene(thing, stage=(FLOOR, curtain))).step(FORWARD, render=False).view.root[2] < -0.45


def test_the_ego_image_shows_the_body_and_counts_the_targets_pixels():
    world = spawned(scene(block("tv", (0, 0, -2), (1, 1, 0.2), category="tv")), "tv")
    reaching = pose(left_shoulder=(0, -1.5, 0), right_hip=(-0.9, 0, 0))
    views = (
        world.step(STILL).view,
        simulate(world, [glide(pose(), reaching)]) and world.step(glide(reaching, reaching)).view,
    )
    upright, reached = (np.asarray(Image.open(BytesIO(view.png))).astype(int) for view in views)
    assert upright.shape == (448, 448, 3)
    hue = upright[-1, 224] / upright[-1, 224].sum()
    assert hue == pytest.approx(np.divide(SHIRT, sum(SHIRT)), abs=0.02)
    for view, image in zip(views, (upright, reached), strict=True):
        assert view.target_pixels == np.count_nonzero(image[..., 0] > 3 * image[..., 1]) > 5000

    def skin(image):
        return np.count_nonzero((image[..., 0] > 1.4 * image[..., 2]) & (image[..., 0] < 2 * image[..., 2]))

    assert skin(reached) > skin(upright) + 1000


def test_posed_parts_follow_the_simulated_body():
    bent = pose(0.3, left_elbow=(0, -1, 0), right_hip=(-0.7, 0, 0), spine1=(0.3, 0.2, 0))
    result = spawned(scene()).step(glide(pose(), bent), render=False)
    shapes = Shapes.of([posed_parts(result.poses)])
    links = result.view.body_points[1:]
    assert (np.abs(links[:, None] - shapes.center) <= shapes.reach() + 1e-3).all(axis=-1).any(axis=-1).all()
    assert shapes.bounds(0)[0, 1] == pytest.approx(0, abs=0.01)


def test_a_world_is_unaffected_by_its_neighbours_and_by_rendering():
    cluttered = scene(*(block(f"box{i}", (0.05 * i, 0, -0.4 * i), (0.3, 0.5, 0.3), mass=1.0) for i in (1, 2, 3)))
    alone = simulate(spawned(cluttered), [FORWARD] * 3)
    assert "box1" in touched(alone)

    neighbour, world = spawned(scene()), spawned(cluttered)
    for expected in alone:
        neighbour.step(FORWARD, render=False)
        result = world.step(FORWARD)
        neighbour.close()
        neighbour = spawned(cluttered)
        assert pickle.dumps(result.poses) == pickle.dumps(expected.poses)
        assert (result.contacts, result.pairs) == (expected.contacts, expected.pairs)


def test_a_closed_world_cannot_reach_the_one_that_took_its_place():
    old = spawned(scene())
    old.step(STILL, render=False)
    old.close()
    new = spawned(scene())
    old.close()
    with pytest.raises(RuntimeError, match="closed"):
        old.step(FORWARD)
    assert new.step(STILL, render=False).view.root[2] == pytest.approx(0, abs=0.01)


def test_contacts_can_be_left_out():
    assert spawned(scene(), contacts=False).step(STILL, render=False).contacts == []


@pytest.mark.parametrize("scale", [0.5, 30, 1e8])
def test_wild_motion_leaves_every_result_finite(scale):
    world = spawned(scene(block("box", (0, 0, -0.5), (0.3, 0.5, 0.3), mass=1.0)))
    for chunk in np.random.default_rng(0).normal(size=(2, 15, 75)) * scale:
        result = world.step(chunk)
        assert all(np.isfinite(array).all() for array in (*vars(result.poses).values(), result.view.body_points))


@pytest.mark.parametrize("chunk", [FORWARD * np.nan, FORWARD + np.inf, FORWARD * 1e38, FORWARD[:, :69], FORWARD[:0]])
def test_a_bad_chunk_is_refused_and_changes_nothing(chunk):
    world = spawned(scene())
    with pytest.raises(ValueError, match="motion"):
        world.step(chunk)
    assert world.step(STILL, render=False).view.root == pytest.approx((0, STANDING, 0), abs=0.01)


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="has no toilet"):
        EmbeddedWorld(scene(), "toilet")
    with pytest.raises(RuntimeError, match="not been reset"):
        EmbeddedWorld(scene(), "bed").step(STILL)
    with pytest.raises(RuntimeError, match="reset once"):
        spawned(scene()).reset(pose())


def test_nothing_is_printed():
    script = """
from clawfleet.engine.world.embedded import EmbeddedWorld
from tests.engine.world.small_scenes import *
world = EmbeddedWorld(scene(block("ball", (0, 0, -0.5), (0.3, 0.2, 0.3), mass=1.0, shape="ellipsoid")), "bed")
world.reset(pose())
world.step(FORWARD)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, check=True)
    assert (done.stdout, done.stderr) == (b"", b"")


class Sluggish(EmbeddedWorld):
    def step(self, chunk, *, render=True):
        return super().step(chunk[[0] * len(chunk)], render=render)


def test_a_listed_world_is_run_recorded_and_replayed(tmp_path, monkeypatch):
    monkeypatch.setitem(config.HOUSE_WORLDS, "sluggish", f"{__name__}:Sluggish")
    flags = {"agent": "oracle", "episodes": "builtin:1", "max_steps": 2, "serial": True, "world": "sluggish"}
    assert clawfleet.run(clawfleet.RunConfig(output=tmp_path, **flags)).complete
    assert json.loads((tmp_path / "run.json").read_bytes())["settings"]["world"] == "sluggish"
    replayed = json.loads(invoke("replay", tmp_path, "--json").stdout)
    assert replayed["ok"] and replayed["rollouts"][0]["world"] == "sluggish"
    monkeypatch.setitem(config.HOUSE_WORLDS, "sluggish", config.HOUSE_WORLDS["bullet"])
    assert invoke("replay", tmp_path).exit_code == 1
