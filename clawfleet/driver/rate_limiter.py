"""A model's rate limiter, shared by all hosts and runs. It grants permits in order, when `RatePolicy` allows."""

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
from clawfleet.schedulers.load import ServerLoad
from clawfleet.schedulers.rate import RateLimits, RatePolicy, RequestStatus

_log = logging.getLogger(__name__)
_WARNING_INTERVAL_S = 30.0  # between two warnings about retries
_BYTES_PER_TOKEN, _IMAGE_TOKENS = 4, 500  # a first guess, which the policy scales by the usage that it sees


class RateLimiter:
    def __init__(self, model: ModelConfig | None, clock: Callable[[], float] = time.monotonic) -> None:
        declared = {each.name: getattr(model, each.name) for each in fields(RateLimits)} if model else {}
        limits = RateLimits(**declared)
        self.stopped: str | None = None  # the cause
        self._name = model.model if model else ""
        self._deadline_s = limits.retry_deadline_s
        self._clock = clock
        self._policy = RatePolicy(limits, clock, model.endpoint_count if model else 1)
        self._queue: deque[tuple[RequestInfo, asyncio.Future[int]]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._warned_at = -math.inf

    @property
    def queued(self) -> int:
        """The requests that are waiting for a permit."""
        return sum(not permit.cancelled() for _, permit in self._queue)

    def report(self) -> dict[str, Any]:
        """Counts of requests, in all and by endpoint, with each endpoint's present limits."""
        return self._policy.report()

    async def acquire(self, info: RequestInfo) -> int:
        """Waits for a permit, and returns the index of the endpoint to use. Raises `Fault` once it is stopped."""
        permit: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._queue.append((info, permit))
        self._dispatch()
        try:
            return await permit
        except asyncio.CancelledError:
            if permit.done() and not permit.cancelled() and not permit.exception():  # granted, but too late
                self.settle(info, None)
            raise

    def settle(self, info: RequestInfo, outcome: Reply | Fault | None) -> None:
        """Returns a permit. None means that the request was abandoned."""
        if isinstance(outcome, Reply):
            usage = billed_usage(outcome.usage)
            self._policy.end(info.request_id, "answered", tokens=usage.total_tokens if usage else None)
        elif outcome is not None and outcome.kind in RETRIED_KINDS:
            self._retry_or_stop(info, outcome)
        else:
            self._policy.end(info.request_id, "abandoned")
            if outcome is not None and outcome.kind in FATAL_KINDS:
                self.stop(outcome.message)
        self._dispatch()

    def set_open(self, endpoint: int, is_open: bool) -> None:
        """While all endpoints are closed, requests wait here, and that time counts toward no deadline."""
        self._policy.set_open(endpoint, is_open)
        self._dispatch()

    def is_silent(self, endpoint: int) -> bool:
        """Whether several requests have timed out at an endpoint, and it has answered none since they were sent."""
        return self._policy.is_silent(endpoint)

    def is_idle(self, endpoint: int) -> bool:
        """Whether an endpoint has had no request in flight since the last reading of its metrics."""
        return self._policy.is_idle(endpoint)

    def observe(self, endpoint: int, load: ServerLoad | None) -> None:
        """Takes a reading of an endpoint's metrics. None means that there are no more."""
        self._policy.observe(endpoint, load)
        self._dispatch()

    def stop(self, cause: str) -> None:
        """Grants no more permits. Requests in flight are still answered and recorded."""
        self.stopped = self.stopped or cause
        self._dispatch()

    def _retry_or_stop(self, info: RequestInfo, fault: Fault) -> None:
        self._policy.end(info.request_id, cast(RequestStatus, fault.kind), wait_s=fault.wait_s)
        if self._policy.is_unavailable:
            advice = "; if the server is only overloaded, set max_in_flight" if fault.kind == "timeout" else ""
            self.stop(f"no answer for {self._deadline_s:g} s (retry_deadline_s): {fault.message}{advice}")
        elif not self.stopped and self._clock() - self._warned_at >= _WARNING_INTERVAL_S:
            self._warned_at = self._clock()
            _log.warning(
                "%s: %s; retrying until nothing has been answered for %g s", self._name, fault.message, self._deadline_s
            )

    def _dispatch(self) -> None:
        if self._timer:
            self._timer.cancel()
        while self._queue:
            info, permit = self._queue[0]
            if permit.cancelled():
                pass
            elif self.stopped:
                permit.set_exception(Fault("stopped", self.stopped))
            elif delay := self._policy.delay(info.request_id):
                if math.isfinite(delay):  # else a request in flight has to end first
                    # uvloop rounds to milliseconds, and would spin through anything less.
                    self._timer = asyncio.get_running_loop().call_later(max(delay, 1e-3), self._dispatch)
                return
            else:
                tokens = info.text_bytes / _BYTES_PER_TOKEN + info.images * _IMAGE_TOKENS
                permit.set_result(self._policy.send(info.request_id, tokens))
            self._queue.popleft()
