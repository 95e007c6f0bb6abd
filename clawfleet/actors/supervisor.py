"""Restarts a simulator, motion server or episode host that dies or hangs.

An `ActorSupervisor` in the driver starts one Ray actor, pings it, and replaces it when it is lost. The actor keeps a
`CrashLog` on its node, from which the supervisor learns which episodes it was working for. Whether to restart once more
is decided in `schedulers/restarts.py`.
"""

import asyncio
import os
import tempfile
import time
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import coroutine
from typing import Any, NamedTuple, TypeVar

import ray

from clawfleet.actors.rpc import ActorAddress, call_result, live_nodes, node_executor, scratch_folder, this_node
from clawfleet.engine.ports import ActorLost, EpisodeError
from clawfleet.engine.vlm.secrets import scrub_message

T = TypeVar("T")

_TAIL_BYTES = 1 << 16
_LAST_LINES = 3
_CRASH_REPORTS = ("*** SIG", "Fatal Python error")  # what follows is a stack, not the library's message
_PING_INTERVAL_S = 5.0  # at most; a death is also noticed by the first call that fails
_START_TIMEOUT_S = 300.0  # at least, for imports, compilation and weights on a slow disk
_READ_TIMEOUT_S = 60.0
_PINGS = 5  # to measure the clock offset of another node
_RETRY_S = 2.0  # doubled each time that a replacement raises an error while starting


class ActorInstance:
    """One process of a supervised actor, from its start to its death."""

    def __init__(self, actor: Any) -> None:
        self.actor = actor
        self.clock_offset_s = 0.0  # how far its node's clock is ahead of the driver's
        self.crash_log: Path | None = None
        self.start_result: Any = None  # what `initialize` returned
        self.end: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # the cause of its end
        self.death_handled = asyncio.Event()  # set once it is decided whether to restart it
        self.attempts: tuple[int, ...] = ()  # the job attempts that `terminate` blamed

    def terminate(self, cause: str, attempts: tuple[int, ...] = ()) -> None:
        """Asks the supervisor to kill it. Without `attempts`, the suspects are those in the actor's crash log."""
        if not self.end.done():
            self.attempts = attempts
            self.end.set_result(cause)


@dataclass(frozen=True)
class ActorDeath:
    cause: str
    attempts: tuple[int, ...]  # the job attempts that it was working for
    final: bool  # a restart would end the same way


@dataclass(eq=False)
class ActorSupervisor:
    """Keeps one actor of the fleet running, through any number of instances."""

    role: str
    name: str
    node: str
    create: Callable[["ActorSupervisor"], Any]  # creates the Ray actor
    initialize: Callable[[Any], Awaitable[Any]]  # prepares a new actor for work
    on_death: Callable[["ActorSupervisor", ActorDeath], str | None]  # returns why to give up, or None to restart
    hang_timeout: float

    def __post_init__(self) -> None:
        self.instance: ActorInstance | None = None  # while one is up
        self.start_result: Any = None  # what the first successful `initialize` returned
        self.given_up: str | None = None  # why, once it has been
        self._changed = asyncio.Event()

    async def ready(self) -> ActorInstance | None:
        """Waits through any restart, and returns the running instance, or None if the actor has been given up."""
        while not self.given_up and (not self.instance or self.instance.end.done()):
            self._changed.clear()
            await self._changed.wait()
        return self.instance

    def address(self, instance: ActorInstance) -> ActorAddress:
        return ActorAddress(self.name, instance.actor, instance.clock_offset_s)

    async def run(self) -> None:
        """Starts the actor, and restarts it after each death until it is given up."""
        delay_s = _RETRY_S
        while not self.given_up:
            instance = ActorInstance(self.create(self))
            serving = asyncio.create_task(self._start_and_watch(instance))
            try:
                endings: list[asyncio.Future[Any]] = [serving, instance.end]
                await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            finally:
                serving.cancel()
                ray.kill(instance.actor)
            start_failed = serving.done() and serving.result()
            death = await self._explain_death(instance, start_failed)
            self.instance = None
            self.given_up = self.on_death(self, death)
            instance.death_handled.set()
            self._changed.set()
            if start_failed and not self.given_up:  # a GPU may be resetting, or still hold the last actor's memory
                await asyncio.sleep(delay_s)
            delay_s = 2 * delay_s if start_failed else _RETRY_S

    async def _start_and_watch(self, instance: ActorInstance) -> bool:
        """Returns when the instance has died, hung or failed to start. True if it raised an error while starting."""
        try:
            await asyncio.wait_for(self._start(instance), timeout_s := max(_START_TIMEOUT_S, 6 * self.hang_timeout))
            self.instance, self.start_result = instance, self.start_result or instance.start_result
            self._changed.set()
            await self._watch(instance)
            instance.terminate(f"the {self.role} hung for {self.hang_timeout:g} s (--hang-timeout)")
        except asyncio.TimeoutError:
            instance.terminate(f"the {self.role} did not start in {timeout_s:g} s (six times --hang-timeout)")
        except ActorLost as error:
            instance.terminate(str(error) if instance is self.instance else f"{error} as it started")
        except EpisodeError as error:
            instance.terminate(str(error))
            return True
        return False

    async def _start(self, instance: ActorInstance) -> None:
        instance.crash_log = await call_result(instance.actor.open_crash_log.remote(), self.role)
        if self.node != this_node():
            instance.clock_offset_s = min([await self._ping(instance) for _ in range(_PINGS)])[1]
        instance.start_result = await self.initialize(instance.actor)

    async def _ping(self, instance: ActorInstance) -> tuple[float, float]:
        """Returns the round-trip time, and how far ahead the actor's clock is."""
        sent = time.monotonic()
        there = await call_result(instance.actor.ping.remote(), self.role)
        back = time.monotonic()
        return back - sent, there - (sent + back) / 2

    async def _watch(self, instance: ActorInstance) -> None:
        """Returns if the actor hangs. Time is counted in ticks, so that suspending the machine is not a hang."""
        tick_s = min(_PING_INTERVAL_S, self.hang_timeout / 4)
        while True:
            await asyncio.sleep(tick_s)
            ping, waited_s = asyncio.ensure_future(self._ping(instance)), 0.0
            try:
                while not (await asyncio.wait([ping], timeout=tick_s))[0]:
                    waited_s += tick_s
                    if waited_s >= self.hang_timeout:  # it may only have a long queue
                        waited_s = (await self._read_crash_log(instance)).silent_s
                        if waited_s >= self.hang_timeout and not ping.done():
                            return
                ping.result()
            finally:
                ping.cancel()

    async def _explain_death(self, instance: ActorInstance, start_failed: bool) -> ActorDeath:
        cause = instance.end.result()
        if start_failed:
            # An actor that has started before may do so again.
            return ActorDeath(cause, (), final=not self.start_result)
        found = await self._read_crash_log(instance)
        if self.node not in await asyncio.to_thread(live_nodes):
            return ActorDeath("its node was lost", (), final=True)
        cause = f"{cause}: {found.last_output}" if found.last_output else cause
        return ActorDeath(cause, instance.attempts or found.attempts, final=False)

    async def _read_crash_log(self, instance: ActorInstance) -> "CrashReport":
        with suppress(ActorLost, EpisodeError, OSError, asyncio.TimeoutError):  # its node or its files are gone too
            if instance.crash_log and self.node == this_node():
                return await asyncio.to_thread(read_crash_log, instance.crash_log)
            if instance.crash_log:
                with node_executor(self.node) as run:
                    return await asyncio.wait_for(run(read_crash_log, instance.crash_log), _READ_TIMEOUT_S)
        return CrashReport()


