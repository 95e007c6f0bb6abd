"""What each node of a cluster is to run, for those that are there at the start and those that join."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Any

from clawfleet.actors.fleet import Site
from clawfleet.actors.freight import deliver
from clawfleet.actors.nodes import live_nodes, visit
from clawfleet.engine.ports import ActorLost, EpisodeError, FleetError
from clawfleet.engine.world.habitat.setup import DEFAULT_DEVICE
from clawfleet.runs.driver import Driver
from clawfleet.runs.machine import free_memory
from clawfleet.runs.sites import Seats
from clawfleet.runs.survey import survey, world_files
from clawfleet.schedulers.roles import Role, Roles, Survey
from clawfleet.schedulers.sizing import Demand, Gpu, Machine, default_concurrency, gpu_of_each_simulator, size_fleet

_log = logging.getLogger(__name__)
_POLL_S = 2.0
_SURVEY_S = 600.0  # PyTorch is imported, and every scene's files are read
_OUT_OF_REACH = (ActorLost, EpisodeError, asyncio.TimeoutError)


class ClusterSites:
    def __init__(self, driver: Driver) -> None:
        self._driver, self._plan = driver, driver.cells[0].plan
        self._scenes = sorted({episode.scene_id for _, episode in driver.jobs})
        self._files = world_files(self._plan.habitat, self._scenes) if self._plan.habitat else {}
        self._on_gpu = self._plan.device != "cpu"
        self._render_on_gpu = bool(self._plan.habitat) and self._plan.cluster_gpus != "none"
        self._nodes: dict[str, dict[str, Any]] = {}  # all that have been seen
        self._left_out: list[str] = []
        self._simulators = 0  # of all the nodes so far

    async def watch(self) -> AsyncIterator[Sequence[Site]]:
        found = await self._newcomers()
        roles = Roles([*found.values()], self._on_gpu, self._render_on_gpu)
        sites = await self._sites(found, roles)
        if not any(site.worlds for site in sites):
            raise self._unfit("simulate", self._render_on_gpu)
        if not any(site.motion for site in sites):
            raise self._unfit("make motion", self._on_gpu)
        while True:
            yield sites
            await asyncio.sleep(_POLL_S)
            sites = await self._sites(await self._newcomers(), roles)
            for site in sites:
                _log.info("node %s has joined", site.facts["name"])

    async def _newcomers(self) -> dict[str, Survey]:
        new = {node: entry for node, entry in (await asyncio.to_thread(live_nodes)).items() if node not in self._nodes}
        self._nodes |= new
        working = [node for node, entry in new.items() if entry["Resources"].get("CPU")]
        surveys = await asyncio.gather(*map(self._survey, working))
        return {node: found for node, found in zip(working, surveys, strict=True) if found}

    async def _survey(self, node: str) -> Survey | None:
        plan, cpus = self._plan, max(1, int(self._nodes[node]["Resources"]["CPU"]))
        try:
            with visit(node) as run:
                surveying = run(survey, cpus, plan.cluster_gpus, plan.habitat, self._files, self._scenes)
                return await asyncio.wait_for(surveying, _SURVEY_S)
        except _OUT_OF_REACH as error:
            self._leave_out(node, f"{str(error) or 'it does not answer'}; does its Python have this clawfleet?")
            return None

    async def _sites(self, found: dict[str, Survey], roles: Roles) -> list[Site]:
        sites = await asyncio.gather(*(self._site(node, seen, roles) for node, seen in found.items()))
        return [site for site in sites if site]

    async def _site(self, node: str, seen: Survey, roles: Roles) -> Site | None:
        plan, role = self._plan, roles.of(seen)
        if role.why_not:
            self._leave_out(node, role.why_not)
            return None
        if seen.lacks:
            _log.warning("node %s only makes motion: %s", self._name(node), seen.lacks)
        machine, demand = self._machine(seen, role), self._demand()
        sizes = size_fleet(machine, demand)
        motion = plan.motion(size_fleet(Machine(cpus=roles.motion_cores), demand).motion_threads)
        try:
            if role.devices:
                with visit(node) as run:
                    motion = replace(motion, manifest=await deliver(motion.manifest, run))
        except _OUT_OF_REACH as error:
            self._leave_out(node, str(error))
            return None

        async def read_free_bytes() -> float:
            try:
                with visit(node) as run:
                    return float(await run(free_memory))
            except _OUT_OF_REACH:  # its actors will find out why
                return seen.free_bytes

        def most_each() -> int:
            share = self._driver.sizes.concurrency / self._simulators
            by_cores = math.inf if plan.config.concurrency else default_concurrency(seen.cores, demand)
            return math.ceil(min(share, by_cores / sizes.simulators))

        gpus = [role.gpus[place] for place in gpu_of_each_simulator(machine, demand, sizes)] or [DEFAULT_DEVICE]
        samples = self._driver.samples(sizes.simulators) if role.simulates else []
        self._simulators += len(samples)
        return Site(
            node=node,
            motion=[replace(motion, device=device) for device in role.devices],
            worlds=[(plan.world_on(n, gpus), sample) for n, sample in enumerate(samples)],
            seats=Seats(machine, demand, sizes, read_free_bytes, most_each),
            gives_way=sizes.motion_gives_way,
            facts={
                "name": self._name(node),
                "cores": seen.cores,
                "gpus": [*seen.gpus.values()],
                "simulators_limited_by": sizes.simulators_limited_by,
                **seen.environment,
            },
        )

    def _machine(self, seen: Survey, role: Role) -> Machine:
        gpus = [Gpu(seen.gpu_free_bytes[index], f"cuda:{index}" in role.devices) for index in role.gpus]
        return Machine(cpus=seen.cores, free_bytes=seen.free_bytes, gpus=gpus, motion_devices=len(role.devices))

    def _demand(self) -> Demand:
        """Of one node, which is sized as if it had to play the run alone."""
        driver = self._driver
        asked = self._plan.config.concurrency if self._plan.config.sharing else None
        return self._plan.demand(driver.sizes.concurrency, asked and driver.sizes.concurrency, len(driver.gate_of))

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
