import asyncio
import json

import pytest

from clawfleet.envs.vagen import VagenEnv, close_pools
from tests.envs.support import SMALL

CONFIG = SMALL | {"serial": True, "num_envs": 1, "observe": ["depth"]}


@pytest.fixture(scope="module", autouse=True)
def _closed_pools():
    yield
    close_pools()


def check_images(observation):
    images = observation["multi_modal_input"]["<image>"]
    assert observation["obs_str"].count("<image>") == len(images) == 2 and images[0].size == (48, 32)


async def test_a_rollout_as_vagen_makes_it():
    env = VagenEnv(env_config=CONFIG)
    observation, info = await env.reset(seed=3)
    check_images(observation)
    assert "Search this home for a chair" in observation["obs_str"] and info["success"] is False
    assert "Turn<SIDE><DEGREES>" in (await env.system_prompt())["obs_str"]
    turn = json.dumps({"visible_state": "a wall", "action_id": 2, "action_name": "Turn left 30"})
    replies = {f"<think>Stop/Stand?</think>```json\n{turn}\n```": 1, "<image> I would stop": 1, "Stop/Stand": 2}
    for reply, steps in replies.items():
        observation, reward, done, info = await env.step(reply)
        check_images(observation)
        assert (info["step"], reward, done) == (steps, 0, steps == 2)
        assert ("nothing happened" in observation["obs_str"]) == ("<image>" in reply)
    assert json.loads(json.dumps(info))["benchmark_metrics"]["success"]["active_stop"]
    await env.close()


async def test_rollouts_beyond_num_envs_wait_for_one_that_is_closed_or_dropped():
    first, second, third = (VagenEnv(CONFIG) for _ in range(3))
    await first.reset(0)
    waiting = asyncio.create_task(second.reset(1))
    await first.step("Turn<left><30>")
    assert not waiting.done()
    await first.close()
    await waiting
    del second, waiting
    assert (await third.reset(2))[1]["step"] == 0
    await third.close()
