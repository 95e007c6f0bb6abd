"""When a model may be sent another request, and when to give up on it."""

import math
from collections.abc import Callable


class RatePolicy:
    """No limit until the provider throttles; then halve the requests in flight, and add one back per full round."""

    def __init__(self, deadline_s: float, clock: Callable[[], float]) -> None:
        self.limit = math.inf
        self.in_flight = 0
        self._deadline_s = deadline_s
        self._clock = clock
        self._hold_until = -math.inf
        self._stale = 0  # requests sent before the last cut, whose refusals say nothing new
        self._failures = 0  # since the last answer
        self._failing_since = 0.0
        self._first_request = ""
        self._general = False  # the failures are not one request's own

    def delay(self) -> float:
        """Seconds until the next request may go; infinite while that hangs on another one ending."""
        if self.in_flight + 1 > self.limit:
            return math.inf
        return max(0.0, self._hold_until - self._clock())

    def sent(self) -> None:
        self.in_flight += 1

    def abandoned(self) -> None:
        self.in_flight -= 1
        self._stale = max(0, self._stale - 1)

    def answered(self) -> None:
        self.abandoned()
        self._failures = 0
        self.limit += 1 / self.limit

    def failed(self, request: str, *, throttled: bool, wait_s: float | None) -> None:
        now = self._clock()
        if throttled and not self._stale:
            self.limit, self._stale = max(1.0, self.in_flight / 2), self.in_flight
        if throttled and wait_s:
            self._hold_until = max(self._hold_until, now + wait_s)
        self.abandoned()
        if not self._failures:
            self._failing_since, self._first_request, self._general = now, request, False
        self._general |= throttled or request != self._first_request
        self._failures += 1

    @property
    def is_out(self) -> bool:
        """Only failures for the whole deadline. A few among many requests still out do not count."""
        overdue = self._clock() - self._failing_since >= self._deadline_s
        return overdue and self._general and self._failures > self.in_flight
