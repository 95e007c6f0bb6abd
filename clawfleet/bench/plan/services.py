"""The gate and the motion server on the virtual clock: thin shells around the real policies, as in a run."""

import itertools
import math
from collections import deque
from collections.abc import Sequence

from clawfleet.bench.plan.clock import Clock, Process, Resume, Wait, Work
from clawfleet.schedulers.batching import Batcher
from clawfleet.schedulers.endpoint import Limits
from clawfleet.schedulers.rate import RatePolicy


class VirtualGate:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._policy = RatePolicy(Limits(), lambda: clock.now)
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


class VirtualMotion:
    def __init__(self, clock: Clock, batches: Sequence[Work], background: bool) -> None:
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
