"""`--estimate` and `--dry-run`: what a launch would do and cost, before it starts or part of the way through.

Nothing here starts a fleet, makes a request or writes a file.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from clawfleet.analysis.billing import format_dollars, price_source
from clawfleet.analysis.results import SUMMARY
from clawfleet.driver.config import RunSpec
from clawfleet.driver.forecast import (
    CALL_S,
    TIME_SPREAD,
    Amounts,
    EpisodeUsage,
    PriorModel,
    episodes_at_each_step,
    measured_amounts,
    read_usage,
    stop_chances,
)
from clawfleet.driver.launch import log_warnings
from clawfleet.driver.model_servers import describe_command
from clawfleet.driver.resume import manifest_for
from clawfleet.driver.schedule import FleetSizer
from clawfleet.engine.metrics.spend import Spend
from clawfleet.engine.store.manifest import MANIFEST_FILE
from clawfleet.engine.tasks.base import Task
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.engine.vlm.config import ModelConfig, price_of
from clawfleet.engine.vlm.usage import Price
from clawfleet.schedulers.sizing import FleetSize
from clawfleet.utils.markup import markdown, markdown_table, short_list

_DRAWS = 2000
_SERVED_IN_TURN = (
    "Served models take turns on the GPUs, and their start-up is not counted, so the sweep may take as long as the sum "
    "of their times."
)
_BILLED = ("input_tokens", "output_tokens", "dollars")


@dataclass(frozen=True)
class Percentiles:
    """The 5th, 50th and 95th percentiles."""

    low: float
    middle: float
    high: float


@dataclass(frozen=True, kw_only=True)
class CostEstimate:
    input_tokens: Percentiles
    output_tokens: Percentiles  # reasoning included
    tokens: Percentiles
    dollars: Percentiles | None  # None if the price is unknown


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """The estimate for one run. The field names are keys of `--json`."""

    name: str  # the model, or in a sweep the run's label
    model: str | None
    episodes: int
    finished: int
    pilot_steps: int  # 0 when nothing of the run has been measured
    in_all: CostEstimate
    left: CostEstimate
    hours_left: Percentiles | None
    hours_at_rate_limit: Percentiles | None = None  # the least that the config's limits allow
    notes: tuple[str, ...] = ()


def estimate(task: Task, concurrency: float) -> Estimate:
    """`concurrency` is this run's own live episodes. Raises `InputError` if the folder has a run of other settings."""
    if (task.output / MANIFEST_FILE).exists():
        resumed = copy(task)
        resumed.config = replace(task.config, resume=True, extend=True)
        manifest_for(resumed)
    price = price_of(task.model) if task.model else None
    usage = [read_usage(task, episode, price) for episode in task.episodes]
    if task.model:
        return Forecaster(task, task.model, price).estimate(usage, concurrency)
    nothing = _cost(dict.fromkeys(_BILLED, np.zeros(1)), Spend())
    return Estimate(
        name=task.agent_name,
        model=None,
        episodes=len(usage),
        finished=sum(episode.finished for episode in usage),
        pilot_steps=0,
        in_all=nothing,
        left=nothing,
        hours_left=None,
        notes=("It asks no model, and its time is not estimated.",),
    )


