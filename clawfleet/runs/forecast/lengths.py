"""How many steps are still to be played. An unfinished episode tells that it has not stopped so far."""

from collections.abc import Sequence

import numpy as np

# Of the logarithm of the hazard of a Stop at each step. Table 2's nine models average 38 to 93 steps in 100.
_PAPER_MEAN, _PAPER_SD = -5.15, 0.85
_UNVERIFIED = 1.25  # added to the mean: without the verifier, Table 3's episodes take 47.5 steps instead of 78.5
_NEVER = 0.08  # the chance of a model that never stops
_BANDS = (3, 10, 25, 50, 100)  # the steps at which the hazard may change
_LIKENESS = 2.0  # the shape of the gamma distribution of a band's hazard about the run's


def stop_chances(
    lengths: np.ndarray, stopped: np.ndarray, max_steps: int, verifier: bool, draws: int, rng: np.random.Generator
) -> np.ndarray:
    """(draws, max_steps), from the posterior. `lengths` are steps so far; `stopped` marks those that end in Stop."""
    band = np.searchsorted(_BANDS, np.arange(max_steps), side="right")
    bands = len(_BANDS) + 1
    played = np.bincount(band, (lengths[:, None] > np.arange(max_steps)).sum(axis=0), bands)
    stops = np.bincount(band[lengths[stopped] - 1], minlength=bands)

    grid = np.linspace(-12, 2, 400)
    # A heavy tail, so that a pilot unlike any of the paper's models is believed.
    prior = (1 + ((grid - _PAPER_MEAN - _UNVERIFIED * (not verifier)) / _PAPER_SD) ** 2 / 7) ** -4
    prior[0] = prior.sum() * _NEVER / (1 - _NEVER)
    rate, shape = _LIKENESS / np.exp(grid)[:, None], _LIKENESS + stops
    fit = np.log(prior) + (_LIKENESS * np.log(rate) - shape * np.log(rate + played)).sum(axis=1)
    weights = np.exp(fit - fit.max())
    hazards = rng.gamma(shape, 1 / (rng.choice(rate, draws, p=weights / weights.sum()) + played))
    return -np.expm1(-hazards)[:, band]


def still_playing(next_steps: Sequence[int], chances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(draws, max_steps): how many episodes will play each step, given the step that each unfinished one plays next."""
    joining = np.bincount(np.array(next_steps, int), minlength=chances.shape[1])
    playing, going_on = np.zeros(chances.shape, int), np.zeros(len(chances), int)
    for step, chance in enumerate(chances.T):
        playing[:, step] = going_on + joining[step]
        going_on = rng.binomial(playing[:, step], 1 - chance)
    return playing
