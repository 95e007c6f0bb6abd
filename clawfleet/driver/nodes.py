"""Decides which actors each node runs, and how many episodes it may hold.

`local_node` does so for a run on one machine. `ClusterNodes` does so for a cluster's nodes, including those that join
later.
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
from clawfleet.engine.ports import ActorLost, EpisodeError, FleetError, Simulator, SimulatorCheck
from clawfleet.engine.tasks.base import Resources
from clawfleet.engine.tasks.episode import Episode
from clawfleet.schedulers.sizing import (
    FleetDemand,
    FleetSize,
    Gpu,
    Machine,
    MeasuredMemory,
    NodeInfo,
    RolePolicy,
    default_concurrency,
    episodes_in,
    episodes_that_fit,
    gpu_of_each_simulator,
    size_fleet,
)
from clawfleet.utils.machine import free_memory

_log = logging.getLogger(__name__)
_SERVER_POLL_S = 0.2
_NODE_POLL_S = 2.0
_SURVEY_TIMEOUT_S = 600.0  # PyTorch is imported, and every scene's files are read
_UNREACHABLE = (ActorLost, EpisodeError, asyncio.TimeoutError)


class SlotLimit:
    """Computes `NodeSpec.slots`: how many live episodes the simulators that are up so far may hold together.

    They get only their share of the node's memory and of the episodes. An episode never moves, so the first simulator
    to be ready would otherwise take them all.
    """

    def __init__(
        self,
        machine: Machine,
        demand: FleetDemand,
        sizes: FleetSize,
        read_free_bytes: Callable[[], Awaitable[float]],
        max_per_simulator: Callable[[], int] | None = None,
    ) -> None:
        """`max_per_simulator` applies even when all are up. It is for a node that shares the episodes with others."""
        self._machine, self._demand, self._sizes = machine, demand, sizes
        self._read_free_bytes, self._max_per_simulator = read_free_bytes, max_per_simulator
        self._first_reading: tuple[float, int] | None = None  # the free bytes, and the simulators that were up then

    async def __call__(self, checks: Sequence[SimulatorCheck]) -> int:
        sizes, up = self._sizes, len(checks)
        if not self._demand.sharing:
            return up
        # Free memory is read once, before any episode is live here. It shows what other programs took meanwhile.
        self._first_reading = self._first_reading or (await self._read_free_bytes(), up)
        free_bytes, loaded = self._first_reading
        episode_bytes = max(check.world_bytes for check in checks)
        measured = MeasuredMemory(episode_bytes, fmean(check.scene_bytes for check in checks))
        to_load = max(0, len(self._demand.scenes_held(sizes.simulators, sizes.concurrency)) - loaded)
        fit = min(
            episodes_that_fit(self._machine, self._demand, sizes, measured),
            episodes_in(free_bytes - to_load * measured.scene_bytes, episode_bytes, self._demand.images),
        )
        slots = int(fit * up / sizes.simulators)
        if self._max_per_simulator:
            slots = min(slots, up * self._max_per_simulator())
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
            await asyncio.sleep(_SERVER_POLL_S)
        machine = await asyncio.to_thread(sizer.read_machine)
        sizes = replace(sizes, simulators=min(sizes.simulators, size_fleet(machine, demand).simulators))
    yield [local_node_spec(resources, machine, demand, sizes, driver.sample_episodes(sizes.simulators))]


def local_node_spec(
    resources: Resources, machine: Machine, demand: FleetDemand, sizes: FleetSize, samples: Sequence[Episode]
) -> NodeSpec:
    """The actors of this machine, for a task with a motion model. `samples` has an episode for each simulator."""
    assert resources.motion
    motion = replace(resources.motion, threads=sizes.motion_threads)
    gpus = [resources.gpus[index] for index in gpu_of_each_simulator(machine, demand, sizes)]
    return NodeSpec(
        node_id=this_node(),
        motion=[replace(motion, device=device) for device in resources.motion_devices[: sizes.motion_servers]],
        simulators=[(resources.simulator_on(gpus, index), sample) for index, sample in enumerate(samples)],
        slots=SlotLimit(machine, demand, sizes, lambda: asyncio.to_thread(free_memory)),
        low_priority=sizes.motion_has_low_priority,
    )


def _node_without_motion(driver: Driver) -> NodeSpec:
    """The sizing policy models only HumanCLAW's memory, so these simulators share the live episodes evenly."""
    resources, sizes = driver.task.resources, driver.sizes

    async def slots(checks: Sequence[SimulatorCheck]) -> int:
        return len(checks) * math.ceil(sizes.concurrency / sizes.simulators)

    simulators = _simulators(driver, resources.gpus, sizes.simulators)
    return NodeSpec(node_id=this_node(), motion=(), simulators=simulators, slots=slots)


def _simulators(driver: Driver, gpus: Sequence[int], count: int) -> list[tuple[Callable[[], Simulator], Episode]]:
    """The factory and the sample episode of each simulator."""
    on = driver.task.resources.simulator_on
    return [(on(gpus, index), sample) for index, sample in enumerate(driver.sample_episodes(count))]


