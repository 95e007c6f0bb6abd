"""`Wording`, the set of all texts that the planner agent shows to a model, and the built-in wording.

The release's prompts and a user's templates are other `Wording`s. Runs record a digest of these texts, so after any
edit to one, earlier runs can no longer be resumed.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from clawfleet.engine.agent import actions
from clawfleet.engine.agent.actions import FIRST_DECLARED_ID, WALK_METRES, DeclaredActions, name_tokens
from clawfleet.engine.agent.decision import Action
from clawfleet.engine.tasks.episode import SEAT_CATEGORIES
from clawfleet.errors import InputError

# The kinds of review that the verifier makes. Each has its own rules, questions and reply fields.
Route = Literal["turn_for_sit", "stop_after_sit", "walk", "stop", "climb_up"]

ACTION_PLACEHOLDER = "<final action>"  # shown in the reply schema; a model that copies it has named no action
MID_LEVEL_FIELDS = ("mid_level_progress_analysis", "mid_level_goal")
MID_LEVEL_PATTERN = re.compile(r"mid[-_ ]level\w*", re.IGNORECASE)
# The release's prompts assume one image, so every wording uses this note when there are several.
IMAGES_NOTE = "{count} images are attached, one for each of the latest steps, oldest first; the last is the current one"

_PROPOSALS: dict[Route, list[Action]] = {
    "turn_for_sit": [actions.turn(90), actions.turn(-90)],
    "stop_after_sit": [actions.stop()],
    "walk": [actions.walk(speed) for speed in WALK_METRES],
    "stop": [actions.stop()],
    "climb_up": [actions.climb_up()],
}
_ROW_TEXTS = ("visible_state", *MID_LEVEL_FIELDS, "low_level_action_reasoning", "action_name", "verifier_rejection")
_FIRST_INPUTS = {"goal": "é", "current_ego_view_image": "", "current_step": 0, "history": []}
_SAMPLE_ROW = {"step": 0} | dict.fromkeys(_ROW_TEXTS, "")
SAMPLE_INPUTS = (_FIRST_INPUTS, _FIRST_INPUTS | {"current_step": 1, "history": [_SAMPLE_ROW]})


@dataclass(frozen=True, kw_only=True)
class Wording:
    """Every text that the model sees, except the goal. The order of the fields is part of the digest."""

    planner_prompt: Callable[[dict[str, Any]], str]  # from the input JSON
    verifier_prompt: Callable[[Route, Action, dict[str, Any]], str]  # from the route, proposal and input JSON
    image_note: str  # refers to the image in the planner's input JSON

    # Phrases that the agent writes into history rows itself.
    rejection: str  # a template over {proposed}, {final} and {reason}
    bare_rejection: str  # the same, when the verifier gave no reason
    reflection: str  # replaces a missing analysis: a template over the planner's {reasoning} and that {reason}
    no_actions: str  # the recent actions at step 0
    unrouted_reason: str
    verifier_fallback_reason: str
    planner_fallback_reason: str
    fallback_analysis: str
    fallback_goal: str
    fallback_reasoning: str

    def parts(self) -> dict[str, list[str]]:
        """Sample texts that together cover the whole wording, by part. The names of the parts are in the digest."""
        lines = {name: value for name, value in vars(self).items() if isinstance(value, str)}
        parts = {"planner": [self.planner_prompt(inputs) for inputs in SAMPLE_INPUTS]}
        for route, proposals in _PROPOSALS.items():
            flags = {"goal": "é", "proposed_action": "", "additional_info": {route: True}, "recent_actions": ""}
            parts[f"{route} verifier"] = [self.verifier_prompt(route, action, flags) for action in proposals]
        return parts | {"image note": [lines.pop("image_note")], "history phrases": list(lines.values())}

    def fixed_prefix(self) -> str:
        """The text that every planner prompt starts with, up to the input JSON."""
        first, later = SAMPLE_INPUTS
        other = later | {"goal": "?", "current_ego_view_image": "?"}
        shared = os.path.commonprefix([self.planner_prompt(first), self.planner_prompt(other)])  # noqa: RUF071 (texts)
        return shared.removesuffix('{\n  "goal": "')

    def digest(self, goals: list[str]) -> str:
        """A hash of every text, which keeps a resumed run from mixing two wordings."""
        return hashlib.sha256(ascii([goals, self.parts()]).encode()).hexdigest()


def input_json(inputs: dict[str, Any]) -> str:
    return json.dumps(inputs, indent=2, ensure_ascii=False)


IDENTITY = """\
You control a human-sized body inside a home. The image comes from its eyes, 90 degrees wide and tilted towards the \
floor. Any chest, arms, legs or feet at the bottom of the image are your own, and are never an obstacle."""

_TWO_LEVELS = """\
Your job is to plan, on two time scales. The mid-level goal is an aim for the next two or three seconds, such as "go \
through the doorway on the left". The low-level action is the single half-second move that serves it now."""

_ONE_LEVEL = "Your job is to choose the single half-second move that best serves the task now."

_SENSES = """\
You get no map, position or sense of touch: only the present image and your own notes from your latest steps. Use the \
notes to remember where you have been and what you tried. They say what you intended, which may not be what happened, \
so whenever notes and image disagree, believe the image."""

_ACTIONS = """\
ACTIONS. Each lasts half a second. Left and right are your own, the same as in the image.
id 0: Walk<forward><SPEED>
  Go straight ahead. SPEED is slow (0.2 m), normal (0.4 m) or fast (0.6 m). Example: Walk<forward><normal>
