"""A run on the virtual clock: the driver's queue and the episode loop, with costs in place of the work."""

import math
import random
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from clawfleet.bench.mock_limit import RateLimit
from clawfleet.bench.mock_settings import MockSettings
from clawfleet.bench.plan.clock import Clock, Process, Wait, Work, Worker
from clawfleet.bench.plan.costs import Costs
from clawfleet.bench.plan.services import VirtualGate, VirtualMotion
from clawfleet.bench.plan.workload import Course
from clawfleet.engine.vlm.client import MAX_BACKOFF_S
from clawfleet.schedulers.batching import pace_s
from clawfleet.schedulers.dispatch import Dispatch, Entry
from clawfleet.schedulers.placement import SCENES_PER_SIMULATOR
from clawfleet.schedulers.sizing import Sizes

STAGES = ("model", "rate limit", "motion", "world", "engine")


@dataclass(frozen=True, kw_only=True)
class Scenario:
    costs: Costs
    courses: Sequence[Course]
    provider: MockSettings  # its seed, latency and rate limit
    cores: int
    sizes: Sizes  # with the concurrency that memory allows
    wanted_concurrency: int
    batches: Sequence[Work]  # the cost of each size, from 1 to sizes.max_batch


@dataclass
class Account:
    """Where one episode's time went."""

    spent_s: dict[str, float]  # by stage, with queueing
    first_open: bool = False
    throttled: int = 0
    ended_s: float = 0.0


class VirtualFleet:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario, sizes = scenario, scenario.sizes
        self._clock = clock = Clock(scenario.cores)
        self.accounts = [Account(dict.fromkeys(STAGES, 0.0)) for _ in scenario.courses]
        self.servers = [
            VirtualMotion(clock, scenario.batches, sizes.motion_gives_way) for _ in range(sizes.motion_servers)
        ]
        self._gate, self._limit, self._driver = VirtualGate(clock), RateLimit(), Worker(clock)
        self._hosts = {Worker(clock): 0 for _ in range(sizes.hosts)}  # each one's live episodes
        self._simulators = [Worker(clock) for _ in range(sizes.simulators)]
        self._loaded = [deque[str](maxlen=SCENES_PER_SIMULATOR) for _ in self._simulators]
        generated = scenario.costs.setup.world == "bullet"  # the driver keeps those in their order
        entries = [Entry("", "" if generated else course.scene) for course in scenario.courses]
        self._dispatch = Dispatch(entries, {"": scenario.wanted_concurrency}, sizes.concurrency, sizes.simulators)
        self._queue_s = dict.fromkeys(self._hosts, 0.0)  # each one's last wait for a simulator

    def run(self) -> float:
        """Seconds from the first episode's start to the last one's end."""
        self._start_jobs()
        self._clock.run()
        return max(account.ended_s for account in self.accounts)

    def _start_jobs(self) -> None:
        while taken := self._dispatch.take(lambda job: True, lambda model: False):
            self._clock.start(self._play(*taken))

    def _play(self, job: int, simulator: int) -> Process:
        clock, host, account = self._clock, min(self._hosts, key=self._hosts.__getitem__), self.accounts[job]
        self._hosts[host] += 1
        for stage, wait in self._episode(job, host, simulator):
            began = clock.now
            yield wait
            account.spent_s[stage] += clock.now - began
        account.ended_s = clock.now
        self._hosts[host] -= 1
        self._dispatch.release(job)
        self._start_jobs()

    def _episode(self, job: int, host: Worker, simulator: int) -> Iterator[tuple[str, Wait]]:
        course, account = self._scenario.courses[job], self.accounts[job]
        costs, provider, world = self._scenario.costs, self._scenario.provider, self._simulators[simulator]
        # An episode draws the same latencies on any fleet, so that two predictions differ by their settings alone.
        latencies, jitter = (random.Random(f"{provider.seed}/{use}/{job}") for use in ("latency", "jitter"))
        in_host = "engine", host.do((costs.host_s, costs.host_s))
        in_driver = "engine", self._driver.do((costs.driver_s, costs.driver_s))
        in_world = "world", world.do((costs.step.wall_s, costs.step.cpu_s))

        account.first_open = course.scene not in self._loaded[simulator]
        if account.first_open:
            self._loaded[simulator].append(course.scene)
        opening = costs.first_open if account.first_open else costs.open
        yield "world", world.do((opening.wall_s, opening.cpu_s))
        for step in range(course.steps):
            calls = course.calls * (step + 1) // course.steps - course.calls * step // course.steps
            while calls:
                yield self._to_driver(host)
                yield "rate limit", self._gate.acquire
                yield in_host
                hint_s = math.ceil(1000 * self._limit.wait_s(provider.requests_per_s, self._clock.now)) / 1000
                if not hint_s:
                    calls -= 1
                    yield (
                        "model",
                        self._clock.sleep(provider.latency_s * latencies.lognormvariate(0, provider.latency_sigma)),
                    )
                yield in_driver
                self._gate.settle(hint_s)
                if hint_s:
                    account.throttled += 1
                    yield "rate limit", self._clock.sleep(min(hint_s * jitter.uniform(1.0, 1.25), MAX_BACKOFF_S))
                else:
                    yield self._to_driver(host)
            if step < course.moves:
                yield "motion", self.servers[self._scenario.sizes.server_of(simulator)].generate
                began = self._clock.now
                yield in_world
                self._queue_s[host] = self._clock.now - began - costs.step.wall_s
                yield from (in_host, in_driver, self._to_driver(host))

    def _to_driver(self, host: Worker) -> tuple[str, Wait]:
        """For a permit, or to store a record. Each way waits for half the pace, on average."""
        return "engine", self._clock.sleep(pace_s(self._hosts[host], self._queue_s[host]))
