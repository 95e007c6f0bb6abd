"""The Ray actors of a run: hosts, one motion server and simulators."""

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
from clawfleet.engine.ports import Desk, FleetError, MotionSetup, Trial
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.world.habitat.setup import HabitatSetup
from clawfleet.schedulers.sizing import Sizes


class RayFleet:
    def __init__(self, motion: MotionSetup, worlds: Sequence[HabitatSetup | None], sizes: Sizes) -> None:
        """`worlds` has an entry for each simulator."""
        self._motion = motion
        self._sizes = sizes
        self._worlds = worlds
        self._links: list[HostLink] = []

    @property
    def waiting(self) -> Counter[str]:
        return sum((link.waiting for link in self._links), Counter())

    async def start(self, desk: Desk, samples: Sequence[Episode]) -> list[Trial]:
        sizes = self._sizes
        # Every live episode may have a call waiting at the server.
        server = _actor(MotionServer, max_concurrency=sizes.concurrency + 1).remote(sizes.max_batch)
        simulators = [_actor(SimulatorActor).remote() for _ in self._worlds]
        self._links = [HostLink(_actor(Host).remote(server, simulators), desk) for _ in range(sizes.hosts)]
        _, *trials = await asyncio.gather(
            result(server.load.remote(self._motion), "motion server"),
            *map(_try_out, simulators, self._worlds, samples),
        )
        return trials

    async def play(self, job: Job, simulator: int) -> Failure | None:
        return await min(self._links, key=lambda link: len(link.jobs)).play(Play(job, simulator))

    async def close(self) -> None:
        await asyncio.gather(*(link.close() for link in self._links))


async def _try_out(simulator: Any, habitat: HabitatSetup | None, sample: Episode) -> Trial:
    try:
        return await result(simulator.start.remote(habitat, sample), "simulator")
    except FleetError as error:  # Habitat ends its process where another library would raise
        raise FleetError(f"{error}; `clawfleet doctor` with the same flags shows more") from None


def _actor(cls: type, **options: int) -> Any:
    declare: Any = ray.remote
    return declare(num_cpus=0, enable_task_events=False, **options)(cls)
