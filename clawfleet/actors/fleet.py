"""The Ray actors of a run: hosts, one motion server and simulators."""

import asyncio
from collections import Counter
from typing import Any

import ray

from clawfleet.actors.host import Host
from clawfleet.actors.link import HostLink
from clawfleet.actors.messages import Play
from clawfleet.actors.motion_server import MotionServer
from clawfleet.actors.plumbing import result
from clawfleet.actors.simulator import RemoteWorlds, SimulatorActor
from clawfleet.engine.job import Failure, Job
from clawfleet.engine.ports import Desk, MotionSetup
from clawfleet.engine.tasks.episode import Episode
from clawfleet.schedulers.placement import Placement
from clawfleet.schedulers.sizing import Sizes


class RayFleet:
    def __init__(self, motion: MotionSetup, sizes: Sizes) -> None:
        self._motion = motion
        self._sizes = sizes
        self._placement = Placement(sizes.simulators)
        self._links: list[HostLink] = []

    @property
    def waiting(self) -> Counter[str]:
        return sum((link.waiting for link in self._links), Counter())

    async def start(self, desk: Desk, sample: Episode) -> int:
        sizes = self._sizes
        # Every live episode may have a call waiting at the server.
        server = _actor(MotionServer, max_concurrency=sizes.concurrency + 1).remote(sizes.max_batch)
        simulators = [_actor(SimulatorActor).remote() for _ in range(sizes.simulators)]
        self._links = [HostLink(_actor(Host).remote(server, simulators), desk) for _ in range(sizes.hosts)]
        _, *world_bytes = await asyncio.gather(
            result(server.load.remote(self._motion), "motion server"),
            *(RemoteWorlds(simulator).try_out(sample) for simulator in simulators),
        )
        return max(world_bytes)

    async def play(self, job: Job) -> Failure | None:
        scene = job.episode.scene_id
        simulator = self._placement.place(scene)
        try:
            return await min(self._links, key=lambda link: len(link.jobs)).play(Play(job, simulator))
        finally:
            self._placement.release(simulator, scene)

    async def close(self) -> None:
        await asyncio.gather(*(link.close() for link in self._links))


def _actor(cls: type, **options: int) -> Any:
    declare: Any = ray.remote
    return declare(num_cpus=0, enable_task_events=False, **options)(cls)
