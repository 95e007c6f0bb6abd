import json
import math
import random
import re
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from clawfleet.engine.agent import parsers
from clawfleet.engine.agent.parsers import extract_object
from clawfleet.engine.vlm.messages import too_deep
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


def decodes(text, start):
    try:
        return not too_deep(json.JSONDecoder().raw_decode(text, start)[0])
    except json.JSONDecodeError:
        return False


SOUND = r"""{"a": [1, -0.5e+3, {"{\"": null, "b": "{}"}, [], "\u00e9\n{"], "c": {"d": -Infinity, "": [NaN, true]}}"""
EDITS = [*PIECES, *"\t\r\x1f\x7f-+.0eEu/é١", "01", "false", "\\u12", "[" * 62, "]" * 62, SOUND, ""]


def test_the_linear_pass_finds_just_the_objects_that_decode():
    rng, whole = random.Random(0), 0
    deep = [f'{{"a":{"[" * n}{{}}{"]" * n}}}' for n in (62, 63)]
    for text in [SOUND] * 3000 + deep * 20:
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(EDITS) + text[at + rng.randrange(3) :]
        starts = [at for at, char in enumerate(text) if char == "{"]
        found = list(parsers.whole_objects(text, starts))
        assert found == [start for start in starts if decodes(text, start)], text
        whole += 0 in found
    assert 500 < whole < 2500  # both verdicts are well tried


def test_false_starts_however_many_hide_nothing():
    noise = '{"a" ' * 2000
    assert extract_object(noise + '{"b": 2}').fields == by_the_letter(noise + '{"b": 2}') == {"b": 2}
    assert extract_object(noise + '{"n": ' + "1" * 5000 + ' {"b": 2}') is None  # as at the first start


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.sampled_from([*PIECES, '{"', '{"a":[', '"{"', '\\"', '":"']), max_size=6).map("".join))
@example('{"')
@example('{"a":')
@example('{"a":[')
@example('{":":')
@example('"{\\"')
def test_no_text_is_read_more_than_a_few_times_over(piece):
    text, read, decode = '{"a":[' + piece * 500, [], parsers._DECODER.raw_decode

    def counted(pattern):
        def match(text, at):
            read.append((found := pattern.match(text, at)).end() - at)
            return found

        return SimpleNamespace(match=match)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parsers, "_SCAN_BUDGET", len(text))
        patch.setattr(parsers._DECODER, "raw_decode", lambda *args: read.append(len(text)) or decode(*args))
        for name in ("_TOKEN", "_STRETCH"):
            patch.setattr(parsers, name, counted(getattr(parsers, name)))
        extract_object(text)
    assert sum(read) <= 4 * len(text) and len(read) <= 4 * len(text)  # two passes, and the decoder twice


def test_the_depth_that_is_accepted_does_not_depend_on_the_stack():
    def nested(depth):
        return '{"a":' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert extract_object(nested(64)) is not None
    assert [extract_object(nested(depth)) for depth in (65, 900, 100_000)] == [None] * 3
