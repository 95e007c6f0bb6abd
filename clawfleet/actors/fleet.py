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

import numpy as np

from clawfleet.actors.host import Host
from clawfleet.actors.link import HostLink
from clawfleet.actors.messages import HOST, SERVER, SIMULATOR, Play
from clawfleet.actors.motion_server import MotionServer
from clawfleet.actors.nodes import spawn, this_node
from clawfleet.actors.plumbing import is_unexpected, result
from clawfleet.actors.post import Death, Life, Post
from clawfleet.actors.simulator import SimulatorActor
from clawfleet.engine.job import Failure, Job
from clawfleet.engine.ports import ActorLost, Desk, EpisodeError, FleetError, MotionSetup, Trial
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.world.kinds import WorldSetup
from clawfleet.schedulers.blame import Blame
from clawfleet.schedulers.sizing import Sizes

_log = logging.getLogger(__name__)
_ANY_NUMBER = 1_000_000  # of calls waiting at a motion server


@dataclass(frozen=True, kw_only=True)
class Site:
    """What one node is to run."""

    node: str
    motion: Sequence[MotionSetup]  # one for each server
    worlds: Sequence[tuple[WorldSetup, Episode]]  # one for each simulator, with the episode that it tries out
    seats: Callable[[Sequence[Trial]], Awaitable[int]]  # the live episodes of the simulators up so far, together
    gives_way: bool = False  # its motion servers, to its simulators
    facts: Mapping[str, Any] = field(default_factory=dict)  # of a cluster's node, for `run.json`


