"""The settings of the paper's Table 3, in clawfleet's wording and the release's."""

from dataclasses import replace

import pytest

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
from clawfleet.engine.vlm.messages import Image
from clawfleet.errors import InputError
from tests.data import RELEASE, RELEASE_CODE, needs_release_code
from tests.engine.agent.scripted import ScriptedModel, prompt_input, view
from tests.engine.release.made_up_agent import made_up_prompts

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
