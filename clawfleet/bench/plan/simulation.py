"""A discrete-event simulation of a run: the real scheduling policies on a virtual clock, with costs in place of work.

A simulated process is a generator. It yields a `Wait` for each thing that it waits for, and is resumed when that is
over.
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

WAIT_STAGES = ("model", "rate limit", "motion", "world", "engine")

Resume = Callable[[], None]
Wait = Callable[[Resume], None]  # arranges for its argument to be called when the wait is over
Process = Iterator[Wait]
Work = tuple[float, float]  # wall and CPU seconds on an idle machine


@dataclass
class _PriorityLevel:
    """The running work of one priority."""

    wanted: float = 0.0  # cores
    progress: float = 0.0  # seconds of work that any task running all along would have done
    # A heap of (the progress at which it ends, a tie-breaker, its cores, what to resume).
    running: list[tuple[float, int, float, Resume]] = field(default_factory=list)


class VirtualClock:
    """A clock whose cores all running work shares.

    When work wants more cores than there are, all of it slows alike. Background work gets the cores that are left.
    """

    def __init__(self, cores: int) -> None:
        self.now = 0.0
        self._cores = cores
        self._order = itertools.count()
        self._timers: list[tuple[float, int, Resume]] = []
        self._levels = _PriorityLevel(), _PriorityLevel()

    def start(self, process: Process) -> None:
        def resume() -> None:
            if wait := next(process, None):
                wait(resume)

        resume()

    def sleep(self, seconds: float) -> Wait:
        return lambda resume: heapq.heappush(self._timers, (self.now + seconds, next(self._order), resume))

    def compute(self, work: Work, resume: Resume, background: bool = False) -> None:
        (wall_s, cpu_s), level = work, self._levels[background]
        cores = cpu_s / wall_s if wall_s else 0.0
        level.wanted += cores
        heapq.heappush(level.running, (level.progress + wall_s, next(self._order), cores, resume))

    def run(self) -> None:
        """Advances the clock until nothing is left to happen."""
        while (moving := self._speeds()) or self._timers:
            wait_s, first = self._timers[0][0] - self.now if self._timers else math.inf, None
            for level, speed in moving:
                if (left_s := max(0.0, level.running[0][0] - level.progress) / speed) <= wait_s:
                    wait_s, first = left_s, level
            for level, speed in moving:
                level.progress += wait_s * speed
            if first:
                first.progress, _, cores, resume = heapq.heappop(first.running)
                first.wanted -= cores
                self.now += wait_s
            else:
                self.now, _, resume = heapq.heappop(self._timers)
            resume()

    def _speeds(self) -> list[tuple[_PriorityLevel, float]]:
        free, moving = float(self._cores), []
        for level in self._levels:
            if level.running and free > 0:
                moving.append((level, free / max(free, level.wanted)))
                free -= level.wanted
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
    """The driver's rate limiter on the virtual clock, around the real `RatePolicy`."""

    def __init__(self, clock: VirtualClock) -> None:
        self._clock = clock
        self._policy = RatePolicy(RateLimits(), lambda: clock.now)
        self._names = map(str, itertools.count())
        self._in_flight: deque[str] = deque()
        self._queue: deque[Resume] = deque()
        self._sleeping = False

    def acquire(self, resume: Resume) -> None:
        self._queue.append(resume)
        self._dispatch()

    def settle(self, throttled_s: float) -> None:
        """Ends a request. `throttled_s` is 0 for an answer, or else the provider's hint of how long to wait.

        A throttled request ends at once, so it is always the newest one.
        """
        if throttled_s:
            self._policy.end(self._in_flight.pop(), "throttled", wait_s=throttled_s)
        else:
            self._policy.end(self._in_flight.popleft(), "answered")
        self._dispatch()

    def _dispatch(self) -> None:
        while self._queue and not self._sleeping:
            if delay := self._policy.delay(""):
                if math.isfinite(delay):  # else a request in flight has to end first
                    self._sleeping = True
                    self._clock.sleep(max(delay, 1e-6))(self._wake)
                return
            self._in_flight.append(next(self._names))
            self._policy.send(self._in_flight[-1])
            self._queue.popleft()()

    def _wake(self) -> None:
        self._sleeping = False
        self._dispatch()


class VirtualMotionServer:
    """A motion server on the virtual clock, around the real `Batcher`."""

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


