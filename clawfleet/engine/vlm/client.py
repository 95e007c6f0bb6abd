"""The retry loop: from a request to a reply, or to a fault that waiting will not mend."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from clawfleet.engine.timing import Service, served
from clawfleet.engine.vlm.chat import encode_request
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import RETRIED, Fault
from clawfleet.engine.vlm.gate import Ask, Gate
from clawfleet.engine.vlm.messages import Occasion, Reply, Request
from clawfleet.engine.vlm.transport import Transport

FIRST_BACKOFF_S = 0.5
MAX_BACKOFF_S = 8.0

Relay = Callable[[Request, Occasion], Awaitable[Reply | Fault]]  # one exchange with a file queue


class Client:
    """Serves any number of episodes at once, on one event loop."""

    def __init__(self, config: ModelConfig, gate: Gate, relay: Relay | None = None) -> None:
        self._relay = relay
        self._config = config
        self._gate = gate
        self._transport = Transport(config)

    async def ask(self, request: Request, occasion: Occasion | None = None) -> Reply:
        """Throttling is retried until the gate stops the model, and transient faults for `retry_deadline_s`."""
        body, ask = encode_request(self._config, request), Ask.of(request, occasion or Occasion())
        faults: list[str] = []
        left_s = self._config.retry_deadline_s  # time at the gate is not taken from it: that depends on the concurrency
        while True:
            outcome, took_s = await self._try(body, ask)
            if isinstance(outcome, Reply):
                return replace(outcome, faults=faults)
            if outcome.kind not in RETRIED:
                raise outcome
            wait_s = retry_wait(len(faults), outcome.wait_s)
            if outcome.kind != "throttled":
                left_s -= took_s if set(faults) - {"throttled"} else 0
                if left_s <= 0:
                    note = f"still failing after {self._config.retry_deadline_s:g} s (retry_deadline_s)"
                    raise Fault(outcome.kind, f"{outcome.message}; {note}", outcome.wait_s)
                wait_s = min(wait_s, left_s)  # the last try comes at the deadline
                left_s -= wait_s
            else:  # the gate holds requests for the rest of a long hint, and lets go if the model is stopped
                wait_s = min(wait_s, MAX_BACKOFF_S, self._config.retry_deadline_s)
            faults.append(outcome.kind)
            await asyncio.sleep(wait_s)

    async def close(self) -> None:
        await self._transport.close()

    async def _try(self, body: bytes, ask: Ask) -> tuple[Reply | Fault, float]:
        if isinstance(permit := await self._gate.acquire(ask), Reply):
            return permit, 0.0
        outcome, sent = None, time.monotonic()
        try:
            outcome = await self._transport.send(body)
        finally:
            self._gate.settle(ask, outcome)
        ended = time.monotonic()
        return served(outcome, Service(sent, ended)), ended - sent


def retry_wait(retries: int, hint_s: float | None) -> float:
    """Seconds before the next try. Jitter keeps requests that failed together from returning together."""
    if hint_s:
        return hint_s * random.uniform(1.0, 1.25)
    return min(FIRST_BACKOFF_S * 2 ** min(retries, 16), MAX_BACKOFF_S) * random.uniform(0.5, 1.0)
