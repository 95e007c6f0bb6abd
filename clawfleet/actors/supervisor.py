"""What an actor leaves on its node for after its death: whom it was working for, since when, and its last words.

A post in the fleet: an actor, the watchdog that ends it if it hangs, and its replacements.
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


class CrashReport(NamedTuple):
    attempts: tuple[int, ...] = ()
    silent_s: float = float("inf")  # since it last began or ended a piece of work
    last_words: str = ""


class CrashLog:
    """Does nothing until it is opened."""

    def __init__(self) -> None:
        self._marker: int | None = None

    def open(self, parent: Path) -> Path:
        """Takes over this process's standard error."""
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

    def seal(self, last_words: str) -> None:
        """For an actor that can do no more work: the record of whom it is working for now stays as it is."""
        if self._marker is not None:
            os.write(2, f"\n{' '.join(last_words.split())}\n".encode())
            os.close(self._marker)
            self._marker = None

    @coroutine
    def follow(self, attempt: int, work: Coroutine[Any, Any, T]) -> Generator[Any, None, T]:
        """Awaits `work`, and marks each stretch in which it holds the event loop."""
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


_PULSE_S = 5.0  # at most; a death is also told by the first call that meets it
_BOOT_S = 300.0  # at least, for imports, compilation and weights on a slow disk
_INQUEST_S = 60.0
_PINGS = 5
_RETRY_S = 2.0  # doubled each time that a replacement raises as it starts


class SupervisedActor:
    """What an actor needs to hold a post."""

    def __init__(self) -> None:
        self._box = CrashLog()

    def open_crash_log(self) -> Path:
        return self._box.open(scratch_folder())

    def pulse(self) -> Any:
        """This node's clock, from the thread that does the work."""
        return time.monotonic()


class ActorInstance:
    """One actor, from its start to its death."""

    def __init__(self, actor: Any) -> None:
        self.actor = actor
        self.clock_offset_s = 0.0  # its node's clock, of the driver's
        self.box: Path | None = None
        self.started: Any = None  # what its post's `boot` gave
        self.end: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.judged = asyncio.Event()
        self.attempts: tuple[int, ...] = ()  # that it was condemned for

    def terminate(self, cause: str, attempts: tuple[int, ...] = ()) -> None:
        """Without `attempts`, the suspects are those that the actor itself noted."""
        if not self.end.done():
            self.attempts = attempts
            self.end.set_result(cause)


@dataclass(frozen=True)
class ActorDeath:
    cause: str
    attempts: tuple[int, ...]  # that it was working for
    final: bool  # another try would end the same way


@dataclass(eq=False, kw_only=True)
class ActorSupervisor:
    role: str
    name: str
    node: str
    spawn: Callable[["ActorSupervisor"], Any]
    boot: Callable[[Any], Awaitable[Any]]
    judge: Callable[["ActorSupervisor", ActorDeath], str | None]  # why it is given up, or None to fill it again
    hang_timeout: float

    def __post_init__(self) -> None:
        self.instance: ActorInstance | None = None  # while one serves
        self.started: Any = None  # what the first successful `boot` gave
        self.given_up: str | None = None  # the cause
        self._changed = asyncio.Event()

    async def ready(self) -> ActorInstance | None:
        """Waits through a restart. None means that the post was given up."""
        while not self.given_up and (not self.instance or self.instance.end.done()):
            self._changed.clear()
            await self._changed.wait()
        return self.instance

    def address(self, instance: ActorInstance) -> ActorAddress:
        return ActorAddress(self.name, instance.actor, instance.clock_offset_s)

    async def keep(self) -> None:
        delay_s = _RETRY_S
        while not self.given_up:
            instance = ActorInstance(self.spawn(self))
            serving = asyncio.create_task(self._serve(instance))
            try:
                endings: list[asyncio.Future[Any]] = [serving, instance.end]
                await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            finally:
                serving.cancel()
                ray.kill(instance.actor)
            refused = serving.done() and serving.result()
            death = await self._inquest(instance, refused)
            self.instance = None
            self.given_up = self.judge(self, death)
            instance.judged.set()
            self._changed.set()
            if refused and not self.given_up:  # a GPU may be resetting, or still hold the last actor's memory
                await asyncio.sleep(delay_s)
            delay_s = 2 * delay_s if refused else _RETRY_S

    async def _serve(self, instance: ActorInstance) -> bool:
        """Condemns the actor when the time comes. True if it raised as it started."""
        try:
            await asyncio.wait_for(self._start(instance), patience := max(_BOOT_S, 6 * self.hang_timeout))
            self.instance, self.started = instance, self.started or instance.started
            self._changed.set()
            await self._watch(instance)
            instance.terminate(f"the {self.role} hung for {self.hang_timeout:g} s (--hang-timeout)")
        except asyncio.TimeoutError:
            instance.terminate(f"the {self.role} did not start in {patience:g} s (six times --hang-timeout)")
        except ActorLost as error:
            instance.terminate(str(error) if instance is self.instance else f"{error} as it started")
        except EpisodeError as error:
            instance.terminate(str(error))
            return True
        return False

    async def _start(self, instance: ActorInstance) -> None:
        instance.box = await call_result(instance.actor.open_crash_log.remote(), self.role)
        if self.node != this_node():
            instance.clock_offset_s = min([await self._ping(instance) for _ in range(_PINGS)])[1]
        instance.started = await self.boot(instance.actor)

    async def _ping(self, instance: ActorInstance) -> tuple[float, float]:
        """The round trip, and how far ahead the actor's clock is."""
        sent = time.monotonic()
        there = await call_result(instance.actor.pulse.remote(), self.role)
        back = time.monotonic()
        return back - sent, there - (sent + back) / 2

    async def _watch(self, instance: ActorInstance) -> None:
        """Returns if the actor hangs. Time is counted in ticks, so that a suspended machine condemns nobody."""
        tick_s = min(_PULSE_S, self.hang_timeout / 4)
        while True:
            await asyncio.sleep(tick_s)
            pulse, waited_s = asyncio.ensure_future(self._ping(instance)), 0.0
            try:
                while not (await asyncio.wait([pulse], timeout=tick_s))[0]:
                    waited_s += tick_s
                    if waited_s >= self.hang_timeout:  # it may only have a long queue
                        waited_s = (await self._read(instance)).silent_s
                        if waited_s >= self.hang_timeout and not pulse.done():
                            return
                pulse.result()
            finally:
                pulse.cancel()

    async def _inquest(self, instance: ActorInstance, refused: bool) -> ActorDeath:
        cause = instance.end.result()
        if refused:
            return ActorDeath(cause, (), final=not self.started)  # what has started once may start again
        found = await self._read(instance)
        if self.node not in await asyncio.to_thread(live_nodes):
            return ActorDeath("its node was lost", (), final=True)
        cause = f"{cause}: {found.last_words}" if found.last_words else cause
        return ActorDeath(cause, instance.attempts or found.attempts, final=False)

    async def _read(self, instance: ActorInstance) -> CrashReport:
        with suppress(ActorLost, EpisodeError, OSError, asyncio.TimeoutError):  # its node or its files are gone too
            if instance.box and self.node == this_node():
                return await asyncio.to_thread(read_crash_log, instance.box)
            if instance.box:
                with node_executor(self.node) as run:
                    return await asyncio.wait_for(run(read_crash_log, instance.box), _INQUEST_S)
        return CrashReport()
