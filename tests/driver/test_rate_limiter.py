import asyncio
import json

import pytest
from aiohttp import web

import clawfleet
from clawfleet.driver.rate_limiter import RateLimiter
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Reply, RequestContext, RequestInfo
from clawfleet.engine.vlm.retry import RetryingClient
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from clawfleet.schedulers import throttle
from tests.driver.support import model_file
from tests.engine.vlm.loopback import FIELDS, QUESTION, completion, serving

INFO = RequestInfo.of(QUESTION, RequestContext())


async def full_limiter():
    """One request may be in flight, and one is."""
    limiter = RateLimiter(ModelConfig(**FIELDS, max_in_flight=1))
    await limiter.acquire(INFO)
    return limiter


async def queue_up(limiter, count):
    tasks = [asyncio.create_task(limiter.acquire(INFO)) for _ in range(count)]
    await asyncio.sleep(0)
    return tasks


async def load(model, episodes, calls):
    limiter = RateLimiter(model)
    client = RetryingClient(model, limiter)

    async def episode():
        for _ in range(calls):
            await client.ask(QUESTION)

    try:
        await asyncio.gather(*(episode() for _ in range(episodes)))
    finally:
        await client.close()
    return limiter


async def test_permits_go_in_order_and_skip_the_cancelled():
    limiter = await full_limiter()
    cancelled, second, third = await queue_up(limiter, 3)
    cancelled.cancel()
    limiter.settle(INFO, None)
    await second
    assert not third.done() and limiter.queued == 1
    limiter.settle(INFO, Reply(text=""))
    await third


@pytest.mark.parametrize("kind", ["auth", "quota", "config"])
async def test_a_fatal_fault_turns_away_the_waiting_and_the_later(kind):
    limiter = await full_limiter()
    (waiting,) = await queue_up(limiter, 1)
    limiter.settle(INFO, Fault(kind, "the cause"))
    for permit in (waiting, limiter.acquire(INFO)):
        with pytest.raises(Fault, match="the cause") as caught:
            await permit
        assert caught.value.kind == "stopped"


async def test_one_unservable_request_stops_nobody_else():
    limiter = await full_limiter()
    limiter.settle(INFO, Fault("request", "too long"))
    await limiter.acquire(INFO)
    assert limiter.stopped is None


async def test_a_prompt_that_is_too_long_leaves_only_its_episode_unfinished(tmp_path):
    errors = [{"error": {"message": "too long", "code": "context_length_exceeded"}}]

    async def handler(request):
        if errors and request.method == "POST":
            return web.json_response(errors.pop(), status=400)
        return web.json_response(completion())

    async with serving(handler) as url:
        flags = {"episodes": "builtin:2", "max_steps": 1, "serial": True, "model_config": model_file(tmp_path, url)}
        result = await asyncio.to_thread(clawfleet.run, clawfleet.RunConfig(output=tmp_path / "run", **flags))
    assert len(result.unfinished) == 1 and "too long" in str(result.unfinished)


async def test_a_permit_granted_as_its_request_is_cancelled_comes_back():
    limiter = await full_limiter()
    (waiting,) = await queue_up(limiter, 1)
    limiter.settle(INFO, None)
    waiting.cancel()
    await asyncio.wait([waiting])
    await asyncio.wait_for(limiter.acquire(INFO), 5)


async def test_usage_corrects_the_tokens_that_were_guessed():
    limiter = RateLimiter(ModelConfig(**FIELDS, tokens_per_minute=6e6))
    await limiter.acquire(INFO)
    limiter.settle(INFO, Reply(text="", usage={"prompt_tokens": 10**7, "completion_tokens": 1}))
    (waiting,) = await queue_up(limiter, 1)
    await asyncio.sleep(0.03)  # the guess alone would hold it for 5 ms
    assert limiter.queued == 1
    waiting.cancel()
    assert limiter.queued == 0


async def test_a_model_goes_on_without_a_dead_replica_and_the_warning_names_it(caplog):
    with MockServer(MockSettings(faults={"drop": 1})) as dead, MockServer(MockSettings()) as sound:
        model = ModelConfig(**FIELDS | {"model": "two-replicas"}, base_url=(dead.base_url, sound.base_url))
        limiter = await load(model, episodes=8, calls=5)
    report = limiter.report()
    assert [row["requests"] for row in report["endpoints"]] == [dead.counts["requests"], 40]
    assert report["endpoints"][0]["down"] and report["transient"] == dead.counts["requests"] < 10
    assert limiter.stopped is None and "127.0.0.1" not in json.dumps(report) and "two-replicas: " in caplog.text


async def test_timeouts_at_a_server_that_only_queues_are_counted_and_bring_a_limit(monkeypatch):
    slot = asyncio.Semaphore(1)

    async def queueing(request):
        async with slot:
            await asyncio.sleep(0.02)
        return web.json_response(completion())

    monkeypatch.setattr(throttle, "_FIRST_BURST", 40)
    async with serving(queueing) as url:
        limiter = await load(ModelConfig(**FIELDS, base_url=url, timeout_s=0.5), episodes=40, calls=1)
    (endpoint,) = limiter.report()["endpoints"]
    assert endpoint["timeouts"] >= 4 and endpoint["max_in_flight"] < 40 and limiter.stopped is None
