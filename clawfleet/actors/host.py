"""An episode host: one coroutine for each episode, all of them only awaiting."""

import asyncio
import gc
import itertools
import pickle
from typing import Any

from clawfleet.actors.messages import Acquire, Answer, Ended, Play, Relay, Settle, Store, ToDriver, ToHost
from clawfleet.actors.motion_server import RemoteMotion
from clawfleet.actors.plumbing import Outbox
from clawfleet.actors.simulator import RemoteWorlds
from clawfleet.engine.player import Player
from clawfleet.engine.timing import Span, served
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.gate import Ask
from clawfleet.engine.vlm.messages import Occasion, Reply, Request

_HEARTBEAT_S = 1.0  # keeps the progress display fresh while nothing else is said


class Host:
    """The driver is no actor and cannot be called, so it keeps one `exchange` waiting here."""

    def __init__(self, motion_servers: list[Any], simulators: list[Any]) -> None:
        self._desk = _RemoteDesk()
        self._player = Player(self._desk)
        self._servers = [RemoteMotion(actor) for actor in motion_servers]
        self._simulators = [RemoteWorlds(actor) for actor in simulators]
        self._episodes: set[asyncio.Task[None]] = set()
        gc.freeze()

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
        failure = await self._player.play(order.job, self._servers[order.server], self._simulators[order.simulator])
        self._desk.outbox.put(Ended(order.job.job_id, failure))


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

    async def _ask(self, message: Acquire | Relay | Store) -> Any:
        future = self.answers[message.ticket] = asyncio.get_running_loop().create_future()
        self.outbox.put(message)
        answer = await future
        if answer.error:
            raise answer.error
        if answer.service:
            served(None, answer.service)
        return answer.value
