"""The protocol `native-actions-v2`: each skill as a tool, the first message, and the checks and result of a call.

The names, fields and checks are those of the published tool-calling agents. The wording is clawfleet's own.
"""

import json
from dataclasses import replace
from typing import Any, NamedTuple

from clawfleet.engine.agent.actions import DeclaredActions, stop
from clawfleet.engine.agent.decision import Action, Decision, EarlyEnd, Exchange
from clawfleet.engine.agent.parsers import read_action
from clawfleet.engine.agent.prompts import IDENTITY
from clawfleet.engine.vlm.messages import Tool, ToolCall, parse_arguments

EPISODE_OVER = "The episode is over. Call nothing more."

# By tool, in the order of the actions' ids: what it does, and how its action is written.
_SKILLS = {
    "walk_forward": (
        "Go straight ahead.",
        "Walk<forward><SPEED>, where SPEED is slow (0.2 m), normal (0.4 m) or fast (0.6 m). "
        "Example: Walk<forward><normal>",
    ),
    "stand": (
        "Declare the task done. The body keeps its present pose, which is judged, and the episode ends for good.",
        "Stop/Stand, with no parameters. Example: Stop/Stand",
    ),
    "turn": (
        "Rotate on the spot.",
        "Turn<SIDE><DEGREES>, where SIDE is left or right and DEGREES is from 10 to 120. Example: Turn<right><35>",
    ),
    "step_climb_up": (
        "Go up a staircase by about one step.",
        "Climb upstairs<normal>, always. Example: Climb upstairs<normal>",
    ),
    "sit": (
        "Lower your hips onto whatever is directly behind you. One call lasts about half a second, so the body may be "
        "only partly seated after it.",
        "Sit down<HEIGHT>, where HEIGHT is that of the seat in metres, from 0.15 to 0.85. Example: Sit down<0.45>",
    ),
    "step_back": (
        "Move backwards, still facing the same way.",
        "Step back<METRES>, where METRES is from 0.10 to 0.60. Example: Step back<0.25>",
    ),
    "side_walk": (
        "Move sideways, still facing the same way.",
        "Side step<SIDE><METRES>, where SIDE is left or right and METRES is from 0.10 to 0.50. "
        "Example: Side step<left><0.30>",
    ),
    "step_climb_down": (
        "Go down a staircase by about one step.",
        "Walk downstairs<normal>, always. Example: Walk downstairs<normal>",
    ),
}
_EVERY_TOOL = "The result holds the new image. Wait for it before you call another tool."
_FIELDS = {
    "request_id": {
        "type": "string",
        "minLength": 1,
        "description": "A name that you have not used in this episode. Use one again only to retry that very call.",
    },
    "observation_id": {"type": "integer", "minimum": 0, "description": "The id of the latest observation."},
    "action_name": {"type": "string"},
    "visible_state": {
        "type": "string",
        "minLength": 1,
        "description": "What the latest image shows, and whether the target is in it.",
    },
}
_FIRST_MESSAGE = """\
{identity}

The task: {goal}

The image below is observation 0. You may take at most {max_steps} actions, and each lasts half a second. Take one by \
calling one tool, with a new request_id, and wait for its result, which holds the next observation. In each call, say \
in visible_state what you see, whether the target is in view, and whether the way just ahead is free. Report nothing \
that you cannot see. When the task is complete, call stand. After a result says that the episode is done, reply in a \
few words and call nothing more."""
_NO_ACTION = replace(stop(), action_name="No action")


class AcceptedCall(NamedTuple):
    action: Action
    visible_state: str
    result: str  # the text to answer with, once the action has been simulated


class RejectedCall(NamedTuple):
    """A call that moves nothing and costs no step."""

    result: str
    is_error: bool = True  # False for the repeat of an executed call, which gets that call's result again


