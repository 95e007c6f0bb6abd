"""The driver's end of one host: sends it jobs, and serves its episodes at the desk."""

import asyncio
import pickle
from collections import Counter
from collections.abc import Awaitable, Coroutine
from typing import Any

from clawfleet.actors.messages import Acquire, Answer, Ended, Play, Relay, Settle, ToDriver, ToHost
from clawfleet.actors.plumbing import Outbox, result
from clawfleet.engine.job import Failure
from clawfleet.engine.ports import Desk
from clawfleet.engine.timing import Span, listening
from clawfleet.schedulers.batching import pace_s

_GRACE_S = 0.005  # for an answer to come, and spare an empty call


class HostLink:
    def __init__(self, host: Any, desk: Desk) -> None:
        self.jobs: dict[int, asyncio.Future[Failure | None]] = {}
        self.waiting: Counter[str] = Counter()
        self._host = host
        self._desk = desk
        self._outbox: Outbox[ToHost] = Outbox()
        self._calls: asyncio.Queue[Awaitable[Any]] = asyncio.Queue()
        self._tasks: set[asyncio.Task[None]] = set()
        self._lost: Failure | None = None
        self._queue_s = 0.0
        self._spawn(self._watch(self._send()))
        self._spawn(self._watch(self._receive()))

    async def play(self, order: Play) -> Failure | None:
        if self._lost:
            return self._lost
        ended = self.jobs[order.job.job_id] = asyncio.get_running_loop().create_future()
        self._outbox.put(order)
        try:
            return await ended
        finally:
            del self.jobs[order.job.job_id]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _send(self) -> None:
        while True:
            self._calls.put_nowait(self._host.exchange.remote(await self._outbox.drain()))
            await asyncio.sleep(pace_s(len(self.jobs), self._queue_s))

    async def _receive(self) -> None:
        while True:
            grace = asyncio.get_running_loop().call_later(_GRACE_S, self._outbox.wake)
            call = await self._calls.get()
            grace.cancel()
            messages, self.waiting = pickle.loads(await result(call, "episode host"))
            for message in messages:
                self._handle(message)

    def _handle(self, message: ToDriver) -> None:
        if isinstance(message, Span):
            self._desk.note(message)
            if message.stage == "world":
                self._queue_s = message.service.began - message.began
        elif isinstance(message, Settle):
            self._desk.settle(message.run_id, message.ask, message.outcome)
        elif isinstance(message, Ended):
            self._end(message.job_id, message.failure)
        elif isinstance(message, Acquire):
            self._spawn(self._answer(message.ticket, self._desk.acquire(message.run_id, message.ask)))
        elif isinstance(message, Relay):
            relayed = self._desk.relay(message.run_id, message.request, message.occasion)
            self._spawn(self._answer(message.ticket, relayed))
        else:
            stored = self._desk.store(message.job_id, message.record, message.ends_step)
            self._spawn(self._answer(message.ticket, stored))

    async def _answer(self, ticket: int, work: Awaitable[Any]) -> None:
        try:
            with listening() as services:
                value = await work
        except Exception as error:  # raised again in the episode that asked
            self._outbox.put(Answer(ticket, error))
        else:
            self._outbox.put(Answer(ticket, None, value, *services))

    async def _watch(self, traffic: Awaitable[None]) -> None:
        try:
            await traffic
        except Exception as error:
            self._lost = Failure(str(error), fleet_lost=True)
            for job_id in self.jobs:
                self._end(job_id, self._lost)

    def _end(self, job_id: int, failure: Failure | None) -> None:
        if (ended := self.jobs.get(job_id)) and not ended.done():
            ended.set_result(failure)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
