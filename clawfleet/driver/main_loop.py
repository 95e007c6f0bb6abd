"""The driver's main loop. It starts the jobs of any number of runs, serves their episodes, and writes their files."""

import asyncio
import gc
import heapq
import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from clawfleet.analysis.profiling import JobTrack, Timeline
from clawfleet.driver.admission import AdmissionController, open_admission
from clawfleet.driver.batches import BatchQueue, open_batches
from clawfleet.driver.config import LaunchOptions, RunSpec
from clawfleet.driver.controllers import open_controllers
from clawfleet.driver.model_servers import ModelServers
from clawfleet.driver.remote import AgentController
from clawfleet.driver.run_state import RunState
from clawfleet.driver.schedule import EarlyStopController, FleetSizer, order_jobs
from clawfleet.driver.server_monitor import PrefixCacheMeter, ServerMonitor
from clawfleet.engine.agent.decision import Decision
from clawfleet.engine.ports import DriverClient, EpisodeError, FleetError, JobFailure, JobResult, JobSuccess
from clawfleet.engine.runner import Job
from clawfleet.engine.store import journal
from clawfleet.engine.tasks.base import Task
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.vlm.checks import served_weights, wait_until_ready
from clawfleet.engine.vlm.credentials import AccessToken, issue_token
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Reply, Request, RequestContext, RequestInfo
from clawfleet.engine.vlm.providers.file_queue import FileQueue
from clawfleet.engine.vlm.secrets import Redactor
from clawfleet.engine.world.interface import View
from clawfleet.schedulers.placement import PlacementPolicy, SceneQueues
from clawfleet.utils.machine import cpu_seconds
from clawfleet.utils.timing import ServiceTime, Span, report_service, timed

_log = logging.getLogger(__name__)
_ENDPOINT_WAIT_S = 3600.0
_DRAIN_S = 15.0  # Slurm and Kubernetes kill a job 30 s after SIGTERM
_POLL_S = 1.0  # what a budget allows changes with every reply, and not only when an episode ends
# Threads, which start as they are needed. At 200 steps a second, 64 suffice for a disk that takes 0.1 s to sync.
_JOURNAL_WRITERS, _PUBLISHERS = 64, 8


class Fleet(Protocol):
    """Where jobs run: `RayFleet` or `InProcessFleet`."""

    @property
    def waiting(self) -> Counter[str]:
        """Live episodes, by what they are waiting for."""

    async def start(self, driver: DriverClient) -> None:
        """Returns once a job can start."""

    def slots(self) -> dict[int, int]:
        """How many live episodes each simulator can hold. Raises `FleetError` once no episode can be run."""

    def server_of(self, simulator: int) -> int:
        """The index of the motion server that this simulator's episodes use."""

    async def run_job(self, job: Job, simulator: int) -> JobResult: ...

    def report(self) -> dict[str, Any]:
        """Fields for the launch's entry in `run.json`."""

    async def close(self) -> None: ...


class ClockReading(NamedTuple):
    at: float
    cpu_s: float  # of all the launch's processes
    steps: int

    @classmethod
    def now(cls, steps: int) -> "ClockReading":
        return cls(time.monotonic(), cpu_seconds(), steps)


@dataclass(frozen=True)
class LiveRun:
    """A `RunSpec`, with what the driver keeps for it during a launch."""

    task: Task
    model: str
    label: str
    state: RunState
    admission: AdmissionController
    batches: BatchQueue | None
    controller: AgentController | None  # for an agent that does not run on the episode hosts


