"""The driver's link to a host, over a real socket but without Ray."""

import asyncio
import random
from itertools import chain
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.exceptions import RayActorError

from clawfleet.actors import host_link
from clawfleet.actors.host_link import DriverCall, JobEnded, Outbox
from clawfleet.actors.rpc import HOST
from clawfleet.engine.ports import JobFailure


@pytest.fixture
def folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("s")
    monkeypatch.setattr(host_link, "scratch_folder", lambda: folder)
    return folder


@pytest.mark.parametrize("seed", range(3))
async def test_messages_of_any_size_arrive_once_and_in_order_both_ways(folder, seed):
    rng, there, back, echoed = random.Random(seed), Outbox(), Outbox(), asyncio.Queue()
    sent = [rng.randbytes(rng.choice([0, 9, 70_000, 900_000])) for _ in range(40)]
    with host_link.listen(folder) as listener:
        far = host_link.exchange(host_link.connect(listener.getsockname()), back, back.put, lambda: rng.random() / 500)
        near = host_link.exchange(await host_link.accept(listener), there, echoed.put_nowait)
    far, near = asyncio.create_task(far), asyncio.create_task(near)
    for message in sent:
        there.put(message)
        await asyncio.sleep(rng.choice([0, 0.001]))
    assert [await echoed.get() for _ in sent] == sent and echoed.empty()
    near.cancel()
    assert await far is None and list(folder.iterdir()) == []


class ScriptedHost:
    """On its first job it takes a permit and stores a record. It then ends as `ending` says."""

    def __init__(self, ending):
        self.serve, self.run_jobs = SimpleNamespace(remote=self._serve), SimpleNamespace(remote=self._begin)
        self.ending, self.outbox, self.answers = ending, Outbox(), asyncio.Queue()

    async def _serve(self, path):
        self.talking = asyncio.create_task(
            host_link.exchange(host_link.connect(path), self.outbox, self.answers.put_nowait)
        )
        for _ in range(2):
            await self.answers.get()
        if self.ending == "its child holds the socket":
            raise RayActorError
        if self.ending == "the socket closes":
            self.talking.cancel()
        else:
            self.outbox.put(JobEnded(7, JobFailure("gave up")))
        await asyncio.Future()

    async def _begin(self, orders):
        self.outbox.put(DriverCall("acquire", (0, SimpleNamespace(request_id="r")), 0))
        self.outbox.put(DriverCall("store", (orders[0].job.job_id, b"record", False), 1))


@pytest.mark.parametrize("ending", ["its child holds the socket", "the socket closes", "the episode ends"])
async def test_a_job_always_ends_and_a_lost_hosts_permits_are_returned(folder, ending):
    stored, settled, host = [], [], ScriptedHost(ending)

    async def acquire(run_id, ask):
        return 0

    async def store(*record):
        stored.append(record)

    driver = SimpleNamespace(acquire=acquire, store=store, settle=lambda run_id, ask, outcome: settled.append(outcome))
    link = host_link.HostLink(host, driver, None)
    failure = await link.submit(SimpleNamespace(job=SimpleNamespace(job_id=7)))
    lost = ending != "the episode ends"
    assert failure == (JobFailure("the episode host died", lost=HOST) if lost else JobFailure("gave up"))
    assert stored == [(7, b"record", False)] and settled == [None] * lost
    await link.close()
    await asyncio.wait([host.talking])
    assert list(folder.iterdir()) == []


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from(["put", "put_deferred", "turn"]), max_size=30))
def test_every_message_leaves_once_and_in_order_and_a_deferred_one_causes_no_send(moves):
    async def run():
        outbox, sent, batches = Outbox(), [], []

        async def send():
            while True:
                batches.append(await outbox.drain())

        sending = asyncio.create_task(send())
        for index, move in enumerate([*moves, "turn", "turn", "turn", "put", "turn", "turn", "turn"]):
            if index == len(moves) + 3:
                assert {number for number in sent if moves[number] == "put"} <= set(chain(*batches))
                assert all(any(moves[number] == "put" for number in batch) for batch in batches)
            if move == "turn":
                await asyncio.sleep(0)
            else:
                getattr(outbox, move)(index)
                sent.append(index)
        assert list(chain(*batches)) == sent
        sending.cancel()

    asyncio.run(run())
