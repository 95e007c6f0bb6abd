"""The statistical model behind `--estimate`: how many steps are left, and what each will take.

`PriorModel` gives a step's tokens, dollars and seconds before anything has run, from the run's own requests, the
paper's models and a published run. `stop_chances` and `episodes_at_each_step` draw the steps that remain. Once some
episodes have run, as in a pilot, `measured_amounts` scales the prior to what they took.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from clawfleet.analysis.billing import price_tallies
from clawfleet.analysis.early_stopping import screening_order
from clawfleet.engine import workload
from clawfleet.engine.metrics.score import episode_health
from clawfleet.engine.metrics.spend import CHARS_PER_TOKEN, Spend, group_calls
from clawfleet.engine.store import journal
from clawfleet.engine.store.rollout import read_rollout
from clawfleet.engine.tasks.base import RequestProfile, Task
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.vlm.config import ModelConfig, requested_tier
from clawfleet.engine.vlm.usage import Price, Usage

Amounts = dict[str, np.ndarray]  # calls, input_tokens, output_tokens, dollars, seconds
_LogNormal = Callable[[float, float], np.ndarray]  # draws, from a median and the SD of the logarithm

_OUTPUT_TOKENS = 400  # visible tokens in a step: Table 2's geometric mean
_WITHOUT_VERIFIER, _WITHOUT_GOAL = 247 / 322, 264 / 322  # shares of that, from Table 3
TYPICAL_IMAGE_TOKENS = 300  # a typical count for an ego image
_TOOL_CALL_TOKENS = 92  # the visible output of a step, in the published runs of tool-calling agents
_CACHED_SHARE = 0.9  # of a conversation's input, if the provider has a prefix cache
CALL_S = workload.MODEL_STEP_S / (1 + workload.VERIFIED_SHARE)
TIME_SPREAD = 0.7  # the standard deviation of the logarithm: a factor of three at the ends of the interval
_HABITAT_STEP_S = workload.WORLD_STEP_S / 2  # clawfleet's step takes at most half of the release's
_OTHER_STEP_S = 1.0
_PLACEHOLDER_PRICE = Price(input=1, output=5)  # shapes the cost curve of an episode, which a pilot then scales
# Each server has its own name for this, often inside extra_body, so these search the repr of all the settings.
_NO_REASONING = re.compile(r"(effort|thinking|budget\w*)': (0|False|'none'|'disabled'|\{'type': 'disabled')", re.I)
_REASONING = re.compile(r"(effort|thinking|budget|level)\w*': (?!None)", re.I)


class PriorModel:
    """What each step takes, before anything has been measured."""

    def __init__(self, task: Task, model: ModelConfig, price: Price | None) -> None:
        self.profile, self._conversations = task.request_profile(), task.has_conversations
        self._model, self._price = model, price or _PLACEHOLDER_PRICE
        self.world_step_s = _HABITAT_STEP_S if task.resources.habitat else _OTHER_STEP_S

    def typical(self) -> Amounts:
        """The median amounts of each step, as arrays of shape (max_steps,)."""
        each_step_once = np.eye(len(self.profile.chars))
        return self._amounts(each_step_once, lambda median, spread: np.array(median), lambda: np.array(0))

    def drawn(self, running: np.ndarray, rng: np.random.Generator) -> Amounts:
        """The total amounts of the steps in each row of `running`, with a model drawn for each. Shape (draws,)."""
        draws = len(running)
        return self._amounts(
            running, lambda median, spread: median * rng.lognormal(0, spread, draws), lambda: rng.integers(0, 2, draws)
        )

    def _amounts(self, running: np.ndarray, lognormal: _LogNormal, coin: Callable[[], np.ndarray]) -> Amounts:
        profile, steps = self.profile, running.sum(axis=1)
        has_verifier = bool(profile.verifier_chars)
        verified = np.minimum(lognormal(workload.VERIFIED_SHARE, 0.25), 1) * has_verifier  # a share of the steps
        calls = steps * (1 + verified)
        tokens_per_char = lognormal(1 / CHARS_PER_TOKEN, 0.17)
        text = (running @ profile.chars + steps * verified * profile.verifier_chars) * tokens_per_char
        inputs = text + running @ profile.images * (1 + verified) * lognormal(TYPICAL_IMAGE_TOKENS, 0.6)
        if self._conversations:
            cached = coin() * _CACHED_SHARE * inputs
        else:
            cached = coin() * steps * profile.prefix_chars * tokens_per_char

        shorter = (1 if has_verifier else _WITHOUT_VERIFIER) * (1 if profile.mid_level_goal else _WITHOUT_GOAL)
        settings = repr(self._model.identity())
        reasons = 0 if _NO_REASONING.search(settings) else 1 if _REASONING.search(settings) else coin()
        budget = self._model.reasoning_budget_tokens or 0
        reasoning = reasons * np.minimum(lognormal(300, 0.9), budget if budget > 0 else np.inf)  # in a call
        visible = _TOOL_CALL_TOKENS if self._conversations else _OUTPUT_TOKENS * shorter
        output = steps * lognormal(visible, 0.3) + calls * reasoning
        output = np.minimum(output, calls * self._model.max_tokens)
        # From GPT-5.6 on, OpenAI writes each prompt to its cache, at a surcharge, unless it has a breakpoint.
        # A conversation is always written to the cache.
        written = int(self._conversations or ("openai" in self._model.backend and not self._model.cache_breakpoint))
        fresh = (inputs - cached) * self._cost(1, 0, 0, written)
        dollars = fresh + cached * self._cost(1, 1, 0) + output * self._cost(0, 0, 1)
        return {
            "calls": calls,
            "input_tokens": inputs,
            "output_tokens": output,
            "dollars": dollars,
            "seconds": steps * lognormal(self.world_step_s, TIME_SPREAD) + calls * lognormal(CALL_S, TIME_SPREAD),
        }

    def _cost(self, inputs: int, cached: int, output: int, written: int = 0) -> float:
        counts = {"input_tokens": inputs, "cached_tokens": cached, "visible_output_tokens": output}
        usage = Usage(**counts, cache_write_tokens=written, reasoning_tokens=0, total_tokens=0)
        return self._price.cost(usage, requested_tier(self._model))


def mean_conversation_step(profile: RequestProfile) -> Usage:
    """The tokens of a step, averaged over an episode that runs to its limit, with most of its input cached."""
    tokens = round(np.mean(profile.chars / CHARS_PER_TOKEN + profile.images * TYPICAL_IMAGE_TOKENS))
    return Usage(
        input_tokens=tokens,
        cached_tokens=round(_CACHED_SHARE * tokens),
        visible_output_tokens=_TOOL_CALL_TOKENS,
        reasoning_tokens=0,
        total_tokens=tokens + _TOOL_CALL_TOKENS,
    )


# The prior on the logarithm of the hazard of a Stop at each step. Table 2's models average 38 to 93 steps in 100.
_PAPER_MEAN, _PAPER_SD = -5.15, 0.85
_UNVERIFIED = 1.25  # added to the mean: without the verifier, Table 3's episodes take 47.5 steps instead of 78.5
_NEVER_STOPS = 0.08  # the chance of a model that never stops
_BANDS = (3, 10, 25, 50, 100)  # the steps at which the hazard may change
_BAND_SHAPE = 2.0  # the shape of the gamma distribution of a band's hazard about the run's


def stop_chances(
    lengths: np.ndarray, stopped: np.ndarray, max_steps: int, verifier: bool, draws: int, rng: np.random.Generator
) -> np.ndarray:
    """Posterior draws of the chance of a Stop at each step, of shape (draws, max_steps).

    `lengths` are the episodes' steps so far, and `stopped` marks those that ended in a Stop. An unfinished episode is
    evidence too, since it has not stopped yet.
    """
    band = np.searchsorted(_BANDS, np.arange(max_steps), side="right")
    bands = len(_BANDS) + 1
    survived = np.bincount(band, (lengths[:, None] > np.arange(max_steps)).sum(axis=0), bands)
    stops = np.bincount(band[lengths[stopped] - 1], minlength=bands)

    grid = np.linspace(-12, 2, 400)
    # A heavy tail, so that a pilot unlike any of the paper's models outweighs the prior.
    prior = (1 + ((grid - _PAPER_MEAN - _UNVERIFIED * (not verifier)) / _PAPER_SD) ** 2 / 7) ** -4
    prior[0] = prior.sum() * _NEVER_STOPS / (1 - _NEVER_STOPS)
    rate, shape = _BAND_SHAPE / np.exp(grid)[:, None], _BAND_SHAPE + stops
    fit = np.log(prior) + (_BAND_SHAPE * np.log(rate) - shape * np.log(rate + survived)).sum(axis=1)
    weights = np.exp(fit - fit.max())
    hazards = rng.gamma(shape, 1 / (rng.choice(rate, draws, p=weights / weights.sum()) + survived))
    return -np.expm1(-hazards)[:, band]


def episodes_at_each_step(next_steps: Sequence[int], chances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draws how many episodes will run each step, from the next step of each unfinished one. Shaped like `chances`."""
    joining = np.bincount(np.array(next_steps, int), minlength=chances.shape[1])
    running, continuing = np.zeros(chances.shape, int), np.zeros(len(chances), int)
    for step, chance in enumerate(chances.T):
        running[:, step] = continuing + joining[step]
        continuing = rng.binomial(running[:, step], 1 - chance)
    return running


