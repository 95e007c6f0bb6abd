"""The port through which every request is permitted and accounted for.

The retry loop: from a request to a reply, or to a fault that waiting will not mend.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Protocol

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import RETRIED_KINDS, Fault
from clawfleet.engine.vlm.messages import Reply, Request, RequestContext, RequestInfo
from clawfleet.engine.vlm.providers.file_queue import FileQueue
from clawfleet.engine.vlm.transport import Transport
from clawfleet.utils.timing import ServiceTime, report_service


class PermitSource(Protocol):
    async def acquire(self, ask: RequestInfo) -> int | Reply:
        """Waits for a permit to send once, and gives the index of the endpoint; or gives the cache's reply instead.

        Raises a `stopped` fault once the model has been stopped.
        """

    def settle(self, ask: RequestInfo, outcome: Reply | Fault | None) -> None:
        """Returns the permit, exactly once. None means that the request was abandoned."""


FIRST_BACKOFF_S = 0.5
MAX_BACKOFF_S = 8.0

Relay = Callable[[Request, RequestContext], Awaitable[Reply | Fault]]  # one exchange, by file queue or in a batch
_Send = Callable[[int], Awaitable[Reply | Fault]]  # one try, at the endpoint of this index


class RetryingClient:
    """Serves any number of episodes at once, on one event loop."""

    def __init__(self, config: ModelConfig, gate: PermitSource, relay: Relay | None = None) -> None:
        self._config = config
        self._gate = gate
        self._batches = relay if config.batch else None
        self._line = (relay or FileQueue(config).send) if config.backend == "filesystem_queue" else Transport(config)

    async def ask(self, request: Request, context: RequestContext | None = None) -> Reply:
        """Throttling is retried until the gate stops the model, and transient faults for `retry_deadline_s`."""
        if self._batches:  # a batch outlives its caller, so the relay's far end does the accounts and the retries
            began = time.monotonic()
            if isinstance(relayed := await self._batches(request, context or RequestContext()), Fault):
                raise relayed
            return report_service(relayed, ServiceTime(began, time.monotonic()))
        ask = RequestInfo.of(request, context or RequestContext())
        send = self._sender(request, ask.context)
        faults: list[str] = []
        left_s = self._config.retry_deadline_s  # time at the gate is not taken from it: that depends on the concurrency
        while True:
            outcome, took_s = await self._try(send, ask)
            if isinstance(outcome, Reply):
                return replace(outcome, faults=faults)
            if outcome.kind not in RETRIED_KINDS:
                raise outcome
            wait_s = retry_wait(len(faults), outcome.wait_s)
            if outcome.kind != "throttled":
                left_s -= took_s if set(faults) - {"throttled"} else 0
                if left_s <= 0:
                    note = f"still failing after {self._config.retry_deadline_s:g} s (retry_deadline_s)"
                    raise outcome.saying(f"{outcome.message}; {note}")
                wait_s = min(wait_s, left_s)  # the last try comes at the deadline
                left_s -= wait_s
            else:  # the gate holds requests for the rest of a long hint, and lets go if the model is stopped
                wait_s = min(wait_s, MAX_BACKOFF_S, self._config.retry_deadline_s)
            faults.append(outcome.kind)
            await asyncio.sleep(wait_s)

    async def close(self) -> None:
        if isinstance(self._line, Transport):
            await self._line.close()

    def _sender(self, request: Request, context: RequestContext) -> _Send:
        if isinstance(line := self._line, Transport):
            return partial(line.send, line.encode(request))
        return lambda index: line(request, context)

    async def _try(self, send: _Send, ask: RequestInfo) -> tuple[Reply | Fault, float]:
        if isinstance(permit := await self._gate.acquire(ask), Reply):
            return permit, 0.0
        outcome, sent = None, time.monotonic()
        try:
            outcome = await send(permit)
            if isinstance(outcome, Reply):
                outcome = replace(outcome, revision=self._config.revision)
        finally:
            self._gate.settle(ask, outcome)
        ended = time.monotonic()
        return report_service(outcome, ServiceTime(sent, ended)), ended - sent


def retry_wait(retries: int, hint_s: float | None) -> float:
    """Seconds before the next try. Jitter keeps requests that failed together from returning together."""
    if hint_s:
        return hint_s * random.uniform(1.0, 1.25)
    return min(FIRST_BACKOFF_S * 2 ** min(retries, 16), MAX_BACKOFF_S) * random.uniform(0.5, 1.0)
