import json
import math

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from clawfleet import RunConfig
from clawfleet.engine.agent.planner import PlannerAgent
from clawfleet.engine.agent.prompts import Route
from clawfleet.engine.motion.frames import MotionState
from clawfleet.engine.release.profile import SKILLS
from clawfleet.engine.tasks.split import builtin_episodes
from clawfleet.engine.vlm.messages import Reply
from clawfleet.verify.compare import Measurement, VerifyReport, choose_episodes, verify_release, with_exact_roots
from clawfleet.verify.release_side import scripted_replies
from tests.data import needs_habitat, needs_release_code
from tests.driver.support import cli
from tests.engine.agent.scripted import view
from tests.releases import room_release, write_profile


class Scripted:
    def __init__(self, replies):
        self.replies = replies

    async def ask(self, stage, request):
        return Reply(text=self.replies.pop(0))

    async def pause(self, seconds):
        pass


async def test_the_scripts_reach_every_skill_route_and_fallback_and_end_with_a_stop():
    decisions = []
    for index in range(3):
        model = Scripted(scripted_replies(index))
        agent = PlannerAgent(model, "goal", backoff_s=0)
        while not (decision := await agent.decide(view())).action.is_stop:
            decisions.append(decision)
        decisions.append(decision)
        assert not model.replies
    assert {d.action.skill for d in decisions} == set(SKILLS) and {d.route for d in decisions} == {
        *Route.__args__,
        None,
    }
    assert {d.fallback for d in decisions} == {"planner", "verifier", None} and any(
        d.action != d.proposed for d in decisions
    )


def test_the_episodes_chosen_share_scenes():
    episodes = builtin_episodes()
    chosen = choose_episodes(episodes, 6)
    assert len(set(chosen)) == 6 and len({episode.scene_id for episode in chosen}) == 3
    assert choose_episodes(episodes[:4], 6) and set(choose_episodes(episodes[:4], 6)) == set(episodes[:4])


@pytest.mark.parametrize("gap", [2e-6, math.nan, math.inf])
def test_the_first_gap_beyond_its_tolerance_is_the_one_reported(gap):
    report = VerifyReport()
    report.add("a", Measurement("poses", 0, 1e-6, "a joint"))
    assert report.passed
    report.add("a", Measurement("poses", 3, gap, "a joint"))
    report.add("b", Measurement("prompts", 0, True))
    assert not report.passed and "The first difference: a, step 3, poses: a joint" in report.text()


@pytest.fixture
def root(tmp_path):
    return room_release(tmp_path / "release")


@needs_habitat
@needs_release_code
def test_six_episodes_of_the_recorded_room_agree(root, tmp_path):
    done = cli("verify", "--release", root, "--gpus", "none", "--output", tmp_path / "kept", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["first_difference"], len(report["episodes"])) == (0, None, 6)
    assert all(stage["compared"] >= 44 for stage in report["stages"].values())
    assert report["stages"]["poses"]["largest_gap"] == report["stages"]["images"]["largest_gap"] == 0
    assert len(list(tmp_path.glob("kept/*/*/rollout_00/step*_ego.png"))) == 2 * 44


def verified(root, tmp_path, **flags):
    config = RunConfig(output=tmp_path / "kept", release=root, episodes="one", gpus="none", max_steps=3, **flags)
    return verify_release(config, 1, print)


@needs_habitat
@needs_release_code
@pytest.mark.parametrize(
    ("file", "was", "now", "where"),
    [
        ("envs/find_nav_interact_env.py", "0.92", "0.90", "step 0, images"),
        ("envs/half_physics/hp.py", "GAIN = 0.03", "GAIN = 0.031", "step 0, poses"),
        ("motion/solver.py", "0.5", "0.4", "step 0, chunks"),
        ("evaluation/metrics/episode.py", "self.decision_steps += 1", "self.decision_steps += 2", "flags and counts"),
    ],
)
def test_a_changed_light_gain_solver_or_count_is_found_at_its_own_stage(root, tmp_path, file, was, now, where):
    path = root / "src" / "humanclaw_bench" / file
    assert was in path.read_text()
    path.write_text(path.read_text().replace(was, now))
    assert verified(root, tmp_path).first_difference.startswith(f"boxroom_ep0_couch, {where}: ")


_PHYSICS = {"root_gravity_scale": 0.7, "pjsc_lambda": 0.8, "friction": 0.9, "inherit_downward_root_y_velocity": False}
_METRICS = {"find_pixel_threshold": 10**6, "nav_distance_m": 50.0, "jerk_smooth_window": 5, "jerk_stride": 3}


@needs_habitat
@needs_release_code
@pytest.mark.parametrize(
    ("changes", "flags"),
    [
        (
            {f"physics.{key}": value for key, value in _PHYSICS.items()}
            | {"physics.root_gravity_mode": "pre", "rendering.lighting": "room-lamps"}
            | {
                "physics.pjsc_lambda_by_link": {"left_knee": 0, "right_ankle": 0.5},
                "benchmark.instruction_version": "v0",
            },
            {"sharing": False},
        ),
        (
            {f"metrics.{key}": value for key, value in _METRICS.items()}
            | {"physics.root_gravity_mode": "substep", "physics.pjsc_substeps": 1}
            | {"physics.root_linear_xz_command_substeps": [0], "metrics.fixed_contact_min_height_m": -1.0}
            | {"rendering.lighting": "original", "rendering.ego_resolution": [96, 160]},
            {},
        ),
        (
            {"rendering.ambient_strength": 0.5, "metrics.floor_ray_max_distance_m": 1.0},
            {"agent_asset": "finger-separated"},
        ),
    ],
    ids=["physics", "metrics", "fingers"],
)
def test_other_profile_values_and_the_other_body_are_honoured_as_the_release_honours_them(
    root, tmp_path, changes, flags
):
    write_profile(root, changes)
    assert verified(root, tmp_path, **flags).first_difference is None


def test_the_releases_rounding_of_a_half_turn_is_taken_out_of_its_chunk_and_history():
    exact, rounded = (Rotation.from_rotvec([[0, angle, 0.1]] * 15) for angle in (3.14, 3.138))
    frame = Rotation.from_rotvec([0, -2, 0])
    chunk, history = np.zeros((15, 75)), np.zeros((5, 219))
    chunk[:, 3:6], history[:, 3:6] = rounded.as_rotvec(), (frame * rounded[-5:]).as_rotvec()
    roots = exact.as_matrix(), (frame * rounded[-5:]).as_matrix()
    chunk, state = with_exact_roots(chunk, MotionState(history, np.eye(3), np.zeros(3), 0.0), roots)
    np.testing.assert_allclose(chunk[:, 3:6], exact.as_rotvec(), atol=1e-9)
    np.testing.assert_allclose(state.history[:, 3:6], (frame * exact[-5:]).as_rotvec(), atol=1e-9)
