"""Paired differences between arms, as the object that `clawfleet compare --json` prints."""

import math
import statistics
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any

from clawfleet.analysis.arms import Arm
from clawfleet.analysis.caveats import caveats
from clawfleet.analysis.differences import differing_settings
from clawfleet.analysis.divergence import divergences
from clawfleet.analysis.intervals import ALPHA, Interval, difference_interval, mean_interval, rate_interval
from clawfleet.analysis.notes import marks
from clawfleet.analysis.rates import scene_of, value
from clawfleet.analysis.react.measures import BASELINES, DISTANCES, as_baseline
from clawfleet.analysis.react.summary import interval as interval_of
from clawfleet.errors import InputError

Json = dict[str, Any]
Means = dict[str, tuple[float, str]]  # episode: its mean over seeds and rollouts, and its scene


def compare(arms: Sequence[Arm], rates: Sequence[str], all_pairs: bool = False) -> Json:
    """Each arm against the first that has a score, or against every one before it."""
    scored = [arm for arm in arms if arm.episodes]
    if not scored:
        raise InputError(f"run {arms[0].runs[0].result.output}: no episode is scored, here or in any other run given")
    if sum(len(arm.runs) for arm in arms) == 1:
        raise InputError(f"run {arms[0].runs[0].result.output}: there is nothing to compare it with; name a second run")
    means = {arm.name: {rate: _means(arm, rate) for rate in rates} for arm in arms}
    pairs = [(arm, first) for first, arm in combinations(scored, 2) if all_pairs or first is scored[0]]
    shared = [{rate: _shared(means[a.name][rate], means[b.name][rate]) for rate in rates} for a, b in pairs]
    count = sum(bool(rows) for pair in shared for rows in pair.values())
    settings = differing_settings(arms)
    return {
        "task": arms[0].runs[0].result.task,
        "confidence": 1 - ALPHA,
        "comparisons": count,
        "metrics": list(rates),
        "arms": [_arm(arm, means[arm.name]) for arm in arms],
        "baselines": [_baseline(scored[0], name, rates) for name in _baselines(arms)],
        "pairs": [
            {
                "arm": arm.name,
                "baseline": baseline.name,
                "only_in_arm": sorted(arm.episodes.keys() - baseline.episodes.keys()),
                "only_in_baseline": sorted(baseline.episodes.keys() - arm.episodes.keys()),
                "differences": {rate: _difference(rate, rows, ALPHA / count) for rate, rows in pair.items() if rows},
                "divergences": divergences(arm, baseline),
            }
            for (arm, baseline), pair in zip(pairs, shared, strict=True)
        ],
        "settings": settings,
        "notes": caveats(arms, pairs, settings),
    }


def _means(arm: Arm, rate: str) -> Means:
    found = {}
    for episode, plays in sorted(arm.episodes.items()):
        if values := [x for play in plays.values() if (x := value(play.metrics, rate)) is not None]:
            found[episode] = statistics.fmean(values), scene_of(next(iter(plays.values())).metrics)
    return found


def _shared(own: Means, other: Means) -> list[tuple[float, float, str]]:
    return [(x, other[episode][0], scene) for episode, (x, scene) in own.items() if episode in other]


def _difference(rate: str, rows: list[tuple[float, float, str]], alpha: float) -> Json:
    own, other, scenes = zip(*rows, strict=True)
    gaps = [x - y for x, y, _ in rows]
    interval = mean_interval(gaps, alpha) if rate in DISTANCES else difference_interval(gaps, scenes, alpha)
    rates = {"rate": _scale(rate) * statistics.fmean(own), "baseline_rate": _scale(rate) * statistics.fmean(other)}
    return {**rates, **_fields(interval), "clear": interval.low > 0 or interval.high < 0}


def _scale(rate: str) -> int:
    return 1 if rate in DISTANCES else 100


def _rate(rate: str, rows: Iterable[tuple[float, str]]) -> Json:
    values, scenes = zip(*rows, strict=True)
    return _fields(interval_of(rate, values) if rate in DISTANCES else rate_interval(values, scenes))


def _fields(interval: Interval) -> Json:
    return interval._asdict() | ({} if math.isfinite(interval.high) else dict.fromkeys(("low", "high")))


def _baselines(arms: Sequence[Arm]) -> list[str]:
    """ReactHuman's, less those that are arms."""
    agents = {arm.runs[0].settings.get("agent") for arm in arms}
    return [name for name in BASELINES if name not in agents and arms[0].runs[0].result.task == "react"]


def _baseline(arm: Arm, name: str, rates: Sequence[str]) -> Json:
    """On this arm's scenes."""
    scenes = [as_baseline(next(iter(plays.values())).metrics, name) for plays in arm.episodes.values()]
    rows = {rate: [(x, scene_of(row)) for row in scenes if (x := value(row, rate)) is not None] for rate in rates}
    found = {rate: _rate(rate, own) | {"spread": None} for rate, own in rows.items() if own}
    return {"name": name, "scenes_of": arm.name, "episodes": len(scenes), "rates": found}


def _arm(arm: Arm, means: dict[str, Means]) -> Json:
    rates = {rate: _rate(rate, rows.values()) | {"spread": _spread(arm, rate)} for rate, rows in means.items() if rows}
    return {
        "name": arm.name,
        "runs": [str(run.result.output) for run in arm.runs],
        "seeds": [run.seed for run in arm.runs],
        "marks": list(dict.fromkeys(mark for run in arm.runs for mark in marks(run.result, run.verdict))),
        "comparable": all(run.result.comparable for run in arm.runs),
        "episodes": len(arm.episodes),
        "rates": rates,
    }


def _spread(arm: Arm, rate: str) -> Json | None:
    """Between seeds and rollouts, over the episodes that all of them have."""
    repeats = sorted({repeat for plays in arm.episodes.values() for repeat in plays})
    whole = (plays for plays in arm.episodes.values() if len(plays) == len(repeats))
    rows = [row for plays in whole if None not in (row := [value(plays[each].metrics, rate) for each in repeats])]
    if len(repeats) < 2 or not rows:
        return None
    rates = [_scale(rate) * statistics.fmean(column) for column in zip(*rows, strict=True)]
    each = [{"seed": seed, "rollout": rollout, "rate": x} for (seed, rollout, _), x in zip(repeats, rates, strict=True)]
    return {"episodes": len(rows), "min": min(rates), "max": max(rates), "sd": statistics.stdev(rates), "each": each}
