"""Simulations that check our statistics.

`bench intervals` measures how often the intervals hold the true rate, when scenes are drawn afresh. `bench stopping`
measures whether early stopping keeps its error rate, and what it saves, for synthetic models with the scores and
costs of the paper's Table 2.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq

from clawfleet.analysis.base import Verdict
from clawfleet.analysis.early_stopping import EarlyStop, EarlyStopper, screening_order
from clawfleet.analysis.humanclaw import PAPER_SCORES
from clawfleet.analysis.statistics import difference_interval, rate_interval
from clawfleet.bench.report import table
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.tasks.split import builtin_episodes

LAYOUTS = {
    "41 scenes of 30": [30] * 41,
    "5 scenes of 20": [20] * 5,
    "2 scenes of 20": [20] * 2,
    "scenes of 60, 20, 10, 5, 3, 2": [60, 20, 10, 5, 3, 2],
}
RATES = (0.01, 0.05, 0.2, 0.5)
CORRELATIONS = (0.01, 0.1, 0.3)  # between two episodes of a scene


def interval_coverage(sizes: list[int], rate: float, correlation: float, trials: int, seed: int) -> dict[str, float]:
    """Coverage in percent. The paired difference is from a model of half the rate, which finds other scenes hard."""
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
        checks = (found, truth), (difference, truth / 2), (binomial, truth)
        covered = [100 * (interval.low <= value <= interval.high) for interval, value in checks]
        rows.append([*covered, found.high - found.low])
    return dict(zip(("rate", "difference", "binomial", "width"), np.mean(rows, axis=0).tolist(), strict=True))


def measure_intervals(trials: int, seed: int) -> dict[str, Any]:
    cases = [
        {"layout": layout, "true_rate": 100 * rate, "correlation": correlation}
        | interval_coverage(sizes, rate, correlation, trials, seed)
        for layout, sizes in LAYOUTS.items()
        for correlation in CORRELATIONS
        for rate in RATES
    ]
    return {"trials": trials, "seed": seed, "cases": cases}


def describe_intervals(result: dict[str, Any]) -> str:
    rows = [["layout", "correlation", "rate", "difference", "ignoring scenes", "width at 20%"]]
    for layout in LAYOUTS:
        for correlation in CORRELATIONS:
            cases = [case for case in result["cases"] if (case["layout"], case["correlation"]) == (layout, correlation)]
            lowest = [f"{min(case[key] for case in cases):.1f}" for key in ("rate", "difference", "binomial")]
            rows.append([layout, str(correlation), *lowest, f"{cases[RATES.index(0.2)]['width']:.1f}"])
    rates = ", ".join(f"{rate:.0%}" for rate in RATES)
    return f"Coverage in %, the lowest at true rates of {rates}; {result['trials']} trials each\n\n{table(rows)}"


class PaperRow(NamedTuple):
    nav_percent: float
    steps: float  # of an episode
    tokens: int  # of a step, in and out


TABLE_2 = {
    model: PaperRow(row["NavSR@20cm"], row["Steps"], int(row["Input tokens/step"] + row["Output tokens/step"]))
    for model, row in PAPER_SCORES.items()
}
_MAX_STEPS = 100


@dataclass(frozen=True)
class SyntheticModel:
    success: list[bool]  # in screening order
    steps: list[int]
    tokens: int
    step_s: float

    @property
    def percent(self) -> float:
        return 100 * sum(self.success) / len(self.success)


def draw_models(
    rows: dict[str, PaperRow], order: Sequence[Episode], rng: np.random.Generator
) -> dict[str, SyntheticModel]:
    """Difficulty is partly shared between models, and partly each one's own. A success takes half the steps."""

    def draw_easiness() -> np.ndarray:
        parts = (0.4 * rng.normal(size=group.max() + 1)[group] for group in (scenes, categories))
        return sum(parts, rng.normal(size=len(order)))

    scenes = np.unique([episode.scene_id for episode in order], return_inverse=True)[1]
    categories = np.unique([episode.object_category for episode in order], return_inverse=True)[1]
    shared, models = draw_easiness(), {}
    for name, row in rows.items():
        success = np.argsort(np.argsort(-0.7 * shared - draw_easiness())) < round(row.nav_percent / 100 * len(order))
        lengths = rng.lognormal(0, 0.6, len(order)) * np.where(success, 0.5, 1)
        models[name] = SyntheticModel(success.tolist(), _steps(lengths, row.steps), row.tokens, rng.uniform(1, 4))
    return models


def _steps(lengths: np.ndarray, mean: float) -> list[int]:
    scale = brentq(lambda scale: np.clip(scale * lengths, 1, _MAX_STEPS).mean() - mean, 1, 1e4)
    return np.clip(scale * lengths, 1, _MAX_STEPS).round().astype(int).tolist()


class StoppingResult(NamedTuple):
    verdict: Verdict | None
    dropped: float  # tokens, if the episodes in flight at the verdict are dropped
    drained: float  # and if they are run to the end


