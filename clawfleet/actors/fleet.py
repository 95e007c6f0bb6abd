"""The fleet: the Ray actors of a launch, each under a supervisor.

`RayFleet` starts the hosts, motion servers and simulators, tells the driver how many episodes each simulator can hold,
and sends each job to a host.
"""

import asyncio
import itertools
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
    MotionChecks,
    MotionSetup,
    Simulator,
    SimulatorCheck,
)
from clawfleet.engine.runner import Job
from clawfleet.engine.tasks.episode import Episode
from clawfleet.schedulers.restarts import RestartPolicy
from clawfleet.schedulers.sizing import FleetSize

_log = logging.getLogger(__name__)
_UNLIMITED_CALLS = 1_000_000  # as Ray's limit on the calls that wait at a motion server


@dataclass(frozen=True, kw_only=True)
class NodeSpec:
    """What one node is to run."""

    node_id: str
    motion: Sequence[MotionSetup]  # one for each server
    simulators: Sequence[tuple[Callable[[], Simulator], Episode]]  # each one's factory, and its sample episode
    slots: Callable[[Sequence[SimulatorCheck]], Awaitable[int]]  # how many live episodes those that are up may hold
    low_priority: bool = False  # whether its motion servers yield the cores to its simulators
    description: Mapping[str, Any] = field(default_factory=dict)  # of a cluster's node, for `run.json`


