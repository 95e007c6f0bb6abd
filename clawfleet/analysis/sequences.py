"""Evidence that may be looked at after every episode, for draws without replacement from a finite split.

Both are test martingales of Waudby-Smith and Ramdas (2020, 2024): under a true hypothesis, the chance that one ever
reaches 1 / alpha is at most alpha.
"""

import math
from functools import cache

import numpy as np
from scipy.special import gammaln

_STAKES = (0.05, 0.1, 0.2, 0.4, 0.8)  # shares of the capital; the larger a lead, the larger the stake that suits it


def rate_bounds(hits: int, seen: int, size: int, alpha: float) -> tuple[float, float]:
    """In percent, for the rate over all `size` episodes."""
    factorial, left = _log_factorials(size), size - seen
    more = np.arange(left + 1)  # successes yet to come

    def ways(n: np.ndarray | int, k: int) -> np.ndarray:
        return factorial[n] - factorial[k] - factorial[n - k]

    likelihood = ways(hits + more, hits) + ways(size - hits - more, seen - hits) - ways(size, seen)
    # Under a uniform prior on the total, each count of hits has the chance 1 / (seen + 1).
    kept = np.flatnonzero(likelihood > math.log(alpha / (seen + 1)))
    return 100 * (hits + int(kept[0])) / size, 100 * (hits + int(kept[-1])) / size


@cache
def _log_factorials(size: int) -> np.ndarray:
    return gammaln(np.arange(size + 1) + 1)


class Lead:
    """Bets, episode by episode, against "this model has no more successes in the whole split than that one"."""

    def __init__(self, size: int) -> None:
        self._left, self._ahead = size, 0
        self._capital = [1 / len(_STAKES)] * len(_STAKES)

    def add(self, difference: int) -> float:
        """The evidence so far. `difference` is 1 if only this model succeeded, and -1 if only that one did."""
        fair = 1 - self._ahead / self._left  # the most that 1 + difference can average, if the lead is to be undone
        self._left -= 1
        self._ahead += difference
        if self._ahead > self._left:
            return math.inf
        payoff = (1 + difference) / fair if fair > 0 else 1
        self._capital = [
            held * (1 - stake + stake * payoff) for held, stake in zip(self._capital, _STAKES, strict=True)
        ]
        return sum(self._capital)
