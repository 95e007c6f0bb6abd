"""Finds a provider's undisclosed limit from its refusals, and keeps just under it.

A limit on requests or tokens is met with a pace, and one on requests in flight with a cap: neither can do the other's
work. After each cut the setting creeps back up, ever faster, until the next refusal.
"""

import math
from collections import deque
from dataclasses import dataclass

from clawfleet.schedulers.pace import Pace
from clawfleet.schedulers.refusals import CapFinder, Strays

_MARGIN = 0.025  # of the pace, given up at a cut
_PATIENCE = 6, 200  # requests over which the setting is passed again: few while searching, many once it is known
_BRISK_PER_S = 8  # requests beyond this rate hasten nothing, or a fast provider's hints would fill the time
_FIRST_BURST, _DOUBLING_S = 4, 0.25  # so that the first refusals are back before every episode has asked
_OWN_HINT_S = 5.0  # after the first stray, a hint up to this long is left to its own request


@dataclass(frozen=True)
class Sent:
    at: float
    number: int
    others: int  # in flight
    peak: int  # the most that were in flight earlier, since the last cut


class Throttle:
    def __init__(self, slowest_s: float) -> None:
        """`slowest_s` is the longest interval that it will set."""
        self.strays = Strays()
        self._slowest_s = slowest_s
        self._pace, self._finder = Pace(), CapFinder()
        self._rate = math.inf  # requests a second, as measured at the last cut
        self._patience: float = _PATIENCE[0]
        self._progress = 0.0  # since the last cut; 1 when the patience is spent
        self._recent: deque[float] = deque()  # when the latest requests were sent
        self._sent = self._sent_by_cut = self._peak = 0
        self._cut_at, self._began = -math.inf, math.inf
        self._accepted = self._span_s = 0.0  # fading sums over the spells between cuts
        self._opening_s = 0.0  # what the first rate is measured over, until the second cut; a burst counts as a second
        self._raised = False  # the rate was set above what was measured
        self._bursts = False  # that has failed, so the provider saves up what goes unused

    @property
    def rate(self) -> float:
        if self._finder.cap:
            return math.inf
        return self._rate * (1 + _MARGIN * (2 * self._progress - 1) + (self._progress / 2) ** 6)

    @property
    def cap(self) -> float:
        cap = self._finder.cap
        return cap + int(self._progress**3 * max(1, cap / 10 * (self._progress - 1))) if cap else math.inf

    def next_at(self, others: int) -> float:
        if not self._sent_by_cut and others >= _FIRST_BURST:
            return max(self._pace.next_at, self._began + _DOUBLING_S * math.log2((others + 1) / _FIRST_BURST))
        if others >= (self._finder.cap or math.inf) and (count := self._sent - self._sent_by_cut):
            # A try above the cap goes midway between two requests, where a limit on the rate would let it pass.
            return max(self._pace.next_at, self._recent[-1] + (self._recent[-1] - self._cut_at) / count / 2)
        return self._pace.next_at

    def send(self, others: int, now: float) -> Sent:
        if self._rate < math.inf:
            # While searching, a long interval counts for several requests, so that a storm of refusals is soon over.
            steps = max(min(1, (now - self._recent[-1]) * _BRISK_PER_S), 2 / self.rate / self._patience)
            self._progress += steps / self._patience
        if self._progress > 10:  # far past the limit, and no refusal
            self._restart(math.inf)
        self._pace.spend(1 / self.rate, now)
        self._recent.append(now)
        while len(self._recent) > 32 and self._recent[0] < now - 2:
            self._recent.popleft()
        self._sent, self._began = self._sent + 1, min(self._began, now)
        sent = Sent(now, self._sent, others, self._peak)
        self._peak = max(self._peak, others + 1)
        return sent

    def refused(self, sent: Sent, others: int, hint_s: float, now: float) -> None:
        if self.strays.overlook(limited=self._rate < math.inf):
            hint_s = hint_s if self.strays.count == 1 or hint_s > _OWN_HINT_S else 0.0
        elif sent.number == self._sent_by_cut + 1 and self.rate < math.inf:
            # Nothing was accepted since the cut, as in a spent window: waiting helps, and a slower pace does not.
            self._sent_by_cut = self._sent
            hint_s = max(hint_s, min((now - self._cut_at) / 4, self._slowest_s))
        elif sent.number > self._sent_by_cut:
            self._cut(sent, others, now)
            # Long enough for the other refusals on their way to arrive, and for the provider to save up a little.
            rest_s = min((3 if self._bursts else 1) / self.rate, self._slowest_s)
            hint_s = max(hint_s, min(now - sent.at, 1.0), sent.at + rest_s - now)
        elif self._finder.cap:  # sent before the cut: the same excess, but more of it
            self._finder.cap = max(1, self._finder.cap - (others < self._finder.cap))
        elif self._opening_s and self._rate < math.inf:
            self._rate = max(self._rate - 1 / self._opening_s, 1 / self._opening_s, 1 / self._slowest_s)
            hint_s = max(hint_s, min(now - sent.at, 1.0))
        self._pace.next_at = max(self._pace.next_at, now + hint_s)

    def _cut(self, sent: Sent, others: int, now: float) -> None:
        accepted, span_s = sent.number - self._sent_by_cut - 1, max(sent.at - self._cut_at, 1e-3)
        if self._rate == math.inf:  # all that were sent lately, less each refusal as it comes
            self._opening_s = max(1.0, now - self._recent[0])
            rate, accepted = max(1, len(self._recent) - 2) / self._opening_s, 0
        else:
            self._opening_s, rate = 0.0, self._measure(accepted, span_s)
        if self._finder.cap:
            self._finder.revise(max(sent.others, others), int(self.cap), (self._progress - 1) * self._patience)
        else:
            self._rate = max(rate, 1 / self._slowest_s)
            self._finder.suspect(sent.others, sent.peak, accepted)
        self._patience = min(max(2 * self._accepted, _PATIENCE[0]), 3 * self._patience, _PATIENCE[1])
        self._progress, self._peak, self._sent_by_cut, self._cut_at = 0.0, 0, self._sent, sent.at
        if kept_up := self.strays.explain(accepted, span_s, self._rate):
            self._restart(kept_up)

    def _measure(self, accepted: int, span_s: float) -> float:
        """The provider had nothing left at any refusal, so what it accepted between them is its rate, or less."""
        overtaken = self._progress > 1
        weight = 0.0 if overtaken else 0.6
        self._accepted, self._span_s = weight * self._accepted + accepted, weight * self._span_s + span_s
        rate = max(self._accepted, 0.5) / self._span_s
        if self._raised and not self._finder.cap:
            self._bursts = not overtaken and accepted > 0
        self._raised = self._progress > (1.3 if self._bursts else 1) and not self._finder.cap
        if self._raised:  # less, if the pace began too slow and the provider saved nothing up
            return max(rate, math.sqrt(rate * min(0.95 * self.rate, 8 * rate)))
        return max(min(rate, 0.98 * self.rate), self._rate / 3)

    def _restart(self, rate: float) -> None:
        self._rate, self._patience, self._progress, self._accepted, self._span_s = rate, _PATIENCE[0], 0.0, 0.0, 0.0
        self._finder = CapFinder()
