"""The eight actions, the lenient mapping from replies to them, and the actions of declared skills."""

import hashlib
import json
import random
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet import Choice, InputError
from clawfleet.engine.agent import actions
from clawfleet.engine.agent.actions import declared_actions
from clawfleet.engine.agent.baselines import RandomAgent
from clawfleet.engine.agent.interface import allow_declared_actions
from clawfleet.engine.agent.planner import PlannerAgent
from clawfleet.engine.agent.prompts import SAMPLE_INPUTS, builtin_wording
from clawfleet.engine.motion.skills import Declaration, Parameter, check_skill_name, encoder_input
from clawfleet.mock.replies import answer
from tests.data import close, protocol_cases
from tests.engine.agent.scripted import ScriptedModel, described, prompt_input, view
from tests.skills import CROUCH, DECLARED


@protocol_cases("actions")
def test_replies_map_to_the_recorded_actions(case):
    assert described(actions.parse_action(case["reply"])) == close(case["expected"])


@pytest.mark.parametrize(
    ("action", "name", "cond"),
    [
        (actions.turn(-500), "Turn<right><120>", -120.0),
        (actions.turn(0), "Turn<left><10>", 10.0),
        (actions.turn(22.5), "Turn<left><22>", 22.5),
        (actions.side_step(-0.01), "Side step<right><0.10>", -0.1),
        (actions.step_back(3), "Step back<0.60>", [0.0, -0.6]),
        (actions.sit(0), "Sit down<0.15>", 0.15),
    ],
)
def test_constructors_clamp_and_keep_the_side(action, name, cond):
    assert (action.action_name, action.cond) == (name, cond)


@pytest.mark.parametrize("action_id", [float("nan"), float("inf"), "9" * 5000, [2], {}])
def test_an_id_that_is_no_integer_leaves_the_choice_to_the_name(action_id):
    assert actions.parse_action({"action_id": action_id, "action_name": "Turn<right><40>"}) == actions.turn(-40)


def test_a_number_too_large_for_a_float_is_clamped():
    assert actions.parse_action({"action_name": f"Turn<left><{'9' * 9000}>"}) == actions.turn(120)


def test_a_zero_side_step_keeps_its_side():
    assert actions.parse_action({"action_name": "Side step<right><0>"}).cond == -0.1


OFFERED = declared_actions(DECLARED | {"wave_2": CROUCH, "step": CROUCH})
CROUCH_LINE = "Lower the body. {goal} ${x} <b> stay as they are. HEIGHT is from 0.45 to 0.80. Example: Crouch<0.60>"
seeded = settings(derandomize=True, deadline=None, max_examples=100)


def parse(name, number=None, offered=OFFERED):
    return actions.parse_action({"action_id": number, "action_name": name}, offered)


@pytest.mark.parametrize(
    ("name", "number", "text", "cond"),
    [
        ("Crouch<0.60>", 8, "8: Crouch<0.60>", 0.6),
        ("Crouch<0.554>", "8", "8: Crouch<0.55>", 0.554),
        ("Crouch<9>", None, "8: Crouch<0.80>", 0.8),
        ("Crouch<-0.7>", None, "8: Crouch<0.45>", 0.45),
        (f"Crouch<{'9' * 400}>", None, "8: Crouch<0.80>", 0.8),
        ("Crouch<HEIGHT>", None, "8: Crouch<0.60>", 0.6),
        ("**CROUCH** < .7 m>", None, "8: Crouch<0.70>", 0.7),
        ("crouch down to 0.5m", None, "8: Crouch<0.50>", 0.5),
        ("Sit down<0.70>", 8, "8: Crouch<0.70>", 0.7),
        ("Crouch<0.70>", 4, "4: Sit down<0.70>", 0.7),
        ("Visit shelf<\N{MINUS SIGN}30><0.25>", None, "9: Visit shelf<-30><0.25>", [-30, 0.25]),
        ("visit_shelf(-0.2, 1e-1)", None, "9: Visit shelf<0><0.10>", [-0.2, 0.1]),
        ("Visit shelf<30, 0.9>", None, "9: Visit shelf<30><0.90>", [30, 0.9]),
        ("Visit shelf<?><0.9>", None, "9: Visit shelf<0><0.90>", [0, 0.9]),
        ("Visit shelf<30>", None, "9: Visit shelf<30><0.50>", [30, 0.5]),
        ("Wave<2>", None, "10: Wave", None),
        ("Wave 2", None, "11: Wave 2<0.60>", 0.6),
        ("wave2 0.7", 11, "11: Wave 2<0.70>", 0.7),
        ("Step<0.5>", None, "12: Step<0.50>", 0.5),
        ("Step back<0.5>", None, "5: Step back<0.50>", [0, -0.5]),
    ],
)
def test_a_reply_names_a_declared_skill(name, number, text, cond):
    assert (parse(name, number).text, parse(name, number).cond) == (f"action id {text}", cond)


