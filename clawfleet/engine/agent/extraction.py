"""Finding the JSON object in a model's answer."""

import json
import re
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from clawfleet.engine.agent.syntax import whole_objects
from clawfleet.engine.vlm.nesting import too_deep

_THOUGHT = re.compile(r"<think>.*?</think>", re.DOTALL)
_OPENING = re.compile(r'\{[ \t\r\n]*["}]')  # no other brace can start an object
_SCAN_BUDGET = 1 << 22  # characters; each start that is tried may read the whole text
_DECODER = json.JSONDecoder()  # the protocol's dialect is Python's: NaN passes, the last duplicate key wins


class Extracted(NamedTuple):
    fields: dict[str, Any]
    inner: bool  # it lay inside a brace that was still open: a piece of a broken reply


def extract_object(text: str) -> Extracted | None:
    """The first object that decodes, once thoughts and code fences are gone."""
    text = _without_thoughts(text).replace("```json", "").replace("```", "")
    starts = (opening.start() for opening in _OPENING.finditer(text))
    # The decoder is quickest while there are few false starts. Beyond those, it is given only the sure ones.
    tried = chain(islice(starts, 1 + _SCAN_BUDGET // (1 + len(text))), whole_objects(text, starts))
    with suppress(ValueError):  # an integer too long for Python: the protocol gives up on the whole answer
        for start in tried:
            with suppress(json.JSONDecodeError, RecursionError):
                fields, _ = _DECODER.raw_decode(text, start)
                # Where the decoder runs out of stack depends on its caller; a fixed limit keeps replays identical.
                if not too_deep(fields):
                    return Extracted(fields, inner=text.count("{", 0, start) > text.count("}", 0, start))
    return None


def _without_thoughts(text: str) -> str:
    # Unpaired tags after the last closing one would each be scanned to the end.
    head, closing, tail = text.rpartition("</think>")
    return _THOUGHT.sub("", head + closing) + tail
