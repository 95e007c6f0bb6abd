"""A simulator actor: one thread that plays its episodes' calls in the order they came."""

import gc
import pickle
from typing import Any

import numpy as np

from clawfleet.actors.lots import Answer, Lots
from clawfleet.actors.plumbing import blame
from clawfleet.engine.ports import Trial
from clawfleet.engine.simulator import Simulator
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.timing import timed
from clawfleet.engine.world.habitat.setup import HabitatSetup
from clawfleet.engine.world.readings import Played, Spawn

_AHEAD = 2  # lots: one is being played, and the next is at hand when that ends
_LOT_S = 0.4


class SimulatorActor:
    def start(self, habitat: HabitatSetup | None, sample: Episode) -> Trial:
        self._simulator = Simulator(habitat)
        self._threads = None if habitat else 1  # a software renderer has its own
        trial = self._simulator.try_out(sample)
        gc.freeze()  # a full collection would go through all that Numba and SciPy have built
        return trial

    def serve(self, lot: bytes) -> bytes:
        return pickle.dumps([self._call(*call) for call in pickle.loads(lot)])

    def _call(self, method: str, *args: Any) -> Answer:
        try:
            return timed(getattr(self._simulator, method), *args, threads=self._threads)
        except Exception as error:
            return blame("simulator", error)


class RemoteWorlds:
    """The `Worlds` port over a handle to one actor. A call changes a world, so it is never retried."""

    def __init__(self, actor: Any) -> None:
        self._lots = Lots(actor.serve.remote, "simulator", _AHEAD, _LOT_S)

    async def open(self, job_id: int, episode: Episode, initial: np.ndarray, contacts: bool) -> Spawn:
        return await self._lots.call(("open", job_id, episode, initial, contacts))

    async def play(self, job_id: int, chunk: np.ndarray, render: bool) -> Played:
        return await self._lots.call(("play", job_id, chunk, render))

    async def close(self, job_id: int) -> None:
        self._lots.post(("close", job_id))  # not awaited: the next episode need not wait a turn of the queue
