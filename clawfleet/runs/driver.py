"""The driver: one queue of jobs from any number of runs, their gates, and the only writer of their files."""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, Protocol

from clawfleet.analysis.timeline import Timeline
from clawfleet.analysis.trace import Seat
from clawfleet.engine.job import Failure, Job
from clawfleet.engine.ports import Desk, EpisodeError, FleetError, MotionChecks, Trial
from clawfleet.engine.store import journal
from clawfleet.engine.store.rollout import Outcome, write_rollout
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.timing import Span, served, timed
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.gate import Ask
from clawfleet.engine.vlm.messages import Occasion, Reply, Request
from clawfleet.runs.gate import RunGate
from clawfleet.runs.ledger import Ledger
from clawfleet.runs.machine import free_memory
from clawfleet.runs.timing import Mark
from clawfleet.schedulers.placement import Placement
from clawfleet.schedulers.sizing import Sizes, episodes_that_fit

_log = logging.getLogger(__name__)


class Fleet(Protocol):
    @property
    def waiting(self) -> Counter[str]:
        """Live episodes, by what they wait on."""

    async def start(self, desk: Desk, samples: Sequence[Episode]) -> tuple[list[MotionChecks], list[Trial]]:
        """Each motion server checks itself, and each simulator tries out its sample."""

    async def play(self, job: Job, simulator: int) -> Failure | None: ...

    async def close(self) -> None: ...


