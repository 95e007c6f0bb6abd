"""The two ways to read the planner's and the verifier's replies: the release's, and a strict one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from clawfleet.engine.agent.actions import parse_action, text_of
from clawfleet.engine.agent.decision import Action, Misreading, Stage
from clawfleet.engine.agent.declared import Declared
from clawfleet.engine.agent.extraction import begins_with_object, extract_object, extract_objects
from clawfleet.engine.agent.grammar import read_action
from clawfleet.engine.agent.verifier import replacement_name
from clawfleet.engine.vlm.messages import Reply

ParserName = Literal["release", "strict"]

# By stage: the field that makes an object an answer, and the field of its action's id.
_FIELDS = {"planner": ("action_name", "action_id"), "verifier": ("verdict", "final_action_id")}


@dataclass(frozen=True)
class Reading:
    fields: dict[str, Any]
    action: Action | None  # None if the verifier names no replacement
    inner: bool = False  # the object was a piece of a broken reply
    misreading: Misreading | None = None


def read_reply(parser: ParserName, stage: Stage, reply: Reply, declared: Declared = ()) -> Reading | None:
    """None is an unusable answer."""
    return (_read_strictly if parser == "strict" else _read_as_released)(stage, reply, declared)


def _read_strictly(stage: Stage, reply: Reply, declared: Declared, heed_id: bool = True) -> Reading | None:
    """Every answer that follows the thinking must be whole and in the grammar, and all must name the same action."""
    if reply.truncated and not begins_with_object(reply.text):
        return None
    key, id_key = _FIELDS[stage]
    readings = []
    for fields, inner in extract_objects(reply.text):
        if key not in fields:
            continue
        accepts = stage == "verifier" and text_of(fields[key]).lower() == "accept"
        action = read_action(_name_in(stage, fields), fields.get(id_key) if heed_id else None, declared)
        if inner or not (accepts or action):
            return None
        readings.append(Reading(fields, action))
    return readings[0] if readings and all(each.action == readings[0].action for each in readings) else None


def _read_as_released(stage: Stage, reply: Reply, declared: Declared) -> Reading | None:
    if not (found := extract_object(reply.text)):
        return None
    fields, action = found.fields, None
    if (name := _name_in(stage, fields)) is not None:
        action = parse_action({"action_id": fields.get(_FIELDS[stage][1]), "action_name": name}, declared)
    misreading: Misreading | None = None
    if written := _read_strictly(stage, reply, declared, heed_id=False):
        misreading = "other_action" if _motion(written.action) != _motion(action) else None
    elif action:
        misreading = "guess"
    return Reading(fields, action, found.inner, misreading)


def _name_in(stage: Stage, fields: Mapping[str, Any]) -> Any:
    return replacement_name(fields) if stage == "verifier" else fields.get("action_name") or ""


def _motion(action: Action | None) -> Any:
    return action and (action.skill, action.cond)
