"""Which proposals get a second look, and what the verdict does to them.

clawfleet's own wording for the verifier's five routes.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from clawfleet.engine.agent.actions import WALK_METRES, DeclaredActions, field_text, name_tokens
from clawfleet.engine.agent.decision import Action

Route = Literal["turn_for_sit", "stop_after_sit", "walk", "stop", "climb_up"]

PLACEHOLDER = "<final action>"  # stands in the reply schema; a model that copies it has named no action

_PLAIN_ROUTES: dict[str, Route] = {"walk_forward": "walk", "stand": "stop", "step_climb_up": "climb_up"}


def flagged(info: Mapping[str, Any], flag: str) -> bool:
    value = info.get(flag)
    return value is True or (isinstance(value, str) and value.strip().lower() == "true")


def pick_route(proposed: Action, info: Mapping[str, Any]) -> Route | None:
    """`info` is the planner's `additional_info`."""
    if proposed.skill == "turn" and flagged(info, "turn_for_sit"):
        return "turn_for_sit"
    if proposed.is_stop and flagged(info, "stop_after_sit"):
        return "stop_after_sit"
    return _PLAIN_ROUTES.get(proposed.skill)


def rejects_proposal(review: Mapping[str, Any]) -> bool:
    return field_text(review.get("verdict")).lower() == "replace"


def replacement_name(review: Mapping[str, Any]) -> str | None:
    """Anything short of an objection that names its replacement accepts the proposal."""
    name = field_text(review.get("final_action_name"))
    return name if rejects_proposal(review) and name and PLACEHOLDER not in name else None


IDENTITY = """\
You control a human-sized body inside a home. The image comes from its eyes, 90 degrees wide and tilted towards the \
floor. Any chest, arms, legs or feet at the bottom of the image are your own, and are never an obstacle."""

_MENU = """\
If it must be replaced, choose from:
id 0: Walk<forward><slow, normal or fast> (0.2, 0.4 or 0.6 m)
id 2: Turn<left or right><10 to 120>
id 3: Climb upstairs<normal>
id 5: Step back<0.10 to 0.60>
id 6: Side step<left or right><0.10 to 0.50>
id 7: Walk downstairs<normal>"""

_SHARED_RULES = """\
Rules:
- Accept unless the image gives a clear reason to object. You check one move; you do not plan the route.
- A replacement is the smallest change that removes the problem. Give one value for each parameter, as in \
Turn<left><30>, and the id that belongs to that action.
- When you accept, repeat the proposal as the final action."""

_SCALE = """\
- For scale, the floor at the centre of the image is about 2.4 m away, three quarters of the way down about 0.9 m, \
and at the bottom edge about 0.3 m."""


@dataclass(frozen=True)
class _Review:
    rules: str
    questions: tuple[str, ...]
    fields: dict[str, str]  # asked for ahead of the verdict, so that the model looks before it judges


