import asyncio
from dataclasses import replace
from types import SimpleNamespace

import clawfleet
from clawfleet.driver import nodes
from clawfleet.driver.schedule import FleetSizer
from clawfleet.engine.ports import SimulatorCheck
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.schedulers.sizing import HABITAT_PROCESS_BYTES, FleetDemand, Gpu, Machine, size_fleet
from tests.driver.support import model_file

GB = 10**9
DEMAND = FleetDemand(episodes=1218, width=512, motion_on_gpu=True, mesh_bytes=[128 * 10**6] * 41, concurrency=1218)


def slots_on(free_bytes, readings, max_per_simulator=None):
    async def read():
        return readings.pop(0)

    machine = Machine(cpus=16, free_bytes=free_bytes)
    sizes = size_fleet(machine, DEMAND)
    assert sizes.simulators == 16
    return nodes.SlotLimit(machine, DEMAND, sizes, read, max_per_simulator)


def checks(count):
    return [SimulatorCheck(renderer="", world_bytes=60 * 10**6, scene_bytes=GB // 2)] * count


async def test_the_first_simulators_get_their_share_of_the_episodes_and_all_together_may_hold_more():
    slots = slots_on(500 * GB, [490 * GB])
    assert [await slots(checks(up)) for up in (1, 2, 15)] == [77, 154, 15 * 77]
    assert await slots(checks(16)) > 2 * 1218  # so that they can take over from one that is lost
    assert await slots_on(500 * GB, [490 * GB], max_per_simulator=lambda: 20)(checks(16)) == 320


async def test_memory_is_kept_for_simulators_to_come_and_live_episodes_are_not_counted_twice():
    slots = slots_on(64 * GB, [60 * GB, 30 * GB, 5 * GB])
    first, half, whole = [await slots(checks(up)) for up in (1, 8, 16)]
    assert (first, half) == (whole // 16, whole // 2)
    assert whole == await slots_on(64 * GB, [45 * GB])(checks(16))
    assert 0.5 < whole * 0.06 / (64 - 16 * (HABITAT_PROCESS_BYTES / GB + 2 * 0.5)) < 0.7


async def test_memory_that_another_program_took_during_the_start_is_not_counted_on():
    assert await slots_on(64 * GB, [10 * GB])(checks(16)) < 2 / 0.06


async def test_a_gpu_is_read_again_once_a_local_model_server_is_up(tmp_path, monkeypatch):
    config = clawfleet.RunConfig(
        output=tmp_path, episodes="builtin:64", model_config=model_file(tmp_path, "http://127.0.0.1:1/v1")
    )
    task, empty = HumanClawTask(config), Machine(cpus=8, gpus=[Gpu(80 * GB, False)])
    vars(task).update(gpus=(0,), devices=["cpu"], device="cpu")
    sizer = FleetSizer(task)
    sizer.machine = empty
    monkeypatch.setattr(sizer, "read_machine", lambda: replace(empty, gpus=[Gpu(0.6 * GB, False)]))
    monkeypatch.setattr(nodes, "this_node", str)
    driver = SimpleNamespace(task=task, runs=[SimpleNamespace(task=task, model="m")], sizer=sizer, awaited={"m"})
    driver.sizes, driver.limiters = sizer.size(64, None), {"m": None}
    driver.sample_episodes = lambda count: task.episodes[:count]
    starting = asyncio.ensure_future(anext(nodes.local_node(driver)))
    await asyncio.sleep(0.01)
    assert not starting.done()
    driver.awaited.clear()
    assert len((await starting)[0].simulators) == 2 < driver.sizes.simulators
