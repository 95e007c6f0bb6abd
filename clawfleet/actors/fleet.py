"""The Ray actors of a run: hosts, motion servers and simulators, each replaced when it is lost."""

import asyncio
import logging
import os
import pickle
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from clawfleet.actors.episode_host import EpisodeHost
from clawfleet.actors.host_link import HostLink, RunJob
from clawfleet.actors.motion_server import MotionServer
from clawfleet.actors.rpc import HOST, SERVER, SIMULATOR, call_result, is_unexpected, spawn, this_node
from clawfleet.actors.simulator import SimulatorActor
from clawfleet.actors.supervisor import ActorDeath, ActorInstance, ActorSupervisor
from clawfleet.engine.ports import (
    ActorLost,
    DriverClient,
    EpisodeError,
    FleetError,
    JobFailure,
    JobResult,
    JobSuccess,
    MotionSetup,
    Simulator,
    SimulatorCheck,
)
from clawfleet.engine.runner import Job
from clawfleet.engine.tasks.episode import Episode
from clawfleet.schedulers.restarts import RestartPolicy
from clawfleet.schedulers.sizing import FleetSize

_log = logging.getLogger(__name__)
_ANY_NUMBER = 1_000_000  # of calls waiting at a motion server


@dataclass(frozen=True, kw_only=True)
class NodeSpec:
    """What one node is to run."""

    node_id: str
    motion: Sequence[MotionSetup]  # one for each server
    simulators: Sequence[tuple[Callable[[], Simulator], Episode]]  # each one's factory, and its sample episode
    slots: Callable[[Sequence[SimulatorCheck]], Awaitable[int]]  # how many live episodes those that are up may hold
    low_priority: bool = False  # its motion servers, to its simulators
    facts: Mapping[str, Any] = field(default_factory=dict)  # of a cluster's node, for `run.json`


