"""A simulator actor: one thread that plays its episodes' calls in the order they came."""

from typing import Any

import numpy as np

from clawfleet.actors.plumbing import result
from clawfleet.engine.ports import Trial
from clawfleet.engine.simulator import Simulator
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.timing import Service, served, timed
from clawfleet.engine.world.habitat.setup import HabitatSetup
from clawfleet.engine.world.readings import Played, Spawn


class SimulatorActor:
    def start(self, habitat: HabitatSetup | None, sample: Episode) -> Trial:
        self._simulator = Simulator(habitat)
        return self._simulator.try_out(sample)

    def call(self, method: str, *args: Any) -> tuple[Any, Service]:
        return timed(getattr(self._simulator, method), *args)


class RemoteWorlds:
    """The `Worlds` port over a handle to one actor. A call changes a world, so it is never retried."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def open(self, job_id: int, episode: Episode, initial: np.ndarray, contacts: bool) -> Spawn:
        return await self._call("open", job_id, episode, initial, contacts)

    async def play(self, job_id: int, chunk: np.ndarray, render: bool) -> Played:
        return await self._call("play", job_id, chunk, render)

    async def close(self, job_id: int) -> None:
        self._actor.call.remote("close", job_id)  # not awaited: the next episode need not wait a turn of the queue

    async def _call(self, method: str, *args: Any) -> Any:
        return served(*await result(self._actor.call.remote(method, *args), "simulator"))
