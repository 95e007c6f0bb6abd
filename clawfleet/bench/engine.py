"""The throughput of whole runs.

`bench engine` measures real runs at several concurrencies, each once all its episodes are under way. `bench sweep`
times a sweep over simulated models of unequal latency, against the slowest of them alone.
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
from clawfleet.bench.harness import ACTORS, actor_role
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
from clawfleet.utils.machine import usable_cpus, used_memory
from clawfleet.utils.timing import STAGES

ROLES = ("driver", *ACTORS, "other")  # of processes; `other` stands for Ray's own
_MIN_STEPS = 3  # in a window
_MEMORY_EVERY_S = 5.0
_PERCENTILES = ("p50", "p95", "p99")
_LATENCY_RANGE = 8  # in `bench sweep`, the slowest model's latency over the quickest's


def measure(
    config: RunConfig,
    levels: Sequence[int],
    latency_s: float,
    seconds: float,
    repeats: int,
    say: Callable[[str], None],
    after_each: Callable[[RunConfig, dict[str, Any]], None] | None = None,
) -> dict[str, Any]:
    """Makes one run at each concurrency in `levels`, in a temporary folder instead of `config.output`.

    With no model config, the planner asks the simulated provider. `after_each` gets each run's config and figures,
    while its folder still exists.
    """
    simulated = not config.model_config
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="clawfleet-bench-")))
        if simulated:
            model = stack.enter_context(simulated_model(MockSettings(seed=config.seed, latency_s=latency_s)))
            config = replace(config, model_config=model)
        task = HumanClawTask(config)
        task.check_inputs()
        if len(task.episodes) < max(levels):
            raise InputError(f"--concurrency {max(levels)}: episodes {config.episodes} are only {len(task.episodes)}")
        points = []
        for index, level in enumerate(levels):
            say(f"concurrency {level}")
            at_level = replace(config, output=folder / str(index), concurrency=level)
            points.append(_measure_point(at_level, seconds, repeats))
            if after_each:
                after_each(at_level, points[-1])
    assert task.model
    return {
        "simulated": any(point["simulated"] for point in points),
        "points": points,
        "workload": {
            "model": task.model.model,
            "latency_s": latency_s if simulated else None,
            "episodes": str(config.episodes),
            "weights": task.weights.name,
            "precision": config.precision,
            "device": task.device,
            "seed": config.seed,
            "repeats": repeats,
        },
        **report.machine_info("torch", "ray", "numpy"),
    }


class MeasurementWindows:
    """Watches a launch, and ends it after a warm-up and `repeats` windows.

    Each lasts at least `seconds`, and until there has been a step for every live episode.
    """

    def __init__(self, seconds: float, repeats: int) -> None:
        self.readings: list[ClockReading] = []
        self.cpu_s: list[dict[str, float]] = []  # by role, at each reading
        self.peak_bytes = 0
        self._seconds, self._repeats = seconds, repeats
        self._memory_read_at = 0.0

    def __call__(self, driver: Driver) -> bool:
        self.driver, now = driver, time.monotonic()
        if not driver.concurrency:
            return False
        if now - self._memory_read_at > _MEMORY_EVERY_S:
            self.peak_bytes, self._memory_read_at = max(self.peak_bytes, used_memory()), now
        last = (self.readings or driver.clock_readings)[-1]
        if now - last.at >= self._seconds and driver.steps - last.steps >= max(driver.concurrency, _MIN_STEPS):
            self.readings.append(ClockReading.now(driver.steps))
            self.cpu_s.append(cpu_by_role())
        return self.done

    @property
    def done(self) -> bool:
        return len(self.readings) > self._repeats


def _measure_point(config: RunConfig, seconds: float, repeats: int) -> dict[str, Any]:
    windows = MeasurementWindows(seconds, repeats)
    launch(*load_runs([config]), watch=windows)
    driver, readings = windows.driver, windows.readings
    admission, state = driver.runs[0].admission, driver.runs[0].state
    if cause := admission.stopped or next(iter(state.causes.values()), None):
        raise FleetError(cause)
    if not windows.done or len(driver.jobs) - len(state.outcomes) < driver.concurrency:
        raise InputError(f"episodes {config.episodes}: ran out at concurrency {config.concurrency}; give more")
    entry = state.manifest.launches[-1]
    whole = timing_between(driver.timeline, readings[0], readings[-1], entry)
    rate = report.spread([(b.steps - a.steps) / (b.at - a.at) for a, b in pairwise(readings)])
    steps = readings[-1].steps - readings[0].steps
    cpu_s = {role: windows.cpu_s[-1][role] - windows.cpu_s[0][role] for role in ROLES}
    limit = ceiling(whole["stages"], steps, driver.concurrency, usable_cpus())
    # Short episodes end first, so their mean length is too low. Divide all steps made by the episodes that ended.
    per_episode = min(driver.steps / len(state.outcomes) if state.outcomes else math.inf, state.task.max_steps)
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
        "simulated": admission.simulated,
    }


def ceiling(stages: Stages, steps: int, concurrency: int, cores: int) -> float:
    """Steps a second if nothing queued and nothing but motion and worlds took any CPU time."""
    world_s = stage_total(stages, "cpu_s", "world", "open")
    motion_s = stage_total(stages, "cpu_s", "motion")
    model_s, motion_busy_s = stage_total(stages, "busy_s", "model"), stage_total(stages, "busy_s", "motion")
    latency_s = model_s + world_s + min(motion_s, motion_busy_s)
    return steps / max(latency_s / concurrency, (world_s + motion_s) / cores)


def cpu_by_role() -> dict[str, float]:
    """CPU seconds so far. The driver's include those of the simulated provider, which is one of its threads."""
    seconds: dict[str, float] = dict.fromkeys(ROLES, 0.0) | {"driver": time.process_time()}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds[actor_role(process)] += sum(process.cpu_times()[:2])
    return seconds