_REVIEWS: dict[Route, _Review] = {
    "walk": _Review(
        f"""\
- Look only at the lane: the strip of floor, as wide as your shoulders, that runs up the middle of the image. Things \
beside it or beyond the end of this move do not matter, and neither do rugs.
{_SCALE}
- Touching the target of the goal is wanted. Never steer away from it.
- If the move would hit anything else, slow it down if that is enough; otherwise turn or side step towards free floor.
- If stairs begin at your feet, use the matching stair action.""",
        (
            "What is the first thing in the lane, and how far is it from your feet?",
            "This walk is {speed} and covers {metres} m. Would the body reach that thing?",
            "If it would, is that thing the target, or is the collision needless?",
        ),
        {
            "lane_checked": "<true or false>",
            "lane_observation": '"<what lies in the lane, in one sentence>"',
            "nearest_obstacle_distance_m": "<a number, or null if the lane is free>",
            "unnecessary_collision": "<true or false>",
        },
    ),
    "stop": _Review(
        f"""\
- Stopping ends the episode for good. For this action alone, the doubt counts against it: accept only if the goal is \
met.
- To have reached the target, the body must touch it or be within a hand's breadth of it. Seeing it across the room \
is not enough. A target that close is large and runs off the bottom of the image.
{_SCALE}
- If the goal also asks you to sit, standing next to the seat does not meet it.
- If the target is ahead but not reached, walk on. If it is to one side, turn to it. If it is not in view, turn \
to search.""",
        (
            "What does the goal ask for: reaching an object, or also sitting on it?",
            "Is an object of that very kind in the image?",
            "How wide is the gap between it and your body?",
            "If sitting is asked for, does the image show that you are seated on it?",
        ),
        {
            "high_level_goal": '"<the goal in a few words>"',
            "goal_type": '"<navigation or interaction>"',
            "navigation_target_found": "<true or false>",
            "estimated_distance_to_target_m": "<a number, or null if it is not in view>",
            "touching_or_zero_distance": "<true or false>",
            "interaction_completed": "<true or false, or null if sitting is not asked for>",
            "goal_completed": "<true or false>",
            "completion_reason": '"<the evidence, in one sentence>"',
        },
    ),
    "climb_up": _Review(
        f"""\
- Climbing works only when a rising step is within about 0.3 m of your feet and you face it to within 20 degrees.
- When you face stairs squarely, the edges of the steps are level in the image. If they slope, turn towards the side \
where they are lower in the image, which is the nearer side.
{_SCALE}
- If the stairs are still further off, walk. If there are none, walk or turn instead: furniture is not for climbing.
- Partway up a flight, accept as long as steps remain ahead.""",
        (
            "Are there stairs that rise in front of you?",
            "By how many degrees does the edge of the nearest step slope in the image?",
            "How far is that step from your feet?",
        ),
        {
            "riser_edge_angle_deg_from_horizontal": "<a number, or null without stairs>",
            "front_facing_angle_range_deg": "[-20, 20]",
            "facing_stairs": "<true or false>",
            "first_riser_distance_m": "<a number, or null without stairs>",
        },
    ),
    "turn_for_sit": _Review(
        """\
- This turn is meant to put your back to the seat, and sitting moves you very little. So your legs must already be at \
its edge, with no floor showing between you and it.
- If floor still shows, walk slowly on. If the seat is off to one side, turn to face it.""",
        (
            "Is the seat named in the goal right against your legs?",
            "Does this turn begin to put your back to it?",
        ),
        {"sitting_target_zero_distance": "<true or false>", "turn_is_for_sit_setup": "<true or false>"},
    ),
    "stop_after_sit": _Review(
        """\
- The planner believes that you are seated. The seat is then under and behind you, so not seeing it is normal.
- Object only to a plain failure: no Sit down among the recent actions, the seat in front of you, or a view from the \
floor.""",
        (
            "Do the recent actions show a turn away from the seat and then sitting?",
            "Does anything show that you missed the seat?",
        ),
        {"back_of_legs_contacting_object": "<true or false>", "clear_sit_failure": "<true or false>"},
    ),
}

_VERDICT_FIELDS = {
    "verdict": '"<accept or replace>"',
    "reason": '"<one short sentence>"',
    "final_action_id": "<the id of the final action; Stop/Stand is 1>",
    "final_action_name": f'"{PLACEHOLDER}"',
}


def verifier_prompt(route: Route, proposed: Action, inputs: dict[str, Any], declared: DeclaredActions = ()) -> str:
    review = _REVIEWS[route]
    questions = "\n".join(f"{number}. {question}" for number, question in enumerate(review.questions, 1))
    if route == "walk":
        _, speed = name_tokens(proposed.action_name)
        questions = questions.format(speed=speed, metres=WALK_METRES[speed])
    schema = ",\n".join(f'  "{name}": {value}' for name, value in (review.fields | _VERDICT_FIELDS).items())
    parts = (
        IDENTITY,
        f"Review this action before the body performs it: {proposed.action_name}",
        _MENU
        + "".join(f"\nid {skill.action_id}: {skill.ranged_form} ({skill.declaration.prompt})" for skill in declared),
        f"{_SHARED_RULES}\n{review.rules}",
        json.dumps(inputs, indent=2, ensure_ascii=False),
        f"Work through these questions:\n{questions}",
        f"Answer with one JSON object and nothing else:\n{{\n{schema}\n}}\n",
    )
    return "\n\n".join(parts)