@dataclass(frozen=True, kw_only=True)
class Scenario:
    costs: StageCosts
    lengths: Sequence[EpisodeLength]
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
    """The driver's job queue and the episode loop on the virtual clock."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario, sizes = scenario, scenario.sizes
        self._clock = clock = VirtualClock(scenario.cores)
        self.times = [EpisodeTimes(dict.fromkeys(WAIT_STAGES, 0.0)) for _ in scenario.lengths]
        self.servers = [
            VirtualMotionServer(clock, scenario.batches, sizes.motion_has_low_priority)
            for _ in range(sizes.motion_servers)
        ]
        self._limiter = VirtualRateLimiter(clock)
        self._provider_limit = MockRateLimit()
        self._driver = VirtualWorker(clock)
        self._hosts = {VirtualWorker(clock): 0 for _ in range(sizes.hosts)}  # each one's live episodes
        self._simulators = [VirtualWorker(clock) for _ in range(sizes.simulators)]
        self._loaded = [deque[str](maxlen=SCENES_PER_SIMULATOR) for _ in self._simulators]
        generated = scenario.costs.setup.world == "bullet"  # the driver does not group generated houses by scene
        jobs = [QueuedJob("", "" if generated else length.scene) for length in scenario.lengths]
        self._placement = PlacementPolicy(jobs, {"": scenario.wanted_concurrency}, sizes.concurrency, sizes.simulators)
        self._queue_s = dict.fromkeys(self._hosts, 0.0)  # each one's last wait for a simulator

    def run(self) -> float:
        """Seconds from the first episode's start to the last one's end."""
        self._start_jobs()
        self._clock.run()
        return max(timing.ended_s for timing in self.times)

    def _start_jobs(self) -> None:
        while taken := self._placement.take(lambda job: True, lambda model: False):
            self._clock.start(self._run_job(*taken))

    def _run_job(self, job: int, simulator: int) -> Process:
        clock, host, timing = self._clock, min(self._hosts, key=self._hosts.__getitem__), self.times[job]
        self._hosts[host] += 1
        for stage, wait in self._episode(job, host, simulator):
            began = clock.now
            yield wait
            timing.spent_s[stage] += clock.now - began
        timing.ended_s = clock.now
        self._hosts[host] -= 1
        self._placement.release(job)
        self._start_jobs()

    def _episode(self, job: int, host: VirtualWorker, simulator: int) -> Iterator[tuple[str, Wait]]:
        """Yields all that one episode waits for, each with the stage that its time is charged to."""
        length, timing = self._scenario.lengths[job], self.times[job]
        costs, provider, world = self._scenario.costs, self._scenario.provider, self._simulators[simulator]
        # An episode draws the same latencies on any fleet, so that two predictions differ by their settings alone.
        latencies, jitter = (random.Random(f"{provider.seed}/{use}/{job}") for use in ("latency", "jitter"))
        in_host = "engine", host.do((costs.host_s, costs.host_s))
        in_driver = "engine", self._driver.do((costs.driver_s, costs.driver_s))
        in_world = "world", world.do((costs.step.wall_s, costs.step.cpu_s))

        timing.first_open = length.scene not in self._loaded[simulator]
        if timing.first_open:
            self._loaded[simulator].append(length.scene)
        opening = costs.first_open if timing.first_open else costs.open
        yield "world", world.do((opening.wall_s, opening.cpu_s))
        for step in range(length.steps):
            calls = length.calls * (step + 1) // length.steps - length.calls * step // length.steps
            while calls:
                yield self._to_driver(host)
                yield "rate limit", self._limiter.acquire
                yield in_host
                hint_s = math.ceil(1000 * self._provider_limit.wait_s(provider.requests_per_s, self._clock.now)) / 1000
                if not hint_s:
                    calls -= 1
                    latency_s = provider.latency_s * latencies.lognormvariate(0, provider.latency_sigma)
                    yield "model", self._clock.sleep(latency_s)
                yield in_driver
                self._limiter.settle(hint_s)
                if hint_s:
                    timing.throttled += 1
                    yield "rate limit", self._clock.sleep(min(hint_s * jitter.uniform(1.0, 1.25), MAX_BACKOFF_S))
                else:
                    yield self._to_driver(host)
            if step < length.moves:
                yield "motion", self.servers[self._scenario.sizes.server_of(simulator)].generate
                began = self._clock.now
                yield in_world
                self._queue_s[host] = self._clock.now - began - costs.step.wall_s
                yield from (in_host, in_driver, self._to_driver(host))

    def _to_driver(self, host: VirtualWorker) -> tuple[str, Wait]:
        """A round trip for a permit or a record. Messages are batched, so each way waits half the pace on average."""
        return "engine", self._clock.sleep(pace_s(self._hosts[host], self._queue_s[host]))


def lower_bounds(scenario: Scenario, times: Sequence[EpisodeTimes]) -> dict[str, float]:
    """How long each stage would make the run if nothing else took any time, longest first.

    The longest is the limit. Utilisation would mislead, since a motion server is always busy, in small batches.
    """
    costs, sizes, rate = scenario.costs, scenario.sizes, scenario.provider.requests_per_s
    alone: list[dict[str, float]] = []  # each episode's time by stage, with no queueing
    world_cpu_s = 0.0
    for length, timing in zip(scenario.lengths, times, strict=True):
        opening = costs.first_open if timing.first_open else costs.open
        world_cpu_s += opening.cpu_s + length.moves * costs.step.cpu_s
        alone.append(
            {
                "model": timing.spent_s["model"],
                "motion": length.moves * min(wall_s for wall_s, _ in scenario.batches),
                "world": opening.wall_s + length.moves * costs.step.wall_s,
                "engine": (length.calls + length.moves) * (costs.host_s + costs.driver_s),
            }
        )
    total = {stage: sum(episode[stage] for episode in alone) for stage in alone[0]}
    longest = max(alone, key=lambda episode: sum(episode.values()))
    calls, moves = (sum(getattr(length, name) for length in scenario.lengths) for name in ("calls", "moves"))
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
