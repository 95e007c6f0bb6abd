"""The motion server: one batch of denoising at a time, for all the episodes that use its device."""

import asyncio
import gc
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from clawfleet.actors.lots import Lots
from clawfleet.actors.messages import SERVER, Address
from clawfleet.actors.plumbing import blame, result
from clawfleet.actors.post import Supervised
from clawfleet.engine.motion.frames import MotionState
from clawfleet.engine.ports import ActorLost, Chunk, ChunkRequest, MotionChecks, MotionSetup
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.timing import Service, timed
from clawfleet.errors import InputError
from clawfleet.schedulers.batching import Batcher

_Answer = asyncio.Future[tuple[Chunk, Service]]
_NICENESS = 10


class MotionServer(Supervised):
    def __init__(self, max_batch: int, gives_way: bool = False) -> None:
        super().__init__()
        self._batcher: Batcher[tuple[ChunkRequest, int, _Answer]] = Batcher(max_batch)
        self._device = ThreadPoolExecutor(1)  # the event loop goes on collecting the next batch
        if gives_way:
            self._device.submit(os.nice, _NICENESS)  # the threads that it starts inherit that
        self._serving: asyncio.Task[None] | None = None
        self._known_good: dict[str, ChunkRequest] = {}  # each skill's last call that succeeded
        self._broken = False

    async def load(self, setup: MotionSetup) -> MotionChecks:
        from clawfleet.engine.generator import Generator  # torch is imported in this process alone

        self._threads = setup.threads
        self._generator = await asyncio.wrap_future(self._device.submit(Generator, setup))
        gc.freeze()  # a full collection would go through all that PyTorch has built
        return self._generator.checks

    async def pulse(self) -> float:
        return await asyncio.wrap_future(self._device.submit(time.monotonic))

    async def limit_batches(self, max_batch: int) -> None:
        self._batcher.max_size = max_batch

    async def begin(self, episode: Episode) -> tuple[MotionState, np.ndarray]:
        return self._generator.begin(episode)

    async def serve(self, lot: bytes) -> bytes:
        calls = [self.generate(*call) for call in pickle.loads(lot)]
        return pickle.dumps(await asyncio.gather(*calls, return_exceptions=True))

    async def generate(self, request: ChunkRequest, attempt: int = 0) -> tuple[Chunk, Service]:
        answer: _Answer = asyncio.get_running_loop().create_future()
        self._batcher.add(request.action.skill, (request, attempt, answer))
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._work())
        return await answer

    async def _work(self) -> None:
        while batch := self._batcher.take():
            requests, attempts, answers = map(list, zip(*batch, strict=True))
            with self._box.working_for(attempts):
                solving = self._device.submit(timed, self._answer, requests, batch=len(batch), threads=self._threads)
                chunks, service = await asyncio.wrap_future(solving)
            for answer, chunk in zip(answers, chunks, strict=True):
                if answer.cancelled():
                    continue
                if isinstance(chunk, Chunk):
                    answer.set_result((chunk, service))
                else:
                    answer.set_exception(chunk)

    def _answer(self, requests: list[ChunkRequest]) -> list[Chunk | Exception]:
        """Tells a bad call from a broken device, such as a GPU after a CUDA error that only a new process clears.

        If a call fails, one that succeeded earlier is repeated. If that fails too, or there is none, this server
        answers from then on that it is lost. The fleet replaces it, and the episodes go on from their journals.
        """
        if self._broken:
            return [ActorLost(SERVER)] * len(requests)
        chunks = self._solve(requests)
        if failed := [row for row, chunk in enumerate(chunks) if not isinstance(chunk, Chunk | InputError)]:
            if not self._still_works(requests[failed[0]].action.skill):
                self._broken = True
                self._box.seal(str(chunks[failed[0]]))
                return [ActorLost(SERVER)] * len(requests)
            for row in failed:  # the fault may have passed, as when another program gives memory back
                (chunks[row],) = self._solve([requests[row]])
        return [chunk if isinstance(chunk, Chunk) else blame(SERVER, chunk) for chunk in chunks]

    def _still_works(self, skill: str) -> bool:
        probe = self._known_good.get(skill) or next(iter(self._known_good.values()), None)
        return probe is not None and isinstance(self._solve([probe])[0], Chunk)

    def _solve(self, requests: list[ChunkRequest]) -> list[Chunk | Exception]:
        """A batch that raises is halved, which frees memory and leaves a bad call on its own."""
        try:
            chunks: list[Chunk | Exception] = [*self._generator.generate(requests)]
        except Exception as error:
            if len(requests) == 1:  # only its words are kept: its traceback holds tensors
                return [InputError(str(error)) if isinstance(error, InputError) else blame(SERVER, error)]
        else:
            for request, chunk in zip(requests, chunks, strict=True):
                if isinstance(chunk, Chunk):
                    self._known_good[request.action.skill] = request
            return chunks
        half = len(requests) // 2
        return [*self._solve(requests[:half]), *self._solve(requests[half:])]


def server_lots(address: Address) -> Lots:
    return Lots(address.actor.serve.remote, SERVER, clock_ahead_s=address.ahead_s)


@dataclass
class RemoteMotion:
    """The `Motion` port of one attempt at a job."""

    server: Any
    lots: Lots
    attempt: int

    async def begin(self, episode: Episode) -> tuple[MotionState, np.ndarray]:
        return await result(self.server.begin.remote(episode), SERVER)

    async def generate(self, request: ChunkRequest) -> Chunk:
        return await self.lots.call((request, self.attempt))