class Driver:
    """Starts jobs on a fleet, and serves their episodes as a `DriverClient`.

    A run's id is its index in `runs`, and a job's id its index in `jobs`.
    """

    def __init__(self, specs: Sequence[RunSpec], states: Sequence[RunState], options: LaunchOptions) -> None:
        self.servers = ModelServers(specs, states, options)  # first, since it gives served models their addresses
        admissions = open_admission(specs, states, options)
        controllers = open_controllers(states, admissions)
        self.runs = [
            LiveRun(
                task,
                model,
                label,
                state,
                admission,
                open_batches(admission, task.model, task.output, task.folder),
                controller,
            )
            for (task, model, label), state, admission, controller in zip(
                specs, states, admissions, controllers, strict=True
            )
        ]
        self._controllers = [*dict.fromkeys(filter(None, controllers))]  # runs may share one
        self.task = specs[0].task  # whose resources define the fleet
        self.sizer = FleetSizer(*(spec.task for spec in specs), gpu_bytes=self.servers.fleet_gpu_bytes)
        rule = options.early_stop
        self.early_stop = EarlyStopController(rule, options, specs, states, admissions) if rule else None
        self.jobs, self._queue = order_jobs(specs, states, self.early_stop, options.pilot)
        episodes = Counter(job.model for job in self._queue)
        if self.early_stop and not self.task.config.concurrency:
            episodes &= Counter(spec.model for spec in specs for _ in range(self.early_stop.live_episodes))
        limits, self.sizes = self.sizer.size_for_runs(specs, episodes)
        self.limiters = {run.model: run.admission.limiter for run in self.runs}
        self._models = {run.model: run.task.model for run in self.runs if run.task.model}
        self._file_queues = {name: FileQueue(model) for name, model in self._models.items() if model.queue_dir}
        self._unchecked = self._models.keys() & limits  # models whose episodes wait for `_watch_server`
        # Those of them whose server is waited for, under `--wait-for-endpoint`.
        self.awaited = {run.model for run in self.runs if run.task.config.wait_for_endpoint} & self._unchecked
        self.awaited -= self.servers.models.keys()
        self._monitors = {name: ServerMonitor(model, self.limiters[name]) for name, model in self._models.items()}
        self._meters = {
            run_id: PrefixCacheMeter(run.task, run.label, self._monitors[run.model])
            for run_id, run in enumerate(self.runs)
            if run.task.model
        }
        for run in self.runs:
            self.servers.add_run(run.model, run.state, run.admission)

        self.steps = 0  # made in this launch
        self.concurrency = 0  # the most slots that the fleet has had; 0 until it is up
        self.fleet_report: dict[str, Any] = {"renderers": [], "motion_checks": []}
        self.timeline = Timeline()
        self.tracks: dict[int, JobTrack] = {}  # where each job goes in a trace
        self.clock_readings: list[ClockReading] = []  # when the fleet was up, and when it was done

        self._placement = PlacementPolicy(self._queue, limits, self.sizes.concurrency, 0)
        self._slots: Mapping[int, int] = {}
        self._free_tracks: list[int] = []  # a heap
        self._running: dict[int, asyncio.Task[bool]] = {}  # by job
        self._changed = asyncio.Event()
        # Two pools, so that no live episode's record waits behind a finished episode's files.
        self._journal_writers = ThreadPoolExecutor(_JOURNAL_WRITERS, "journal")
        self._publishers = ThreadPoolExecutor(_PUBLISHERS, "publish")

    async def drive(self, fleet: Fleet) -> None:
        """Starts jobs as the fleet has slots and the budgets allow, until none is left that can be run.

        Every write that has begun is over when this returns or raises.
        """
        with _old_objects_frozen(), self._journal_writers, self._publishers:
            checks = [asyncio.create_task(self._watch_server(model)) for model in self._unchecked]
            try:
                self._update_servers()
                for controller in self._controllers:
                    await controller.start(self)
                await fleet.start(self)
                self.clock_readings.append(ClockReading.now(self.steps))
                while True:
                    self._changed.clear()
                    self._release_ended_jobs()
                    for job_id, simulator in self._admit_jobs(fleet):
                        task = self._running[job_id] = asyncio.create_task(self.run_job(fleet, job_id, simulator))
                        task.add_done_callback(lambda _: self._changed.set())
                    self._update_servers()
                    if not self._has_work():
                        break
                    with suppress(asyncio.TimeoutError):
                        await asyncio.wait_for(self._changed.wait(), _POLL_S)
            except (FleetError, EpisodeError) as error:
                self.stop(str(error))
            finally:
                for pending in (tasks := [*self._running.values(), *checks]):
                    pending.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
                self.clock_readings.append(ClockReading.now(self.steps))
                for controller in self._controllers:
                    await controller.close()
                self.fleet_report = fleet.report()
                for run_id, meter in self._meters.items():
                    if found := meter.report():
                        self.runs[run_id].state.manifest.launches[-1]["prefix_cache"] = found
                await asyncio.gather(self.servers.close(), fleet.close())

    async def run_job(self, fleet: Fleet, job_id: int, simulator: int) -> bool:
        """Runs a job and publishes its episode. Returns True if it is to be run again, as when it lost an actor."""
        run, episode = self._job_at(job_id)
        try:
            job, on_fleet = await asyncio.to_thread(self._load_job, job_id), partial(fleet.run_job, simulator=simulator)
            result = await (run.controller.run_job(job, on_fleet) if run.controller else on_fleet(job))
            if isinstance(result, JobFailure) and result.diverged and run.task.may_sample:
                _log.warning("%s starts afresh: %s", self._name(job_id), result.cause)
                await asyncio.to_thread(run.state.start_afresh, episode)
                return True
            if isinstance(result, JobSuccess):
                publishing = asyncio.wrap_future(self._publishers.submit(run.task.publish, episode, result.result))
                outcome = run.state.outcomes[episode.key] = await publishing
                del run.state.steps[episode.key]
                if self.early_stop:
                    self.early_stop.record(run.label, episode.key, outcome.metrics)
                return False
        except OSError as error:
            result = JobFailure(self._disk_failed(job_id, error))
        except Exception as error:  # its journal cannot be read or scored; other episodes' calls must survive that
            result = JobFailure(f"{type(error).__name__}: {error}")
        finally:
            run.admission.release(episode.key)
        if not result.lost:
            cause = run.state.causes[episode.key] = " ".join(result.cause.split())
            if not run.admission.stopped:
                _log.warning("%s is left unfinished: %s", self._name(job_id), cause)
        return bool(result.lost)

    def stop(self, cause: str) -> None:
        """No run sends another request. Those in flight are still answered and recorded."""
        for run_id in range(len(self.runs)):
            self.stop_model(run_id, cause)

    async def drain(self) -> None:
        """Sends no more requests, and waits briefly until the replies to those in flight are in their journals."""
        self.stop("interrupted")
        deadline = time.monotonic() + _DRAIN_S
        if calls := sum(run.admission.open_calls for run in self.runs):
            _log.info("waiting up to %g s for the calls in flight (%d); Ctrl-C stops at once", _DRAIN_S, calls)
        while any(run.admission.open_calls for run in self.runs) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    def sample_episodes(self, simulators: int) -> list[Episode]:
        """An episode for each simulator to measure at start-up: the one that it is likely to get first.

        The last simulator gets the episode with the largest scene instead, since memory must suffice for that.
        """
        queues, mesh_bytes = SceneQueues([job.scene for job in self._queue]), self.task.resources.mesh_bytes
        episodes = [self.jobs[job_id or 0][1] for job_id in map(queues.take, range(simulators))]
        candidates = [episodes[-1], *(episode for _, episode in self.jobs)]
        return [*episodes[:-1], max(candidates, key=lambda episode: mesh_bytes.get(episode.scene_id, 0))]

    # The methods of `DriverClient`, which episodes call.

    async def acquire(self, run_id: int, info: RequestInfo) -> int | Reply:
        return await self.runs[run_id].admission.acquire(info)

    def settle(self, run_id: int, info: RequestInfo, outcome: Reply | Fault | None) -> None:
        self.runs[run_id].admission.settle(info, outcome)
        if isinstance(outcome, Reply):
            self._meters[run_id].record(info, outcome)

    async def keep(self, run_id: int, info: RequestInfo, reply: Reply) -> Reply:
        return await self.runs[run_id].admission.keep(info, reply)

    def stop_model(self, run_id: int, cause: str) -> None:
        self.runs[run_id].admission.limiter.stop(cause)
        self.runs[run_id].admission.wake()

    async def relay(self, run_id: int, request: Request, context: RequestContext) -> Reply | Fault:
        run = self.runs[run_id]
        if run.batches:
            return await run.batches.ask(request, context)
        return await self._file_queues[run.model].send(request, context)

    async def token(self, run_id: int, rejected: int | None) -> AccessToken:
        model = self.runs[run_id].task.model
        assert model
        return await issue_token(model, rejected)

    async def store(self, job_id: int, record: bytes, ends_step: bool) -> None:
        run, episode = self._job_at(job_id)

        def written(writing: asyncio.Future[Any]) -> None:
            if not writing.exception():
                run.admission.recorded(episode.key)

        if record:
            path = journal.journal_path(run.task.folder, episode)
            try:
                writing = asyncio.wrap_future(self._journal_writers.submit(timed, journal.append, path, record))
                writing.add_done_callback(written)  # the write ends even if this coroutine is cancelled
                report_service(*await asyncio.shield(writing))
            except OSError as error:
                raise EpisodeError(self._disk_failed(job_id, error)) from None
        if ends_step:
            run.state.steps[episode.key] += 1
            run.admission.claim(episode.key, self._steps_left(job_id))
            run.state.steps_made += 1
            self.steps += 1

    async def decide(self, job_id: int, step: int, view: View) -> Decision:
        controller, began = self._job_at(job_id)[0].controller, time.monotonic()
        assert controller
        return report_service(await controller.decide(job_id, step, view), ServiceTime(began, time.monotonic()))

    def log(self, job_id: int, text: str) -> None:
        run, episode = self._job_at(job_id)
        run.state.log(episode.key, text)

    def note(self, span: Span) -> None:
        self.timeline.add(span)

    def drifted(self, job_id: int, metres: float) -> None:
        run, episode = self._job_at(job_id)
        run.state.drifted(episode.key, metres)
        _log.warning("%s goes on, but its replay is up to %.2g m from its journal", self._name(job_id), metres)

    # Choosing jobs.

    def _release_ended_jobs(self) -> None:
        for job_id in [job_id for job_id, task in self._running.items() if task.done()]:
            heapq.heappush(self._free_tracks, self.tracks[job_id].slot)
            self._placement.release(job_id, self._running.pop(job_id).result())

    def _admit_jobs(self, fleet: Fleet) -> Iterator[tuple[int, int]]:
        """Yields each job that may start now, with its simulator, after claiming its share of the budget."""
        try:
            if (slots := fleet.slots()) != self._slots:
                self._slots = slots
                self._placement.resize(slots)
                self.concurrency = max(self.concurrency, self._placement.room)
        except FleetError as error:
            self.stop(str(error))
        while taken := self._placement.take(self._may_start, lambda model: self.limiters[model].queued > 0):
            job_id, simulator = taken
            run, episode = self._job_at(job_id)
            if run.admission.stopped:
                self._placement.release(job_id)
                continue
            track = heapq.heappop(self._free_tracks) if self._free_tracks else len(self._running)
            self.tracks[job_id] = JobTrack(episode.key, track, simulator, fleet.server_of(simulator))
            run.admission.claim(episode.key, self._steps_left(job_id))
            yield job_id, simulator

    def _may_start(self, job_id: int) -> bool:
        """True also for a stopped run's jobs, so that they leave the queue."""
        run, _ = self._job_at(job_id)
        if run.model in self._unchecked:
            return False
        if run.admission.stopped or run.batches:  # a batch is itself limited to what the budget covers
            return True
        return (not run.controller or run.controller.may_start()) and run.admission.affords(self._steps_left(job_id))

    def _has_work(self) -> bool:
        """Whether a job is running, or one may still start once a server is checked or the fleet has a slot."""
        waiting = {*self._unchecked, *(() if self._placement.room else self._placement.waiting())}
        return bool(self._running) or any(not self.limiters[model].stopped for model in waiting)

    def server_state(self, model: str) -> str | None:
        """Why a model's episodes are waiting for its server, if they are."""
        if model in self.servers.models:
            return self.servers.models[model].state
        return "waiting for its server" if model in self.awaited else None

    def _update_servers(self) -> None:
        """Tells the model servers how many episodes each still has to serve."""
        episodes = dict.fromkeys(self.servers.models, 0)
        for name in episodes:
            stopped = all(run.admission.stopped or not run.state.steps for run in self.runs if run.model == name)
            episodes[name] = len(self._placement.live.get(name, ())) + (0 if stopped else self._placement.queued(name))
        self.servers.update(episodes, self._monitors)

    async def _watch_server(self, name: str) -> None:
        """Lets the model's episodes start once its server has been checked, and then follows the server's load."""
        served, monitor = self.servers.models.get(name), self._monitors[name]
        endpoints = () if served else range(self._models[name].endpoint_count)
        try:
            await (served.settled.wait() if served else self._check_server(name))
            await asyncio.gather(*map(monitor.read_first, endpoints))
        finally:
            self.awaited.discard(name)
            self._unchecked.remove(name)
            self._changed.set()
        await asyncio.gather(*map(monitor.follow, endpoints))

    async def _check_server(self, name: str) -> None:
        """Waits for the server if asked to, and stops each run whose earlier replies came from other weights."""
        model = self._models[name]
        warn = partial(_log.warning, "%s: %s", name)
        if name in self.awaited and (fault := await wait_until_ready(model, _ENDPOINT_WAIT_S, warn)):
            self.limiters[name].stop(fault.message)
        found = [] if model.revision or "model_name" in model.skip_checks else await served_weights(model)
        served = Redactor(model.secrets).data([each for each in found or () if each])
        for run in self.runs:
            if served and run.model == name and run.state.steps and (earlier := run.state.other_weights(served)):
                run.admission.stop_cause = (
                    f"its answers so far came from {earlier!s:.300}, but the server now has {served!s:.300}; "
                    "serve the former or choose another folder, or if they are one model, set "
                    '"skip_checks": ["model_name"]'
                )

    def _job_at(self, job_id: int) -> tuple[LiveRun, Episode]:
        run_id, episode = self.jobs[job_id]
        return self.runs[run_id], episode

    def _load_job(self, job_id: int) -> Job:
        run, episode = self._job_at(job_id)
        records = journal.read_bytes(journal.journal_path(run.task.folder, episode))
        if records and run.controller and not run.controller.resumable and not journal.is_finished(records):
            run.state.start_afresh(episode)
            records = b""
        job = run.task.job(job_id, self.jobs[job_id][0], episode, records)
        return replace(job, settings_digest=run.state.settings_digest, remote=bool(run.controller))

    def _steps_left(self, job_id: int) -> int:
        run, episode = self._job_at(job_id)
        return max(0, run.task.max_steps - run.state.steps.get(episode.key, run.task.max_steps))

    def _name(self, job_id: int) -> str:
        run, episode = self._job_at(job_id)
        return f"{run.label}: {episode.key}" if len(self.runs) > 1 else episode.key

    def _disk_failed(self, job_id: int, error: OSError) -> str:
        cause = f"cannot write to {self._job_at(job_id)[0].task.output}: {error.strerror or error}"
        self.stop_model(self.jobs[job_id][0], cause)
        return cause


@contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """Reading a journal sets off full garbage collections, which would each go through every imported module."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