class RayFleet:
    """All actors start in parallel, and a simulator takes episodes as soon as it and its motion server are up."""

    def __init__(
        self,
        nodes: AsyncIterator[Sequence[NodeSpec]],
        sizes: FleetSize,
        task_module: str,
        hang_timeout: float,
        wait_for_all: bool = False,
        actor_environment: Mapping[str, str] | None = None,
        await_records: bool = True,
    ) -> None:
        """`nodes` yields the nodes that exist at the start, then any that join. Hosts preload `task_module`.

        With `wait_for_all`, no episode starts until every actor of the first nodes is up or has been given up.
        `actor_environment` has variables that the actors need and would not get from their node. A driver that keeps
        journals in memory turns `await_records` off, which saves a round trip in each step.
        """
        self._spawn = partial(spawn, runtime_env={"env_vars": {**actor_environment}}) if actor_environment else spawn
        self._await_records = await_records
        self._node_specs, self._sizes, self._hang_timeout, self._wait_for_all = nodes, sizes, hang_timeout, wait_for_all
        self._task_module, self._has_motion = task_module, sizes.motion_servers > 0
        self._supervisors: dict[str, list[ActorSupervisor]] = {HOST: [], SERVER: [], SIMULATOR: []}
        self._samples: list[Episode] = []  # by simulator, the episode that it is measured and checked with
        self._slots: dict[int, int] = {}  # by simulator, of those that are up
        self._changed = asyncio.Event()  # an actor has come up or died, or a task has ended
        self._policy = RestartPolicy()
        self._batch_limits: dict[ActorSupervisor, int] = {}  # the limit that each motion server was last given
        self._attempts: dict[int, int] = {}  # the job of each attempt that is under way
        self._attempt_numbers = itertools.count()
        self._running: dict[int, tuple[ActorSupervisor, ...]] = {}  # by job: its host, motion server and simulator
        self._loads: Counter[ActorSupervisor] = Counter()  # live episodes, by host
        self._warned: set[str] = set()
        self._restarts: list[dict[str, str]] = []
        self._nodes: list[dict[str, Any]] = []
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def waiting(self) -> Counter[str]:
        """Live episodes, by what they are waiting for."""
        restarting = sum(not all(each.instance for each in actors) for actors in self._running.values())
        return sum((link.waiting for link in self._links()), +Counter(restart=restarting))

    async def start(self, driver: DriverClient) -> None:
        """Returns once an episode can start."""
        self._driver = driver
        for _ in range(self._sizes.hosts):
            self._supervise(HOST, this_node(), self._create_host, self._connect_host)
        starting = [self._start_node(node) for node in await anext(self._node_specs)]
        all_up = self._start_task(self._warn_if_short_of_slots(starting))
        self._start_task(self._add_joining_nodes())
        while not self.slots() or (self._wait_for_all and not all_up.done()):
            self._changed.clear()
            await self._changed.wait()

    def slots(self) -> dict[int, int]:
        """How many live episodes each simulator can hold. Raises `FleetError` if a role has no actor left."""
        for task in [task for task in self._tasks if task.done()]:
            self._tasks.remove(task)
            task.result()
        for role, supervisors in self._supervisors.items():
            if not self._working(role) and (role != SERVER or self._has_motion):
                raise FleetError(supervisors[-1].given_up if supervisors else f"no node can run a {role}")
        simulators, servers = self._supervisors[SIMULATOR], self._supervisors[SERVER]
        slots = {
            index: count
            for index, count in self._slots.items()
            if not simulators[index].given_up and (not self._has_motion or servers[self.server_of(index)].start_result)
        }
        # An episode never moves, so the shares of the simulators that are not yet up are kept free for them.
        if len(slots) < (expected := len(self._working(SIMULATOR))):
            share = max(1, self._sizes.concurrency // expected)
            slots = {index: min(count, share) for index, count in slots.items()}
        if slots and not any(slots.values()):  # the few that had memory for an episode are gone, which has freed it
            slots[min(slots)] = 1
        return {index: count for index, count in slots.items() if count}

    def server_of(self, simulator: int) -> int:
        """The simulator's motion server, on its own node if possible. One that is still starting is waited for."""
        if not self._has_motion:
            return 0
        servers, node = self._supervisors[SERVER], self._supervisors[SIMULATOR][simulator].node
        working = self._working(SERVER)
        healthy = [each for each in working if each.start_result or not self._policy.deaths_in_a_row(each.name)]
        choice = [each for each in healthy if each.node == node] or healthy or working or servers
        return servers.index(choice[simulator % len(choice)])

    def report(self) -> dict[str, Any]:
        servers, simulators = _start_results(self._supervisors[SERVER]), _start_results(self._supervisors[SIMULATOR])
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
        self._attempts[attempt := next(self._attempt_numbers)] = job.job_id
        try:
            instances = await _ready_instances(supervisors)
            if isinstance(instances, JobFailure):
                result: JobResult = instances
            else:
                address = {each.role: each.address(instances[each.role]) for each in supervisors}
                order = RunJob(job, attempt, address.get(SERVER), address[SIMULATOR])
                result = await instances[HOST].start_result.submit(order)
                if isinstance(result, JobFailure):
                    result = await _replace_lost_actor(result, instances, attempt, self._samples[simulator])
        finally:
            del self._running[job.job_id], self._attempts[attempt]
            self._loads[host] -= 1
        if isinstance(result, JobSuccess) or not result.lost:
            self._policy.cleared(job.job_id)
        if isinstance(result, JobFailure) and (cause := self._policy.abandoned.get(job.job_id)):
            return JobFailure(cause)
        return result

    async def close(self) -> None:
        await asyncio.gather(*(link.close() for link in self._links()))
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _add_joining_nodes(self) -> None:
        async for nodes in self._node_specs:
            for node in nodes:
                self._start_node(node)

    def _start_node(self, node: NodeSpec) -> asyncio.Task[None]:
        """Starts its actors. The task ends when each of them is up or has been given up."""
        if node.description:
            self._nodes.append(
                {**node.description, "motion_servers": len(node.motion), "simulators": len(node.simulators)}
            )
        servers = [self._add_server(node, setup) for setup in node.motion]
        first = len(self._samples)
        simulators = {index: self._add_simulator(node, *each) for index, each in enumerate(node.simulators, first)}
        return self._start_task(self._share_slots(node, servers, simulators))

    async def _share_slots(
        self, node: NodeSpec, servers: Sequence[ActorSupervisor], simulators: Mapping[int, ActorSupervisor]
    ) -> None:
        """Asks the node for its slots whenever more of its simulators are up, and divides them evenly."""
        starting, counted = {self._start_task(each.ready()) for each in (*servers, *simulators.values())}, 0
        while starting:
            _, starting = await asyncio.wait(starting, return_when=asyncio.FIRST_COMPLETED)
            for warning in (warning for checks in _start_results(servers) for warning in checks.warnings):
                if warning not in self._warned:
                    self._warned.add(warning)
                    _log.warning("%s", warning)
            if servers and not any(supervisor.start_result or supervisor.given_up for supervisor in servers):
                continue  # the free memory means little until a motion server has taken its part
            up = {index: supervisor.start_result for index, supervisor in simulators.items() if supervisor.start_result}
            if len(up) > counted:
                counted = len(up)
                share, rest = divmod(await node.slots([*up.values()]), counted)
                self._slots |= {index: share + (place < rest) for place, index in enumerate(up)}
                self._changed.set()

    async def _warn_if_short_of_slots(self, nodes: Sequence[asyncio.Task[None]]) -> None:
        await asyncio.gather(*nodes)
        slots, wanted = sum(self._slots.values()), self._sizes.concurrency
        lost = any(each.given_up for each in self._supervisors[SIMULATOR])  # which has its own warning
        if 0 < slots < wanted and not lost:
            limit = "the nodes' cores and memory allow" if self._nodes else "memory allows"
            _log.warning("%s %d live episodes, not %d; the rest queue", limit, slots, wanted)

    def _supervise(
        self, role: str, node: str, create: Callable[[ActorSupervisor], Any], prepare: Callable[[Any], Awaitable[Any]]
    ) -> ActorSupervisor:
        name = f"{role} {len(self._supervisors[role])}"
        supervisor = ActorSupervisor(role, name, node, create, prepare, self._on_death, self._hang_timeout)
        self._supervisors[role].append(supervisor)
        self._start_task(supervisor.run())
        return supervisor

    def _add_server(self, node: NodeSpec, setup: MotionSetup) -> ActorSupervisor:
        def create(supervisor: ActorSupervisor) -> Any:
            limit = self._batch_limits[supervisor] = self._policy.batch_limit(supervisor.name, self._sizes.max_batch)
            if limit < self._sizes.max_batch:
                _log.warning("%s now takes batches of up to %d", supervisor.name, limit)
            return self._spawn(MotionServer, node.node_id, limit, node.low_priority, max_concurrency=_UNLIMITED_CALLS)

        async def load(actor: Any) -> MotionChecks:
            return await call_result(actor.load.remote(setup), SERVER)

        return self._supervise(SERVER, node.node_id, create, load)

    def _add_simulator(self, node: NodeSpec, factory: Callable[[], Simulator], sample: Episode) -> ActorSupervisor:
        async def start(actor: Any) -> SimulatorCheck:
            return await call_result(actor.start.remote(factory, sample), SIMULATOR)

        self._samples.append(sample)
        return self._supervise(SIMULATOR, node.node_id, lambda _: self._spawn(SimulatorActor, node.node_id), start)

    def _create_host(self, supervisor: ActorSupervisor) -> Any:
        return self._spawn(EpisodeHost, supervisor.node, self._await_records)

    async def _connect_host(self, host: Any) -> HostLink:
        # The environment holds keys. A call goes straight to the actor, but the head keeps a constructor's arguments.
        await call_result(host.adopt_environment.remote(dict(os.environ), Path.cwd(), self._task_module), HOST)
        return HostLink(host, self._driver, self._on_step)

    def _on_step(self, job_id: int) -> None:
        supervisors = self._running.get(job_id, ())
        self._policy.stepped(job_id, [supervisor.name for supervisor in supervisors])
        for server in (supervisor for supervisor in supervisors if supervisor.role == SERVER):
            limit = self._policy.batch_limit(server.name, self._sizes.max_batch)
            if server.instance and limit > self._batch_limits[server]:
                self._batch_limits[server] = limit
                server.instance.actor.limit_batches.remote(limit)
                _log.info("%s takes batches of up to %d again", server.name, limit)

    def _on_death(self, supervisor: ActorSupervisor, death: ActorDeath) -> str | None:
        """Returns None to restart the actor, or why it is given up."""
        self._changed.set()
        suspects = {self._attempts[attempt] for attempt in death.attempts if attempt in self._attempts}
        if not death.final and self._policy.died(supervisor.name, suspects, death.cause):
            self._restarts.append({"actor": supervisor.name, "cause": death.cause, "outcome": "restarted"})
            _log.warning("%s: %s; restarting it", supervisor.name, death.cause)
            return None
        self._restarts.append({"actor": supervisor.name, "cause": death.cause, "outcome": "given up"})
        deaths = self._policy.deaths_in_a_row(supervisor.name)
        cause = death.cause if death.final else f"{death.cause}; given up after {deaths} deaths in a row"
        if supervisor.role == SIMULATOR and not (death.final or supervisor.start_result):
            cause += "; `clawfleet doctor` with the same flags shows more"
        if len(self._working(supervisor.role)) > 1:
            _log.warning("%s: %s; going on without it", supervisor.name, cause)
        return cause

    def _links(self) -> list[HostLink]:
        return [host.instance.start_result for host in self._supervisors[HOST] if host.instance]

    def _working(self, role: str) -> list[ActorSupervisor]:
        return [supervisor for supervisor in self._supervisors[role] if not supervisor.given_up]

    def _start_task(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._changed.set())
        self._tasks.add(task)
        return task


def _start_results(supervisors: Sequence[ActorSupervisor]) -> list[Any]:
    """The start-up results of those that have started."""
    return [each.start_result for each in supervisors if each.start_result]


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
        await instances[failure.lost].death_handled.wait()
    return failure


async def _still_works(simulator: ActorInstance, attempt: int, sample: Episode) -> bool:
    calls = pickle.dumps([("check", attempt, sample)])
    try:
        (result,) = pickle.loads(await call_result(simulator.actor.serve.remote(calls), SIMULATOR))
    except (ActorLost, EpisodeError):
        return False
    return not isinstance(result, Exception)
