"""Rate limiting policy: when a model may be sent another request, at which endpoint, and when to give up on it.

`RatePolicy` chooses among a model's endpoints. Each has an `EndpointState`, which combines its health with the limits
in `throttle.py` and `load.py`.
"""

import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from clawfleet.schedulers.load import LoadLimiter, ServerLoad
from clawfleet.schedulers.throttle import DeclaredLimits, LatencyLimiter, LatencyProbe, SentRequest, Throttle

_DOWN_AFTER = 3  # failures in a row
_PROBE_S = 1.0, 30.0  # bounds on the wait between tries, which is otherwise as long as it has been failing

RequestStatus = Literal["answered", "throttled", "timeout", "transient", "abandoned"]

# A server that queues and never rejects would let most of a whole split's first requests time out. So more than this
# many go at once only if the server has lately answered as many within a part of the timeout.
_UNPROVEN_IN_FLIGHT = 256
_PROOF_SHARE = 0.25  # of the timeout


class EndpointHealth:
    """Whether an endpoint answers: when to avoid it, when to try it again, and when to give up on it."""

    def __init__(self, deadline_s: float) -> None:
        self.probe_at = -math.inf
        self._deadline_s = deadline_s
        self._failures = 0  # since the last answer
        self._errors = 0  # those of them that were not rate-limit rejections
        self._failing_since = 0.0
        self._first_request = ""
        self._several_requests = False  # the failures are not specific to one request
        self._retried = False  # a request that was sent after the first failure has failed too

    @property
    def is_down(self) -> bool:
        return self._errors >= _DOWN_AFTER

    def answered(self) -> None:
        self._failures = self._errors = 0

    def failed(self, request: str, sent_at: float, now: float, *, throttled: bool) -> None:
        if not self._failures:
            self._failing_since, self._first_request, self._several_requests, self._retried = now, request, False, False
        self._several_requests |= throttled or request != self._first_request
        self._retried |= sent_at >= self._failing_since
        self._failures += 1
        self._errors += not throttled
        self.probe_at = now + min(max(now - self._failing_since, _PROBE_S[0]), _PROBE_S[1])

    def is_unavailable(self, in_flight: int, now: float) -> bool:
        """Whether it has done nothing but fail for the whole retry deadline.

        A few errors among many requests in flight do not count, nor do rejections while a slow answer is on its way.
        """
        overdue = now - self._failing_since >= self._deadline_s
        mostly_failing = self._errors > in_flight if in_flight else self._failures > 0
        return overdue and mostly_failing and self._several_requests and self._retried


@dataclass(frozen=True, kw_only=True)
class RateLimits:
    timeout_s: float = math.inf
    retry_deadline_s: float = math.inf
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
    max_in_flight: int | None = None


@dataclass(frozen=True)
class _InFlight:
    sent: SentRequest
    probe: LatencyProbe
    guess: float  # the caller's estimate of its tokens
    charged: float  # the tokens that `DeclaredLimits` counted for it


class EndpointState:
    """The requests in flight at one endpoint, and all the limits on them."""

    def __init__(self, limits: RateLimits) -> None:
        self.health = EndpointHealth(limits.retry_deadline_s)
        self.in_flight: dict[str, _InFlight] = {}
        self.used_at = -math.inf
        self.is_open = True  # False while a server that clawfleet runs is starting, or has not had its turn
        self.load = LoadLimiter()
        self.unanswered: set[str] = set()  # requests that were sent after the last answer, and have timed out
        self._last_answer_at = -math.inf
        self._limits = limits
        self._declared = DeclaredLimits(limits.requests_per_minute, limits.tokens_per_minute)
        self._throttle = Throttle(slowest_s=min(30.0, limits.retry_deadline_s / 4))
        self._latency = LatencyLimiter(limits.timeout_s)
        self._counts: Counter[str] = Counter()
        self._answered_at: deque[float] = deque()  # the latest answers

    @property
    def next_at(self) -> float:
        """When the next request may be sent. It is infinite if another has to end first."""
        if not self.is_open or len(self.in_flight) + 1 > min(self._max_in_flight, self._proven_in_flight):
            return math.inf
        return max(self._declared.next_at, self._throttle.next_at(len(self.in_flight)))

    def send(self, request: str, tokens: float, now: float) -> None:
        others = len(self.in_flight)
        sent, probe = self._throttle.send(others, now), self._latency.send(others + 1, now)
        self.in_flight[request] = _InFlight(sent, probe, tokens, self._declared.spend(tokens, now))
        self.used_at = now
        self.load.sent(others + 1)
        self._counts["requests"] += 1

    def end(self, request: str, status: RequestStatus, now: float, wait_s: float, tokens: int | None) -> None:
        load, flight = len(self.in_flight), self.in_flight.pop(request)
        self._counts[status] += 1
        if status in ("answered", "timeout"):
            self._latency.ended(flight.probe, load, now, timed_out=status == "timeout")
        else:
            self._latency.dropped(flight.probe)
        if status == "answered":
            self._answered_at.append(now)
            self._last_answer_at = now
            self.unanswered.clear()
            self.health.answered()
            self._throttle.random_rejections.answered()
            if tokens:
                self._declared.correct(flight.guess, flight.charged, tokens)
        elif status != "abandoned":
            self.health.failed(request, flight.sent.at, now, throttled=status == "throttled")
        if status == "timeout" and flight.sent.at >= self._last_answer_at:
            self.unanswered.add(request)
        while self._answered_at and self._answered_at[0] < now - _PROOF_SHARE * self._limits.timeout_s:
            self._answered_at.popleft()
        if status == "throttled":
            self._throttle.rejected(flight.sent, len(self.in_flight), min(wait_s, self._limits.retry_deadline_s), now)

    def report(self) -> dict[str, Any]:
        return {
            "requests": self._counts["requests"],
            "throttled": self._counts["throttled"],
            "timeouts": self._counts["timeout"],
            "transient": self._counts["transient"],
            "max_in_flight": int(self._max_in_flight) if self._max_in_flight < math.inf else None,
            "requests_per_minute": round(60 / self._interval_s, 2) if self._interval_s else None,
            "down": self.health.is_down,
        } | ({"preemptions": self.load.preemptions} if self.load.preemptions else {})

    @property
    def _proven_in_flight(self) -> float:
        """How many requests the server has shown that it can take at once. A declared limit is trusted."""
        if self._limits.max_in_flight or self.load.limit < math.inf:
            return self._max_in_flight
        return max(_UNPROVEN_IN_FLIGHT, len(self._answered_at))

    @property
    def _max_in_flight(self) -> float:
        return min(self._limits.max_in_flight or self.load.limit, self._throttle.cap, self._latency.limit)

    @property
    def _interval_s(self) -> float:
        return max(self._declared.interval_s, 1 / self._throttle.rate)