class Forecaster:
    """Makes an `Estimate` from Monte Carlo samples of the rest of a run."""

    def __init__(self, task: Task, model: ModelConfig, price: Price | None) -> None:
        self._task, self._model, self._price = task, model, price
        self._prior = PriorModel(task, model, price)
        self._is_outside = isinstance(task, HumanClawTask) and task.kind.outside  # then a resume starts afresh

    def estimate(self, usage: Sequence[EpisodeUsage], concurrency: float) -> Estimate:
        task, rng = self._task, np.random.default_rng(0)
        lengths, stopped = (np.array([getattr(episode, name) for episode in usage]) for name in ("steps", "stopped"))
        chances = stop_chances(lengths, stopped, task.max_steps, bool(self._prior.profile.verifier_chars), _DRAWS, rng)
        next_steps = [0 if self._is_outside else episode.steps for episode in usage if not episode.finished]
        running = episodes_at_each_step(next_steps, chances, rng)

        amounts = self._prior.drawn(running, rng)
        if next_steps and not self._price:
            del amounts["dollars"]
        # Replies from the response cache show how long episodes are, but not what a call takes.
        pilot = [episode for episode in usage if episode.spend.calls and not episode.spend.reused_calls]
        if pilot and next_steps:
            amounts |= measured_amounts(pilot, self._prior.typical(), running, len(next_steps), rng)

        ahead = sum((episode.ahead for episode in usage), Spend())
        spent = sum((episode.spend for episode in usage), ahead)
        left = {name: np.maximum(amounts[name] - (getattr(ahead, name) or 0), 0) for name in _BILLED if name in amounts}
        limited = self._seconds_at_limit(amounts)
        seconds = np.maximum(self._seconds(amounts["seconds"], running, len(next_steps), concurrency), limited)
        if next_steps and not pilot and task.resources.habitat and not task.resources.cluster_address:
            simulators = FleetSizer(task).size(len(next_steps), math.ceil(concurrency)).simulators
            step_s = self._prior.world_step_s * rng.lognormal(0, TIME_SPREAD, _DRAWS)
            seconds = np.maximum(seconds, running.sum(axis=1) * step_s / simulators)
        timed = not (self._model.batch and next_steps)
        return Estimate(
            name=self._model.model,
            model=self._model.model,
            episodes=len(usage),
            finished=len(usage) - len(next_steps),
            pilot_steps=sum(episode.steps for episode in pilot),
            in_all=_cost(left, spent),
            left=_cost(left, Spend()),
            hours_left=_percentiles(seconds / 3600) if timed else None,
            hours_at_rate_limit=_percentiles(limited / 3600) if timed and limited.any() else None,
            notes=self._notes(pilot, "dollars" in left) if next_steps else ("It is complete.",),
        )

    def _seconds(self, work: np.ndarray, running: np.ndarray, episodes: int, concurrency: float) -> np.ndarray:
        """The wall time. No run ends before its longest episode, and slots stand empty while the last ones end."""
        slots = min(concurrency, self._model.total_max_in_flight)
        longest = work / np.maximum(running.sum(axis=1), 1) * (running > 0).sum(axis=1)
        return longest if episodes <= slots else np.maximum(longest, work / slots + longest / 2 * max(0, 1 - 1 / slots))

    def _seconds_at_limit(self, amounts: Amounts) -> np.ndarray:
        model = self._model
        by_calls = amounts["calls"] / (model.requests_per_minute or np.inf)
        by_tokens = (amounts["input_tokens"] + amounts["output_tokens"]) / (model.tokens_per_minute or np.inf)
        return 60 * np.maximum(by_calls, by_tokens) / model.endpoint_count

    def _notes(self, pilot: Sequence[EpisodeUsage], priced: bool) -> tuple[str, ...]:
        if pilot:
            basis = f"From {sum(episode.steps for episode in pilot):,} steps of {len(pilot):,} episodes already run."
            notes = [basis, "Hours assume that steps take as long as they did, however many run at once."]
        else:
            steps = " and the paper's step counts" * (self._task.max_steps > 1)
            basis = f"From the size of the prompts{steps}; a pilot narrows it."
            step_s = self._prior.world_step_s
            notes = [basis, f"Hours assume about {CALL_S:.0f} s for an answer and {step_s:.2g} s to simulate a step."]
        if self._model.batch:
            notes[1] = "It goes in batches, each of which may take a day."
        if self._price:
            notes.append(f"At {price_source(self._price.model_dump())}.")
        elif not priced:
            notes.append("The price is unknown; `price` in the model config gives one.")
        if self._task.config.cache:
            notes.append("What the response cache will answer is not taken off.")
        if (self._is_outside or not self._task.has_known_requests) and not pilot:
            like = "the tools agent" if self._is_outside else "the planner"
            notes.append(f"The prompts are taken to be {like}'s; only a pilot can show this agent's.")
        return tuple(notes)


def _cost(left: Amounts, spent: Spend) -> CostEstimate:
    inputs, output = left["input_tokens"] + spent.input_tokens, left["output_tokens"] + spent.output_tokens
    priced = "dollars" in left and spent.dollars is not None
    return CostEstimate(
        input_tokens=_percentiles(inputs),
        output_tokens=_percentiles(output),
        tokens=_percentiles(inputs + output),
        dollars=_percentiles(left["dollars"] + spent.dollars) if priced else None,
    )


def _percentiles(draws: np.ndarray) -> Percentiles:
    return Percentiles(*np.quantile(draws, (0.05, 0.5, 0.95)).tolist())


def dry_run_rows(runs: Sequence[RunSpec]) -> list[dict[str, Any]]:
    """What each run would do. It also makes each run's own checks."""
    manifests = [manifest_for(run.task) for run in runs]
    limits, sizes = _fleet_size(runs)
    log_warnings([(run.task, run.task.episodes) for run in runs], sizes)
    return [
        {
            "output": str(task.output),
            "agent": label,
            "episodes": len(task.episodes),
            "first_episode": task.episodes[0].key,
            "world": manifest.settings.world,
            "weights": manifest.settings.weights.get("name", "none"),
            "prompts": manifest.settings.prompts["name"] if manifest.settings.prompts else "none",
            "gpus": list(task.resources.gpus),
            "motion_device": task.resources.motion_device,
            **({"server": command} if (command := describe_command(task)) else {}),
            "simulators": sizes.simulators,
            "concurrency": limits[model],
            "comparable": manifest.comparable,
            "differences": manifest.differences,
        }
        for (task, model, label), manifest in zip(runs, manifests, strict=True)
    ]


