"""Finding JSON objects in a reply, and the strict and lenient parsers."""

import json
import math
import random
import re
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import clawfleet
from clawfleet.engine.agent import actions, parsers
from clawfleet.engine.agent.actions import declared_actions
from clawfleet.engine.agent.parsers import extract_object, read_action, read_reply
from clawfleet.engine.agent.planner import PlannerAgent
from clawfleet.engine.motion.skills import Declaration, Parameter
from clawfleet.engine.vlm.messages import Reply, too_deep
from tests.commands import invoke
from tests.data import close, protocol_cases
from tests.driver.scripted_server import ScriptedServer, completion
from tests.driver.support import cut, logs_in
from tests.engine.agent.scripted import ScriptedModel, view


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
        found = list(parsers.complete_objects(text, starts))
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
        for name in ("_JSON_TOKEN", "_STRING_PIECE"):
            patch.setattr(parsers, name, counted(getattr(parsers, name)))
        extract_object(text)
    assert sum(read) <= 4 * len(text) and len(read) <= 4 * len(text)  # two passes, and the decoder twice


def test_the_depth_that_is_accepted_does_not_depend_on_the_stack():
    def nested(depth):
        return '{"a":' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert extract_object(nested(64)) is not None
    assert [extract_object(nested(depth)) for depth in (65, 900, 100_000)] == [None] * 3


LEFT, RIGHT = (json.dumps({"action_name": name}) for name in ("Turn<left><40>", "Turn<right><75>"))


@pytest.mark.parametrize(
    ("action_id", "name", "canonical", "cond"),
    [
        (0, "Walk forward normal", "Walk<forward><normal>", [0.0, 0.4, 0.0]),
        (2, "Turn right 120", "Turn<right><120>", -120.0),
        ("2", " turn <RIGHT> < 999 > ", "Turn<right><120>", -120.0),
        (2, "Turn<left><45.5>", "Turn<left><45.5>", 45.5),
        (4, "Sit .5", "Sit down<0.50>", 0.5),
        (5, "Back 2.5e-1", "Step back<0.25>", [0.0, -0.25]),
        (None, "Sidestep right +0.125", "Side step<right><0.125>", -0.125),
        (1, "Stop / Stand", "Stop/Stand", None),
        (7, "Climb  down normal", "Walk downstairs<normal>", [0.2, 0.4]),
        (3, "Climb up<normal>", "Climb upstairs<normal>", [0.28, 0.3]),
    ],
)
def test_a_name_in_the_grammar_is_read_as_written(action_id, name, canonical, cond):
    action = read_action(name, action_id)
    assert (action.action_name, action.cond) == (canonical, cond)


@pytest.mark.parametrize(
    ("action_id", "name"),
    [
        *((2, name) for name in ("Turn<left><-30>", "Turn 90", "Turn<right> 90", "Walk<forward><fast>", "Turn left 0")),
        *(
            (None, name)
            for name in ("Jump", "", None, ["Stop"], "Turn left 1e999", "Turn left ٣٠", "Stop" + " " * 9999)
        ),
        (3, "Climb upstairs"),
        (5, "Step back<0.3 m>"),
        *((action_id, "Stop") for action_id in (True, 1.0, "01", 9, [1])),
    ],
)
def test_anything_else_is_rejected(action_id, name):
    assert read_action(name, action_id) is None


def test_declared_skills_extend_the_grammar_and_may_take_any_finite_number():
    lean = Declaration(encoder="mlp", prompt="Lean.", parameters=(Parameter(name="angle", min=-30, max=30, default=0),))
    declared = declared_actions({"lean_over": lean})
    for name in "Lean over<-10>", "lean_over -10":
        assert read_action(name, 8, declared).cond == -10
    assert not any(read_action(*each, declared) for each in [("Lean over", None), ("Lean over<3>", 2)])


