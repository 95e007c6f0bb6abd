"""What a node is to run: its motion servers, and its simulators with the episode that each tries out.

What each node of a cluster is to run, for those that are there at the start and those that join.
"""

import asyncio
import logging
import math
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from clawfleet.actors.fleet import NodeSpec
from clawfleet.actors.motion_server import copy_weights
from clawfleet.actors.rpc import live_nodes, node_executor, this_node
from clawfleet.driver.main_loop import Driver
from clawfleet.driver.node_survey import survey_node, world_files
from clawfleet.engine.ports import ActorLost, EpisodeError, FleetError, SimulatorCheck
from clawfleet.schedulers.sizing import (
    FleetDemand,
    FleetSize,
    Gpu,
    Machine,
    MeasuredMemory,
    NodeInfo,
    NodeRole,
    RolePolicy,
    default_concurrency,
    episodes_in,
    episodes_that_fit,
    gpu_of_each_simulator,
    size_fleet,
)
from clawfleet.utils.machine import free_memory

_log = logging.getLogger(__name__)
_POLL_S = 0.2


class SlotLimit:
    """Answers `NodeSpec.slots`: the live episodes that the simulators which are up so far may hold together.

    They get only their part of the node's memory, and of the episodes: an episode never moves, so the first simulator
    to be ready would otherwise take them all.
    """

    def __init__(
        self,
        machine: Machine,
        demand: FleetDemand,
        sizes: FleetSize,
        read_free_bytes: Callable[[], Awaitable[float]],
        most_each: Callable[[], int] | None = None,
    ) -> None:
        """`most_each` limits each simulator even when all are up, for a node that shares the episodes with others."""
        self._machine, self._demand, self._sizes = machine, demand, sizes
        self._read_free_bytes, self._most_each = read_free_bytes, most_each
        self._first: tuple[float, int] | None = None  # the free bytes, and the simulators that were up then

    async def __call__(self, trials: Sequence[SimulatorCheck]) -> int:
        sizes, up = self._sizes, len(trials)
        if not self._demand.sharing:
            return up
        # Free memory is read once, before any episode is live here. It shows what other programs took meanwhile.
        self._first = self._first or (await self._read_free_bytes(), up)
        free_bytes, loaded = self._first
        measured = MeasuredMemory(
            max(trial.world_bytes for trial in trials), fmean(trial.scene_bytes for trial in trials)
        )
        to_load = max(0, len(self._demand.scenes_held(sizes.simulators, sizes.concurrency)) - loaded)
        fit = min(
            episodes_that_fit(self._machine, self._demand, sizes, measured),
            episodes_in(free_bytes - to_load * measured.scene_bytes, measured.episode_bytes),
        )
        slots = int(fit * up / sizes.simulators)
        if self._most_each:
            slots = min(slots, up * self._most_each())
        elif up < sizes.simulators:
            slots = min(slots, up * math.ceil(sizes.concurrency / sizes.simulators))
        return max(1, slots)


async def local_node(driver: Driver) -> AsyncIterator[Sequence[NodeSpec]]:
    """Yields the one node of a run without a cluster."""
    resources, sizes, sizer = driver.task.resources, driver.sizes, driver.sizer
    if not resources.motion:
        yield [_node_without_motion(driver)]
        return
    machine = sizer.machine
    demand = sizer.demand(sizes.concurrency, driver.task.config.concurrency, len(driver.limiters))
    if machine.gpus and (local := _local_models(driver) & driver.awaited):
        _log.info("simulators start once the model server is up, since it may take memory on their GPU")
        while local & driver.awaited:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        machine = await asyncio.to_thread(sizer.read_machine)
        sizes = replace(sizes, simulators=min(sizes.simulators, size_fleet(machine, demand).simulators))
    motion = replace(resources.motion, threads=sizes.motion_threads)
    gpus = [resources.gpus[index] for index in gpu_of_each_simulator(machine, demand, sizes)]
    samples = driver.samples(sizes.simulators)
    yield [
        NodeSpec(
            node_id=this_node(),
            motion=[replace(motion, device=device) for device in resources.motion_devices[: sizes.motion_servers]],
            simulators=[(resources.simulator_on(gpus, index), sample) for index, sample in enumerate(samples)],
            slots=SlotLimit(machine, demand, sizes, lambda: asyncio.to_thread(free_memory)),
            low_priority=sizes.motion_has_low_priority,
        )
    ]


def _node_without_motion(driver: Driver) -> NodeSpec:
    """The sizing policy models only HumanCLAW's memory, so these simulators share the live episodes evenly."""
    resources, sizes = driver.task.resources, driver.sizes

    async def slots(checks: Sequence[SimulatorCheck]) -> int:
        return len(checks) * math.ceil(sizes.concurrency / sizes.simulators)

    samples = driver.samples(sizes.simulators)
    simulators = [(resources.simulator_on(resources.gpus, index), sample) for index, sample in enumerate(samples)]
    return NodeSpec(node_id=this_node(), motion=(), simulators=simulators, slots=slots)


def _local_models(driver: Driver) -> set[str]:
    """Those whose address names this machine."""
    here = {"localhost", "127.0.0.1", "::1", "0.0.0.0", socket.gethostname().lower()}
    return {
        run.model for run in driver.runs if run.task.model and any(url.host in here for url in run.task.model.base_urls)
    }


_NODE_POLL_S = 2.0
_SURVEY_S = 600.0  # PyTorch is imported, and every scene's files are read
_OUT_OF_REACH = (ActorLost, EpisodeError, asyncio.TimeoutError)


