"""The driver: the jobs of any number of runs, their tills, and the only writer of their files."""

import asyncio
import gc
import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from clawfleet.analysis.timeline import Timeline
from clawfleet.analysis.trace import Seat
from clawfleet.engine.job import Failure, Job
from clawfleet.engine.ports import Desk, EpisodeError, FleetError
from clawfleet.engine.store import journal
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.timing import Span, served, timed
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.file_queue import FileQueue
from clawfleet.engine.vlm.gate import Ask
from clawfleet.engine.vlm.messages import Occasion, Reply, Request
from clawfleet.engine.vlm.readiness import wait_until_ready
from clawfleet.engine.vlm.secrets import Redactor
from clawfleet.engine.vlm.served import weights_of
from clawfleet.runs.agenda import draw_up
from clawfleet.runs.batches.opening import open_batches
from clawfleet.runs.cell import Cell, Terms
from clawfleet.runs.dispatcher import Dispatcher
from clawfleet.runs.ledger import Ledger
from clawfleet.runs.screener import Screener
from clawfleet.runs.till import Till
from clawfleet.runs.tills import open_tills
from clawfleet.runs.timing import Mark
from clawfleet.schedulers.placement import Placement

_log = logging.getLogger(__name__)
_ENDPOINT_WAIT_S = 3600.0
_DRAIN_S = 15.0  # Slurm and Kubernetes kill a job 30 s after SIGTERM
# Threads, which start as they are needed. At 200 steps a second, 64 suffice for a disk that takes 0.1 s to sync.
_JOURNAL_WRITERS, _PUBLISHERS = 64, 8


class Fleet(Protocol):
    @property
    def waiting(self) -> Counter[str]:
        """Live episodes, by what they wait on."""

    async def start(self, desk: Desk) -> None:
        """Each motion server checks itself, and each simulator tries out an episode."""

    def room(self) -> dict[int, int]:
        """The live episodes that each simulator can hold. Raises `FleetError` once no episode can be played."""

    def server_of(self, simulator: int) -> int: ...

    async def play(self, job: Job, simulator: int) -> Failure | None: ...

    def report(self) -> dict[str, Any]:
        """For the launch's entry in `run.json`."""

    async def close(self) -> None: ...


