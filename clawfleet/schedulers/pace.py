"""Requests spread evenly in time, since a provider may enforce a limit for a minute second by second."""

import math

# A late timer is made up for, but hardly at a slow pace, where a provider may allow no two requests closer together.
_SLACK_S = 0.1
_FULL_SLACK_BELOW_S = 0.05  # between requests


class Pace:
    def __init__(self) -> None:
        self.next_at = -math.inf

    def spend(self, seconds: float, now: float) -> None:
        slack_s = _SLACK_S * min(1, _FULL_SLACK_BELOW_S / seconds) if seconds else 0.0
        self.next_at = max(self.next_at, now - slack_s) + seconds


class Allowance:
    """The limits that a model config declares. A request's tokens are guessed first, and put right by its usage."""

    def __init__(self, requests_per_minute: float | None, tokens_per_minute: float | None) -> None:
        self._request_s = 60 / (requests_per_minute or math.inf)
        self._token_s = 60 / (tokens_per_minute or math.inf)
        self._requests, self._tokens = Pace(), Pace()
        self._guessed = self._used = 0.0  # fading sums over the answers
        self._last_tokens = 0.0

    @property
    def next_at(self) -> float:
        return max(self._requests.next_at, self._tokens.next_at)

    @property
    def interval_s(self) -> float:
        return max(self._request_s, self._last_tokens * self._token_s)

    def spend(self, guess: float, now: float) -> float:
        """The tokens charged."""
        self._last_tokens = guess * self._used / self._guessed if self._guessed else guess
        self._requests.spend(self._request_s, now)
        self._tokens.spend(self._last_tokens * self._token_s, now)
        return self._last_tokens

    def correct(self, guess: float, charged: float, used: int) -> None:
        self._tokens.next_at += (used - charged) * self._token_s
        self._guessed, self._used = 0.95 * self._guessed + guess, 0.95 * self._used + used
