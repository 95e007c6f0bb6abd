import asyncio

import pytest

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.gate import Ask
from clawfleet.engine.vlm.messages import Occasion, Reply
from clawfleet.runs.gate import RunGate
from tests.engine.vlm.loopback import FIELDS, QUESTION

ASK = Ask.of(QUESTION, Occasion())


async def full_gate():
    """One request may be in flight, and one is."""
    gate = RunGate(ModelConfig(**FIELDS, max_in_flight=1))
    await gate.acquire(ASK)
    return gate


async def queue_up(gate, count):
    tasks = [asyncio.create_task(gate.acquire(ASK)) for _ in range(count)]
    await asyncio.sleep(0)
    return tasks


async def test_permits_go_in_order_and_skip_the_cancelled():
    gate = await full_gate()
    cancelled, second, third = await queue_up(gate, 3)
    cancelled.cancel()
    gate.settle(ASK, None)
    await second
    assert not third.done() and gate.held == 1
    gate.settle(ASK, Reply(text=""))
    await third


@pytest.mark.parametrize("kind", ["auth", "quota", "config"])
async def test_a_fatal_fault_turns_away_the_waiting_and_the_later(kind):
    gate = await full_gate()
    (waiting,) = await queue_up(gate, 1)
    gate.settle(ASK, Fault(kind, "the cause"))
    for permit in (waiting, gate.acquire(ASK)):
        with pytest.raises(Fault, match="the cause") as caught:
            await permit
        assert caught.value.kind == "stopped"


async def test_one_unservable_request_stops_nobody_else():
    gate = await full_gate()
    gate.settle(ASK, Fault("request", "too long"))
    await gate.acquire(ASK)
    assert gate.stopped is None