class RatePolicy:
    """Paces one model's requests over its endpoints. A request is known by a name, which its retries share."""

    def __init__(self, limits: RateLimits, clock: Callable[[], float], endpoints: int = 1) -> None:
        self._clock = clock
        self._endpoints = [EndpointState(limits) for _ in range(endpoints)]
        self._sent_to: dict[str, EndpointState] = {}
        self._failed_at: dict[str, EndpointState] = {}

    @property
    def is_unavailable(self) -> bool:
        serving = [each for each in self._endpoints if each.is_open]
        return bool(serving) and all(each.health.is_unavailable(len(each.in_flight), self._clock()) for each in serving)

    def set_open(self, index: int, is_open: bool) -> None:
        """A closed endpoint gets no request, and is not given up on. Its earlier failures are forgotten."""
        self._endpoints[index].is_open = is_open
        self._endpoints[index].health.answered()
        self._endpoints[index].unanswered.clear()

    def is_silent(self, index: int) -> bool:
        """Whether it has answered nothing for a whole timeout. One request alone may just need too long a reply."""
        return len(self._endpoints[index].unanswered) > 1

    def is_idle(self, index: int) -> bool:
        return self._endpoints[index].load.is_idle

    def observe(self, index: int, load: ServerLoad | None) -> None:
        """Takes a reading of an endpoint's metrics. None means that there are no more."""
        self._endpoints[index].load.observe(load, len(self._endpoints[index].in_flight))

    def delay(self, request: str) -> float:
        """Seconds until the request may be sent. It is infinite if another has to end first."""
        return max(0.0, min(self._ready_times(request).values()) - self._clock())

    def send(self, request: str, tokens: float = 0.0) -> int:
        """Call it when `delay` is 0. Returns the least loaded endpoint that is ready. `tokens` is an estimate."""
        now, failed_at = self._clock(), self._failed_at.get(request)
        ready_at = self._ready_times(request)
        chosen = min(
            ready_at, key=lambda each: (max(ready_at[each], now), each is failed_at, len(each.in_flight), each.used_at)
        )
        chosen.send(request, tokens, now)
        self._sent_to[request] = chosen
        return self._endpoints.index(chosen)

    def end(
        self, request: str, status: RequestStatus, *, wait_s: float | None = None, tokens: int | None = None
    ) -> None:
        """`wait_s` is the provider's Retry-After hint, and `tokens` the usage that it reported."""
        endpoint = self._sent_to.pop(request)
        endpoint.end(request, status, self._clock(), wait_s or 0.0, tokens)
        if status in ("timeout", "transient"):
            self._failed_at[request] = endpoint
        elif status != "throttled":
            self._failed_at.pop(request, None)

    def report(self) -> dict[str, Any]:
        each = [endpoint.report() for endpoint in self._endpoints]
        totals = {key: sum(row[key] for row in each) for key in ("requests", "throttled", "timeouts", "transient")}
        return totals | {"endpoints": each}

    def _ready_times(self, request: str) -> dict[EndpointState, float]:
        """When each endpoint could take the request.

        While another endpoint is up, one that is down gets one request at a time, and none that has failed before.
        """
        ready_at = {endpoint: endpoint.next_at for endpoint in self._endpoints}
        down = [endpoint for endpoint in self._endpoints if endpoint.health.is_down or not endpoint.is_open]
        if len(down) < len(self._endpoints):
            for endpoint in down:
                barred = endpoint.in_flight or request in self._failed_at
                ready_at[endpoint] = math.inf if barred else max(ready_at[endpoint], endpoint.health.probe_at)
        return ready_at
