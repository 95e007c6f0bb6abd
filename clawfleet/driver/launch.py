"""Launches runs: opens their folders, starts a fleet, runs the driver, and records the launch however it ends."""

import asyncio
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from datetime import datetime, timezone
from itertools import cycle
from threading import Event
from typing import Any

import uvloop

from clawfleet.actors.in_process import InProcessFleet
from clawfleet.actors.ray_setup import join_cluster, local_ray
from clawfleet.analysis import profiling
from clawfleet.analysis.base import RunResult
from clawfleet.analysis.profiling import Timeline, write_trace
from clawfleet.driver.config import LaunchOptions, RunSpec
from clawfleet.driver.main_loop import ClockReading, Driver, Fleet
from clawfleet.driver.progress import Progress, ProgressTracker
from clawfleet.driver.resume import nearest_existing
from clawfleet.driver.run_state import RunState, open_run_state
from clawfleet.driver.server_monitor import describe_prefix_cache
from clawfleet.driver.sources import record_sources
from clawfleet.engine.metrics.spend import merge_groups
from clawfleet.engine.ports import FleetError, MotionSetup
from clawfleet.engine.release.paper import published_row
from clawfleet.engine.store.sweep_order import write_sweep_order
from clawfleet.engine.tasks.base import Task
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.vlm.config import price_of
from clawfleet.schedulers.sizing import FleetSize
from clawfleet.utils.files import lock_folder
from clawfleet.utils.machine import environment, usable_cpus

PILOT = "only a pilot has been played"  # the stored cause of a run that `--pilot` left incomplete
STEP_BYTES = 120_000  # journal and rollout files, with the paper's prompts and HSSD's median count of loose objects
_TICK_S = 0.25
_CHECKPOINT_S = 10.0  # between two writes of any run's `run.json` during a launch
_log = logging.getLogger(__name__)

Display = Callable[[Progress], None]
# A benchmark's callback, which ends the launch by returning True. With one, episodes wait for the whole fleet.
Watch = Callable[[Driver], bool]
FleetFactory = Callable[[Driver, ExitStack], Fleet]


def launch(
    runs: Sequence[RunSpec],
    options: LaunchOptions,
    display: Display | None = None,
    watch: Watch | None = None,
    began: float | None = None,
    make_fleet: FleetFactory | None = None,
) -> list[RunResult]:
    """Executes the runs on one fleet. `began` is when the caller started to load them, for the start-up time."""
    began, interrupted = began or time.monotonic(), False
    with ExitStack() as folders:
        driver = _open_driver(runs, options, folders)
        entry, tracker = _record_start(driver), ProgressTracker(driver)
        try:
            if driver.jobs:
                with ExitStack() as stack:
                    fleet = make_fleet(driver, stack) if make_fleet else _open_fleet(driver, stack, watch is not None)
                    _drive_in_thread(driver, fleet, tracker, began, display, watch)
        except FleetError as error:
            driver.stop(str(error))
        except KeyboardInterrupt:
            interrupted = True
            raise
        finally:
            results = _record_end(driver, options, entry, began, tracker.replayed, interrupted)
    return results


def _open_driver(runs: Sequence[RunSpec], options: LaunchOptions, folders: ExitStack) -> Driver:
    if options.overall_budget:
        cause = "another job holds its overall budget; to run jobs side by side, give each model a budget instead"
        folders.enter_context(lock_folder(options.folder, cause))
    states = [folders.enter_context(open_run_state(run.task)) for run in runs]
    if options.labels:
        write_sweep_order(options.folder, options.labels)
    driver = Driver(runs, states, options)
    if with_videos := [state for state in states if exports_videos(state.task)]:
        from clawfleet.driver.video_export import exporting_videos  # slow to import

        folders.enter_context(exporting_videos(with_videos))
    return driver


def exports_videos(task: Task) -> bool:
    """Whether videos of finished episodes are drawn from their stored poses, as HumanCLAW's `--video` does."""
    return isinstance(task.config, RunConfig) and task.config.video


def _open_fleet(driver: Driver, stack: ExitStack, wait_for_all: bool) -> Fleet:
    config, resources, sizes = driver.task.config, driver.task.resources, driver.sizes
    if config.serial or not resources.simulator:
        motion = resources.motion and replace(resources.motion, threads=sizes.motion_threads)
        simulator = resources.simulator_on(resources.gpus, 0) if resources.simulator else None
        return InProcessFleet(sizes.concurrency, motion, simulator)
    stack.enter_context(join_cluster(resources.cluster_address) if resources.cluster_address else local_ray())
    from clawfleet.actors.fleet import RayFleet  # these two import Ray, which must be configured first
    from clawfleet.driver.nodes import ClusterNodes, local_node

    nodes = ClusterNodes(driver).watch() if resources.cluster_address else local_node(driver)
    return RayFleet(nodes, sizes, driver.task.run_episode.__module__, config.hang_timeout, wait_for_all)


