"""The protocol `native-actions-v2`: each skill as a tool, the first message, and the checks and result of a call.

The names, fields and checks are those of the published tool-calling agents. The wording is clawfleet's own.
"""

import json
from typing import Any, NamedTuple

from clawfleet.engine.agent.actions import DeclaredActions
from clawfleet.engine.agent.decision import Action
from clawfleet.engine.agent.parsers import read_action
from clawfleet.engine.agent.prompts import IDENTITY
from clawfleet.engine.vlm.messages import Tool, ToolCall, parse_arguments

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

    def __init__(self, declared: DeclaredActions = ()) -> None:
        self._declared = declared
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
        action = read_action(arguments["action_name"], None, self._declared)
        if not action or action.skill != tool:
            return RejectedCall(f"For the tool {tool}, action_name is {self._skills[tool][1]}")
        result = _result(arguments["request_id"], latest + 1, action)
        self._executed[arguments["request_id"]] = tool, arguments, result
        return AcceptedCall(action, arguments["visible_state"], result)


def first_message(goal: str, max_steps: int) -> str:
    return _FIRST_MESSAGE.format(identity=IDENTITY, goal=goal, max_steps=max_steps)


def _tool(name: str, purpose: str, form: str) -> Tool:
    fields = _FIELDS | {"action_name": {"type": "string", "description": form}}
    schema = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    return Tool(name, f"{purpose} {_EVERY_TOOL} Its action is {form}", schema)


def _result(request_id: str, observation_id: int, action: Action) -> str:
    """The result of an action after which the episode goes on. The model is not called again after the last one."""
    taken = vars(action) | {"source_index": 0}
    ids = {"request_id": request_id, "observation_id": observation_id}
    return json.dumps(ids | {"action": taken, "done": False, "termination_reason": None}, ensure_ascii=False)
