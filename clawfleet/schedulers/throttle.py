"""The limits on requests to one endpoint, both declared and discovered.

- `DeclaredLimits` keeps to the requests and tokens per minute of the model config.
- `Throttle` finds an undisclosed limit from the provider's rejections (HTTP 429).
- `LatencyLimiter` keeps the queue of a server that never rejects from causing timeouts.
- `BatchQueueLimit` finds how much a provider's batch queue accepts.
"""

import math
from collections import deque
from dataclasses import dataclass
from statistics import fmean

# Pacer: time lost to a late timer is made up for, but less at a slow pace, where a provider may enforce the interval.
_SLACK_S = 0.1
_FULL_SLACK_BELOW_S = 0.05  # between requests

# RandomRejections
_RANDOM_SHARE = 0.02  # of requests: so few rejections are not worth a limit
_MAX_IGNORED = 6.0  # rejections close together that may still be chance

# Throttle
_MARGIN = 0.025  # of the rate, given up at a cut
_RAMP = 6, 200  # requests to climb back to the last limit: few while searching, many once it is known
_MAX_RAMP_PER_S = 8  # faster requests do not speed up the climb, or a fast provider's hints would fill the time
_FIRST_BURST, _DOUBLING_S = 4, 0.25  # so that the first rejections are back before every episode has asked
_OWN_HINT_S = 5.0  # after the first random rejection, a Retry-After up to this long delays only its own request

# LatencyLimiter; the first three are shares of the timeout
_LATE = 0.5  # an answer that takes this long may lower the limit
_AIM = 0.4  # the target for the slowest answer
_BRIEF = 0.05  # a typical answer this quick has hardly queued
_CUT_FACTOR = 0.6
_SAMPLE_SIZE = 32  # requests
_TIMEOUT_STREAK = 4  # timeouts in a row
_INSTANT_S = 1e-6  # in place of no time at all


class Pacer:
    """Spreads requests evenly in time, since a provider may enforce a per-minute limit second by second."""

    def __init__(self) -> None:
        self.next_at = -math.inf

    def spend(self, seconds: float, now: float) -> None:
        slack_s = _SLACK_S * min(1, _FULL_SLACK_BELOW_S / seconds) if seconds else 0.0
        self.next_at = max(self.next_at, now - slack_s) + seconds


class DeclaredLimits:
    """The limits in a model config. A request's tokens are estimated first, and corrected from its reported usage."""

    def __init__(self, requests_per_minute: float | None, tokens_per_minute: float | None) -> None:
        self._request_s = 60 / (requests_per_minute or math.inf)
        self._token_s = 60 / (tokens_per_minute or math.inf)
        self._requests, self._tokens = Pacer(), Pacer()
        self._guessed = self._used = 0.0  # decaying sums over the answers
        self._last_tokens = 0.0

    @property
    def next_at(self) -> float:
        return max(self._requests.next_at, self._tokens.next_at)

    @property
    def interval_s(self) -> float:
        return max(self._request_s, self._last_tokens * self._token_s)

    def spend(self, guess: float, now: float) -> float:
        """Returns the tokens charged: the estimate, scaled by how far off recent estimates were."""
        self._last_tokens = guess * self._used / self._guessed if self._guessed else guess
        self._requests.spend(self._request_s, now)
        self._tokens.spend(self._last_tokens * self._token_s, now)
        return self._last_tokens

    def correct(self, guess: float, charged: float, used: int) -> None:
        self._tokens.next_at += (used - charged) * self._token_s
        self._guessed, self._used = 0.95 * self._guessed + guess, 0.95 * self._used + used