def _drive_in_thread(
    driver: Driver, fleet: Fleet, tracker: ProgressTracker, began: float, display: Display | None, watch: Watch | None
) -> None:
    """Runs the driver on an event loop in a new thread, and shows its progress.

    Ctrl-C is then raised in this thread and never inside a write. And a caller that already runs an event loop, such
    as a notebook, can launch a run.
    """
    interrupted = Event()

    async def drive() -> None:
        driving, turns, checkpointed = asyncio.create_task(driver.drive(fleet)), cycle(driver.runs), began
        while not driving.done() and not interrupted.is_set():
            await asyncio.wait([driving], timeout=_TICK_S)
            tracker.tick()
            if (now := time.monotonic()) - checkpointed >= _CHECKPOINT_S:
                checkpointed = now
                _checkpoint(next(turns).state, now - began)
            if display:
                display(tracker.read(fleet.waiting))
            if watch and watch(driver):
                break
        if interrupted.is_set() and not driving.done():
            await driver.drain()
        driving.cancel()
        with suppress(asyncio.CancelledError):
            await driving

    with ThreadPoolExecutor(1, thread_name_prefix="driver") as thread:
        try:
            thread.submit(uvloop.run, drive()).result()
        finally:
            interrupted.set()


def _checkpoint(state: RunState, wall_s: float) -> None:
    """Records how far the launch has come, so that its time is still known if it is killed."""
    if state.steps_made != state.manifest.launches[-1].get("checkpoint", {}).get("steps", 0):
        state.record("checkpoint", {"wall_s": round(wall_s, 2), "steps": state.steps_made})


def _record_start(driver: Driver) -> dict[str, Any]:
    """Gives each run's `run.json` an entry for this launch, and returns the part that the entries share."""
    entry = {
        "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "environment": environment(),
        "serial": driver.task.config.serial,
        "cores": usable_cpus(),
        "gpus": driver.task.resources.gpus,
        "episodes": len(driver.jobs),
        "wanted_concurrency": driver.sizes.concurrency,
        **asdict(driver.sizes),
    }
    for run in driver.runs:
        price = run.admission.costs and run.admission.costs.price
        sources = {"sources": found.model_dump()} if (found := record_sources(run.task)) else {}
        run.state.begin(entry | {"price": price and price.model_dump()} | sources)
    log_warnings([(run.task, run.state.pending) for run in driver.runs], driver.sizes)
    return entry


def _record_end(
    driver: Driver,
    options: LaunchOptions,
    entry: dict[str, Any],
    began: float,
    replayed: ClockReading | None,
    interrupted: bool,
) -> list[RunResult]:
    entry.update(driver.fleet_report, concurrency=driver.concurrency, wall_s=round(time.monotonic() - began, 2))
    timing = _timing(driver, options, entry | {"steps": driver.steps}, began, replayed) if driver.steps else None
    results = []
    for run in driver.runs:
        state, admission = run.state, run.admission
        admission.close()
        state.manifest.launches[-1].pop("checkpoint", None)
        own = {
            "timing": state.steps_made and timing and timing | _own_timing(state.manifest.launches),
            "requests": admission.costs and admission.limiter.report(),
            "unanswered": admission.unanswered.tokens and admission.unanswered._asdict(),
            "unscored": [*map(asdict, merge_groups(admission.unscored))],
            "fingerprints": run.task.model and not run.task.model.at_vendor and sorted(admission.fingerprints),
            "early_stop": driver.early_stop and driver.early_stop.verdict(run.label),
        }
        state.manifest.launches[-1] |= entry | {"steps": state.steps_made} | {k: v for k, v in own.items() if v}
        cause = admission.stopped or (PILOT if options.pilot and not state.causes else None)
        results.append(replace(state.close("interrupted" if interrupted else cause, interrupted), name=run.label))
    return results


