"""The two ways to read the planner's and the verifier's replies: the release's, and a strict one.

The strict grammar of action names, `humanclaw-action-parser-v2`, extended by the declared skills.

A name is a verb and all its parameters, either all in angle brackets or all after whitespace, in any case. Whatever
does not match is rejected; nothing is guessed.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

from clawfleet.engine.agent import actions
from clawfleet.engine.agent.actions import DeclaredActions, field_text, parse_action
from clawfleet.engine.agent.decision import Action, Misreading, RequestStage
from clawfleet.engine.agent.extraction import begins_with_object, extract_object, extract_objects
from clawfleet.engine.agent.verifier import replacement_name
from clawfleet.engine.vlm.messages import Reply

_LONGEST_NAME = 1000  # characters
_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
_SIDE = "left|right"
_SIGNS = {"left": 1.0, "right": -1.0}

# By action id: the verbs, the parameters, and what makes the action of them.
_GRAMMAR: dict[int, tuple[str, tuple[str, ...], Callable[..., Action]]] = {
    0: ("walk", ("forward", "slow|normal|fast"), lambda _, speed: actions.walk(speed)),
    1: (r"stop|stand|stop stand|stop\s*/\s*stand", (), actions.stop),
    2: ("turn", (_SIDE, _NUMBER), lambda side, degrees: actions.turn(_SIGNS[side] * degrees)),
    3: ("climb upstairs|climb up", ("normal",), lambda _: actions.climb_up()),
    4: ("sit down|sit", (_NUMBER,), actions.sit),
    5: ("step back|back", (_NUMBER,), actions.step_back),
    6: ("side step|side walk|sidestep", (_SIDE, _NUMBER), lambda side, width: actions.side_step(_SIGNS[side] * width)),
    7: ("walk downstairs|climb downstairs|climb down", ("normal",), lambda _: actions.climb_down()),
}


def read_action(name: Any, action_id: Any = None, declared: DeclaredActions = ()) -> Action | None:
    """None if the name is not in the grammar, or if an id is given and is not that action's."""
    if not isinstance(name, str) or len(name) > _LONGEST_NAME:
        return None
    for number, action in _readings(name.strip().lower(), declared):
        if action_id is None or (type(action_id) in (int, str) and action_id in (number, str(number))):
            return action
    return None


def _readings(name: str, declared: DeclaredActions) -> Iterator[tuple[int, Action]]:
    for skill in declared:  # their parameters may be zero or negative
        values = _match(name, skill.spelling, (_NUMBER,) * len(skill.declaration.parameters))
        if values is not None:
            yield skill.action_id, skill.action(values)
    for number, (verbs, parameters, make) in _GRAMMAR.items():
        values = _match(name, verbs, parameters)
        if values is not None and all(value > 0 for value in values if isinstance(value, float)):
            action = make(*values)
            yield number, _named_exactly(action) if _NUMBER in parameters else action


def _match(name: str, verbs: str, parameters: tuple[str, ...]) -> list[Any] | None:
    """The parameters' values, as texts and finite numbers."""
    for form in _forms(verbs, parameters):
        if found := form.fullmatch(name):
            pairs = zip(found.groups(), parameters, strict=True)
            values = [float(text) if pattern == _NUMBER else text for text, pattern in pairs]
            return values if all(math.isfinite(value) for value in values if isinstance(value, float)) else None
    return None


@cache
def _forms(verbs: str, parameters: tuple[str, ...]) -> Sequence[re.Pattern[str]]:
    verb = "(?:{})".format(re.sub(r"(?<=[a-z]) (?=[a-z])", r"\\s+", verbs))
    forms = (r"\s*<\s*({})\s*>", r"\s+({})")
    return [re.compile(verb + "".join(map(form.format, parameters)), re.ASCII) for form in forms]


def _named_exactly(action: Action) -> Action:
    """A name keeps its usual format unless that would round its number."""
    assert action.cond is not None
    amount = abs(action.cond[-1] if isinstance(action.cond, list) else action.cond)
    head, _, shown = action.action_name.removesuffix(">").rpartition("<")
    return action if float(shown) == amount else replace(action, action_name=f"{head}<{amount!r}>")


ParserName = Literal["release", "strict"]

# By stage: the field that makes an object an answer, and the field of its action's id.
_FIELDS = {"planner": ("action_name", "action_id"), "verifier": ("verdict", "final_action_id")}


@dataclass(frozen=True)
class ParsedReply:
    fields: dict[str, Any]
    action: Action | None  # None if the verifier names no replacement
    inner: bool = False  # the object was a piece of a broken reply
    misreading: Misreading | None = None


def read_reply(
    parser: ParserName, stage: RequestStage, reply: Reply, declared: DeclaredActions = ()
) -> ParsedReply | None:
    """None is an unusable answer."""
    return (_read_strictly if parser == "strict" else _read_as_released)(stage, reply, declared)


def _read_strictly(
    stage: RequestStage, reply: Reply, declared: DeclaredActions, heed_id: bool = True
) -> ParsedReply | None:
    """Every answer that follows the thinking must be whole and in the grammar, and all must name the same action."""
    if reply.truncated and not begins_with_object(reply.text):
        return None
    key, id_key = _FIELDS[stage]
    readings = []
    for fields, inner in extract_objects(reply.text):
        if key not in fields:
            continue
        accepts = stage == "verifier" and field_text(fields[key]).lower() == "accept"
        action = read_action(_name_in(stage, fields), fields.get(id_key) if heed_id else None, declared)
        if inner or not (accepts or action):
            return None
        readings.append(ParsedReply(fields, action))
    return readings[0] if readings and all(each.action == readings[0].action for each in readings) else None


def _read_as_released(stage: RequestStage, reply: Reply, declared: DeclaredActions) -> ParsedReply | None:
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
    return ParsedReply(fields, action, found.inner, misreading)


def _name_in(stage: RequestStage, fields: Mapping[str, Any]) -> Any:
    return replacement_name(fields) if stage == "verifier" else fields.get("action_name") or ""


def _motion(action: Action | None) -> Any:
    return action and (action.skill, action.cond)
