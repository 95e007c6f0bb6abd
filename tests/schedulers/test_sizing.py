import random
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.bench.plan.costs import SCENES
from clawfleet.schedulers import sizing
from clawfleet.schedulers.sizing import (
    FleetDemand,
    Gpu,
    Machine,
    NodeInfo,
    RolePolicy,
    episodes_that_fit,
    gpu_of_each_simulator,
    size_fleet,
)

GIB = 1 << 30
SPLIT = FleetDemand(episodes=1218, width=512, motion_on_gpu=True, mesh_bytes=[size * 10**6 for _, size in SCENES])
seeded = settings(derandomize=True, deadline=None, max_examples=40)


def machine_with(cpus=64, memory=256, gpus=(80,), **more):
    return Machine(cpus=cpus, free_bytes=memory * GIB, gpus=[Gpu(free * GIB, True) for free in gpus], **more)


@seeded
@given(st.integers(1, 256), st.integers(1, 1218), st.none() | st.integers(1, 2000), st.sampled_from([64, 512]))
def test_every_fleet_has_each_actor_and_the_serial_paths_threads(cpus, episodes, concurrency, width):
    machine, demand = Machine(cpus=cpus), FleetDemand(episodes=episodes, width=width, concurrency=concurrency)
    sizes = size_fleet(machine, demand)
    assert 1 <= sizes.simulators <= min(cpus, sizes.concurrency) and 1 <= sizes.hosts <= sizes.concurrency <= episodes
    assert sizes.motion_threads == size_fleet(machine, replace(demand, concurrency=1)).motion_threads <= cpus


@pytest.mark.parametrize(
    ("machine", "asked", "simulators", "live", "limit"),
    [
        (machine_with(), {}, 64, 1218, "cores"),
        (machine_with(cpus=2), {}, 2, 128, "cores"),
        (machine_with(cpus=2, gpus=()), {"motion_on_gpu": False}, 1, 32, "cores"),
        (machine_with(gpus=()), {"motion_on_gpu": False}, 32, 1024, "cores"),
        (machine_with(), {"episodes": 5}, 5, 5, "live episodes"),
        (machine_with(gpus=[1]), {}, 1, 1218, "GPU memory"),
        (machine_with(memory=1), {}, 1, 1218, "memory"),
        (machine_with(gpus=[1, 1]), {"workers_per_gpu": 3}, 6, 1218, "--workers-per-gpu"),
        (machine_with(gpus=()), {"workers_per_gpu": 3}, 3, 1218, "--workers-per-gpu"),
        (machine_with(gpus=[80, 80]), {"workers_per_gpu": 3, "sharing": False}, 6, 6, "--workers-per-gpu"),
        (
            machine_with(gpus=[80, 80]),
            {"workers_per_gpu": 3, "sharing": False, "concurrency": 4},
            4,
            4,
            "live episodes",
        ),
        (machine_with(cpus=4), {"sharing": False, "concurrency": 12}, 12, 12, "live episodes"),
        (machine_with(cpus=4), {"sharing": False}, 4, 4, "cores"),
    ],
)
def test_the_scarcest_resource_sets_the_simulators_unless_a_flag_does(machine, asked, simulators, live, limit):
    sizes = size_fleet(machine, replace(SPLIT, **asked))
    assert (sizes.simulators, sizes.concurrency, sizes.simulators_limited_by) == (simulators, live, limit)


def test_a_node_with_one_gpu_of_40_gib_plays_the_whole_split_at_once_on_a_simulator_or_more_for_each_scene():
    machine = machine_with(gpus=[40])
    sizes = size_fleet(machine, SPLIT)
    assert sizes.simulators >= len(SCENES) and episodes_that_fit(machine, SPLIT, sizes) >= sizes.concurrency == 1218


@seeded
@given(st.integers(1, 128), st.integers(12, 600), st.lists(st.integers(8, 96), min_size=1, max_size=4))
def test_the_simulators_fit_with_two_scenes_each_beside_their_episodes_and_the_motion_servers(cpus, memory, gpus):
    machine = machine_with(cpus, memory, gpus, motion_devices=len(gpus))
    sizes = size_fleet(machine, SPLIT)
    live = min(sizes.concurrency, episodes_that_fit(machine, SPLIT, sizes))
    scenes_bytes = 2 * sum(SPLIT.mesh_bytes) / len(SCENES)
    each = sizing.HABITAT_PROCESS_BYTES + scenes_bytes * sizing.BYTES_PER_MESH_BYTE
    assert sizes.simulators * each + live * sizing.HABITAT_EPISODE_BYTES < memory * GIB
    assert live >= min(sizes.concurrency, 16 * sizes.simulators)
    for place, count in Counter(gpu_of_each_simulator(machine, SPLIT, sizes)).items():
        each = sizing.GPU_CONTEXT_BYTES + scenes_bytes * sizing.GPU_BYTES_PER_MESH_BYTE
        assert count * each + sizing.GPU_MOTION_BYTES < gpus[place] * GIB
    assert size_fleet(replace(machine, free_bytes=2 * machine.free_bytes), SPLIT).simulators >= sizes.simulators


