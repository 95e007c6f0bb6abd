"""Batches of calls, sent to the actors' own methods without Ray in between."""

import asyncio
import pickle
import random

import numpy as np
import pytest

from clawfleet.actors.rpc import RpcBatcher
from clawfleet.actors.simulator import SimulatorActor
from clawfleet.engine.ports import ActorLost, EpisodeError
from clawfleet.engine.simulator import WorldSimulator
from clawfleet.engine.tasks.split import builtin_episodes
from clawfleet.utils.timing import ServiceTime, collect_services


class Doubler:
    """Each call is said to take a second."""

    def __init__(self):
        self.batches, self.in_flight, self.most = [], 0, 0

    async def serve(self, batch):
        self.batches.append(numbers := pickle.loads(batch))
        self.in_flight += 1
        self.most = max(self.most, self.in_flight)
        for _ in range(9):
            await asyncio.sleep(0)
        self.in_flight -= 1
        return pickle.dumps([(2 * n, ServiceTime(0, 1)) if n % 7 else EpisodeError(n) for n in numbers])


@pytest.mark.parametrize("seed", range(20))
async def test_calls_leave_once_in_order_and_within_the_limits_and_each_gets_its_own_answer(seed):
    rng, actor, calls = random.Random(seed), Doubler(), []
    max_in_flight, seconds = rng.randint(1, 3), rng.randint(2, 5)
    batcher = RpcBatcher(actor.serve, "doubler", max_in_flight, seconds)
    for number in range(50):
        calls.append(asyncio.create_task(batcher.call(number)))
        if rng.random() < 0.5:
            await asyncio.sleep(0)
    await asyncio.sleep(0)
    calls[-1].cancel()
    *answers, _ = await asyncio.gather(*calls, return_exceptions=True)
    assert [a if n % 7 else a.args for n, a in enumerate(answers)] == [2 * n if n % 7 else (n,) for n in range(49)]
    assert await batcher.call(50) == 100
    assert [number for batch in actor.batches for number in batch] == list(range(51))
    assert (actor.most, max(map(len, actor.batches))) == (max_in_flight, seconds)


async def test_calls_gather_while_a_paced_batcher_pauses_and_the_first_does_not_wait():
    actor = Doubler()
    batcher = RpcBatcher(actor.serve, "doubler")
    batcher.pace_s = lambda: 0.3
    assert await batcher.call(1) == 2
    second = asyncio.create_task(batcher.call(2))
    for _ in range(9):
        await asyncio.sleep(0)
    assert await asyncio.gather(second, batcher.call(3)) == [4, 6] and actor.batches == [[1], [2, 3]]


async def test_a_lost_actor_fails_every_call_that_waits_for_it():
    async def dead(batch):
        raise ActorLost("actor")

    batcher = RpcBatcher(dead, "actor", 1, 1)
    errors = await asyncio.gather(*map(batcher.call, range(4)), return_exceptions=True)
    assert [type(error) for error in errors] == [ActorLost] * 4


async def test_a_call_that_raises_in_a_simulator_harms_no_other_in_its_batch():
    actor, sent = SimulatorActor(), []
    actor._simulator = WorldSimulator()

    async def serve(batch):
        sent.append(batch)
        return actor.serve(batch)

    batcher = RpcBatcher(serve, "simulator")
    calls = ("step", 9, None, False), ("open", 0, builtin_episodes()[0], np.zeros(75, np.float32), False), ("close", 0)
    with collect_services() as services:
        error, spawn, _ = await asyncio.gather(*map(batcher.call, calls), return_exceptions=True)
    assert isinstance(error, EpisodeError) and "the simulator raised KeyError" in str(error)
    assert spawn.view.png and len(sent) == 1 and len(services) == 2
