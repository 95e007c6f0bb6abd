"""An episode's line to the driver: every answer is journalled before the agent sees it, and none is asked for twice."""

import asyncio
import hashlib
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from clawfleet.engine.agent.attempts import prompt_of
from clawfleet.engine.agent.decision import Stage
from clawfleet.engine.job import Job
from clawfleet.engine.ports import Desk, Endpoint, EpisodeError
from clawfleet.engine.records import Call, Log, Record, Step
from clawfleet.engine.store.journal import encode
from clawfleet.engine.vlm.messages import Occasion, Reply, Request


class Recorder:
    """Both the episode's `Journal` and its agent's `Model`."""

    def __init__(
        self, job: Job, desk: Desk, endpoint: Endpoint | None, past: Log | None, on_drift: Callable[[int, float], None]
    ) -> None:
        self.drifted: Callable[[float], None] = partial(on_drift, job.job_id)
        self._job = job
        self._desk = desk
        self._endpoint = endpoint
        self._answered = deque(past.calls if past else ())
        self._step = len(past.steps) if past else 0
        self._attempts = Counter(call.stage for call in self._answered if call.step == self._step)

    async def append(self, record: Record) -> None:
        ends_step = isinstance(record, Step)
        if not isinstance(record, Step):
            record = replace(record, settings_digest=self._job.settings_digest)
        # Encoding takes under a millisecond and mostly holds the GIL, so a thread would only add to its cost.
        await self._desk.store(self._job.job_id, encode(record, self._job.rules.thumbnails), ends_step)
        if ends_step:
            self._step += 1
            self._attempts.clear()

    async def ask(self, stage: Stage, request: Request) -> Reply:
        prompt = prompt_of(request)
        digest = hashlib.sha256(prompt.encode(errors="backslashreplace")).hexdigest()
        if self._answered:
            call = self._answered.popleft()
            if call.prompt_sha256 != digest:
                raise EpisodeError(f"step {call.step}: the {stage} prompt is not the one that the journal answers")
            return call.reply
        if self._endpoint is None:
            raise EpisodeError("the agent asked a question, but the run has no model; give --model-config")
        occasion = Occasion(episode=self._job.episode.key, step=self._step, stage=stage, attempt=self._attempts[stage])
        call = Call(
            reply=await self._endpoint.ask(request, occasion),
            step=self._step,
            stage=stage,
            attempt=occasion.attempt,
            prompt_chars=len(prompt),
            prompt_sha256=digest,
        )
        self._attempts[stage] += 1
        await self.append(call)
        return call.reply

    async def pause(self, seconds: float) -> None:
        if not self._answered:
            await asyncio.sleep(seconds)
