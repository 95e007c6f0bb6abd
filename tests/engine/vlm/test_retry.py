"""Which faults are retried, for how long, and that retries change no reply."""

import asyncio
import time
from contextlib import ExitStack
from dataclasses import replace

import pytest
import uvloop
from aiohttp import web

from clawfleet.engine.agent.planner import PlannerAgent
from clawfleet.engine.vlm import retry
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.retry import retry_wait
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.engine.agent.scripted import view
from tests.engine.vlm.loopback import QUESTION, ClientModel, RecordingPermits, completion, connected, serving, until


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_BACKOFF_S", 0.005)


def agent_on(client):
    model = ClientModel(client)
    return PlannerAgent(model, "Find a bed.", backoff_s=0), model.replies


def gemini_quota(quota_id):
    details = [{"violations": [{"quotaId": quota_id}]}, {"retryDelay": "34s"}]
    message = "You exceeded your current quota. Please retry in 34s."
    return web.json_response([{"error": {"code": 429, "message": message, "details": details}}], status=429)


@pytest.mark.parametrize("good_requests", [0, 4])
async def test_a_refused_key_ends_the_step_at_once_with_no_fallback(server, good_requests):
    server.settings = MockSettings(revoke_after=good_requests)
    async with connected(server.base_url) as client:
        agent, _ = agent_on(client)
        with pytest.raises(Fault, match="401") as caught:
            for _ in range(5):
                assert (await agent.decide(view())).fallback is None
    assert caught.value.kind == "auth"
    assert server.counts["requests"] == good_requests + 1


async def test_an_outage_changes_neither_the_decisions_nor_the_usage():
    server, permits = MockServer(MockSettings()), RecordingPermits()
    with ExitStack() as stack:
        stack.enter_context(server)
        async with connected(server.base_url, permits) as client:
            (calm, calm_replies), (agent, replies) = agent_on(client), agent_on(client)
            expected = [await calm.decide(view()) for _ in range(2)]
            first = await agent.decide(view())
            stack.close()
            second = asyncio.create_task(agent.decide(view()))
            await until(lambda: sum(isinstance(outcome, Fault) for outcome in permits.outcomes) >= 3)
            stack.enter_context(server)
            assert [first, await second] == expected
    assert [reply.usage for reply in replies] == [reply.usage for reply in calm_replies]


async def test_a_dead_server_is_given_up_on_at_the_deadline():
    permits = RecordingPermits()

    async def hang_up(request):
        request.transport.close()
        return web.Response()

    async with serving(hang_up) as url, connected(url, permits, retry_deadline_s=0.2) as client:
        started = time.monotonic()
        with pytest.raises(Fault, match=r"127\.0\.0\.1.*disconnected.*0\.2 s \(retry_deadline_s\)") as caught:
            await client.ask(QUESTION)
    assert caught.value.kind == "transient"
    assert time.monotonic() - started >= 0.2
    assert permits.acquired > 1


async def test_a_daily_quota_is_raised_at_once_whatever_wait_it_suggests():
    async def spent(request):
        return gemini_quota("GenerateRequestsPerDayPerProjectPerModel")

    async with serving(spent) as url, connected(url, RecordingPermits(limit=1)) as client:
        with pytest.raises(Fault, match="exceeded your current quota") as caught:
            await client.ask(QUESTION)
    assert caught.value.kind == "quota"


async def test_a_limit_per_minute_is_waited_out_for_as_long_as_hinted():
    arrivals = []

    async def limited(request):
        arrivals.append(time.monotonic())
        if len(arrivals) > 1:
            return web.json_response(completion())
        response = gemini_quota("GenerateRequestsPerMinutePerProjectPerModel")
        response.headers["Retry-After"] = "0.2"
        return response

    permits = RecordingPermits()
    async with serving(limited) as url, connected(url, permits) as client:
        assert (await client.ask(QUESTION)).faults == ["throttled"]
    assert permits.outcomes[0].wait_s == 0.2
    assert arrivals[1] - arrivals[0] >= 0.2


async def test_throttling_outlasts_the_deadline_until_the_model_is_stopped(server):
    server.settings = MockSettings(faults={"throttle": 1})
    async with connected(server.base_url, RecordingPermits(limit=6), retry_deadline_s=0.01) as client:
        with pytest.raises(Fault) as caught:
            await client.ask(QUESTION)
    assert (caught.value.kind, server.counts["throttle"]) == ("stopped", 6)


