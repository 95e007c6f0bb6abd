"""The motion server: an actor that denoises one batch at a time, for all the episodes that use its device.

`RemoteMotion` is an episode's client for it. `copy_weights` gets its weights to a node with no shared filesystem.
"""

import asyncio
import gc
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from clawfleet.actors.rpc import SERVER, RpcBatcher, RunOnNode, as_episode_error, call_result, scratch_folder
from clawfleet.actors.supervisor import SupervisedActor
from clawfleet.engine.motion.frames import MotionState
from clawfleet.engine.motion.manifest import Manifest, size_and_sha256
from clawfleet.engine.ports import ActorLost, Chunk, ChunkRequest, EpisodeError, MotionChecks, MotionSetup
from clawfleet.engine.tasks.episode import Episode
from clawfleet.errors import InputError
from clawfleet.schedulers.batching import Batcher
from clawfleet.utils.timing import ServiceTime, timed

_PendingChunk = asyncio.Future[tuple[Chunk, ServiceTime]]
_NICENESS = 10
_BLOCK_BYTES = 16 << 20  # well within the object store


class MotionServer(SupervisedActor):
    """Collects calls on its event loop, and runs their batches on one other thread."""

    def __init__(self, max_batch: int, low_priority: bool = False) -> None:
        super().__init__()
        self._batcher: Batcher[tuple[ChunkRequest, int, _PendingChunk]] = Batcher(max_batch)
        self._device = ThreadPoolExecutor(1)  # the event loop goes on collecting the next batch
        if low_priority:
            self._device.submit(os.nice, _NICENESS)  # the threads that it starts inherit that
        self._serving: asyncio.Task[None] | None = None
        self._known_good: dict[str, ChunkRequest] = {}  # each skill's last call that succeeded
        self._broken = False

    async def load(self, setup: MotionSetup) -> MotionChecks:
        from clawfleet.engine.generator import MotionGenerator  # torch is imported in this process alone

        self._threads = setup.threads
        self._generator = await asyncio.wrap_future(self._device.submit(MotionGenerator, setup))
        gc.freeze()  # a full collection would go through all that PyTorch has built
        return self._generator.checks

    async def ping(self) -> float:
        return await asyncio.wrap_future(self._device.submit(time.monotonic))

    async def limit_batches(self, max_batch: int) -> None:
        self._batcher.max_size = max_batch

    async def begin(self, episode: Episode) -> tuple[MotionState, np.ndarray]:
        return self._generator.begin(episode)

    async def serve(self, batch: bytes) -> bytes:
        """Runs the calls of one RPC from an `RpcBatcher`."""
        calls = [self.generate(*call) for call in pickle.loads(batch)]
        return pickle.dumps(await asyncio.gather(*calls, return_exceptions=True))

    async def generate(self, request: ChunkRequest, attempt: int = 0) -> tuple[Chunk, ServiceTime]:
        answer: _PendingChunk = asyncio.get_running_loop().create_future()
        self._batcher.add(request.action.skill, (request, attempt, answer))
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._run_batches())
        return await answer

    async def _run_batches(self) -> None:
        while batch := self._batcher.take():
            requests, attempts, answers = map(list, zip(*batch, strict=True))
            with self._crash_log.working_for(attempts):
                solve = partial(timed, self._solve_or_fail, requests, batch=len(batch), threads=self._threads)
                chunks, service = await asyncio.wrap_future(self._device.submit(solve))
            for answer, chunk in zip(answers, chunks, strict=True):
                if answer.cancelled():
                    continue
                if isinstance(chunk, Chunk):
                    answer.set_result((chunk, service))
                else:
                    answer.set_exception(chunk)

    def _solve_or_fail(self, requests: list[ChunkRequest]) -> list[Chunk | Exception]:
        """Tells a bad call from a broken device, such as a GPU after a CUDA error that only a new process clears.

        If a call fails, one that succeeded earlier is repeated. If that fails too, or there is none, every call gets
        `ActorLost` from then on. The fleet replaces this server, and the episodes go on from their journals.
        """
        if self._broken:
            return [ActorLost(SERVER)] * len(requests)
        chunks = self._solve(requests)
        if failed := [row for row, chunk in enumerate(chunks) if not isinstance(chunk, Chunk | InputError)]:
            if not self._still_works(requests[failed[0]].action.skill):
                self._broken = True
                self._crash_log.freeze(str(chunks[failed[0]]))
                return [ActorLost(SERVER)] * len(requests)
            for row in failed:  # the fault may have passed, as when another program gives memory back
                (chunks[row],) = self._solve([requests[row]])
        return [chunk if isinstance(chunk, Chunk) else as_episode_error(SERVER, chunk) for chunk in chunks]

    def _still_works(self, skill: str) -> bool:
        probe = self._known_good.get(skill) or next(iter(self._known_good.values()), None)
        return probe is not None and isinstance(self._solve([probe])[0], Chunk)

    def _solve(self, requests: list[ChunkRequest]) -> list[Chunk | Exception]:
        """A batch that raises is halved, which frees memory and leaves a bad call on its own."""
        try:
            chunks: list[Chunk | Exception] = [*self._generator.generate(requests)]
        except Exception as error:
            if len(requests) == 1:  # only the message is kept: its traceback holds tensors
                return [InputError(str(error)) if isinstance(error, InputError) else as_episode_error(SERVER, error)]
        else:
            for request, chunk in zip(requests, chunks, strict=True):
                if isinstance(chunk, Chunk):
                    self._known_good[request.action.skill] = request
            return chunks
        half = len(requests) // 2
        return [*self._solve(requests[:half]), *self._solve(requests[half:])]


