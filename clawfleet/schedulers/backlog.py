"""Keeps the queue of a server that never refuses from pushing long answers past their deadline.

Nothing is limited until answers take half the deadline. Then fewer are sent at once, but only for as long as that makes
them quicker: a provider that is merely slow gets its requests back.
"""

import math
from dataclasses import dataclass
from statistics import fmean

_LATE = 0.5  # of the deadline, as are the next two
_AIM = 0.4  # for the longest answer
_BRIEF = 0.05  # a typical answer this quick has waited too little to matter
_STEP = 0.6
_SAMPLE = 32  # requests
_STREAK = 4  # timeouts in a row
_INSTANT_S = 1e-6  # in place of no time at all


@dataclass(frozen=True)
class Place:
    at: float
    load: int  # requests in flight, with this one
    answers: int  # until then
    round: int
    sampled: bool


class Backlog:
    def __init__(self, timeout_s: float) -> None:
        self.limit = math.inf
        self._timeout_s = timeout_s
        self._answers = self._streak = self._round = self._cut_round = 0
        self._queues = True  # whether latency follows load; presumed until tried
        self._reference: tuple[float, float] | None = None  # a load, and the typical latency under it
        self._sample: list[tuple[int, float]] = []  # load and latency, of this round's first requests
        self._size = self._unsent = _SAMPLE
        self._longest_s = _INSTANT_S

    def send(self, load: int, now: float) -> Place:
        # The sample is the first sent, since the first answered would be the quickest.
        self._unsent -= 1
        return Place(now, load, self._answers, self._round, self._unsent >= 0)

    def dropped(self, place: Place) -> None:
        """It ended in a way that says nothing of latency, so another takes its place in the sample."""
        if place.sampled and place.round == self._round:
            self._unsent = max(0, self._unsent) + 1

    def ended(self, place: Place, load: int, now: float, *, timed_out: bool) -> None:
        self._answers += not timed_out
        self._streak = self._streak + 1 if timed_out else 0
        if place.round < self._cut_round:
            return
        self._longest_s = max(self._longest_s, now - place.at)
        if self._streak >= _STREAK:
            # By Little's law, what was answered within one deadline is the load at which a request takes that long.
            self._cut(min(self.limit, max(place.load / 32, (self._answers - place.answers) / 4)))
            self._queues, self._reference = True, None
            self._begin_round()
        elif place.sampled and place.round == self._round:
            self._sample.append((max(place.load, load), max(now - place.at, _INSTANT_S)))
            if len(self._sample) >= 0.9 * self._size:  # a hung request or two do not hold up the verdict
                self._judge()
                self._begin_round()

    def _judge(self) -> None:
        load = fmean(load for load, _ in self._sample)
        typical_s = math.exp(fmean(math.log(seconds) for _, seconds in self._sample))
        self._compare(load, typical_s)
        spare = self._timeout_s * max(_BRIEF / typical_s, _AIM / self._longest_s)  # answers could be this much slower
        if not self._queues:
            self.limit = max(self.limit, load / _STEP + 1)
        elif spare < 1 and self._longest_s > _LATE * self._timeout_s:
            self._cut(min(self.limit, load) * _STEP)
        if spare > 1:
            self.limit = max(self.limit, load * min(spare, 4))

    def _compare(self, load: float, typical_s: float) -> None:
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
        self._size = self._unsent = int(min(_SAMPLE, 4 * self.limit))
        self._sample, self._longest_s = [], _INSTANT_S
