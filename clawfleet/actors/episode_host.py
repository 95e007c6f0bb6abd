"""An episode host: one coroutine for each episode, all of them only awaiting."""

import asyncio
import gc
import itertools
import os
from collections.abc import Callable, Coroutine
from importlib import import_module
from pathlib import Path
from typing import Any

from clawfleet.actors import host_link
from clawfleet.actors.host_link import (
    Acquire,
    CacheReply,
    Drift,
    DriverResponse,
    HostRequest,
    JobEnded,
    Outbox,
    Relay,
    RunJob,
    Settle,
    StopModel,
    StoreRecord,
    ToDriver,
    Waiting,
)
from clawfleet.actors.motion_server import RemoteMotion, motion_batcher
from clawfleet.actors.rpc import ActorAddress, RpcBatcher
from clawfleet.actors.simulator import RemoteSimulator, simulator_batcher
from clawfleet.actors.supervisor import SupervisedActor
from clawfleet.engine.ports import JobResult, MotionPort, SimulatorPort
from clawfleet.engine.runner import EpisodeRunner
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Reply, Request, RequestContext, RequestInfo
from clawfleet.schedulers.batching import message_pace_s, pace_s
from clawfleet.utils.timing import Span, report_service

_HEARTBEAT_S = 0.5  # keeps the progress display fresh


class EpisodeHost(SupervisedActor):
    """It gets its jobs by calls of `run_jobs`. All else passes over a socket, which `serve` connects."""

    def __init__(self) -> None:
        super().__init__()
        self._driver = _RemoteDriverClient()
        self._runner = EpisodeRunner(self._driver)
        self._batchers: dict[str, tuple[ActorAddress, RpcBatcher]] = {}  # to the latest holder of each post
        self._episodes: set[asyncio.Task[None]] = set()

    def adopt_environment(self, environment: dict[str, str], folder: Path, task_module: str) -> None:
        """On a cluster, this process did not inherit the driver's proxies and certificates, or its folder."""
        os.environ.update({name: value for name, value in environment.items() if not name.startswith("RAY_")})
        os.chdir(folder)
        import_module(task_module)  # now, while the other actors start, rather than with the first job
        gc.freeze()

    async def serve(self, socket_path: str) -> None:
        """Returns when the driver closes the socket."""
        driver = self._driver
        self._connection = host_link.connect(socket_path)  # stays open after an error, so that Ray reports it first
        messages = host_link.exchange(self._connection.dup(), driver.outbox, driver.answer, driver.pace_s)
        await host_link.first_to_end(messages, self._report_waiting())

    async def run_jobs(self, orders: list[RunJob]) -> None:
        """Starts a coroutine for each job. Jobs come through Ray and not the socket, since they hold actor handles."""
        for order in orders:
            episode = self._runner.run(order.job, *self._ports(order))
            task = asyncio.create_task(self._report_end(order, episode))
            self._episodes.add(task)
            task.add_done_callback(self._episodes.discard)

    async def _report_end(self, order: RunJob, episode: Coroutine[Any, Any, JobResult]) -> None:
        self._driver.outbox.put(JobEnded(order.job.job_id, await self._box.follow(order.attempt, episode)))

    async def _report_waiting(self) -> None:
        while True:
            self._driver.outbox.put(Waiting(+self._runner.waiting))
            await asyncio.sleep(_HEARTBEAT_S)

    def _ports(self, order: RunJob) -> tuple[MotionPort | None, SimulatorPort]:
        simulator = RemoteSimulator(self._batcher(order.simulator, simulator_batcher), order.attempt)
        if not order.server:
            return None, simulator
        batcher = self._batcher(order.server, motion_batcher)
        batcher.pace_s = lambda: pace_s(len(self._episodes), self._driver.queue_s)
        return RemoteMotion(order.server.actor, batcher, order.attempt), simulator

    def _batcher(self, address: ActorAddress, make_batcher: Callable[[ActorAddress], RpcBatcher]) -> RpcBatcher:
        if address.post not in self._batchers or self._batchers[address.post][0] != address:
            self._batchers[address.post] = address, make_batcher(address)
        return self._batchers[address.post][1]


class _RemoteDriverClient:
    def __init__(self) -> None:
        self.outbox: Outbox[ToDriver] = Outbox()
        self.queue_s = 0.0  # the latest wait for a simulator
        self._answers: dict[int, asyncio.Future[DriverResponse]] = {}
        self._tickets = itertools.count()

    def answer(self, answer: DriverResponse) -> None:
        if not (future := self._answers.pop(answer.ticket)).cancelled():
            future.set_result(answer)

    def pace_s(self) -> float:
        return message_pace_s(self.queue_s)

    async def acquire(self, run_id: int, info: RequestInfo) -> int | Reply:
        return await self._ask(Acquire(next(self._tickets), run_id, info))

    def settle(self, run_id: int, info: RequestInfo, outcome: Reply | Fault | None) -> None:
        self.outbox.put(Settle(run_id, info, outcome))

    async def keep(self, run_id: int, info: RequestInfo, reply: Reply) -> Reply:
        return await self._ask(CacheReply(next(self._tickets), run_id, info, reply))

    def stop_model(self, run_id: int, cause: str) -> None:
        self.outbox.put(StopModel(run_id, cause))

    async def relay(self, run_id: int, request: Request, context: RequestContext) -> Reply | Fault:
        return await self._ask(Relay(next(self._tickets), run_id, request, context))

    async def store(self, job_id: int, record: bytes, ends_step: bool) -> None:
        await self._ask(StoreRecord(next(self._tickets), job_id, record, ends_step))

    def note(self, span: Span) -> None:
        self.outbox.put_deferred(span)
        if span.stage == "world":
            self.queue_s = span.service.began - span.began

    def drifted(self, job_id: int, metres: float) -> None:
        self.outbox.put_deferred(Drift(job_id, metres))

    async def _ask(self, message: HostRequest) -> Any:
        future = self._answers[message.ticket] = asyncio.get_running_loop().create_future()
        self.outbox.put(message)
        answer = await future
        if answer.error:
            raise answer.error
        if answer.service:
            report_service(None, answer.service)
        return answer.value
