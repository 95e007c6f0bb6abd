"""Each metric against the release's recorded results."""

import json

import numpy as np
import pytest

from clawfleet.engine.metrics.config import ScoringConfig
from clawfleet.engine.metrics.score import (
    acknowledges,
    box_distance,
    collision_scores,
    disturbance_scores,
    ends_seated,
    find_scores,
    interact_scores,
    motion_jerk,
    nav_scores,
    summarise,
    without_own_metrics,
)
from clawfleet.engine.metrics.spend import cost_scores
from clawfleet.engine.vlm.messages import Reply
from clawfleet.engine.world.interface import Contact
from tests.data import GOLDEN, RELEASE, close, needs_release, protocol_cases

WORLD_CASES = json.loads((GOLDEN / "world" / "cases.json").read_bytes())


def is_dynamic(side):
    return side["type"] == "rigid_object" and "DYNAMIC" in side.get("motion_type", "").upper()


def as_contacts(frames):
    for frame, rows in enumerate(frames):
        for row in rows:
            point = row.get("position_on_other_ws") or row.get("position_on_agent_ws")
            if point and row["other"]["type"] != "agent":
                other = row["other"]
                yield Contact(frame, row["body_part"], other.get("name"), is_dynamic(other), point[1], 0.0)


@protocol_cases("acknowledgement")
def test_acknowledgement(case):
    assert acknowledges(case["category"], case["visible_state"]) is case["expected"]


@protocol_cases("aabb")
def test_distance_to_targets(case):
    expected = case["expected"]
    if not expected["ok"]:
        with pytest.raises(ValueError):
            box_distance(case["points"], case["boxes"])
        return
    distance = box_distance(case["points"], case["boxes"])
    scores = nav_scores(distance, active_stop=True)
    assert distance == close(expected["distance_m"])
    assert (scores["nav_sr_20cm"], scores["nav_sr_1m"]) == (expected["within_20cm"], expected["within_1m"])


def test_corners_may_come_in_any_order_but_not_be_absent():
    assert box_distance([[3, 0, 0]], [[[1, 1, -1], [-1, -1, 1]]]) == 2
    with pytest.raises(ValueError, match="one target"):
        box_distance([[0, 0, 0]], [])


@protocol_cases("collision")
def test_collision(case):
    reset = case["reset"]
    scores = collision_scores(
        reset["body_min_y"],
        [hit["y"] for hit in reset["ray_hits"] if not hit["is_agent"]],
        [Contact(0, "pelvis", "stage", False, 0.0, distance) for distance in reset["contact_distances"]],
        [list(as_contacts(step["agent_contacts"])) for step in case["steps"]],
    )
    assert scores == close(case["expected"])


@protocol_cases("disturbance")
def test_disturbance(case):
    agent = [rows for step in case["steps"] for rows in step["agent_contacts"]]
    between = [rows for step in case["steps"] for rows in step["dynamic_contacts"]]
    touches = [(f, row["other"]["name"]) for f, rows in enumerate(agent) for row in rows if is_dynamic(row["other"])]
    pairs = [
        (frame, row["a"]["name"], row["b"]["name"])
        for frame, rows in enumerate(between)
        for row in rows
        if is_dynamic(row["a"]) and is_dynamic(row["b"])
    ]
    tracks = {
        name: np.array([point or [None] * 3 for point in track], np.float32)
        for name, track in case["positions"].items()
    }
    assert disturbance_scores(touches, pairs, tracks) == close(case["expected"])


def test_a_touch_spreads_along_a_whole_chain_within_one_frame():
    track = np.array([[0, 0, 0], [1, 0, 0], [np.nan] * 3, [3, 0, 0]], np.float32)
    scores = disturbance_scores([(1, "a")], [(1, "d", "c"), (1, "c", "b"), (1, "b", "a"), (0, "a", "e")], {"d": track})
    assert (scores["affected_dynamic_object_count"], scores["mapped_affected_dynamic_object_count"]) == (4, 1)
    assert scores["affected_object_path_length_sum_m"] == 2


@protocol_cases("success")
def test_success(case):
    steps, category = case["steps"], case["category"]
    stopped = any(step["skill"] == "stand" for step in steps)

    def seated(step):
        rows = [(c["frame"], c["body_part"], "target" if c["on_target"] else "other") for c in step["contacts"]]
        return ends_seated([Contact(*row, False, 0.0, 0.0) for row in rows], ["target"], 15)

    scores = {
        **find_scores(category, [(step["target_pixels"], step["visible_state"]) for step in steps]),
        **nav_scores(case["final_distance_m"], stopped),
        **interact_scores(category, [(s["skill"], seated(s)) for s in steps if s["skill"] != "stand"], stopped),
    }
    assert list(scores.items()) == list(close(case["expected"]).items())


@protocol_cases("usage")
def test_cost(case):
    calls = [(call["prompt_chars"], Reply(text=call["reply"] or "", usage=call["usage"])) for call in case["calls"]]
    assert cost_scores(calls, case["decision_steps"]) == close(case["expected"]["cost"])


@protocol_cases("aggregation")
def test_summary_in_any_order(case):
    episodes = list(case["files"].values())
    assert without_own_metrics(summarise(episodes)) == close(case["expected"])
    assert summarise(episodes[::-1]) == summarise(episodes)


def check_jerk(expected_key, joints):
    with np.load(GOLDEN / "protocol" / "jerk.npz") as cases:
        for index, expected in enumerate(cases[expected_key].tolist()):
            rest_joints = (cases["synthetic_rest_joints"] if joints is None else joints).tolist()
            found = motion_jerk(cases[f"xb_{index:02d}"], ScoringConfig(rest_joints=rest_joints))
            assert found == (None if np.isnan(expected) else close(expected)), cases["names"][index]


@pytest.mark.golden
def test_jerk():
    check_jerk("expected_synthetic", None)


@pytest.mark.golden
@needs_release
def test_jerk_with_the_releases_joints():
    joints = json.loads((RELEASE / "resources/metrics/smpl_neutral_body22.json").read_bytes())["positions_m"]
    check_jerk("expected_neutral", np.array(joints))


@pytest.mark.golden
@pytest.mark.parametrize("name", WORLD_CASES)
def test_recorded_contacts_give_the_recorded_scores(name):
    case, expected = dict(np.load(GOLDEN / "world" / "cases" / f"{name}.npz")), WORLD_CASES[name]
    names = case["object_names"].tolist()
    columns = (case[f"contact_{key}"].tolist() for key in ("frame", "part", "other", "height", "distance"))
    contacts = [Contact(f, part, other, other in names, y, d) for f, part, other, y, d in zip(*columns, strict=True)]
    floor = expected["body_scene"]["episode_floor_y"]
    steps = [[c for c in contacts if c.frame // 15 == step] for step in range(len(case["xb_world_75"]))]
    scores = collision_scores(floor, [floor], [], steps) | disturbance_scores(
        [(c.frame, c.other) for c in contacts if c.dynamic],
        [(frame, names[a], names[b]) for frame, a, b in case["pair_contacts"].tolist()],
        dict(zip(names, case["object_position"].transpose(1, 0, 2), strict=True)),
    )
    checked = [key for key in scores if not key.startswith("initial_")]  # the contacts at reset were not recorded
    assert {key: scores[key] for key in checked} == close({key: expected["body_scene"][key] for key in checked})
    distance = box_distance(case["final_body_points"], case["final_target_boxes"])
    assert distance == pytest.approx(expected["success"]["final_body_target_aabb_distance_m"], abs=1e-6)