class Driver:
    """A run's id is its place in `ledgers`, and a job's id its place in the queue."""

    def __init__(self, ledgers: Sequence[Ledger]) -> None:
        self.ledgers = ledgers
        self.gates = [RunGate(each.plan.model) for each in ledgers]
        self.steps = 0  # made since the launch
        self.concurrency = 0  # until the fleet is up
        self.renderers: list[str] = []
        self.motion_checks: list[dict[str, Any]] = []
        self.timeline = Timeline()
        self.seats: dict[int, Seat] = {}
        self.marks: list[Mark] = []  # when the fleet was up, and when it was done
        self._job_ended = asyncio.Event()
        # The runs take turns, so that each advances.
        turns = zip_longest(*([(run_id, e) for e in ledger.pending] for run_id, ledger in enumerate(ledgers)))
        self.jobs: list[tuple[int, Episode]] = [job for turn in turns for job in turn if job]

    async def drive(self, fleet: Fleet, sizes: Sizes) -> None:
        concurrency, simulators = sizes.concurrency, sizes.simulators
        # A generated house costs nothing to load, so those jobs keep their order, whose prefixes are fair samples.
        scenes = ["" if self.ledgers[run_id].plan.generated else episode.scene_id for run_id, episode in self.jobs]
        try:
            samples = [self.jobs[job_id or 0] for job_id in map(Placement(scenes, simulators).take, range(simulators))]
            samples[-1] = max(samples[-1], *self.jobs, key=self._mesh_bytes)  # memory has to suit the largest scene
            checks, trials = await fleet.start(self, [episode for _, episode in samples])
            self.motion_checks = [check.results for check in checks]
            for warning in dict.fromkeys(warning for check in checks for warning in check.warnings):
                _log.warning("%s", warning)
            self.renderers = sorted({trial.renderer for trial in trials})
            # Each simulator holds one scene by now, and may come to hold another.
            free = free_memory() - simulators * max(trial.scene_bytes for trial in trials)
            self.concurrency = min(concurrency, episodes_that_fit(free, max(trial.world_bytes for trial in trials)))
            if self.concurrency < concurrency:
                _log.warning("memory allows %d live episodes, not %d; the rest queue", self.concurrency, concurrency)
            queue = Placement(scenes, simulators)
            self.marks.append(Mark.now(self.steps))
            await asyncio.gather(*(self._work(fleet, queue, slot, sizes) for slot in range(self.concurrency)))
        except (FleetError, EpisodeError) as error:
            self.stop(str(error))
        finally:
            self.marks.append(Mark.now(self.steps))
            await fleet.close()

    def stop(self, cause: str) -> None:
        for gate in self.gates:
            gate.stop(cause)

    async def acquire(self, run_id: int, ask: Ask) -> int | Reply:
        return await self.gates[run_id].acquire(ask)

    def settle(self, run_id: int, ask: Ask, outcome: Reply | Fault | None) -> None:
        self.gates[run_id].settle(ask, outcome)

    async def relay(self, run_id: int, request: Request, occasion: Occasion) -> Reply | Fault:
        return Fault("config", "this model has no file queue")

    async def store(self, job_id: int, record: bytes, ends_step: bool) -> None:
        run_id, episode = self.jobs[job_id]
        ledger = self.ledgers[run_id]
        path = journal.journal_path(ledger.plan.output, episode)
        try:
            writing = asyncio.get_running_loop().run_in_executor(None, timed, journal.append, path, record)
            served(*await asyncio.shield(writing))
        except OSError as error:
            raise EpisodeError(self._disk_failed(run_id, error)) from None
        if ends_step:
            ledger.steps[episode.key] += 1
            self.steps += 1

    def note(self, span: Span) -> None:
        self.timeline.add(span)

    async def _work(self, fleet: Fleet, queue: Placement, slot: int, sizes: Sizes) -> None:
        simulator, servers = slot % sizes.simulators, sizes.motion_servers
        while not queue.empty:
            if (job_id := queue.take(simulator)) is None:
                await self._job_ended.wait()
                continue
            self.seats[job_id] = Seat(self.jobs[job_id][1].key, slot, simulator, simulator % servers)
            await self._play(fleet, job_id, simulator)
            queue.release(simulator, job_id)
            self._job_ended.set()  # wakes all who wait now
            self._job_ended.clear()

    async def _play(self, fleet: Fleet, job_id: int, simulator: int) -> None:
        run_id, episode = self.jobs[job_id]
        ledger = self.ledgers[run_id]
        if self.gates[run_id].stopped:
            return
        try:
            failure = await fleet.play(await asyncio.to_thread(self._job, job_id), simulator)
            if failure is None:
                ledger.outcomes[episode.key] = await asyncio.to_thread(self._publish, job_id)
                del ledger.steps[episode.key]
                return
        except OSError as error:
            failure = Failure(self._disk_failed(run_id, error))
        except Exception as error:  # its journal cannot be read back or scored; calls in flight must survive that
            failure = Failure(f"{type(error).__name__}: {error}")
        ledger.causes[episode.key] = " ".join(failure.cause.split())
        if failure.fleet_lost:
            self.stop(failure.cause)
        elif not self.gates[run_id].stopped:
            _log.warning("%s is left unfinished: %s", episode.key, ledger.causes[episode.key])

    def _mesh_bytes(self, job: tuple[int, Episode]) -> int:
        scene = self.ledgers[job[0]].plan.scenes.get(job[1].scene_id)
        return scene.mesh_bytes if scene else 0

    def _job(self, job_id: int) -> Job:
        run_id, episode = self.jobs[job_id]
        plan = self.ledgers[run_id].plan
        path = journal.journal_path(plan.output, episode)
        return plan.job(job_id, run_id, episode, path.read_bytes() if path.exists() else b"")

    def _publish(self, job_id: int) -> Outcome:
        run_id, episode = self.jobs[job_id]
        output = self.ledgers[run_id].plan.output
        path = journal.journal_path(output, episode)
        log, _ = journal.read(path)
        if log is None:
            raise FileNotFoundError(f"{path} was removed")
        return write_rollout(output, log)

    def _disk_failed(self, run_id: int, error: OSError) -> str:
        cause = f"cannot write to {self.ledgers[run_id].plan.output}: {error.strerror or error}"
        self.gates[run_id].stop(cause)
        return cause
