"""One run's gate: permits in the order they were asked for, under the rate policy."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import FATAL, RETRIED, Fault
from clawfleet.engine.vlm.gate import Ask
from clawfleet.engine.vlm.messages import Reply
from clawfleet.schedulers.rate import RatePolicy

_log = logging.getLogger(__name__)
_QUIET_S = 30.0  # between two warnings about retries


class RunGate:
    def __init__(self, model: ModelConfig | None, clock: Callable[[], float] = time.monotonic) -> None:
        deadline_s = model.retry_deadline_s if model else 0.0
        self.stopped: str | None = None  # the cause
        self.simulated = False
        self._deadline_s = deadline_s
        self._clock = clock
        self._policy = RatePolicy(deadline_s, clock)
        self._queue: deque[asyncio.Future[None]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._warned_at = -math.inf

    @property
    def held(self) -> int:
        return len(self._queue)

    async def acquire(self, ask: Ask) -> int:
        permit = asyncio.get_running_loop().create_future()
        self._queue.append(permit)
        self._dispatch()
        await permit
        return 0

    def settle(self, ask: Ask, outcome: Reply | Fault | None) -> None:
        if isinstance(outcome, Reply):
            self._policy.answered()
            self.simulated |= outcome.simulated
        elif outcome is not None and outcome.kind in RETRIED:
            self._retry_or_stop(ask, outcome)
        else:
            self._policy.abandoned()
            if outcome is not None and outcome.kind in FATAL:
                self.stop(outcome.message)
        self._dispatch()

    def stop(self, cause: str) -> None:
        """Requests in flight are still answered and recorded; no other is permitted."""
        self.stopped = self.stopped or cause
        self._dispatch()

    def _retry_or_stop(self, ask: Ask, fault: Fault) -> None:
        wait_s = fault.wait_s and min(fault.wait_s, self._deadline_s)
        self._policy.failed(ask.request_id, throttled=fault.kind == "throttled", wait_s=wait_s)
        if self._policy.is_out:
            self.stop(f"no answer for {self._deadline_s:g} s (retry_deadline_s): {fault.message}")
        elif not self.stopped and self._clock() - self._warned_at >= _QUIET_S:
            self._warned_at = self._clock()
            _log.warning("%s; retrying until nothing has been answered for %g s", fault.message, self._deadline_s)

    def _dispatch(self) -> None:
        if self._timer:
            self._timer.cancel()
        while self._queue:
            if not self.stopped and (delay := self._policy.delay()):
                if math.isfinite(delay):  # else a request in flight has to end first
                    self._timer = asyncio.get_running_loop().call_later(delay, self._dispatch)
                return
            permit = self._queue.popleft()
            if permit.cancelled():
                continue
            if self.stopped:
                permit.set_exception(Fault("stopped", self.stopped))
            else:
                self._policy.sent()
                permit.set_result(None)
