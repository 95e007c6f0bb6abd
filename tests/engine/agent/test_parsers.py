import json
import random

import pytest

import clawfleet
from clawfleet.engine.agent import actions
from clawfleet.engine.agent.actions import declared_actions
from clawfleet.engine.agent.parsers import read_action, read_reply
from clawfleet.engine.agent.planner import PlannerAgent
from clawfleet.engine.motion.skills import Declaration, Parameter
from clawfleet.engine.vlm.messages import Reply
from tests.commands import invoke
from tests.driver.scripted_server import ScriptedServer, completion
from tests.driver.support import cut, logs_in
from tests.engine.agent.scripted import ScriptedModel, view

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
def test_the_strict_parser_plays_what_was_written_and_the_releases_counts_its_misreadings(text, strict, misreading):
    reading = read_reply("strict", "planner", Reply(text=text))
    assert (reading and reading.action.cond) == strict
    assert read_reply("release", "planner", Reply(text=text)).misreading == misreading


def test_a_draft_in_thinking_that_was_cut_off_is_not_played():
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
