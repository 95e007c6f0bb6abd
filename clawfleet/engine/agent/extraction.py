"""Finding the JSON objects in a model's answer.

Which braces of a text open a whole JSON object, in time linear in its length.

One pass settles every brace that it meets outside a string, since an inner object stands or falls by the same tokens.
Only a brace inside a string needs a pass of its own, and that pass has the strings and the rest swapped until one of
the two fails. So no character is read by more than two.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from clawfleet.engine.vlm.messages import MAX_DEPTH, too_deep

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