@pytest.mark.parametrize("seed", range(5))
def test_every_canonical_name_reads_back_and_no_mutation_raises(seed):
    rng = random.Random(seed)
    for _ in range(200):
        make = rng.choice([actions.turn, actions.side_step, actions.sit, actions.step_back])
        name = make(rng.uniform(-1, 1) * rng.choice([1, 150])).action_name
        assert read_action(name) == actions.parse_action({"action_name": name})
        at = rng.randrange(len(name))
        if action := read_action(name[:at] + rng.choice(["", "<", " ", "-", ".", "e", "9"]) + name[at + 1 :]):
            assert read_action(action.action_name) == action


@pytest.mark.parametrize(
    ("text", "strict", "misreading"),
    [
        ('{"action_id": 2, "action_name": "Turn right 120"}', -120, "other_action"),
        (f"I could answer {LEFT}</think>{RIGHT}", -75, "other_action"),
        (f"[THINK]{LEFT}[/THINK]```json\n{RIGHT}\n```", -75, "other_action"),
        (f'The flag is {{"turn_for_sit": true}}: {RIGHT} {RIGHT}', -75, "other_action"),
        (f"<think>I could answer {LEFT}", None, "guess"),
        (f"Either {LEFT} or {RIGHT}", None, "guess"),
        ('{"action_id": 2, "action_name": "Side step<right><0.3>"}', None, "other_action"),
        ('{"visible_state": "a "door"", "additional_info": {}}', None, "guess"),
        (f'{{"options": [{LEFT}], "action_name": "Turn<right><7', None, "guess"),
        (f"<think>{LEFT}</think>{RIGHT}", -75, None),
    ],
)
def test_the_strict_parser_takes_what_was_written_and_the_releases_counts_its_misreadings(text, strict, misreading):
    reading = read_reply("strict", "planner", Reply(text=text))
    assert (reading and reading.action.cond) == strict
    assert read_reply("release", "planner", Reply(text=text)).misreading == misreading


def test_a_draft_in_thinking_that_was_cut_off_is_not_taken():
    assert not read_reply("strict", "planner", Reply(text=f"I could answer {LEFT} but the sofa", truncated=True))
    assert read_reply("strict", "planner", Reply(text=f"```json\n{LEFT}   ", truncated=True))


@pytest.mark.parametrize(
    "review", [{"verdict": "replace", "final_action_id": 2}, {"verdict": "reject", "final_action_name": "Stop"}]
)
def test_an_unclear_objection_is_not_taken_for_an_acceptance(review):
    assert not read_reply("strict", "verifier", Reply(text=json.dumps(review)))


async def test_a_rejected_action_uses_an_attempt_of_either_stage():
    model, replace = ScriptedModel(), {"verdict": "replace"}
    verdicts = [replace | {"final_action_name": name} for name in ("Turn 90", "Turn right 90")]
    model.load([{"action_name": "Jump"}, {"action_name": "Walk forward fast"}], [{}, *verdicts])
    decision = await PlannerAgent(model, "goal", backoff_s=0, parser="strict").decide(view())
    assert (decision.proposed, decision.action) == (actions.walk("fast"), actions.turn(-90))
    assert not (decision.fallback or decision.misreadings or any(model.left.values()))


def test_a_new_run_is_strict_and_a_stored_one_keeps_its_parser(tmp_path):
    def turns(result):
        return [step.decision.action.cond for step in logs_in(result.output)[0].steps]

    with ScriptedServer(lambda *_: completion('{"action_id": 2, "action_name": "Turn right 120"}')) as server:
        assert turns(server.run(tmp_path, "new", episodes="builtin:1")) == [-120, -120]
        stored = server.run(tmp_path, episodes="builtin:1", parser="release")
        assert "read as another 2" in invoke("metrics", stored.output).stdout
        cut(stored.output, 3)
        with pytest.raises(clawfleet.InputError, match="parser was 'release', now 'strict'"):
            server.run(tmp_path, episodes="builtin:1", parser="strict")
        assert turns(server.run(tmp_path, episodes="builtin:1")) == [120, 120]
