"""How far the runs have got, as plain numbers for the progress display."""

import time
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass

from clawfleet.analysis.billing import format_dollars
from clawfleet.analysis.results import TASK_ANALYSES
from clawfleet.driver.main_loop import Driver, LiveRun
from clawfleet.driver.run_state import RunState

_WINDOW_S = 30.0  # over which steps per second are measured


@dataclass(frozen=True, kw_only=True)
class RunProgress:
    name: str
    simulated: bool
    done: int
    planned: int
    success_percent: dict[str, float | None]  # of the episodes that are done
    unit: str = "episodes"
    paid: str = ""  # dollars or tokens; empty while nothing has been billed
    state: str = ""  # why it is waiting or has stopped; empty while it runs


@dataclass(frozen=True, kw_only=True)
class Progress:
    runs: list[RunProgress]
    starting: bool
    steps_per_s: float
    waiting: dict[str, int]
    seconds_left: float | None


class ProgressTracker:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._samples: deque[tuple[float, int]] = deque()
        self._scores: dict[int, tuple[int, dict[str, float | None]]] = {}  # by run: episodes done, and their rates

    def read(self, waiting: Counter[str]) -> Progress:
        driver, rate = self._driver, self._rate()
        queued = sum(limiter.queued for limiter in driver.limiters.values())
        waiting = waiting - Counter(model=queued) + Counter({"rate limit": queued})
        left = 0.0
        for state in (run.state for run in driver.runs if not run.admission.stopped):
            finished = [outcome.health["steps"] for outcome in state.outcomes.values()]
            left += steps_left(finished, state.steps.values(), state.task.max_steps)
        return Progress(
            runs=[self._run(run_id, run) for run_id, run in enumerate(driver.runs)],
            starting=not driver.concurrency,
            steps_per_s=rate,
            waiting=dict(waiting.most_common()),
            seconds_left=left / rate if rate and driver.steps >= 2 * driver.concurrency else None,  # once up to speed
        )

    def _rate(self) -> float:
        now, steps = time.monotonic(), self._driver.steps
        if not self._driver.concurrency:
            self._samples.clear()
        self._samples.append((now, steps))
        while len(self._samples) > 2 and now - self._samples[0][0] > _WINDOW_S:
            self._samples.popleft()
        then, before = self._samples[0]
        return (steps - before) / (now - then) if now > then else 0.0

    def _run(self, run_id: int, run: LiveRun) -> RunProgress:
        state, admission = run.state, run.admission
        done, analysis = len(state.outcomes), TASK_ANALYSES[state.manifest.settings.task]
        if run_id not in self._scores or self._scores[run_id][0] != done:
            self._scores[run_id] = done, {rate: _percent(state, rate) for rate in analysis.running}
        note = "waiting for its server" if run.model in self._driver.awaited else admission.stopped
        if run.batches:
            note = run.batches.state or note
        billed, has_price = admission.billed, admission.costs and admission.costs.price
        paid = format_dollars(billed.dollars) if has_price else f"{billed.tokens:,.0f} tokens"
        return RunProgress(
            name=run.label,
            simulated=admission.simulated or state.manifest.simulated,
            paid=paid if billed.tokens else "",
            state=(note or "") if state.steps else "",
            done=done,
            unit=analysis.unit,
            planned=len(state.manifest.episodes),
            success_percent=self._scores[run_id][1],
        )


def _percent(state: RunState, rate: str) -> float | None:
    scored = [outcome.metrics for outcome in state.outcomes.values() if outcome.metrics]
    values = [x for x, _ in TASK_ANALYSES[state.manifest.settings.task].values(scored, rate)]
    return 100 * sum(values) / len(values) if values else None


def steps_left(finished: Collection[float], unfinished: Collection[int], max_steps: int) -> float:
    """Estimates the steps still to run, from the steps so far of finished and of unfinished episodes.

    Short episodes finish first, so their mean is too low. All steps divided by the episodes that ended is not.
    """
    per_ending = (sum(finished) + sum(unfinished)) / len(finished) if finished else max_steps
    return sum(min(per_ending, max_steps - steps) for steps in unfinished)
