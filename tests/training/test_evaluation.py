import numpy as np
import pytest

from clawfleet.engine.motion.frames import POSITIONS, TOES, posed_joints, transform
from clawfleet.engine.motion.rig import Y, axis_rotation
from clawfleet.training.evaluation import foot_slide, joint_mismatch, motion_distances, ratios
from clawfleet.training.synthetic import seed_frames


def glide(shift=(0, 0, 0), degrees=0):
    """A standing body carried through one chunk, (1, 16, 219)."""
    shares = np.linspace(0, 1, 16)
    moved = [
        transform(seed_frames()[:1], axis_rotation(Y, np.radians(degrees) * s), s * np.array(shift)) for s in shares
    ]
    return np.concatenate(moved)[None]


@pytest.mark.parametrize(
    ("command", "rollout", "expected"),
    [
        (("walk_forward", (0, 0.6, 0)), glide((0.5, 0, 0.3)), {"walk_forward distance": 0.5}),
        (("side_walk", (-0.2,)), glide((0.2, 0, 0)), {"side_walk distance": -1}),
        (("turn", (-100,)), glide(degrees=-80), {"turn angle": 0.8}),
        (("sit", (0.461,)), glide((0, -0.4, 0)), {"sit height": 2}),
        (
            ("step_climb_down", (0.2, 0.4)),
            glide((0, -0.1, 0.4)),
            {"step_climb_down height": 0.5, "step_climb_down run": 1},
        ),
    ],
)
def test_a_missed_command_shows_in_its_ratio(command, rollout, expected):
    found = ratios([[command]], rollout)
    assert {name: values.item() for name, values in found.items()} == pytest.approx(expected, abs=1e-4)


def test_standing_up_from_a_seat_is_no_part_of_a_stairs_height():
    rollout = np.concatenate([glide()[:, :15], glide((0, 0.14, 0.3))], axis=1)
    rollout[0, 15, [6, 9]] = -1.2  # the hips bend, and the body sinks until its toes are back on the floor
    rollout[0, 15, 1] -= posed_joints(rollout[0, 15])[TOES, 1].min() - posed_joints(rollout[0, 0])[TOES, 1].min()
    found = ratios([[("sit", (0.5,)), ("step_climb_up", (0.28, 0.3))]], rollout)
    assert found["sit height"] < 1 and found["step_climb_up height"] == pytest.approx([0.5])


def test_gliding_counts_as_foot_slide():
    assert foot_slide(glide((0, 0, 0.3))) == pytest.approx(0.02)


def test_a_misplaced_joint_counts_as_mismatch():
    rollout = glide()
    rollout[0, 3, POSITIONS.start + 3 * 7] += 0.1
    assert np.argwhere(joint_mismatch(rollout) > 1e-5).tolist() == [[0, 3, 7]]


def test_distances_are_millimetres_and_degrees_with_joints_apart_from_the_root():
    still = np.zeros((2, 15, 219))
    moved = transform(still[0], np.eye(3), np.array([0.003, 0.0, 0.004]))
    assert motion_distances(moved, still[0]) == pytest.approx(
        {"joint_mm": 0, "joint_degrees": 0, "root_mm": 5, "root_degrees": 0}
    )
    bent, facing = still.copy(), still.copy()
    bent[..., 4], facing[..., 4] = np.radians(179), np.radians(-179)
    bent[..., 6], bent[..., 72], bent[..., 78] = np.radians(21), 1.0, 0.023  # a hip, an unused joint, a hip's position
    assert motion_distances(bent, facing) == pytest.approx(
        {"joint_mm": 1, "joint_degrees": 1, "root_mm": 0, "root_degrees": 2}
    )