class ToolSession:
    """One episode's tools, and the calls that it has executed."""

    def __init__(self, declared: DeclaredActions = (), max_steps: int | None = None) -> None:
        self.ended = False  # by a Stop, or by the last of `max_steps` actions
        self._declared, self._max_steps = declared, max_steps
        self._skills = _SKILLS | {
            skill.skill: (skill.declaration.prompt, f"{skill.form}. {skill.explanation}") for skill in declared
        }
        self._executed: dict[str, tuple[str, dict[str, Any], str]] = {}  # by request id: tool, arguments and result

    def tools(self) -> list[Tool]:
        return [_tool(name, *texts) for name, texts in self._skills.items()]

    def call(self, call: ToolCall) -> AcceptedCall | RejectedCall:
        """Checks a call, in the protocol's order. An accepted one counts as executed, so its action must be taken."""
        tool, arguments = call["name"], parse_arguments(call)
        if tool not in self._skills:
            return RejectedCall(f"There is no such tool. The tools are {', '.join(self._skills)}.")
        if arguments is None or arguments.keys() != _FIELDS.keys():
            return RejectedCall(f"The arguments must be a JSON object with exactly these keys: {', '.join(_FIELDS)}.")
        for name in ("request_id", "action_name", "visible_state"):
            if not (isinstance(arguments[name], str) and arguments[name].strip()):
                return RejectedCall(f"{name} must be a string that is not blank.")
        if earlier := self._executed.get(arguments["request_id"]):
            if earlier[:2] == (tool, arguments) and type(arguments["observation_id"]) is int:
                return RejectedCall(earlier[2], is_error=False)
            return RejectedCall("That request_id belongs to another call. Choose a new one.")
        latest = len(self._executed)
        if type(arguments["observation_id"]) is not int or arguments["observation_id"] != latest:
            return RejectedCall(f"observation_id must be that of the latest observation, which is {latest}.")
        if self.ended:
            return RejectedCall(EPISODE_OVER)
        action = read_action(arguments["action_name"], None, self._declared)
        if not action or action.skill != tool:
            return RejectedCall(f"For the tool {tool}, action_name is {self._skills[tool][1]}")
        reason = "stop" if action.is_stop else "environment_done" if latest + 1 == self._max_steps else None
        self.ended, result = bool(reason), _result(arguments["request_id"], latest + 1, action, reason)
        self._executed[arguments["request_id"]] = tool, arguments, result
        return AcceptedCall(action, arguments["visible_state"], result)


def first_message(goal: str, max_steps: int) -> str:
    return _FIRST_MESSAGE.format(identity=IDENTITY, goal=goal, max_steps=max_steps)


def decision_of(call: ToolCall, accepted: AcceptedCall, seen: str, said: str, rejections: list[str]) -> Decision:
    """`seen` is the text that came with the latest image, and `said` what the model wrote beside its call."""
    response = {"tool": call["name"], **(parse_arguments(call) or {}), **({"text": said} if said else {})}
    return Decision(
        action=accepted.action,
        proposed=accepted.action,
        visible_state=accepted.visible_state,
        exchanges=[Exchange(stage="planner", prompt=seen, response=response)],
        rejections=rejections,
    )


def early_end(cause: EarlyEnd, explanation: str, seen: str, said: str, rejections: list[str]) -> Decision:
    """Ends the episode where it stands. It is scored without a Stop of the agent's own."""
    return Decision(
        action=_NO_ACTION,
        proposed=_NO_ACTION,
        visible_state="",
        exchanges=[Exchange(stage="planner", prompt=seen, response=said, error=explanation)],
        rejections=rejections,
        early_end=cause,
    )


def _tool(name: str, purpose: str, form: str) -> Tool:
    fields = _FIELDS | {"action_name": {"type": "string", "description": form}}
    schema = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    return Tool(name, f"{purpose} {_EVERY_TOOL} Its action is {form}", schema)


def _result(request_id: str, observation_id: int, action: Action, reason: str | None) -> str:
    taken = vars(action) | {"source_index": 0}
    ids = {"request_id": request_id, "observation_id": observation_id}
    return json.dumps(ids | {"action": taken, "done": bool(reason), "termination_reason": reason}, ensure_ascii=False)