class InFlightLimitFinder:
    """Detects a cap on requests in flight, under which rejections come only when the most requests are in flight."""

    def __init__(self) -> None:
        self.cap: int | None = None
        self._evidence = 0  # such rejections in a row
        self._evidence_needed = 2  # doubled after each cap that proves false
        self._doubt = 0.0  # a decaying count of the rejections that the cap does not explain

    def suspect(self, others: int, peak: int, accepted: int) -> None:
        """Records a rejection while no cap is known.

        `others` were in flight with it. `peak` and `accepted` are the most in flight and the total since the last cut.
        """
        if others < max(1, min(peak - 1, 0.8 * peak)):  # our count runs a little ahead of the provider's
            self._evidence = 0
        elif accepted > min(others, 10) or not self._evidence:  # else the same requests are still in flight
            self._evidence += 1
        if self._evidence >= self._evidence_needed:
            self.cap, self._evidence, self._doubt = others, 0, 0.0

    def revise(self, others: int, allowed: int, beyond: float) -> None:
        """Records a rejection under the cap, `beyond` requests after the cap was raised to `allowed`."""
        # A true cap rejects nothing until it is raised, and then at once.
        self._doubt = 0.7 * self._doubt + (not 0 <= beyond < 10)
        self.cap = max(1, min(allowed - 1, others), int(0.8 * (self.cap or 0)))
        if self._doubt > 2:
            self.cap, self._evidence_needed = None, 2 * self._evidence_needed


class RandomRejections:
    """Recognises rejections that would have come at any rate, as from a provider that is short of capacity."""

    def __init__(self) -> None:
        self.count = 0
        self._share = 0.0  # of requests, once that has been shown
        self._ignorable = 1.0  # rejections that may be ignored now
        self._answered = False  # before the first answer, rejections are most likely due to the first burst
        self._best = 0.0  # the highest rate that the provider has sustained between two cuts
        self._accepted_between_cuts: list[int] = []  # for each cut since then

    def answered(self) -> None:
        earned = max(_RANDOM_SHARE, 3 * self._share) if self._answered else _MAX_IGNORED / 2
        self._ignorable, self._answered = min(self._ignorable + earned, _MAX_IGNORED), True

    def ignore(self, *, limited: bool) -> bool:
        """Records a rejection. True if it is put down to chance. `limited` says that a rate is in force."""
        if self._ignorable < 1 or (limited and not self._share):
            self._share = 0.0
            return False
        self._ignorable -= 1
        self.count += 1
        return True

    def rate_to_restore(self, accepted: int, span_s: float, pace: float) -> float | None:
        """Records a cut, and returns the best earlier rate if the throttle should go back to it.

        That is so when scattered rejections have gone on far below that rate, which shows that slowing down is no help.
        """
        if accepted < 3:
            return None
        if (rate := (accepted - math.sqrt(accepted)) / span_s) >= self._best:  # a short span may have been lucky
            self._best, self._accepted_between_cuts = rate, []
        self._accepted_between_cuts.append(accepted)
        if len(self._accepted_between_cuts) < 5 or pace >= 0.6 * self._best:
            return None
        best, self._best = self._best, 0.0
        self._share, self._ignorable = len(self._accepted_between_cuts) / sum(self._accepted_between_cuts), _MAX_IGNORED
        return best


@dataclass(frozen=True)
class SentRequest:
    """What `Throttle` knew when a request was sent."""

    at: float
    number: int
    others: int  # in flight
    peak: int  # the most that were in flight earlier, since the last cut


