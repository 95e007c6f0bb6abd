"""Whether early stopping keeps its error rate, and what it saves."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from clawfleet.analysis.screening import EarlyStop
from clawfleet.analysis.screening_order import screening_order
from clawfleet.bench.report import table
from clawfleet.bench.statistics.field import TABLE_2, Model, draw_models, screen_models
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.tasks.split import builtin_episodes

LIVE = (1, 32, 128, 256, 512, 1218)  # episodes in flight for each model
_TIED = TABLE_2["Gemma-4-31B"]


def _orders(episodes: list[Episode], trials: int, seed: int) -> Iterator[tuple[list[Episode], np.random.Generator]]:
    for trial in range(trials):
        yield screening_order(episodes, seed * trials + trial), np.random.default_rng([seed, trial])


def errors(episodes: list[Episode], arms: int, trials: int, seed: int) -> dict[str, Any]:
    """Models of one score, looked at after every episode to the end: any verdict is wrong."""
    wrong = naive = 0
    for order, rng in _orders(episodes, trials, seed):
        models = draw_models({str(arm): _TIED for arm in range(arms)}, order, rng)
        wrong += any(ending.verdict for ending in screen_models(models, order, EarlyStop(width=0), 1).values())
        naive += _z_test_ever_rejects(models["0"], models["1"])
    return {
        "arms": arms,
        "trials": trials,
        "wrong_percent": 100 * wrong / trials,
        "z_test_percent": 100 * naive / trials,
    }


def _z_test_ever_rejects(one: Model, other: Model) -> bool:
    """The control: a paired test at 5% of just two models, repeated after every episode."""
    differences = np.subtract(one.success, other.success, dtype=int)
    return bool(np.any(abs(differences.cumsum()) > 1.96 * np.sqrt(abs(differences).cumsum())))


def savings(episodes: list[Episode], live: int, trials: int, seed: int) -> dict[str, Any]:
    shares, held, wrong = [], [], 0
    for order, rng in _orders(episodes, trials, seed):
        models = draw_models(TABLE_2, order, rng)
        endings = screen_models(models, order, EarlyStop(), live)
        verdicts = {name: ending.verdict for name, ending in endings.items() if ending.verdict}
        judged = sum(
            model.tokens * sum(model.steps[: verdicts[name].length if name in verdicts else None])
            for name, model in models.items()
        )
        spent = judged, sum(e.dropped for e in endings.values()), sum(e.drained for e in endings.values())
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


def measure(trials: int, seed: int) -> dict[str, Any]:
    episodes = builtin_episodes()
    return {
        "rule": EarlyStop().model_dump(),
        "seed": seed,
        "errors": [errors(episodes, 2, 10 * trials, seed), errors(episodes, len(TABLE_2), trials, seed)],
        "savings": [savings(episodes, live, trials, seed) for live in LIVE],
    }


def describe(result: dict[str, Any]) -> str:
    tied = [["tied models", "trials", "any called behind %", "one pair by a repeated z-test %"]]
    for row in result["errors"]:
        tied.append(
            [str(row["arms"]), str(row["trials"]), f"{row['wrong_percent']:.1f}", f"{row['z_test_percent']:.1f}"]
        )
    spread = [["live episodes a model", "trials", "judged", "dropped", "drained", "wrong %", "intervals held %"]]
    for row in result["savings"]:
        figures = [*row["tokens_percent"].values(), row["wrong_percent"], row["held_percent"]]
        spread.append([str(row["live"]), str(row["trials"]), *("n/a" if x is None else f"{x:.1f}" for x in figures)])
    legend = (
        "Table 2's nine models, in % of a full sweep's tokens: those of the judged prefixes, and all that are spent\n"
        "if the episodes in flight at a verdict are dropped, or drained."
    )
    return "\n\n".join([table(tied), legend, table(spread)])
