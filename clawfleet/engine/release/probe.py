"""Reading a release's wording off its agent, and checking that ours then sends what it sends."""

from typing import Any
from unittest.mock import patch

from clawfleet.engine.agent.actions import name_tokens
from clawfleet.engine.agent.decision import Action
from clawfleet.engine.agent.verifier import Route
from clawfleet.engine.agent.wording import Wording
from clawfleet.engine.release.importer import PrivateCopy
from clawfleet.engine.release.rehearsal import Script, play_ours, play_theirs

_MARKS = {"proposed": "Walk<forward><fast>", "final": "Step back<0.33>", "reason": "§1§", "reasoning": "§2§"}
_WALK, _TURN = {"action_name": _MARKS["proposed"]}, {"action_name": "Turn<right><45>"}
_SIT_TURN = _TURN | {"additional_info": {"turn_for_sit": True}}
_SIT_STOP = {"action_id": 1, "additional_info": {"stop_after_sit": True}}
_OBJECTION = {"verdict": "replace", "final_action_name": _MARKS["final"]}
_LONG: dict[str, Any] = dict.fromkeys(
    ("visible_state", "mid_level_progress_analysis", "mid_level_goal", "low_level_action_reasoning", "action_name"),
    "long\n" * 80,
)

# The history's phrases have no accessor: each of these steps leaves some in its row.
_PROBE: Script = (
    [""],
    [_TURN],
    [_WALK, ""],
    [_WALK | {"low_level_action_reasoning": _MARKS["reasoning"]}, _OBJECTION | {"reason": _MARKS["reason"]}],
    [_WALK, _OBJECTION],
    [_TURN],
)
# Every action, route, clipped field and fallback, over more steps than the window holds.
_CHECK: Script = (
    [_SIT_STOP, {}],
    *_PROBE,
    *[[{"action_id": str(family)}, {"lane_observation": "free"}] for family in range(8)],
    [_LONG, _OBJECTION | {"reason": "long " * 80}],
    [""],
    [_SIT_TURN, {}],
    [_SIT_TURN],
    [_SIT_STOP, {}],
)


class ProtocolError(Exception):
    """The release's agent differs from ours in more than its words."""


def read_wording(code: PrivateCopy, prompt_version: str, verifier_version: str) -> Wording:
    versions = {"prompt_version": prompt_version, "verifier_version": verifier_version}
    planner = code.module("agent.prompts").resolve_prompt_version(prompt_version)
    verifier = code.module("agent.verifiers").resolve_verifier_version(verifier_version)
    skill_call = code.module("agent.skills").SkillCall

    def verifier_prompt(route: Route, proposed: Action, inputs: dict[str, Any]) -> str:
        name = proposed.action_name
        return verifier.verifier_prompt(  # it finds the route again, from the skill and the flags
            skill_call(**vars(proposed)),
            proposed_action_name=name,
            action_name=name,
            tokens=name_tokens(name),
            input_obj=inputs,
            skiller_plan={"additional_info": inputs.get("additional_info", {})},
        )

    with patch.object(planner, "render", wraps=planner.render) as render:
        play_theirs(code, _PROBE, **versions)
    with patch.object(verifier, "verifier_prompt", wraps=verifier.verifier_prompt) as verify:
        play_theirs(code, [[_SIT_STOP, {}]], **versions)
    [inputs] = render.call_args.args
    unplanned, unrouted, unverified, rejected, bare = inputs["history"]
    wording = Wording(
        planner_prompt=planner.render,
        verifier_prompt=verifier_prompt,
        image_note=inputs["current_ego_view_image"],
        rejection=_template(rejected["verifier_rejection"]),
        bare_rejection=_template(bare["verifier_rejection"]),
        reflection=_template(rejected["mid_level_progress_analysis"]),
        no_actions=verify.call_args.kwargs["input_obj"]["recent_actions"],
        unrouted_reason=unrouted["visible_state"],
        verifier_fallback_reason=unverified["visible_state"],
        planner_fallback_reason=unplanned["visible_state"],
        fallback_analysis=unplanned["mid_level_progress_analysis"],
        fallback_goal=unplanned["mid_level_goal"],
        fallback_reasoning=unplanned["low_level_action_reasoning"],
    )
    if play_theirs(code, _CHECK, **versions) != play_ours(wording, _CHECK):
        raise ProtocolError("its agent's requests or actions differ from the paper's protocol in more than wording")
    return wording


def _template(text: str) -> str:
    text = text.replace("{", "{{").replace("}", "}}")
    for name, mark in _MARKS.items():
        text = text.replace(mark, f"{{{name}}}")
    return text
