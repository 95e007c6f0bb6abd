"""Pools on real Ray. `local_ray` stands in for a trainer's `ray.init()`, which would look for a cloud's metadata."""

import asyncio
import os
import sys

import psutil
import pytest

import clawfleet
from clawfleet.actors.ray_setup import local_ray
from clawfleet.bench.harness import actor_role, alive
from tests.driver.support import wait_until
from tests.envs.support import SMALL, play

slow = pytest.mark.skipif(not os.environ.get("CLAWFLEET_SLOW_TESTS"), reason="CLAWFLEET_SLOW_TESTS is not set")
ONE_SIMULATOR = SMALL | {"workers_per_gpu": 1}


def actors(role=None):
    found = alive(psutil.Process().children(recursive=True))
    return [each for each in found if actor_role(each) != "other" and role in (None, actor_role(each))]


def killing(*roles):
    """Kills an actor of each role in turn, before the second step and the third."""
    return lambda step: 0 < step <= len(roles) and actors(roles[step - 1])[0].kill()


async def test_in_a_trainers_ray_a_dead_host_goes_unnoticed_and_closing_leaves_only_the_trainer(serial_pool):
    expected = [await play(serial_pool[0], episode) for episode in (0, 1)]
    with local_ray():
        import ray

        with clawfleet.EnvPool(2, **ONE_SIMULATOR) as pool:
            found = await asyncio.gather(play(pool[0], 0, before_step=killing("host")), play(pool[1], 1))
            assert found == expected and len(pool.driver._fleet.report()["restarts"]) == 1
            assert not pool.driver._fleet._attempts
        wait_until(lambda: not actors())
        assert ray.get(ray.put("still running")) == "still running"


@slow
async def test_pools_share_a_private_ray_which_ends_with_the_last(serial_pool):
    environment, children = dict(os.environ), alive(psutil.Process().children(recursive=True))
    first = clawfleet.EnvPool(1, **ONE_SIMULATOR)
    with clawfleet.EnvPool(1, **ONE_SIMULATOR) as second:
        assert os.environ.get("OMP_NUM_THREADS") == environment.get("OMP_NUM_THREADS")
        first.close()
        wait_until(lambda: len(actors()) == 3)
        found = await play(second[0], 0, before_step=killing("simulator", "motion server"))
        assert found == await play(serial_pool[0], 0)
    assert not sys.modules["ray"].is_initialized() and os.environ == environment
    assert alive(psutil.Process().children(recursive=True)) == children


@slow
async def test_a_pool_works_inside_a_ray_actor(serial_pool):
    class Worker:
        async def roll_out(self):
            with clawfleet.EnvPool(1, **ONE_SIMULATOR) as pool:
                return await play(pool[0], 0)

        async def ping(self):
            return True

    with local_ray():
        import ray

        worker = ray.remote(num_cpus=0)(Worker).remote()
        assert await worker.roll_out.remote() == await play(serial_pool[0], 0)
        wait_until(lambda: not actors())
        assert await worker.ping.remote()
