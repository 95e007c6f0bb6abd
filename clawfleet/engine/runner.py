"""Runs the jobs of any task concurrently on one event loop, each with its model client and journal."""

import asyncio
import hashlib
import traceback
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

from clawfleet.engine.agent.decision import Decision, EpisodeAgent, EpisodeModel, RequestStage
from clawfleet.engine.ports import (
    ActorLost,
    DriverClient,
    EpisodeError,
    JobFailure,
    JobResult,
    JobSuccess,
    JournalPort,
    MotionPort,
    ReplayDiverged,
    SimulatorPort,
)
from clawfleet.engine.records import Call, EpisodeLog, Record, Step
from clawfleet.engine.store.journal import decode, decode_calls, encode
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.vlm.checks import CheckedClient
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.credentials import AccessToken
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Image, Reply, Request, RequestContext, RequestInfo, prompt_of
from clawfleet.engine.vlm.retry import PermitSource, RetryingClient
from clawfleet.engine.world.interface import View
from clawfleet.errors import InputError
from clawfleet.utils.timing import Stopwatch


@dataclass(frozen=True, kw_only=True)
class EpisodeContext:
    """What a task's `run_episode` may call. It has `motion` and `simulator` only if its resources ask for them."""

    model: EpisodeModel
    journal: JournalPort
    motion: MotionPort
    simulator: SimulatorPort
    calls: Sequence[Call] = ()  # the model calls in the journal, those of this attempt included
    past: EpisodeLog | None = None  # the steps of earlier attempts, for a task that appends `Start` and `Step` records
    remote_agent: EpisodeAgent | None = None  # for a `remote` job


@dataclass(frozen=True, kw_only=True)
class Job:
    """The fleet's unit of work: one episode of one run."""

    job_id: int
    run_id: int
    episode: Episode
    run_episode: Callable[["Job", EpisodeContext], Awaitable[Any]]
    input: Any  # from the task's `episode_input`
    journal: bytes  # the records so far; empty for a new episode
    model: ModelConfig | None
    caching: bool = False  # whether the run has a response cache
    sample_request: Callable[[int, Image], Request] | None = None  # makes typical requests, for the set-up checks
    thumbnails: bool = True  # whether the journal keeps them
    settings_digest: str | None = None  # written to the journal, to match it to its run
    remote: bool = False  # whether the driver is asked for each decision


class RemoteAgent:
    """Hands each view to the driver, and awaits the decision of an agent that lives there or beyond."""

    def __init__(self, driver: DriverClient, job_id: int) -> None:
        self._driver, self._job_id, self._steps = driver, job_id, count()

    async def decide(self, view: View) -> Decision:
        return await self._driver.decide(self._job_id, next(self._steps), view)


class EpisodeRunner:
    def __init__(self, driver: DriverClient, connect: Callable[[Job, PermitSource], Any] | None = None) -> None:
        """A benchmark gives `connect` to replace each run's model client with a stand-in."""
        self.waiting: Counter[str] = Counter()  # live episodes, by what they are waiting for
        self._driver, self._connect = driver, connect
        self._clients: dict[int, CheckedClient] = {}  # by run

    async def run(self, job: Job, motion: MotionPort | None, simulator: SimulatorPort | None) -> JobResult:
        """Calls the task's `run_episode`. Whatever goes wrong in it becomes a `JobFailure`."""
        stopwatch = Stopwatch(job.job_id, self.waiting, self._driver.note)
        try:
            try:
                past, calls = await asyncio.to_thread(_read_journal, job.journal)
                recorder = Recorder(job, self._driver, self._client(job), stopwatch, past, calls)
                context = EpisodeContext(
                    model=recorder,
                    journal=recorder,
                    motion=stopwatch.watch(motion, "motion"),
                    simulator=stopwatch.watch(simulator, "world"),
                    calls=recorder.calls,
                    past=past,
                    remote_agent=RemoteAgent(stopwatch.watch(self._driver, "model"), job.job_id)
                    if job.remote
                    else None,
                )
                return JobSuccess(await job.run_episode(job, context))
            finally:
                if simulator:
                    await simulator.close(job.job_id)
                stopwatch.stop()
        except ActorLost as error:
            return JobFailure(str(error), lost=error.role)
        except (Fault, EpisodeError, InputError) as error:
            return JobFailure(str(error), diverged=isinstance(error, ReplayDiverged))
        except Exception as error:  # a bug in one episode must not cost the others their paid calls
            frame = traceback.extract_tb(error.__traceback__)[-1]
            return JobFailure(f"{type(error).__name__} in {frame.name}, line {frame.lineno}: {error}")

    async def close(self) -> None:
        for client in self._clients.values():
            await client.close()

    def _client(self, job: Job) -> CheckedClient | None:
        if job.model and job.run_id not in self._clients:
            permits, relay = RunPermits(self._driver, job.run_id), partial(self._driver.relay, job.run_id)
            client = (
                self._connect(job, permits)
                if self._connect
                else RetryingClient(job.model, permits, relay, permits.token)
            )
            self._clients[job.run_id] = CheckedClient(client, job.model, permits, job.sample_request, job.caching)
        return self._clients.get(job.run_id)


