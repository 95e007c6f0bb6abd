"""Intervals for a mean over episodes that come in scenes, and so are less than independent.

Each is a textbook interval at an effective sample size, as in Korn and Graubard (1998).

Evidence that may be looked at after every episode, for draws without replacement from a finite split.

Both are test martingales of Waudby-Smith and Ramdas (2020, 2024): under a true hypothesis, the chance that one ever
reaches 1 / alpha is at most alpha.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, gammaln, ndtri, stdtrit

ALPHA = 0.05
# Few scenes, or few with a success, can hide how alike a scene's episodes are. So this correlation is presumed,
# and the presumption fades as scenes speak against it: by half for _PRESUMED_SCENES of them.
_PRESUMED_CORRELATION, _PRESUMED_SCENES = 0.2, 3


class Interval(NamedTuple):
    """In percent, or for a mean in its own unit. With one scene, it speaks for that scene alone."""

    estimate: float
    low: float
    high: float
    episodes: int
    scenes: int


def rate_interval(values: ArrayLike, scenes: ArrayLike, alpha: float = ALPHA) -> Interval:
    """Clopper and Pearson's, for values from 0 to 1."""
    x, scene = np.asarray(values, float), np.unique(scenes, return_inverse=True)[1]
    mean = math.fsum(x) / len(x)
    telling = min(len(set(scene[x > 0])), len(set(scene[x < 1])))
    # Shares of steps vary less than successes do. The added 1 withholds that credit while nearly all are 0.
    dispersion = (len(x) * x.var() + 1) / (len(x) * mean * (1 - mean) + 1)
    size = _effective_size(x, scene, telling, alpha) / dispersion
    hits, misses = size * mean, size * (1 - mean)
    low = betaincinv(hits, misses + 1, alpha / 2) if hits else 0
    high = betaincinv(hits + 1, misses, 1 - alpha / 2) if misses else 1
    return _in_percent(mean, low, high, scene)


def difference_interval(values: ArrayLike, scenes: ArrayLike, alpha: float = ALPHA) -> Interval:
    """Bonett and Price's, for paired differences from -1 to 1. Runs that always agree still get some width."""
    x, scene = np.asarray(values, float), np.unique(scenes, return_inverse=True)[1]
    mean, z = math.fsum(x) / len(x), -ndtri(alpha / 2)
    size = _effective_size(x, scene, len(set(scene[x != 0])), alpha)
    padded = size + z**2 / 2  # with imagined episodes, half won and half lost: one of each at 95%
    centre = size * mean / padded
    half = z * math.sqrt(((size * np.mean(x**2) + z**2 / 2) / padded - centre**2) / padded)
    return _in_percent(mean, max(-1, min(mean, centre - half)), min(1, max(mean, centre + half)), scene)


def mean_interval(values: ArrayLike, alpha: float = ALPHA) -> Interval:
    """Student's, for independent values of any size. One value gives no bound."""
    x = np.asarray(values, float)
    mean = math.fsum(x) / len(x)
    half = -stdtrit(len(x) - 1, alpha / 2) * x.std(ddof=1) / math.sqrt(len(x)) if len(x) > 1 else math.inf
    estimate, low, high = (round(float(value), 6) for value in (mean, mean - half, mean + half))
    return Interval(estimate, low, high, len(x), len(x))


def _effective_size(x: np.ndarray, scene: np.ndarray, telling: int, alpha: float) -> float:
    """How many independent episodes these are worth: no more than there are, and no fewer than one a scene."""
    shares = np.bincount(scene) / len(x)
    if len(shares) == 1:
        return len(x)
    scenes = 1 / np.sum(shares**2)  # fewer than there are, if they differ in size
    correlation = _PRESUMED_CORRELATION * _PRESUMED_SCENES / (_PRESUMED_SCENES + telling)
    presumed = 1 + correlation * (len(x) / scenes - 1)
    # Bell and McCaffrey's variance, over that of independent episodes; Student's t pays for having estimated it.
    between = np.sum(np.bincount(scene, x - x.mean()) ** 2 / (1 - shares))
    measured = between / (len(x) * x.var()) if np.ptp(x) else 0
    measured *= (stdtrit(max(scenes - 1, 1), alpha / 2) / ndtri(alpha / 2)) ** 2
    return max(scenes, len(x) / max(presumed, measured))


def _in_percent(mean: float, low: float, high: float, scene: np.ndarray) -> Interval:
    estimate, low, high = (round(100 * float(value), 6) for value in (mean, low, high))
    return Interval(estimate, low, high, len(scene), int(scene.max()) + 1)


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


class LeadTest:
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


ONE_SCENE = "^ From one scene: it says nothing of how the rate would vary between scenes."