class ClusterNodes:
    def __init__(self, driver: Driver) -> None:
        self._driver, self._resources = driver, driver.task.resources
        self._scenes = sorted({episode.scene_id for _, episode in driver.jobs})
        self._files = world_files(self._resources.habitat, self._scenes) if self._resources.habitat else {}
        self._on_gpu = self._resources.motion_device != "cpu"
        self._render_on_gpu = bool(self._resources.habitat) and self._resources.cluster_gpus != "none"
        self._nodes: dict[str, dict[str, Any]] = {}  # all that have been seen
        self._left_out: list[str] = []
        self._simulators = 0  # of all the nodes so far

    async def watch(self) -> AsyncIterator[Sequence[NodeSpec]]:
        found = await self._newcomers()
        roles = RolePolicy([*found.values()], self._on_gpu, self._render_on_gpu)
        sites = await self._sites(found, roles)
        if not any(site.simulators for site in sites):
            raise self._unfit("simulate", self._render_on_gpu)
        if not any(site.motion for site in sites):
            raise self._unfit("make motion", self._on_gpu)
        while True:
            yield sites
            await asyncio.sleep(_NODE_POLL_S)
            sites = await self._sites(await self._newcomers(), roles)
            for site in sites:
                _log.info("node %s has joined", site.facts["name"])

    async def _newcomers(self) -> dict[str, NodeInfo]:
        new = {node: entry for node, entry in (await asyncio.to_thread(live_nodes)).items() if node not in self._nodes}
        self._nodes |= new
        working = [node for node, entry in new.items() if entry["Resources"].get("CPU")]
        surveys = await asyncio.gather(*map(self._survey, working))
        return {node: found for node, found in zip(working, surveys, strict=True) if found}

    async def _survey(self, node: str) -> NodeInfo | None:
        resources, cpus = self._resources, max(1, int(self._nodes[node]["Resources"]["CPU"]))
        try:
            with node_executor(node) as run:
                surveying = run(survey_node, cpus, resources.cluster_gpus, resources.habitat, self._files, self._scenes)
                return await asyncio.wait_for(surveying, _SURVEY_S)
        except _OUT_OF_REACH as error:
            self._leave_out(node, f"{str(error) or 'it does not answer'}; does its Python have this clawfleet?")
            return None

    async def _sites(self, found: dict[str, NodeInfo], roles: RolePolicy) -> list[NodeSpec]:
        sites = await asyncio.gather(*(self._site(node, seen, roles) for node, seen in found.items()))
        return [site for site in sites if site]

    async def _site(self, node: str, seen: NodeInfo, roles: RolePolicy) -> NodeSpec | None:
        resources, role = self._resources, roles.of(seen)
        if role.why_not:
            self._leave_out(node, role.why_not)
            return None
        if seen.lacks:
            _log.warning("node %s only makes motion: %s", self._name(node), seen.lacks)
        machine, demand = self._machine(seen, role), self._demand()
        sizes = size_fleet(machine, demand)
        assert resources.motion
        motion = replace(resources.motion, threads=size_fleet(Machine(cpus=roles.motion_cores), demand).motion_threads)
        try:
            if role.devices:
                with node_executor(node) as run:
                    motion = replace(motion, manifest=await copy_weights(motion.manifest, run))
        except _OUT_OF_REACH as error:
            self._leave_out(node, str(error))
            return None

        async def read_free_bytes() -> float:
            try:
                with node_executor(node) as run:
                    return float(await run(free_memory))
            except _OUT_OF_REACH:  # its actors will find out why
                return seen.free_bytes

        def most_each() -> int:
            share = self._driver.sizes.concurrency / self._simulators
            by_cores = math.inf if self._driver.task.config.concurrency else default_concurrency(seen.cores, demand)
            return math.ceil(min(share, by_cores / sizes.simulators))

        gpus = [role.gpus[place] for place in gpu_of_each_simulator(machine, demand, sizes)]
        samples = self._driver.samples(sizes.simulators) if role.simulates else []
        self._simulators += len(samples)
        return NodeSpec(
            node_id=node,
            motion=[replace(motion, device=device) for device in role.devices],
            simulators=[(resources.simulator_on(gpus, index), sample) for index, sample in enumerate(samples)],
            slots=SlotLimit(machine, demand, sizes, read_free_bytes, most_each),
            low_priority=sizes.motion_has_low_priority,
            facts={
                "name": self._name(node),
                "cores": seen.cores,
                "gpus": [*seen.gpus.values()],
                "simulators_limited_by": sizes.simulators_limited_by,
                **seen.environment,
            },
        )

    def _machine(self, seen: NodeInfo, role: NodeRole) -> Machine:
        gpus = [Gpu(seen.gpu_free_bytes[index], f"cuda:{index}" in role.devices) for index in role.gpus]
        return Machine(cpus=seen.cores, free_bytes=seen.free_bytes, gpus=gpus, motion_devices=len(role.devices))

    def _demand(self) -> FleetDemand:
        """Of one node, which is sized as if it had to play the run alone."""
        driver = self._driver
        asked = driver.task.config.concurrency if self._resources.sharing else None
        return driver.sizer.demand(driver.sizes.concurrency, asked and driver.sizes.concurrency, len(driver.limiters))

    def _name(self, node: str) -> str:
        return f"{self._nodes[node]['NodeManagerAddress']}/{node[:6]}"

    def _leave_out(self, node: str, why: str) -> None:
        self._left_out.append(f"node {self._name(node)} is left out: {why}")
        _log.warning("%s", self._left_out[-1])

    def _unfit(self, job: str, needs_gpu: bool) -> FleetError:
        advice = "; to do without a GPU, give --gpus none" if needs_gpu else ""
        return FleetError(
            f"no node of the cluster can {job}{advice}" + "".join(f"; {why}" for why in self._left_out[:1])
        )
