"""A virtual clock, with cores that all running work shares."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

Resume = Callable[[], None]
Wait = Callable[[Resume], None]  # arranges for its argument to be called
Process = Iterator[Wait]
Work = tuple[float, float]  # wall and CPU seconds on an idle machine


@dataclass
class _Rank:
    """The running work of one priority."""

    wanted: float = 0.0  # cores
    progress: float = 0.0  # the time that has passed for it
    running: list[tuple[float, int, float, Resume]] = field(default_factory=list)


class Clock:
    """When work wants more cores than there are, all of it slows alike. Background work has the cores that are left."""

    def __init__(self, cores: int) -> None:
        self.now = 0.0
        self._cores = cores
        self._order = itertools.count()
        self._timers: list[tuple[float, int, Resume]] = []
        self._ranks = _Rank(), _Rank()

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

    def _speeds(self) -> list[tuple[_Rank, float]]:
        free, moving = float(self._cores), []
        for rank in self._ranks:
            if rank.running and free > 0:
                moving.append((rank, free / max(free, rank.wanted)))
                free -= rank.wanted
        return moving


class Worker:
    """A process that does one piece of work at a time, in the order they came."""

    def __init__(self, clock: Clock) -> None:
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
