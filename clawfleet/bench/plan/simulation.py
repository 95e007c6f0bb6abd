"""A virtual clock, with cores that all running work shares.

The gate and the motion server on the virtual clock: thin shells around the real policies, as in a run.

A run on the virtual clock: the driver's queue and the episode loop, with costs in place of the work.

How long each stage would make a run if nothing else took any time. The longest is what limits it.
"""

import heapq
import itertools
import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from clawfleet.bench.plan.costs import EpisodeLength, StageCosts
from clawfleet.engine.vlm.retry import MAX_BACKOFF_S
from clawfleet.mock.settings import MockRateLimit, MockSettings
from clawfleet.schedulers.batching import Batcher, pace_s
from clawfleet.schedulers.placement import SCENES_PER_SIMULATOR, PlacementPolicy, QueuedJob
from clawfleet.schedulers.rate import RateLimits, RatePolicy
from clawfleet.schedulers.sizing import FleetSize

Resume = Callable[[], None]
Wait = Callable[[Resume], None]  # arranges for its argument to be called
Process = Iterator[Wait]
Work = tuple[float, float]  # wall and CPU seconds on an idle machine


@dataclass
class _PriorityLevel:
    """The running work of one priority."""

    wanted: float = 0.0  # cores
    progress: float = 0.0  # the time that has passed for it
    running: list[tuple[float, int, float, Resume]] = field(default_factory=list)


class VirtualClock:
    """When work wants more cores than there are, all of it slows alike. Background work has the cores that are left."""

    def __init__(self, cores: int) -> None:
        self.now = 0.0
        self._cores = cores
        self._order = itertools.count()
        self._timers: list[tuple[float, int, Resume]] = []
        self._ranks = _PriorityLevel(), _PriorityLevel()

    def start(self, process: Process) -> None:
        def resume() -> None:
            if wait := next(process, None):
                wait(resume)

        resume()

    def sleep(self, seconds: float) -> Wait:
        return lambda resume: heapq.heappush(self._timers, (self.now + seconds, next(self._order), resume))

    def compute(self, work: Work, resume: Resume, background: bool = False) -> None:
        (wall_s, cpu_s), rank = work, self._ranks[background]
        cores = cpu_s / wall_s if wall_s else 0.0
        rank.wanted += cores
        heapq.heappush(rank.running, (rank.progress + wall_s, next(self._order), cores, resume))

    def run(self) -> None:
        """Until nothing is left to happen."""
        while (moving := self._speeds()) or self._timers:
            wait_s, first = self._timers[0][0] - self.now if self._timers else math.inf, None
            for rank, speed in moving:
                if (left_s := max(0.0, rank.running[0][0] - rank.progress) / speed) <= wait_s:
                    wait_s, first = left_s, rank
            for rank, speed in moving:
                rank.progress += wait_s * speed
            if first:
                first.progress, _, cores, resume = heapq.heappop(first.running)
                first.wanted -= cores
                self.now += wait_s
            else:
                self.now, _, resume = heapq.heappop(self._timers)
            resume()

    def _speeds(self) -> list[tuple[_PriorityLevel, float]]:
        free, moving = float(self._cores), []
        for rank in self._ranks:
            if rank.running and free > 0:
                moving.append((rank, free / max(free, rank.wanted)))
                free -= rank.wanted
        return moving


class VirtualWorker:
    """A process that does one piece of work at a time, in the order they came."""

    def __init__(self, clock: VirtualClock) -> None:
        self._clock = clock
        self._queue: deque[tuple[Work, Resume]] = deque()

    def do(self, work: Work) -> Wait:
        def join(resume: Resume) -> None:
            self._queue.append((work, resume))
            if len(self._queue) == 1:
                self._clock.compute(work, self._done)

        return join

    def _done(self) -> None:
        _, resume = self._queue.popleft()
        if self._queue:
            self._clock.compute(self._queue[0][0], self._done)
        resume()


class VirtualRateLimiter:
    def __init__(self, clock: VirtualClock) -> None:
        self._clock = clock
        self._policy = RatePolicy(RateLimits(), lambda: clock.now)
        self._names = map(str, itertools.count())
        self._flying: deque[str] = deque()
        self._queue: deque[Resume] = deque()
        self._holding = False

    def acquire(self, resume: Resume) -> None:
        self._queue.append(resume)
        self._dispatch()

    def settle(self, throttled_s: float) -> None:
        """0 for an answer, or else the provider's hint. A refusal comes at once, so it is the newest request's."""
        if throttled_s:
            self._policy.end(self._flying.pop(), "throttled", wait_s=throttled_s)
        else:
            self._policy.end(self._flying.popleft(), "answered")
        self._dispatch()

    def _dispatch(self) -> None:
        while self._queue and not self._holding:
            if delay := self._policy.delay(""):
                if math.isfinite(delay):  # else a request in flight has to end first
                    self._holding = True
                    self._clock.sleep(max(delay, 1e-6))(self._release)
                return
            self._flying.append(next(self._names))
            self._policy.send(self._flying[-1])
            self._queue.popleft()()

    def _release(self) -> None:
        self._holding = False
        self._dispatch()


