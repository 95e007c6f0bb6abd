"""Plays jobs side by side on one event loop: gives each its agent and recorder, and says how it ended."""

import asyncio
import random
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from clawfleet.engine.agent.custom import CustomAgent
from clawfleet.engine.agent.decision import Agent, Model
from clawfleet.engine.agent.oracle import OracleAgent
from clawfleet.engine.agent.random_agent import RandomAgent
from clawfleet.engine.episode import play
from clawfleet.engine.job import Failure, Job, Rules
from clawfleet.engine.ports import ActorLost, Desk, EpisodeError, Motion, Worlds
from clawfleet.engine.recorder import Recorder
from clawfleet.engine.records import Log
from clawfleet.engine.stopwatch import Stopwatch
from clawfleet.engine.store.journal import decode
from clawfleet.engine.tasks.episode import CATEGORIES
from clawfleet.engine.vlm.checks import CheckedClient
from clawfleet.engine.vlm.client import Client
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.gate import Ask, Gate
from clawfleet.engine.vlm.messages import Image, Reply, Request
from clawfleet.errors import InputError

Protocol = Callable[[Recorder, Log | None, Stopwatch], Awaitable[None]]


class Player:
    def __init__(self, desk: Desk, connect: Callable[[Rules, Gate], Any] | None = None) -> None:
        """`connect` makes what stands in for a run's model `Client`, in a benchmark."""
        self.waiting: Counter[str] = Counter()  # episodes, by what they wait on
        self._desk, self._connect = desk, connect
        self._clients: dict[int, CheckedClient] = {}

    async def play(self, job: Job, motion: Motion, worlds: Worlds) -> Failure | None:
        """None means that the journal now holds the whole episode."""

        async def episode(recorder: Recorder, past: Log | None, stopwatch: Stopwatch) -> None:
            try:
                agent, watch = make_agent(job, recorder, split=True), stopwatch.watch
                await play(job, past, agent, watch(motion, "motion"), watch(worlds, "world"), recorder)
            finally:
                await worlds.close(job.job_id)

        return await self.attempt(job, episode)

    async def attempt(self, job: Job, protocol: Protocol) -> Failure | None:
        """Gives a task's protocol its model and journal, and turns whatever goes wrong into a failure."""
        stopwatch = Stopwatch(job.job_id, self.waiting, self._desk.note)
        try:
            try:
                past, _ = await asyncio.to_thread(decode, job.journal)
                client = self._client(job.rules)
                endpoint = client and stopwatch.watch(client, "model")
                recorder = Recorder(job, stopwatch.watch(self._desk, "journal"), endpoint, past, self._desk.drifted)
                if not (past and past.finished):  # an actor may have died just after its last record
                    await protocol(recorder, past, stopwatch)
            finally:
                stopwatch.stop()
        except ActorLost as error:
            return Failure(str(error), lost=error.role)
        except (Fault, EpisodeError, InputError) as error:
            return Failure(str(error))
        except Exception as error:  # a bug that one episode met must not cost the others their paid calls
            place = traceback.extract_tb(error.__traceback__)[-1]
            return Failure(f"{type(error).__name__} in {place.name}, line {place.lineno}: {error}")
        return None

    async def close(self) -> None:
        for client in self._clients.values():
            await client.close()

    def _client(self, rules: Rules) -> CheckedClient | None:
        if rules.model and rules.run_id not in self._clients:
            gate, relay = _RunGate(self._desk, rules.run_id), partial(self._desk.relay, rules.run_id)
            client = self._connect(rules, gate) if self._connect else Client(rules.model, gate, relay)
            sample = partial(_first_request, rules) if rules.agent == "planner" else None
            self._clients[rules.run_id] = CheckedClient(client, rules.model, gate, sample, rules.caching)
        return self._clients.get(rules.run_id)


def make_agent(job: Job, model: Model, split: bool = False) -> Agent:
    rules, category = job.rules, job.episode.object_category
    if rules.custom:
        seed = random.Random(f"{rules.seed}/{job.episode.key}").getrandbits(32)
        return CustomAgent(rules.custom, model, rules.goal(category), seed, rules.declared)
    if rules.model:
        return rules.planner(model, category, split)
    if rules.agent == "oracle":
        return OracleAgent(job.episode)
    return RandomAgent(rules.seed, job.episode.key, rules.declared)


def _first_request(rules: Rules, number: int, image: Image) -> Request:
    """The planner's at the start of an episode, with each category in turn."""
    return rules.planner(cast(Model, None), CATEGORIES[number % len(CATEGORIES)], True).planner_request([image])


@dataclass
class _RunGate:
    desk: Desk
    run_id: int

    async def acquire(self, ask: Ask) -> int | Reply:
        return await self.desk.acquire(self.run_id, ask)

    def settle(self, ask: Ask, outcome: Reply | Fault | None) -> None:
        self.desk.settle(self.run_id, ask, outcome)

    async def keep(self, ask: Ask, reply: Reply) -> Reply:
        return await self.desk.keep(self.run_id, ask, reply)

    def stop(self, cause: str) -> None:
        self.desk.stop_model(self.run_id, cause)
