"""The planner agent's protocol, and the settings of the paper's Table 3."""

import asyncio
import json
from dataclasses import asdict, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.engine.agent import actions
from clawfleet.engine.agent.planner import PlannerAgent, Variant
from clawfleet.engine.agent.prompts import BUILTIN_WORDING, MID_LEVEL_PATTERN, builtin_wording
from clawfleet.engine.release.prompts import (
    IsolatedImporter,
    LayoutError,
    ReleasePrompts,
    run_our_agent,
    run_release_agent,
    without_mid_level,
)
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Image, Reply
from clawfleet.errors import InputError
from tests.data import RELEASE, RELEASE_CODE, close, needs_release_code, protocol_cases
from tests.engine.agent.scripted import ScriptedModel, described, prompt_input, view
from tests.engine.release.made_up_agent import made_up_prompts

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


async def test_a_fallback_keeps_the_aim_and_ends_a_turn_to_sit():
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


PAPER = ReleasePrompts(root=RELEASE, package=RELEASE_CODE)
WALK_TO_DOOR = {"action_name": "Walk<forward><fast>", "mid_level_goal": "The door.", "visible_state": "A door."}
SIT_STOP = {"action_id": 1, "additional_info": {"stop_after_sit": True}}


@pytest.fixture(
    params=[builtin_wording, pytest.param(PAPER.wording, marks=needs_release_code)], ids=["builtin", "release"]
)
def wording(request):
    return request.param


async def asked(wording, plans, prefix="", **settings):
    """The requests of each stage, and the last decision. The image of step n is the byte n."""
    variant, model = Variant(**settings), ScriptedModel()
    words = wording(variant.mid_level_goal)
    agent = PlannerAgent(model, "Find a bed.", backoff_s=0, wording=words, variant=variant, prefix=prefix)
    model.load(plans, [{}] * len(plans))
    decisions = [await agent.decide(view(bytes([step]))) for step in range(len(plans))]
    return model.requests["planner"], model.requests["verifier"], decisions[-1]


@pytest.mark.parametrize(("rows", "recent"), [(0, "none"), (3, "Walk<forward><fast> x3")])
async def test_a_short_history_is_kept_to_by_both_stages(wording, rows, recent):
    plans, reviews, _ = await asked(wording, [*[WALK_TO_DOOR] * 12, SIT_STOP], history=rows)
    shown = prompt_input(plans[-1][0])
    assert (shown["current_step"], [row["step"] for row in shown["history"]]) == (12, list(range(12 - rows, 12)))
    assert prompt_input(reviews[-1][0])["recent_actions"] == recent


