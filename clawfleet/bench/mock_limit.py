"""The simulated provider's rate limit, on any clock."""

import math


class RateLimit:
    """A token bucket that holds one second's worth of requests, and is full at the start."""

    def __init__(self) -> None:
        self._allowance = math.inf
        self._refilled = -math.inf

    def wait_s(self, requests_per_s: float | None, now: float) -> float:
        """Seconds until a request would be admitted; 0 admits this one."""
        if requests_per_s is None:
            return 0.0
        self._allowance = min(max(requests_per_s, 1.0), self._allowance + (now - self._refilled) * requests_per_s)
        self._refilled = now
        if self._allowance < 1:
            return (1 - self._allowance) / requests_per_s
        self._allowance -= 1
        return 0.0
