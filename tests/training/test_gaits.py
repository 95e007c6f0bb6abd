import numpy as np
import pytest

from clawfleet.engine.motion import frames
from clawfleet.engine.motion.frames import TOES, heading, posed_joints, stated_joints
from clawfleet.engine.motion.rig import to_frames
from clawfleet.engine.skeleton import JOINTS
from clawfleet.training.evaluation import foot_slide, joint_mismatch, ratios
from clawfleet.training.gaits import TIMES, plan_chunk, recentre, spline, standing
from clawfleet.training.synthetic import SKILLS, draw_commands, generate_chunks, seed_frames


@pytest.fixture(scope="module")
def data():
    return generate_chunks(np.random.default_rng(0), 200, 4)


def steady_walk(distance):
    """The third chunk, (15, 219); the left foot leads it."""
    bodies = standing(1)
    for _ in range(3):
        future = plan_chunk(bodies, "walk_forward", np.array([[0, distance, 0]]))
        bodies = recentre(future)
    return to_frames(future.controls)[0]


def test_a_spline_meets_its_knots_and_holds_beyond_them():
    curve = spline((0.2, 1.0, 0.0), (0.4, np.array([3.0, 5.0]), 2.0), (0.8, -1.0, 0.0))
    assert curve[:, TIMES <= 0.2] == pytest.approx(1)
    assert curve[:, 5] == pytest.approx([3, 5])
    assert curve[:, TIMES >= 0.8] == pytest.approx(-1)


@pytest.mark.parametrize("before", SKILLS)
def test_every_skill_meets_its_command_after(before):
    rng = np.random.default_rng(1)
    first_commands = draw_commands(rng, before, 4)
    first = plan_chunk(standing(4), before, first_commands)
    for skill in SKILLS:
        commands = draw_commands(rng, skill, 4)
        second = to_frames(plan_chunk(recentre(first), skill, commands).controls)
        for i, past in enumerate(to_frames(first.controls)):
            state = frames.recentre(past[None])[0]
            placed = frames.transform(second[i], state.rotation, state.translation + np.array([0, state.floor, 0]))
            rollout = np.concatenate([seed_frames()[-1:], past, placed])
            found = ratios([[(before, first_commands[i]), (skill, commands[i])]], rollout[None])
            assert all(values == pytest.approx(1, abs=0.01) for values in found.values()), (skill, found)
            assert (
                skill == "sit"
                or stated_joints(second[i, -1])[0, 1] - stated_joints(second[i, -1])[TOES, 1].min() > 0.92
            )


def test_histories_are_centred_as_the_engine_centres_them(data):
    for chunks in data.values():
        for history in chunks.frames[-10:, :5]:
            state = frames.recentre(history[None])[0]
            assert np.abs(state.rotation - np.eye(3)).max() < 1e-5 and np.abs(state.translation).max() < 1e-6
            assert -1e-6 < state.floor < 0.03  # a pelvis that is perturbed upwards can lift the feet


@pytest.mark.parametrize("skill", SKILLS)
def test_chunks_are_consistent_smooth_and_planted(data, skill):
    chunks = data[skill].frames
    assert joint_mismatch(chunks).max() < 1e-5
    assert (
        np.linalg.norm(np.diff(stated_joints(chunks), 2, axis=1), axis=-1).max() < 0.25
    )  # an IK flip gives 0.4 or more
    assert foot_slide(chunks).mean() < 0.0005
    assert stated_joints(chunks)[:, 5:, TOES, 1].min() > (-0.26 if skill == "step_climb_down" else -0.005)
    assert np.array_equal(chunks[:, 5:-1, frames.VELOCITIES], np.diff(chunks[:, 5:, frames.POSITIONS], axis=1))


def test_a_walk_rolls_from_heel_to_toe_and_swings_the_opposite_arm():
    place = dict(zip(JOINTS, posed_joints(steady_walk(0.6)).swapaxes(0, 1), strict=True))
    strike, toe_off = 6, 8
    assert place["left_foot"][strike, 1] > 0.04 and place["left_foot"][-1, 1] == pytest.approx(0, abs=1e-4)
    assert place["right_ankle"][toe_off, 1] > 0.11 and place["right_foot"][toe_off, 1] == pytest.approx(0, abs=1e-4)
    assert place["right_hand"][strike, 2] - place["left_hand"][strike, 2] > 0.3
    assert 0.02 < np.ptp(place["pelvis"][:, 1]) < 0.05
    assert 0.005 < np.ptp(place["pelvis"][:, 0]) < 0.03
    assert np.abs(place["left_hand"][:, 0]).max() < 0.27


def test_the_shoulders_stay_square_while_the_hips_twist():
    walk = steady_walk(0.6)
    across = (
        stated_joints(walk)[:, JOINTS.index("left_shoulder")] - stated_joints(walk)[:, JOINTS.index("right_shoulder")]
    )
    assert np.degrees(np.abs(heading(walk)).max()) > 3
    assert np.abs(across[:, 1:]).max() < 0.004
