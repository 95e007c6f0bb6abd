"""The figures of docs/models.md: `python -m tests.schedulers.measure_rate virtual`, or `loopback`."""

import asyncio
import itertools
import logging
import math
import sys
from concurrent.futures import ProcessPoolExecutor
from statistics import median

import uvloop

from clawfleet.driver.rate_limiter import RateLimiter
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.retry import RetryingClient
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.engine.vlm.loopback import FIELDS
from tests.schedulers.providers import TRIP_S, Provider, hidden_limit

LIMITS = {
    "requests": [{"per_s": per_s} for per_s in (1, 5, 30, 200)],
    "tokens": [{"per_s": per_s, "by_tokens": True, "burst_s": 10} for per_s in (1, 5, 30, 200)],
    "in flight": [{"cap": cap} for cap in (1, 4, 12, 50)],
}
LOOPBACK = [  # episodes, seconds, timeout_s, the provider
    (16, 780, 600, MockSettings(latency_s=10, requests_per_s=1)),
    (16, 300, 600, MockSettings(latency_s=1, requests_per_s=5, wait_hints=False)),
    (64, 300, 600, MockSettings(latency_s=1, requests_per_s=30)),
    (256, 300, 600, MockSettings(latency_s=0.05, requests_per_s=200, wait_hints=False)),
    (128, 300, 10, MockSettings(latency_s=0.5, slots=4)),
    (32, 300, 600, MockSettings(latency_s=1, faults={"throttle": 0.01, "drop": 0.01})),
]


def virtual():
    for kind, limits in LIMITS.items():
        results = []
        cases = itertools.product((0.05, 1, 10), (16, 64, 256), ("none", "exact", "seconds"), limits)
        for seed, (latency_s, episodes, hints, limit) in enumerate(cases):
            provider = Provider(latency_s=latency_s, hints=hints, **limit)
            allowed = min(provider.cap, provider.per_s * (provider.mean_s + TRIP_S))  # in flight
            if episodes > 1.2 * allowed and (hints != "exact" or "cap" not in limit):  # a cap has no exact hint
                used, refused = hidden_limit(provider, episodes, seed)
                results.append((used, refused))
                if used < 0.9 or refused >= 0.03:
                    print(f"  missed: {latency_s} s, {episodes} episodes, {hints}, {limit}: {used:.1%}, {refused:.1%}")
        used, refused = zip(*results, strict=True)
        print(f"{kind}: {len(used)} cases; used {median(used):.1%}, least {min(used):.1%};", end=" ")
        print(f"refused {median(refused):.1%}, most {max(refused):.1%}", flush=True)


async def _load(episodes, seconds, timeout_s, settings):
    logging.disable()
    with MockServer(settings) as server:
        model = ModelConfig(**FIELDS, base_url=server.base_url, timeout_s=timeout_s)
        gate, numbers, replies = RateLimiter(model), itertools.count(), itertools.count()
        client = RetryingClient(model, gate)

        async def episode():
            while await client.ask((f"Give a mid_level_goal. {next(numbers)}",)):
                next(replies)

        tasks = [asyncio.create_task(episode()) for _ in range(episodes)]
        await asyncio.sleep(seconds / 5)
        early = gate.report()["timeouts"]
        await asyncio.sleep(seconds * 4 / 5)
        report, lost = gate.report(), sum(not task.cancel() for task in tasks)
        await asyncio.wait(tasks)
        await client.close()
    mean_s = settings.latency_s * math.exp(settings.latency_sigma**2 / 2)
    used = next(replies) / seconds / (settings.requests_per_s or (settings.slots or episodes) / mean_s)
    print(
        f"{episodes} episodes, {settings}\n  used {used:.1%}; refused {report['throttled'] / report['requests']:.1%};"
    )
    print(f"  timeouts {report['timeouts']}, {early} in the first fifth; episodes lost {lost}", flush=True)


def _loopback_case(case):
    uvloop.run(_load(*case))


def loopback():
    with ProcessPoolExecutor(len(LOOPBACK)) as pool:
        list(pool.map(_loopback_case, LOOPBACK))


if __name__ == "__main__":
    {"virtual": virtual, "loopback": loopback}[sys.argv[1]]()
