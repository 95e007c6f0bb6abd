"""Reads a model's reply: finds the JSON objects in its text, and parses the action that they name.

There are two parsers, the release's lenient one and a strict one. The strict grammar of action names is
`humanclaw-action-parser-v2`, extended with the declared skills. A name is a verb and all its parameters, either all in
angle brackets or all after whitespace, in any letter case. Anything else is rejected rather than guessed at.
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

ParserName = Literal["release", "strict"]

# For each stage: the field that marks an object as its answer, and the field that holds the action's id.
_FIELDS = {"planner": ("action_name", "action_id"), "verifier": ("verdict", "final_action_id")}

_MAX_NAME_CHARS = 1000
_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
_SIDE = "left|right"
_SIGNS = {"left": 1.0, "right": -1.0}

# For each action id: the pattern of its verbs, those of its parameters, and its constructor.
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

_THOUGHT = re.compile(r"<think>.*?</think>", re.DOTALL)
_THINKING_TAGS = (
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
)
_MAX_OBJECTS = 8  # read from one reply
_OPENING = re.compile(r'\{[ \t\r\n]*["}]')  # no other brace can start an object
_SCAN_BUDGET = 1 << 22  # characters that the decoder may read; each start it tries may read the whole text
_DECODER = json.JSONDecoder()  # as in the release: NaN is accepted, and the last duplicate key wins

_JSON_TOKEN = re.compile(
    r'[ \t\r\n]*(?:(?P<mark>[{}\[\]:,"])|(?P<scalar>true|false|null|NaN|-?Infinity'
    r"|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?))?"
)
_STRING_PIECE = re.compile(r'[^"\\\x00-\x1f]*(?:(?P<quote>")|(?P<escape>\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})))?')
_UNSEEN, _BROKEN, _COMPLETE = range(3)
_VALUE, _KEY = '{["0', '"'  # the tokens that may come next; 0 stands for any number or literal
_ARRAY = -1  # marks an array on the stack of open objects' positions


class Extracted(NamedTuple):
    fields: dict[str, Any]
    inner: bool  # it was nested in an unclosed brace, so it is a fragment of a broken reply


@dataclass(frozen=True)
class ParsedReply:
    fields: dict[str, Any]
    action: Action | None  # None if the verifier names no replacement
    inner: bool = False  # the object was a fragment of a broken reply
    misreading: Misreading | None = None


def read_reply(
    parser: ParserName, stage: RequestStage, reply: Reply, declared: DeclaredActions = ()
) -> ParsedReply | None:
    """Parses one stage's reply. Returns None if it is unusable."""
    return (_read_strictly if parser == "strict" else _read_as_released)(stage, reply, declared)


def _read_strictly(
    stage: RequestStage, reply: Reply, declared: DeclaredActions, check_id: bool = True
) -> ParsedReply | None:
    """Requires every answer after the thinking to be complete and in the grammar, and all to name the same action."""
    if reply.truncated and not begins_with_object(reply.text):
        return None
    key, id_key = _FIELDS[stage]
    readings = []
    for fields, inner in extract_objects(reply.text):
        if key not in fields:
            continue
        accepts = stage == "verifier" and field_text(fields[key]).lower() == "accept"
        action = read_action(_name_in(stage, fields), fields.get(id_key) if check_id else None, declared)
        if inner or not (accepts or action):
            return None
        readings.append(ParsedReply(fields, action))
    return readings[0] if readings and all(each.action == readings[0].action for each in readings) else None


def _read_as_released(stage: RequestStage, reply: Reply, declared: DeclaredActions) -> ParsedReply | None:
    """Parses as the release does, and compares with the strict parser to count misreadings."""
    if not (found := extract_object(reply.text)):
        return None
    fields, action = found.fields, None
    if (name := _name_in(stage, fields)) is not None:
        action = parse_action({"action_id": fields.get(_FIELDS[stage][1]), "action_name": name}, declared)
    misreading: Misreading | None = None
    if written := _read_strictly(stage, reply, declared, check_id=False):
        misreading = "other_action" if _motion(written.action) != _motion(action) else None
    elif action:
        misreading = "guess"
    return ParsedReply(fields, action, found.inner, misreading)


def _name_in(stage: RequestStage, fields: Mapping[str, Any]) -> Any:
    return replacement_name(fields) if stage == "verifier" else fields.get("action_name") or ""


def _motion(action: Action | None) -> Any:
    """What an action makes the body do, however its name is written."""
    return action and (action.skill, action.cond)


def rejects_proposal(review: Mapping[str, Any]) -> bool:
    return field_text(review.get("verdict")).lower() == "replace"


def replacement_name(review: Mapping[str, Any]) -> str | None:
    """The action that the verifier wants instead. None, unless it rejects the proposal and names a replacement."""
    name = field_text(review.get("final_action_name"))
    return name if rejects_proposal(review) and name and ACTION_PLACEHOLDER not in name else None


def read_action(name: Any, action_id: Any = None, declared: DeclaredActions = ()) -> Action | None:
    """Parses a name strictly. Returns None if it is not in the grammar, or if `action_id` is given and disagrees."""
    if not isinstance(name, str) or len(name) > _MAX_NAME_CHARS:
        return None
    for number, action in _matching_actions(name.strip().lower(), declared):
        if action_id is None or (type(action_id) in (int, str) and action_id in (number, str(number))):
            return action
    return None


def _matching_actions(name: str, declared: DeclaredActions) -> Iterator[tuple[int, Action]]:
    for skill in declared:  # unlike the paper's actions, these may take zero or negative parameters
        values = _match(name, skill.spelling, (_NUMBER,) * len(skill.declaration.parameters))
        if values is not None:
            yield skill.action_id, skill.action(values)
    for number, (verbs, parameters, make) in _GRAMMAR.items():
        values = _match(name, verbs, parameters)
        if values is not None and all(value > 0 for value in values if isinstance(value, float)):
            action = make(*values)
            yield number, _named_exactly(action) if _NUMBER in parameters else action