def test_a_skill_that_is_not_on_offer_is_a_stop():
    assert {parse("Crouch<0.6>", 13), parse("Crouch<0.6>", 8, ()), parse("Crouch<0.6>", None, ())} == {actions.stop()}


@protocol_cases("actions")
def test_the_recorded_replies_keep_their_actions(case):
    action = actions.parse_action(case["reply"], OFFERED)
    if case["reply"].get("action_id") not in range(8, 13):
        assert described(action) == close(case["expected"])
    else:
        assert action.action_id == case["reply"]["action_id"]


_WORDS = st.sampled_from(
    ["sit", "walk", "turn", "stop", "back", "step", "side", "climb", "down", "left", "e", "x2", "2"]
)
_PAPER = [actions.walk(), actions.stop(), actions.turn(2), actions.climb_up(), actions.climb_down(), actions.sit(2)]
_PAPER += [actions.step_back(2), actions.side_step(2)]


@st.composite
def parameters(draw):
    low, width = draw(st.floats(-5000, 5000)), draw(st.floats(0.001, 5000))
    return Parameter("amount", low, low + width, low)


@st.composite
def offers(draw):
    """Under names made of the words that the paper's rules look for."""
    skills = {}
    for words in draw(st.lists(st.lists(_WORDS, min_size=1, max_size=3), max_size=5, unique_by="".join)):
        with suppress(InputError):
            check_skill_name(name := "_".join(words))
            skills[name] = Declaration("mlp", tuple(draw(st.lists(parameters(), max_size=3))), "Do it")
    return declared_actions(skills)


@seeded
@given(offers(), st.lists(st.floats(allow_nan=False), min_size=3, max_size=3))
def test_every_action_reads_back_from_its_own_name(offered, values):
    assert [parse(action.action_name, None, offered) for action in _PAPER] == _PAPER
    for skill in offered:
        name = skill.action(values[: len(skill.declaration.parameters)]).action_name
        with allow_declared_actions(offered):
            assert Choice(name).action == name
        for number in (None, skill.action_id):
            action = parse(name, number, offered)
            assert (action.skill, action.action_name) == (skill.skill, name)


_PIECES = st.sampled_from([*"<>-.e0 9_,\n", "Crouch", "Visit shelf", "wave", "2", "nan", "inf", "1e999", "٣", "\ud800"])


@seeded
@given(st.lists(_PIECES | st.text(max_size=2), max_size=12).map("".join), st.none() | st.integers(7, 14) | st.floats())
def test_any_reply_gives_an_action_that_its_encoder_takes(name, number):
    action = parse(name, number)
    if skill := next((each for each in OFFERED if each.skill == action.skill), None):
        assert all(abs(feature) <= 1 for feature in encoder_input(skill.declaration, action.cond))
    else:
        assert action == parse(name, number, ())


@pytest.mark.parametrize("piece", ["<", "9", "9.", " ", "crouch ", "-", "_"])
def test_a_megabyte_of_one_piece_is_read(piece):
    assert parse(f"Crouch<0.7>{piece * (2**20 // len(piece))}").cond == 0.7


