"""All that limits the requests to one endpoint."""

import math
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any, Literal

from clawfleet.schedulers.backlog import Backlog, Place
from clawfleet.schedulers.health import Health
from clawfleet.schedulers.pace import Allowance
from clawfleet.schedulers.throttle import Sent, Throttle

Ending = Literal["answered", "throttled", "timeout", "transient", "abandoned"]

# A server that queues and never refuses would let most of a whole split's first requests time out. So more than this
# many go at once only if the server has lately answered as many within a part of the timeout.
_UNPROVEN_IN_FLIGHT = 256
_PROOF_SHARE = 0.25  # of the timeout


@dataclass(frozen=True, kw_only=True)
class Limits:
    timeout_s: float = math.inf
    retry_deadline_s: float = math.inf
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
    max_in_flight: int | None = None


@dataclass(frozen=True)
class _Flight:
    sent: Sent
    place: Place
    guess: float  # tokens
    charged: float


class Endpoint:
    def __init__(self, limits: Limits) -> None:
        self.health = Health(limits.retry_deadline_s)
        self.flights: dict[str, _Flight] = {}
        self.used_at = -math.inf
        self._limits = limits
        self._allowance = Allowance(limits.requests_per_minute, limits.tokens_per_minute)
        self._throttle = Throttle(slowest_s=min(30.0, limits.retry_deadline_s / 4))
        self._backlog = Backlog(limits.timeout_s)
        self._counts: Counter[str] = Counter()
        self._answered_at: deque[float] = deque()  # the latest answers

    @property
    def next_at(self) -> float:
        """When a request may go; infinite while that hangs on another one ending."""
        if len(self.flights) + 1 > min(self._most_in_flight, self._proven_in_flight):
            return math.inf
        return max(self._allowance.next_at, self._throttle.next_at(len(self.flights)))

    def send(self, request: str, tokens: float, now: float) -> None:
        others = len(self.flights)
        sent, place = self._throttle.send(others, now), self._backlog.send(others + 1, now)
        self.flights[request] = _Flight(sent, place, tokens, self._allowance.spend(tokens, now))
        self.used_at = now
        self._counts["requests"] += 1

    def end(self, request: str, ending: Ending, now: float, wait_s: float, tokens: int | None) -> None:
        load, flight = len(self.flights), self.flights.pop(request)
        self._counts[ending] += 1
        if ending in ("answered", "timeout"):
            self._backlog.ended(flight.place, load, now, timed_out=ending == "timeout")
        else:
            self._backlog.dropped(flight.place)
        if ending == "answered":
            self._answered_at.append(now)
            self.health.answered()
            self._throttle.strays.answered()
            if tokens:
                self._allowance.correct(flight.guess, flight.charged, tokens)
        elif ending != "abandoned":
            self.health.failed(request, flight.sent.at, now, throttled=ending == "throttled")
        self._forget_answers(now - _PROOF_SHARE * self._limits.timeout_s)
        if ending == "throttled":
            self._throttle.refused(flight.sent, len(self.flights), min(wait_s, self._limits.retry_deadline_s), now)

    def report(self) -> dict[str, Any]:
        return {
            "requests": self._counts["requests"],
            "throttled": self._counts["throttled"],
            "timeouts": self._counts["timeout"],
            "transient": self._counts["transient"],
            "max_in_flight": int(self._most_in_flight) if self._most_in_flight < math.inf else None,
            "requests_per_minute": round(60 / self._interval_s, 2) if self._interval_s else None,
            "down": self.health.is_down,
        }

    def _forget_answers(self, before: float) -> None:
        while self._answered_at and self._answered_at[0] < before:
            self._answered_at.popleft()

    @property
    def _proven_in_flight(self) -> int:
        """A declared limit needs no proof."""
        return self._limits.max_in_flight or max(_UNPROVEN_IN_FLIGHT, len(self._answered_at))

    @property
    def _most_in_flight(self) -> float:
        return min(self._limits.max_in_flight or math.inf, self._throttle.cap, self._backlog.limit)

    @property
    def _interval_s(self) -> float:
        return max(self._allowance.interval_s, 1 / self._throttle.rate)
