"""Retries a model request, with backoff, until it gets a reply or meets a fault that waiting will not fix.

`faults.py` decides which faults are retried. Every try first needs a permit from the driver.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Protocol

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.credentials import FetchToken
from clawfleet.engine.vlm.faults import RETRIED_KINDS, Fault
from clawfleet.engine.vlm.messages import Reply, Request, RequestContext, RequestInfo
from clawfleet.engine.vlm.providers.file_queue import FileQueue
from clawfleet.engine.vlm.transport import Transport
from clawfleet.utils.timing import ServiceTime, report_service

FIRST_BACKOFF_S = 0.5
MAX_BACKOFF_S = 8.0

Relay = Callable[[Request, RequestContext], Awaitable[Reply | Fault]]  # sends through a file queue or a batch
_Send = Callable[[int], Awaitable[Reply | Fault]]  # one try, at the endpoint of this index


class PermitSource(Protocol):
    """Where a client gets permission for each try and reports its outcome: the cache, budget and rate limiter."""

    async def acquire(self, info: RequestInfo) -> int | Reply:
        """Waits for a permit to send once, and returns the index of the endpoint to use, or else a cached reply.

        Raises a `stopped` fault once the model has been stopped.
        """

    def settle(self, info: RequestInfo, outcome: Reply | Fault | None) -> None:
        """Returns the permit, exactly once. None means that the request was abandoned."""


class RetryingClient:
    """Sends the requests of any number of episodes to one model, on one event loop."""

    def __init__(
        self, config: ModelConfig, permits: PermitSource, relay: Relay | None = None, tokens: FetchToken | None = None
    ) -> None:
        """`tokens` gives the tokens of a config that renews them. By default this process gets them itself."""
        self._config = config
        self._permits = permits
        self._batches = relay if config.batch else None
        queued = config.backend == "filesystem_queue"
        self._channel = (relay or FileQueue(config).send) if queued else Transport(config, tokens)

    async def ask(self, request: Request, context: RequestContext | None = None) -> Reply:
        """Retries throttling until the model is stopped, and other passing faults for `retry_deadline_s`."""
        context = context or RequestContext()
        if self._batches:  # a batch outlives its caller, so the driver does its accounting and retries
            began = time.monotonic()
            if isinstance(relayed := await self._batches(request, context), Fault):
                raise relayed
            return report_service(relayed, ServiceTime(began, time.monotonic()))
        info = RequestInfo.of(request, context)
        send = self._sender(request, context)
        faults: list[str] = []
        left_s = self._config.retry_deadline_s  # excludes waits for a permit, which depend on the concurrency
        while True:
            outcome, took_s = await self._try(send, info)
            if isinstance(outcome, Reply):
                return replace(outcome, faults=faults)
            if outcome.kind not in RETRIED_KINDS:
                raise outcome
            wait_s = retry_wait(len(faults), outcome.wait_s)
            if outcome.kind != "throttled":
                left_s -= took_s if set(faults) - {"throttled"} else 0
                if left_s <= 0:
                    note = f"still failing after {self._config.retry_deadline_s:g} s (retry_deadline_s)"
                    raise outcome.with_message(f"{outcome.message}; {note}")
                wait_s = min(wait_s, left_s)  # the last try comes at the deadline
                left_s -= wait_s
            else:  # the rate limiter waits out the rest of a long hint, and wakes if the model is stopped
                wait_s = min(wait_s, MAX_BACKOFF_S, self._config.retry_deadline_s)
            faults.append(outcome.kind)
            await asyncio.sleep(wait_s)

    async def close(self) -> None:
        if isinstance(self._channel, Transport):
            await self._channel.close()

    def _sender(self, request: Request, context: RequestContext) -> _Send:
        if isinstance(channel := self._channel, Transport):
            return partial(channel.send, channel.encode(request), headers=channel.headers_for(request))
        return lambda index: channel(request, context)

    async def _try(self, send: _Send, info: RequestInfo) -> tuple[Reply | Fault, float]:
        if isinstance(permit := await self._permits.acquire(info), Reply):
            return permit, 0.0
        outcome, sent = None, time.monotonic()
        try:
            outcome = await send(permit)
            if isinstance(outcome, Reply):
                outcome = replace(outcome, revision=self._config.revision)
        finally:
            self._permits.settle(info, outcome)
        ended = time.monotonic()
        return report_service(outcome, ServiceTime(sent, ended)), ended - sent


def retry_wait(retries: int, hint_s: float | None) -> float:
    """The seconds to wait before the next try. Jitter keeps requests that failed together from retrying together."""
    if hint_s:
        return hint_s * random.uniform(1.0, 1.25)
    return min(FIRST_BACKOFF_S * 2 ** min(retries, 16), MAX_BACKOFF_S) * random.uniform(0.5, 1.0)
