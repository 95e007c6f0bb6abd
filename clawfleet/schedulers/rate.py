"""When a model may be sent another request, at which of its endpoints, and when to give up on it."""

import math
from collections.abc import Callable
from typing import Any

from clawfleet.schedulers.endpoint import Ending, Endpoint, Limits


class RatePolicy:
    """A request is known by a name, which its retries share."""

    def __init__(self, limits: Limits, clock: Callable[[], float], endpoints: int = 1) -> None:
        self._clock = clock
        self._endpoints = [Endpoint(limits) for _ in range(endpoints)]
        self._sent_to: dict[str, Endpoint] = {}
        self._failed_at: dict[str, Endpoint] = {}

    @property
    def is_out(self) -> bool:
        return all(each.health.is_out(len(each.flights), self._clock()) for each in self._endpoints)

    def delay(self, request: str) -> float:
        """Seconds until it may go; infinite while that hangs on another one ending."""
        return max(0.0, min(self._openings(request).values()) - self._clock())

    def send(self, request: str, tokens: float = 0.0) -> int:
        """Once there is no delay: the index of the least loaded endpoint that is open. `tokens` is a guess."""
        now, failed_at = self._clock(), self._failed_at.get(request)
        openings = self._openings(request)
        chosen = min(
            openings, key=lambda each: (max(openings[each], now), each is failed_at, len(each.flights), each.used_at)
        )
        chosen.send(request, tokens, now)
        self._sent_to[request] = chosen
        return self._endpoints.index(chosen)

    def end(self, request: str, ending: Ending, *, wait_s: float | None = None, tokens: int | None = None) -> None:
        endpoint = self._sent_to.pop(request)
        endpoint.end(request, ending, self._clock(), wait_s or 0.0, tokens)
        if ending in ("timeout", "transient"):
            self._failed_at[request] = endpoint
        elif ending != "throttled":
            self._failed_at.pop(request, None)

    def report(self) -> dict[str, Any]:
        each = [endpoint.report() for endpoint in self._endpoints]
        totals = {key: sum(row[key] for row in each) for key in ("requests", "throttled", "timeouts", "transient")}
        return totals | {"endpoints": each}

    @property
    def _up(self) -> list[Endpoint]:
        return [endpoint for endpoint in self._endpoints if not endpoint.health.is_down]

    def _openings(self, request: str) -> dict[Endpoint, float]:
        """While another is up, an endpoint that is down gets one request at a time, and none that has failed before."""
        openings = {endpoint: endpoint.next_at for endpoint in self._endpoints}
        for endpoint in self._endpoints:
            if endpoint.health.is_down and self._up:
                barred = endpoint.flights or request in self._failed_at
                openings[endpoint] = math.inf if barred else max(openings[endpoint], endpoint.health.probe_at)
        return openings
