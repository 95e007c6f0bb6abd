"""A virtual clock, with cores that all running work shares."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator

Resume = Callable[[], None]
Wait = Callable[[Resume], None]  # arranges for its argument to be called
Process = Iterator[Wait]
Work = tuple[float, float]  # wall and CPU seconds on an idle machine


class Clock:
    """When work wants more cores than there are, all of it slows alike, as under a fair kernel."""

    def __init__(self, cores: int) -> None:
        self.now = 0.0
        self._cores = cores
        self._wanted = 0.0  # cores
        self._progress = 0.0  # the time that has passed for running work
        self._order = itertools.count()
        self._timers: list[tuple[float, int, Resume]] = []
        self._running: list[tuple[float, int, float, Resume]] = []

    def start(self, process: Process) -> None:
        def resume() -> None:
            if wait := next(process, None):
                wait(resume)

        resume()

    def sleep(self, seconds: float) -> Wait:
        return lambda resume: heapq.heappush(self._timers, (self.now + seconds, next(self._order), resume))

    def compute(self, work: Work, resume: Resume) -> None:
        wall_s, cpu_s = work
        cores = cpu_s / wall_s if wall_s else 0.0
        self._wanted += cores
        heapq.heappush(self._running, (self._progress + wall_s, next(self._order), cores, resume))

    def run(self) -> None:
        """Until nothing is left to happen."""
        timers, running = self._timers, self._running
        while timers or running:
            speed = self._cores / self._wanted if self._wanted > self._cores else 1.0
            ends = self.now + max(0.0, running[0][0] - self._progress) / speed if running else math.inf
            if timers and timers[0][0] < ends:
                at, _, resume = heapq.heappop(timers)
                self._progress += (at - self.now) * speed
                self.now = at
            else:
                self._progress, _, cores, resume = heapq.heappop(running)
                self._wanted -= cores
                self.now = ends
            resume()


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
