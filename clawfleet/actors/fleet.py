"""The Ray actors of a run: hosts, motion servers and simulators."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from typing import Any

import ray

from clawfleet.actors.host import Host
from clawfleet.actors.link import HostLink
from clawfleet.actors.messages import Play
from clawfleet.actors.motion_server import MotionServer
from clawfleet.actors.plumbing import result
from clawfleet.actors.simulator import SimulatorActor
from clawfleet.engine.job import Failure, Job
from clawfleet.engine.ports import Desk, FleetError, MotionChecks, MotionSetup, Trial
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.world.habitat.setup import HabitatSetup
from clawfleet.schedulers.sizing import Sizes


class RayFleet:
    def __init__(self, motion: Sequence[MotionSetup], worlds: Sequence[HabitatSetup | None], sizes: Sizes) -> None:
        """`motion` has an entry for each server, and `worlds` for each simulator."""
        self._motion = motion
        self._sizes = sizes
        self._worlds = worlds
        self._links: list[HostLink] = []

    @property
    def waiting(self) -> Counter[str]:
        return sum((link.waiting for link in self._links), Counter())

    async def start(self, desk: Desk, samples: Sequence[Episode]) -> tuple[list[MotionChecks], list[Trial]]:
        sizes = self._sizes
        # Every live episode may have a call waiting at the server.
        server = _actor(MotionServer, max_concurrency=sizes.concurrency + 1)
        servers = [server.remote(sizes.max_batch, sizes.motion_gives_way) for _ in self._motion]
        simulators = [_actor(SimulatorActor).remote() for _ in self._worlds]
        self._links = [HostLink(_actor(Host).remote(servers, simulators), desk) for _ in range(sizes.hosts)]
        return await asyncio.gather(
            asyncio.gather(*map(_load, servers, self._motion)),
            asyncio.gather(*map(_try_out, simulators, self._worlds, samples)),
        )

    async def play(self, job: Job, simulator: int) -> Failure | None:
        link = min(self._links, key=lambda link: len(link.jobs))
        return await link.play(Play(job, simulator, self._sizes.server_of(simulator)))

    async def close(self) -> None:
        await asyncio.gather(*(link.close() for link in self._links))


async def _load(server: Any, setup: MotionSetup) -> MotionChecks:
    return await result(server.load.remote(setup), "motion server")


async def _try_out(simulator: Any, habitat: HabitatSetup | None, sample: Episode) -> Trial:
    try:
        return await result(simulator.start.remote(habitat, sample), "simulator")
    except FleetError as error:  # Habitat ends its process where another library would raise
        raise FleetError(f"{error}; `clawfleet doctor` with the same flags shows more") from None


def _actor(cls: type, **options: int) -> Any:
    declare: Any = ray.remote
    return declare(num_cpus=0, enable_task_events=False, **options)(cls)
