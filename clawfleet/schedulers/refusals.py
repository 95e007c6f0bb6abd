"""Two causes of refusals that a slower pace does not cure: a cap on requests in flight, and chance."""

import math

_STRAY_SHARE = 0.02  # of requests: too few to be worth a limit
_SPARE = 6.0  # refusals close together that may still be strays


class CapFinder:
    """Under a cap, refusals come when the most requests are in flight, and at no other time."""

    def __init__(self) -> None:
        self.cap: int | None = None
        self._signs = 0  # such refusals in a row
        self._proof = 2  # how many it takes; more after each mistake
        self._doubts = 0.0

    def suspect(self, others: int, peak: int, accepted: int) -> None:
        """Told of a refusal under a pace: the others in flight, and their peak and count since the last cut."""
        if others < max(1, min(peak - 1, 0.8 * peak)):  # our count runs a little ahead of the provider's
            self._signs = 0
        elif accepted > min(others, 10) or not self._signs:  # else the same requests are still in flight
            self._signs += 1
        if self._signs >= self._proof:
            self.cap, self._signs, self._doubts = others, 0, 0.0

    def revise(self, others: int, allowed: int, beyond: float) -> None:
        """Told of a refusal under the cap, `beyond` requests after it was raised to `allowed`."""
        # A true cap refuses nothing until it is raised, and then at once.
        self._doubts = 0.7 * self._doubts + (not 0 <= beyond < 10)
        self.cap = max(1, min(allowed - 1, others), int(0.8 * (self.cap or 0)))
        if self._doubts > 2:
            self.cap, self._proof = None, 2 * self._proof


class Strays:
    """Refusals that would have come at any pace, as from a provider that is short of capacity."""

    def __init__(self) -> None:
        self.count = 0
        self._share = 0.0  # of requests, once that has been shown
        self._spare = 1.0  # refusals that may be overlooked now
        self._answered = False  # until then, refusals are most likely the first burst's
        self._best = 0.0  # the highest rate that the provider has kept up between two cuts
        self._spells: list[int] = []  # requests accepted between the cuts since then

    def answered(self) -> None:
        earned = max(_STRAY_SHARE, 3 * self._share) if self._answered else _SPARE / 2
        self._spare, self._answered = min(self._spare + earned, _SPARE), True

    def overlook(self, *, limited: bool) -> bool:
        if self._spare < 1 or (limited and not self._share):
            self._share = 0.0
            return False
        self._spare -= 1
        self.count += 1
        return True

    def explain(self, accepted: int, span_s: float, pace: float) -> float | None:
        """Told of each cut. If scattered refusals have gone on far below the best rate, gives that to go back to."""
        if accepted < 3:
            return None
        if (rate := (accepted - math.sqrt(accepted)) / span_s) >= self._best:  # a short spell may have been lucky
            self._best, self._spells = rate, []
        self._spells.append(accepted)
        if len(self._spells) < 5 or pace >= 0.6 * self._best:
            return None
        best, self._best = self._best, 0.0
        self._share, self._spare = len(self._spells) / sum(self._spells), _SPARE
        return best