def simulate_sweep(
    models: dict[str, SyntheticModel], order: Sequence[Episode], rule: EarlyStop, live: int
) -> dict[str, StoppingResult]:
    """On a virtual clock, each model runs `live` episodes at a time, in order, until it has a verdict."""
    stopper = EarlyStopper(rule, order, list(models))
    keys = [episode.key for episode in order]
    starts: dict[str, list[float]] = {name: [] for name in models}
    finishes: list[tuple[float, str, int]] = []
    stops: dict[str, float] = {}

    def start(name: str, now: float) -> None:
        if (index := len(starts[name])) < len(order):
            starts[name].append(now)
            heapq.heappush(finishes, (now + models[name].steps[index] * models[name].step_s, name, index))

    for name in list(models) * live:
        start(name, 0)
    while finishes:
        now, name, index = heapq.heappop(finishes)
        if name not in stops:
            stopper.record(name, keys[index], {"success": {rule.metric: models[name].success[index]}})
            stops |= {other: now for other in models if other not in stops and stopper.verdict(other)}
        if name not in stops:
            start(name, now)
    results = {}
    for name, model in models.items():
        steps = np.array(model.steps[: len(starts[name])])
        reached = np.minimum(steps, np.ceil((stops.get(name, np.inf) - np.array(starts[name])) / model.step_s))
        results[name] = StoppingResult(stopper.verdict(name), model.tokens * reached.sum(), model.tokens * steps.sum())
    return results


LIVE = (1, 32, 128, 256, 512, 1218)  # episodes in flight for each model
_TIED = TABLE_2["Gemma-4-31B"]


def _trial_orders(
    episodes: list[Episode], trials: int, seed: int
) -> Iterator[tuple[list[Episode], np.random.Generator]]:
    for trial in range(trials):
        yield screening_order(episodes, seed * trials + trial), np.random.default_rng([seed, trial])


def stopping_errors(episodes: list[Episode], arms: int, trials: int, seed: int) -> dict[str, Any]:
    """How often one of several models with the same score is called behind, which is always wrong."""
    wrong = naive = 0
    for order, rng in _trial_orders(episodes, trials, seed):
        models = draw_models({str(arm): _TIED for arm in range(arms)}, order, rng)
        wrong += any(result.verdict for result in simulate_sweep(models, order, EarlyStop(width=0), 1).values())
        naive += _z_test_ever_rejects(models["0"], models["1"])
    return {
        "arms": arms,
        "trials": trials,
        "wrong_percent": 100 * wrong / trials,
        "z_test_percent": 100 * naive / trials,
    }


def _z_test_ever_rejects(one: SyntheticModel, other: SyntheticModel) -> bool:
    """The control: a paired test at 5% of just two models, repeated after every episode."""
    differences = np.subtract(one.success, other.success, dtype=int)
    return bool(np.any(abs(differences.cumsum()) > 1.96 * np.sqrt(abs(differences).cumsum())))


def stopping_savings(episodes: list[Episode], live: int, trials: int, seed: int) -> dict[str, Any]:
    """The share of a full sweep's tokens that early stopping spends on Table 2's models, and how often it errs."""
    shares, held, wrong = [], [], 0
    for order, rng in _trial_orders(episodes, trials, seed):
        models = draw_models(TABLE_2, order, rng)
        results = simulate_sweep(models, order, EarlyStop(), live)
        verdicts = {name: result.verdict for name, result in results.items() if result.verdict}
        judged = sum(
            model.tokens * sum(model.steps[: verdicts[name].length if name in verdicts else None])
            for name, model in models.items()
        )
        spent = judged, sum(e.dropped for e in results.values()), sum(e.drained for e in results.values())
        shares.append(100 * np.array(spent) / sum(model.tokens * sum(model.steps) for model in models.values()))
        held += [verdict.low <= models[name].percent <= verdict.high for name, verdict in verdicts.items()]
        wrong += any(
            verdict.reason.endswith(f"behind {rival}") and models[name].percent >= models[rival].percent
            for name, verdict in verdicts.items()
            for rival in models
        )
    return {
        "live": live,
        "trials": trials,
        "tokens_percent": dict(zip(("judged", "dropped", "drained"), np.mean(shares, axis=0).tolist(), strict=True)),
        "wrong_percent": 100 * wrong / trials,
        "held_percent": 100 * sum(held) / len(held) if held else None,
    }


def measure_stopping(trials: int, seed: int) -> dict[str, Any]:
    episodes = builtin_episodes()
    return {
        "rule": EarlyStop().model_dump(),
        "seed": seed,
        "errors": [
            stopping_errors(episodes, 2, 10 * trials, seed),
            stopping_errors(episodes, len(TABLE_2), trials, seed),
        ],
        "savings": [stopping_savings(episodes, live, trials, seed) for live in LIVE],
    }


def describe_stopping(result: dict[str, Any]) -> str:
    tied = [["tied models", "trials", "any called behind %", "one pair by a repeated z-test %"]]
    for row in result["errors"]:
        tied.append(
            [str(row["arms"]), str(row["trials"]), f"{row['wrong_percent']:.1f}", f"{row['z_test_percent']:.1f}"]
        )
    savings = [["live episodes a model", "trials", "judged", "dropped", "drained", "wrong %", "intervals held %"]]
    for row in result["savings"]:
        figures = [*row["tokens_percent"].values(), row["wrong_percent"], row["held_percent"]]
        savings.append([str(row["live"]), str(row["trials"]), *("n/a" if x is None else f"{x:.1f}" for x in figures)])
    legend = (
        "Table 2's nine models, in % of a full sweep's tokens: those of the judged prefixes, and all that are spent\n"
        "if the episodes in flight at a verdict are dropped, or drained."
    )
    return "\n\n".join([table(tied), legend, table(savings)])
