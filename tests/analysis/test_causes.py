import shutil
from dataclasses import replace

import numpy as np
import pytest

import clawfleet
from clawfleet.analysis.causes import Difficulty, Evidence, difficulty, read_trail, root_cause
from clawfleet.analysis.episodes import analyse
from clawfleet.analysis.maps import build
from clawfleet.analysis.maps.build import build_house_map, lattice_points, rooms_at
from clawfleet.analysis.maps.scene_map import Routes, build_map, read_map, read_scene_source, write_map
from clawfleet.analysis.results import load_run
from clawfleet.engine.metrics.score import Trail
from clawfleet.engine.tasks.split import builtin_episodes
from clawfleet.errors import InputError
from tests.data import GOLDEN, needs_habitat
from tests.releases import room_release, write

ROLLOUT = "boxroom_ep1_couch/rollout_00"


def ground_of(quads, goal, obstacles=(), room=lambda points: np.full(len(points), -1)):
    """Each quad is (x0, z0, x1, z1, height at x0, height at x1)."""
    corners = np.array([[(a, y, b), (c, h, b), (c, h, d), (a, y, d)] for a, b, c, d, y, h in quads], float)
    points = lattice_points(np.concatenate([corners[:, [0, 1, 2]], corners[:, [0, 2, 3]]]))
    left = np.where(np.linalg.norm(points - goal, axis=1) < 0.06, 0, np.inf)
    boxes = np.array([[goal, goal]], float)
    return build_map(points, room(points), np.reshape(obstacles, (-1, 2, 3)), {"couch": (boxes, left)})


CORNER = [(0, 0, 4, 0.02, 0, 0), (3.98, 0, 4, 3, 0, 0)]  # two passages, each narrower than a cell


@pytest.mark.parametrize(
    ("measures", "tier"),
    [
        ((3.5, 2, 2.5), "easy"),
        ((8, 2, 2.5), "easy"),
        ((3.51, 3, 0), "medium"),
        ((8.01, 1, 0), "medium"),
        ((8, 5, 5), "medium"),
        ((8, 5, 5.01), "hard"),
        ((9, 6, 0), "hard"),
        ((9, 6, 6), "hard"),
    ],
)
def test_a_tier_is_the_mean_of_three(measures, tier):
    assert Difficulty(*measures).tier == tier


