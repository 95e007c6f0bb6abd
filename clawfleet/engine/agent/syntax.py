"""Which braces of a text open a whole JSON object, in time linear in its length.

One pass settles every brace that it meets outside a string, since an inner object stands or falls by the same tokens.
Only a brace inside a string needs a pass of its own, and that pass has the strings and the rest swapped until one of
the two fails. So no character is read by more than two.
"""

import re
from collections.abc import Iterable, Iterator

from clawfleet.engine.vlm.nesting import MAX_DEPTH

_TOKEN = re.compile(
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
    found = _TOKEN.match(text, at)
    if not found or not found.lastgroup:
        return "?", at
    token, at = found["mark"] or "0", found.end()
    if token != '"':
        return token, at
    while (stretch := _STRETCH.match(text, at)) and stretch["escape"]:
        at = stretch.end()
    return (token, stretch.end()) if stretch and stretch["quote"] else ("?", at)
