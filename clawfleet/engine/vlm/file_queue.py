"""The release's file queue: requests are left in a folder, for a worker that holds the key."""

import asyncio
import errno
import itertools
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault, Kind
from clawfleet.engine.vlm.messages import Occasion, Reply, Request
from clawfleet.engine.vlm.queue_files import collect, submit, withdraw
from clawfleet.engine.vlm.secrets import scrubbed

_STAGES = {"planner": "planner_skill", "verifier": "verifier"}
_MISCONFIGURED = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)


class FileQueue:
    """Serves any number of calls at once, on one event loop. It needs no closing."""

    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self._folder = Path(config.queue_dir or "")
        self._numbers = itertools.count()
        # A thread of its own: a stalled mount holds up nothing else, and a withdrawal comes after its submission.
        self._files = ThreadPoolExecutor(1, "file-queue")
        self._waiting: dict[str, asyncio.Future[Reply | Fault]] = {}
        self._abandoned: set[str] = set()  # a late answer to one of these is cleared away
        self._poller: asyncio.Task[None] | None = None

    async def send(self, request: Request, occasion: Occasion) -> Reply | Fault:
        started = time.monotonic()
        try:
            outcome = await asyncio.wait_for(self._exchange(request, occasion), self._config.timeout_s)
        except asyncio.TimeoutError:
            outcome = Fault("timeout", f"no worker answered within {self._config.timeout_s:g} s (timeout_s)")
        except OSError as error:
            kind: Kind = "config" if error.errno in _MISCONFIGURED else "transient"
            outcome = Fault(kind, f"cannot write a request: {error.strerror}")
        if isinstance(outcome, Fault):
            return Fault(
                outcome.kind, scrubbed(f"queue {self._folder}: {outcome.message}"), outcome.wait_s, outcome.unanswered
            )
        return replace(outcome, latency_s=time.monotonic() - started)

    async def _exchange(self, request: Request, occasion: Occasion) -> Reply | Fault:
        stage, step = _STAGES.get(occasion.stage, "unknown"), occasion.step
        call_id = f"{next(self._numbers):06d}_step{step:04d}_{stage}_{uuid.uuid4().hex[:10]}"
        loop = asyncio.get_running_loop()
        answer = self._waiting[call_id] = loop.create_future()
        poller = self._poller = self._poller or asyncio.create_task(self._poll())
        try:
            await loop.run_in_executor(self._files, submit, self._folder, self._config, call_id, request, stage, step)
            return await answer
        except BaseException:
            self._files.submit(withdraw, self._folder, call_id)
            self._abandoned.add(call_id)
            raise
        finally:
            del self._waiting[call_id]
            if not self._waiting:
                poller.cancel()
                self._poller = None

    async def _poll(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await asyncio.sleep(self._config.poll_interval_s)
            found = await loop.run_in_executor(self._files, collect, self._folder, {*self._waiting, *self._abandoned})
            self._abandoned.difference_update(found)
            for call_id, outcome in found.items():
                if (answer := self._waiting.get(call_id)) and not answer.done():
                    answer.set_result(outcome)
