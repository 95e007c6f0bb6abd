"""What the episodes played so far say of the steps to come."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from clawfleet.analysis.bill import priced
from clawfleet.analysis.screening_order import screening_order
from clawfleet.engine.metrics.health import health
from clawfleet.engine.metrics.spend import Spend
from clawfleet.engine.metrics.tally import tally
from clawfleet.engine.store import journal
from clawfleet.engine.store.rollout import read_rollout
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.vlm.price import Price
from clawfleet.runs.forecast.guess import Amounts
from clawfleet.runs.plan import Plan

# Until a pilot shows otherwise, episodes are taken to differ by this much in what a step takes, on the evidence of two.
_EPISODE_SD, _EPISODE_WEIGHT = 0.1, 2
_DRIFT = 0.25  # the error, for each unit of the logarithm, of carrying a ratio over to prompts of another size


@dataclass(frozen=True, kw_only=True)
class Played:
    """One episode so far."""

    steps: int = 0
    stopped: bool = False
    finished: bool = False
    seconds: float = 0.0
    spend: Spend = field(default_factory=Spend)  # of those steps
    ahead: Spend = field(default_factory=Spend)  # answered calls of the step that it is in


def pilot_episodes(plan: Plan, count: int) -> list[Episode]:
    """A fair sample. A larger pilot begins with the smaller one."""
    return screening_order(plan.episodes, plan.config.seed)[:count]


def read_played(plan: Plan, episode: Episode, price: Price | None) -> Played:
    ahead, finished = Spend(), True
    if outcome := read_rollout(plan.output, episode, plan.config.metrics):
        counts, tallies = outcome.health, outcome.tallies
    elif log := journal.salvage(plan.output, episode).log:
        counts, tallies = health(log), tally(call for call in log.calls if call.step < len(log.steps))
        ahead, finished = priced(tally(call for call in log.calls if call.step == len(log.steps)), price), log.finished
    else:
        return Played()
    return Played(
        steps=min(int(counts["steps"]), plan.max_steps),
        stopped=counts.get("chunks", 0) < counts["steps"],
        finished=finished,
        seconds=sum(counts.get(key, 0) for key in ("agent_s", "motion_s", "world_s")),
        spend=priced(tallies, price),
        ahead=ahead,
    )


def measured(
    pilot: Sequence[Played], typical: Amounts, playing: np.ndarray, left: int, rng: np.random.Generator
) -> Amounts:
    """What the steps in `playing`, of `left` episodes, take: the typical amounts, times the pilot's ratio to them."""
    lengths, amounts = np.array([episode.steps for episode in pilot]), {}
    sizes = typical["input_tokens"]
    size_so_far = sizes.cumsum()[lengths - 1].sum() / lengths.sum()
    drift = _DRIFT * abs(np.log((playing @ sizes).sum() / playing.sum() / size_so_far))
    for name, curve in typical.items():
        seen = [episode.seconds if name == "seconds" else getattr(episode.spend, name) for episode in pilot]
        expected = curve.cumsum()[lengths - 1]
        if None not in seen and expected.all():
            ratios = _ratios(np.array(seen, float), expected, left, len(playing), rng)
            amounts[name] = playing @ curve * ratios * rng.lognormal(0, drift, len(playing))
    return amounts


def _ratios(seen: np.ndarray, expected: np.ndarray, left: int, draws: int, rng: np.random.Generator) -> np.ndarray:
    """The steps of an episode are alike, so the error is taken over episodes."""
    if not (ratio := seen.sum() / expected.sum()):
        return np.zeros(draws)
    share, freedom = expected / expected.sum(), len(seen) - 1 + _EPISODE_WEIGHT
    count = 1 / (share**2).sum()  # a short episode counts for less than one
    scatter = len(seen) * count * ((seen / seen.sum() - share) ** 2).sum()
    variance = (_EPISODE_WEIGHT * _EPISODE_SD**2 + scatter) / freedom * (1 / count + 1 / left)
    return ratio * np.exp(np.clip(variance**0.5 * rng.standard_t(freedom, draws), -9, 9))