class RayFleet:
    """Its actors start side by side, and a simulator takes episodes as soon as it and its motion server are up."""

    def __init__(
        self,
        nodes: AsyncIterator[Sequence[NodeSpec]],
        sizes: FleetSize,
        task_module: str,
        hang_timeout: float,
        wait_for_all: bool = False,
    ) -> None:
        """`nodes` yields the nodes that exist at the start, then any that join. Hosts preload `task_module`.

        With `wait_for_all`, no episode starts until every actor of the first nodes is up or has been given up.
        """
        self._node_specs, self._sizes, self._hang_timeout, self._wait_for_all = nodes, sizes, hang_timeout, wait_for_all
        self._task_module, self._has_motion = task_module, sizes.motion_servers > 0
        self._supervisors: dict[str, list[ActorSupervisor]] = {HOST: [], SERVER: [], SIMULATOR: []}
        self._samples: list[Episode] = []  # by simulator
        self._slots: dict[int, int] = {}  # by simulator, of those that are up
        self._changed = asyncio.Event()  # an actor has come up or died, or a task has ended
        self._policy = RestartPolicy()
        self._batch_limits: dict[ActorSupervisor, int] = {}  # what each motion server was last told
        self._attempts: list[int] = []  # each one's job
        self._running: dict[int, tuple[ActorSupervisor, ...]] = {}  # by job: its host, motion server and simulator
        self._loads: Counter[ActorSupervisor] = Counter()  # live episodes, by host
        self._warned: set[str] = set()
        self._restarts: list[dict[str, str]] = []
        self._nodes: list[dict[str, Any]] = []
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def waiting(self) -> Counter[str]:
        waiting = sum(
            (supervisor.instance.started.waiting for supervisor in self._supervisors[HOST] if supervisor.instance),
            Counter[str](),
        )
        down = {
            supervisor
            for supervisors in self._supervisors.values()
            for supervisor in supervisors
            if not supervisor.instance
        }
        return waiting + Counter(
            restart=sum(not down.isdisjoint(supervisors) for supervisors in self._running.values())
        )

    async def start(self, driver: DriverClient) -> None:
        """Returns once an episode can start."""
        self._driver = driver
        for _ in range(self._sizes.hosts):
            self._open(HOST, this_node(), lambda supervisor: spawn(EpisodeHost, supervisor.node), self._link)
        all_up = self._run(self._settle([self._start_node(node) for node in await anext(self._node_specs)]))
        self._run(self._grow())
        while not self.slots() or (self._wait_for_all and not all_up.done()):
            self._changed.clear()
            await self._changed.wait()

    def slots(self) -> dict[int, int]:
        for task in [task for task in self._tasks if task.done()]:
            self._tasks.remove(task)
            task.result()
        for role, supervisors in self._supervisors.items():
            if not self._working(role) and (role != SERVER or self._has_motion):
                raise FleetError(supervisors[-1].given_up if supervisors else f"no node can run a {role}")
        simulators, servers = self._supervisors[SIMULATOR], self._supervisors[SERVER]
        available = {
            index: slots
            for index, slots in self._slots.items()
            if not simulators[index].given_up and (not self._has_motion or servers[self.server_of(index)].started)
        }
        expected = len(self._working(SIMULATOR))
        if (
            len(available) < expected
        ):  # an episode never moves, so the shares of those that are not yet up are kept free
            available = {
                index: min(slots, max(1, self._sizes.concurrency // expected)) for index, slots in available.items()
            }
        if available and not any(
            available.values()
        ):  # the few that had memory for an episode are gone, which has freed it
            available[min(available)] = 1
        return {index: slots for index, slots in available.items() if slots}

    def server_of(self, simulator: int) -> int:
        """One on the simulator's own node, if there is one. A server's first start is waited for, unless it fails."""
        if not self._has_motion:
            return 0
        servers, node = self._supervisors[SERVER], self._supervisors[SIMULATOR][simulator].node
        working = self._working(SERVER)
        sound = [
            supervisor
            for supervisor in working
            if supervisor.started or not self._policy.deaths_in_a_row(supervisor.name)
        ]
        choice = [supervisor for supervisor in sound if supervisor.node == node] or sound or working or servers
        return servers.index(choice[simulator % len(choice)])

    def report(self) -> dict[str, Any]:
        servers, simulators = (
            [p.started for p in self._supervisors[role] if p.started] for role in (SERVER, SIMULATOR)
        )
        return {
            "renderers": sorted({check.renderer for check in simulators} - {""}),
            "motion_checks": [checks.results for checks in servers],
            "motion_servers": len(servers) or self._sizes.motion_servers,
            "simulators": len(simulators) or self._sizes.simulators,
            "restarts": self._restarts,
        } | ({"nodes": self._nodes} if self._nodes else {})

    async def run_job(self, job: Job, simulator: int) -> JobResult:
        """Sends the job to the least loaded host. If an actor is lost, it returns once that has been dealt with."""
        host = min(self._working(HOST) or self._supervisors[HOST], key=self._loads.__getitem__)
        servers = [self._supervisors[SERVER][self.server_of(simulator)]] if self._has_motion else []
        supervisors = self._running[job.job_id] = (host, *servers, self._supervisors[SIMULATOR][simulator])
        self._loads[host] += 1
        try:
            instances = await _ready_instances(supervisors)
            if isinstance(instances, JobFailure):
                result: JobResult = instances
            else:
                self._attempts.append(job.job_id)
                address = {each.role: each.address(instances[each.role]) for each in supervisors}
                order = RunJob(job, len(self._attempts) - 1, address.get(SERVER), address[SIMULATOR])
                result = await instances[HOST].started.submit(order)
                if isinstance(result, JobFailure):
                    result = await _replace_lost_actor(result, instances, order.attempt, self._samples[simulator])
        finally:
            del self._running[job.job_id]
            self._loads[host] -= 1
        if isinstance(result, JobSuccess) or not result.lost:
            self._policy.cleared(job.job_id)
        if isinstance(result, JobFailure) and (cause := self._policy.abandoned.get(job.job_id)):
            return JobFailure(cause)
        return result

    async def close(self) -> None:
        links = [supervisor.instance.started for supervisor in self._supervisors[HOST] if supervisor.instance]
        await asyncio.gather(*(link.close() for link in links))
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _grow(self) -> None:
        async for nodes in self._node_specs:
            for node in nodes:
                self._start_node(node)

    def _start_node(self, node: NodeSpec) -> asyncio.Task[None]:
        """Starts its actors. The task ends when each of them is up or has been given up."""
        if node.facts:
            self._nodes.append({**node.facts, "motion_servers": len(node.motion), "simulators": len(node.simulators)})
        server = partial(self._spawn_server, node.low_priority)
        servers = [self._open(SERVER, node.node_id, server, partial(_load, setup)) for setup in node.motion]
        simulators = {
            index: self._open(SIMULATOR, node.node_id, _spawn_simulator, partial(_start_simulator, *simulator))
            for index, simulator in enumerate(node.simulators, len(self._samples))
        }
        self._samples += [sample for _, sample in node.simulators]
        return self._run(self._share_slots(node, servers, simulators))

    async def _share_slots(
        self, node: NodeSpec, servers: Sequence[ActorSupervisor], simulators: Mapping[int, ActorSupervisor]
    ) -> None:
        """Asks the node for its slots whenever more of its simulators are up, and divides them evenly."""
        starting, counted = {self._run(_settled(supervisor)) for supervisor in (*servers, *simulators.values())}, 0
        while starting:
            _, starting = await asyncio.wait(starting, return_when=asyncio.FIRST_COMPLETED)
            for warning in (
                each for supervisor in servers if supervisor.started for each in supervisor.started.warnings
            ):
                if warning not in self._warned:
                    self._warned.add(warning)
                    _log.warning("%s", warning)
            if servers and not any(supervisor.started or supervisor.given_up for supervisor in servers):
                continue  # the free memory means little until a motion server has taken its part
            up = {index: supervisor.started for index, supervisor in simulators.items() if supervisor.started}
            if len(up) > counted:
                counted = len(up)
                each, rest = divmod(await node.slots([*up.values()]), counted)
                self._slots |= {index: each + (place < rest) for place, index in enumerate(up)}
                self._changed.set()

    async def _settle(self, nodes: Sequence[asyncio.Task[None]]) -> None:
        await asyncio.gather(*nodes)
        slots, wanted = sum(self._slots.values()), self._sizes.concurrency
        if 0 < slots < wanted and not any(
            supervisor.given_up for supervisor in self._supervisors[SIMULATOR]
        ):  # that has its own warning
            limit = "the nodes' cores and memory allow" if self._nodes else "memory allows"
            _log.warning("%s %d live episodes, not %d; the rest queue", limit, slots, wanted)

    def _open(
        self, role: str, node: str, make: Callable[[ActorSupervisor], Any], boot: Callable[[Any], Awaitable[Any]]
    ) -> ActorSupervisor:
        name = f"{role} {len(self._supervisors[role])}"
        supervisor = ActorSupervisor(
            role=role, name=name, node=node, spawn=make, boot=boot, judge=self._judge, hang_timeout=self._hang_timeout
        )
        self._supervisors[role].append(supervisor)
        self._run(supervisor.keep())
        return supervisor

    def _spawn_server(self, low_priority: bool, supervisor: ActorSupervisor) -> Any:
        limit = self._batch_limits[supervisor] = self._policy.batch_limit(supervisor.name, self._sizes.max_batch)
        if limit < self._sizes.max_batch:
            _log.warning("%s now takes batches of up to %d", supervisor.name, limit)
        return spawn(MotionServer, supervisor.node, limit, low_priority, max_concurrency=_ANY_NUMBER)

    async def _link(self, host: Any) -> HostLink:
        # By a call, which goes straight to the actor: a constructor's arguments are kept on the cluster's head.
        await call_result(host.adopt_environment.remote(dict(os.environ), Path.cwd(), self._task_module), HOST)
        return HostLink(host, self._driver, self._stepped)

    def _stepped(self, job_id: int) -> None:
        supervisors = self._running.get(job_id, ())
        self._policy.stepped(job_id, [supervisor.name for supervisor in supervisors])
        for server in (supervisor for supervisor in supervisors if supervisor.role == SERVER):
            limit = self._policy.batch_limit(server.name, self._sizes.max_batch)
            if server.instance and limit > self._batch_limits[server]:
                self._batch_limits[server] = limit
                server.instance.actor.limit_batches.remote(limit)
                _log.info("%s takes batches of up to %d again", server.name, limit)

    def _judge(self, supervisor: ActorSupervisor, death: ActorDeath) -> str | None:
        self._changed.set()
        suspects = {self._attempts[attempt] for attempt in death.attempts}
        if not death.final and self._policy.died(supervisor.name, suspects, death.cause):
            self._restarts.append({"actor": supervisor.name, "cause": death.cause, "outcome": "restarted"})
            _log.warning("%s: %s; restarting it", supervisor.name, death.cause)
            return None
        self._restarts.append({"actor": supervisor.name, "cause": death.cause, "outcome": "given up"})
        deaths = self._policy.deaths_in_a_row(supervisor.name)
        cause = death.cause if death.final else f"{death.cause}; given up after {deaths} deaths in a row"
        if supervisor.role == SIMULATOR and not (death.final or supervisor.started):
            cause += "; `clawfleet doctor` with the same flags shows more"
        if len(self._working(supervisor.role)) > 1:
            _log.warning("%s: %s; going on without it", supervisor.name, cause)
        return cause

    def _working(self, role: str) -> list[ActorSupervisor]:
        return [supervisor for supervisor in self._supervisors[role] if not supervisor.given_up]

    def _run(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._changed.set())
        self._tasks.add(task)
        return task


def _spawn_simulator(supervisor: ActorSupervisor) -> Any:
    return spawn(SimulatorActor, supervisor.node)


async def _settled(supervisor: ActorSupervisor) -> None:
    await supervisor.ready()


async def _load(setup: MotionSetup, server: Any) -> Any:
    return await call_result(server.load.remote(setup), SERVER)


async def _start_simulator(make_simulator: Callable[[], Simulator], sample: Episode, actor: Any) -> Any:
    return await call_result(actor.start.remote(make_simulator, sample), SIMULATOR)


async def _ready_instances(supervisors: Sequence[ActorSupervisor]) -> dict[str, ActorInstance] | JobFailure:
    """Waits through any restart, and returns the instances by role, or a failure if an actor has been given up."""
    instances = {}
    for supervisor in supervisors:
        if not (instance := await supervisor.ready()):
            return JobFailure(str(supervisor.given_up), lost=supervisor.role)
        instances[supervisor.role] = instance
    return instances


async def _replace_lost_actor(
    failure: JobFailure, instances: Mapping[str, ActorInstance], attempt: int, sample: Episode
) -> JobFailure:
    """If the job failed because an actor is lost or broken, terminates that actor and waits for its supervisor."""
    simulator = instances[SIMULATOR]
    if is_unexpected(SIMULATOR, failure.cause) and not await _still_works(simulator, attempt, sample):
        simulator.terminate(failure.cause, (attempt,))
        failure = JobFailure(failure.cause, lost=SIMULATOR)
    if failure.lost:
        if failure.lost == HOST:  # the host would have closed the world
            simulator.actor.serve.remote(pickle.dumps([("close", attempt)]))
        instances[failure.lost].terminate(failure.cause)  # even if it was only unreachable, since its state is unknown
        await instances[failure.lost].judged.wait()
    return failure


async def _still_works(simulator: ActorInstance, attempt: int, sample: Episode) -> bool:
    calls = pickle.dumps([("check", attempt, sample)])
    try:
        (result,) = pickle.loads(await call_result(simulator.actor.serve.remote(calls), SIMULATOR))
    except (ActorLost, EpisodeError):
        return False
    return not isinstance(result, Exception)