# The prior on how much a step's amounts differ between episodes, and the number of episodes that it is worth.
_EPISODE_SD, _EPISODE_WEIGHT = 0.1, 2
_DRIFT = 0.25  # the error, for each unit of the logarithm, of carrying a ratio over to prompts of another size


@dataclass(frozen=True, kw_only=True)
class EpisodeUsage:
    """What one episode has taken so far."""

    steps: int = 0
    stopped: bool = False
    finished: bool = False
    seconds: float = 0.0
    spend: Spend = field(default_factory=Spend)  # of those steps
    ahead: Spend = field(default_factory=Spend)  # of the calls already answered in its unfinished step


def pilot_episodes(task: Task, count: int) -> list[Episode]:
    """A fair sample of the episodes. A larger pilot begins with the episodes of a smaller one."""
    return screening_order(task.episodes, task.config.seed)[:count]


def read_usage(task: Task, episode: Episode, price: Price | None) -> EpisodeUsage:
    ahead, finished = Spend(), True
    if outcome := read_rollout(task.output, episode, task.has_metrics):
        counts, tallies = outcome.health, outcome.tallies
    elif log := journal.salvage(task.output, episode).log:
        counts, tallies = episode_health(log), group_calls(call for call in log.calls if call.step < len(log.steps))
        ahead = price_tallies(group_calls(call for call in log.calls if call.step == len(log.steps)), price)
        finished = log.finished
    else:
        return EpisodeUsage()
    return EpisodeUsage(
        steps=min(int(counts["steps"]), task.max_steps),
        stopped=counts.get("chunks", 0) < counts["steps"],
        finished=finished,
        seconds=sum(counts.get(key, 0) for key in ("agent_s", "motion_s", "world_s")),
        spend=price_tallies(tallies, price),
        ahead=ahead,
    )


