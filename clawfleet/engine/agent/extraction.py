"""Finding the JSON objects in a model's answer."""

import json
import re
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from clawfleet.engine.agent.syntax import whole_objects
from clawfleet.engine.vlm.nesting import too_deep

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
