"""Finds a provider's undisclosed limit from its refusals, and keeps just under it.

A limit on requests or tokens is met with a pace, and one on requests in flight with a cap: neither can do the other's
work. After each cut the setting creeps back up, ever faster, until the next refusal.
"""

import math
from collections import deque
from dataclasses import dataclass

from clawfleet.schedulers.pace import Pace

_MARGIN = 0.04  # of the pace, given up at a cut
_PATIENCE = 6, 200  # requests over which it is regained: few while searching, many once the limit is known
_BRISK_PER_S = 8  # requests beyond this rate hasten nothing, or a fast provider's hints would fill the time
_SPARE = 8.0  # refusals in a row that may still be noise


@dataclass(frozen=True)
class Sent:
    at: float
    number: int
    others: int  # in flight
    peak: int  # the most that were in flight earlier, since the last cut


@dataclass(frozen=True)
class _Cut:
    others: int
    peak: int


class Throttle:
    def __init__(self, slowest_s: float) -> None:
        """`slowest_s` is the longest interval that it will set."""
        self._slowest_s = slowest_s
        self._pace = Pace()
        self._rate = math.inf  # requests a second, as measured at the last cut
        self._cap: int | None = None  # in place of the rate
        self._doubts = 0.0  # of the cap
        self._patience: float = _PATIENCE[0]
        self._progress = 0.0  # since the last cut; 1 when the patience is spent
        self._recent: deque[float] = deque()  # when the latest requests were sent
        self._sent = self._sent_by_cut = self._peak = 0
        self._cut_at = -math.inf
        self._cuts: deque[_Cut] = deque(maxlen=3)
        self._best = 0.0  # the highest rate at a cut
        self._spans: list[int] = []  # requests accepted between the cuts since then
        self._noise = 0.0  # the share of requests that is refused at any pace
        self._spare = 1.0  # refusals to overlook while there is no limit

    @property
    def next_at(self) -> float:
        return self._pace.next_at

    @property
    def rate(self) -> float:
        if self._cap:
            return math.inf
        return self._rate * (1 - _MARGIN + _MARGIN * self._progress + 0.1 * self._progress**4)

    @property
    def cap(self) -> float:
        return self._cap + int(max(1, self._cap / 20) * self._progress**3) if self._cap else math.inf

    def send(self, others: int, now: float) -> Sent:
        if self._rate < math.inf:
            idle_s = now - max(self._recent[-1], self._cut_at)
            self._progress += min(1, idle_s * _BRISK_PER_S) / self._patience
        if self._progress > 10:  # a thousand times the limit, and no refusal
            self._lift()
        self._spare = min(self._spare + max(0.005, 3 * self._noise), _SPARE if self._noise else 1)
        self._pace.spend(1 / self.rate, now)
        self._recent.append(now)
        while len(self._recent) > 32 and self._recent[0] < now - 2:
            self._recent.popleft()
        self._sent += 1
        sent = Sent(now, self._sent, others, self._peak)
        self._peak = max(self._peak, others + 1)
        return sent

    def refused(self, sent: Sent, hint_s: float, now: float) -> None:
        if self._rate == math.inf and self._spare >= 1:
            self._spare -= 1
            hint_s *= not self._noise  # such a hint is for its own request alone
        elif sent.number > self._sent_by_cut:  # an earlier one says nothing new
            self._cut(sent, now)
            # Long enough for the other refusals on their way to arrive, too.
            hint_s = max(hint_s, min(now - sent.at, 1.0), sent.at + 1 / self.rate - now)
        self._pace.next_at = max(self._pace.next_at, now + hint_s)

    def _cut(self, sent: Sent, now: float) -> None:
        accepted = sent.number - self._sent_by_cut - 1
        lately = min(self.rate, len(self._recent) / max(now - self._recent[0], 1e-3))
        if self._rate == math.inf:  # a burst counts as a second's worth
            earlier = len(self._recent) - (self._sent - sent.number) - 1
            rate, accepted = max(1, earlier) / max(1.0, now - self._recent[0]), 0
        else:
            # The provider had nothing left at either refusal, so what it accepted in between is its rate.
            rate = min(lately, max(lately / 2, (accepted + 0.5) / max(sent.at - self._cut_at, 1e-3)))
        self._rate = max(rate, 1 / self._slowest_s)
        self._weigh_cap(sent, accepted)
        self._patience = min(max(2 * accepted, self._patience / 2, _PATIENCE[0]), 3 * self._patience, _PATIENCE[1])
        self._progress, self._peak, self._sent_by_cut, self._cut_at = 0.0, 0, self._sent, sent.at
        self._weigh_noise(accepted)

    def _weigh_cap(self, sent: Sent, accepted: int) -> None:
        """Under a cap, refusals come when the most are in flight, and at no other time."""
        self._cuts.append(_Cut(sent.others, sent.peak))
        if self._cap:
            self._doubts = self._doubts * 0.99**accepted + (sent.others < self._cap)
            self._cap = sent.others if self._doubts < 2 else None
            if not self._cap:
                self._cuts.clear()
        elif len(self._cuts) == self._cuts.maxlen:
            fewest = min(cut.others for cut in self._cuts)
            if fewest >= 0.9 * max(max(cut.peak, cut.others) for cut in self._cuts):
                self._cap, self._doubts = fewest, 0.0

    def _weigh_noise(self, accepted: int) -> None:
        """Scattered refusals that go on at half the pace are not caused by the pace."""
        if accepted < 3 or self._cap:
            return
        if self._rate >= self._best:
            self._best, self._spans = self._rate, []
        self._spans.append(accepted)
        if len(self._spans) >= 4 and self._rate < self._best / 2:
            self._noise, self._spare = len(self._spans) / sum(self._spans), _SPARE
            self._lift()

    def _lift(self) -> None:
        self._rate, self._cap, self._progress, self._patience, self._best = math.inf, None, 0.0, _PATIENCE[0], 0.0
