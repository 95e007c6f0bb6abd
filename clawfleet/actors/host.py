"""An episode host: one coroutine for each episode, all of them only awaiting."""

import asyncio
import gc
import itertools
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from clawfleet.actors.lots import Lots
from clawfleet.actors.messages import (
    Acquire,
    Address,
    Answer,
    Drift,
    Ended,
    Play,
    Relay,
    Settle,
    Store,
    ToDriver,
    ToHost,
)
from clawfleet.actors.motion_server import RemoteMotion, server_lots
from clawfleet.actors.plumbing import Outbox
from clawfleet.actors.post import Supervised
from clawfleet.actors.simulator import RemoteWorlds, simulator_lots
from clawfleet.engine.player import Player
from clawfleet.engine.ports import Motion, Worlds
from clawfleet.engine.timing import Span, served
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.gate import Ask
from clawfleet.engine.vlm.messages import Occasion, Reply, Request

_HEARTBEAT_S = 1.0  # keeps the progress display fresh while nothing else is said


class Host(Supervised):
    """The driver is no actor and cannot be called, so it keeps one `exchange` waiting here."""

    def __init__(self) -> None:
        super().__init__()
        self._desk = _RemoteDesk()
        self._player = Player(self._desk)
        self._lines: dict[str, tuple[Address, Lots]] = {}  # to the latest holder of each post
        self._episodes: set[asyncio.Task[None]] = set()
        gc.freeze()

    def move_in(self, environment: dict[str, str], folder: Path) -> None:
        """On a cluster, this process did not inherit the driver's proxies and certificates, or its folder."""
        os.environ.update({name: value for name, value in environment.items() if not name.startswith("RAY_")})
        os.chdir(folder)

    async def exchange(self, messages: list[ToHost]) -> bytes:
        """Returns when there is something to say, or when the next call takes its place: messages, and who waits."""
        for message in messages:
            if isinstance(message, Play):
                task = asyncio.create_task(self._play(message))
                self._episodes.add(task)
                task.add_done_callback(self._episodes.discard)
            else:
                self._desk.answers.pop(message.ticket).set_result(message)
        heartbeat = asyncio.get_running_loop().call_later(_HEARTBEAT_S, self._desk.outbox.wake)
        said = await self._desk.outbox.drain()
        heartbeat.cancel()
        return pickle.dumps((said, +self._player.waiting))

    async def _play(self, order: Play) -> None:
        failure = await self._box.follow(order.attempt, self._player.play(order.job, *self._ports(order)))
        self._desk.outbox.put(Ended(order.job.job_id, failure))

    def _ports(self, order: Play) -> tuple[Motion, Worlds]:
        motion = RemoteMotion(order.server.actor, self._line(order.server, server_lots), order.attempt)
        return motion, RemoteWorlds(self._line(order.simulator, simulator_lots), order.attempt)

    def _line(self, address: Address, open_line: Callable[[Address], Lots]) -> Lots:
        if address.post not in self._lines or self._lines[address.post][0] != address:
            self._lines[address.post] = address, open_line(address)
        return self._lines[address.post][1]


class _RemoteDesk:
    def __init__(self) -> None:
        self.outbox: Outbox[ToDriver] = Outbox()
        self.answers: dict[int, asyncio.Future[Answer]] = {}
        self._tickets = itertools.count()

    async def acquire(self, run_id: int, ask: Ask) -> int | Reply:
        return await self._ask(Acquire(next(self._tickets), run_id, ask))

    def settle(self, run_id: int, ask: Ask, outcome: Reply | Fault | None) -> None:
        self.outbox.put(Settle(run_id, ask, outcome))

    async def relay(self, run_id: int, request: Request, occasion: Occasion) -> Reply | Fault:
        return await self._ask(Relay(next(self._tickets), run_id, request, occasion))

    async def store(self, job_id: int, record: bytes, ends_step: bool) -> None:
        await self._ask(Store(next(self._tickets), job_id, record, ends_step))

    def note(self, span: Span) -> None:
        self.outbox.enclose(span)

    def drifted(self, job_id: int, metres: float) -> None:
        self.outbox.enclose(Drift(job_id, metres))

    async def _ask(self, message: Acquire | Relay | Store) -> Any:
        future = self.answers[message.ticket] = asyncio.get_running_loop().create_future()
        self.outbox.put(message)
        answer = await future
        if answer.error:
            raise answer.error
        if answer.service:
            served(None, answer.service)
        return answer.value