class Throttle:
    """Finds a provider's undisclosed limit from its rejections, and keeps just under it.

    A limit on requests or tokens per minute is met with a `rate`, and one on requests in flight with a `cap`: neither
    can do the other's work. A rejection causes a *cut*, which lowers the setting. It then climbs back, ever faster,
    until the next rejection.
    """

    def __init__(self, slowest_s: float) -> None:
        """`slowest_s` is the longest interval between requests that it will set."""
        self.random_rejections = RandomRejections()
        self._slowest_s = slowest_s
        self._pace, self._finder = Pacer(), InFlightLimitFinder()
        self._rate = math.inf  # requests a second, as measured at the last cut
        self._ramp: float = _RAMP[0]
        self._progress = 0.0  # of the climb since the last cut; 1 after `_ramp` requests
        self._recent: deque[float] = deque()  # when the latest requests were sent
        self._sent = self._sent_by_cut = self._peak = 0
        self._cut_at, self._began = -math.inf, math.inf
        self._accepted = self._span_s = 0.0  # decaying sums over the spans between cuts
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

    def send(self, others: int, now: float) -> SentRequest:
        if self._rate < math.inf:
            # While searching, a long interval counts for several requests, so that a burst of rejections is soon over.
            steps = max(min(1, (now - self._recent[-1]) * _MAX_RAMP_PER_S), 2 / self.rate / self._ramp)
            self._progress += steps / self._ramp
        if self._progress > 10:  # far past the limit, and no rejection
            self._restart(math.inf)
        self._pace.spend(1 / self.rate, now)
        self._recent.append(now)
        while len(self._recent) > 32 and self._recent[0] < now - 2:
            self._recent.popleft()
        self._sent, self._began = self._sent + 1, min(self._began, now)
        sent = SentRequest(now, self._sent, others, self._peak)
        self._peak = max(self._peak, others + 1)
        return sent

    def rejected(self, sent: SentRequest, others: int, hint_s: float, now: float) -> None:
        """Records a rejection, with the `others` still in flight and the provider's Retry-After hint."""
        if self.random_rejections.ignore(limited=self._rate < math.inf):
            hint_s = hint_s if self.random_rejections.count == 1 or hint_s > _OWN_HINT_S else 0.0
        elif sent.number == self._sent_by_cut + 1 and self.rate < math.inf:
            # Nothing was accepted since the cut, as in a spent window: waiting helps, and a slower pace does not.
            self._sent_by_cut = self._sent
            hint_s = max(hint_s, min((now - self._cut_at) / 4, self._slowest_s))
        elif sent.number > self._sent_by_cut:
            self._cut(sent, others, now)
            # Long enough for the other rejections on their way to arrive, and for the provider to save up a little.
            rest_s = min((3 if self._bursts else 1) / self.rate, self._slowest_s)
            hint_s = max(hint_s, min(now - sent.at, 1.0), sent.at + rest_s - now)
        elif self._finder.cap:  # sent before the cut: the same excess, but more of it
            self._finder.cap = max(1, self._finder.cap - (others < self._finder.cap))
        elif self._opening_s and self._rate < math.inf:
            self._rate = max(self._rate - 1 / self._opening_s, 1 / self._opening_s, 1 / self._slowest_s)
            hint_s = max(hint_s, min(now - sent.at, 1.0))
        self._pace.next_at = max(self._pace.next_at, now + hint_s)

    def _cut(self, sent: SentRequest, others: int, now: float) -> None:
        accepted, span_s = sent.number - self._sent_by_cut - 1, max(sent.at - self._cut_at, 1e-3)
        if self._rate == math.inf:  # all that were sent lately, less each rejection as it comes
            self._opening_s = max(1.0, now - self._recent[0])
            rate, accepted = max(1, len(self._recent) - 2) / self._opening_s, 0
        else:
            self._opening_s, rate = 0.0, self._measure(accepted, span_s)
        if self._finder.cap:
            self._finder.revise(max(sent.others, others), int(self.cap), (self._progress - 1) * self._ramp)
        else:
            self._rate = max(rate, 1 / self._slowest_s)
            self._finder.suspect(sent.others, sent.peak, accepted)
        self._ramp = min(max(2 * self._accepted, _RAMP[0]), 3 * self._ramp, _RAMP[1])
        self._progress, self._peak, self._sent_by_cut, self._cut_at = 0.0, 0, self._sent, sent.at
        if earlier := self.random_rejections.rate_to_restore(accepted, span_s, self._rate):
            self._restart(earlier)

    def _measure(self, accepted: int, span_s: float) -> float:
        """Estimates the provider's rate from what it accepted between rejections, when its allowance was used up."""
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
        self._rate, self._ramp = rate, _RAMP[0]
        self._progress = self._accepted = self._span_s = 0.0
        self._finder = InFlightLimitFinder()


@dataclass(frozen=True)
class LatencyProbe:
    """What `LatencyLimiter` knew when a request was sent."""

    at: float
    load: int  # requests in flight, with this one
    answers: int  # received before it was sent
    round: int
    sampled: bool


