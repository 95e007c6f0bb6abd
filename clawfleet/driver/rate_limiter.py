"""One model's gate, for all hosts and runs: permits in the order they were asked for, under the rate policy."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import fields
from typing import Any, cast

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import FATAL_KINDS, RETRIED_KINDS, Fault
from clawfleet.engine.vlm.messages import Reply, RequestInfo
from clawfleet.engine.vlm.usage import billed_usage
from clawfleet.schedulers.rate import RateLimits, RatePolicy, RequestStatus

_log = logging.getLogger(__name__)
_QUIET_S = 30.0  # between two warnings about retries
_BYTES_PER_TOKEN, _IMAGE_TOKENS = 4, 500  # a first guess, which the policy scales by the usage that it sees


class RateLimiter:
    def __init__(self, model: ModelConfig | None, clock: Callable[[], float] = time.monotonic) -> None:
        limits = (
            RateLimits(**{each.name: getattr(model, each.name) for each in fields(RateLimits)})
            if model
            else RateLimits()
        )
        self.stopped: str | None = None  # the cause
        self.simulated = False
        self._name = model.model if model else ""
        self._deadline_s = limits.retry_deadline_s
        self._clock = clock
        self._policy = RatePolicy(limits, clock, model.endpoint_count if model else 1)
        self._queue: deque[tuple[RequestInfo, asyncio.Future[int]]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._warned_at = -math.inf

    @property
    def held(self) -> int:
        return sum(not permit.cancelled() for _, permit in self._queue)

    def report(self) -> dict[str, Any]:
        """Counts of requests, in all and by endpoint, with each endpoint's present limits."""
        return self._policy.report()

    async def acquire(self, ask: RequestInfo) -> int:
        permit: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._queue.append((ask, permit))
        self._dispatch()
        try:
            return await permit
        except asyncio.CancelledError:
            if permit.done() and not permit.cancelled() and not permit.exception():  # granted, but too late
                self.settle(ask, None)
            raise

    def settle(self, ask: RequestInfo, outcome: Reply | Fault | None) -> None:
        if isinstance(outcome, Reply):
            usage = billed_usage(outcome.usage)
            self._policy.end(ask.request_id, "answered", tokens=usage.total_tokens if usage else None)
            self.simulated |= outcome.simulated
        elif outcome is not None and outcome.kind in RETRIED_KINDS:
            self._retry_or_stop(ask, outcome)
        else:
            self._policy.end(ask.request_id, "abandoned")
            if outcome is not None and outcome.kind in FATAL_KINDS:
                self.stop(outcome.message)
        self._dispatch()

    def stop(self, cause: str) -> None:
        """Requests in flight are still answered and recorded; no other is permitted."""
        self.stopped = self.stopped or cause
        self._dispatch()

    def _retry_or_stop(self, ask: RequestInfo, fault: Fault) -> None:
        self._policy.end(ask.request_id, cast(RequestStatus, fault.kind), wait_s=fault.wait_s)
        if self._policy.is_unavailable:
            advice = "; if the server is only overloaded, set max_in_flight" if fault.kind == "timeout" else ""
            self.stop(f"no answer for {self._deadline_s:g} s (retry_deadline_s): {fault.message}{advice}")
        elif not self.stopped and self._clock() - self._warned_at >= _QUIET_S:
            self._warned_at = self._clock()
            _log.warning(
                "%s: %s; retrying until nothing has been answered for %g s", self._name, fault.message, self._deadline_s
            )

    def _dispatch(self) -> None:
        if self._timer:
            self._timer.cancel()
        while self._queue:
            ask, permit = self._queue[0]
            if permit.cancelled():
                pass
            elif self.stopped:
                permit.set_exception(Fault("stopped", self.stopped))
            elif delay := self._policy.delay(ask.request_id):
                if math.isfinite(delay):  # else a request in flight has to end first
                    # uvloop rounds to milliseconds, and would spin through anything less.
                    self._timer = asyncio.get_running_loop().call_later(max(delay, 1e-3), self._dispatch)
                return
            else:
                tokens = ask.text_bytes / _BYTES_PER_TOKEN + ask.images * _IMAGE_TOKENS
                permit.set_result(self._policy.send(ask.request_id, tokens))
            self._queue.popleft()