class Driver:
    """A run's id is its place in `cells`, `ledgers` and `gates`, and a job's id its place in `jobs`."""

    def __init__(self, cells: Sequence[Cell], ledgers: Sequence[Ledger], terms: Terms) -> None:
        self.cells, self.ledgers = cells, ledgers
        self.gates = open_tills(cells, ledgers, terms)
        self.batches = [
            open_batches(till, plan.model, plan.output, plan.folder)
            for (plan, *_), till in zip(cells, self.gates, strict=True)
        ]
        self.screener = Screener(terms.early_stop, terms, cells, ledgers, self.gates) if terms.early_stop else None
        self.jobs, self._entries, limits, self.sizes = draw_up(cells, ledgers, self.screener, terms.pilot)
        self.steps = 0  # made since the launch
        self.concurrency = 0  # until the fleet is up
        self.fleet_report: dict[str, Any] = {"renderers": [], "motion_checks": []}
        self.timeline = Timeline()
        self.seats: dict[int, Seat] = {}
        self.marks: list[Mark] = []  # when the fleet was up, and when it was done
        self.awaited = {cell.model for cell in cells if cell.plan.config.wait_for_endpoint and cell.plan.model} & set(
            limits
        )
        self.unchecked = {cell.model for cell in cells if cell.plan.model} & set(limits)  # no episode starts yet
        self.gate_of = {cell.model: till.gate for cell, till in zip(cells, self.gates, strict=True)}
        self._models = {cell.model: cell.plan.model for cell in cells if cell.plan.model}
        self._queues = {name: FileQueue(model) for name, model in self._models.items() if model.queue_dir}
        self._dispatcher = Dispatcher(self, self._entries, limits)
        # Each has a pool of its own, so that no live episode's record waits behind a finished episode's files.
        self._journal_writers = ThreadPoolExecutor(_JOURNAL_WRITERS, "journal")
        self._publishers = ThreadPoolExecutor(_PUBLISHERS, "publish")

    async def drive(self, fleet: Fleet) -> None:
        """Every write that has begun is over when this returns or raises."""
        with _old_objects_frozen(), self._journal_writers, self._publishers:
            await self._drive(fleet)

    async def _drive(self, fleet: Fleet) -> None:
        waits = [asyncio.create_task(self._check_server(model)) for model in self.unchecked]
        try:
            await fleet.start(self)
            self.marks.append(Mark.now(self.steps))
            await self._dispatcher.run(fleet)
        except (FleetError, EpisodeError) as error:
            self.stop(str(error))
        finally:
            for task in waits:
                task.cancel()
            await asyncio.gather(*waits, return_exceptions=True)
            self.marks.append(Mark.now(self.steps))
            self.fleet_report = fleet.report()
            await fleet.close()

    def samples(self, simulators: int) -> list[Episode]:
        """For each to try out: the one that it is likely to get first, and once the largest, which memory must suit."""
        placement = Placement([entry.scene for entry in self._entries])
        jobs = [self.jobs[job_id or 0] for job_id in map(placement.take, range(simulators))]
        jobs[-1] = max(jobs[-1], *self.jobs, key=self._mesh_bytes)
        return [episode for _, episode in jobs]

    def till_of(self, job_id: int) -> Till:
        return self.gates[self.jobs[job_id][0]]

    def stop(self, cause: str) -> None:
        for till in self.gates:
            till.gate.stop(cause)
            till.wake()

    async def drain(self) -> None:
        """Sends no more requests, and waits briefly until the replies to those in flight are in their journals."""
        self.stop("interrupted")
        deadline = time.monotonic() + _DRAIN_S
        if calls := sum(till.open_calls for till in self.gates):
            _log.info("waiting up to %g s for the calls in flight (%d); Ctrl-C stops at once", _DRAIN_S, calls)
        while any(till.open_calls for till in self.gates) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    def stop_model(self, run_id: int, cause: str) -> None:
        self.gates[run_id].gate.stop(cause)
        self.gates[run_id].wake()

    async def keep(self, run_id: int, ask: Ask, reply: Reply) -> Reply:
        return await self.gates[run_id].keep(ask, reply)

    async def acquire(self, run_id: int, ask: Ask) -> int | Reply:
        return await self.gates[run_id].acquire(ask)

    def settle(self, run_id: int, ask: Ask, outcome: Reply | Fault | None) -> None:
        self.gates[run_id].settle(ask, outcome)

    async def relay(self, run_id: int, request: Request, occasion: Occasion) -> Reply | Fault:
        if batches := self.batches[run_id]:
            return await batches.ask(request, occasion)
        return await self._queues[self.cells[run_id].model].send(request, occasion)

    async def store(self, job_id: int, record: bytes, ends_step: bool) -> None:
        run_id, episode = self.jobs[job_id]
        ledger = self.ledgers[run_id]
        path = journal.journal_path(ledger.plan.folder, episode)

        def written(writing: asyncio.Future[Any]) -> None:
            if not writing.exception():
                self.gates[run_id].recorded(episode.key)

        try:
            writing = asyncio.wrap_future(self._journal_writers.submit(timed, journal.append, path, record))
            writing.add_done_callback(written)  # the write ends even if this is cancelled
            served(*await asyncio.shield(writing))
        except OSError as error:
            raise EpisodeError(self._disk_failed(run_id, error)) from None
        if ends_step:
            ledger.steps[episode.key] += 1
            self.gates[run_id].claim(episode.key, ledger.plan.max_steps - ledger.steps[episode.key])
            ledger.steps_made += 1
            self.steps += 1

    def note(self, span: Span) -> None:
        self.timeline.add(span)

    def drifted(self, job_id: int, metres: float) -> None:
        run_id, episode = self.jobs[job_id]
        self.ledgers[run_id].drifted(episode.key, metres)
        _log.warning("%s goes on, but its replay is up to %.2g m from its journal", self._name(job_id), metres)

    async def _check_server(self, name: str) -> None:
        """Waits for it if that is asked for, and stops each run whose earlier answers came from other weights."""
        model = self._models[name]
        try:
            say = partial(_log.warning, "%s: %s", name)
            if name in self.awaited and (fault := await wait_until_ready(model, _ENDPOINT_WAIT_S, say)):
                self.gate_of[name].stop(fault.message)
            found = [] if model.revision or "model_name" in model.skip_checks else await weights_of(model)
            served = Redactor(model.secrets).data([each for each in found or () if each])
            for cell, ledger, till in zip(self.cells, self.ledgers, self.gates, strict=True):
                if served and cell.model == name and ledger.steps and (earlier := ledger.other_weights(served)):
                    till.cause = (
                        f"its answers so far came from {earlier!s:.300}, but the server now has {served!s:.300}; "
                        "serve the former or choose another folder, or if they are one model, set "
                        '"skip_checks": ["model_name"]'
                    )
        finally:
            self.awaited.discard(name)
            self.unchecked.remove(name)
            self._dispatcher.changed.set()

    async def play(self, fleet: Fleet, job_id: int, simulator: int) -> bool:
        """True if the job lost an actor, and is to be played again from its journal."""
        run_id, episode = self.jobs[job_id]
        ledger, till = self.ledgers[run_id], self.gates[run_id]
        try:
            failure = await fleet.play(await asyncio.to_thread(self._job, job_id), simulator)
            if failure is None:
                publishing = asyncio.wrap_future(self._publishers.submit(ledger.plan.publish, episode))
                outcome = ledger.outcomes[episode.key] = await publishing
                if not ledger.steps.pop(episode.key):  # a ReactHuman scene's one step has no record of its own
                    ledger.steps_made += 1
                    self.steps += 1
                if self.screener:
                    self.screener.record(self.cells[run_id].label, episode.key, outcome.metrics)
                return False
        except OSError as error:
            failure = Failure(self._disk_failed(run_id, error))
        except Exception as error:  # its journal cannot be read back or scored; calls in flight must survive that
            failure = Failure(f"{type(error).__name__}: {error}")
        if failure.lost:
            return True
        ledger.causes[episode.key] = " ".join(failure.cause.split())
        if not till.stopped:
            _log.warning("%s is left unfinished: %s", self._name(job_id), ledger.causes[episode.key])
        return False

    def _name(self, job_id: int) -> str:
        run_id, episode = self.jobs[job_id]
        return f"{self.cells[run_id].label}: {episode.key}" if len(self.cells) > 1 else episode.key

    def _mesh_bytes(self, job: tuple[int, Episode]) -> int:
        scene = self.ledgers[job[0]].plan.scenes.get(job[1].scene_id)
        return scene.mesh_bytes if scene else 0

    def _job(self, job_id: int) -> Job:
        run_id, episode = self.jobs[job_id]
        ledger = self.ledgers[run_id]
        path = journal.journal_path(ledger.plan.folder, episode)
        job = ledger.plan.job(job_id, run_id, episode, path.read_bytes() if path.exists() else b"")
        return replace(job, settings_digest=ledger.settings_digest)

    def _disk_failed(self, run_id: int, error: OSError) -> str:
        cause = f"cannot write to {self.ledgers[run_id].plan.output}: {error.strerror or error}"
        self.stop_model(run_id, cause)
        return cause


@contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """Reading a journal sets off full garbage collections, which would each go through every imported module."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