def test_the_prompt_gives_a_range_exactly():
    fine = Declaration("mlp", (Parameter("by", -0.125, 0.001, 0.0), Parameter("to", 0.5, 0.501, 0.5)), "Shift")
    [skill] = declared_actions({"shift": fine})
    ranges = "BY is from -0.125 to 0.001; TO is from 0.50000 to 0.50100"
    assert skill.explanation == f"Shift. {ranges}. Example: Shift<0.000><0.50000>"


@pytest.mark.parametrize("mid_level_goal", [True, False])
def test_the_prompts_gain_its_lines_and_nothing_else(mid_level_goal):
    before, after = builtin_wording(mid_level_goal), builtin_wording(mid_level_goal, OFFERED[:1])
    entry, menu = f"\nid 8: Crouch<HEIGHT>\n  {CROUCH_LINE}", f"\nid 8: Crouch<0.45 to 0.80> ({CROUCH.prompt})"
    assert f"face down the flight.{entry}\n\n" in after.fixed_prefix()
    for name, texts in after.parts().items():
        assert all(menu in text for text in texts) == name.endswith("verifier")
        assert all("an integer from 0 to 8" in text for text in texts) == (name == "planner")
        undone = [text.replace(entry, "").replace(menu, "").replace("from 0 to 8", "from 0 to 7") for text in texts]
        assert undone == before.parts()[name]


async def test_the_planner_proposes_one_unverified_and_the_verifier_may_choose_one():
    model = ScriptedModel()
    agent = PlannerAgent(model, "Find a bed.", backoff_s=0, wording=builtin_wording(True, OFFERED), declared=OFFERED)
    model.load([{"action_id": 8}, {"action_id": 0}], [{"verdict": "replace", "final_action_name": "Wave"}])
    first, second = await agent.decide(view()), await agent.decide(view())
    assert (first.action.skill, first.route, second.action.skill, second.route) == ("crouch", None, "wave", "walk")
    assert prompt_input(second.exchanges[0].prompt)["history"][0]["action_name"] == "action id 8: Crouch<0.60>"


@pytest.mark.parametrize("name", ["Crouch", "Crouch<low>", "Crouch<0.6><1>", "Visit shelf<30>", "Jump<0.6>"])
def test_a_choice_must_be_well_formed(name):
    with (
        allow_declared_actions(OFFERED),
        pytest.raises(ValueError, match=r"one of: Walk.*; Crouch<HEIGHT>; Visit shelf<ANGLE><REACH>"),
    ):
        Choice(name)


async def drawn(count, offered=()):
    agent = RandomAgent(0, "a", offered)
    return [(await agent.decide(view())).action for _ in range(count)]


async def test_the_random_agent_draws_each_over_its_range():
    found = await drawn(3000, OFFERED)
    counts, heights = Counter(action.skill for action in found), [a.cond for a in found if a.skill == "crouch"]
    assert all(30 < counts[skill.skill] < 80 for skill in OFFERED) and len(counts) == 13
    assert 0.45 < min(heights) < 0.5 and 0.75 < max(heights) < 0.8


def simulated(count, offered=()):
    prompt = builtin_wording(True, offered).planner_prompt(SAMPLE_INPUTS[0])
    return [answer(prompt, random.Random(seed)) for seed in range(count)]


def test_the_simulated_provider_proposes_each():
    replies = [reply for reply in map(json.loads, simulated(200, OFFERED)) if reply["action_id"] > 7]
    found = [actions.parse_action(reply, OFFERED) for reply in replies]
    assert [action.action_name for action in found] == [reply["action_name"] for reply in replies]
    assert {action.skill for action in found} == {skill.skill for skill in OFFERED} and 25 < len(found) < 55


async def test_with_none_declared_every_word_and_draw_is_as_stored_runs_have_it():
    assert [builtin_wording(level).digest([])[:16] for level in (True, False)] == [
        "3f191499f85c0123",
        "776ad331da813221",
    ]
    draws = [action.text for action in await drawn(200)], simulated(50)
    digests = [hashlib.sha256(ascii(each).encode()).hexdigest()[:16] for each in draws]
    assert digests == ["9adad48b3b3e6189", "b81a50c42970bc95"]
