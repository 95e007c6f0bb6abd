"""The retry loop: from a request to a reply, or to a fault that waiting will not mend."""

import asyncio
import random
import time
from dataclasses import replace

from clawfleet.engine.vlm.chat import encode_request
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import RETRIED, Fault
from clawfleet.engine.vlm.gate import Gate
from clawfleet.engine.vlm.messages import Reply, Request
from clawfleet.engine.vlm.transport import Transport

FIRST_BACKOFF_S = 0.5
MAX_BACKOFF_S = 8.0


class Client:
    """Serves any number of episodes at once, on one event loop."""

    def __init__(self, config: ModelConfig, gate: Gate) -> None:
        self._config = config
        self._gate = gate
        self._transport = Transport(config)

    async def ask(self, request: Request) -> Reply:
        """Throttling is retried until the gate stops the model, and transient faults for `retry_deadline_s`."""
        body = encode_request(self._config, request)
        faults: list[str] = []
        failing_since: float | None = None
        while isinstance(outcome := await self._try(body), Fault):
            if outcome.kind not in RETRIED:
                raise outcome
            wait_s = retry_wait(len(faults), outcome.wait_s)
            faults.append(outcome.kind)
            if outcome.kind == "transient":
                failing_since = failing_since or time.monotonic()
                left_s = failing_since + self._config.retry_deadline_s - time.monotonic()
                if left_s <= 0:
                    note = f"still failing after {self._config.retry_deadline_s:g} s (retry_deadline_s)"
                    raise Fault("transient", f"{outcome.message}; {note}", outcome.wait_s)
                wait_s = min(wait_s, left_s)  # the last try comes at the deadline
            await asyncio.sleep(min(wait_s, self._config.retry_deadline_s))
        return replace(outcome, faults=faults)

    async def close(self) -> None:
        await self._transport.close()

    async def _try(self, body: bytes) -> Reply | Fault:
        await self._gate.acquire()
        outcome = None
        try:
            outcome = await self._transport.send(body)
        finally:
            self._gate.settle(outcome)
        return outcome


def retry_wait(retries: int, hint_s: float | None) -> float:
    """Seconds before the next try. Jitter keeps requests that failed together from returning together."""
    if hint_s:
        return hint_s * random.uniform(1.0, 1.25)
    return min(FIRST_BACKOFF_S * 2 ** min(retries, 16), MAX_BACKOFF_S) * random.uniform(0.5, 1.0)
