"""Confidence intervals for scores, and the sequential tests that early stopping uses.

The episodes of one scene are alike, so they are worth fewer independent ones. Each interval is therefore a textbook
interval at an effective sample size, as in Korn and Graubard (1998).

The sequential tests are test martingales of Waudby-Smith and Ramdas (2020, 2024), for draws without replacement from
a finite split. If the hypothesis is true, the chance that one ever reaches 1 / alpha is at most alpha, so it may be
checked after every episode.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, gammaln, ndtri, stdtrit

ALPHA = 0.05
# With few scenes, or few that have a success, the data cannot show how alike a scene's episodes are. So this
# correlation is presumed. It shrinks as informative scenes add up, and is halved by _PRESUMED_SCENES of them.
_PRESUMED_CORRELATION, _PRESUMED_SCENES = 0.2, 3
_STAKES = (0.05, 0.1, 0.2, 0.4, 0.8)  # the fractions of its capital that `LeadTest` bets; large ones suit a large lead
_MAX_LOG_MARGIN = 5  # a ratio that is known only to within a factor of e to this power is given no bounds
ONE_SCENE = "^ From one scene: it says nothing of how the rate would vary between scenes."


class Interval(NamedTuple):
    """An estimate with its bounds: in percent, or for a mean in its own unit."""

    estimate: float
    low: float
    high: float
    episodes: int
    scenes: int  # with one, the interval holds for that scene alone

    def bounds_text(self, dash: str, decimals: int = 1) -> str:
        """The two bounds, marked for the `ONE_SCENE` footnote if it applies."""
        return f"{self.low:.{decimals}f}{dash}{self.high:.{decimals}f}{'^' if self.scenes == 1 else ''}"

    def as_json(self) -> dict[str, Any]:
        """Infinite bounds become None, since JSON has no infinity."""
        return self._asdict() | ({} if math.isfinite(self.high) else {"low": None, "high": None})


def rate_interval(values: ArrayLike, scenes: ArrayLike, alpha: float = ALPHA) -> Interval:
    """The Clopper-Pearson interval, for values from 0 to 1."""
    x, scene = np.asarray(values, float), np.unique(scenes, return_inverse=True)[1]
    mean = math.fsum(x) / len(x)
    informative = min(len(set(scene[x > 0])), len(set(scene[x < 1])))
    # Fractions vary less than flags do, which narrows the interval. The added 1 prevents that while nearly all are 0.
    dispersion = (len(x) * x.var() + 1) / (len(x) * mean * (1 - mean) + 1)
    size = _effective_size(x, scene, informative, alpha) / dispersion
    hits, misses = size * mean, size * (1 - mean)
    low = betaincinv(hits, misses + 1, alpha / 2) if hits else 0
    high = betaincinv(hits + 1, misses, 1 - alpha / 2) if misses else 1
    return _in_percent(mean, low, high, scene)


def difference_interval(values: ArrayLike, scenes: ArrayLike, alpha: float = ALPHA) -> Interval:
    """The Bonett-Price interval, for paired differences from -1 to 1. It has some width even if all are 0."""
    x, scene = np.asarray(values, float), np.unique(scenes, return_inverse=True)[1]
    mean, z = math.fsum(x) / len(x), -ndtri(alpha / 2)
    size = _effective_size(x, scene, len(set(scene[x != 0])), alpha)
    padded = size + z**2 / 2  # adds pseudo-episodes, half won and half lost: one of each at 95%
    centre = size * mean / padded
    half = z * math.sqrt(((size * np.mean(x**2) + z**2 / 2) / padded - centre**2) / padded)
    return _in_percent(mean, max(-1, min(mean, centre - half)), min(1, max(mean, centre + half)), scene)


def mean_interval(values: ArrayLike, alpha: float = ALPHA) -> Interval:
    """Student's t interval, for independent values of any size. With one value it is infinite."""
    x = np.asarray(values, float)
    mean = math.fsum(x) / len(x)
    half = -stdtrit(len(x) - 1, alpha / 2) * x.std(ddof=1) / math.sqrt(len(x)) if len(x) > 1 else math.inf
    estimate, low, high = (round(float(value), 6) for value in (mean, mean - half, mean + half))
    return Interval(estimate, low, high, len(x), len(x))


