"""Real runs at several concurrencies, each measured once all its episodes are under way.

The engine benchmark as tables and as a plot.

Simulated models of unequal latency in one sweep, against the slowest of them alone.
"""

import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil

from clawfleet.analysis.profiling import Stages, stage_total
from clawfleet.api import sweep
from clawfleet.bench import report
from clawfleet.bench.harness import ACTORS, process_title
from clawfleet.driver.config import load_runs
from clawfleet.driver.launch import launch, timing_between
from clawfleet.driver.main_loop import ClockReading, Driver
from clawfleet.driver.sweep import SweepConfig
from clawfleet.engine.ports import FleetError
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.errors import InputError
from clawfleet.mock.server import simulated_model
from clawfleet.mock.settings import MockSettings
from clawfleet.utils.machine import usable_cpus, used_memory, versions
from clawfleet.utils.timing import STAGES

ROLES = ("driver", *ACTORS, "other")  # of processes; the others are Ray's own
_LEAST_STEPS = 3  # in a window
_MEMORY_EVERY_S = 5.0


def measure(
    config: RunConfig, levels: Sequence[int], latency_s: float, seconds: float, repeats: int, say: Callable[[str], None]
) -> dict[str, Any]:
    """With no model config, the planner asks the simulated provider. `config.output` is not used."""
    simulated = not config.model_config
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="clawfleet-bench-")))
        if simulated:
            model = stack.enter_context(simulated_model(MockSettings(seed=config.seed, latency_s=latency_s)))
            config = replace(config, model_config=model)
        plan = HumanClawTask(config)
        plan.check_inputs()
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


class MeasurementWindows:
    """Cuts a run into a warm-up and `repeats` windows. Each lasts `seconds`, and a step for every live episode."""

    def __init__(self, seconds: float, repeats: int) -> None:
        self.marks: list[ClockReading] = []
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
        last = (self.marks or driver.clock_readings)[-1]
        if now - last.at >= self._seconds and driver.steps - last.steps >= max(driver.concurrency, _LEAST_STEPS):
            self.marks.append(ClockReading.now(driver.steps))
            self.cpu_s.append(cpu_by_role())
        return self.done

    @property
    def done(self) -> bool:
        return len(self.marks) > self._repeats


def _point(config: RunConfig, seconds: float, repeats: int) -> dict[str, Any]:
    windows = MeasurementWindows(seconds, repeats)
    launch(*load_runs([config]), watch=windows)
    driver, marks = windows.driver, windows.marks
    if cause := driver.runs[0].admission.stopped or next(iter(driver.runs[0].state.causes.values()), None):
        raise FleetError(cause)
    if not windows.done or len(driver.jobs) - len(driver.runs[0].state.outcomes) < driver.concurrency:
        raise InputError(f"episodes {config.episodes}: ran out at concurrency {config.concurrency}; give more")
    ledger = driver.runs[0].state
    entry = ledger.manifest.launches[-1]
    whole = timing_between(driver.timeline, marks[0], marks[-1], entry)
    rate = report.spread([(b.steps - a.steps) / (b.at - a.at) for a, b in pairwise(marks)])
    steps = marks[-1].steps - marks[0].steps
    cpu_s = {role: windows.cpu_s[-1][role] - windows.cpu_s[0][role] for role in ROLES}
    limit = ceiling(whole["stages"], steps, driver.concurrency, usable_cpus())
    # Short episodes end first, so count all the steps played for each ending.
    per_episode = min(driver.steps / len(ledger.outcomes) if ledger.outcomes else math.inf, ledger.task.max_steps)
    return {
        "concurrency": driver.concurrency,
        "steps_per_s": rate,
        "episodes_per_hour": 3600 * whole["steps_per_s"] / per_episode,
        "ceiling_steps_per_s": limit,
        "efficiency": whole["steps_per_s"] / limit,
        "overhead_ms": overhead(cpu_s, whole["stages"], steps),
        "work_ms": 1e3 * stage_total(whole["stages"], "cpu_s", "motion", "world", "open") / steps,
        "bottleneck": whole["bottleneck"],
        "use": whole["use"],
        "stages": whole["stages"],
        "peak_memory_mb": round(windows.peak_bytes / 1e6),
        "startup_s": entry["timing"]["startup_s"],
        "simulated": driver.runs[0].admission.simulated,
    }


def ceiling(stages: Stages, steps: int, concurrency: int, cores: int) -> float:
    """Steps a second if nothing queued and nothing but motion and worlds took any CPU time."""
    world_s = stage_total(stages, "cpu_s", "world", "open")
    motion_s = stage_total(stages, "cpu_s", "motion")
    latency_s = (
        stage_total(stages, "busy_s", "model") + world_s + min(motion_s, stage_total(stages, "busy_s", "motion"))
    )
    return steps / max(latency_s / concurrency, (world_s + motion_s) / cores)


def cpu_by_role() -> dict[str, float]:
    """CPU seconds so far. The driver's include those of the simulated provider, which is one of its threads."""
    seconds: dict[str, float] = dict.fromkeys(ROLES, 0.0) | {"driver": time.process_time()}
    for process in psutil.Process().children(recursive=True):
        role = next((role for role, begins in ACTORS.items() if process_title(process).startswith(begins)), "other")
        with suppress(psutil.Error):
            seconds[role] += sum(process.cpu_times()[:2])
    return seconds


def overhead(cpu_s: Mapping[str, float], stages: Stages, steps: int) -> dict[str, float]:
    """Milliseconds of CPU time a step that each kind of process spent on anything but motion and worlds."""
    work_s = {
        "motion server": stage_total(stages, "cpu_s", "motion"),
        "simulator": stage_total(stages, "cpu_s", "world", "open"),
    }
    return {role: 1e3 * (cpu_s[role] - work_s.get(role, 0.0)) / steps for role in ROLES}


