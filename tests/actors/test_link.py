"""The driver's link to a host, over a real socket but without Ray."""

import asyncio
import random
from types import SimpleNamespace

import pytest
from ray.exceptions import RayActorError

from clawfleet.actors import host_link
from clawfleet.actors.host_link import Acquire, JobEnded, Outbox, StoreRecord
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
        self.outbox.put(Acquire(0, 0, SimpleNamespace(request_id="r")))
        self.outbox.put(StoreRecord(1, orders[0].job.job_id, b"record", False))


@pytest.mark.parametrize("ending", ["its child holds the socket", "the socket closes", "the episode ends"])
async def test_a_job_always_ends_and_a_lost_hosts_permits_are_returned(folder, ending):
    stored, settled, host = [], [], ScriptedHost(ending)

    async def acquire(run_id, ask):
        return 0

    async def store(*record):
        stored.append(record)

    desk = SimpleNamespace(acquire=acquire, store=store, settle=lambda run_id, ask, outcome: settled.append(outcome))
    line = host_link.HostLink(host, desk, None)
    failure = await line.submit(SimpleNamespace(job=SimpleNamespace(job_id=7)))
    lost = ending != "the episode ends"
    assert failure == (JobFailure("the episode host died", lost=HOST) if lost else JobFailure("gave up"))
    assert stored == [(7, b"record", False)] and settled == [None] * lost
    await line.close()
    await asyncio.wait([host.talking])
    assert list(folder.iterdir()) == []