class RayFleet:
    """Its actors start side by side, and a simulator takes episodes as soon as it and its motion server are up."""

    def __init__(
        self, sites: AsyncIterator[Sequence[Site]], sizes: Sizes, hang_timeout: float, wait_for_all: bool = False
    ) -> None:
        """`sites` gives those that there are at the start, then any that join.

        With `wait_for_all`, no episode starts until every actor of the first sites is up or has been given up.
        """
        self._sites, self._sizes, self._hang_timeout, self._wait_for_all = sites, sizes, hang_timeout, wait_for_all
        self._posts: dict[str, list[Post]] = {HOST: [], SERVER: [], SIMULATOR: []}
        self._samples: list[Episode] = []  # by simulator
        self._seats: dict[int, int] = {}  # by simulator, of those that are up
        self._changed = asyncio.Event()  # an actor has come up or died, or a task has ended
        self._blame = Blame()
        self._batch_limits: dict[Post, int] = {}  # what each motion server was last told
        self._attempts: list[int] = []  # each one's job
        self._playing: dict[int, tuple[Post, ...]] = {}  # by job: its host, motion server and simulator
        self._loads: Counter[Post] = Counter()  # live episodes, by host
        self._warned: set[str] = set()
        self._restarts: list[dict[str, str]] = []
        self._nodes: list[dict[str, Any]] = []
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def waiting(self) -> Counter[str]:
        waiting = sum((post.life.started.waiting for post in self._posts[HOST] if post.life), Counter[str]())
        down = {post for posts in self._posts.values() for post in posts if not post.life}
        return waiting + Counter(restart=sum(not down.isdisjoint(posts) for posts in self._playing.values()))

    async def start(self, desk: Desk) -> None:
        """Returns once an episode can start."""
        self._desk = desk
        for _ in range(self._sizes.hosts):
            self._open(HOST, this_node(), lambda post: spawn(Host, post.node), self._link)
        all_up = self._run(self._settle([self._open_site(site) for site in await anext(self._sites)]))
        self._run(self._grow())
        while not self.room() or (self._wait_for_all and not all_up.done()):
            self._changed.clear()
            await self._changed.wait()

    def room(self) -> dict[int, int]:
        for task in [task for task in self._tasks if task.done()]:
            self._tasks.remove(task)
            task.result()
        for role, posts in self._posts.items():
            if not self._working(role):
                raise FleetError(posts[-1].retired if posts else f"no node can run a {role}")
        simulators, servers = self._posts[SIMULATOR], self._posts[SERVER]
        room = {
            index: seats
            for index, seats in self._seats.items()
            if not simulators[index].retired and servers[self.server_of(index)].started
        }
        expected = len(self._working(SIMULATOR))
        if len(room) < expected:  # an episode never moves, so the shares of those that are not yet up are kept free
            room = {index: min(seats, max(1, self._sizes.concurrency // expected)) for index, seats in room.items()}
        if room and not any(room.values()):  # the few that had memory for an episode are gone, which has freed it
            room[min(room)] = 1
        return {index: seats for index, seats in room.items() if seats}

    def server_of(self, simulator: int) -> int:
        """One on the simulator's own node, if there is one. A server's first start is waited for, unless it fails."""
        servers, node = self._posts[SERVER], self._posts[SIMULATOR][simulator].node
        working = self._working(SERVER)
        sound = [post for post in working if post.started or not self._blame.deaths_in_a_row(post.name)]
        choice = [post for post in sound if post.node == node] or sound or working or servers
        return servers.index(choice[simulator % len(choice)])

    def report(self) -> dict[str, Any]:
        servers, simulators = ([p.started for p in self._posts[role] if p.started] for role in (SERVER, SIMULATOR))
        return {
            "renderers": sorted({trial.renderer for trial in simulators}),
            "motion_checks": [checks.results for checks in servers],
            "motion_servers": len(servers) or self._sizes.motion_servers,
            "simulators": len(simulators) or self._sizes.simulators,
            "restarts": self._restarts,
        } | ({"nodes": self._nodes} if self._nodes else {})

    async def play(self, job: Job, simulator: int) -> Failure | None:
        host = min(self._working(HOST) or self._posts[HOST], key=self._loads.__getitem__)
        posts = host, self._posts[SERVER][self.server_of(simulator)], self._posts[SIMULATOR][simulator]
        self._playing[job.job_id] = posts
        self._loads[host] += 1
        try:
            failure = await self._attempt(job, posts)
        finally:
            del self._playing[job.job_id]
            self._loads[host] -= 1
        if not (failure and failure.lost):
            self._blame.cleared(job.job_id)
        return Failure(cause) if failure and (cause := self._blame.abandoned.get(job.job_id)) else failure

    async def close(self) -> None:
        links = [post.life.started for post in self._posts[HOST] if post.life]
        await asyncio.gather(*(link.close() for link in links))
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _attempt(self, job: Job, posts: Sequence[Post]) -> Failure | None:
        lives = {}
        for post in posts:
            if not (life := await post.ready()):
                return Failure(str(post.retired), lost=post.role)
            lives[post.role] = life
        self._attempts.append(job.job_id)
        attempt = len(self._attempts) - 1
        order = Play(job, attempt, *(post.address(lives[post.role]) for post in posts[1:]))
        failure = await lives[HOST].started.play(order)
        if failure and is_unexpected(SIMULATOR, failure.cause):
            sample = self._samples[self._posts[SIMULATOR].index(posts[-1])]
            if not await _still_works(lives[SIMULATOR], attempt, sample):
                lives[SIMULATOR].condemn(failure.cause, (attempt,))
                failure = Failure(failure.cause, lost=SIMULATOR)
        if failure and failure.lost:
            if failure.lost == HOST:  # it would have closed its worlds
                lives[SIMULATOR].actor.serve.remote(pickle.dumps([("close", attempt)]))
            lives[failure.lost].condemn(failure.cause)  # even if it was only out of reach: its state is unknown
            await lives[failure.lost].judged.wait()
        return failure

    async def _grow(self) -> None:
        async for sites in self._sites:
            for site in sites:
                self._open_site(site)

    def _open_site(self, site: Site) -> asyncio.Task[None]:
        """Starts its actors. The task ends when each of them is up or has been given up."""
        if site.facts:
            self._nodes.append({**site.facts, "motion_servers": len(site.motion), "simulators": len(site.worlds)})
        server = partial(self._spawn_server, site.gives_way)
        servers = [self._open(SERVER, site.node, server, partial(_load, setup)) for setup in site.motion]
        simulators = {
            index: self._open(SIMULATOR, site.node, _spawn_simulator, partial(_try_out, *world))
            for index, world in enumerate(site.worlds, len(self._samples))
        }
        self._samples += [sample for _, sample in site.worlds]
        return self._run(self._share_seats(site, servers, simulators))

    async def _share_seats(self, site: Site, servers: Sequence[Post], simulators: Mapping[int, Post]) -> None:
        """Asks the site for its seats whenever more of its simulators are up, and divides them evenly."""
        starting, counted = {self._run(_settled(post)) for post in (*servers, *simulators.values())}, 0
        while starting:
            _, starting = await asyncio.wait(starting, return_when=asyncio.FIRST_COMPLETED)
            for warning in (each for post in servers if post.started for each in post.started.warnings):
                if warning not in self._warned:
                    self._warned.add(warning)
                    _log.warning("%s", warning)
            if servers and not any(post.started or post.retired for post in servers):
                continue  # the free memory means little until a motion server has taken its part
            up = {index: post.started for index, post in simulators.items() if post.started}
            if len(up) > counted:
                counted = len(up)
                each, rest = divmod(await site.seats([*up.values()]), counted)
                self._seats |= {index: each + (place < rest) for place, index in enumerate(up)}
                self._changed.set()

    async def _settle(self, sites: Sequence[asyncio.Task[None]]) -> None:
        await asyncio.gather(*sites)
        seats, wanted = sum(self._seats.values()), self._sizes.concurrency
        if 0 < seats < wanted and not any(post.retired for post in self._posts[SIMULATOR]):  # that has its own warning
            limit = "the nodes' cores and memory allow" if self._nodes else "memory allows"
            _log.warning("%s %d live episodes, not %d; the rest queue", limit, seats, wanted)

    def _open(self, role: str, node: str, make: Callable[[Post], Any], boot: Callable[[Any], Awaitable[Any]]) -> Post:
        name = f"{role} {len(self._posts[role])}"
        post = Post(
            role=role, name=name, node=node, spawn=make, boot=boot, judge=self._judge, hang_timeout=self._hang_timeout
        )
        self._posts[role].append(post)
        self._run(post.keep())
        return post

    def _spawn_server(self, gives_way: bool, post: Post) -> Any:
        limit = self._batch_limits[post] = self._blame.batch_limit(post.name, self._sizes.max_batch)
        if limit < self._sizes.max_batch:
            _log.warning("%s now takes batches of up to %d", post.name, limit)
        return spawn(MotionServer, post.node, limit, gives_way, max_concurrency=_ANY_NUMBER)

    async def _link(self, host: Any) -> HostLink:
        # By a call, which goes straight to the actor: a constructor's arguments are kept on the cluster's head.
        await result(host.move_in.remote(dict(os.environ), Path.cwd()), HOST)
        return HostLink(host, self._desk, self._stepped)

    def _stepped(self, job_id: int) -> None:
        posts = self._playing.get(job_id, ())
        self._blame.stepped(job_id, [post.name for post in posts])
        for server in (post for post in posts if post.role == SERVER):
            limit = self._blame.batch_limit(server.name, self._sizes.max_batch)
            if server.life and limit > self._batch_limits[server]:
                self._batch_limits[server] = limit
                server.life.actor.limit_batches.remote(limit)
                _log.info("%s takes batches of up to %d again", server.name, limit)

    def _judge(self, post: Post, death: Death) -> str | None:
        self._changed.set()
        suspects = {self._attempts[attempt] for attempt in death.attempts}
        if not death.final and self._blame.died(post.name, suspects, death.cause):
            self._restarts.append({"actor": post.name, "cause": death.cause, "outcome": "restarted"})
            _log.warning("%s: %s; restarting it", post.name, death.cause)
            return None
        self._restarts.append({"actor": post.name, "cause": death.cause, "outcome": "given up"})
        deaths = self._blame.deaths_in_a_row(post.name)
        cause = death.cause if death.final else f"{death.cause}; given up after {deaths} deaths in a row"
        if post.role == SIMULATOR and not (death.final or post.started):
            cause += "; `clawfleet doctor` with the same flags shows more"
        if len(self._working(post.role)) > 1:
            _log.warning("%s: %s; going on without it", post.name, cause)
        return cause

    def _working(self, role: str) -> list[Post]:
        return [post for post in self._posts[role] if not post.retired]

    def _run(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._changed.set())
        self._tasks.add(task)
        return task


def _spawn_simulator(post: Post) -> Any:
    return spawn(SimulatorActor, post.node)


async def _settled(post: Post) -> None:
    await post.ready()


async def _load(setup: MotionSetup, server: Any) -> Any:
    return await result(server.load.remote(setup), SERVER)


async def _try_out(world: WorldSetup, sample: Episode, simulator: Any) -> Any:
    return await result(simulator.start.remote(world, sample), SIMULATOR)


async def _still_works(simulator: Life, attempt: int, sample: Episode) -> bool:
    """Whether it can open, move and draw the world that it started with, which a lost GL context or GPU prevents."""
    pose = np.zeros(75, np.float32)
    calls = [("open", attempt, sample, pose, True), ("play", attempt, np.tile(pose, (15, 1)), True)]
    lot = pickle.dumps([("close", attempt), *calls, ("close", attempt)])
    try:
        answers = pickle.loads(await result(simulator.actor.serve.remote(lot), SIMULATOR))
    except (ActorLost, EpisodeError):
        return False
    return not any(isinstance(answer, Exception) for answer in answers)
