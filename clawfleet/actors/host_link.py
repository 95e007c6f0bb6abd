"""What a host and the driver say to each other. Each side sends all that it has at once.

Messages between the driver and an episode host, over a Unix socket.

The two always share a machine. A step takes four or five round trips, and a Ray call for each would cost both ends
over a millisecond of CPU.

The driver's end of one host: sends it jobs, and serves its episodes at the desk.
"""

import asyncio
import pickle
import secrets
import socket
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from clawfleet.actors.rpc import HOST, ActorAddress, T, call_result, scratch_folder
from clawfleet.engine.ports import ActorLost, DriverClient, JobFailure, JobResult
from clawfleet.engine.runner import Job
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Reply, Request, RequestContext, RequestInfo
from clawfleet.utils.timing import ServiceTime, Span, collect_services


class Outbox(Generic[T]):
    """Messages pile up while the last lot travels, and leave together, in order."""

    def __init__(self) -> None:
        self._messages: list[T] = []
        self._due = False
        self._taker: asyncio.Future[None] | None = None

    def put(self, message: T) -> None:
        self._messages.append(message)
        self.wake()

    def put_deferred(self, message: T) -> None:
        """It leaves with the next lot, and causes no call of its own."""
        self._messages.append(message)

    def wake(self) -> None:
        """Lets `drain` return, even empty-handed."""
        self._due = True
        self._release()

    async def drain(self) -> list[T]:
        """One that is still waiting gives way to this one, and returns nothing."""
        self._release()
        taker = self._taker = asyncio.get_running_loop().create_future()
        await (asyncio.sleep(0) if self._due else taker)
        if taker is not self._taker:
            return []
        messages, self._messages, self._due = self._messages, [], False
        return messages

    def _release(self) -> None:
        if self._taker and not self._taker.done():
            self._taker.set_result(None)


@dataclass(frozen=True)
class Acquire:
    ticket: int
    run_id: int
    ask: RequestInfo


@dataclass(frozen=True)
class Relay:
    ticket: int
    run_id: int
    request: Request
    context: RequestContext


@dataclass(frozen=True)
class Settle:
    run_id: int
    ask: RequestInfo
    outcome: Reply | Fault | None


@dataclass(frozen=True)
class CacheReply:
    ticket: int
    run_id: int
    ask: RequestInfo
    reply: Reply


@dataclass(frozen=True)
class StopModel:
    run_id: int
    cause: str


@dataclass(frozen=True)
class StoreRecord:
    ticket: int
    job_id: int
    record: bytes
    ends_step: bool


@dataclass(frozen=True)
class JobEnded:
    job_id: int
    result: JobResult


@dataclass(frozen=True)
class Drift:
    job_id: int
    metres: float


@dataclass(frozen=True)
class Waiting:
    """A host's live episodes, by what they wait on."""

    counts: Counter[str]


@dataclass(frozen=True)
class RunJob:
    job: Job
    attempt: int  # unlike the job's id, new each time that it is played; names its world
    server: ActorAddress | None  # None for a task without a motion model
    simulator: ActorAddress


@dataclass(frozen=True)
class DriverResponse:
    """A permit, a reply or an acknowledgement, or the reason for its refusal."""

    ticket: int
    error: Exception | None
    value: Any = None
    service: ServiceTime | None = None


HostRequest = Acquire | Relay | CacheReply | StoreRecord  # each gets an `Answer`
ToDriver = HostRequest | Settle | StopModel | JobEnded | Drift | Waiting | Span

_LENGTH_BYTES = 8  # in front of each pickled list of messages
_BUFFER_BYTES = 4 << 20


@contextmanager
def listen(folder: Path) -> Iterator[socket.socket]:
    """Only this user must be able to enter `folder`, since what arrives is unpickled."""
    path = folder / secrets.token_hex(4)  # short, as a socket's path may have 107 bytes
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        try:
            listener.listen(1)
            listener.setblocking(False)
            yield listener
        finally:
            path.unlink(missing_ok=True)


async def accept(listener: socket.socket) -> socket.socket:
    return (await asyncio.get_running_loop().sock_accept(listener))[0]


def connect(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)  # the other end is listening already, so this does not wait
    return connection


