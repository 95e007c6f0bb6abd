import re

import pytest

from clawfleet.engine.agent import actions
from clawfleet.engine.agent.prompts import BUILTIN_WORDING, goal_text, verifier_prompt
from clawfleet.engine.tasks.episode import CATEGORIES, SEAT_CATEGORIES
from clawfleet.errors import InputError


@pytest.mark.parametrize("category", CATEGORIES)
def test_a_goal_names_its_category_and_asks_to_sit_only_on_seats(category):
    assert category.replace("_", " ") in goal_text(category)
    assert ("sit" in goal_text(category)) == (category in SEAT_CATEGORIES)


def test_instruction_version_v0_never_asks_to_sit():
    assert [version for version in ("v0", "0", "", "v1", " V1", "1") if "sit" in goal_text("bed", version)] == [
        "v1",
        " V1",
        "1",
    ]
    with pytest.raises(InputError, match="'v2' is unknown; use v0 or v1"):
        goal_text("chair", "v2")


def test_planner_prompts_share_a_prefix_long_enough_for_a_cache():
    prompts = [BUILTIN_WORDING.planner_prompt({"goal": goal_text(category)}) for category in CATEGORIES]
    assert len({prompt[:5000] for prompt in prompts}) == 1  # 1,024 tokens, at under five characters each


def test_the_input_is_shown_unescaped():
    assert "一张床" in BUILTIN_WORDING.planner_prompt({"goal": "一张床"})


def test_every_id_in_a_menu_belongs_to_the_name_beside_it():
    menus = [BUILTIN_WORDING.planner_prompt({}), verifier_prompt("stop", actions.stop(), {})]
    entries = [re.findall(r"(?m)^id (\d): (.*)", menu) for menu in menus]
    assert ["".join(number for number, _ in menu) for menu in entries] == ["01234567", "023567"]
    for number, name in entries[0] + entries[1]:
        assert actions.parse_action({"action_id": number}).skill == actions.parse_action({"action_name": name}).skill


@pytest.mark.parametrize(
    ("route", "action", "fields"),
    [
        ("turn_for_sit", actions.turn(90), "sitting_target_zero_distance turn_is_for_sit_setup"),
        ("stop_after_sit", actions.stop(), "clear_sit_failure back_of_legs_contacting_object"),
        ("walk", actions.walk(), "lane_checked lane_observation nearest_obstacle_distance_m unnecessary_collision"),
        (
            "stop",
            actions.stop(),
            "high_level_goal goal_type goal_completed completion_reason navigation_target_found "
            "estimated_distance_to_target_m touching_or_zero_distance interaction_completed",
        ),
        (
            "climb_up",
            actions.climb_up(),
            "riser_edge_angle_deg_from_horizontal facing_stairs first_riser_distance_m front_facing_angle_range_deg",
        ),
    ],
)
def test_each_route_asks_for_the_protocols_fields(route, action, fields):
    prompt = verifier_prompt(route, action, {})
    asked = re.findall(r'(?m)^  "(\w+)":', prompt)
    assert sorted(asked) == sorted([*fields.split(), "verdict", "reason", "final_action_id", "final_action_name"])
    assert action.action_name in prompt


def test_the_walk_route_repeats_the_speed():
    assert "is fast and covers 0.6 m" in verifier_prompt("walk", actions.walk("fast"), {})
