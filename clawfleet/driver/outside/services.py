"""What the outside agents of all a launch's runs share: the server, a private folder, the janitor, and the memory."""

import asyncio
import os
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Sized
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

import psutil

from clawfleet.actors.janitor import start_janitor
from clawfleet.driver.outside.server import AgentServer
from clawfleet.utils.machine import free_memory, usable_cpus

_MEASURE_S = 1.0
_QUICK_RISE = 1.005  # from one measurement to the next
_UNMEASURED_AGENTS = 2
_MEMORY_SHARE = 0.7  # of what is free, as for the simulators
_GROWTH = 1.5  # an agent is allowed this many times the most that one has been seen to take
_STEP_BYTES = 4 << 20  # and this for each step. Pi grows by 3 MB a step, with the images of the generated houses


@dataclass
class RunAgents:
    """One run's live agents, and their memory."""

    episodes: Sized  # the live ones, including those whose agent has yet to start
    max_steps: int
    pids: set[int] = field(default_factory=set)
    held_bytes: int = 0  # by the live agents together
    peak_bytes: int = 0  # the most that one agent has taken, with its children
    measured: bool = False  # whether that is known from an agent that was at work
    grown_at: float = 0.0  # when `peak_bytes` last rose quickly, as it does while an agent loads a model

    def limit(self, free_bytes: int) -> int:
        """How many may be live."""
        if not self.measured:
            return _UNMEASURED_AGENTS
        each = _GROWTH * self.peak_bytes + self.max_steps * _STEP_BYTES
        return max(1, int(_MEMORY_SHARE * (free_bytes + self.held_bytes) / each))


class AgentServices:
    """Every run's controller calls `start` and `close`, and only the first call of each does anything."""

    def __init__(self, port: int) -> None:
        self.server, self.mark = AgentServer(port), uuid.uuid4().hex
        self.starting = asyncio.Semaphore(usable_cpus())  # a harness that starts slowly may give up on its tools
        self.runs: list[RunAgents] = []
        self._free_bytes = 0
        self._lines: SimpleQueue[str | None] = SimpleQueue()
        self._stack: AsyncExitStack | None = None

    async def start(self) -> None:
        if self._stack:
            return
        self._stack, self.folder = AsyncExitStack(), Path(tempfile.mkdtemp(prefix="clawfleet-agents-"))
        self._janitor = start_janitor(self.mark, [self.folder])
        self._stack.push_async_callback(asyncio.to_thread, self._janitor.communicate)
        self._stack.push_async_callback(self.server.close)
        await self.server.start()
        Thread(target=_print_lines, args=[self._lines], daemon=True).start()
        self._stack.callback(self._lines.put, None)
        self._stack.callback(asyncio.create_task(self._keep_measuring()).cancel)

    async def close(self) -> None:
        if self._stack:
            await self._stack.aclose()

    def has_room(self, run: RunAgents) -> bool:
        """The runs that have live agents divide the free memory equally."""
        sharing = sum(bool(each.episodes) for each in self.runs)
        return not run.episodes or len(run.episodes) < run.limit(self._free_bytes // sharing)

    def tell_janitor(self, group: int) -> None:
        """Names a process group to end if the driver is killed. The negative id takes that back."""
        assert self._janitor.stdin
        with suppress(OSError):
            os.write(self._janitor.stdin.fileno(), b"%d\n" % group)

    def print_line(self, line: str) -> None:
        """Returns at once, since the reader may take a line only when it has an agent free."""
        self._lines.put(line)

    async def measure(self) -> None:
        sizes, self._free_bytes = await asyncio.to_thread(lambda: (_memory_by_session(), free_memory()))
        for run in self.runs:
            live = [sizes[pid] for pid in run.pids]
            if max(live, default=0) > _QUICK_RISE * run.peak_bytes:
                run.grown_at = time.monotonic()
            run.held_bytes, run.peak_bytes = sum(live), max([run.peak_bytes, *live])

    async def _keep_measuring(self) -> None:
        while True:
            await asyncio.sleep(_MEASURE_S)
            if any(run.pids for run in self.runs):
                await self.measure()


def _memory_by_session() -> Counter[int]:
    """The resident bytes of all processes, by the id of their session's leader."""
    sizes: Counter[int] = Counter()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            sizes[os.getsid(process.pid)] += process.memory_info().rss
    return sizes


def _print_lines(lines: SimpleQueue[str | None]) -> None:
    """Writes to the file descriptor, since `serve-env` and the progress display redirect `sys.stdout`."""
    with suppress(OSError), os.fdopen(1, "w", closefd=False) as stdout:
        for line in iter(lines.get, None):
            print(line, file=stdout, flush=True)
