"""The motion server: one batch of denoising at a time, for all the episodes that use its device."""

import asyncio
import gc
import os
import pickle
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from clawfleet.actors.lots import Lots
from clawfleet.actors.plumbing import blame, result
from clawfleet.engine.motion.frames import MotionState
from clawfleet.engine.ports import Chunk, ChunkRequest, MotionChecks, MotionSetup
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.timing import Service, timed
from clawfleet.schedulers.batching import Batcher

_Answer = asyncio.Future[tuple[Chunk, Service]]
_NICENESS = 10


class MotionServer:
    def __init__(self, max_batch: int, gives_way: bool = False) -> None:
        self._batcher: Batcher[tuple[ChunkRequest, _Answer]] = Batcher(max_batch)
        self._device = ThreadPoolExecutor(1)  # the event loop goes on collecting the next batch
        if gives_way:
            self._device.submit(os.nice, _NICENESS)  # the threads that it starts inherit that
        self._serving: asyncio.Task[None] | None = None

    async def load(self, setup: MotionSetup) -> MotionChecks:
        from clawfleet.engine.generator import Generator  # torch is imported in this process alone

        self._threads = setup.threads
        self._generator = await asyncio.wrap_future(self._device.submit(Generator, setup))
        gc.freeze()  # a full collection would go through all that PyTorch has built
        return self._generator.checks

    async def begin(self, episode: Episode) -> tuple[MotionState, np.ndarray]:
        return self._generator.begin(episode)

    async def serve(self, lot: bytes) -> bytes:
        return pickle.dumps(await asyncio.gather(*map(self.generate, pickle.loads(lot)), return_exceptions=True))

    async def generate(self, request: ChunkRequest) -> tuple[Chunk, Service]:
        answer: _Answer = asyncio.get_running_loop().create_future()
        self._batcher.add(request.action.skill, (request, answer))
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._work())
        return await answer

    async def _work(self) -> None:
        while batch := self._batcher.take():
            requests = [request for request, _ in batch]
            solving = self._device.submit(timed, self._solve, requests, batch=len(batch), threads=self._threads)
            chunks, service = await asyncio.wrap_future(solving)
            for (_, answer), chunk in zip(batch, chunks, strict=True):
                if answer.cancelled():
                    continue
                if isinstance(chunk, Chunk):
                    answer.set_result((chunk, service))
                else:
                    answer.set_exception(chunk)

    def _solve(self, requests: list[ChunkRequest]) -> Sequence[Chunk | Exception]:
        """A batch that raises is halved, which frees memory and leaves a bad call on its own."""
        try:
            return self._generator.generate(requests)
        except Exception as error:
            if len(requests) == 1:
                return [blame("motion server", error)]
        half = len(requests) // 2
        return [*self._solve(requests[:half]), *self._solve(requests[half:])]


class RemoteMotion:
    """The `Motion` port over a handle to the server."""

    def __init__(self, server: Any) -> None:
        self._server = server
        self._lots = Lots(server.serve.remote, "motion server")

    async def begin(self, episode: Episode) -> tuple[MotionState, np.ndarray]:
        return await result(self._server.begin.remote(episode), "motion server")

    async def generate(self, request: ChunkRequest) -> Chunk:
        return await self._lots.call(request)