async def exchange(
    connection: socket.socket,
    outbox: Outbox[Any],
    handle: Callable[[Any], None],
    pace_s: Callable[[], float] = lambda: 0.0,
) -> None:
    """Sends what is put in `outbox` and gives `handle` what arrives, both in order, until the other end closes.

    `pace_s` gives the least time between two sends.
    """
    reader, writer = await asyncio.open_unix_connection(sock=connection, limit=_BUFFER_BYTES)

    async def send() -> None:
        while True:
            data = pickle.dumps(await outbox.drain())
            if not writer.is_closing():
                writer.write(len(data).to_bytes(_LENGTH_BYTES, "big") + data)
            if seconds := pace_s():
                await asyncio.sleep(seconds)

    async def receive() -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES), "big")
                for message in pickle.loads(await reader.readexactly(length)):
                    handle(message)

    try:
        await first_to_end(send(), receive())
    finally:
        writer.transport.abort()


async def first_to_end(*work: Coroutine[Any, Any, Any]) -> None:
    """Runs all until one returns or raises, and then cancels the others."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


class HostLink:
    def __init__(self, host: Any, desk: DriverClient, on_step: Callable[[int], None]) -> None:
        self.jobs: dict[int, asyncio.Future[JobResult]] = {}
        self.waiting: Counter[str] = Counter()
        self._host = host
        self._desk = desk
        self._on_step = on_step
        self._permits: dict[str, Acquire] = {}  # granted and not yet settled, by request
        self._writes: set[asyncio.Task[None]] = set()
        self._outbox: Outbox[DriverResponse] = Outbox()
        self._orders: Outbox[RunJob] = Outbox()
        self._tasks: set[asyncio.Task[None]] = set()
        self._lost: JobFailure | None = None
        self._receiving = asyncio.create_task(self._receive())

    async def submit(self, order: RunJob) -> JobResult:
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
            await call_result(self._host.run_jobs.remote(await self._orders.drain()), HOST)

    async def _exchange(self, listener: socket.socket) -> None:
        await exchange(await accept(listener), self._outbox, self._handle)

    async def _receive(self) -> None:
        try:
            with listen(scratch_folder()) as listener:
                # Ray tells of the host's death even if a child of the host keeps the socket open.
                serving = call_result(self._host.serve.remote(listener.getsockname()), HOST)
                await first_to_end(serving, self._exchange(listener), self._send_orders())
            raise ActorLost(HOST)
        except Exception as error:  # after any fault here, messages may be missing: the host is as good as dead
            await self._wind_up()
            for permit in self._permits.values():
                self._desk.settle(permit.run_id, permit.ask, None)
            cause = str(error) if isinstance(error, ActorLost) else f"the link to the {HOST} failed: {error!r}"
            self._lost = JobFailure(cause, lost=HOST)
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
        elif isinstance(message, JobEnded):
            self._end(message.job_id, message.result)
        elif isinstance(message, Waiting):
            self.waiting = message.counts
        elif isinstance(message, Drift):
            self._desk.drifted(message.job_id, message.metres)
        elif isinstance(message, StoreRecord):
            self._writes.add(writing := self._spawn(self._answer(message)))
            writing.add_done_callback(self._writes.discard)
        else:
            self._spawn(self._answer(message))

    async def _answer(self, message: HostRequest) -> None:
        try:
            with collect_services() as services:
                value = await self._serve(message)
        except Exception as error:  # raised again in the episode that asked
            self._outbox.put(DriverResponse(message.ticket, error))
        else:
            self._outbox.put(DriverResponse(message.ticket, None, value, *services))

    async def _serve(self, message: HostRequest) -> Any:
        if isinstance(message, Relay):
            return await self._desk.relay(message.run_id, message.request, message.context)
        if isinstance(message, CacheReply):
            return await self._desk.keep(message.run_id, message.ask, message.reply)
        if isinstance(message, Acquire):
            if not isinstance(permit := await self._desk.acquire(message.run_id, message.ask), Reply):
                self._permits[message.ask.request_id] = message
            return permit
        await self._desk.store(message.job_id, message.record, message.ends_step)
        return self._on_step(message.job_id) if message.ends_step else None

    def _end(self, job_id: int, result: JobResult) -> None:
        if (ended := self.jobs.get(job_id)) and not ended.done():
            ended.set_result(result)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
