"""How far the runs have got, as plain numbers for the progress display."""

import time
from collections import Counter, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from clawfleet.analysis.results import TASK_ANALYSES
from clawfleet.driver.main_loop import ClockReading, Driver, LiveRun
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
    tokens: float = 0  # billed over all the run's launches
    dollars: float | None = None  # for those tokens; None if the model has no price
    state: str = ""  # why it is waiting or has stopped; empty while it runs


@dataclass(frozen=True, kw_only=True)
class Progress:
    runs: list[RunProgress]
    starting: bool
    replaying: int = 0  # episodes that are still simulating the steps of an earlier launch
    share_done: float = 0.0  # of the steps that the runs are expected to take, from 0 to 1
    steps_per_s: float
    waiting: dict[str, int]
    seconds_left: float | None


class _Sample(NamedTuple):
    at: float
    steps: int
    model_calls: int  # in flight


class ProgressTracker:
    """Follows one launch. Call `tick` at regular times, and `read` after it."""

    def __init__(self, driver: Driver, clock: Callable[[], float] = time.monotonic) -> None:
        self._driver, self._clock = driver, clock
        self._samples: deque[_Sample] = deque()
        self._scores: dict[int, tuple[int, dict[str, float | None]]] = {}  # by run: episodes done, and their rates
        self._keys: list[set[str]] = [set() for _ in driver.runs]  # a pilot or an extension leaves some episodes out
        for run_id, episode in driver.jobs:
            self._keys[run_id].add(episode.key)
        # A resumed episode first simulates its journal's steps again, which takes time and makes no new step.
        journalled = (driver.runs[run_id].state.steps[episode.key] for run_id, episode in driver.jobs)
        self._to_replay = {job_id: steps for job_id, steps in enumerate(journalled) if steps}
        self._replaying = 0
        self.replayed: ClockReading | None = None  # when the episodes that started first had caught up

    def tick(self) -> None:
        """Notes whether the replay is over."""
        if self._to_replay and self._driver.tracks:
            self._replaying = sum(map(self._is_replaying, self._to_replay))
            if not self._replaying:  # any later replay is spread over the launch, and counts as its ordinary work
                self._to_replay, self.replayed = {}, ClockReading.now(self._driver.steps)
                self._samples.clear()

    def _is_replaying(self, job_id: int) -> bool:
        driver, journalled = self._driver, self._to_replay[job_id]
        run_id, episode = driver.jobs[job_id]
        state = driver.runs[run_id].state
        is_live = job_id in driver.tracks and episode.key not in state.causes
        has_new_step = state.steps.get(episode.key) != journalled
        return is_live and not has_new_step and driver.timeline.simulated[job_id] < journalled

    def read(self, waiting: Counter[str]) -> Progress:
        driver = self._driver
        queued = sum(limiter.queued for limiter in driver.limiters.values())
        waiting = waiting - Counter(model=queued) + Counter({"rate limit": queued})
        rate, model_calls = self._rates(waiting["model"])
        made, left = self._steps()
        # However many episodes end, the longest one cannot go faster than its model answers. By Little's law a step
        # waits `model_calls / rate` seconds for that.
        work = max(sum(left), max(left, default=0) * model_calls)
        replayed_steps = self.replayed.steps if self.replayed else 0
        is_up_to_speed = rate and driver.steps - replayed_steps >= 2 * min(driver.concurrency, len(left))
        return Progress(
            runs=[self._run(run_id, run) for run_id, run in enumerate(driver.runs)],
            starting=not driver.concurrency,
            replaying=self._replaying,
            share_done=made / (made + sum(left)) if made else 0.0,
            steps_per_s=rate,
            waiting=dict(waiting.most_common()),
            seconds_left=work / rate if is_up_to_speed else None,
        )

    def _steps(self) -> tuple[float, list[float]]:
        """The steps made in all launches, and those that each episode is still expected to make in this one."""
        made, left = 0.0, []
        for run, keys in zip(self._driver.runs, self._keys, strict=True):
            state, max_steps = run.state, run.task.max_steps
            finished = [outcome.health["steps"] for outcome in state.outcomes.values()]
            made += sum(finished) + sum(state.steps.values())
            if not run.admission.stopped:
                length = steps_per_ending(finished, state.steps.values(), max_steps)
                going = (steps for key, steps in state.steps.items() if key in keys and key not in state.causes)
                left += [min(length, max_steps - steps) for steps in going]
        return made, left

    def _rates(self, model_calls: int) -> tuple[float, float]:
        """Steps a second and the mean number of model calls in flight, over the last moments of ordinary work."""
        driver, samples = self._driver, self._samples
        if not driver.tracks or self._to_replay:
            samples.clear()
        samples.append(last := _Sample(self._clock(), driver.steps, model_calls))
        while len(samples) > 2 and last.at - samples[0].at > _WINDOW_S:
            samples.popleft()
        seconds = last.at - samples[0].at
        rate = (last.steps - samples[0].steps) / seconds if seconds else 0.0
        return rate, sum(sample.model_calls for sample in samples) / len(samples)

    def _run(self, run_id: int, run: LiveRun) -> RunProgress:
        state, admission = run.state, run.admission
        done, analysis = len(state.outcomes), TASK_ANALYSES[state.manifest.settings.task]
        if run_id not in self._scores or self._scores[run_id][0] != done:
            self._scores[run_id] = done, {rate: _percent(state, rate) for rate in analysis.running}
        note = self._driver.server_state(run.model) or admission.stopped
        if run.batches:
            note = run.batches.state or note
        return RunProgress(
            name=run.label,
            simulated=admission.simulated or state.manifest.simulated,
            tokens=admission.billed.tokens,
            dollars=admission.billed.dollars if admission.costs and admission.costs.price else None,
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


def steps_per_ending(finished: Collection[float], unfinished: Collection[int], max_steps: int) -> float:
    """Estimates how many more steps an episode takes, from the steps so far of finished and of unfinished episodes.

    Short episodes finish first, so their mean is too low. All steps divided by the episodes that ended is not.
    """
    return (sum(finished) + sum(unfinished)) / len(finished) if finished else max_steps
