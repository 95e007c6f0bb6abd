"""What a node is to run: its motion servers, and its simulators with the episode that each tries out."""

import asyncio
import logging
import math
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from statistics import fmean

from clawfleet.actors.fleet import Site
from clawfleet.actors.nodes import this_node
from clawfleet.engine.ports import Trial
from clawfleet.runs.driver import Driver
from clawfleet.runs.machine import free_memory
from clawfleet.schedulers.sizing import (
    Demand,
    Machine,
    Measured,
    Sizes,
    episodes_in,
    episodes_that_fit,
    gpu_of_each_simulator,
    size_fleet,
)

_log = logging.getLogger(__name__)
_POLL_S = 0.2


class Seats:
    """Answers `Site.seats`: the live episodes that the simulators which are up so far may hold together.

    They get only their part of the node's memory, and of the episodes: an episode never moves, so the first simulator
    to be ready would otherwise take them all.
    """

    def __init__(
        self,
        machine: Machine,
        demand: Demand,
        sizes: Sizes,
        read_free_bytes: Callable[[], Awaitable[float]],
        most_each: Callable[[], int] | None = None,
    ) -> None:
        """`most_each` limits each simulator even when all are up, for a node that shares the episodes with others."""
        self._machine, self._demand, self._sizes = machine, demand, sizes
        self._read_free_bytes, self._most_each = read_free_bytes, most_each
        self._first: tuple[float, int] | None = None  # the free bytes, and the simulators that were up then

    async def __call__(self, trials: Sequence[Trial]) -> int:
        sizes, up = self._sizes, len(trials)
        if not self._demand.sharing:
            return up
        # Free memory is read once, before any episode is live here. It shows what other programs took meanwhile.
        self._first = self._first or (await self._read_free_bytes(), up)
        free_bytes, loaded = self._first
        measured = Measured(max(trial.world_bytes for trial in trials), fmean(trial.scene_bytes for trial in trials))
        to_load = max(0, len(self._demand.scenes_held(sizes.simulators, sizes.concurrency)) - loaded)
        fit = min(
            episodes_that_fit(self._machine, self._demand, sizes, measured),
            episodes_in(free_bytes - to_load * measured.scene_bytes, measured.episode_bytes),
        )
        seats = int(fit * up / sizes.simulators)
        if self._most_each:
            seats = min(seats, up * self._most_each())
        elif up < sizes.simulators:
            seats = min(seats, up * math.ceil(sizes.concurrency / sizes.simulators))
        return max(1, seats)


async def this_machine(driver: Driver) -> AsyncIterator[Sequence[Site]]:
    plan, sizes = driver.cells[0].plan, driver.sizes
    machine, demand = plan.machine, plan.demand(sizes.concurrency, plan.config.concurrency, len(driver.gate_of))
    if machine.gpus and (local := _local_models(driver) & driver.awaited):
        _log.info("simulators start once the model server is up, since it may take memory on their GPU")
        while local & driver.awaited:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        machine = await asyncio.to_thread(plan.read_machine)
        sizes = replace(sizes, simulators=min(sizes.simulators, size_fleet(machine, demand).simulators))
    motion = plan.motion(sizes.motion_threads)
    gpus = [plan.gpus[place] for place in gpu_of_each_simulator(machine, demand, sizes)]
    yield [
        Site(
            node=this_node(),
            motion=[replace(motion, device=device) for device in plan.devices[: sizes.motion_servers]],
            worlds=[(plan.world_on(n, gpus), sample) for n, sample in enumerate(driver.samples(sizes.simulators))],
            seats=Seats(machine, demand, sizes, lambda: asyncio.to_thread(free_memory)),
            gives_way=sizes.motion_gives_way,
        )
    ]


def _local_models(driver: Driver) -> set[str]:
    """Those whose address names this machine."""
    here = {"localhost", "127.0.0.1", "::1", "0.0.0.0", socket.gethostname().lower()}
    return {
        cell.model
        for cell in driver.cells
        if cell.plan.model and any(url.host in here for url in cell.plan.model.base_urls)
    }
