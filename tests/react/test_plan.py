import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clawfleet.react.plan import REST_LEFT, Plan, Unparseable, parse_plan, read_prompt
from clawfleet.react.spec import read_set
from tests.react.support import write_set

FRAME = {"t": 0.4, "left_hand": [0.5, 0.1, 0], "right_hand": [0.5, -0.1, 0]}
FIELDS = {"intent": "catch it", "walking_cmd": [0, 0, 0], "walking_duration": 0, "keyframes": [FRAME]}


def test_a_plan_is_found_among_prose_and_its_keyframes_are_put_in_order():
    fields = FIELDS | {"keyframes": [FRAME, FRAME | {"t": "0.1"}], "confidence": "high", "catch_duration": 1}
    plan = parse_plan(f"<think>{{}}</think>Here:\n```json\n{json.dumps(fields)}\n```")
    assert ([keyframe.t for keyframe in plan.keyframes], plan.confidence) == ([0.1, 0.4], None)


@pytest.mark.parametrize(
    ("text", "flaw"),
    [
        ("I step back.", "no JSON object"),
        (json.dumps(FIELDS)[:-1], "broken JSON"),
        (json.dumps(FIELDS | {"walking_cmd": [0, 0]}), "walking_cmd"),
        (json.dumps(FIELDS | {"walking_cmd": [True, 0, 0]}), "walking_cmd.0"),
        (json.dumps(FIELDS | {"walking_duration": -1}), "walking_duration"),
        (json.dumps(FIELDS | {"keyframes": [FRAME | {"t": math.nan}]}), "keyframes.0.t"),
        (json.dumps(FIELDS | {"keyframes": [FRAME] * 101}), "at most 100"),
    ],
)
def test_an_answer_with_no_plan_says_what_is_wrong(text, flaw):
    with pytest.raises(Unparseable, match=flaw):
        parse_plan(text)


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(st.characters(), max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from([*FRAME]), inner),
    max_leaves=6,
)


@given(st.dictionaries(st.sampled_from([*Plan.model_fields]), VALUES, max_size=2))
def test_any_answer_is_unparseable_or_a_plan_that_can_be_measured_and_stored(changes):
    try:
        plan = parse_plan(json.dumps(FIELDS | changes))
    except Unparseable:
        return
    assert np.isfinite(plan.hands()).all()
    assert parse_plan(plan.model_dump_json()) == plan


def test_the_walk_carries_and_turns_the_hands():
    quarter_circle = {"walking_cmd": [math.pi / 2, 0, math.pi / 2], "walking_duration": 1}
    plan = Plan(**quarter_circle, keyframes=[FRAME | {"t": 0}, FRAME | {"t": 5}])
    assert plan.hands()[:, 0] == pytest.approx(np.array([[0.5, 0.1, 0], [0.9, 1.5, 0]]))
    resting = Plan(walking_cmd=[-1, 0, 0], walking_duration=0.5, keyframes=[])
    assert resting.hands()[0, 0] == pytest.approx(np.add(REST_LEFT, (-0.5, 0, 0)))


def test_a_request_has_the_frames_in_order_and_no_word_of_the_scene(tmp_path):
    scenes = read_set(write_set(tmp_path / "set", 2))
    first, second = (read_prompt().request(scenes, each, ["observer", "overhead"]) for each in scenes.ids)
    assert [part.png for part in first[2::2]] == [
        png for view in ("observer", "overhead") for png in scenes.frames(scenes.ids[0], view)
    ]
    assert first[-3] == "\noverhead, 0.60 s:"
    assert (first[0], first[1::2]) == (second[0], second[1::2])
