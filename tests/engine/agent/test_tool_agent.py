import json
from types import SimpleNamespace

import pytest

from clawfleet.engine.agent.tool_agent import DROPPED_IMAGE, ToolAgent
from clawfleet.engine.vlm.messages import (
    AssistantTurn,
    Image,
    Reply,
    RequestContext,
    RequestInfo,
    ToolResult,
    prompt_of,
)
from clawfleet.engine.vlm.usage import normalize_usage
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.engine.vlm.loopback import ClientModel, connected

BACKENDS = ["openai_compatible", "openai_responses", "azure_openai", "anthropic", "gemini"]


def turn(observation, **changes):
    fields = {"request_id": f"r{observation}", "observation_id": observation, "visible_state": f"View {observation}."}
    return {"id": "c", "name": "turn", "arguments": json.dumps(fields | {"action_name": "Turn left 30"} | changes)}


def calling(*calls, **fields):
    return Reply(text="", tool_calls=list(calls), **fields)


class ListedReplies:
    def __init__(self, replies):
        self.replies, self.requests = iter(replies), []

    async def ask(self, stage, request):
        self.requests.append(request)
        return next(self.replies)

    async def pause(self, seconds):
        pass


async def decisions_of(model, steps, **options):
    agent = ToolAgent(model, "Find a bed.", max_steps=100, **{"max_images": 50} | options)
    return [await agent.decide(SimpleNamespace(depth=None, senses=None, png=b"%d" % step)) for step in range(steps)]


def shown(request):
    return [int(part.png) for part in request if isinstance(part, Image)]


@pytest.mark.parametrize("limit", [1, 2, 3, 4, 10, 21, 50])
async def test_it_keeps_the_newest_image_then_the_first_then_recent_ones(limit):
    model = ListedReplies(calling(turn(step)) for step in range(70))
    await decisions_of(model, 70, max_images=limit)
    for step, request in enumerate(model.requests):
        kept = shown(request)
        recent = kept[1:] if limit > 1 else kept
        assert kept[-1] == step and (limit == 1 or kept[0] == 0)
        assert recent == list(range(step + 1 - len(recent), step + 1))
        assert min(step + 1, max(limit - 9, limit // 2)) <= len(kept) <= limit
        assert prompt_of(request).count(DROPPED_IMAGE) == step + 1 - len(kept)
        # A turn is marked exactly if an image that the model saw when it wrote that turn has gone since.
        changed = [part.prefix_changed for part in request if isinstance(part, AssistantTurn)]
        assert changed == [not set(shown(earlier)) <= set(kept) for earlier in model.requests[:step]]


async def test_a_rejected_call_is_answered_with_its_error_and_costs_no_step():
    model = ListedReplies([calling(turn(3)), calling(turn(0)), calling(turn(1))])
    first, second = await decisions_of(model, 2)
    assert (first.action.cond, first.visible_state, second.rejections) == (30, "View 0.", [])
    error = model.requests[1][-1]
    assert error.is_error and first.rejections == [error.text] and shown(model.requests[1]) == [0]


async def test_calls_of_one_reply_are_all_answered_in_order_before_the_next_request():
    model = ListedReplies([calling(turn(0), turn(0, request_id="stale"), turn(1)), calling(turn(2))])
    decisions = await decisions_of(model, 3)
    assert [len(each.rejections) for each in decisions] == [0, 1, 0] and len(model.requests) == 2
    tail = model.requests[1][-5:]
    assert [part.is_error if isinstance(part, ToolResult) else part.png for part in tail] == [
        False,
        b"1",
        True,
        False,
        b"2",
    ]


@pytest.mark.parametrize(
    "unusable",
    [
        Reply(text=" "),
        Reply(text="I will turn.", finish_reason="MALFORMED_FUNCTION_CALL"),
        Reply(text="No.", refused=True),
        Reply(text="I will", truncated=True),
        calling(turn(0), truncated=True),
    ],
)
async def test_an_unusable_reply_is_left_out_and_the_same_request_is_sent_again(unusable):
    model = ListedReplies([unusable, calling(turn(0))])
    (decision,) = await decisions_of(model, 1)
    assert decision.action.skill == "turn" and model.requests[0] == model.requests[1]


@pytest.mark.parametrize(
    ("replies", "cause", "rejected"),
    [
        ([Reply(text="I have arrived.")], "turn_ended", 0),
        ([calling(turn(9))] * 5, "attempts_used", 5),
        ([Reply(text=""), calling(turn(9), turn(9)), *[Reply(text="")] * 3], "attempts_used", 2),
    ],
)
async def test_an_early_end_is_not_the_agents_own_stop(replies, cause, rejected):
    model = ListedReplies(replies)
    (decision,) = await decisions_of(model, 1)
    assert (decision.early_end, len(decision.rejections), len(model.requests)) == (cause, rejected, len(replies))
    assert decision.action.is_stop and not decision.is_active_stop


async def test_the_fifth_reply_may_still_act_and_stand_is_an_active_stop():
    stand = turn(0, action_name="Stop") | {"name": "stand"}
    (decision,) = await decisions_of(ListedReplies([*[calling(turn(9))] * 4, calling(stand)]), 1)
    assert decision.is_active_stop and len(decision.rejections) == 4


async def test_a_request_is_identified_and_bounded_by_the_reasoning_that_it_sends_back():
    usage = {"prompt_tokens": 9, "completion_tokens": 700, "completion_tokens_details": {"reasoning_tokens": 650}}
    infos = []
    for signature in "ab":
        model = ListedReplies([calling(turn(0), turn_json=f'["{signature}"]', usage=usage), calling(turn(1))])
        await decisions_of(model, 2)
        infos.append(RequestInfo.of(model.requests[1], RequestContext()))
    assert infos[0].digest != infos[1].digest and infos[0].earlier_output_tokens == 700


async def test_over_a_hundred_steps_every_provider_gets_the_same_conversation_and_has_most_of_it_cached():
    actions = []
    for backend in BACKENDS:
        with MockServer(MockSettings()) as server:
            async with connected(**server.model_fields(backend)) as client:
                decisions = await decisions_of(model := ClientModel(client), 100)
        usages = [normalize_usage(reply.usage) for reply in model.replies]
        assert sum(usage.cached_tokens for usage in usages) > 0.85 * sum(usage.input_tokens for usage in usages)
        assert any(each.rejections for each in decisions) and not any(each.early_end for each in decisions)
        actions.append([each.action for each in decisions])
    assert all(each == actions[0] for each in actions) and len({action.skill for action in actions[0]}) > 4