_POINTS = ("p50", "p95", "p99")


def describe(result: dict[str, Any]) -> str:
    points = result["points"]
    rows = [
        ["live", "steps/s", "episodes/h", "efficiency", "batch, max", "motion", "simulators", "cores", "MB", "limit"]
    ]
    for point in points:
        motion = point["stages"].get("motion")
        rows.append(
            [
                str(point["concurrency"]),
                report.show_spread(point["steps_per_s"]),
                f"{point['episodes_per_hour']:,.0f}",
                f"{point['efficiency']:.0%}",
                f"{motion['mean_batch']:.1f}, {motion['max_batch']}" if motion else "none",
                *(f"{point['use'][device]:.0%}" for device in ("motion", "simulators", "cores")),
                f"{point['peak_memory_mb']:,}",
                point["bottleneck"],
            ]
        )
    stages = [["live", "stage", "calls", *(f"{part} {p}" for part in ("queue", "service") for p in _POINTS)]]
    for point in points:
        for name, stage in point["stages"].items():
            times = (f"{1e3 * stage[part][p]:,.1f}" for part in ("queue_s", "service_s") for p in _POINTS)
            stages.append([str(point["concurrency"]), name, str(stage["calls"]), *times])
    costs = [["live", "motion and worlds", *points[0]["overhead_ms"]]]
    for point in points:
        parts = point["work_ms"], *point["overhead_ms"].values()
        costs.append([str(point["concurrency"]), *(f"{part:.1f}" for part in parts)])
    best = max(points, key=lambda point: point["steps_per_s"]["median"])
    return "\n\n".join(
        [
            f"{report.heading(result)}\n{_title(result)}",
            report.table(rows),
            f"CPU milliseconds a step: the work, and what each kind of process adds\n{report.table(costs)}",
            f"Milliseconds a call\n{report.table(stages)}",
            f"Most steps a second at concurrency {best['concurrency']}, where the bottleneck is {best['bottleneck']}.",
        ]
    )


def draw(result: dict[str, Any], path: Path) -> None:
    points = sorted(result["points"], key=lambda point: point["concurrency"])
    live = [point["concurrency"] for point in points]
    low, median, high = ([point["steps_per_s"][key] for point in points] for key in ("min", "median", "max"))
    with report.plot(path, _title(result), panels=2) as (rate, queue):
        rate.plot(live, [point["ceiling_steps_per_s"] for point in points], "k--", label="ceiling")
        rate.plot(live, median, "o-", label="measured")
        rate.fill_between(live, low, high, alpha=0.25)
        rate.set(ylabel="steps a second", yscale="log")
        for name in STAGES:
            waits = [
                1e3 * point["stages"][name]["queue_s"]["p95"] if name in point["stages"] else None for point in points
            ]
            queue.plot(live, waits, "o-", label=name)
        queue.set(ylabel="queueing, p95 (ms)", yscale="log")
        for axes in rate, queue:
            axes.set(xscale="log", xlabel="live episodes")
            axes.set_xticks(live, map(str, live))
            axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
            axes.legend(frameon=False)


def _title(result: dict[str, Any]) -> str:
    work = result["workload"]
    model = "".join(filter(str.isprintable, work["model"])) + (" (simulated)" if result["simulated"] else "")
    if work["latency_s"] is not None:
        model = f"simulated provider, median {work['latency_s']:g} s"
    return f"{model}; {work['episodes']}; {work['weights']} in {work['precision']} on {work['device']}"


_SPREAD = 8  # the slowest model's latency over the quickest's


def measure_sweep(models: int, slowest_s: float, flags: dict[str, Any], say: Callable[[str], None]) -> dict[str, Any]:
    """The slowest model gets the same replies and latencies both times."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="clawfleet-bench-")))
        latencies = np.geomspace(slowest_s, slowest_s / _SPREAD, models).tolist()
        paths = [stack.enter_context(simulated_model(MockSettings(latency_s=each))) for each in latencies]
        rows = (f'[[models]]\nname = "m{n}"\nconfig = {json.dumps(str(path))}\n' for n, path in enumerate(paths))
        (folder / "sweep.toml").write_text("".join(rows), encoding="utf-8")
        config, timed = SweepConfig(file=folder / "sweep.toml", flags=flags), {}
        for name, only in (("together", []), ("alone", ["m0"])):  # this order gives the sweep the cold start
            say(name)
            timed[name] = _timed(replace(config, output=folder / name, only=only))
    ratios = {key: timed["together"][key] / timed["alone"][key] for key in ("wall_s", "playing_s")}
    return {**timed, "ratio": ratios, "latencies_s": latencies, "workload": flags, "hardware": report.hardware()}


def describe_sweep(result: dict[str, Any]) -> str:
    rows = [["", "wall s", "playing s", "steps", "cores busy"]]
    for name, title in (("alone", "the slowest alone"), ("together", f"all {len(result['latencies_s'])}")):
        row = result[name]
        rows.append(
            [title, f"{row['wall_s']:.1f}", f"{row['playing_s']:.1f}", str(row["steps"]), f"{row['cores']:.0%}"]
        )
    return report.table([*rows, ["ratio", *(f"{ratio:.2f}" for ratio in result["ratio"].values()), "", ""]])


def _timed(config: SweepConfig) -> dict[str, float]:
    began = time.monotonic()
    results = sweep(config)
    if cause := next((result.cause for result in results if result.cause), None):
        raise FleetError(cause)
    timing = results[0].timing
    assert timing
    return {
        "wall_s": time.monotonic() - began,
        "playing_s": timing["playing_s"],
        "steps": sum(result.health["steps"] for result in results),
        "cores": timing["use"]["cores"],
    }
