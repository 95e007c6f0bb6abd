"""Gives a driver its fleet and its event loop, and shows its progress until it ends."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from threading import Event

import uvloop

from clawfleet.actors.cluster import joined
from clawfleet.actors.local_ray import local_ray
from clawfleet.runs.driver import Driver, Fleet
from clawfleet.runs.progress import Gauge, Progress

Display = Callable[[Progress], None]
# A benchmark's look at the run, which True ends early. A watched run starts no episode until its whole fleet is up.
Watch = Callable[[Driver], bool]
_TICK_S = 0.25


def attend(driver: Driver, display: Display | None, watch: Watch | None) -> None:
    with ExitStack() as stack:
        fleet = driver.cells[0].plan.own_fleet(driver, stack) or _fleet(driver, stack, wait_for_all=watch is not None)
        # The loop has a thread of its own: Ctrl-C then lands here and never inside a write, and a caller that
        # already runs a loop, such as a notebook, can call in.
        leave = Event()
        thread = stack.enter_context(ThreadPoolExecutor(1, thread_name_prefix="driver"))
        stack.callback(leave.set)
        thread.submit(uvloop.run, _attend(driver, fleet, display, watch, leave)).result()


def _fleet(driver: Driver, stack: ExitStack, wait_for_all: bool) -> Fleet:
    plan = driver.cells[0].plan
    if plan.config.serial:
        from clawfleet.runs.serial import SerialFleet

        return SerialFleet(plan.motion(driver.sizes.motion_threads), plan.world_on(0))
    stack.enter_context(joined(plan.config.address) if plan.config.address else local_ray())
    from clawfleet.actors.fleet import RayFleet
    from clawfleet.runs.cluster_sites import ClusterSites
    from clawfleet.runs.sites import this_machine

    sites = ClusterSites(driver).watch() if plan.config.address else this_machine(driver)
    return RayFleet(sites, driver.sizes, plan.config.hang_timeout, wait_for_all)


async def _attend(driver: Driver, fleet: Fleet, display: Display | None, watch: Watch | None, leave: Event) -> None:
    driving, gauge = asyncio.create_task(driver.drive(fleet)), Gauge(driver)
    while not driving.done() and not leave.is_set():
        await asyncio.wait([driving], timeout=_TICK_S)
        if display:
            display(gauge.read(fleet.waiting))
        if watch and watch(driver):
            break
    if leave.is_set() and not driving.done():
        await driver.drain()
    driving.cancel()
    with suppress(asyncio.CancelledError):
        await driving