def measured_amounts(
    pilot: Sequence[EpisodeUsage], typical: Amounts, running: np.ndarray, left: int, rng: np.random.Generator
) -> Amounts:
    """The amounts of the steps in `running`, of `left` episodes: the typical ones times the pilot's ratio to them."""
    lengths, amounts = np.array([episode.steps for episode in pilot]), {}
    sizes = typical["input_tokens"]
    size_so_far = sizes.cumsum()[lengths - 1].sum() / lengths.sum()
    drift = _DRIFT * abs(np.log((running @ sizes).sum() / running.sum() / size_so_far))
    for name, curve in typical.items():
        seen = [episode.seconds if name == "seconds" else getattr(episode.spend, name) for episode in pilot]
        expected = curve.cumsum()[lengths - 1]
        if None not in seen and expected.all():
            ratios = _ratios(np.array(seen, float), expected, left, len(running), rng)
            amounts[name] = running @ curve * ratios * rng.lognormal(0, drift, len(running))
    return amounts


def _ratios(seen: np.ndarray, expected: np.ndarray, left: int, draws: int, rng: np.random.Generator) -> np.ndarray:
    """Draws of the ratio of seen to expected. An episode's steps are alike, so the error is taken over episodes."""
    if not (ratio := seen.sum() / expected.sum()):
        return np.zeros(draws)
    share, freedom = expected / expected.sum(), len(seen) - 1 + _EPISODE_WEIGHT
    count = 1 / (share**2).sum()  # a short episode counts for less than one
    scatter = len(seen) * count * ((seen / seen.sum() - share) ** 2).sum()
    variance = (_EPISODE_WEIGHT * _EPISODE_SD**2 + scatter) / freedom * (1 / count + 1 / left)
    return ratio * np.exp(np.clip(variance**0.5 * rng.standard_t(freedom, draws), -9, 9))