def test_a_route_is_measured_by_length_turns_rooms_and_what_stands_by_it():
    cabinet, far = [(0, 0, -1.5), (0.9, 1, -0.95)], [(0, 0, -2), (4, 1, -1.05)]
    rug, on_a_shelf = [(0, 0, -1), (4, 0.02, 1)], [(0, 0.8, 0), (4, 1, 1)]
    ground = ground_of(CORNER, (4, 0, 3), [cabinet, far, rug, on_a_shelf], lambda points: points[:, 0] // 1.5)
    length, choices, obstacles = difficulty(ground, "couch", (0, 0, 0))
    assert length == pytest.approx(6.95, abs=0.05) and choices == 1 + 3
    assert obstacles == pytest.approx(3 / 14, abs=1e-3)
    assert difficulty(ground, "couch", (4, 0, 1)) == (2, 1, 0) and difficulty(ground, "couch", (4, 0, 3)) == (0, 1, 0)


def test_a_route_takes_the_stairs_and_crosses_no_wall():
    down, ramp, up = (0, 0, 3, 2, 0, 0), (3, 0, 7, 0.4, 0, 2.8), [(7, 0, 7.4, 2, 2.8, 2.8), (0, 1, 7, 2, 2.8, 2.8)]
    ground = ground_of([down, ramp, *up, (0, 2.45, 3, 4, 0, 0)], (0, 2.8, 1))
    assert difficulty(ground, "couch", (0, 0, 1)).route_m == pytest.approx(14.5, abs=0.2)
    assert ground.geodesics("couch", [(1, 3.7, 1), (1, 0.9, 1)]) == pytest.approx([1, 13.5], abs=0.2)
    assert difficulty(ground, "couch", (1, 0, 2.5)) is None and difficulty(ground, "bed", (0, 0, 1)) is None


def test_routes_in_a_house_with_stairs_are_as_long_as_the_split_says():
    ground, episodes = build_house_map("house01"), [e for e in builtin_episodes() if e.scene_id == "house01"]
    starts = [(-a, c, b) for a, b, c in (e.init_offset for e in episodes)]
    lengths = [difficulty(ground, e.object_category, at).route_m for e, at in zip(episodes, starts, strict=True)]
    assert lengths == pytest.approx([e.geodesic_distance for e in episodes], abs=0.09) and len(lengths) > 25


def test_a_map_is_read_back_unless_it_is_damaged_stale_or_newer(tmp_path):
    path, ground = tmp_path / "map.npz", ground_of(CORNER, (4, 0, 3))
    write_map(path, ground, "abc")
    assert difficulty(read_map(path, "abc"), "couch", (0, 0, 0)) == difficulty(ground, "couch", (0, 0, 0))
    assert read_map(path, "other") is None
    path.write_bytes(path.read_bytes()[:-50])
    assert read_map(path, "abc") is None
    targets, metres, onward = ground.routes["couch"]
    write_map(path, replace(ground, routes={"couch": Routes(targets, metres, np.r_[1, -1, onward[2:]])}), "abc")
    assert read_map(path, "abc") is None  # a route would go round for ever
    np.savez(path, version=2)
    with pytest.raises(InputError, match="version: 2 is unknown"):
        read_map(path, "abc")


def test_without_habitat_a_map_kept_by_one_run_serves_all(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "find_spec", lambda name: None)
    first, second = (tmp_path / "a", tmp_path / "b")
    for tree in first, second:
        tree.mkdir()
        shutil.copytree(GOLDEN / "world" / "rollout" / ROLLOUT, tree / ROLLOUT, copy_function=shutil.copyfile)
    (bare,) = analyse([load_run(second)])
    assert (bare.rows[0].difficulty, bare.rows[0].cause) == (None, "nav_undetermined")
    assert "once where Habitat is installed" in bare.notes[0] and not (second / "maps").exists()

    ground = ground_of([(-4, 0, 0, 1, 0, 0)], (-4, 0, 0.6))
    write_map(first / "maps" / "boxroom.npz", ground, read_scene_source(first / ROLLOUT).digest)
    analyse([load_run(second), load_run(first)])
    (mapped,) = analyse([load_run(second)])
    assert (mapped.rows[0].route_m, mapped.rows[0].cause) == (pytest.approx(3, abs=0.05), "nav_stopped_far")
    assert "Easy / medium / hard: 1 / 0 / 0 of these 1; the authors count 281 / 559 / 378" in mapped.notes[-1]
    assert "No rooms are annotated in 1 of 1 scenes" in mapped.notes[-2]


def add_rooms(scenes, *rooms):
    """Where HSSD has them. Each is a floor's height, and corners as (x, z)."""
    regions = [
        {"name": "room", "poly_loop": [(x, y, z) for x, z in corners], "floor_height": y, "extrusion_height": 2.8}
        for y, corners in rooms
    ]
    return write(scenes / "semantics" / "scenes" / "boxroom.semantic_config.json", {"region_annotations": regions})


def test_a_point_is_in_the_first_room_that_holds_it_on_its_own_storey(tmp_path):
    points = np.array([(0.5, 0, 3), (3, -0.2, 1), (3, 0, 3), (3, 2.8, 1), (-1, 0, 1), (3, 5.6, 1)])
    dataset, square = tmp_path / "dataset.json", [(0, 0), (4, 0), (4, 4), (0, 4)]
    assert (rooms_at(dataset, "boxroom", points) == -1).all()
    bent = [(0, 0), (4, 0), (4, 1.5), (4, 1.5), (1, 1.5), (1, 4), (0, 4)]
    path = add_rooms(tmp_path, (0, bent), (2.8, square), (0, []), (0, square))
    assert rooms_at(dataset, "boxroom", points).tolist() == [0, 0, 3, 1, -1, -1]
    write(path, {"region_annotations": [{"poly_loop": []}]})
    with pytest.raises(InputError, match=r"semantic_config.json: region_annotations.0.floor_height: required"):
        rooms_at(dataset, "boxroom", points)


@needs_habitat
def test_a_habitat_scene_is_mapped_with_its_static_objects_and_rooms(tmp_path, monkeypatch):
    root = room_release(tmp_path / "release")
    add_rooms(root / "scene", *((0, [(x, -5), (x, 5), (-2, 5), (-2, -5)]) for x in (-5, 5)))
    flags = {"episodes": "fullval", "episode_id": "1", "agent": "random", "weights": "builtin", "gpus": "none"}
    result = clawfleet.run(
        clawfleet.RunConfig(output=tmp_path / "run", release=root, max_steps=2, serial=True, **flags)
    )
    shutil.rmtree(result.output / "maps", ignore_errors=True)
    (found,) = analyse([result])
    ground, (row,) = found.maps["boxroom"], found.rows
    assert (row.route_m, row.choice_points) == (pytest.approx(4.15 - 0.45 - 1, abs=0.1), 2)  # from x = -1 to the couch
    floor = ground.points[ground.points[:, 1] < 0.15][:, ::2]
    bed, crate = (np.linalg.norm(floor - place, axis=1).min() for place in ((-2.9, 4), (0, 2)))
    assert bed > 0.1 > crate  # the crate is loose
    assert len(ground.loose) == 5 and len(ground.obstacles) == 8

    folder = result.output / row.folder
    recorded = read_trail(folder, None, generated=False)
    (folder / "trail.json").unlink()
    np.testing.assert_allclose(read_trail(folder, None, generated=False).pelvis, recorded.pelvis, atol=1e-3)

    tree = tmp_path / "tree"
    shutil.copytree(folder, tree / ROLLOUT)
    moved = root.rename(tmp_path / "moved")
    assert analyse([load_run(tree)], release=moved)[0].rows[0].route_m == row.route_m
    shutil.rmtree(tree / "maps")
    write(scene := moved / "scene/scenes/boxroom.scene_instance.json", scene.read_text() + " ")
    with pytest.raises(InputError, match="not the file that the run used"):
        analyse([load_run(tree)], release=moved)
    monkeypatch.setattr(build, "find_spec", lambda name: None)
    assert analyse([result])[0].rows == found.rows


def evidence(skills=(), stride=0.0, pixels=(0,), gap=9.0, start_m=9.0, **success):
    pelvis = [(stride * step, 0.9, 0) for step in range(len(skills) + 1)]
    trail = Trail(skills=skills, pelvis=pelvis, target_gaps=[gap], pixels=pixels, claimed_last=False)
    flags = dict.fromkeys(("find_sr", "geo_find_sr", "nav_sr_20cm", "interact_sr", "is_interact_episode"), False)
    success = flags | {"active_stop": False, "find_pixel_threshold": 100} | success
    return Evidence(category="tv", success=success, trail=lambda: trail, scene_map=None, start_m=start_m)


WALK, NO_RULE_YET = ["walk_forward"], "find_undetermined"  # "gave up" needs a map


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"gap": 1.5, "start_m": 30}, "find_near_not_in_view"),
        ({"gap": 1.51, "start_m": 20.01, "skills": WALK * 8}, "find_too_far"),
        ({"start_m": 20, "skills": WALK * 30, "stride": 0.099}, "find_stuck"),
        ({"skills": WALK * 8}, "find_stuck"),
        ({"skills": WALK * 8, "stride": 0.101}, NO_RULE_YET),
        ({"skills": WALK * 7 + ["turn"] + WALK * 7}, NO_RULE_YET),
        ({"skills": ["turn"] * 25, "stride": 0.079}, "find_ineffective"),
        ({"skills": ["turn"] * 25, "stride": 0.081}, NO_RULE_YET),
        ({"skills": ["turn"] * 24 + ["sit"] + ["turn"] * 24}, NO_RULE_YET),
        ({"find_sr": True, "gap": 0.2}, "nav_arrived_unaware"),
        ({"find_sr": True, "gap": 0.2, "active_stop": True, "pixels": [100, 0]}, "nav_lost"),
        ({"find_sr": True, "gap": 0.21, "pixels": [99] * 71 + [100]}, "nav_found_late"),
        ({"find_sr": True, "pixels": [99] * 70 + [100]}, "nav_ineffective"),
        ({"find_sr": True, "pixels": [100, 99], "skills": WALK * 8}, "nav_lost"),
    ],
)
def test_the_rules_hold_in_order_and_at_their_limits(facts, cause):
    assert root_cause(evidence(**facts)) == cause
