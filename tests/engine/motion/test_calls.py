import numpy as np
import pytest

from clawfleet.engine.motion.skills import PAPER_SKILLS, encoder_input
from clawfleet.engine.motion.solver import MotionCall, draw_noise
from tests.engine.motion.cases import refusal

WALK, TURN, STAND = (PAPER_SKILLS[name][0] for name in ("walk_forward", "turn", "stand"))


def test_noise_is_standard_normal_and_depends_on_seed_episode_and_step_alone():
    arguments = [(1, "a", 11), (11, "a", 1), (1, "1a", 1), (1, "b", 11), (-1, "a", 11)]
    noises = np.array([draw_noise(*each) for each in arguments])
    assert noises.shape == (5, 15, 219) and noises.dtype == np.float32
    assert abs(noises.mean()) < 0.03 and abs(noises.std() - 1) < 0.03
    assert np.abs(np.corrcoef(noises.reshape(5, -1)) - np.eye(5)).max() < 0.08
    np.testing.assert_array_equal(draw_noise(1, "a", 11), noises[0])


def test_noise_is_the_same_in_every_process_and_version():
    np.testing.assert_array_equal(draw_noise(0, "episode", 0)[0, :3], np.float32([-0.34864876, 0.24412993, 1.1954725]))


def test_a_call_with_misshapen_frames_is_refused():
    line = refusal(MotionCall, "turn", 10.0, np.zeros((5, 75)), np.zeros((15, 219)))
    assert "history: expected shape (5, 219), found (5, 75)" in line


def test_a_condition_may_be_spelled_in_several_ways():
    assert encoder_input(WALK, [0.1, 0.4]) == encoder_input(WALK, np.array([0.1, 0.4, 0.0]))
    assert encoder_input(TURN, 75) == encoder_input(TURN, np.float32(75)) == encoder_input(TURN, [75.0]) == [1.0]
    assert encoder_input(STAND, None) == encoder_input(STAND, []) == []


def test_a_walk_of_no_length_has_finite_features():
    np.testing.assert_allclose(encoder_input(WALK, [0, 0]), np.zeros(8), atol=1e-7)


@pytest.mark.parametrize(("network", "condition"), [(WALK, 0.4), (TURN, None), (TURN, "5"), (STAND, 1.0)])
def test_a_condition_of_the_wrong_form_is_refused(network, condition):
    assert f"the condition of {network} takes" in refusal(encoder_input, network, condition)