class VirtualMotionServer:
    def __init__(self, clock: VirtualClock, batches: Sequence[Work], background: bool) -> None:
        """`batches` has the cost of each size, from 1 to the largest."""
        self.batches_solved = 0
        self._clock = clock
        self._batches = batches
        self._background = background
        self._batcher: Batcher[Resume] = Batcher(len(batches))
        self._serving = False

    def generate(self, resume: Resume) -> None:
        self._batcher.add("", resume)  # the mix of skills is in the measured costs
        if not self._serving:
            self._serving = True
            self._clock.start(self._serve())

    def _serve(self) -> Process:
        while batch := self._batcher.take():
            yield self._solve(len(batch))
            self.batches_solved += 1
            for resume in batch:
                resume()
        self._serving = False

    def _solve(self, size: int) -> Wait:
        return lambda resume: self._clock.compute(self._batches[size - 1], resume, self._background)


STAGES = ("model", "rate limit", "motion", "world", "engine")


@dataclass(frozen=True, kw_only=True)
class Scenario:
    costs: StageCosts
    courses: Sequence[EpisodeLength]
    provider: MockSettings  # its seed, latency and rate limit
    cores: int
    sizes: FleetSize  # with the concurrency that memory allows
    wanted_concurrency: int
    batches: Sequence[Work]  # the cost of each size, from 1 to sizes.max_batch


@dataclass
class EpisodeTimes:
    """Where one episode's time went."""

    spent_s: dict[str, float]  # by stage, with queueing
    first_open: bool = False
    throttled: int = 0
    ended_s: float = 0.0


class VirtualFleet:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario, sizes = scenario, scenario.sizes
        self._clock = clock = VirtualClock(scenario.cores)
        self.accounts = [EpisodeTimes(dict.fromkeys(STAGES, 0.0)) for _ in scenario.courses]
        self.servers = [
            VirtualMotionServer(clock, scenario.batches, sizes.motion_has_low_priority)
            for _ in range(sizes.motion_servers)
        ]
        self._gate, self._limit, self._driver = VirtualRateLimiter(clock), MockRateLimit(), VirtualWorker(clock)
        self._hosts = {VirtualWorker(clock): 0 for _ in range(sizes.hosts)}  # each one's live episodes
        self._simulators = [VirtualWorker(clock) for _ in range(sizes.simulators)]
        self._loaded = [deque[str](maxlen=SCENES_PER_SIMULATOR) for _ in self._simulators]
        generated = scenario.costs.setup.world == "bullet"  # the driver keeps those in their order
        entries = [QueuedJob("", "" if generated else course.scene) for course in scenario.courses]
        self._dispatch = PlacementPolicy(
            entries, {"": scenario.wanted_concurrency}, sizes.concurrency, sizes.simulators
        )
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

    def _episode(self, job: int, host: VirtualWorker, simulator: int) -> Iterator[tuple[str, Wait]]:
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

    def _to_driver(self, host: VirtualWorker) -> tuple[str, Wait]:
        """For a permit, or to store a record. Each way waits for half the pace, on average."""
        return "engine", self._clock.sleep(pace_s(self._hosts[host], self._queue_s[host]))


def lower_bounds(scenario: Scenario, accounts: Sequence[EpisodeTimes]) -> dict[str, float]:
    """Seconds, longest first. How busy a stage is would mislead: the motion server is always busy, in small batches."""
    costs, sizes, rate = scenario.costs, scenario.sizes, scenario.provider.requests_per_s
    alone: list[dict[str, float]] = []  # each episode's time by stage, with no queueing
    world_cpu_s = 0.0
    for course, account in zip(scenario.courses, accounts, strict=True):
        opening = costs.first_open if account.first_open else costs.open
        world_cpu_s += opening.cpu_s + course.moves * costs.step.cpu_s
        alone.append(
            {
                "model": account.spent_s["model"],
                "motion": course.moves * min(wall_s for wall_s, _ in scenario.batches),
                "world": opening.wall_s + course.moves * costs.step.wall_s,
                "engine": (course.calls + course.moves) * (costs.host_s + costs.driver_s),
            }
        )
    total = {stage: sum(episode[stage] for episode in alone) for stage in alone[0]}
    longest = max(alone, key=lambda episode: sum(episode.values()))
    calls, moves = (sum(getattr(course, name) for course in scenario.courses) for name in ("calls", "moves"))
    possible = list(enumerate(scenario.batches[: sizes.concurrency], 1))
    motion_s, motion_cpu_s = (moves * min(work[part] / size for size, work in possible) for part in (0, 1))
    cpu_s = {"motion": motion_cpu_s, "world": world_cpu_s, "engine": total["engine"]}
    found = {
        f"concurrency, mostly {_largest(total)}": sum(total.values()) / sizes.concurrency,
        f"longest episode, mostly {_largest(longest)}": sum(longest.values()),
        f"cores, mostly {_largest(cpu_s)}": sum(cpu_s.values()) / scenario.cores,
        "motion server": motion_s / sizes.motion_servers,
        "simulators": total["world"] / sizes.simulators,
        "hosts": (calls + moves) * costs.host_s / sizes.hosts,
        "driver": (calls + moves) * costs.driver_s,
        "start-up and shut-down": costs.start_up_s + costs.shut_down_s,
    }
    if rate:
        found["rate limit"] = max(0.0, calls - max(rate, 1.0)) / rate
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def _largest(seconds: dict[str, float]) -> str:
    return max(seconds, key=seconds.__getitem__)
