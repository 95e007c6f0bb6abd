"""Whether an endpoint answers: when to avoid it, when to try it again, and when to give up on it."""

import math

_DOWN_AFTER = 3  # failures in a row
_PROBE_S = 1.0, 30.0  # between tries: as long as it has been failing, within these


class Health:
    def __init__(self, deadline_s: float) -> None:
        self.probe_at = -math.inf
        self._deadline_s = deadline_s
        self._failures = 0  # since the last answer
        self._broken = 0  # those of them that were no refusals
        self._failing_since = 0.0
        self._first_request = ""
        self._general = False  # the failures are not one request's own
        self._retried = False  # nor only those of a backlog that was sent before they began

    @property
    def is_down(self) -> bool:
        return self._broken >= _DOWN_AFTER

    def answered(self) -> None:
        self._failures = self._broken = 0

    def failed(self, request: str, sent_at: float, now: float, *, throttled: bool) -> None:
        if not self._failures:
            self._failing_since, self._first_request, self._general, self._retried = now, request, False, False
        self._general |= throttled or request != self._first_request
        self._retried |= sent_at >= self._failing_since
        self._failures += 1
        self._broken += not throttled
        self.probe_at = now + min(max(now - self._failing_since, _PROBE_S[0]), _PROBE_S[1])

    def is_out(self, in_flight: int, now: float) -> bool:
        """Only failures for the whole deadline. A few among many requests still out do not count, nor do refusals
        while a slow answer is on its way."""
        overdue = now - self._failing_since >= self._deadline_s
        most = self._broken > in_flight if in_flight else self._failures > 0
        return overdue and most and self._general and self._retried