def overhead(cpu_s: Mapping[str, float], stages: Stages, steps: int) -> dict[str, float]:
    """Milliseconds of CPU time a step that each kind of process spent on anything but motion and worlds."""
    work_s = {
        "motion server": stage_total(stages, "cpu_s", "motion"),
        "simulator": stage_total(stages, "cpu_s", "world", "open"),
    }
    return {role: 1e3 * (cpu_s[role] - work_s.get(role, 0.0)) / steps for role in ROLES}


def describe(result: dict[str, Any]) -> str:
    points = result["points"]
    rows = [
        ["live", "steps/s", "episodes/h", "efficiency", "batch, max", "motion", "simulators", "cores", "MB", "limit"]
    ]
    costs = [["live", "motion and worlds", *points[0]["overhead_ms"]]]
    stages = [["live", "stage", "calls", *(f"{part} {p}" for part in ("queue", "service") for p in _PERCENTILES)]]
    for point in points:
        live, motion = str(point["concurrency"]), point["stages"].get("motion")
        rates = report.show_spread(point["steps_per_s"]), f"{point['episodes_per_hour']:,.0f}"
        batch = f"{motion['mean_batch']:.1f}, {motion['max_batch']}" if motion else "none"
        use = (f"{point['use'][device]:.0%}" for device in ("motion", "simulators", "cores"))
        memory = f"{point['peak_memory_mb']:,}"
        rows.append([live, *rates, f"{point['efficiency']:.0%}", batch, *use, memory, point["bottleneck"]])
        costs.append([live, *(f"{ms:.1f}" for ms in (point["work_ms"], *point["overhead_ms"].values()))])
        for name, stage in point["stages"].items():
            times = (f"{1e3 * stage[part][p]:,.1f}" for part in ("queue_s", "service_s") for p in _PERCENTILES)
            stages.append([live, name, str(stage["calls"]), *times])
    best = max(points, key=lambda point: point["steps_per_s"]["median"])
    return "\n\n".join(
        [
            f"{report.heading(result)}\n{title(result)}",
            report.table(rows),
            f"CPU milliseconds a step: the work, and what each kind of process adds\n{report.table(costs)}",
            f"Milliseconds a call\n{report.table(stages)}",
            f"Most steps a second at concurrency {best['concurrency']}, where the bottleneck is {best['bottleneck']}.",
        ]
    )


def draw(result: dict[str, Any], path: Path) -> None:
    points = sorted(result["points"], key=lambda point: point["concurrency"])
    live = [point["concurrency"] for point in points]
    with report.plot(path, title(result), panels=2) as (rate, queue):
        rate.plot(live, [point["ceiling_steps_per_s"] for point in points], "k--", label="ceiling")
        report.plot_spreads(rate, live, [point["steps_per_s"] for point in points], "measured", alpha=0.25)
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


def title(result: dict[str, Any]) -> str:
    work = result["workload"]
    model = "".join(filter(str.isprintable, work["model"])) + (" (simulated)" if result["simulated"] else "")
    if work["latency_s"] is not None:
        model = f"simulated provider, median {work['latency_s']:g} s"
    return f"{model}; {work['episodes']}; {work['weights']} in {work['precision']} on {work['device']}"


def measure_sweep(models: int, slowest_s: float, flags: dict[str, Any], say: Callable[[str], None]) -> dict[str, Any]:
    """Times the sweep, and then its slowest model alone, which gets the same replies and latencies both times."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="clawfleet-bench-")))
        latencies = np.geomspace(slowest_s, slowest_s / _LATENCY_RANGE, models).tolist()
        paths = [stack.enter_context(simulated_model(MockSettings(latency_s=each))) for each in latencies]
        rows = (f'[[models]]\nname = "m{n}"\nconfig = {json.dumps(str(path))}\n' for n, path in enumerate(paths))
        (folder / "sweep.toml").write_text("".join(rows), encoding="utf-8")
        config, timed = SweepConfig(file=folder / "sweep.toml", flags=flags), {}
        for name, only in (("together", []), ("alone", ["m0"])):  # the first also pays for the cold start
            say(name)
            timed[name] = _time_sweep(replace(config, output=folder / name, only=only))
    ratios = {key: timed["together"][key] / timed["alone"][key] for key in ("wall_s", "playing_s")}
    return {**timed, "ratio": ratios, "latencies_s": latencies, "workload": flags, "hardware": report.hardware()}


def describe_sweep(result: dict[str, Any]) -> str:
    rows = [["", "wall s", "running s", "steps", "cores busy"]]
    for name, label in (("alone", "the slowest alone"), ("together", f"all {len(result['latencies_s'])}")):
        row = result[name]
        rows.append(
            [label, f"{row['wall_s']:.1f}", f"{row['playing_s']:.1f}", str(row["steps"]), f"{row['cores']:.0%}"]
        )
    return report.table([*rows, ["ratio", *(f"{ratio:.2f}" for ratio in result["ratio"].values()), "", ""]])


def _time_sweep(config: SweepConfig) -> dict[str, float]:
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
