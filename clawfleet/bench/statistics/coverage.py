"""How often the intervals hold the true rate, when scenes are drawn afresh."""

from typing import Any

import numpy as np

from clawfleet.analysis.intervals import difference_interval, rate_interval
from clawfleet.bench.report import table

LAYOUTS = {
    "41 scenes of 30": [30] * 41,
    "5 scenes of 20": [20] * 5,
    "2 scenes of 20": [20] * 2,
    "scenes of 60, 20, 10, 5, 3, 2": [60, 20, 10, 5, 3, 2],
}
RATES = (0.01, 0.05, 0.2, 0.5)
CORRELATIONS = (0.01, 0.1, 0.3)  # between two episodes of a scene


def coverage(sizes: list[int], rate: float, correlation: float, trials: int, seed: int) -> dict[str, float]:
    """In percent. The difference is from a model of half the rate, which finds other scenes hard."""
    rng, scenes = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    weight, truth = 1 / correlation - 1, 100 * rate
    rows = []
    for _ in range(trials):
        own, other = (
            1.0 * (rng.random(len(scenes)) < rng.beta(p * weight, (1 - p) * weight, len(sizes))[scenes])
            for p in (rate, rate / 2)
        )
        found, difference = rate_interval(own, scenes), difference_interval(own - other, scenes)
        binomial = rate_interval(own, np.zeros(len(scenes)))
        rows.append(
            (
                100 * (found.low <= truth <= found.high),
                100 * (difference.low <= truth / 2 <= difference.high),
                100 * (binomial.low <= truth <= binomial.high),
                found.high - found.low,
            )
        )
    return dict(zip(("rate", "difference", "binomial", "width"), np.mean(rows, axis=0).tolist(), strict=True))


def measure(trials: int, seed: int) -> dict[str, Any]:
    cases = [
        {"layout": layout, "true_rate": 100 * rate, "correlation": correlation}
        | coverage(sizes, rate, correlation, trials, seed)
        for layout, sizes in LAYOUTS.items()
        for correlation in CORRELATIONS
        for rate in RATES
    ]
    return {"trials": trials, "seed": seed, "cases": cases}


def describe(result: dict[str, Any]) -> str:
    rows = [["layout", "correlation", "rate", "difference", "ignoring scenes", "width at 20%"]]
    for layout in LAYOUTS:
        for correlation in CORRELATIONS:
            cases = [case for case in result["cases"] if (case["layout"], case["correlation"]) == (layout, correlation)]
            lowest = [f"{min(case[key] for case in cases):.1f}" for key in ("rate", "difference", "binomial")]
            rows.append([layout, str(correlation), *lowest, f"{cases[RATES.index(0.2)]['width']:.1f}"])
    rates = ", ".join(f"{rate:.0%}" for rate in RATES)
    return f"Coverage in %, the lowest at true rates of {rates}; {result['trials']} trials each\n\n{table(rows)}"