@needs_release_code
@pytest.mark.parametrize("rows", [10, 20, 50, 100])
def test_a_long_history_is_the_releases_own(rows):
    objection = {"verdict": "replace", "final_action_name": "Turn<left><20>", "reason": "A wall."}
    steps = [[WALK_TO_DOOR, {}], [WALK_TO_DOOR, objection], [""], [SIT_STOP, objection]]
    script = steps * (rows // 4 + 2)
    theirs = run_release_agent(IsolatedImporter(RELEASE, RELEASE_CODE), script, max_history=rows)
    assert run_our_agent(PAPER.wording(), script, variant=Variant(history=rows)) == theirs
    assert run_our_agent(PAPER.wording(), script, variant=Variant(history=rows + 1)) != theirs


async def test_both_stages_get_the_latest_images_oldest_first_and_are_told_so(wording):
    plain = await asked(wording, [WALK_TO_DOOR])
    for requests, [alone] in zip((await asked(wording, [WALK_TO_DOOR] * 4, images=3))[:2], plain[:2], strict=True):
        assert [b"".join(image.png for image in images) for _, *images in requests] == [
            *(b"\0", b"\0\1", b"\0\1\2", b"\1\2\3")
        ]
        assert requests[0] == alone
        assert [prompt_input(text)["current_ego_view_image"][:8] for text, *_ in requests[1:3]] == [
            *("2 images", "3 images")
        ]


async def test_a_step_that_a_fault_interrupts_leaves_no_image_behind():
    model = ScriptedModel()
    agent = PlannerAgent(model, "Find a bed.", backoff_s=0, variant=Variant(images=5))
    model.load([WALK_TO_DOOR, WALK_TO_DOOR], [Fault("auth", "dead key"), {}])
    with pytest.raises(Fault):
        await agent.decide(view())
    await agent.decide(view())
    assert model.requests["planner"][0] == model.requests["planner"][1]


async def test_without_the_verifier_every_proposal_stands(wording):
    turn = {"action_name": "Turn<left><90>", "additional_info": {"turn_for_sit": True}}
    script = [WALK_TO_DOOR, turn, {"action_id": 3}, SIT_STOP, {"action_id": 1}]
    plans, reviews, last = await asked(wording, script, verifier=False)
    assert reviews == [] and last.action.is_stop and last.route is None and len(last.exchanges) == 1
    checked, reviews, _ = await asked(wording, script)
    assert len(reviews) == 5 and plans[0] == checked[0]


async def test_without_the_mid_level_goal_only_the_sitting_advice_stays(wording):
    plans, reviews, _ = await asked(wording, [WALK_TO_DOOR, WALK_TO_DOOR], mid_level_goal=False)
    full, full_reviews, _ = await asked(wording, [WALK_TO_DOOR, WALK_TO_DOOR])
    prompt = plans[-1][0]
    assert not MID_LEVEL_PATTERN.search(prompt) and reviews == full_reviews
    assert list(prompt_input(prompt)["history"][0]) == [
        *("step", "visible_state", "low_level_action_reasoning", "action_name")
    ]
    kept = [line for line in full[-1][0].splitlines() if "Sit" in line or "_sit" in line or line.startswith("id ")]
    assert len(kept) > 5 and set(kept) <= set(prompt.splitlines())
    assert all(f'"{field}": ' in prompt.rpartition("]\n}")[2] for field in ("visible_state", "action_id"))


async def test_the_fixed_prefix_is_a_text_of_its_own(wording):
    prefix = wording(True).fixed_prefix()
    [(first, rest, image)], reviews, decision = await asked(wording, [WALK_TO_DOOR], prefix)
    [(whole, _)], whole_reviews, whole_decision = await asked(wording, [WALK_TO_DOOR])
    assert (first, first + rest, image) == (prefix, whole, Image(b"\0")) and rest.startswith('{\n  "goal"')
    assert (reviews, decision) == (whole_reviews, whole_decision)


LAID_OUT = """\
Think on two levels. Keep a mid-level goal. Be brief.

On your Mid-level goal:
- Look around.
- Flag turn_for_sit,
  and later stop_after_sit.

Serve the mid-level goal.

%s
{
  "mid_level_progress_analysis": "a",
  "mid_level_goal": "b",
  "why": "by mid_level_goal"
}"""


def laid_out(text):
    return replace(
        BUILTIN_WORDING, planner_prompt=lambda inputs: text % BUILTIN_WORDING.planner_prompt(inputs).split("\n\n")[-2]
    )


def test_the_mid_level_goal_is_taken_out_by_layout():
    assert without_mid_level(laid_out(LAID_OUT)).planner_prompt({}) == (
        "Think on two levels. Be brief.\n\nAt each step, choose one action, which lasts half a second.\n\n"
        "How to sit:\n- Flag turn_for_sit,\n  and later stop_after_sit.\n\n"
        'Serve the goal.\n\n{}\n{\n  "why": "by goal"\n}'
    )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("On your Mid-level goal", "Tips", "exactly one list"),
        ("stop_after_sit", "stop", "two sitting flags"),
        ('"mid_level_goal": "b"', '"aim": "b"', "one line for mid_level_goal"),
        ("Serve the mid-level goal", "Serve the mid-level plan", "unexpected place"),
    ],
)
def test_another_layout_is_refused(old, new, cause):
    with pytest.raises(LayoutError, match=cause):
        without_mid_level(laid_out(LAID_OUT.replace(old, new)))


def test_a_release_that_has_drifted_too_far_is_named(tmp_path):
    with pytest.raises(InputError, match=r"--no-mid-level-goal: .*humanclaw_bench \(it is not a fixed text around"):
        made_up_prompts(tmp_path).wording(mid_level_goal=False)
