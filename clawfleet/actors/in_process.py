"""A fleet without Ray, for `--serial` and for tasks that need no simulator. Episodes run on the driver's event loop."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from clawfleet.engine.motion.frames import MotionState
from clawfleet.engine.ports import Chunk, ChunkRequest, DriverClient, EpisodeError, JobResult, MotionSetup, Simulator
from clawfleet.engine.runner import EpisodeRunner, Job
from clawfleet.engine.tasks.episode import Episode
from clawfleet.utils.timing import report_service, timed

_log = logging.getLogger(__name__)


class InProcessFleet:
    """A `Fleet` with at most one simulator and one motion model, both called directly."""

    def __init__(
        self, concurrency: int, motion: MotionSetup | None, make_simulator: Callable[[], Simulator] | None
    ) -> None:
        self._concurrency, self._make_simulator = concurrency, make_simulator
        self._motion = LocalMotion(motion) if motion else None
        self._simulator: Simulator | None = None

    @property
    def waiting(self) -> Counter[str]:
        return +self._runner.waiting

    async def start(self, driver: DriverClient) -> None:
        self._runner = EpisodeRunner(driver)
        if self._make_simulator:
            self._simulator = self._make_simulator()  # in this thread, because a GL context is bound to its thread
        for warning in self._motion.checks.warnings if self._motion else ():
            _log.warning("%s", warning)

    def slots(self) -> dict[int, int]:
        return {0: self._concurrency}

    def server_of(self, simulator: int) -> int:
        return 0

    def report(self) -> dict[str, Any]:
        return {
            "renderers": [self._simulator.renderer] if self._simulator and self._simulator.renderer else [],
            "motion_checks": [self._motion.checks.results] if self._motion else [],
        }

    async def run_job(self, job: Job, simulator: int) -> JobResult:
        return await self._runner.run(job, self._motion, LocalSimulator(self._simulator) if self._simulator else None)

    async def close(self) -> None:
        await self._runner.close()
        if self._simulator:
            self._simulator.shut_down()
        if self._motion:
            self._motion.close()


class LocalMotion:
    """A `MotionPort` that solves batches of one. It imports PyTorch, which a task without motion never does."""

    def __init__(self, setup: MotionSetup) -> None:
        import torch

        from clawfleet.engine.generator import MotionGenerator

        self._callers_threads, self._threads = torch.get_num_threads(), setup.threads
        self._generator = MotionGenerator(setup)
        self.checks = self._generator.checks

    async def begin(self, episode: Episode) -> tuple[MotionState, np.ndarray]:
        return self._generator.begin(episode)

    async def generate(self, request: ChunkRequest) -> Chunk:
        (chunk,) = report_service(*timed(self._generator.generate, [request], threads=self._threads))
        if isinstance(chunk, EpisodeError):
            raise chunk
        return chunk

    def close(self) -> None:
        import torch

        torch.set_num_threads(self._callers_threads)


class LocalSimulator:
    """A `SimulatorPort` that calls the simulator directly."""

    def __init__(self, simulator: Any) -> None:
        self._simulator = simulator

    async def open(self, job_id: int, *args: Any) -> Any:
        return report_service(*timed(self._simulator.open, job_id, *args))

    async def step(self, job_id: int, *args: Any) -> Any:
        return report_service(*timed(self._simulator.step, job_id, *args))

    async def close(self, job_id: int) -> None:
        self._simulator.close(job_id)