def ratio_interval(values: ArrayLike, weights: ArrayLike, scenes: ArrayLike, alpha: float = ALPHA) -> Interval:
    """For the sum of `values` over the sum of `weights`, such as tokens per step. None of them may be negative.

    It is Student's t interval, clustered by scene. Such amounts are skewed, so it is taken on a logarithmic scale.
    """
    (ratio, errors), counted = _linearised(values, weights), np.asarray(weights) > 0
    scene = np.unique(np.asarray(scenes)[counted], return_inverse=True)[1]
    half = _clustered_margin(errors[counted], scene, alpha)
    if half > _MAX_LOG_MARGIN * ratio:
        return _rounded(ratio, 0, math.inf, scene)
    return _rounded(ratio, ratio * math.exp(-half / ratio), ratio * math.exp(half / ratio), scene)


def ratio_difference_interval(own: ArrayLike, other: ArrayLike, scenes: ArrayLike, alpha: float = ALPHA) -> Interval:
    """For one such ratio minus another. `own` and `other` have a (value, weight) for each of the same episodes."""
    (a, a_errors), (b, b_errors) = (_linearised(*np.transpose(pairs)) for pairs in (own, other))
    counted = np.array([own, other])[..., 1] > 0
    either = counted.any(axis=0)
    scene = np.unique(np.asarray(scenes)[either], return_inverse=True)[1]
    half = _clustered_margin((a_errors - b_errors)[either], scene, alpha) if counted.sum(axis=1).min() > 1 else math.inf
    return _rounded(a - b, a - b - half, a - b + half, scene)


def _linearised(values: ArrayLike, weights: ArrayLike) -> tuple[float, np.ndarray]:
    """A ratio of sums, and each episode's share of its error (the delta method)."""
    x, w = np.asarray(values, float), np.asarray(weights, float)
    ratio = math.fsum(x) / math.fsum(w)
    return ratio, (x - ratio * w) / w.sum()


def _clustered_margin(errors: np.ndarray, scene: np.ndarray, alpha: float) -> float:
    """Half an interval's width, which is never less than for independent episodes.

    It is infinite if the episodes do not vary, since they then show nothing of how much others would.
    """
    count = len(errors)
    if count == 1 or np.allclose(errors, 0, atol=1e-12):
        return math.inf
    half = -stdtrit(count - 1, alpha / 2) * math.sqrt(np.sum(errors**2) * count / (count - 1))
    if len(shares := np.bincount(scene) / count) > 1:
        between = np.sum(np.bincount(scene, errors) ** 2 / (1 - shares))  # Bell and McCaffrey's variance
        half = max(half, -stdtrit(max(1 / np.sum(shares**2) - 1, 1), alpha / 2) * math.sqrt(between))
    return float(half)


def _effective_size(x: np.ndarray, scene: np.ndarray, informative: int, alpha: float) -> float:
    """The effective sample size, which lies between the number of scenes and the number of episodes."""
    shares = np.bincount(scene) / len(x)
    if len(shares) == 1:
        return len(x)
    scenes = 1 / np.sum(shares**2)  # the effective number, which is lower if the scenes differ in size
    correlation = _PRESUMED_CORRELATION * _PRESUMED_SCENES / (_PRESUMED_SCENES + informative)
    presumed = 1 + correlation * (len(x) / scenes - 1)
    # Bell and McCaffrey's variance, over that of independent episodes; Student's t allows for its being estimated.
    between = np.sum(np.bincount(scene, x - x.mean()) ** 2 / (1 - shares))
    measured = between / (len(x) * x.var()) if np.ptp(x) else 0
    measured *= (stdtrit(max(scenes - 1, 1), alpha / 2) / ndtri(alpha / 2)) ** 2
    return max(scenes, len(x) / max(presumed, measured))


def _in_percent(mean: float, low: float, high: float, scene: np.ndarray) -> Interval:
    return _rounded(100 * mean, 100 * low, 100 * high, scene)


def _rounded(estimate: float, low: float, high: float, scene: np.ndarray) -> Interval:
    estimate, low, high = (round(float(value), 6) for value in (estimate, low, high))
    return Interval(estimate, low, high, len(scene), int(scene.max()) + 1)


# Sequential tests


def rate_bounds(hits: int, seen: int, size: int, alpha: float) -> tuple[float, float]:
    """Bounds in percent on the rate over all `size` episodes, after `hits` successes in the first `seen`."""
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
    """A betting test of the hypothesis "this model has no more successes in the whole split than that one"."""

    def __init__(self, size: int) -> None:
        self._left, self._ahead = size, 0
        self._capital = [1 / len(_STAKES)] * len(_STAKES)

    def add(self, difference: int) -> float:
        """Returns the evidence so far. `difference` is 1 if only this model succeeded, and -1 if only that one did."""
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
