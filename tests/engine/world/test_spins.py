import numpy as np
from scipy.spatial.transform import Rotation

from clawfleet.engine.world.controller import limit_speeds, plan_joint_motion


def test_joints_turn_evenly_by_the_shorter_arc_in_their_own_axes():
    random = np.random.default_rng(0)
    start, turns = Rotation.from_rotvec(random.normal(size=(40, 3))), random.uniform(-1.7, 1.7, (40, 3))
    turns[0] = 0
    wanted = (start * Rotation.from_rotvec(turns)).as_quat() * random.choice([-1, 1], (40, 1))
    spins, path = plan_joint_motion(start.as_quat(), wanted, 0.5, 4)
    np.testing.assert_allclose(spins * 0.5, turns, atol=1e-7)
    for step, poses in enumerate(path):
        np.testing.assert_allclose((start.inv() * Rotation.from_quat(poses)).as_rotvec(), turns * step / 4, atol=1e-7)


def test_only_a_spin_over_the_limit_is_shortened():
    spins = np.array([[0.0, 0, 0], [1, 2, 2], [0, 6, -8]])
    limit_speeds(spins, 5.0)
    np.testing.assert_array_equal(spins, [[0, 0, 0], [1, 2, 2], [0, 3, -4]])
