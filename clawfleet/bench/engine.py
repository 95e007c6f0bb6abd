"""Real runs at several concurrencies, each measured once all its episodes are under way."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from clawfleet.analysis.bottleneck import Stages, total
from clawfleet.bench import report
from clawfleet.bench.command import ACTORS, title
from clawfleet.bench.demo import simulated_model
from clawfleet.bench.mock import MockSettings
from clawfleet.engine.ports import FleetError
from clawfleet.errors import InputError
from clawfleet.runs.config import RunConfig
from clawfleet.runs.driver import Driver
from clawfleet.runs.launch import run_together
from clawfleet.runs.machine import usable_cpus, used_memory, versions
from clawfleet.runs.plan import prepare
from clawfleet.runs.timing import Mark, between

ROLES = ("driver", *ACTORS, "other")  # of processes; the others are Ray's own
_LEAST_STEPS = 3  # in a window
_MEMORY_EVERY_S = 5.0


def sweep(
    config: RunConfig, levels: Sequence[int], latency_s: float, seconds: float, repeats: int, say: Callable[[str], None]
) -> dict[str, Any]:
    """With no model config, the planner asks the simulated provider. `config.output` is not used."""
    simulated = not config.model_config
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="clawfleet-bench-")))
        if simulated:
            model = stack.enter_context(simulated_model(MockSettings(seed=config.seed, latency_s=latency_s)))
            config = replace(config, model_config=model)
        plan = prepare(config)
        if len(plan.episodes) < max(levels):
            raise InputError(f"--concurrency {max(levels)}: episodes {config.episodes} are only {len(plan.episodes)}")
        points = []
        for index, level in enumerate(levels):
            say(f"concurrency {level}")
            points.append(_point(replace(config, output=folder / str(index), concurrency=level), seconds, repeats))
    assert plan.model
    return {
        "simulated": any(point["simulated"] for point in points),
        "points": points,
        "workload": {
            "model": plan.model.model,
            "latency_s": latency_s if simulated else None,
            "episodes": str(config.episodes),
            "weights": plan.weights.name,
            "precision": config.precision,
            "device": plan.device,
            "seed": config.seed,
            "repeats": repeats,
        },
        "hardware": report.hardware(),
        "versions": versions("torch", "ray", "numpy"),
    }


class Windows:
    """Cuts a run into a warm-up and `repeats` windows. Each lasts `seconds`, and a step for every live episode."""

    def __init__(self, seconds: float, repeats: int) -> None:
        self.marks: list[Mark] = []
        self.cpu_s: list[dict[str, float]] = []  # at each mark
        self.peak_bytes = 0
        self._seconds, self._repeats = seconds, repeats
        self._weighed_at = 0.0

    def __call__(self, driver: Driver) -> bool:
        self.driver, now = driver, time.monotonic()
        if not driver.concurrency:
            return False
        if now - self._weighed_at > _MEMORY_EVERY_S:
            self.peak_bytes, self._weighed_at = max(self.peak_bytes, used_memory()), now
        last = (self.marks or driver.marks)[-1]
        if now - last.at >= self._seconds and driver.steps - last.steps >= max(driver.concurrency, _LEAST_STEPS):
            self.marks.append(Mark.now(driver.steps))
            self.cpu_s.append(cpu_by_role())
        return self.done

    @property
    def done(self) -> bool:
        return len(self.marks) > self._repeats


def _point(config: RunConfig, seconds: float, repeats: int) -> dict[str, Any]:
    windows = Windows(seconds, repeats)
    run_together([config], watch=windows)
    driver, marks = windows.driver, windows.marks
    if cause := driver.gates[0].stopped or next(iter(driver.ledgers[0].causes.values()), None):
        raise FleetError(cause)
    if not windows.done or len(driver.jobs) - len(driver.ledgers[0].outcomes) < driver.concurrency:
        raise InputError(f"episodes {config.episodes}: ran out at concurrency {config.concurrency}; give more")
    ledger = driver.ledgers[0]
    launch = ledger.manifest.launches[-1]
    whole = between(driver.timeline, marks[0], marks[-1], launch)
    rate = report.spread([(b.steps - a.steps) / (b.at - a.at) for a, b in pairwise(marks)])
    steps = marks[-1].steps - marks[0].steps
    cpu_s = {role: windows.cpu_s[-1][role] - windows.cpu_s[0][role] for role in ROLES}
    limit = ceiling(whole["stages"], steps, driver.concurrency, usable_cpus())
    # Short episodes end first, so count all the steps played for each ending.
    per_episode = min(driver.steps / len(ledger.outcomes) if ledger.outcomes else math.inf, ledger.plan.max_steps)
    return {
        "concurrency": driver.concurrency,
        "steps_per_s": rate,
        "episodes_per_hour": 3600 * whole["steps_per_s"] / per_episode,
        "ceiling_steps_per_s": limit,
        "efficiency": whole["steps_per_s"] / limit,
        "overhead_ms": overhead(cpu_s, whole["stages"], steps),
        "work_ms": 1e3 * total(whole["stages"], "cpu_s", "motion", "world", "open") / steps,
        "bottleneck": whole["bottleneck"],
        "use": whole["use"],
        "stages": whole["stages"],
        "peak_memory_mb": round(windows.peak_bytes / 1e6),
        "startup_s": launch["timing"]["startup_s"],
        "simulated": driver.gates[0].simulated,
    }


def ceiling(stages: Stages, steps: int, concurrency: int, cores: int) -> float:
    """Steps a second if nothing queued and nothing but motion and worlds took any CPU time."""
    world_s = total(stages, "cpu_s", "world", "open")
    motion_s = total(stages, "cpu_s", "motion")
    latency_s = total(stages, "busy_s", "model") + world_s + min(motion_s, total(stages, "busy_s", "motion"))
    return steps / max(latency_s / concurrency, (world_s + motion_s) / cores)


def cpu_by_role() -> dict[str, float]:
    """CPU seconds so far. The driver's include those of the simulated provider, which is one of its threads."""
    seconds: dict[str, float] = dict.fromkeys(ROLES, 0.0) | {"driver": time.process_time()}
    for process in psutil.Process().children(recursive=True):
        role = next((role for role, begins in ACTORS.items() if title(process).startswith(begins)), "other")
        with suppress(psutil.Error):
            seconds[role] += sum(process.cpu_times()[:2])
    return seconds


def overhead(cpu_s: Mapping[str, float], stages: Stages, steps: int) -> dict[str, float]:
    """Milliseconds of CPU time a step that each kind of process spent on anything but motion and worlds."""
    work_s = {"motion server": total(stages, "cpu_s", "motion"), "simulator": total(stages, "cpu_s", "world", "open")}
    return {role: 1e3 * (cpu_s[role] - work_s.get(role, 0.0)) / steps for role in ROLES}
