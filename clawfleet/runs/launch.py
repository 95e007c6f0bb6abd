"""From configs to results: checks, folders, a fleet, and a clean end whatever happens."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from datetime import datetime, timezone
from threading import Event
from typing import Any

import uvloop

from clawfleet.actors.local_ray import local_ray
from clawfleet.analysis.results import RunResult
from clawfleet.analysis.trace import write_trace
from clawfleet.engine.ports import FleetError
from clawfleet.runs.config import RunConfig
from clawfleet.runs.driver import Driver, Fleet
from clawfleet.runs.ledger import manifest_for, open_ledger
from clawfleet.runs.machine import environment, usable_cpus
from clawfleet.runs.plan import Plan, prepare
from clawfleet.runs.progress import Meter, Progress
from clawfleet.runs.timing import between, with_advice
from clawfleet.runs.warnings import warnings
from clawfleet.schedulers.sizing import Sizes, size_fleet

Display = Callable[[Progress], None]
Watch = Callable[[Driver], bool]  # True ends the run early
_TICK_S = 0.25
_log = logging.getLogger(__name__)


def run(config: RunConfig) -> RunResult:
    """Plays every episode, or as many as can be played: see the result's `complete` and `cause`.

    Raises `InputError` for a bad setting or file, before anything starts. Ctrl-C leaves the run resumable.
    """
    return run_together([config])[0]


def run_together(
    configs: Sequence[RunConfig], display: Display | None = None, watch: Watch | None = None
) -> list[RunResult]:
    """Several runs on one fleet. They share the first one's world, weights, precision, devices and concurrency."""
    began, interrupted = time.monotonic(), False
    plans = [prepare(config) for config in configs]
    with ExitStack() as folders:
        driver = Driver([folders.enter_context(open_ledger(plan)) for plan in plans])
        sizes = _sizes(plans[0], len(driver.jobs))
        launch = {
            "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "environment": environment(),
            "serial": plans[0].config.serial,
            "cores": usable_cpus(),
            "gpus": plans[0].gpus,
            "episodes": len(driver.jobs),
            "wanted_concurrency": sizes.concurrency,
            **asdict(sizes),
        }
        for ledger in driver.ledgers:
            ledger.begin(launch)
            for warning in warnings(ledger.plan, ledger.pending, sizes):
                _log.warning(warning)
        try:
            if driver.jobs:
                _play(driver, plans[0], sizes, display, watch)
        except FleetError as error:
            driver.stop(str(error))
        except KeyboardInterrupt:
            interrupted = True
            raise
        finally:
            launch.update(
                renderers=driver.renderers, motion_checks=driver.motion_checks, concurrency=driver.concurrency
            )
            launch.update(steps=driver.steps, wall_s=round(time.monotonic() - began, 2))
            if driver.steps:
                launch["timing"] = _timing(driver, plans[0], launch, began)
            results = [
                ledger.close("interrupted" if interrupted else gate.stopped, interrupted)
                for ledger, gate in zip(driver.ledgers, driver.gates, strict=True)
            ]
    return results


def rehearse(config: RunConfig) -> dict[str, Any]:
    """A run's own checks, and what it would do. Starts nothing and writes nothing."""
    plan = prepare(config)
    manifest = manifest_for(plan)
    settings, sizes = manifest.settings, _sizes(plan, len(plan.episodes))
    for warning in warnings(plan, plan.episodes, sizes):
        _log.warning(warning)
    return {
        "output": str(plan.output),
        "agent": settings.name,
        "episodes": len(plan.episodes),
        "first_episode": plan.episodes[0].key,
        "world": settings.world,
        "weights": plan.weights.name,
        "prompts": settings.prompts["name"] if settings.prompts else "none",
        "gpus": list(plan.gpus),
        "motion_device": plan.device,
        "simulators": sizes.simulators,
        "concurrency": sizes.concurrency,
        "comparable": manifest.comparable,
        "differences": manifest.differences,
    }


def _timing(driver: Driver, plan: Plan, launch: dict[str, Any], began: float) -> dict[str, Any]:
    ready, done = driver.marks
    timing = with_advice(between(driver.timeline, ready, done, launch), ready.at - began, launch, plan)
    if plan.config.trace:
        try:
            timing["trace"] = write_trace(plan.output, driver.timeline, driver.seats, began, ready.at).name
        except OSError as error:  # the scores are still to be written
            _log.warning("the trace could not be written: %s", error)
    return timing


def _sizes(plan: Plan, episodes: int) -> Sizes:
    return size_fleet(
        cpus=usable_cpus(),
        episodes=episodes,
        concurrency=1 if plan.config.serial else plan.config.concurrency,
        width=plan.weights.architecture.hidden_dim,
        on_gpu=plan.device != "cpu",
        motion_devices=len(plan.devices),
        gpus=len(plan.gpus) if plan.habitat else 0,
        workers_per_gpu=plan.config.workers_per_gpu,
        sharing=plan.config.sharing,
    )


def _play(driver: Driver, plan: Plan, sizes: Sizes, display: Display | None, watch: Watch | None) -> None:
    config, motion = plan.config, plan.motion(sizes.motion_threads)
    worlds = [plan.habitat_on(simulator) for simulator in range(sizes.simulators)]
    with ExitStack() as stack:
        fleet: Fleet
        if config.serial:
            from clawfleet.runs.serial import SerialFleet

            fleet = SerialFleet(motion, worlds[0])
        else:
            stack.enter_context(local_ray())
            from clawfleet.actors.fleet import RayFleet

            fleet = RayFleet([replace(motion, device=d) for d in plan.devices[: sizes.motion_servers]], worlds, sizes)
        # The loop has a thread of its own: Ctrl-C then lands here and never inside a write, and a caller that
        # already runs a loop, such as a notebook, can call in.
        leave = Event()
        thread = stack.enter_context(ThreadPoolExecutor(1, thread_name_prefix="driver"))
        stack.callback(leave.set)
        thread.submit(uvloop.run, _attend(driver, fleet, sizes, display, watch, leave)).result()


async def _attend(
    driver: Driver, fleet: Fleet, sizes: Sizes, display: Display | None, watch: Watch | None, leave: Event
) -> None:
    driving, meter = asyncio.create_task(driver.drive(fleet, sizes)), Meter(driver)
    while not driving.done() and not leave.is_set():
        await asyncio.wait([driving], timeout=_TICK_S)
        if display:
            display(meter.read(fleet.waiting))
        if watch and watch(driver):
            break
    driving.cancel()
    with suppress(asyncio.CancelledError):
        await driving