def _read_journal(data: bytes) -> tuple[EpisodeLog | None, list[Call]]:
    log, _ = decode(data)
    return log, log.calls if log else decode_calls(data)


class Recorder:
    """An episode's journal and model. Each reply is on disk before the episode sees it, and none is paid for twice."""

    def __init__(
        self,
        job: Job,
        driver: DriverClient,
        model: CheckedClient | None,
        stopwatch: Stopwatch,
        past: EpisodeLog | None,
        calls: Sequence[Call],
    ) -> None:
        self.drifted: Callable[[float], None] = partial(driver.drifted, job.job_id)
        self.printed: Callable[[str], None] = partial(driver.log, job.job_id)
        self.calls = list(calls)
        self._job = job
        self._driver: DriverClient = stopwatch.watch(driver, "journal")
        self._model: CheckedClient | None = model and stopwatch.watch(model, "model")
        self._to_replay = deque(calls)
        self._replayed_step: int | None = None
        self._step = len(past.steps) if past else 0
        self._steps_counted = calls[-1].step if calls else 0  # by the driver, before this attempt
        self._attempts: Counter[str] = Counter()  # in this step, by stage

    async def append(self, record: Record) -> None:
        ends_step = isinstance(record, Step)
        if not isinstance(record, Step):
            record = replace(record, settings_digest=self._job.settings_digest)
        # Encoding takes under a millisecond and mostly holds the GIL, so a thread would only add to its cost.
        await self._driver.store(self._job.job_id, encode(record, self._job.thumbnails), ends_step)
        if ends_step:
            self._next_step()

    async def end_step(self) -> None:
        if self._step >= self._steps_counted:
            await self._driver.store(self._job.job_id, b"", True)
        self._next_step()

    def replaying(self, step: int | None) -> None:
        self._replayed_step = step

    async def ask(self, stage: RequestStage, request: Request) -> Reply:
        prompt = prompt_of(request)
        digest = hashlib.sha256(prompt.encode(errors="backslashreplace")).hexdigest()
        if self._to_replay or self._replayed_step is not None:
            step = self._step if self._replayed_step is None else self._replayed_step
            if not self._to_replay or self._to_replay[0].step != step:  # its reply would be about another image
                raise ReplayDiverged(f"step {step}: the agent no longer asks as often as the journal says")
            call = self._to_replay.popleft()
            if call.prompt_sha256 != digest:
                raise ReplayDiverged(f"step {call.step}: the {stage} prompt is not the one that the journal answers")
            self._attempts[stage] += call.step == self._step
            return call.reply
        if self._model is None:
            raise EpisodeError("the agent asked a question, but the run has no model; give --model-config")
        attempt = self._attempts[stage]
        context = RequestContext(episode=self._job.episode.key, step=self._step, stage=stage, attempt=attempt)
        call = Call(
            reply=await self._model.ask(request, context),
            step=self._step,
            stage=stage,
            attempt=attempt,
            prompt_chars=len(prompt),
            prompt_sha256=digest,
        )
        self._attempts[stage] += 1
        await self.append(call)
        self.calls.append(call)
        return call.reply

    async def pause(self, seconds: float) -> None:
        """Waits between two attempts, unless the next reply is in the journal."""
        if not self._to_replay:
            await asyncio.sleep(seconds)

    def _next_step(self) -> None:
        self._step += 1
        self._attempts.clear()


@dataclass
class RunPermits:
    """The driver's admission controller for one run, as a model client uses it."""

    driver: DriverClient
    run_id: int

    async def acquire(self, info: RequestInfo) -> int | Reply:
        return await self.driver.acquire(self.run_id, info)

    def settle(self, info: RequestInfo, outcome: Reply | Fault | None) -> None:
        self.driver.settle(self.run_id, info, outcome)

    async def keep(self, info: RequestInfo, reply: Reply) -> Reply:
        return await self.driver.keep(self.run_id, info, reply)

    async def token(self, rejected: int | None) -> AccessToken:
        return await self.driver.token(self.run_id, rejected)

    def stop(self, cause: str) -> None:
        self.driver.stop_model(self.run_id, cause)
