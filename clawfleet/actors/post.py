"""A post in the fleet: an actor, the watchdog that ends it if it hangs, and its replacements."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from clawfleet.actors.black_box import BlackBox, Findings, read_box
from clawfleet.actors.messages import Address
from clawfleet.actors.nodes import live_nodes, scratch_folder, this_node, visit
from clawfleet.actors.plumbing import result
from clawfleet.engine.ports import ActorLost, EpisodeError

_PULSE_S = 5.0  # at most; a death is also told by the first call that meets it
_BOOT_S = 300.0  # at least, for imports, compilation and weights on a slow disk
_INQUEST_S = 60.0
_PINGS = 5
_RETRY_S = 2.0  # doubled each time that a replacement raises as it starts


class Supervised:
    """What an actor needs to hold a post."""

    def __init__(self) -> None:
        self._box = BlackBox()

    def open_box(self) -> Path:
        return self._box.open(scratch_folder())

    def pulse(self) -> Any:
        """This node's clock, from the thread that does the work."""
        return time.monotonic()


class Life:
    """One actor, from its start to its death."""

    def __init__(self, actor: Any) -> None:
        self.actor = actor
        self.ahead_s = 0.0  # its node's clock, of the driver's
        self.box: Path | None = None
        self.started: Any = None  # what its post's `boot` gave
        self.end: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.judged = asyncio.Event()
        self.attempts: tuple[int, ...] = ()  # that it was condemned for

    def condemn(self, cause: str, attempts: tuple[int, ...] = ()) -> None:
        """Without `attempts`, the suspects are those that the actor itself noted."""
        if not self.end.done():
            self.attempts = attempts
            self.end.set_result(cause)


@dataclass(frozen=True)
class Death:
    cause: str
    attempts: tuple[int, ...]  # that it was working for
    final: bool  # another try would end the same way


@dataclass(eq=False, kw_only=True)
class Post:
    role: str
    name: str
    node: str
    spawn: Callable[["Post"], Any]
    boot: Callable[[Any], Awaitable[Any]]
    judge: Callable[["Post", Death], str | None]  # why it is given up, or None to fill it again
    hang_timeout: float

    def __post_init__(self) -> None:
        self.life: Life | None = None  # while one serves
        self.started: Any = None  # what the first successful `boot` gave
        self.retired: str | None = None  # the cause
        self._changed = asyncio.Event()

    async def ready(self) -> Life | None:
        """Waits through a restart. None means that the post was given up."""
        while not self.retired and (not self.life or self.life.end.done()):
            self._changed.clear()
            await self._changed.wait()
        return self.life

    def address(self, life: Life) -> Address:
        return Address(self.name, life.actor, life.ahead_s)

    async def keep(self) -> None:
        delay_s = _RETRY_S
        while not self.retired:
            life = Life(self.spawn(self))
            serving = asyncio.create_task(self._serve(life))
            try:
                endings: list[asyncio.Future[Any]] = [serving, life.end]
                await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            finally:
                serving.cancel()
                ray.kill(life.actor)
            refused = serving.done() and serving.result()
            death = await self._inquest(life, refused)
            self.life = None
            self.retired = self.judge(self, death)
            life.judged.set()
            self._changed.set()
            if refused and not self.retired:  # a GPU may be resetting, or still hold the last actor's memory
                await asyncio.sleep(delay_s)
            delay_s = 2 * delay_s if refused else _RETRY_S

    async def _serve(self, life: Life) -> bool:
        """Condemns the actor when the time comes. True if it raised as it started."""
        try:
            await asyncio.wait_for(self._start(life), patience := max(_BOOT_S, 6 * self.hang_timeout))
            self.life, self.started = life, self.started or life.started
            self._changed.set()
            await self._watch(life)
            life.condemn(f"the {self.role} hung for {self.hang_timeout:g} s (--hang-timeout)")
        except asyncio.TimeoutError:
            life.condemn(f"the {self.role} did not start in {patience:g} s (six times --hang-timeout)")
        except ActorLost as error:
            life.condemn(str(error) if life is self.life else f"{error} as it started")
        except EpisodeError as error:
            life.condemn(str(error))
            return True
        return False

    async def _start(self, life: Life) -> None:
        life.box = await result(life.actor.open_box.remote(), self.role)
        if self.node != this_node():
            life.ahead_s = min([await self._ping(life) for _ in range(_PINGS)])[1]
        life.started = await self.boot(life.actor)

    async def _ping(self, life: Life) -> tuple[float, float]:
        """The round trip, and how far ahead the actor's clock is."""
        sent = time.monotonic()
        there = await result(life.actor.pulse.remote(), self.role)
        back = time.monotonic()
        return back - sent, there - (sent + back) / 2

    async def _watch(self, life: Life) -> None:
        """Returns if the actor hangs. Time is counted in ticks, so that a suspended machine condemns nobody."""
        tick_s = min(_PULSE_S, self.hang_timeout / 4)
        while True:
            await asyncio.sleep(tick_s)
            pulse, waited_s = asyncio.ensure_future(self._ping(life)), 0.0
            try:
                while not (await asyncio.wait([pulse], timeout=tick_s))[0]:
                    waited_s += tick_s
                    if waited_s >= self.hang_timeout:  # it may only have a long queue
                        waited_s = (await self._read(life)).silent_s
                        if waited_s >= self.hang_timeout and not pulse.done():
                            return
                pulse.result()
            finally:
                pulse.cancel()

    async def _inquest(self, life: Life, refused: bool) -> Death:
        cause = life.end.result()
        if refused:
            return Death(cause, (), final=not self.started)  # what has started once may start again
        found = await self._read(life)
        if self.node not in await asyncio.to_thread(live_nodes):
            return Death("its node was lost", (), final=True)
        cause = f"{cause}: {found.last_words}" if found.last_words else cause
        return Death(cause, life.attempts or found.attempts, final=False)

    async def _read(self, life: Life) -> Findings:
        with suppress(ActorLost, EpisodeError, OSError, asyncio.TimeoutError):  # its node or its files are gone too
            if life.box and self.node == this_node():
                return await asyncio.to_thread(read_box, life.box)
            if life.box:
                with visit(self.node) as run:
                    return await asyncio.wait_for(run(read_box, life.box), _INQUEST_S)
        return Findings()