def _match(name: str, verbs: str, parameters: tuple[str, ...]) -> list[Any] | None:
    """The parameters in `name`, as strings and finite floats, or None if it does not match."""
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
    """Writes the action's number in full in its name, if the usual format would round it."""
    assert action.cond is not None
    amount = abs(action.cond[-1] if isinstance(action.cond, list) else action.cond)
    head, _, shown = action.action_name.removesuffix(">").rpartition("<")
    return action if float(shown) == amount else replace(action, action_name=f"{head}<{amount!r}>")


def complete_objects(text: str, starts: Iterable[int]) -> Iterator[int]:
    """Yields each of `starts` whose object decodes and is not too deep. Raises `ValueError` at an overlong integer.

    One scan decides every brace that it meets outside a string, since a nested object consists of the same tokens. Only
    a brace inside a string needs another scan, in which strings and non-strings are swapped until one of the two scans
    fails. So at most two scans read each character.
    """
    states = bytearray(len(text))
    for start in starts:
        if states[start] == _UNSEEN:
            _scan(text, start, states)
        if states[start] == _COMPLETE:
            yield start


def _scan(text: str, at: int, states: bytearray) -> None:
    """Scans the object at index `at`, and records in `states` whether it and each nested object is complete."""
    opened: list[int] = []
    depths: list[int] = []  # the nesting depth of each open container so far, counting itself
    expected = _VALUE
    while True:
        before, (token, at) = at, _next_token(text, at)
        if token not in expected:
            return
        if token == "0":
            if (number := text[before:at].strip()).lstrip("-").isdigit():
                int(number)  # raises ValueError where the decoder would
            expected = _after_value(opened)
        elif token == '"':
            expected = _after_value(opened) if "0" in expected else ":"
        elif token in ":,":
            expected = _VALUE if token == ":" or opened[-1] == _ARRAY else _KEY
        elif token in "{[":
            opened.append(at - 1 if token == "{" else _ARRAY)
            depths.append(1)
            states[at - 1] = _BROKEN
            expected = _KEY + "}" if token == "{" else _VALUE + "]"
        else:
            start, depth = opened.pop(), depths.pop()
            if start != _ARRAY and depth <= MAX_DEPTH:
                states[start] = _COMPLETE
            if not opened:
                return
            depths[-1] = max(depths[-1], depth + 1)
            expected = _after_value(opened)


def _after_value(opened: list[int]) -> str:
    return ",]" if opened[-1] == _ARRAY else ",}"


def _next_token(text: str, at: int) -> tuple[str, int]:
    """The next token and the index at which it ends. Invalid text gives the token "?"."""
    found = _JSON_TOKEN.match(text, at)
    if not found or not found.lastgroup:
        return "?", at
    token, at = found["mark"] or "0", found.end()
    if token != '"':
        return token, at
    while (piece := _STRING_PIECE.match(text, at)) and piece["escape"]:
        at = piece.end()
    return (token, piece.end()) if piece and piece["quote"] else ("?", at)


def extract_object(text: str) -> Extracted | None:
    """The first object that decodes, after removing `<think>` spans and code fences. This is the release's rule."""
    found = _first_object(_without_fences(_without_thoughts(text)))
    return found and found[0]


def after_thinking(text: str) -> str:
    """The text after the last closing thinking tag, and before any unclosed opening tag.

    A closing tag counts even with no opening tag, because a chat template may have put that in the prompt.
    """
    for opening, closing in _THINKING_TAGS:
        text = text.rpartition(closing)[2].partition(opening)[0]
    return text


def extract_objects(text: str) -> list[Extracted]:
    """The first few top-level objects that decode after the thinking."""
    text, objects = _without_fences(after_thinking(text)), list[Extracted]()
    while len(objects) < _MAX_OBJECTS and (found := _first_object(text)):
        objects.append(found[0])
        text = text[found[1] :]
    return objects


def begins_with_object(text: str) -> bool:
    """Whether a complete object directly follows the thinking. In a truncated reply, a later one may be a draft."""
    text = _without_fences(after_thinking(text)).lstrip()
    return bool(text.startswith("{") and (found := _first_object(text)) and not found[0].inner)


def _first_object(text: str) -> tuple[Extracted, int] | None:
    """The first object that decodes, and the index at which it ends.

    A reply is untrusted, so the search must take linear time. Python's decoder tries the first few opening braces, and
    `complete_objects` then picks out those of the rest that will decode.
    """
    starts = (opening.start() for opening in _OPENING.finditer(text))
    # The decoder is fastest when few starts are false. Past its budget, it gets only starts that are known to decode.
    tried = chain(islice(starts, 1 + _SCAN_BUDGET // (1 + len(text))), complete_objects(text, starts))
    with suppress(ValueError):  # an integer too long for Python; the release then rejects the whole reply
        for start in tried:
            with suppress(json.JSONDecodeError, RecursionError):
                fields, end = _DECODER.raw_decode(text, start)
                # The decoder's recursion limit depends on the caller's stack; a fixed limit keeps replays identical.
                if not too_deep(fields):
                    return Extracted(fields, inner=text.count("{", 0, start) > text.count("}", 0, start)), end
    return None


def _without_fences(text: str) -> str:
    return text.replace("```json", "").replace("```", "")


def _without_thoughts(text: str) -> str:
    # Skip the text after the last closing tag: the regex would scan to the end for each unclosed tag in it.
    head, closing, tail = text.rpartition("</think>")
    return _THOUGHT.sub("", head + closing) + tail