class SupervisedActor:
    """The base class of every actor that has a supervisor."""

    def __init__(self) -> None:
        self._crash_log = CrashLog()

    def open_crash_log(self) -> Path:
        return self._crash_log.open(scratch_folder())

    def ping(self) -> Any:
        """Returns this node's clock. It must run on the thread that does the work, so that it blocks if that hangs."""
        return time.monotonic()


class CrashReport(NamedTuple):
    """What a crash log says."""

    attempts: tuple[int, ...] = ()  # the job attempts that the actor was working for
    silent_s: float = float("inf")  # since it last began or ended a piece of work
    last_output: str = ""  # the end of its standard error


class CrashLog:
    """Two files that outlive an actor: the job attempts that it is working for right now, and its standard error.

    It does nothing until it is opened.
    """

    def __init__(self) -> None:
        self._marker: int | None = None

    def open(self, parent: Path) -> Path:
        """Redirects this process's standard error, and returns the log's folder."""
        folder = Path(tempfile.mkdtemp(prefix="actor-", dir=parent))
        self._marker = os.open(folder / "work", os.O_WRONLY | os.O_CREAT)
        with (folder / "stderr").open("ab") as file:
            os.dup2(file.fileno(), 2)
        return folder

    @contextmanager
    def working_for(self, attempts: Iterable[int]) -> Iterator[None]:
        self._mark(attempts)
        try:
            yield
        finally:
            self._mark(())

    def freeze(self, last_output: str) -> None:
        """For an actor that can do no more work: logs why, and freezes the record of its current attempts."""
        if self._marker is not None:
            os.write(2, f"\n{' '.join(last_output.split())}\n".encode())
            os.close(self._marker)
            self._marker = None

    @coroutine
    def track(self, attempt: int, work: Coroutine[Any, Any, T]) -> Generator[Any, None, T]:
        """Awaits `work`, and records `attempt` whenever that coroutine is the one running on the event loop."""
        thrown: BaseException | None = None
        while True:
            try:
                with self.working_for([attempt]):
                    awaited = work.throw(thrown) if thrown else work.send(None)
            except StopIteration as end:
                return end.value
            try:
                thrown = yield awaited
            except BaseException as error:
                thrown = error

    def _mark(self, attempts: Iterable[int]) -> None:
        if self._marker is not None:
            os.pwrite(self._marker, f"{' '.join(map(str, attempts))}\n".encode(), 0)


def read_crash_log(folder: Path) -> CrashReport:
    marker = folder / "work"
    with (folder / "stderr").open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        text = file.read().decode(errors="replace")
    for report in _CRASH_REPORTS:
        text = text.partition(report)[0]
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith(":")]  # Ray's own tags
    attempts = tuple(map(int, marker.read_text().partition("\n")[0].split()))
    return CrashReport(attempts, time.time() - marker.stat().st_mtime, scrub_message(" ".join(lines[-_LAST_LINES:])))
