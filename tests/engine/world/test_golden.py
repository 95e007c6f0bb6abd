from functools import cache

import numpy as np
import pytest

from clawfleet.engine.world import quaternions as quat
from clawfleet.engine.world.body import HUMANOID
from clawfleet.engine.world.camera import ego_camera
from clawfleet.engine.world.frames import MOTION_TO_TRAJ, TargetMotion, swap_frame
from tests.data import needs_release
from tests.engine.world.recorded import CASES, arrays, every_case, outcome, recorded_rows, release_body, replay


@cache
def with_release_body(name):
    return replay(name, release_body())


def degrees_between(a, b):
    """Of two arrays of rotation vectors."""
    turn = quat.multiply(quat.from_rotvec(-a.astype(float)), quat.from_rotvec(b.astype(float)))
    return np.degrees(quat.length(quat.to_rotvec(turn)))


@every_case
def test_generated_rows_become_the_recorded_wanted_pose(name):
    """Only the first pose is recorded before physics touches it, as body points: the first is its translation."""
    data = arrays(name)
    motion = TargetMotion.of(data["initial_xb_world_75"][None])
    np.testing.assert_allclose(swap_frame(motion.transl[0]), data["initial_body_points"][0], atol=1e-5)


@needs_release
@every_case
def test_the_release_body_spawns_as_recorded(name):
    data, spawn = arrays(name), with_release_body(name).spawn
    points, recorded = spawn.view.body_points, data["initial_body_points"]
    np.testing.assert_allclose(points[:2], recorded[:2], atol=1e-5)
    assert points.shape == recorded.shape
    assert np.linalg.norm(points[:, None] - recorded, axis=-1).min(axis=0).max() < 1e-5  # the links' order differs
    assert spawn.object_names == tuple(data["object_names"])
    assert spawn.targets == tuple(CASES[name]["targets"])
    np.testing.assert_allclose(spawn.poses.object_position[0], data["initial_object_position"], atol=1e-5)
    np.testing.assert_allclose(abs((spawn.poses.object_rotation[0] * data["initial_object_rotation"]).sum(-1)), 1, 1e-5)
    floor = max(y for y in spawn.floor_hits if y <= spawn.body_min_y + 0.05)
    assert floor == pytest.approx(CASES[name]["body_scene"]["episode_floor_y"] + 0.01, abs=1e-3)  # the stage's skin


@needs_release
@every_case
def test_the_release_body_stays_within_the_port_bounds(name):
    result, bounds = with_release_body(name), CASES[name]["port_bounds"]
    error = np.linalg.norm(result.steps[-1].poses.transl[-1] - arrays(name)["transl"][-1])
    ours, theirs = ({row[:3] for row in rows} for rows in (result.rows, recorded_rows(name)))
    assert 1000 * error <= bounds["final_root_mm"]
    assert len(ours & theirs) / len(ours | theirs) >= bounds["overlap"]


@needs_release
@every_case
def test_the_release_body_meets_the_recorded_outcome(name):
    data, result = arrays(name), with_release_body(name)
    assert outcome(name, result.rows) == outcome(name, recorded_rows(name))
    names = data["object_names"]
    recorded_pairs = {frozenset(names[[a, b]]) for _, a, b in data["pair_contacts"]}
    assert {frozenset(pair[1:]) for played in result.steps for pair in played.pairs} == recorded_pairs
    np.testing.assert_allclose(result.steps[-1].poses.object_position[-1], data["object_position"][-1], atol=0.1)
    np.testing.assert_allclose(result.steps[-1].view.target_boxes, data["final_target_boxes"], atol=0.1)


@needs_release
@every_case
def test_the_release_body_tracks_the_recorded_rotations(name):
    data, steps = arrays(name), with_release_body(name).steps
    joints = degrees_between(np.concatenate([s.poses.body_pose for s in steps])[:, :21], data["body_pose"][:, :21])
    root = degrees_between(np.concatenate([s.poses.global_orient for s in steps]), data["global_orient"])
    # These bounds are ours: just above the joint errors known for pybullet, and twice that for the root.
    bound = 7 if name == "trip" else 3
    assert joints.mean() < bound
    assert root.mean() < 2 * bound


@needs_release
@every_case
def test_the_ego_camera_and_its_target_pixels_match_at_the_spawn(name):
    data, result = arrays(name), with_release_body(name)
    np.testing.assert_allclose(result.camera, data["ego_camera"][0], atol=1e-5)
    assert result.spawn.view.target_pixels == pytest.approx(data["target_pixels"][0], abs=2)


@every_case
def test_the_ego_camera_sits_where_the_recorded_eyes_put_it(name):
    data = arrays(name)
    recorded, links = data["ego_camera"][-1], list(data["link_names"])
    left, right = (data["final_body_points"][2 + links.index(f"{side}_eye_smplhf")] for side in ("left", "right"))
    # The head's x runs from the right eye to the left, and the eyes' rest offset from the head fixes the rest.
    across = (left - right) / np.linalg.norm(left - right)
    outward = (left + right) / 2 - data["final_body_points"][2 + links.index("head")]
    outward -= across * (outward @ across)
    outward /= np.linalg.norm(outward)
    rise = np.arctan2(0.042642, 0.066147)
    forward = np.cos(rise) * outward - np.sin(rise) * np.cross(outward, across)
    head = np.column_stack([across, np.cross(forward, across), forward])
    np.testing.assert_allclose(ego_camera(left, right, head).matrix, recorded, atol=1e-4)


@every_case
def test_our_body_is_blocked_carried_and_seated_like_the_recorded_one(name):
    data = arrays(name)
    # Our root shift differs, so the motion is moved to put our pelvis where the recorded one starts.
    shift = swap_frame(data["initial_body_points"][1] - data["initial_body_points"][0]) - HUMANOID.shift
    result = replay(name, HUMANOID, MOTION_TO_TRAJ.inv().apply(shift))
    ours, theirs = outcome(name, result.rows), outcome(name, recorded_rows(name))
    del ours["groups"], theirs["groups"]  # which limb touches depends on the body's build
    assert ours == theirs
    assert np.linalg.norm(result.steps[-1].view.root - data["final_body_points"][1]) < 0.15
