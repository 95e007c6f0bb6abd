"""The driver of environments: it owns a fleet, and runs whichever episodes they are reset to.

Each episode is a remote job of the one episode loop. Its journal is kept in memory until it ends, which is all that is
needed to score it, or to run it again when an actor dies. Nothing is kept of an episode that has ended.
"""

import asyncio
import itertools
import logging
import os
from collections import Counter
from collections.abc import AsyncIterator, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from threading import RLock, Thread
from typing import Any, NamedTuple, TypeVar, cast

import uvloop

from clawfleet.actors.in_process import InProcessFleet
from clawfleet.actors.ray_setup import shared_ray
from clawfleet.analysis.profiling import Timeline
from clawfleet.driver.main_loop import Fleet
from clawfleet.driver.schedule import FleetSizer
from clawfleet.engine.agent.decision import Decision
from clawfleet.engine.metrics.score import score
from clawfleet.engine.ports import DriverClient, EpisodeError, JobSuccess
from clawfleet.engine.store import journal
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.world.interface import View
from clawfleet.envs.recording import EpisodeRecorder, open_recorder
from clawfleet.envs.task import EnvTask
from clawfleet.errors import InputError, RunError
from clawfleet.utils.timing import Span

T = TypeVar("T")

_log = logging.getLogger(__name__)
_CLOSED = "the environment has been closed"


class Arrival(NamedTuple):
    """What a reset or an action led to."""

    view: View
    metrics: dict[str, Any] | None = None  # once the episode has ended


class LiveEpisode:
    """An episode as it passes between an environment, which acts, and its job, which waits for each decision."""

    def __init__(self, episode: Episode) -> None:
        self.episode = episode
        self.decisions: list[Decision] = []
        self.records: list[bytes] = []  # its journal
        self.failure: RunError | None = None
        self._arrival: Arrival | None = None  # of the latest decision
        self._changed = asyncio.Event()

    def act(self, decision: Decision) -> None:
        self.decisions.append(decision)
        self._arrival = None
        self._changed.set()

    def arrive(self, arrival: Arrival) -> None:
        self._arrival = arrival
        self._changed.set()

    def fail(self, error: RunError) -> None:
        """Ends the episode with no score. Its job leaves at its next decision."""
        self.failure = self.failure or error
        self._changed.set()

    async def arrival(self) -> Arrival:
        while not (self.failure or self._arrival):
            await self._wait()
        if self.failure:
            raise self.failure
        return cast(Arrival, self._arrival)

    async def decide(self, step: int, view: View) -> Decision:
        """A job that is run again asks from step 0, and gets the decisions that have been made."""
        if step == len(self.decisions):
            self.arrive(Arrival(view))
        while step == len(self.decisions) and not self.failure:
            await self._wait()
        if self.failure:
            raise EpisodeError(str(self.failure))
        return self.decisions[step]

    async def _wait(self) -> None:
        self._changed.clear()
        await self._changed.wait()


