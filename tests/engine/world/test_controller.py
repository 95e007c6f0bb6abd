import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from clawfleet.engine.skeleton import POSE_JOINTS
from clawfleet.engine.world import quaternions as quat
from clawfleet.engine.world.body import HUMANOID
from clawfleet.engine.world.controller import Controller, limit_speeds, plan_joint_motion
from clawfleet.engine.world.embedded import BulletPhysics
from clawfleet.engine.world.frames import TargetMotion
from tests.engine.world.small_scenes import FORWARD, STILL, glide, pose, scene


def follow(*chunks):
    """In empty space. The poses of the last chunk."""
    controller = Controller(BulletPhysics(scene(stage=()), HUMANOID.urdf), HUMANOID.shift)
    controller.reset(TargetMotion.of(STILL))
    return [controller.step(TargetMotion.of(chunk), contacts=False)[0] for chunk in chunks][-1]


def test_translation_is_relative_and_a_chunks_first_frame_stands_still():
    far_away = FORWARD + np.eye(75)[2] * 40
    np.testing.assert_allclose(-follow(far_away).transl[:, 1], np.linspace(0, 0.5, 15), atol=1e-4)


def test_the_root_turns_towards_its_absolute_rotation_by_at_most_30_degrees_a_frame():
    turned = pose(pelvis=(0, np.radians(100), 0))
    start, poses = TargetMotion.of(STILL).global_orient[0], follow(glide(turned, turned))
    turn = quat.multiply(quat.from_rotvec(-np.asarray(start)), quat.from_rotvec(poses.global_orient))
    np.testing.assert_allclose(np.degrees(quat.to_rotvec(turn)[[0, 1, 2, 14], 1]), [30, 60, 90, 100], atol=2)


def test_joints_reach_their_wanted_rotations_but_the_head_stays_straight():
    wanted = pose(left_knee=(1, 0, 0), right_elbow=(0, 0.8, 0.3), neck=(0.5, 0, 0), head=(0, 1, 0))
    reached = dict(zip(POSE_JOINTS, follow(glide(pose(), wanted)).body_pose[-1], strict=True))
    np.testing.assert_allclose([reached["left_knee"], reached["right_elbow"]], [(1, 0, 0), (0, 0.8, 0.3)], atol=0.01)
    assert not TargetMotion.of(wanted[None]).body_pose[0, [POSE_JOINTS.index("neck"), POSE_JOINTS.index("head")]].any()


def test_a_rise_is_dropped_each_frame_and_a_fall_is_kept():
    sag = 9.8 / 30**2 / 2  # in one frame, from rest
    rising = np.diff(follow(glide(pose(), pose(height=2.35))).transl[:, 2])
    assert rising[1:] == pytest.approx(0.1 - sag, abs=1e-4)
    sinking = np.diff(follow(glide(pose(), pose(height=0.81))).transl[:, 2])
    assert np.diff(sinking) == pytest.approx(-0.01 - 2 * sag, abs=1e-4)


def test_joints_turn_evenly_by_the_shorter_arc_in_their_own_axes():
    random = np.random.default_rng(0)
    start, turns = Rotation.from_rotvec(random.normal(size=(40, 3))), random.uniform(-1.7, 1.7, (40, 3))
    turns[0] = 0
    wanted = (start * Rotation.from_rotvec(turns)).as_quat() * random.choice([-1, 1], (40, 1))
    spins, path = plan_joint_motion(start.as_quat(), wanted, 0.5, 4)
    np.testing.assert_allclose(spins * 0.5, turns, atol=1e-7)
    for step, poses in enumerate(path):
        np.testing.assert_allclose((start.inv() * Rotation.from_quat(poses)).as_rotvec(), turns * step / 4, atol=1e-7)


def test_only_an_angular_velocity_over_the_limit_is_shortened():
    spins = np.array([[0.0, 0, 0], [1, 2, 2], [0, 6, -8]])
    limit_speeds(spins, 5.0)
    np.testing.assert_array_equal(spins, [[0, 0, 0], [1, 2, 2], [0, 3, -4]])