async def test_time_spent_throttled_does_not_count_against_a_later_fault(server):
    server.script("throttle", "throttle", "server_error")
    async with connected(server.base_url, retry_deadline_s=0.1) as client:
        assert (await client.ask(QUESTION)).faults == ["throttled", "throttled", "transient"]


async def test_time_waiting_for_a_permit_does_not_count_against_a_request(server):
    class SlowPermits(RecordingPermits):
        async def acquire(self, ask):
            if self.acquired == 1:
                await asyncio.sleep(1.1)
            return await super().acquire(ask)

    server.script("server_error", "server_error")
    async with connected(server.base_url, SlowPermits(), retry_deadline_s=1) as client:
        assert (await client.ask(QUESTION)).faults == ["transient", "transient"]


@pytest.mark.parametrize("fault", ["hang", "drop", "html", "cut", "server_error"])
async def test_a_transient_fault_is_retried_to_the_same_reply(server, fault):
    async with connected(server.base_url, timeout_s=1.5) as client:
        clean = await client.ask(QUESTION)  # leaves a kept-alive connection for the fault to strike
        server.script(fault)
        retried = await client.ask(QUESTION)
    assert replace(retried, latency_s=0) == replace(
        clean, latency_s=0, faults=["timeout" if fault == "hang" else "transient"]
    )


async def test_faults_use_none_of_the_five_attempts(server):
    server.script(*["html", "cut", "prose"] * 4)
    async with connected(server.base_url) as client:
        agent, replies = agent_on(client)
        assert (await agent.decide(view())).fallback is None
    assert [len(reply.faults) for reply in replies[:5]] == [2, 2, 2, 2, 0]


async def test_replies_cut_at_the_cap_are_all_billed_and_end_in_the_fallback(server):
    server.settings = MockSettings(oddities={"truncated": 1})
    async with connected(server.base_url) as client:
        agent, replies = agent_on(client)
        assert (await agent.decide(view())).fallback == "planner"
    assert [(reply.truncated, reply.usage["completion_tokens"]) for reply in replies] == [(True, 1200)] * 5


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (200, {"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}),
        (200, completion(None, "content_filter")),
        (200, completion(None, refusal="I cannot help with that.")),
        (400, {"error": {"code": "content_policy_violation", "message": "Blocked."}}),
        (403, {"error": {"code": 403, "message": "Flagged.", "metadata": {"flagged_input": "..."}}}),
    ],
)
async def test_every_form_of_refusal_has_one_outcome(status, body):
    async def refuse(request):
        return web.json_response(body, status=status)

    async with serving(refuse) as url, connected(url, RecordingPermits(limit=5)) as client:
        agent, replies = agent_on(client)
        assert (await agent.decide(view())).fallback == "planner"
    assert [(reply.text, reply.refused) for reply in replies] == [("", True)] * 5


def test_replies_in_reverse_order_reach_their_own_callers_under_uvloop():
    count = 150  # past aiohttp's default of 100 connections: the last must arrive before any is answered

    async def run():
        done = [asyncio.Event() for _ in range(count + 1)]
        done[count].set()

        async def last_first(request):
            number = int((await request.json())["messages"][0]["content"][0]["text"])
            await done[number + 1].wait()
            done[number].set()
            return web.json_response(completion(str(number)) | {"usage": {"prompt_tokens": number}})

        async with serving(last_first) as url, connected(url, RecordingPermits(limit=count), timeout_s=60) as client:
            return await asyncio.gather(*(client.ask((str(number),)) for number in range(count)))

    replies = uvloop.run(run())
    assert [(reply.text, reply.usage) for reply in replies] == [(str(n), {"prompt_tokens": n}) for n in range(count)]


async def test_a_cancelled_request_returns_its_permit_as_abandoned(server):
    server.script("hang")
    permits = RecordingPermits()
    async with connected(server.base_url, permits) as client:
        asking = asyncio.create_task(client.ask(QUESTION))
        await until(lambda: server.counts["hang"])
        asking.cancel()
        with pytest.raises(asyncio.CancelledError):
            await asking
    assert permits.outcomes == [None]


def test_backoff_grows_to_a_cap_with_jitter_and_a_hint_overrides_it():
    assert retry_wait(0, None) <= retry_wait(2, None) <= retry_wait(4, 0.0)
    capped = {retry_wait(5000, None) for _ in range(20)}
    assert len(capped) > 1
    assert all(4 <= wait <= 8 for wait in capped)
    assert 20 <= retry_wait(0, 20.0) <= 25
