"""A release's planner prompt without the mid-level goal. It goes by layout: the sentences are not ours to keep."""

import re
from dataclasses import replace
from typing import Any

from clawfleet.engine.agent.variant import MID_LEVEL_FIELDS
from clawfleet.engine.agent.wording import MID_LEVEL, SAMPLE_INPUTS, Wording, input_json

_SITTING = re.compile(r"\bsit(ting)?\b|_sit\b", re.IGNORECASE)
_SENTENCE_END = re.compile(r"(?<=\.) +")
_GOAL = re.compile(r"mid[-_ ]level[-_ ]goal", re.IGNORECASE)
_TASK = "At each step, choose one action, which lasts half a second."


class LayoutError(Exception):
    """The prompt is not laid out as the paper's is."""


def without_mid_level(wording: Wording) -> Wording:
    frames = {wording.planner_prompt(inputs).partition(input_json(inputs))[::2] for inputs in SAMPLE_INPUTS}
    if len(frames) != 1:
        raise LayoutError("it is not a fixed text around the input JSON")
    [(head, tail)] = frames
    head, tail = _head(head), _schema(tail)
    if left := MID_LEVEL.search(head + tail):
        raise LayoutError(f"it speaks of {left[0]!r} in an unexpected place")

    def planner_prompt(inputs: dict[str, Any]) -> str:
        return head + input_json(inputs) + tail

    return replace(wording, planner_prompt=planner_prompt)


def _head(text: str) -> str:
    paragraphs = text.split("\n\n")
    lists = [at for at, part in enumerate(paragraphs) if "\n- " in part and _GOAL.search(part.partition("\n")[0])]
    if len(lists) != 1:
        raise LayoutError("it does not have exactly one list of advice on the mid-level goal")
    [at] = lists
    _, *items = paragraphs[at].split("\n- ")
    sitting = "\n- ".join(["How to sit:", *filter(_SITTING.search, items)])
    if "turn_for_sit" not in sitting or "stop_after_sit" not in sitting:
        raise LayoutError("its advice on the mid-level goal does not hold the two sitting flags")
    # What comes before that list explains the two levels. What follows only refers to the goal.
    role = [_unexplained(paragraph) for paragraph in paragraphs[:at]]
    return "\n\n".join([*filter(None, role), _TASK, sitting, *(_GOAL.sub("goal", p) for p in paragraphs[at + 1 :])])


def _unexplained(paragraph: str) -> str:
    if not MID_LEVEL.search(paragraph):
        return paragraph
    return " ".join(sentence for sentence in _SENTENCE_END.split(paragraph) if not MID_LEVEL.search(sentence))


def _schema(text: str) -> str:
    for field in MID_LEVEL_FIELDS:
        text, count = re.subn(rf'(?m)^ *"{field}": .*,\n', "", text)
        if count != 1:
            raise LayoutError(f"its reply schema does not have one line for {field}")
    return _GOAL.sub("goal", text)