class LatencyLimiter:
    """Limits the requests in flight at a server that queues them, so that long answers do not time out.

    Nothing is limited until answers take half the timeout. Then fewer are sent at once, but only for as long as that
    makes them quicker: for a provider that is merely slow, the limit is lifted again. Latency is sampled in rounds.
    """

    def __init__(self, timeout_s: float) -> None:
        self.limit = math.inf
        self._timeout_s = timeout_s
        self._answers = self._streak = self._round = self._cut_round = 0
        self._queues = True  # whether latency follows load; presumed until tried
        self._reference: tuple[float, float] | None = None  # a load, and the typical latency under it
        self._sample: list[tuple[int, float]] = []  # load and latency, of this round's first requests
        self._size = self._unsent = _SAMPLE_SIZE
        self._longest_s = _INSTANT_S

    def send(self, load: int, now: float) -> LatencyProbe:
        # The sample is the first sent, since the first answered would be the quickest.
        self._unsent -= 1
        return LatencyProbe(now, load, self._answers, self._round, self._unsent >= 0)

    def dropped(self, probe: LatencyProbe) -> None:
        """The request ended in a way that says nothing about latency, so another replaces it in the sample."""
        if probe.sampled and probe.round == self._round:
            self._unsent = max(0, self._unsent) + 1

    def ended(self, probe: LatencyProbe, load: int, now: float, *, timed_out: bool) -> None:
        self._answers += not timed_out
        self._streak = self._streak + 1 if timed_out else 0
        if probe.round < self._cut_round:
            return
        self._longest_s = max(self._longest_s, now - probe.at)
        if self._streak >= _TIMEOUT_STREAK:
            # By Little's law, what was answered within one timeout is the load at which a request takes that long.
            self._cut(min(self.limit, max(probe.load / 32, (self._answers - probe.answers) / 4)))
            self._queues, self._reference = True, None
            self._begin_round()
        elif probe.sampled and probe.round == self._round:
            self._sample.append((max(probe.load, load), max(now - probe.at, _INSTANT_S)))
            if len(self._sample) >= 0.9 * self._size:  # a hung request or two do not hold up the round
                self._adjust_limit()
                self._begin_round()

    def _adjust_limit(self) -> None:
        load = fmean(load for load, _ in self._sample)
        typical_s = math.exp(fmean(math.log(seconds) for _, seconds in self._sample))
        self._compare(load, typical_s)
        spare = self._timeout_s * max(_BRIEF / typical_s, _AIM / self._longest_s)  # answers could be this much slower
        if not self._queues:
            self.limit = max(self.limit, load / _CUT_FACTOR + 1)
        elif spare < 1 and self._longest_s > _LATE * self._timeout_s:
            self._cut(min(self.limit, load) * _CUT_FACTOR)
        if spare > 1:
            self.limit = max(self.limit, load * min(spare, 4))

    def _compare(self, load: float, typical_s: float) -> None:
        """Decides whether latency follows load, by comparing this round with an earlier one."""
        if self._reference:
            heavier, slower = math.log(load / self._reference[0]), math.log(typical_s / self._reference[1])
            if abs(heavier) > 0.3:
                self._queues = slower / heavier > 0.5  # 1 for a full server, 0 for one with room
            elif slower > 0.5:
                self._queues = True
            elif not self._queues:
                return
        self._reference = load, typical_s

    def _cut(self, limit: float) -> None:
        self.limit, self._cut_round, self._streak = max(1.0, limit), self._round + 1, 0

    def _begin_round(self) -> None:
        self._round += 1
        self._size = self._unsent = int(min(_SAMPLE_SIZE, 4 * self.limit))
        self._sample, self._longest_s = [], _INSTANT_S


class BatchQueueLimit:
    """Finds how many requests a provider's batch queue accepts.

    No account discloses its limit on queued tokens, and a batch that exceeds it is rejected whole, at no cost.
    """

    def __init__(self) -> None:
        self._most = math.inf
        self._one_at_a_time = False

    def room(self, waiting: int, pending: int) -> int:
        """How many of the waiting requests the next batch may hold, beside `pending` batches."""
        return 0 if self._one_at_a_time and pending else int(min(waiting, self._most))

    def rejected(self, requests: int, pending: int) -> None:
        """From now on batches go one at a time. One that was rejected with none `pending` was too large."""
        self._one_at_a_time = True
        if not pending:
            self._most = max(1, requests // 2)

    def succeeded(self) -> None:
        """Raises the limit after a success, since the queue may only have been full of other runs' batches."""
        self._most += 1 + self._most / 4
