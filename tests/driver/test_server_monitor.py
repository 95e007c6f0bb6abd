"""From a server's `/metrics` on loopback to the rate limiter, and to the prefix cache's hit rate."""

import asyncio
from types import SimpleNamespace

from aiohttp import web

from clawfleet.driver import server_monitor
from clawfleet.driver.rate_limiter import RateLimiter
from clawfleet.driver.server_monitor import PrefixCacheMeter, ServerMonitor
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.messages import Reply, RequestContext, RequestInfo
from clawfleet.mock.inference import MockHardware, MockInferenceEngine
from tests.engine.vlm.loopback import FIELDS, serving, until


def info(episode="a"):
    return RequestInfo.of(("Hello.",), RequestContext(episode=episode))


async def test_the_limit_follows_the_kv_cache_and_is_lifted_when_the_metrics_end(monkeypatch):
    monkeypatch.setattr(server_monitor, "READING_INTERVAL_S", 0.001)
    engine, readings, broken = MockInferenceEngine(MockHardware(kv_tokens=20_000, chunk_tokens=10**6)), [], []

    async def metrics(request):
        readings.append(engine.step())
        counters = f"vllm:prefix_cache_hits_total {len(readings)}\nvllm:prefix_cache_queries_total {4 * len(readings)}"
        return web.Response(status=500) if broken else web.Response(text=engine.metrics() + counters)

    async def ask():
        await limiter.acquire(request := info())
        engine.add(request.request_id, 1000, 10**6)

    def limit():
        return limiter.report()["endpoints"][0]["max_in_flight"]

    async with serving(metrics) as url:
        model = ModelConfig(**FIELDS, base_url=url)
        monitor = ServerMonitor(model, limiter := RateLimiter(model))
        await monitor.read_first(0)
        assert limit() == 8
        tasks = [asyncio.create_task(work) for work in (monitor.follow(0), *(ask() for _ in range(100)))]
        await until(lambda: engine.preemptions and limit() <= 20)  # no more than 20 fit
        assert limiter.queued > 50
        broken.append(True)
        await until(lambda: limit() is None)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    # These replies do not count cached tokens, so the hit rate is the server's. Each request repeats the one before.
    meter = PrefixCacheMeter(SimpleNamespace(has_conversations=True, has_known_requests=True), "run", monitor)
    for episode, tokens in ("a", 100), ("b", 100), ("a", 200):
        meter.record(info(episode), Reply(text="", usage={"prompt_tokens": tokens, "completion_tokens": 1}))
    assert meter.report() == {"hit_rate": 0.25, "prompts_allow": 0.25, "calls": 3}


async def test_a_server_with_no_metrics_is_asked_once():
    paths = []

    async def missing(request):
        paths.append(request.path)
        return web.Response(status=404)

    async with serving(missing) as url:
        model = ModelConfig(**FIELDS, base_url=url)
        monitor = ServerMonitor(model, limiter := RateLimiter(model))
        await monitor.read_first(0)
        await monitor.follow(0)
    assert paths == ["/metrics"] and limiter.report()["endpoints"][0]["max_in_flight"] is None
