import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.engine.skeleton import FPS
from clawfleet.engine.world.body import HUMANOID, posed_parts
from clawfleet.engine.world.frames import swap_frame
from clawfleet.react.act import limits
from clawfleet.react.act.movement import follow, interpolate, plan_movement, walk_path
from clawfleet.react.plan import REST_LEFT, REST_RIGHT, Keyframe, Plan
from tests.react.support import OBSERVER

FRAMES = 40
PALM = HUMANOID.parts["left_wrist"][0]

numbers = st.floats(-1.5, 1.5) | st.floats(-1000, 1000)
triples, seconds = st.tuples(numbers, numbers, numbers), numbers.map(abs)
keyframes = st.builds(Keyframe, t=seconds, left_hand=triples, right_hand=triples, knee_bend=numbers)
plans = st.builds(Plan, walking_cmd=triples, walking_duration=seconds, keyframes=st.lists(keyframes, max_size=4))


def palms(plan, frame):
    """Of the posed body, in the body frame of the freeze."""
    parts = posed_parts(plan_movement(plan, OBSERVER, FRAMES).motion, frame)
    return OBSERVER.to_body([part.center for part in parts if part.size == PALM.size])


def holding(left, bend=0.0, t=0.0, walk=(0, 0, 0)):
    key = Keyframe(t=t, left_hand=left, right_hand=REST_RIGHT, knee_bend=bend)
    return Plan(walking_cmd=walk, walking_duration=0.5, keyframes=(key,))


def fastest(path, order=1):
    return np.linalg.norm(np.diff(path, order, axis=0), axis=-1).max() * FPS**order


@pytest.mark.parametrize(
    ("point", "bend"),
    [((0.45, 0.1, -0.2), 0), ((0.2, 0.2, 0.6), 0), ((0.75, 0, -0.1), 0), ((0, 0.7, 0.1), 0), ((0.5, 0.1, -0.9), 1)],
)
def test_a_palm_starts_at_rest_and_arrives_at_a_point_within_reach(point, bend):
    assert palms(holding(point, bend), 0) == pytest.approx(np.array([REST_LEFT, REST_RIGHT]), abs=0.005)
    assert palms(holding(point, bend), -1)[0] == pytest.approx(point, abs=0.005)


def test_a_far_point_is_reached_for_and_not_reached():
    forward, _, up = palms(holding((30, 0.2, 0)), -1)[0]
    assert 0.7 < forward < 1.05
    assert abs(up) < 0.15


def test_a_keyframe_that_leaves_time_is_met_on_time():
    point = 0.4, 0.25, -0.05
    assert palms(holding(point, t=0.8), 12)[0] == pytest.approx(np.add(REST_LEFT, point) / 2, abs=0.005)


def test_the_hands_end_where_the_scores_take_them_to_be():
    plan = holding((0.4, 0.1, 0), t=1, walk=(0.8, -0.6, 1.0))
    assert palms(plan, -1) == pytest.approx(plan.hands()[-1], abs=0.03)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(plans)
def test_no_plan_is_faster_than_the_limits(plan):
    base, yaw = walk_path(plan, FRAMES)
    assert fastest(base) <= limits.WALK_SPEED + 1e-6
    assert fastest(yaw[:, None]) <= limits.TURN_SPEED + 1e-6
    wanted = interpolate(
        REST_LEFT, [key.t for key in plan.keyframes], [key.left_hand for key in plan.keyframes], FRAMES
    )
    hand = follow(REST_LEFT, wanted, limits.HAND_SPEED, limits.HAND_ACCELERATION)
    assert fastest(hand) <= limits.HAND_SPEED + 1e-6
    assert fastest(np.vstack([REST_LEFT, hand]), 2) <= limits.HAND_ACCELERATION + 1e-6

    motion = plan_movement(plan, OBSERVER, FRAMES).motion
    assert np.isfinite(motion.body_pose).all()
    pelvis = swap_frame(motion.transl + HUMANOID.shift)
    assert 0.45 < pelvis[:, 1].min() <= pelvis[:, 1].max() < 0.96