def estimates(runs: Sequence[RunSpec]) -> list[Estimate]:
    """Estimates each run. Unfinished runs of a model share its concurrency limit, and all runs share the fleet's."""
    limits, sizes = _fleet_size(runs)
    busy = Counter(run.model for run in runs if not (run.task.output / SUMMARY).exists())
    share = min(1, sizes.concurrency / max(1, sum(limits[model] for model in busy)))
    found, served = [], {run.model for run in runs if run.task.model and run.task.model.serve}
    for task, model, label in runs:
        allowed = task.model.total_max_in_flight if task.model else math.inf
        slots = min(share * limits[model], allowed) / max(1, busy[model])
        one = estimate(task, slots)
        takes_turns = len(served) > 1 and model in served
        found.append(replace(one, name=label, notes=(*one.notes, *[_SERVED_IN_TURN] * takes_turns)))
    return found


def _fleet_size(runs: Sequence[RunSpec]) -> tuple[dict[str, int], FleetSize]:
    sizer = FleetSizer(*(run.task for run in runs))
    return sizer.size_for_runs(runs, Counter(run.model for run in runs for _ in run.task.episodes))


def total_estimate(estimates: Sequence[Estimate]) -> Estimate:
    """The total of concurrent runs. Their errors may be correlated, so the ends of the intervals are added."""
    limited = defaultdict(list)  # the runs of one model share its limits
    for one in estimates:
        if one.hours_at_rate_limit:
            limited[one.model].append(one.hours_at_rate_limit)
    hours = [one.hours_left for one in estimates if one.hours_left] + [_combine(sum, rows) for rows in limited.values()]
    return Estimate(
        name="Total",
        model=None,
        episodes=sum(one.episodes for one in estimates),
        finished=sum(one.finished for one in estimates),
        pilot_steps=sum(one.pilot_steps for one in estimates),
        in_all=_sum_costs([one.in_all for one in estimates]),
        left=_sum_costs([one.left for one in estimates]),
        hours_left=_combine(max, hours) if hours else None,
    )


def estimates_json(estimates: Sequence[Estimate]) -> dict[str, Any]:
    return {"coverage": 0.9, "runs": [*map(asdict, estimates)], "total": asdict(total_estimate(estimates))}


def estimates_text(estimates: Sequence[Estimate]) -> str:
    shown = [*estimates, total_estimate(estimates)] if len(estimates) > 1 else estimates
    begun = any(one.left != one.in_all for one in estimates)
    rows = [["Run", "Episodes", "Input tokens", "Output tokens", "Dollars", *["Dollars left"] * begun, "Hours left"]]
    for one in shown:
        tokens = [_format_interval(x, _format_count) for x in (one.in_all.input_tokens, one.in_all.output_tokens)]
        dollars = [_format_interval(cost.dollars, _format_dollars) for cost in (one.in_all, *[one.left] * begun)]
        hours = _format_interval(one.hours_left, _format_number)
        rows.append([markdown(one.name), f"{one.episodes:,}", *tokens, *dollars, hours])
    notes = []
    for note in dict.fromkeys(note for one in estimates for note in one.notes):
        names = [markdown(one.name) for one in estimates if note in one.notes]
        notes.append(f"- {note}" if len(names) == len(estimates) else f"- {short_list(names)}: {note}")
    return "\n".join([markdown_table("Estimate, with 90% intervals", rows), "", *notes]).rstrip()


def _sum_costs(costs: list[CostEstimate]) -> CostEstimate:
    columns = {name: [getattr(cost, name) for cost in costs] for name in CostEstimate.__dataclass_fields__}
    sums: dict[str, Any] = {name: _combine(sum, rows) if all(rows) else None for name, rows in columns.items()}
    return CostEstimate(**sums)


def _combine(how: Callable[[list[float]], float], rows: list[Percentiles]) -> Percentiles:
    return Percentiles(*(how([getattr(row, end) for row in rows]) for end in Percentiles.__dataclass_fields__))


def _format_interval(interval: Percentiles | None, formatter: Callable[[float], str]) -> str:
    if interval is None:
        return "unknown"
    low, middle, high = map(formatter, vars(interval).values())
    return middle if low == high else f"{middle} ({low} to {high})"


def _format_dollars(dollars: float) -> str:
    return f"${dollars:,.0f}" if dollars >= 100 else format_dollars(dollars)


def _format_count(tokens: float) -> str:
    size, unit = next(((size, unit) for size, unit in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if tokens >= size), (1, ""))
    return _format_number(tokens / size) + unit


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 1 else f"{round(value, 4):.2g}"
