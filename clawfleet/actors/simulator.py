"""The simulator actor, which runs its episodes' calls on one thread in the order they came, and its client."""

import gc
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from clawfleet.actors.rpc import SIMULATOR, RpcBatcher, RpcResult, as_episode_error
from clawfleet.actors.supervisor import SupervisedActor
from clawfleet.engine.ports import Simulator, SimulatorCheck
from clawfleet.engine.tasks.episode import Episode
from clawfleet.utils.timing import timed


class SimulatorActor(SupervisedActor):
    def start(self, make_simulator: Callable[[], Simulator], sample: Episode) -> SimulatorCheck:
        self._simulator = make_simulator()
        measured = self._simulator.measure(sample)
        gc.freeze()  # a full collection would go through all that Numba and SciPy have built
        return measured

    def serve(self, calls: bytes) -> bytes:
        """Runs the calls of one RPC from an `RpcBatcher`. An error in one is returned as its result."""
        return pickle.dumps([self._call(*call) for call in pickle.loads(calls)])

    def _call(self, method: str, attempt: int, *args: Any) -> RpcResult:
        try:
            with self._crash_log.working_for([attempt]):
                return timed(getattr(self._simulator, method), attempt, *args, threads=self._simulator.threads)
        except Exception as error:
            return as_episode_error(SIMULATOR, error)


@dataclass
class RemoteSimulator:
    """The `SimulatorPort` of one attempt at a job. A call changes a world, so it is never retried.

    The actor knows the world by the attempt's number, so that a second attempt cannot meet the first one's world.
    """

    batcher: RpcBatcher
    attempt: int

    async def open(self, job_id: int, *args: Any) -> Any:
        return await self.batcher.call(("open", self.attempt, *args))

    async def step(self, job_id: int, *args: Any) -> Any:
        return await self.batcher.call(("step", self.attempt, *args))

    async def close(self, job_id: int) -> None:
        # It is not awaited, so that the next episode need not wait for the simulator's queue.
        self.batcher.submit(("close", self.attempt))
