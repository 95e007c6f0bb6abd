import json
import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.engine.agent import extraction
from clawfleet.engine.agent.extraction import extract_object
from tests.data import close, protocol_cases


@protocol_cases("replies")
def test_objects_are_extracted_as_recorded(case):
    found = extract_object(case["text"])
    assert {"ok": found is not None, "parsed": found and found.fields} == close(case["expected"])


def by_the_letter(text):
    """The rules with no regard for time."""
    text = re.sub(r"(?s)<think>.*?</think>", "", text).replace("```json", "").replace("```", "").strip()
    for start in (i for i, char in enumerate(text) if char == "{"):
        try:
            return json.JSONDecoder().raw_decode(text[start:])[0]
        except ValueError:
            pass
    return None


PIECES = ["{", "}", "[", "]", '"', '"a"', ":", ",", "1", " ", "\n", "\f", "\\", "`", "```", "json"]
PIECES += ["<think>", "</think>", '{"a":', '{"b": 2}', "{ }"]


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_the_shortcuts_change_no_result(text):
    found = extract_object(text)
    assert (found and found.fields) == by_the_letter(text)


@pytest.mark.parametrize(
    ("text", "inner"),
    [
        ('{"a": 1, "additional_info": {}}', False),
        ('I weigh {left, right}. {"a": 1}', False),
        ('{"a": } Sorry, again: {"a": 1}', False),
        ('{"a": 1, "additional_info": {},}', True),
        ("{'a': 1, 'additional_info': {}}", True),
    ],
)
def test_a_piece_of_a_broken_reply_is_told_from_a_whole_one(text, inner):
    assert extract_object(text).inner is inner


def test_the_dialect_is_pythons():
    fields = extract_object('{"a": 1, "a": NaN, "b": -Infinity}').fields
    assert math.isnan(fields["a"])
    assert fields["b"] == -math.inf
    assert extract_object('{"a": "raw\nline feed"}') is None


@pytest.mark.parametrize("noise", ["{", "<think>", "</think>", "`"])
def test_an_object_is_found_after_a_flood_of_noise(noise):
    assert extract_object(noise * 200_000 + '{"a": 1}').fields == {"a": 1}


@pytest.mark.parametrize("opening", ['{"', '{"a":', '{"a":['])
def test_the_work_spent_on_false_starts_is_bounded(opening, monkeypatch):
    starts = []
    decode = extraction._DECODER.raw_decode
    monkeypatch.setattr(extraction._DECODER, "raw_decode", lambda *args: starts.append(args[1]) or decode(*args))
    assert extract_object(opening * 200_000) is None
    assert 0 < len(starts) < 50


def test_the_depth_that_is_accepted_does_not_depend_on_the_stack():
    def nested(depth):
        return '{"a":' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert extract_object(nested(64)) is not None
    assert [extract_object(nested(depth)) for depth in (65, 900, 100_000)] == [None] * 3