def _own_timing(launches: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """What one run adds to the timing that all the runs of a launch share."""
    cache = launches[-1].get("prefix_cache") or {}
    own = {
        "earlier": profiling.earlier_launches(launches[:-1]),
        "prefix_cache": cache.get("hit_rate") is not None and describe_prefix_cache(cache),
    }
    return {key: value for key, value in own.items() if value}


def _timing(
    driver: Driver, options: LaunchOptions, entry: dict[str, Any], began: float, replayed: ClockReading | None
) -> dict[str, Any]:
    """Where the launch's time went, and advice on its bottleneck. Also writes the trace, if one was asked for."""
    (ready, done), task = driver.clock_readings, driver.task
    # Replaying journals makes no step, so it would lower the rate and make the worlds look like the bottleneck.
    first = replayed if replayed and replayed.steps < done.steps else ready
    timing, startup_s = timing_between(driver.timeline, first, done, entry), ready.at - began
    if first is not ready:
        timing["replay_s"] = round(first.at - ready.at, 3)
    is_resumed = any(run.task.config.resume and len(run.state.manifest.launches) > 1 for run in driver.runs)
    limit = "start-up" if startup_s > timing["playing_s"] and not is_resumed else timing["bottleneck"]
    motion = task.resources.motion
    bfloat16_helps = limit == "motion" and motion is not None and _bfloat16_is_faster(motion)
    advice = profiling.bottleneck_advice(limit, timing["use"], entry, task.resources.motion_device, bfloat16_helps)
    if limit == "model" and task.model and task.model.batch:
        advice = "a batch takes as long as its provider needs; calls sent one by one are quicker, at the full price"
    timing = {"started": entry["started"], "startup_s": round(startup_s, 3), **timing}
    timing |= {"bottleneck": limit, "advice": advice}
    if task.config.trace:
        try:
            folder = task.folder / os.path.relpath(options.folder, task.output)
            timing["trace"] = write_trace(folder, driver.timeline, driver.tracks, began, ready.at).name
        except OSError as error:  # the scores must still be written
            _log.warning("the trace could not be written: %s", error)
    return timing


def timing_between(
    timeline: Timeline, first: ClockReading, last: ClockReading, launch: dict[str, Any]
) -> dict[str, Any]:
    """The throughput, utilisation and bottleneck between two readings of the clock."""
    seconds, stages = last.at - first.at, timeline.stages(first.at, last.at)
    cpu_s, cores = max(0.0, last.cpu_s - first.cpu_s), usable_cpus()
    if nodes := launch.get("nodes"):  # a cluster's actors are not the driver's child processes
        cpu_s, cores = profiling.stage_total(stages, "cpu_s", "motion", "world", "open"), sum(n["cores"] for n in nodes)
    use = profiling.utilisation(stages, seconds, launch, cpu_s, cores)
    return {
        "playing_s": round(seconds, 3),
        "steps_per_s": round((last.steps - first.steps) / seconds, 4),
        "use": use,
        "bottleneck": profiling.find_bottleneck(stages, use),
        "shares": profiling.time_shares(stages),
        "stages": stages,
    }


def _bfloat16_is_faster(motion: MotionSetup) -> bool:
    from clawfleet.engine.motion.inference import has_bfloat16

    return motion.precision == "float32" and (motion.device != "cpu" or has_bfloat16())


def log_warnings(runs: Sequence[tuple[Task, Sequence[Episode]]], sizes: FleetSize) -> None:
    """Logs what the user should know before the start. `runs` pairs each task with its pending episodes."""
    for warning in dict.fromkeys(warning for task, _ in runs for warning in _warnings(task, sizes)):
        _log.warning("%s", warning)
    needs, free = zip(*(disk_bytes(task, episodes) for task, episodes in runs), strict=True)
    if sum(needs) > free[0]:  # the runs share a disk
        folder = os.path.commonpath([task.output.absolute() for task, _ in runs])
        _log.warning("%s may need %.1f GB, but %.1f GB are free", folder, sum(needs) / 1e9, free[0] / 1e9)


def _warnings(task: Task, sizes: FleetSize) -> Iterator[str]:
    yield from task.warnings()
    if task.model and (task.model.at_vendor or published_row(task.model)) and not price_of(task.model):
        yield f"the price of {task.model.model} is unknown, so the bill is in tokens; add `price` to its config"
    if task.resources.workers_per_gpu and 4 * sizes.simulators <= min(usable_cpus(), sizes.concurrency):
        yield f"physics runs on {sizes.simulators} of {usable_cpus()} cores; leave --workers-per-gpu out to use more"


def disk_bytes(task: Task, episodes: Sequence[Episode]) -> tuple[int, int]:
    """The bytes that the episodes take if none ends early, and the bytes that are free."""
    return len(episodes) * task.max_steps * STEP_BYTES, shutil.disk_usage(nearest_existing(task.output)).free