class EnvDriver:
    """Runs up to `size` episodes at once, on an event loop in a thread of its own. Further ones wait their turn.

    Only `submit` may be called from other threads. To its jobs it is a `DriverClient`, less the methods for a model.
    """

    def __init__(self, task: EnvTask, size: int, recorder: EpisodeRecorder | None) -> None:
        self.task, self.size = task, size
        self.timeline: Timeline | None = None  # a benchmark sets it
        self._recorder = recorder
        self._live: dict[int, LiveEpisode] = {}  # by job
        self._job_ids = itertools.count()
        self._room = asyncio.Semaphore(size)
        self._scenes: dict[int, Counter[str]] = {}  # the live episodes of each simulator
        self._last_scene: dict[int, str] = {}  # by simulator; it stays loaded until another is opened
        self._jobs: dict[int, asyncio.Task[None]] = {}  # also of the episodes that are being scored
        self._calls: set[asyncio.Task[Any]] = set()
        self._loop = uvloop.new_event_loop()
        self._closed, self._closing = False, RLock()  # the garbage collector may submit a call, too
        self._pid = os.getpid()

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, which has no thread."""
        return os.getpid() != self._pid

    def submit(self, call: Coroutine[Any, Any, T]) -> Future[T]:
        """Runs a coroutine on the driver's event loop."""
        if self.inherited:
            call.close()
            raise RunError("the environment was started in another process; make a new one after a fork")
        with self._closing:
            if self._closed:
                call.close()
                raise RunError(_CLOSED)
            return asyncio.run_coroutine_threadsafe(self._track(call), self._loop)

    def begin(self, episode: Episode) -> LiveEpisode:
        if self._closed:
            raise RunError(_CLOSED)
        job_id = next(self._job_ids)
        live = self._live[job_id] = LiveEpisode(episode)
        self._jobs[job_id] = asyncio.create_task(self._play(job_id, live))
        self._jobs[job_id].add_done_callback(lambda _: self._jobs.pop(job_id))
        return live

    @contextmanager
    def running(self, actor_environment: Mapping[str, str]) -> Iterator[None]:
        # A daemon, so that a script that forgets to close its environment still ends.
        thread = Thread(target=self._loop.run_forever, name="clawfleet-env", daemon=True)
        thread.start()
        with ExitStack() as stack:
            stack.callback(self._loop.close)
            stack.callback(thread.join)
            stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            self._fleet = self.submit(self._make_fleet(actor_environment)).result()
            stack.callback(self._close)
            stack.callback((starting := self.submit(self._start_fleet())).cancel)  # in case of Ctrl-C
            starting.result()
            yield

    # The methods that jobs call.

    async def store(self, job_id: int, record: bytes, ends_step: bool) -> None:
        self._live[job_id].records.append(record)

    async def decide(self, job_id: int, step: int, view: View) -> Decision:
        return await self._live[job_id].decide(step, view)

    def log(self, job_id: int, text: str) -> None:
        _log.info("%s", text)

    def note(self, span: Span) -> None:
        if self.timeline:
            self.timeline.add(span)

    def drifted(self, job_id: int, metres: float) -> None:
        if live := self._live.get(job_id):
            _log.warning("%s goes on, but its replay is up to %.2g m from its journal", live.episode.key, metres)

    # Running an episode.

    async def _play(self, job_id: int, live: LiveEpisode) -> None:
        try:
            view = await self._run_when_room(job_id, live)
            live.arrive(Arrival(view, await asyncio.to_thread(self._score, live.records)))
        except Exception as error:  # raised again by the environment's call
            cause = error if isinstance(error, EpisodeError | RunError) else f"{type(error).__name__}: {error}"
            live.fail(RunError(f"episode {live.episode.key}: {cause}"))
        finally:
            live.records.clear()  # now, since a failure's traceback keeps the episode until a garbage collection

    async def _run_when_room(self, job_id: int, live: LiveEpisode) -> View:
        try:
            async with self._room:
                return await self._run_job(job_id, live)
        except BaseException:
            if self._recorder and live.decisions:
                self._recorder.launch["episodes_abandoned"] += 1
            raise
        finally:
            del self._live[job_id]

    async def _run_job(self, job_id: int, live: LiveEpisode) -> View:
        """Returns the last view. The job is run again for as long as the fleet finds an actor to blame."""
        scene = live.episode.scene_id
        while not live.failure:
            job = replace(self.task.job(job_id, 0, live.episode, b"".join(live.records)), remote=True)
            simulator = self._choose_simulator(scene)
            self._scenes[simulator][scene] += 1
            self._last_scene[simulator] = scene
            try:
                result = await self._fleet.run_job(job, simulator)
            finally:
                self._scenes[simulator] -= Counter([scene])
            if not isinstance(result, JobSuccess):
                if not result.lost:
                    raise EpisodeError(result.cause)
            elif result.result:
                return result.result
            else:  # the last view was lost with its host, so the last step is taken again
                live.records.pop()
        raise live.failure

    def _choose_simulator(self, scene: str) -> int:
        """The emptiest simulator, unless the scene is slow to load and one that has it is not over its share."""
        scenes = {index: self._scenes.setdefault(index, Counter()) for index in self._fleet.slots()}
        holding = [index for index in scenes if scene in scenes[index] or scene == self._last_scene.get(index)]
        suitable = [index for index in holding if scenes[index].total() < self.size / len(scenes)]
        return min(suitable if suitable and not self.task.generated else scenes, key=lambda i: scenes[i].total())

    def _score(self, records: Sequence[bytes]) -> dict[str, Any]:
        log, _ = journal.decode(b"".join(records))
        assert log
        if self._recorder:
            self._recorder.add(log, records)
        return score(log)

    # Starting and stopping.

    async def _make_fleet(self, actor_environment: Mapping[str, str]) -> Fleet:
        task, resources, sizer = self.task, self.task.resources, FleetSizer(self.task)
        sizes = sizer.size(self.size, self.size)
        if task.config.serial:
            return InProcessFleet(self.size, task.motion(sizes.motion_threads), resources.simulator_on(task.gpus, 0))
        from clawfleet.actors.fleet import NodeSpec, RayFleet  # these two import Ray, which must be configured first
        from clawfleet.driver.nodes import local_node_spec

        async def nodes() -> AsyncIterator[Sequence[NodeSpec]]:
            sample = max(task.episodes, key=lambda episode: resources.mesh_bytes.get(episode.scene_id, 0))
            demand = sizer.demand(self.size, self.size)
            yield [local_node_spec(resources, sizer.machine, demand, sizes, [sample] * sizes.simulators)]

        module, hang_timeout = task.run_episode.__module__, task.config.hang_timeout
        return RayFleet(
            nodes(), sizes, module, hang_timeout, True, actor_environment=actor_environment, await_records=False
        )

    async def _start_fleet(self) -> None:
        await self._fleet.start(cast(DriverClient, self))
        # No environment can queue for another's place, because a trainer may wait for all of them at once.
        if (slots := sum(self._fleet.slots().values())) < self.size:
            raise InputError(f"num_envs: the free memory holds {slots} environments, not {self.size}")

    async def _track(self, call: Coroutine[Any, Any, T]) -> T:
        task = cast(asyncio.Task[T], asyncio.current_task())
        self._calls.add(task)
        try:
            return await call
        finally:
            self._calls.remove(task)

    def _close(self) -> None:
        with self._closing:
            self._closed = True
        asyncio.run_coroutine_threadsafe(self._stop_fleet(), self._loop).result()

    async def _stop_fleet(self) -> None:
        for job_id, live in self._live.items():
            live.fail(RunError(_CLOSED))
            self._jobs[job_id].cancel()
        await asyncio.gather(*self._jobs.values(), *self._calls, return_exceptions=True)
        if self._recorder:
            self._recorder.launch |= self._fleet.report()
        await self._fleet.close()


@contextmanager
def open_driver(task: EnvTask, size: int) -> Iterator[EnvDriver]:
    """Yields once every actor is up. Any thread may enter and leave it."""
    for warning in task.warnings():
        _log.warning("%s", warning)
    with ExitStack() as stack:
        recorder = stack.enter_context(open_recorder(task)) if task.has_output else None
        if task.config.serial:
            import torch

            torch.get_num_threads()  # fixes this thread's number, or it would take over the motion model's
        actor_environment = {} if task.config.serial else stack.enter_context(shared_ray())
        driver = EnvDriver(task, size, recorder)
        stack.enter_context(driver.running(actor_environment))
        yield driver
