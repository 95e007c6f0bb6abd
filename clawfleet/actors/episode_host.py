"""The episode host: an actor that runs a coroutine for each episode. They only await, so one process holds hundreds."""

import asyncio
import gc
import itertools
import os
from collections.abc import Coroutine
from importlib import import_module
from math import inf
from pathlib import Path
from typing import Any

from clawfleet.actors import host_link
from clawfleet.actors.host_link import DriverCall, DriverResponse, JobEnded, Outbox, RunJob, ToDriver, Waiting
from clawfleet.actors.motion_server import RemoteMotion
from clawfleet.actors.rpc import SERVER, SIMULATOR, ActorAddress, RpcBatcher
from clawfleet.actors.simulator import RemoteSimulator
from clawfleet.actors.supervisor import SupervisedActor
from clawfleet.engine.agent.decision import Decision
from clawfleet.engine.ports import JobResult, MotionPort, SimulatorPort
from clawfleet.engine.runner import EpisodeRunner
from clawfleet.engine.vlm.credentials import AccessToken
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Reply, Request, RequestContext, RequestInfo
from clawfleet.engine.world.interface import View
from clawfleet.schedulers.batching import message_pace_s, pace_s
from clawfleet.utils.timing import Span, report_service

_HEARTBEAT_S = 0.5  # keeps the progress display fresh
_SIMULATOR_RPCS_IN_FLIGHT = 2  # one is being run, and the next has already arrived when that ends
_SIMULATOR_WORK_PER_RPC_S = 0.4


class EpisodeHost(SupervisedActor):
    """Jobs arrive by calls of `run_jobs`. Everything else passes over a socket, which `serve` connects."""

    def __init__(self, await_records: bool = True) -> None:
        super().__init__()
        self._driver = _RemoteDriverClient(await_records)
        self._runner = EpisodeRunner(self._driver)
        self._batchers: dict[str, tuple[ActorAddress, RpcBatcher]] = {}  # to each actor's latest instance, by name
        self._episodes: set[asyncio.Task[None]] = set()

    def adopt_environment(self, environment: dict[str, str], folder: Path, task_module: str) -> None:
        """Takes on the driver's variables, such as proxies, and its working folder, which a cluster's actor lacks."""
        os.environ.update({name: value for name, value in environment.items() if not name.startswith("RAY_")})
        os.chdir(folder)
        import_module(task_module)  # now, while the other actors start, rather than with the first job
        gc.freeze()

    async def serve(self, socket_path: str) -> None:
        """Returns when the driver closes the socket."""
        driver = self._driver
        self._connection = host_link.connect(socket_path)  # stays open after an error, so that Ray reports it first
        messages = host_link.exchange(self._connection.dup(), driver.outbox, driver.on_response, driver.pace_s)
        await host_link.first_to_end(messages, self._report_waiting())

    async def run_jobs(self, orders: list[RunJob]) -> None:
        """Starts a coroutine for each job. Jobs come through Ray and not the socket, since they hold actor handles."""
        for order in orders:
            episode = self._runner.run(order.job, *self._ports(order))
            task = asyncio.create_task(self._report_end(order, episode))
            self._episodes.add(task)
            task.add_done_callback(self._episodes.discard)

    async def _report_end(self, order: RunJob, episode: Coroutine[Any, Any, JobResult]) -> None:
        self._driver.outbox.put(JobEnded(order.job.job_id, await self._crash_log.track(order.attempt, episode)))

    async def _report_waiting(self) -> None:
        while True:
            self._driver.outbox.put(Waiting(+self._runner.waiting))
            await asyncio.sleep(_HEARTBEAT_S)

    def _ports(self, order: RunJob) -> tuple[MotionPort | None, SimulatorPort]:
        batcher = self._batcher(order.simulator, SIMULATOR, _SIMULATOR_RPCS_IN_FLIGHT, _SIMULATOR_WORK_PER_RPC_S)
        simulator = RemoteSimulator(batcher, order.attempt)
        if not order.server:
            return None, simulator
        batcher = self._batcher(order.server, SERVER)
        batcher.pace_s = lambda: pace_s(len(self._episodes), self._driver.queue_s)
        return RemoteMotion(order.server.actor, batcher, order.attempt), simulator

    def _batcher(self, address: ActorAddress, role: str, in_flight: float = inf, batch_s: float = inf) -> RpcBatcher:
        if address.name not in self._batchers or self._batchers[address.name][0] != address:
            batcher = RpcBatcher(address.actor.serve.remote, role, in_flight, batch_s, address.clock_offset_s)
            self._batchers[address.name] = address, batcher
        return self._batchers[address.name][1]


class _RemoteDriverClient:
    """The `DriverClient` of a host's episodes. Each call goes over the socket to the driver's `HostLink`."""

    def __init__(self, await_records: bool = True) -> None:
        self._await_records = await_records
        self.outbox: Outbox[ToDriver] = Outbox()
        self.queue_s = 0.0  # the latest wait for a simulator
        self._responses: dict[int, asyncio.Future[DriverResponse]] = {}
        self._call_ids = itertools.count()

    def on_response(self, response: DriverResponse) -> None:
        if not (future := self._responses.pop(response.call_id)).cancelled():
            future.set_result(response)

    def pace_s(self) -> float:
        return message_pace_s(self.queue_s)

    async def acquire(self, run_id: int, info: RequestInfo) -> int | Reply:
        return await self._call("acquire", run_id, info)

    def settle(self, run_id: int, info: RequestInfo, outcome: Reply | Fault | None) -> None:
        self.outbox.put(DriverCall("settle", (run_id, info, outcome)))

    async def keep(self, run_id: int, info: RequestInfo, reply: Reply) -> Reply:
        return await self._call("keep", run_id, info, reply)

    def stop_model(self, run_id: int, cause: str) -> None:
        self.outbox.put(DriverCall("stop_model", (run_id, cause)))

    async def relay(self, run_id: int, request: Request, context: RequestContext) -> Reply | Fault:
        return await self._call("relay", run_id, request, context)

    async def token(self, run_id: int, rejected: int | None) -> AccessToken:
        return await self._call("token", run_id, rejected)

    async def store(self, job_id: int, record: bytes, ends_step: bool) -> None:
        if self._await_records:
            await self._call("store", job_id, record, ends_step)
        else:  # it leaves with the episode's next view, or with its result
            self.outbox.put_deferred(DriverCall("store", (job_id, record, ends_step)))

    async def decide(self, job_id: int, step: int, view: View) -> Decision:
        return await self._call("decide", job_id, step, view)

    def log(self, job_id: int, text: str) -> None:
        self.outbox.put(DriverCall("log", (job_id, text)))

    def note(self, span: Span) -> None:
        self.outbox.put_deferred(DriverCall("note", (span,)))
        if span.stage == "world":
            self.queue_s = span.service.began - span.began

    def drifted(self, job_id: int, metres: float) -> None:
        self.outbox.put_deferred(DriverCall("drifted", (job_id, metres)))

    async def _call(self, method: str, *args: Any) -> Any:
        call_id = next(self._call_ids)
        future = self._responses[call_id] = asyncio.get_running_loop().create_future()
        self.outbox.put(DriverCall(method, args, call_id))
        response = await future
        if response.error:
            raise response.error
        if response.service:
            report_service(None, response.service)
        return response.value
