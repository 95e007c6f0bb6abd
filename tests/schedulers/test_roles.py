import random

import pytest

from clawfleet.schedulers.sizing import NodeInfo, RolePolicy


def node(cores=8, gpus=(), processor="A", lacks=None):
    return NodeInfo(cores=cores, environment={"processor": processor}, gpus=dict(enumerate(gpus)), lacks=lacks)


def test_motion_goes_to_the_gpus_and_simulators_to_the_cores_and_scenes():
    nodes = gpu, big, bare = node(4, ["H100", "H100", "T4"], "A"), node(64, (), "B"), node(99, (), "B", "no scenes")
    roles = RolePolicy(nodes, motion_on_gpu=True, render_on_gpu=False)
    assert (roles.of(gpu).devices, roles.of(gpu).simulates) == (["cuda:0", "cuda:1"], False)
    assert (roles.of(big).devices, roles.of(big).simulates) == ([], True)
    assert roles.of(bare).why_not == "no scenes"
    assert roles.of(node(processor="C")).why_not == "a score would depend on its processor C, not B"


def test_habitat_renders_only_on_gpus_unless_told_to_do_without():
    gpu, cpu = node(4, ["H100"]), node(64)
    roles = RolePolicy([gpu, cpu], motion_on_gpu=True, render_on_gpu=True)
    assert roles.of(gpu).gpus == [0] and roles.of(cpu).why_not == "it has no GPU"


@pytest.mark.parametrize("seed", range(50))
def test_each_job_is_done_on_one_kind_of_hardware_whatever_the_order(seed):
    rng = random.Random(seed)
    nodes = [node(rng.randrange(4), rng.choices("XY", k=rng.randrange(3)), rng.choice("AB")) for _ in range(12)]
    on_gpu = rng.random() < 0.5, rng.random() < 0.5
    roles, backwards = RolePolicy(nodes[:6], *on_gpu), RolePolicy(nodes[5::-1], *on_gpu)
    motion, world = set(), set()
    for each in nodes:
        role, processor = roles.of(each), each.environment["processor"]
        assert role == backwards.of(each) and bool(role.why_not) == (not role.devices and not role.simulates)
        motion |= {(processor, device != "cpu" and each.gpus[int(device[5:])]) for device in role.devices}
        world |= {(processor, each.gpus.get(gpu)) for gpu in role.gpus or [None] if role.simulates}
    assert len(motion) <= 1 and len(world) <= 1
