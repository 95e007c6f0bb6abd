"""The pacing figures of docs/serving.md, on a virtual clock: `python -m tests.schedulers.measure_load`."""

import heapq
import math
import random
from collections import deque
from dataclasses import dataclass, field, replace

from clawfleet.engine.vlm.server_metrics import parse_metrics
from clawfleet.mock.inference import MockHardware, MockInferenceEngine
from clawfleet.schedulers.load import ServerLoad
from clawfleet.schedulers.rate import RateLimits, RatePolicy

TIMEOUT_S = 600  # the default of `timeout_s`
WORLD_S = 0.5  # between an episode's reply and its next request


@dataclass(frozen=True)
class Workload:
    hardware: MockHardware = field(default_factory=MockHardware)
    output_tokens: int = 400  # the median; a reply has at most 4,096
    episodes: int = 1218
    seconds: float = 7200


@dataclass
class Outcome:
    per_minute: float
    timeouts: int
    preemptions: int
    median_s: float  # from sending a request to its reply


def simulate(work, metrics=False, max_in_flight=None, timeout_s=TIMEOUT_S, seed=0):
    """Runs episodes that each ask, wait for the reply and ask again. The start-up counts toward the throughput."""
    rng, now = random.Random(seed), 0.0
    engine = MockInferenceEngine(work.hardware)
    policy = RatePolicy(RateLimits(timeout_s=timeout_s, max_in_flight=max_in_flight), lambda: now)
    queue, later = deque(map(str, range(work.episodes))), []
    sizes, sent, latencies, timeouts, read_at = {}, {}, [], 0, 0.0
    while now < work.seconds:
        if metrics and now >= read_at:
            policy.observe(0, ServerLoad(**parse_metrics(engine.metrics())))
            read_at = now + 1
        while later and later[0][0] <= now:
            queue.append(heapq.heappop(later)[1])
        while queue and not policy.delay(queue[0]):
            policy.send(name := queue.popleft())
            if name not in sizes:  # a retry is the same request
                output = min(4096, 1 + int(work.output_tokens * rng.lognormvariate(0, 0.6)))
                sizes[name] = rng.randint(2000, 5000), output
            engine.add(name, *sizes[name])
            sent[name] = now
        seconds, finished = (0.05, []) if engine.is_idle else engine.step()
        now += seconds
        for name in finished:
            policy.end(name, "answered")
            latencies.append(now - sent.pop(name))
            del sizes[name]
            heapq.heappush(later, (now + WORLD_S, name))
        while sent and now - sent[name := next(iter(sent))] > timeout_s:
            del sent[name]
            engine.abort(name)
            policy.end(name, "timeout")
            queue.append(name)
            timeouts += 1
    median_s = sorted(latencies)[len(latencies) // 2] if latencies else math.nan
    return Outcome(60 * len(latencies) / now, timeouts, engine.preemptions, median_s)


def best_fixed_limit(work, shares=(0.7, 0.8, 0.9, 1.0, 1.15, 1.5)):
    """The best `max_in_flight` of several around the number of requests that fit, with no timeout, and its outcome."""
    fitting = min(work.hardware.kv_tokens / (3500 + 0.8 * work.output_tokens), work.hardware.max_running)
    limits = {max(1, round(share * fitting)) for share in shares}
    outcomes = {limit: simulate(work, max_in_flight=limit, timeout_s=math.inf) for limit in limits}
    return max(outcomes.items(), key=lambda each: each[1].per_minute)


WORKLOADS = {
    "short replies": Workload(),
    "long replies": Workload(output_tokens=2000),
    "long replies, small cache": Workload(MockHardware(kv_tokens=30_000), output_tokens=2000),
    "long replies, slow prefill": Workload(MockHardware(kv_tokens=60_000, token_s=5e-4), output_tokens=2000),
    "large cache": Workload(MockHardware(kv_tokens=800_000, token_s=2e-5), seconds=1800),
    "four slots on a CPU": Workload(MockHardware(max_running=4, step_s=0.03, token_s=2e-3), output_tokens=200),
}

if __name__ == "__main__":
    for title, work in WORKLOADS.items():
        limit, best = best_fixed_limit(work)
        print(f"{title}: {best.per_minute:.1f} replies a minute at best, with max_in_flight {limit}")
        for name, outcome in ("by metrics", simulate(work, metrics=True)), ("by timeouts", simulate(work)):
            share = outcome.per_minute / best.per_minute
            print(f"  {name:11} {share:4.0%}  {replace(outcome, per_minute=round(outcome.per_minute, 1))}", flush=True)
