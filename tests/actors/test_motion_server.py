"""The server's own logic, on the bundled model, without Ray around it."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from clawfleet.actors import motion_server
from clawfleet.actors.motion_server import MotionServer
from clawfleet.engine.agent import actions
from clawfleet.engine.motion.manifest import BUNDLED, load_manifest
from clawfleet.engine.ports import ActorLost, ChunkRequest, EpisodeError, MotionSetup
from clawfleet.engine.tasks.split import builtin_episodes


@pytest.fixture
async def server():
    server = MotionServer(max_batch=4)
    await server.load(MotionSetup(manifest=load_manifest(BUNDLED), precision="float32", device="cpu", threads=1))
    return server


@pytest.fixture
async def requests(server):
    state, _ = await server.begin(builtin_episodes()[0])
    moves = [actions.walk("fast"), actions.turn(30), actions.sit(0.4)] * 2
    return [ChunkRequest(seed=0, episode_key=str(i), step=0, action=a, state=state) for i, a in enumerate(moves)]


async def test_a_lone_call_goes_at_once_and_waiting_ones_go_together_with_the_same_bits(server, requests):
    alone = [(await server.generate(request))[0] for request in requests]
    together, services = zip(*await asyncio.gather(*map(server.generate, requests)), strict=True)
    assert [service.batch for service in services] == [chunk.batch_size for chunk in together]
    assert [chunk.batch_size for chunk in alone] == [1] * 6
    assert sorted(chunk.batch_size for chunk in together) == [2, 2, 4, 4, 4, 4]
    for one, other in zip(alone, together, strict=True):
        np.testing.assert_array_equal(one.xb_world_75, other.xb_world_75)


async def test_a_nan_a_bad_skill_and_a_cancelled_call_harm_no_other_row(server, requests):
    good = requests[0]
    expected, _ = await server.generate(good)
    poisoned = replace(good, state=replace(good.state, history=good.state.history * np.nan))
    unknown = replace(good, action=replace(good.action, skill="fly"))
    tasks = [asyncio.create_task(server.generate(request)) for request in (poisoned, good, unknown, good)]
    await asyncio.sleep(0)
    tasks[1].cancel()
    nan, _, refused, (chunk, _) = await asyncio.gather(*tasks, return_exceptions=True)
    assert isinstance(nan, EpisodeError) and "not finite" in str(nan)
    assert isinstance(refused, EpisodeError) and "fly" in str(refused)
    np.testing.assert_array_equal(chunk.xb_world_75, expected.xb_world_75)


async def test_a_batch_that_runs_out_of_memory_is_split_and_gives_the_same_chunks(server, requests, monkeypatch):
    expected = [chunk for chunk, _ in await asyncio.gather(*map(server.generate, requests))]
    generate = server._generator.generate

    def with_room_for_one(batch):
        if len(batch) > 1:
            raise MemoryError
        return generate(batch)

    monkeypatch.setattr(server._generator, "generate", with_room_for_one)
    for one, (other, _) in zip(expected, await asyncio.gather(*map(server.generate, requests)), strict=True):
        assert one.batch_size > other.batch_size == 1
        np.testing.assert_array_equal(one.xb_world_75, other.xb_world_75)


def sticky_error(batch):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def only_nan(batch):
    return [EpisodeError("the motion is not finite")] * len(batch)


@pytest.mark.parametrize("fault", [sticky_error, only_nan])
@pytest.mark.parametrize("earlier_calls", [0, 1])
async def test_a_server_that_fails_every_call_blames_no_episode(server, requests, monkeypatch, fault, earlier_calls):
    await asyncio.gather(*map(server.generate, requests[:earlier_calls]))
    monkeypatch.setattr(server._generator, "generate", fault)
    answers = await asyncio.gather(*map(server.generate, requests), return_exceptions=True)
    assert [type(answer) for answer in answers] == [ActorLost] * len(requests)
    monkeypatch.undo()
    with pytest.raises(ActorLost):  # it is never trusted again
        await server.generate(requests[0])


async def test_a_fault_that_passes_costs_nothing(server, requests, monkeypatch):
    expected, _ = await server.generate(requests[0])

    def fail_once(batch):
        monkeypatch.undo()
        raise MemoryError

    monkeypatch.setattr(server._generator, "generate", fail_once)
    chunk, _ = await server.generate(requests[0])
    np.testing.assert_array_equal(chunk.xb_world_75, expected.xb_world_75)


async def test_the_limit_on_batches_can_be_raised(server, requests):
    await server.limit_batches(6)
    assert {chunk.batch_size for chunk, _ in await asyncio.gather(*map(server.generate, requests))} == {6}


async def test_weights_reach_a_node_that_lacks_them_once(tmp_path, monkeypatch):
    monkeypatch.setattr(motion_server, "scratch_folder", lambda: tmp_path)
    monkeypatch.setattr(motion_server, "_BLOCK_BYTES", 50_000)
    sent = []

    async def run_on_node(function, first, *rest):
        if function is motion_server._write_block:
            sent.append(len(rest[-1]))
            return function(first, *rest)
        return function(tmp_path / "absent" / first.name, *rest)

    ours = load_manifest(BUNDLED)
    for _ in range(2):
        theirs = await motion_server.copy_weights(ours, run_on_node)
        for mine, copy in [(ours.base_path, theirs.base_path), (ours.skill("sit").path, theirs.skill("sit").path)]:
            assert copy.parent == tmp_path and copy.read_bytes() == mine.read_bytes()
        assert sum(sent) == sum(path.stat().st_size for path in tmp_path.iterdir())
