"""An episode host: one coroutine for each episode, all of them only awaiting."""

import asyncio
import gc
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from clawfleet.actors import channel
from clawfleet.actors.lots import Lots
from clawfleet.actors.messages import (
    Acquire,
    Address,
    Answer,
    Drift,
    Ended,
    Keep,
    Play,
    Question,
    Relay,
    Settle,
    StopModel,
    Store,
    ToDriver,
    Waiting,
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
from clawfleet.schedulers.batching import message_pace_s, pace_s

_HEARTBEAT_S = 0.5  # keeps the progress display fresh


class Host(Supervised):
    """It gets its jobs by calls of `begin`. All else passes over a socket, which `serve` connects."""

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

    async def serve(self, socket_path: str) -> None:
        """Returns when the driver closes the socket."""
        desk = self._desk
        self._connection = channel.connect(socket_path)  # stays open after an error, so that Ray reports it first
        messages = channel.exchange(self._connection.dup(), desk.outbox, desk.answer, desk.pace_s)
        await channel.first_to_end(messages, self._report_waiting())

    async def begin(self, orders: list[Play]) -> None:
        """These come through Ray, since they hold actor handles."""
        for order in orders:
            task = asyncio.create_task(self._play(order))
            self._episodes.add(task)
            task.add_done_callback(self._episodes.discard)

    async def _report_waiting(self) -> None:
        while True:
            self._desk.outbox.put(Waiting(+self._player.waiting))
            await asyncio.sleep(_HEARTBEAT_S)

    async def _play(self, order: Play) -> None:
        failure = await self._box.follow(order.attempt, self._player.play(order.job, *self._ports(order)))
        self._desk.outbox.put(Ended(order.job.job_id, failure))

    def _ports(self, order: Play) -> tuple[Motion, Worlds]:
        lots = self._line(order.server, server_lots)
        lots.pace_s = lambda: pace_s(len(self._episodes), self._desk.queue_s)
        motion = RemoteMotion(order.server.actor, lots, order.attempt)
        return motion, RemoteWorlds(self._line(order.simulator, simulator_lots), order.attempt)

    def _line(self, address: Address, open_line: Callable[[Address], Lots]) -> Lots:
        if address.post not in self._lines or self._lines[address.post][0] != address:
            self._lines[address.post] = address, open_line(address)
        return self._lines[address.post][1]


class _RemoteDesk:
    def __init__(self) -> None:
        self.outbox: Outbox[ToDriver] = Outbox()
        self.queue_s = 0.0  # the latest wait for a simulator
        self._answers: dict[int, asyncio.Future[Answer]] = {}
        self._tickets = itertools.count()

    def answer(self, answer: Answer) -> None:
        if not (future := self._answers.pop(answer.ticket)).cancelled():
            future.set_result(answer)

    def pace_s(self) -> float:
        return message_pace_s(self.queue_s)

    async def acquire(self, run_id: int, ask: Ask) -> int | Reply:
        return await self._ask(Acquire(next(self._tickets), run_id, ask))

    def settle(self, run_id: int, ask: Ask, outcome: Reply | Fault | None) -> None:
        self.outbox.put(Settle(run_id, ask, outcome))

    async def keep(self, run_id: int, ask: Ask, reply: Reply) -> Reply:
        return await self._ask(Keep(next(self._tickets), run_id, ask, reply))

    def stop_model(self, run_id: int, cause: str) -> None:
        self.outbox.put(StopModel(run_id, cause))

    async def relay(self, run_id: int, request: Request, occasion: Occasion) -> Reply | Fault:
        return await self._ask(Relay(next(self._tickets), run_id, request, occasion))

    async def store(self, job_id: int, record: bytes, ends_step: bool) -> None:
        await self._ask(Store(next(self._tickets), job_id, record, ends_step))

    def note(self, span: Span) -> None:
        self.outbox.enclose(span)
        if span.stage == "world":
            self.queue_s = span.service.began - span.began

    def drifted(self, job_id: int, metres: float) -> None:
        self.outbox.enclose(Drift(job_id, metres))

    async def _ask(self, message: Question) -> Any:
        future = self._answers[message.ticket] = asyncio.get_running_loop().create_future()
        self.outbox.put(message)
        answer = await future
        if answer.error:
            raise answer.error
        if answer.service:
            served(None, answer.service)
        return answer.value
