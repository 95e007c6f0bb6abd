"""Serves a user's local policy: it is loaded once, in the driver, and decides for many episodes in each call."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from clawfleet.driver.remote import AgentController
from clawfleet.driver.run_state import RunState
from clawfleet.engine.agent.custom import EpisodeBrief
from clawfleet.engine.agent.decision import Decision
from clawfleet.engine.agent.interface import Choice, Observation, allow_declared_actions
from clawfleet.engine.agent.loading import AgentSource
from clawfleet.engine.ports import DriverClient, EpisodeError, JobResult
from clawfleet.engine.runner import Job
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.engine.world.interface import View
from clawfleet.errors import InputError
from clawfleet.utils.printing import capture_prints

_MAX_BATCH = 64


class _Waiting(NamedTuple):
    observation: Observation
    brief: EpisodeBrief
    decision: asyncio.Future[Decision]


class PolicyController(AgentController):
    """Each batch holds the observations that arrived while the one before it was being decided."""

    def __init__(self, source: AgentSource, log: Callable[[str], None]) -> None:
        assert source.policy is not None
        self._source, self._policy, self._log = source, source.policy, log
        self._max_batch = getattr(self._policy, "max_batch", _MAX_BATCH)
        if type(self._max_batch) is not int or self._max_batch < 1:
            raise InputError(
                f"agent {source.name}: max_batch: expected a positive whole number, found {self._max_batch!r}"
            )
        self._briefs: dict[int, EpisodeBrief] = {}  # by live job
        self._queue: deque[_Waiting] = deque()
        self._arrived = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "policy")
        self._serving: asyncio.Task[None] | None = None

    async def start(self, driver: DriverClient) -> None:
        self._serving = asyncio.create_task(self._serve())

    async def run_job(self, job: Job, run_on_fleet: Callable[[Job], Awaitable[JobResult]]) -> JobResult:
        brief = job.input.brief(job.episode)
        self._briefs[job.job_id] = replace(brief, key=f"{job.run_id}/{brief.key}")  # a sweep's runs share the policy
        try:
            return await run_on_fleet(job)
        finally:
            del self._briefs[job.job_id]

    async def decide(self, job_id: int, step: int, view: View) -> Decision:
        brief, decision = self._briefs[job_id], asyncio.get_running_loop().create_future()
        self._queue.append(_Waiting(brief.observation(step, view, _no_model), brief, decision))
        self._arrived.set()
        return await decision

    async def close(self) -> None:
        if self._serving:
            self._serving.cancel()
            await asyncio.gather(self._serving, return_exceptions=True)
        self._thread.shutdown(wait=False)

    async def _serve(self) -> None:
        loop = asyncio.get_running_loop()
        while await self._arrived.wait():
            taken = [self._queue.popleft() for _ in range(min(len(self._queue), self._max_batch))]
            if not self._queue:
                self._arrived.clear()
            if batch := [each for each in taken if not each.decision.cancelled()]:
                for each, outcome in zip(
                    batch, await loop.run_in_executor(self._thread, self._act, batch), strict=True
                ):
                    if each.decision.cancelled():
                        continue
                    if isinstance(outcome, Decision):
                        each.decision.set_result(outcome)
                    else:
                        each.decision.set_exception(outcome)

    def _act(self, batch: list[_Waiting]) -> list[Decision | EpisodeError]:
        """If a batch fails, its observations are not tried again one by one, since a policy may keep state."""
        try:
            with allow_declared_actions(batch[0].brief.declared), capture_prints(self._log, self._source.echo):
                choices = list(self._policy.act_batch([each.observation for each in batch]))
                if len(choices) == len(batch) and all(isinstance(choice, Choice) for choice in choices):
                    return [each.brief.decision(choice, []) for each, choice in zip(batch, choices, strict=True)]
            cause = f"act_batch returned {choices!r:.80}, not {len(batch)} of clawfleet.Choice"
        except BaseException as error:  # anything that escaped would leave every episode waiting
            cause = self._source.explain(error)
        return [EpisodeError(f"agent {self._source.name}, step {each.observation.step}: {cause}") for each in batch]


def _no_model(*parts: str | bytes) -> Awaitable[str]:
    raise RuntimeError("a policy cannot ask a model; an agent with `async def act` can")


def open_policy(state: RunState, opened: dict[int, PolicyController]) -> PolicyController | None:
    """The run's controller, if its agent is a policy. `opened` holds those of the launch's earlier runs."""
    task = state.task
    if not (isinstance(task, HumanClawTask) and (source := task.custom) and state.steps):
        return None
    with allow_declared_actions(task.declared):
        policy = source.policy
    if policy is None:
        if not task.config.serial:
            source.prepare_for_hosts()
        return None
    if task.model:
        raise InputError(
            f"agent {source.name}: a policy asks no model; leave it out, or in a sweep list the policy in `models`"
        )
    if id(policy) not in opened:
        opened[id(policy)] = PolicyController(source, partial(state.log, "policy"))
    return opened[id(policy)]