id 1: Stop/Stand
  Declare the task done. The episode ends at once and cannot be continued, so never use this to wait or look.
id 2: Turn<SIDE><DEGREES>
  Rotate on the spot. SIDE is left or right; DEGREES is from 10 to 120. Something at the edge of the image is about \
45 degrees away, and something halfway to the edge about 25. Example: Turn<right><35>
id 3: Climb upstairs<normal>
  Go up a staircase by about one step. The first step must be right at your feet, and you must face it squarely.
id 4: Sit down<HEIGHT>
  Lower your hips onto whatever is directly BEHIND you. HEIGHT is that of the seat in metres, from 0.15 to 0.85: \
about 0.40 for a toilet, 0.45 for a couch and 0.55 for a bed. Example: Sit down<0.45>
id 5: Step back<METRES>
  Move backwards, still facing the same way. METRES is from 0.10 to 0.60. You cannot see behind you, so keep it \
short. Example: Step back<0.25>
id 6: Side step<SIDE><METRES>
  Move sideways, still facing the same way. SIDE is left or right; METRES is from 0.10 to 0.50. Good for lining up \
with a door or clearing the corner of a table. Example: Side step<left><0.30>
id 7: Walk downstairs<normal>
  Go down a staircase by about one step. The top edge must be right at your feet, and you must face down the flight."""

_GOALS = """\
MID-LEVEL GOALS
- While the target is out of sight, search. Turn the same way a few times to survey the room, then head for the \
doorway or passage most likely to lead to it: beds are in bedrooms, toilets in bathrooms, couches and TVs in living \
rooms. Prefer places that your notes do not mention, and try the stairs once a floor is exhausted.
- Once you see the target, keep it. Bring it to the middle of the image, go round whatever is in between, and close \
in until your body touches it. Any object of the right kind will do.
- Keep a goal until it is reached or proves impossible. Changing it at every step leads in circles.
- If the task is only to reach the target, stop when you touch it, and no sooner."""

_SITTING = """\
- If the task is also to sit, follow this routine:
  1. Walk up to a free side of the seat until your legs touch its edge.
  2. Turn your back on it: 180 degrees in all, as two turns of 90 to the same side. Set "turn_for_sit": true in \
additional_info on these turns and on no others. The seat will leave the image; do not turn back to look for it.
  3. If a gap may remain, Step back by 0.10 to 0.30 so that the backs of your legs meet the seat.
  4. Sit down at the height of the seat. Sitting takes more than one step, so repeat it two or three times, until \
the view has sunk and stays still.
  5. Choose Stop/Stand straight after the last Sit down, with "stop_after_sit": true in additional_info."""

_CHOOSING = """\
CHOOSING THE ACTION
- Judge distance by where a thing meets the floor. When you stand, the floor at the centre of the image is about \
2.4 m away, three quarters of the way down about 0.9 m, and at the bottom edge about 0.3 m.
- Your lane is the strip of floor, as wide as your shoulders, that runs up the middle of the image. Walk fast when \
it is free for 2 m, at normal speed when it is free for 1 m, and slowly in doorways and on the last stretch.
- Walking never steers. Turn first, by about the angle that you see, and then walk.
- Do not brush against walls, door frames or furniture, and do not knock things over. Pass through the middle of an \
opening. Touching the target is the one contact that you want.
- If you walked and the view has not changed, you are blocked. Step back or sideways and choose another heading; \
pushing on will not help.
- A plain surface that fills the image is a wall close to your face. Turn away from it by 60 degrees or more.
- Do not undo a turn with the opposite turn unless you have seen something new.
- Use the two stair actions on stairs only, and repeat them until you are on level floor.
- A note with verifier_rejection means that a reviewer objected to your action, and says what was done instead. Heed \
its reason before you propose the same again.
- You have 100 steps in all, so do not creep across open floor."""

_NAMING = """\
NAMING. Write action_name exactly in one of the forms above, with the angle brackets, and with bare numbers that have \
no units and a digit before the decimal point. action_id must be the id of that same action: if the two disagree, the \
id is what runs. In visible_state, call the target by its name when you really see it, and describe only what is in \
the image.

