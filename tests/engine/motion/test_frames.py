import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from clawfleet.engine.motion import frames
from tests.engine.motion.cases import advance, assert_same_frames, each_chain, recorded


def standing():
    frame = np.zeros(219)
    frame[1] = 1.15
    frame[frames.POSITIONS][3:9] = [0.09, 0.87, 0.0, -0.09, 0.87, 0.0]  # the hips
    return np.tile(frame, (5, 1))


def chunk(state, degrees, shift):
    """Fifteen copies of the last frame, turned and shifted."""
    rotation = Rotation.from_euler("y", degrees, degrees=True).as_matrix()
    return frames.transform(np.tile(state.history[-1], (15, 1)), rotation, np.array(shift)).astype(np.float32)


@pytest.mark.golden
@each_chain
def test_recorded_futures_give_the_recorded_poses_and_histories(folder):
    chain = recorded(folder)
    state, _ = frames.initial_state(chain.weights.seed, chain.init_offset, chain.init_yaw)
    for history, future, expected in zip(chain.history, chain.future, chain.xb_world_75, strict=True):
        assert_same_frames(state.history, history)
        state, poses = advance(state, future)
        assert poses.dtype == np.float32
        assert_same_frames(poses, expected)


def test_a_hundred_rising_quarter_turns_close_their_square_through_180_degrees():
    state, first = frames.initial_state(standing(), (1.0, 2.0, 3.0), 0.0)
    np.testing.assert_allclose(first[:3], [1.0, 4.15, -2.0], atol=1e-6)
    for turn in range(1, 101):
        state, poses = advance(state, chunk(state, 90, [0.0, 0.2, 0.5]))
        heading = Rotation.from_euler("y", -90 * turn, degrees=True) * Rotation.from_rotvec(poses[-1, 3:6])
        assert heading.magnitude() < 1e-4
    np.testing.assert_allclose(poses[-1, :3], [1.0, 24.15, -2.0], atol=1e-4)
    assert state.floor == pytest.approx(23.0, abs=1e-4)
    np.testing.assert_allclose(state.history, standing(), atol=1e-4)


def test_neck_and_head_are_levelled_without_changing_the_callers_frames():
    state, _ = frames.initial_state(standing(), (0.0, 0.0, 0.0), 0.0)
    future = chunk(state, 0, [0.0, 0.0, 0.0])
    future[:, frames.POSE] = 0.25
    _, poses = advance(state, future)
    assert np.flatnonzero((poses[:, frames.POSE].reshape(15, 23, 3) == 0).all(axis=(0, 2))).tolist() == [11, 14]
    assert (future[:, frames.POSE] == 0.25).all()


def test_a_chunk_with_a_nan_never_reaches_the_world():
    state, _ = frames.initial_state(standing(), (0.0, 0.0, 0.0), 0.0)
    future = chunk(state, 0, [0.0, 0.0, 0.0])
    future[3, 20] = np.nan
    with pytest.raises(FloatingPointError, match="NaN"):
        advance(state, future)


def test_a_chunk_is_placed_with_the_same_bits_in_any_batch():
    random = np.random.default_rng(0)
    states = [frames.initial_state(standing(), random.normal(size=3), random.uniform(-180, 180))[0] for _ in range(19)]
    for futures in random.normal(size=(2, 19, 15, 219)).astype(np.float32):
        together = frames.advance_all(states, futures)
        for state, future, (after, poses) in zip(states, futures, together, strict=True):
            alone, alone_poses = advance(state, future)
            np.testing.assert_equal((vars(after), poses), (vars(alone), alone_poses))
        states = [after for after, _ in together]
