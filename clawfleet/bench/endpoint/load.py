"""Holding a model server at one concurrency. Nothing is retried, so every failure shows."""

import asyncio
import time
from dataclasses import dataclass

from clawfleet.engine.vlm.client import MAX_BACKOFF_S, retry_wait
from clawfleet.engine.vlm.faults import FATAL, Fault
from clawfleet.engine.vlm.messages import Reply
from clawfleet.engine.vlm.transport import Transport

_LEAST_ROUND = 4  # requests
_LEAST_STREAK = 5  # failures in a row that mean a dead server


@dataclass(frozen=True)
class Level:
    """Each client sends its next request as its last one ends.

    The first endings warm the server up, and the last come as the load falls off. Only those between are timed.
    """

    concurrency: int
    rounds: int

    @property
    def round_size(self) -> int:
        return max(self.concurrency, _LEAST_ROUND)

    @property
    def requests(self) -> int:
        return self.concurrency + self.rounds * self.round_size + self.concurrency - 1


@dataclass(frozen=True)
class Ending:
    at: float  # seconds, on any clock
    outcome: Reply | Fault


def levels(highest: int, rounds: int) -> list[Level]:
    """1, 2, 4 and so on, then `highest`."""
    return [Level(min(2**power, highest), rounds) for power in range((highest - 1).bit_length() + 1)]


class Load:
    def __init__(self, transport: Transport) -> None:
        self.sent = 0
        self._transport = transport
        self._streak = 0

    async def hold(self, concurrency: int, bodies: list[bytes]) -> list[Ending]:
        """Raises the fault that shows the key to be bad or the server dead, and sends nothing after it."""
        endings: list[Ending] = []
        left = bodies[::-1]

        async def client() -> None:
            while left:
                self.sent += 1
                first = self.sent == 1
                outcome = await self._transport.send(left.pop())
                endings.append(Ending(time.monotonic(), outcome))
                if isinstance(outcome, Reply) or outcome.kind == "throttled":
                    self._streak = 0
                else:
                    self._streak += 1
                    if first or outcome.kind in FATAL or self._streak >= max(_LEAST_STREAK, 2 * concurrency):
                        left.clear()
                        raise outcome
                if isinstance(outcome, Fault) and left:  # as a run would; or quick refusals would use up the requests
                    await asyncio.sleep(min(retry_wait(0, outcome.wait_s), MAX_BACKOFF_S))

        clients = [asyncio.create_task(client()) for _ in range(concurrency)]
        try:
            await asyncio.gather(*clients)
        finally:
            for task in clients:
                task.cancel()
            await asyncio.gather(*clients, return_exceptions=True)
        return endings
