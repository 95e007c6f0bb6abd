"""The driver's end of one host: sends it jobs, and serves its episodes at the desk."""

import asyncio
import socket
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any

from clawfleet.actors import channel
from clawfleet.actors.messages import (
    HOST,
    Acquire,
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
from clawfleet.actors.nodes import scratch_folder
from clawfleet.actors.plumbing import Outbox, result
from clawfleet.engine.job import Failure
from clawfleet.engine.ports import ActorLost, Desk
from clawfleet.engine.timing import Span, listening
from clawfleet.engine.vlm.messages import Reply


class HostLink:
    def __init__(self, host: Any, desk: Desk, on_step: Callable[[int], None]) -> None:
        self.jobs: dict[int, asyncio.Future[Failure | None]] = {}
        self.waiting: Counter[str] = Counter()
        self._host = host
        self._desk = desk
        self._on_step = on_step
        self._permits: dict[str, Acquire] = {}  # granted and not yet settled, by request
        self._writes: set[asyncio.Task[None]] = set()
        self._outbox: Outbox[Answer] = Outbox()
        self._orders: Outbox[Play] = Outbox()
        self._tasks: set[asyncio.Task[None]] = set()
        self._lost: Failure | None = None
        self._receiving = asyncio.create_task(self._receive())

    async def play(self, order: Play) -> Failure | None:
        if self._lost:
            return self._lost
        ended = self.jobs[order.job.job_id] = asyncio.get_running_loop().create_future()
        self._orders.put(order)
        try:
            return await ended
        finally:
            del self.jobs[order.job.job_id]

    async def close(self) -> None:
        self._receiving.cancel()
        await asyncio.wait([self._receiving])
        await self._wind_up()

    async def _wind_up(self) -> None:
        """A record that has reached the driver is written."""
        for task in self._tasks - self._writes:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _send_orders(self) -> None:
        while True:
            await result(self._host.begin.remote(await self._orders.drain()), HOST)

    async def _exchange(self, listener: socket.socket) -> None:
        await channel.exchange(await channel.accept(listener), self._outbox, self._handle)

    async def _receive(self) -> None:
        try:
            with channel.listen(scratch_folder()) as listener:
                # Ray tells of the host's death even if a child of the host keeps the socket open.
                serving = result(self._host.serve.remote(listener.getsockname()), HOST)
                await channel.first_to_end(serving, self._exchange(listener), self._send_orders())
            raise ActorLost(HOST)
        except Exception as error:  # after any fault here, messages may be missing: the host is as good as dead
            await self._wind_up()
            for permit in self._permits.values():
                self._desk.settle(permit.run_id, permit.ask, None)
            cause = str(error) if isinstance(error, ActorLost) else f"the link to the {HOST} failed: {error!r}"
            self._lost = Failure(cause, lost=HOST)
            for job_id in self.jobs:
                self._end(job_id, self._lost)

    def _handle(self, message: ToDriver) -> None:
        if isinstance(message, Span):
            self._desk.note(message)
        elif isinstance(message, Settle):
            del self._permits[message.ask.request_id]
            self._desk.settle(message.run_id, message.ask, message.outcome)
        elif isinstance(message, StopModel):
            self._desk.stop_model(message.run_id, message.cause)
        elif isinstance(message, Ended):
            self._end(message.job_id, message.failure)
        elif isinstance(message, Waiting):
            self.waiting = message.counts
        elif isinstance(message, Drift):
            self._desk.drifted(message.job_id, message.metres)
        elif isinstance(message, Store):
            self._writes.add(writing := self._spawn(self._answer(message)))
            writing.add_done_callback(self._writes.discard)
        else:
            self._spawn(self._answer(message))

    async def _answer(self, message: Question) -> None:
        try:
            with listening() as services:
                value = await self._serve(message)
        except Exception as error:  # raised again in the episode that asked
            self._outbox.put(Answer(message.ticket, error))
        else:
            self._outbox.put(Answer(message.ticket, None, value, *services))

    async def _serve(self, message: Question) -> Any:
        if isinstance(message, Relay):
            return await self._desk.relay(message.run_id, message.request, message.occasion)
        if isinstance(message, Keep):
            return await self._desk.keep(message.run_id, message.ask, message.reply)
        if isinstance(message, Acquire):
            if not isinstance(permit := await self._desk.acquire(message.run_id, message.ask), Reply):
                self._permits[message.ask.request_id] = message
            return permit
        await self._desk.store(message.job_id, message.record, message.ends_step)
        return self._on_step(message.job_id) if message.ends_step else None

    def _end(self, job_id: int, failure: Failure | None) -> None:
        if (ended := self.jobs.get(job_id)) and not ended.done():
            ended.set_result(failure)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