@dataclass
class RemoteMotion:
    """The `MotionPort` of one attempt at a job."""

    server: Any
    batcher: RpcBatcher
    attempt: int

    async def begin(self, episode: Episode) -> tuple[MotionState, np.ndarray]:
        return await call_result(self.server.begin.remote(episode), SERVER)

    async def generate(self, request: ChunkRequest) -> Chunk:
        return await self.batcher.call((request, self.attempt))


async def copy_weights(manifest: Manifest, run: RunOnNode) -> Manifest:
    """Copies any weight file that the node lacks, and returns the manifest with the paths on that node."""
    paths = {manifest.base_path, manifest.seed_path, *(skill.path for skill in manifest.skills.values())}
    there = {path: await _copy_file(path, run) for path in paths}
    skills = {name: replace(skill, path=there[skill.path]) for name, skill in manifest.skills.items()}
    return replace(manifest, base_path=there[manifest.base_path], seed_path=there[manifest.seed_path], skills=skills)


async def _copy_file(path: Path, run: RunOnNode) -> Path:
    sha256 = await asyncio.to_thread(lambda: _sha256(path, path.stat().st_mtime_ns))
    if not (found := await run(_find_on_node, path, sha256)):
        with path.open("rb") as file:
            while block := await asyncio.to_thread(file.read, _BLOCK_BYTES):
                await run(_write_block, _copy_name(path, sha256), file.tell() - len(block), block)
        if not (found := await run(_find_on_node, path, sha256)):
            raise EpisodeError(f"its copy of {path} differs from the driver's")
    return found


@lru_cache
def _sha256(path: Path, _modified: int) -> str:
    return size_and_sha256(path)[1]


def _copy_name(path: Path, sha256: str) -> str:
    return sha256 + path.suffix


def _find_on_node(path: Path, sha256: str) -> Path | None:
    for candidate in (path, scratch_folder() / _copy_name(path, sha256)):
        with suppress(InputError):
            if size_and_sha256(candidate)[1] == sha256:
                return candidate
    return None


def _write_block(name: str, offset: int, block: bytes) -> None:
    """Writes in place, which is safe because two runs that copy one file at once write the same bytes."""
    copy = scratch_folder() / name
    copy.touch()
    with copy.open("r+b") as file:
        file.seek(offset)
        file.write(block)