def test_simulators_keep_off_a_gpu_that_a_model_server_fills():
    def places(*gpus, **asked):
        machine, demand = machine_with(cpus=4, gpus=gpus), replace(SPLIT, **asked)
        return gpu_of_each_simulator(machine, demand, size_fleet(machine, demand))

    assert places(80, 80) == places(2, 80, workers_per_gpu=2) == [0, 1, 0, 1]
    assert places(2, 80) == [1] * 4 and places(1, 2) == [1]


def test_memory_caps_live_episodes_by_what_was_measured_but_always_admits_one():
    def fit(machine, episode_bytes=30e6):
        return episodes_that_fit(machine, SPLIT, size_fleet(machine, SPLIT), sizing.MeasuredMemory(episode_bytes, 5e8))

    assert fit(machine_with(), 300e6) < 1218 < fit(machine_with()) and fit(machine_with(memory=0)) == 1
    assert fit(machine_with(gpus=[1])) == 16


def test_no_host_has_more_requests_than_it_may_open_files():
    sizes = size_fleet(machine_with(cpus=2, open_files=256), replace(SPLIT, concurrency=1218))
    assert sizes.concurrency / sizes.hosts <= 128


def test_a_sweeps_further_scenes_leave_room_for_fewer_simulators():
    alone, sweep = (
        size_fleet(machine_with(gpus=[40]), replace(SPLIT, scenes_per_simulator=n)).simulators for n in (2, 4)
    )
    assert sweep < 0.7 * alone


def node(cores=8, gpus=(), processor="A", scene_problem=None):
    return NodeInfo(
        cores=cores, environment={"processor": processor}, gpus=dict(enumerate(gpus)), scene_problem=scene_problem
    )


def test_motion_goes_to_the_gpus_and_simulators_to_the_cores_and_scenes():
    nodes = gpu, big, bare = node(4, ["H100", "H100", "T4"], "A"), node(64, (), "B"), node(99, (), "B", "no scenes")
    roles = RolePolicy(nodes, motion_on_gpu=True, render_on_gpu=False)
    assert (roles.of(gpu).devices, roles.of(gpu).simulates) == (["cuda:0", "cuda:1"], False)
    assert (roles.of(big).devices, roles.of(big).simulates) == ([], True)
    assert roles.of(bare).why_unused == "no scenes"
    assert roles.of(node(processor="C")).why_unused == "a score would depend on its processor C, not B"


def test_habitat_renders_only_on_gpus_unless_told_to_do_without():
    gpu, cpu = node(4, ["H100"]), node(64)
    roles = RolePolicy([gpu, cpu], motion_on_gpu=True, render_on_gpu=True)
    assert roles.of(gpu).gpus == [0] and roles.of(cpu).why_unused == "it has no GPU"


@pytest.mark.parametrize("seed", range(50))
def test_each_job_is_done_on_one_kind_of_hardware_whatever_the_order(seed):
    rng = random.Random(seed)
    nodes = [node(rng.randrange(4), rng.choices("XY", k=rng.randrange(3)), rng.choice("AB")) for _ in range(12)]
    on_gpu = rng.random() < 0.5, rng.random() < 0.5
    roles, backwards = RolePolicy(nodes[:6], *on_gpu), RolePolicy(nodes[5::-1], *on_gpu)
    motion, world = set(), set()
    for each in nodes:
        role, processor = roles.of(each), each.environment["processor"]
        assert role == backwards.of(each) and bool(role.why_unused) == (not role.devices and not role.simulates)
        motion |= {(processor, device != "cpu" and each.gpus[int(device[5:])]) for device in role.devices}
        world |= {(processor, each.gpus.get(gpu)) for gpu in role.gpus or [None] if role.simulates}
    assert len(motion) <= 1 and len(world) <= 1
