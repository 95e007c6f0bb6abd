import asyncio
import json
from dataclasses import asdict, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.engine.agent import actions
from clawfleet.engine.agent.planner import PlannerAgent
from clawfleet.engine.agent.prompts import BUILTIN_WORDING
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Image, Reply
from tests.data import close, protocol_cases
from tests.engine.agent.scripted import ScriptedModel, described, prompt_input, view

TURN = {"action_name": "Turn<left><30>"}
WALK = {"action_name": "Walk<forward><fast>"}
SIT_TURN = {"action_name": "Turn<left><90>", "additional_info": {"turn_for_sit": " True "}}


class Episode:
    def __init__(self, goal="Find a bed.", **options):
        self.model = ScriptedModel()
        self.agent = PlannerAgent(self.model, goal, backoff_s=1, **options)

    async def step(self, planner, verifier=()):
        self.model.load(planner, verifier)
        decision = await self.agent.decide(view())
        assert self.model.left == {"planner": [], "verifier": []}
        return decision

    def shown(self, stage):
        requests = self.model.requests[stage]
        return prompt_input(requests[-1][0]) if requests else None

    async def last_row(self):
        await self.step([TURN])
        return self.shown("planner")["history"][-1]


@protocol_cases("verifier_routes")
async def test_steps_go_as_recorded(case):
    episode = Episode(case["goal"])
    rows = []
    for step, expected in zip(case["steps"], case["expected"], strict=True):
        decision = await episode.step(step["planner"], step["verifier"])
        assert episode.shown("planner")["history"] == rows[-10:]
        row = episode.agent.history.rows[-1]
        rows.append(row)
        assert list(row) == list(expected["history_row"])
        # A digest stands for the release's own wording; ours must merely say something there.
        digested = {key: value for key, value in expected["history_row"].items() if isinstance(value, dict)}
        assert all(row[key] for key in digested)
        assert {
            "route": decision.route,
            "proposed": described(decision.proposed),
            "final": described(decision.action),
            "fallback": decision.fallback,
            "backoff_s": episode.model.pauses,
            "gate_after": episode.agent.turning_to_sit,
            "verifier_input": episode.shown("verifier"),
            "history_row": row | digested,
        } == close({key: value for key, value in expected.items() if not key.endswith("_sha256")})


async def test_every_attempt_is_the_same_text_then_the_image():
    episode = Episode()
    decision = await episode.step(["prose", WALK], ["", {}])
    for exchange in decision.exchanges:
        assert episode.model.requests[exchange.stage] == [(exchange.prompt, Image(view().png))] * 2
    assert [(e.stage, e.response, e.error) for e in decision.exchanges] == [
        ("planner", WALK, None),
        ("verifier", {}, None),
    ]


@pytest.mark.parametrize(("options", "first"), [({}, 4), ({"max_history": 3}, 4), ({"max_history": 12}, 2)])
async def test_the_planner_sees_at_least_ten_steps_and_the_full_count(options, first):
    episode = Episode(**options)
    for _ in range(15):
        await episode.step([TURN])
    shown = episode.shown("planner")
    assert shown["current_step"] == 14
    assert [row["step"] for row in shown["history"]] == list(range(first, 14))


async def test_a_broken_reply_reads_as_a_stop_and_is_marked():
    decision = await Episode().step(['{"action_id": 0, "additional_info": {},}'], [{"verdict": "accept"}])
    assert (decision.action, decision.salvaged, decision.fallback) == (actions.stop(), True, None)


@pytest.mark.parametrize(
    ("reply", "flaw"),
    [
        (Reply(text='{"visible_state": "A   ', truncated=True), "token limit"),
        (Reply(text="", refused=True), "refused"),
        (Reply(text=" "), "empty"),
        (Reply(text="A room."), "without a JSON object"),
    ],
)
async def test_a_fallback_keeps_the_last_text_and_says_why(reply, flaw):
    decision = await Episode().step([reply] * 5)
    assert (decision.action, decision.fallback, decision.route) == (actions.walk("slow"), "planner", None)
    [exchange] = decision.exchanges
    assert exchange.response == reply.text
    assert flaw in exchange.error


async def test_a_fallback_keeps_the_aim_and_closes_the_gate():
    episode = Episode()
    await episode.step([SIT_TURN | {"mid_level_goal": " Sit on the bed. "}], [None] * 5)
    assert (await episode.step([SIT_TURN])).route is None
    await episode.step([None] * 5)
    assert (await episode.step([SIT_TURN], [{}])).route == "turn_for_sit"
    assert episode.shown("planner")["history"][-1]["mid_level_goal"] == "Sit on the bed."


async def test_a_fault_passes_through_and_leaves_no_trace():
    episode = Episode()
    with pytest.raises(Fault, match="key refused"):
        await episode.step([SIT_TURN], [Fault("auth", "key refused")])
    assert episode.model.pauses == []
    assert await episode.step([SIT_TURN], [{}]) == await Episode().step([SIT_TURN], [{}])


async def test_empty_fields_are_filled_from_the_verifier():
    episode = Episode()
    await episode.step([WALK], [{"lane_observation": "A free\nlane.", "reason": "Nothing near."}])
    assert await episode.last_row() == {
        "step": 0,
        "visible_state": "A free lane.",
        "mid_level_progress_analysis": "Reasoning:  / Review: Nothing near.",
        "mid_level_goal": "Walk<forward><fast>",
        "low_level_action_reasoning": "",
        "action_name": "Walk<forward><fast>",
    }


