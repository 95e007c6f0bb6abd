"""Finding the JSON objects in a model's answer.

Which braces of a text open a whole JSON object, in time linear in its length.

One pass settles every brace that it meets outside a string, since an inner object stands or falls by the same tokens.
Only a brace inside a string needs a pass of its own, and that pass has the strings and the rest swapped until one of
the two fails. So no character is read by more than two.

The two ways to read the planner's and the verifier's replies: the release's, and a strict one.

The strict grammar of action names, `humanclaw-action-parser-v2`, extended by the declared skills.

A name is a verb and all its parameters, either all in angle brackets or all after whitespace, in any case. Whatever
does not match is rejected; nothing is guessed.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

from clawfleet.engine.agent import actions
from clawfleet.engine.agent.actions import DeclaredActions, field_text, parse_action
from clawfleet.engine.agent.decision import Action, Misreading, RequestStage
from clawfleet.engine.agent.prompts import ACTION_PLACEHOLDER
from clawfleet.engine.vlm.messages import MAX_DEPTH, Reply, too_deep

_JSON_TOKEN = re.compile(
    r'[ \t\r\n]*(?:(?P<mark>[{}\[\]:,"])|(?P<scalar>true|false|null|NaN|-?Infinity'
    r"|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?))?"
)
_STRETCH = re.compile(r'[^"\\\x00-\x1f]*(?:(?P<quote>")|(?P<escape>\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})))?')
_UNSEEN, _BROKEN, _WHOLE = range(3)
_VALUE, _KEY = '{["0', '"'  # the tokens that may come next; 0 stands for any number or word
_ARRAY = -1  # in place of an object's start


def whole_objects(text: str, starts: Iterable[int]) -> Iterator[int]:
    """Those of `starts` whose object decodes and is not too deep. Raises ValueError at an integer that is too long."""
    verdicts = bytearray(len(text))
    for start in starts:
        if verdicts[start] == _UNSEEN:
            _settle(text, start, verdicts)
        if verdicts[start] == _WHOLE:
            yield start


def _settle(text: str, at: int, verdicts: bytearray) -> None:
    opened: list[int] = []
    depths: list[int] = []  # of what each holds so far, itself included
    expected = _VALUE
    while True:
        before, (token, at) = at, _next_token(text, at)
        if token not in expected:
            return
        if token == "0":
            if (number := text[before:at].strip()).lstrip("-").isdigit():
                int(number)  # as the decoder would
            expected = _after_value(opened)
        elif token == '"':
            expected = _after_value(opened) if "0" in expected else ":"
        elif token in ":,":
            expected = _VALUE if token == ":" or opened[-1] == _ARRAY else _KEY
        elif token in "{[":
            opened.append(at - 1 if token == "{" else _ARRAY)
            depths.append(1)
            verdicts[at - 1] = _BROKEN
            expected = _KEY + "}" if token == "{" else _VALUE + "]"
        else:
            start, depth = opened.pop(), depths.pop()
            if start != _ARRAY and depth <= MAX_DEPTH:
                verdicts[start] = _WHOLE
            if not opened:
                return
            depths[-1] = max(depths[-1], depth + 1)
            expected = _after_value(opened)


def _after_value(opened: list[int]) -> str:
    return ",]" if opened[-1] == _ARRAY else ",}"


def _next_token(text: str, at: int) -> tuple[str, int]:
    """And where it ends. What is no token is a question mark."""
    found = _JSON_TOKEN.match(text, at)
    if not found or not found.lastgroup:
        return "?", at
    token, at = found["mark"] or "0", found.end()
    if token != '"':
        return token, at
    while (stretch := _STRETCH.match(text, at)) and stretch["escape"]:
        at = stretch.end()
    return (token, stretch.end()) if stretch and stretch["quote"] else ("?", at)


_THOUGHT = re.compile(r"<think>.*?</think>", re.DOTALL)
_THINKING_TAGS = (
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
)
_MOST_OBJECTS = 8  # that are read of one answer
_OPENING = re.compile(r'\{[ \t\r\n]*["}]')  # no other brace can start an object
_SCAN_BUDGET = 1 << 22  # characters; each start that is tried may read the whole text
_DECODER = json.JSONDecoder()  # the protocol's dialect is Python's: NaN passes, the last duplicate key wins


class Extracted(NamedTuple):
    fields: dict[str, Any]
    inner: bool  # it lay inside a brace that was still open: a piece of a broken reply


def extract_object(text: str) -> Extracted | None:
    """The first object that decodes, once thoughts and code fences are gone."""
    found = _first_object(_without_fences(_without_thoughts(text)))
    return found and found[0]


def after_thinking(text: str) -> str:
    """What follows the last closing tag, since a chat template may have opened it, up to any tag that is left open."""
    for opening, closing in _THINKING_TAGS:
        text = text.rpartition(closing)[2].partition(opening)[0]
    return text


def extract_objects(text: str) -> list[Extracted]:
    """The first few objects that decode after the thinking, without those that are part of another."""
    text, objects = _without_fences(after_thinking(text)), list[Extracted]()
    while len(objects) < _MOST_OBJECTS and (found := _first_object(text)):
        objects.append(found[0])
        text = text[found[1] :]
    return objects


def begins_with_object(text: str) -> bool:
    """Whether a whole object comes first after the thinking. In a reply that was cut off, any other may be a draft."""
    text = _without_fences(after_thinking(text)).lstrip()
    return bool(text.startswith("{") and (found := _first_object(text)) and not found[0].inner)


def _first_object(text: str) -> tuple[Extracted, int] | None:
    """With the place at which it ends."""
    starts = (opening.start() for opening in _OPENING.finditer(text))
    # The decoder is quickest while there are few false starts. Beyond those, it is given only the sure ones.
    tried = chain(islice(starts, 1 + _SCAN_BUDGET // (1 + len(text))), whole_objects(text, starts))
    with suppress(ValueError):  # an integer too long for Python: the protocol gives up on the whole answer
        for start in tried:
            with suppress(json.JSONDecodeError, RecursionError):
                fields, end = _DECODER.raw_decode(text, start)
                # Where the decoder runs out of stack depends on its caller; a fixed limit keeps replays identical.
                if not too_deep(fields):
                    return Extracted(fields, inner=text.count("{", 0, start) > text.count("}", 0, start)), end
    return None


def _without_fences(text: str) -> str:
    return text.replace("```json", "").replace("```", "")


def _without_thoughts(text: str) -> str:
    # Unpaired tags after the last closing one would each be scanned to the end.
    head, closing, tail = text.rpartition("</think>")
    return _THOUGHT.sub("", head + closing) + tail


def rejects_proposal(review: Mapping[str, Any]) -> bool:
    return field_text(review.get("verdict")).lower() == "replace"


def replacement_name(review: Mapping[str, Any]) -> str | None:
    """Anything short of an objection that names its replacement accepts the proposal."""
    name = field_text(review.get("final_action_name"))
    return name if rejects_proposal(review) and name and ACTION_PLACEHOLDER not in name else None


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
