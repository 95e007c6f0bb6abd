"""What a run will cost, before it starts or part of the way through. It makes no request and writes nothing."""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import numpy as np

from clawfleet.analysis.bill_report import origin
from clawfleet.engine.metrics.spend import Spend
from clawfleet.engine.store.manifest import NAME
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.price import Price, price_of
from clawfleet.runs.forecast.guess import CALL_S, TIME_SPREAD, Amounts, Guess
from clawfleet.runs.forecast.lengths import still_playing, stop_chances
from clawfleet.runs.forecast.pilot import Played, measured, read_played
from clawfleet.runs.forecast.report import Cost, Estimate, Interval
from clawfleet.runs.plan import Plan
from clawfleet.runs.resuming import manifest_for

_DRAWS = 2000
_BILLED = ("input_tokens", "output_tokens", "dollars")


def estimate(plan: Plan, concurrency: float) -> Estimate:
    """`concurrency` is this run's own live episodes. Raises `InputError` if the folder has a run of other settings."""
    if (plan.output / NAME).exists():
        resumed = copy(plan)
        resumed.config = replace(plan.config, resume=True, extend=True)
        manifest_for(resumed)
    price = price_of(plan.model) if plan.model else None
    played = [read_played(plan, episode, price) for episode in plan.episodes]
    if plan.model:
        return Forecaster(plan, plan.model, price).estimate(played, concurrency)
    nothing = _cost(dict.fromkeys(_BILLED, np.zeros(1)), Spend())
    return Estimate(
        name=plan.config.agent,
        model=None,
        episodes=len(played),
        finished=sum(episode.finished for episode in played),
        pilot_steps=0,
        in_all=nothing,
        left=nothing,
        hours_left=None,
        notes=("It asks no model, and its time is not estimated.",),
    )


class Forecaster:
    def __init__(self, plan: Plan, model: ModelConfig, price: Price | None) -> None:
        self._plan, self._model, self._price = plan, model, price
        self._guess = Guess(plan, model, price)

    def estimate(self, played: Sequence[Played], concurrency: float) -> Estimate:
        plan, rng = self._plan, np.random.default_rng(0)
        lengths, stopped = (np.array([getattr(episode, name) for episode in played]) for name in ("steps", "stopped"))
        chances = stop_chances(lengths, stopped, plan.max_steps, plan.variant.verifier, _DRAWS, rng)
        next_steps = [episode.steps for episode in played if not episode.finished]
        playing = still_playing(next_steps, chances, rng)

        amounts = self._guess.drawn(playing, rng)
        if next_steps and not self._price:
            del amounts["dollars"]
        # Replies from the response cache show how long episodes are, but not what a call takes.
        pilot = [episode for episode in played if episode.spend.calls and not episode.spend.reused_calls]
        if pilot and next_steps:
            amounts |= measured(pilot, self._guess.typical(), playing, len(next_steps), rng)

        ahead = sum((episode.ahead for episode in played), Spend())
        spent = sum((episode.spend for episode in played), ahead)
        left = {name: np.maximum(amounts[name] - (getattr(ahead, name) or 0), 0) for name in _BILLED if name in amounts}
        limited = self._seconds_at_limit(amounts)
        seconds = np.maximum(self._seconds(amounts["seconds"], playing, len(next_steps), concurrency), limited)
        if next_steps and not (pilot or plan.generated or plan.config.address):
            simulators = plan.sizes(len(next_steps), math.ceil(concurrency)).simulators
            step_s = self._guess.world_step_s * rng.lognormal(0, TIME_SPREAD, _DRAWS)
            seconds = np.maximum(seconds, playing.sum(axis=1) * step_s / simulators)
        timed = not (self._model.batch and next_steps)
        return Estimate(
            name=self._model.model,
            model=self._model.model,
            episodes=len(played),
            finished=len(played) - len(next_steps),
            pilot_steps=sum(episode.steps for episode in pilot),
            in_all=_cost(left, spent),
            left=_cost(left, Spend()),
            hours_left=_interval(seconds / 3600) if timed else None,
            hours_at_rate_limit=_interval(limited / 3600) if timed and limited.any() else None,
            notes=self._notes(pilot, "dollars" in left) if next_steps else ("It is complete.",),
        )

    def _seconds(self, work: np.ndarray, playing: np.ndarray, episodes: int, concurrency: float) -> np.ndarray:
        """No run ends before its longest episode, and seats stand empty while the last ones end."""
        seats = min(concurrency, self._model.most_in_flight)
        longest = work / np.maximum(playing.sum(axis=1), 1) * (playing > 0).sum(axis=1)
        return longest if episodes <= seats else np.maximum(longest, work / seats + longest / 2 * max(0, 1 - 1 / seats))

    def _seconds_at_limit(self, amounts: Amounts) -> np.ndarray:
        model = self._model
        by_calls = amounts["calls"] / (model.requests_per_minute or np.inf)
        by_tokens = (amounts["input_tokens"] + amounts["output_tokens"]) / (model.tokens_per_minute or np.inf)
        return 60 * np.maximum(by_calls, by_tokens) / model.endpoint_count

    def _notes(self, pilot: Sequence[Played], priced: bool) -> tuple[str, ...]:
        if pilot:
            basis = f"From {sum(episode.steps for episode in pilot):,} steps of {len(pilot):,} episodes already played."
            notes = [basis, "Hours assume that steps take as long as they did, however many run at once."]
        else:
            steps = " and the paper's step counts" * (self._plan.max_steps > 1)
            basis = f"From the size of the prompts{steps}; a pilot narrows it."
            step_s = self._guess.world_step_s
            notes = [basis, f"Hours assume about {CALL_S:.0f} s for an answer and {step_s:.2g} s to simulate a step."]
        if self._model.batch:
            notes[1] = "It goes in batches, each of which may take a day."
        if self._price:
            notes.append(f"At {origin(self._price.model_dump())}.")
        elif not priced:
            notes.append("The price is unknown; `price` in the model config gives one.")
        if self._plan.config.cache:
            notes.append("What the response cache will answer is not taken off.")
        if self._plan.custom and not pilot:
            notes.append("The prompts are taken to be the planner's; only a pilot can show this agent's.")
        return tuple(notes)


def _cost(left: Amounts, spent: Spend) -> Cost:
    given, output = left["input_tokens"] + spent.input_tokens, left["output_tokens"] + spent.output_tokens
    return Cost(
        input_tokens=_interval(given),
        output_tokens=_interval(output),
        tokens=_interval(given + output),
        dollars=_interval(left["dollars"] + spent.dollars) if "dollars" in left and spent.dollars is not None else None,
    )


def _interval(draws: np.ndarray) -> Interval:
    return Interval(*np.quantile(draws, (0.05, 0.5, 0.95)).tolist())