Here is your present situation:"""

_SCHEMA = """\
Answer with one JSON object and nothing else. Use these keys, in this order, and put no double quotes inside a text:
{
  "visible_state": "<Two or three short sentences on the image. First: is the target in view, and if so on which side \
and how far? Then the kind of room, its openings, and what lies in your lane.>",
%(mid_level)s\
  "low_level_action_reasoning": "<Why this action, with this side and amount, serves %(aim)s and touches nothing that \
it should not.>",
  "action_id": <an integer from 0 to %(last_id)d>,
  "action_name": "<the action with its parameters filled in>",
  "additional_info": {}
}
Leave additional_info empty, except in the sitting routine: there it is {"turn_for_sit": true} on a turn that puts \
your back to the seat, and {"stop_after_sit": true} on the final stop.
"""

_MID_LEVEL_SCHEMA = """\
  "mid_level_progress_analysis": "<Compare the image with your notes. Did the last action do what you meant it to? Is \
the last mid-level goal reached, still under way, or blocked?>",
  "mid_level_goal": "<Your aim for the next two or three seconds, in one sentence that names a visible landmark.>",
"""


def asks_to_sit(instruction_version: str) -> bool:
    """Whether goals ask the agent to sit. As in the release, the `v` is optional and an empty version is v0."""
    number = (instruction_version or "v0").strip().lower().removeprefix("v")
    if number not in ("0", "1"):
        raise InputError(f"instruction_version: {instruction_version!r} is unknown; use v0 or v1")
    return number == "1"


def goal_text(category: str, instruction_version: str = "v1") -> str:
    label = category.replace("_", " ")
    goal = f"Search this home for a {label}, then go right up to it, so close that some part of your body touches it."
    return f"{goal} Then sit down on it." if asks_to_sit(instruction_version) and category in SEAT_CATEGORIES else goal


def action_menu(declared: DeclaredActions) -> str:
    return _ACTIONS + "".join(f"\nid {skill.action_id}: {skill.form}\n  {skill.explanation}" for skill in declared)


def _planner_prompt(mid_level_goal: bool, declared: DeclaredActions) -> Callable[[dict[str, Any]], str]:
    menu = action_menu(declared)
    job, goals = (_TWO_LEVELS, _GOALS) if mid_level_goal else (_ONE_LEVEL, "SITTING")
    mid_level, aim = (_MID_LEVEL_SCHEMA, "that aim") if mid_level_goal else ("", "the task")
    # The constant text comes first, where a provider's prefix cache can reuse it.
    prefix = "\n\n".join((IDENTITY, f"{job} {_SENSES}", menu, f"{goals}\n{_SITTING}", _CHOOSING, _NAMING))
    suffix = _SCHEMA % {"mid_level": mid_level, "aim": aim, "last_id": FIRST_DECLARED_ID + len(declared) - 1}
    return lambda inputs: f"{prefix}\n\n{input_json(inputs)}\n\n{suffix}"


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
    fields: dict[str, str]  # requested before the verdict, so that the model describes the scene before it judges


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
    "final_action_name": f'"{ACTION_PLACEHOLDER}"',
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
        input_json(inputs),
        f"Work through these questions:\n{questions}",
        f"Answer with one JSON object and nothing else:\n{{\n{schema}\n}}\n",
    )
    return "\n\n".join(parts)


BUILTIN_WORDING = Wording(
    planner_prompt=_planner_prompt(True, ()),
    verifier_prompt=verifier_prompt,
    image_note="attached after this text",
    rejection="Objection to {proposed}; ran {final}. Why: {reason}",
    bare_rejection="Objection to {proposed}; ran {final}.",
    reflection="Reasoning: {reasoning} / Review: {reason}",
    no_actions="none",
    unrouted_reason="This action needed no review.",
    verifier_fallback_reason="The reviewer gave no usable answer, so the action stood.",
    planner_fallback_reason="Nothing was noted about the view at this step.",
    fallback_analysis="None of the answers at this step was a readable JSON object, so a default action was taken.",
    fallback_goal="Keep searching for the target.",
    fallback_reasoning="A slow walk is the default.",
)


def builtin_wording(mid_level_goal: bool, declared: DeclaredActions = ()) -> Wording:
    return replace(
        BUILTIN_WORDING,
        planner_prompt=_planner_prompt(mid_level_goal, declared),
        verifier_prompt=partial(verifier_prompt, declared=declared),
    )