def _local_models(driver: Driver) -> set[str]:
    """The models whose address names this machine."""
    here = {"localhost", "127.0.0.1", "::1", "0.0.0.0", socket.gethostname().lower()}
    return {
        run.model for run in driver.runs if run.task.model and any(url.host in here for url in run.task.model.base_urls)
    }


class ClusterNodes:
    """Surveys each node of a cluster once, and gives it a `NodeSpec` or leaves it out."""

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
        """Yields the specs of the nodes that exist now, and then, for ever, of those that have joined since."""
        found = await self._survey_new_nodes()
        roles = RolePolicy([*found.values()], self._on_gpu, self._render_on_gpu)
        specs = await self._specs(found, roles)
        if not any(spec.simulators for spec in specs):
            raise self._no_suitable_node("simulate", self._render_on_gpu)
        if not any(spec.motion for spec in specs):
            raise self._no_suitable_node("make motion", self._on_gpu)
        while True:
            yield specs
            await asyncio.sleep(_NODE_POLL_S)
            specs = await self._specs(await self._survey_new_nodes(), roles)
            for spec in specs:
                _log.info("node %s has joined", spec.description["name"])

    async def _survey_new_nodes(self) -> dict[str, NodeInfo]:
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
                return await asyncio.wait_for(surveying, _SURVEY_TIMEOUT_S)
        except _UNREACHABLE as error:
            self._leave_out(node, f"{str(error) or 'it does not answer'}; does its Python have this clawfleet?")
            return None

    async def _specs(self, found: dict[str, NodeInfo], roles: RolePolicy) -> list[NodeSpec]:
        specs = await asyncio.gather(*(self._spec(node, info, roles) for node, info in found.items()))
        return [spec for spec in specs if spec]

    async def _spec(self, node: str, info: NodeInfo, roles: RolePolicy) -> NodeSpec | None:
        resources, role = self._resources, roles.of(info)
        if role.why_unused:
            self._leave_out(node, role.why_unused)
            return None
        if info.scene_problem:
            _log.warning("node %s only makes motion: %s", self._name(node), info.scene_problem)
        rendering = [Gpu(info.gpu_free_bytes[index], f"cuda:{index}" in role.devices) for index in role.gpus]
        machine = Machine(cpus=info.cores, free_bytes=info.free_bytes, gpus=rendering, motion_devices=len(role.devices))
        demand = self._demand()
        sizes = size_fleet(machine, demand)
        assert resources.motion
        motion = replace(resources.motion, threads=size_fleet(Machine(cpus=roles.motion_cores), demand).motion_threads)
        try:
            if role.devices:
                with node_executor(node) as run:
                    motion = replace(motion, manifest=await copy_weights(motion.manifest, run))
        except _UNREACHABLE as error:
            self._leave_out(node, str(error))
            return None

        async def read_free_bytes() -> float:
            try:
                with node_executor(node) as run:
                    return float(await run(free_memory))
            except _UNREACHABLE:  # its actors will find out why
                return info.free_bytes

        def max_per_simulator() -> int:
            share = self._driver.sizes.concurrency / self._simulators
            by_cores = math.inf if self._driver.task.config.concurrency else default_concurrency(info.cores, demand)
            return math.ceil(min(share, by_cores / sizes.simulators))

        gpus = [role.gpus[place] for place in gpu_of_each_simulator(machine, demand, sizes)]
        simulators = _simulators(self._driver, gpus, sizes.simulators) if role.simulates else []
        self._simulators += len(simulators)
        return NodeSpec(
            node_id=node,
            motion=[replace(motion, device=device) for device in role.devices],
            simulators=simulators,
            slots=SlotLimit(machine, demand, sizes, read_free_bytes, max_per_simulator),
            low_priority=sizes.motion_has_low_priority,
            description={
                "name": self._name(node),
                "cores": info.cores,
                "gpus": [*info.gpus.values()],
                "simulators_limited_by": sizes.simulators_limited_by,
                **info.environment,
            },
        )

    def _demand(self) -> FleetDemand:
        """The demand on one node, which is sized as if it had to run all the episodes alone."""
        driver = self._driver
        asked = driver.task.config.concurrency if self._resources.sharing else None
        return driver.sizer.demand(driver.sizes.concurrency, asked and driver.sizes.concurrency, len(driver.limiters))

    def _name(self, node: str) -> str:
        return f"{self._nodes[node]['NodeManagerAddress']}/{node[:6]}"

    def _leave_out(self, node: str, why: str) -> None:
        self._left_out.append(f"node {self._name(node)} is left out: {why}")
        _log.warning("%s", self._left_out[-1])

    def _no_suitable_node(self, work: str, needs_gpu: bool) -> FleetError:
        advice = "; to do without a GPU, give --gpus none" if needs_gpu else ""
        example = f"; {self._left_out[0]}" if self._left_out else ""
        return FleetError(f"no node of the cluster can {work}{advice}{example}")
