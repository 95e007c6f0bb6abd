"""The GPU policy for model servers, on made-up machines."""

import random

import pytest

from clawfleet.schedulers.gpus import GpuAllocator, GpuDemand, ServerGpu, gpus_for_memory

GIB = 1 << 30


def machine(count, gib=80, rendering=()):
    return [ServerGpu(str(at), gib * GIB, gib * GIB - GIB // 2, at in rendering) for at in range(count)]


def started(allocator, episodes):
    taken = iter(lambda: allocator.take(episodes), None)
    return [(model, "".join(gpu.name for gpu in gpus)) for model, gpus in taken]


def test_models_take_turns_and_the_last_gets_the_spare_gpus_as_replicas():
    episodes = dict.fromkeys("abc", 100)
    allocator = GpuAllocator(machine(4), dict.fromkeys("abc", GpuDemand(2, 64)))
    assert started(allocator, episodes) == [("a", "01"), ("b", "23")]
    allocator.release("a")
    assert started(allocator, episodes) == [("c", "01")]
    allocator.release("b")
    assert started(allocator, episodes | {"c": 1}) == []
    assert started(allocator, episodes) == [("c", "23")]


def test_a_gpu_that_renders_is_taken_last_and_keeps_room_for_the_fleet():
    rendering, *_, plain = gpus = machine(3, rendering=[0])
    allocator = GpuAllocator(gpus, {"a": GpuDemand(1, 2), "cpu": GpuDemand(0, 64)})
    assert started(allocator, {"a": 9, "cpu": 9}) == [("a", "1"), ("cpu", ""), ("a", "2")]
    assert plain.share == 0.9 and not plain.fleet_bytes
    for gpu in rendering, *machine(1, 24, rendering=[0]):
        assert gpu.fleet_bytes >= 5e9 and 0.7 < gpu.share < (gpu.free_bytes - gpu.fleet_bytes) / gpu.total_bytes


@pytest.mark.parametrize(("gib", "gigabytes", "count"), [(80, 65, 1), (80, 75, 2), (141, 92, 1), (45, 92, 4)])
def test_memory_decides_the_number_of_gpus(gib, gigabytes, count):
    assert gpus_for_memory(machine(8, gib, rendering=range(8)), gigabytes) == count


def test_every_model_gets_its_turn_and_no_gpu_is_shared():
    rng = random.Random(0)
    for _ in range(300):
        count = rng.randint(1, 8)
        demands = {name: GpuDemand(rng.randint(0, count), rng.randint(1, 4)) for name in "abcde"}
        allocator, held, left = GpuAllocator(machine(count), demands), [], {*demands}
        while left:
            held += started(allocator, dict.fromkeys(demands, 50))
            used, running = "".join(gpus for _, gpus in held), [model for model, _ in held]
            assert len(set(used)) == len(used) and all(len(gpus) == demands[model].gpus for model, gpus in held)
            assert all(running.count(model) <= allocator.most_replicas(model) for model in left)
            assert all(demands[model].gpus > count - len(used) for model in left - {*running})
            allocator.release(ended := rng.choice(running))
            held, left = [each for each in held if each[0] != ended], left - {ended}