async def test_a_false_reasoning_is_spelled_out_where_other_false_fields_are_filled():
    episode = Episode()
    await episode.step(
        [WALK | {"low_level_action_reasoning": [], "mid_level_progress_analysis": 0}], [{"reason": None}]
    )
    row = await episode.last_row()
    assert (row["low_level_action_reasoning"], row["visible_state"]) == ("[]", "")
    assert row["mid_level_progress_analysis"] == "Reasoning:  / Review: None"


async def test_a_rejection_names_both_actions_and_the_reason():
    episode = Episode()
    await episode.step([WALK], [{"verdict": " REPLACE", "reason": "a {wall}", "final_action_name": "back 0.3"}])
    rejection = (await episode.last_row())["verifier_rejection"]
    assert all(part in rejection for part in ("Walk<forward><fast>", "Step back<0.30>", "a {wall}"))


async def test_a_rejection_without_a_reason_offers_none():
    episode = Episode()
    await episode.step([WALK], [{"verdict": "replace", "reason": " ", "final_action_name": "back 0.3"}])
    assert (await episode.last_row())["verifier_rejection"].endswith("Step back<0.30>.")


async def test_an_integer_too_long_to_decode_spoils_the_whole_answer():
    decision = await Episode().step(['{"action_id": ' + "9" * 5000 + ', "additional_info": {}}', TURN])
    assert decision.action == actions.turn(30)


async def test_a_copied_placeholder_replaces_nothing():
    review = {"verdict": "replace", "final_action_id": 1, "final_action_name": "<final action>"}
    assert (await Episode().step([WALK], [review])).action == actions.walk("fast")


async def test_another_wording_can_be_swapped_in():
    wording = replace(
        BUILTIN_WORDING,
        planner_prompt=lambda inputs: f"plan {inputs['current_step']}",
        verifier_prompt=lambda route, action, inputs: f"check {route} {action.action_name}",
    )
    decision = await Episode(wording=wording).step([WALK], [{}])
    assert [e.prompt for e in decision.exchanges] == ["plan 0", "check walk Walk<forward><fast>"]


async def survives(texts):
    """Each text answers every attempt of a step; what comes of it must be fit to send, store and perform."""
    episode = Episode()
    for planner, verifier in [*texts, ("{}", "{}")]:
        episode.model.load([planner] * 5, [verifier] * 5)
        decision = await episode.agent.decide(view())
        json.dumps(asdict(decision))
        json.dumps(decision.action.cond, allow_nan=False)
        assert actions.parse_action({"action_name": decision.action.action_name}).skill == decision.action.skill
        assert all(exchange.prompt.encode() for exchange in decision.exchanges)
        assert len(decision.exchanges[0].prompt) < 30_000


ODD_TEXT = st.text(st.sampled_from('ab <>{}"\\\n\x00-.09٣²\ud83d😀'), max_size=12)
NAMES = st.sampled_from(["Walk", "Turn", "Stop", "Sit", "Step back", "Side step<right>", "Climb", "replace", "true"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 8) | st.just(10**400) | st.floats() | ODD_TEXT | NAMES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(ODD_TEXT, inner, max_size=2),
    max_leaves=3,
)
ACTION_NAMES = st.tuples(NAMES, ODD_TEXT).map("".join) | VALUES
TEXT_FIELDS = ("visible_state", "mid_level_progress_analysis", "mid_level_goal", "low_level_action_reasoning")
PLANS = st.fixed_dictionaries(
    {},
    optional=dict.fromkeys((*TEXT_FIELDS, "action_id"), VALUES)
    | {
        "action_name": ACTION_NAMES,
        "additional_info": st.dictionaries(st.sampled_from(["turn_for_sit", "stop_after_sit"]), VALUES) | VALUES,
    },
)
REVIEWS = st.fixed_dictionaries(
    {"verdict": st.just("replace") | VALUES, "final_action_name": ACTION_NAMES},
    optional=dict.fromkeys(("reason", "lane_observation", "final_action_id"), VALUES),
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.tuples(PLANS.map(json.dumps) | ODD_TEXT, REVIEWS.map(json.dumps) | ODD_TEXT), max_size=2))
def test_fields_of_any_type_give_a_sound_decision(texts):
    asyncio.run(survives(texts))


EXTREMES = {
    "long integer": '{"action_id": ' + "9" * 5000 + "}",
    "long exponent": '{"action_id": 1e999999, "action_name": "Turn<left><' + "9" * 5000 + '>"}',
    "open brackets": '{"action_id": 2, "action_name": "' + "<" * 300_000 + '"}',
    "surrogates": '{"visible_state": "\\ud83d", "action_id": 0, "additional_info": {"\\udc00": "\ud800"}}',
    "deep lists": '{"action_id": 0, "additional_info": {"a": ' + "[" * 5000 + "]" * 5000 + "}}",
    "deep objects": '{"additional_info":' * 1500 + "{}" + "}" * 1500,
    "open thoughts": "<think>" * 100_000,
    "long field": '{"visible_state": "' + "bed " * 100_000 + '"}',
}


@pytest.mark.parametrize("name", EXTREMES)
async def test_an_extreme_reply_gives_a_sound_decision(name):
    await survives([(EXTREMES[name], "{}"), (json.dumps(WALK), EXTREMES[name])])
