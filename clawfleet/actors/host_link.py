"""The link between the driver and an episode host: its messages, its Unix socket, and `HostLink`, the driver's end.

The two always share a machine. A step takes four or five round trips, and a Ray call for each would cost both ends over
a millisecond of CPU. Each side sends all the messages that it has at once.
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
from typing import Any, Generic, NamedTuple, TypeVar

from clawfleet.actors.rpc import HOST, ActorAddress, call_result, scratch_folder
from clawfleet.engine.ports import ActorLost, DriverClient, JobFailure, JobResult
from clawfleet.engine.runner import Job
from clawfleet.engine.vlm.messages import Reply, RequestInfo
from clawfleet.utils.timing import ServiceTime, collect_services

T = TypeVar("T")

_LENGTH_BYTES = 8  # in front of each pickled list of messages
_BUFFER_BYTES = 4 << 20


class DriverCall(NamedTuple):
    """A call of one of the methods of `DriverClient`."""

    method: str
    args: tuple[Any, ...]
    call_id: int | None = None  # given if the caller awaits a `DriverResponse`


@dataclass(frozen=True)
class DriverResponse:
    """What a `DriverCall` returned or raised."""

    call_id: int
    error: Exception | None
    value: Any = None
    service: ServiceTime | None = None


@dataclass(frozen=True)
class JobEnded:
    job_id: int
    result: JobResult


@dataclass(frozen=True)
class Waiting:
    """A host's live episodes, by what they wait on."""

    counts: Counter[str]


@dataclass(frozen=True)
class RunJob:
    """The driver's order to a host to run a job, with the actors that it is to use."""

    job: Job
    attempt: int  # unlike the job's id, it is new each time that the job is run; it names the job's world
    server: ActorAddress | None  # None for a task without a motion model
    simulator: ActorAddress


ToDriver = DriverCall | JobEnded | Waiting


class Outbox(Generic[T]):
    """Collects messages while earlier ones are being sent, so that they leave together and in order."""

    def __init__(self) -> None:
        self._messages: list[T] = []
        self._due = asyncio.Event()

    def put(self, message: T) -> None:
        self._messages.append(message)
        self._due.set()

    def put_deferred(self, message: T) -> None:
        """Adds a message that leaves with the next one, and causes no send of its own."""
        self._messages.append(message)

    async def drain(self) -> list[T]:
        """Waits until a message is due and takes all. It always yields to the event loop, so that more can gather."""
        await (asyncio.sleep(0) if self._due.is_set() else self._due.wait())
        self._due.clear()
        messages, self._messages = self._messages, []
        return messages


@contextmanager
def listen(folder: Path) -> Iterator[socket.socket]:
    """Opens a socket in `folder`, which other users must not be able to enter, since what arrives is unpickled."""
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

    `pace_s` gives the minimum time between two sends.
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
    """Sends jobs to one host, and passes its episodes' calls on to the driver."""

    def __init__(self, host: Any, driver: DriverClient, on_step: Callable[[int], None]) -> None:
        self.jobs: dict[int, asyncio.Future[JobResult]] = {}
        self.waiting: Counter[str] = Counter()
        self._host = host
        self._driver = driver
        self._on_step = on_step
        self._permits: dict[str, tuple[int, RequestInfo]] = {}  # granted and not yet settled, by request
        self._writes: set[asyncio.Task[None]] = set()
        self._outbox: Outbox[DriverResponse] = Outbox()
        self._orders: Outbox[RunJob] = Outbox()
        self._calls: set[asyncio.Task[None]] = set()  # in progress, apart from journal writes
        self._lost: JobFailure | None = None
        self._receiving = asyncio.create_task(self._receive())

    async def submit(self, order: RunJob) -> JobResult:
        """Runs a job on the host. If the host is lost, the result is a failure that says so."""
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
        await self._finish_calls()

    async def _finish_calls(self) -> None:
        """Cancels the calls in progress, except journal writes: a record that has reached the driver is written."""
        for task in self._calls:
            task.cancel()
        await asyncio.gather(*self._calls, *self._writes, return_exceptions=True)

    async def _send_orders(self) -> None:
        while True:
            await call_result(self._host.run_jobs.remote(await self._orders.drain()), HOST)

    async def _exchange(self, listener: socket.socket) -> None:
        await exchange(await accept(listener), self._outbox, self._handle)

    async def _receive(self) -> None:
        try:
            with listen(scratch_folder()) as listener:
                # Ray reports the host's death even if a child of the host keeps the socket open.
                serving = call_result(self._host.serve.remote(listener.getsockname()), HOST)
                await first_to_end(serving, self._exchange(listener), self._send_orders())
            raise ActorLost(HOST)
        except Exception as error:  # after any fault here, messages may be missing: treat the host as dead
            await self._finish_calls()
            for run_id, info in self._permits.values():
                self._driver.settle(run_id, info, None)
            cause = str(error) if isinstance(error, ActorLost) else f"the link to the {HOST} failed: {error!r}"
            self._lost = JobFailure(cause, lost=HOST)
            for job_id in self.jobs:
                self._end(job_id, self._lost)

    def _handle(self, message: ToDriver) -> None:
        if isinstance(message, JobEnded):
            self._end(message.job_id, message.result)
        elif isinstance(message, Waiting):
            self.waiting = message.counts
        elif message.call_id is None and message.method != "store":
            if message.method == "settle":
                del self._permits[message.args[1].request_id]
            getattr(self._driver, message.method)(*message.args)
        else:
            task = asyncio.create_task(self._answer(message.method, message.args, message.call_id))
            tasks = self._writes if message.method == "store" else self._calls
            tasks.add(task)
            task.add_done_callback(tasks.discard)

    async def _answer(self, method: str, args: tuple[Any, ...], call_id: int | None) -> None:
        try:
            with collect_services() as services:
                value = await getattr(self._driver, method)(*args)
            if method == "acquire" and not isinstance(value, Reply):
                run_id, info = args
                self._permits[info.request_id] = run_id, info
            elif method == "store":
                job_id, _, ends_step = args
                if ends_step:
                    self._on_step(job_id)
        except Exception as error:  # raised again in the episode that asked
            outcome: tuple[Any, ...] = (error,)
        else:
            outcome = (None, value, *services)
        if call_id is not None:
            self._outbox.put(DriverResponse(call_id, *outcome))

    def _end(self, job_id: int, result: JobResult) -> None:
        if (ended := self.jobs.get(job_id)) and not ended.done():
            ended.set_result(result)
