"""The rules of an environment, on a pool without Ray."""

import asyncio
import gc
import hashlib
import json
import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import clawfleet
from clawfleet.engine.agent.baselines import OracleAgent
from clawfleet.engine.ports import EpisodeError, JobFailure
from clawfleet.engine.store import journal
from clawfleet.engine.world.camera import encode_png
from clawfleet.envs.driver import EnvDriver, LiveEpisode
from clawfleet.envs.session import EnvSession
from clawfleet.envs.spaces import decode_ego_png
from clawfleet.envs.task import EnvTask
from tests.commands import invoke
from tests.envs.support import SCRIPT, SMALL, play


async def test_the_same_actions_give_a_runs_images_and_metrics(serial_pool, tmp_path):
    result = clawfleet.run(clawfleet.RunConfig(output=tmp_path, agent="random", serial=True, **SMALL | {"offset": 2}))
    log, _ = journal.read(journal.journal_path(tmp_path, serial_pool.episodes[2]))
    env = serial_pool[0]
    await env.reset(seed=2)
    for step in log.steps:
        observation, *_, info = await env.step(replace(step.decision, visible_state=""))
        assert info["contacts"] == tuple(step.move.played.contacts) != ()
        assert hashlib.sha256(env.session.view.png).hexdigest() == step.move.played.view.png_sha256
    assert info["metrics"] == result.episodes[info["episode_key"]] and observation["image"].shape == (32, 48, 3)


async def test_only_a_stop_at_the_target_is_rewarded():
    with clawfleet.EnvPool(1, serial=True, episodes="builtin:60", camera_size=32) as pool:
        near = [index for index, each in enumerate(pool.episodes) if each.object_category in ("chair", "tv")]
        index, (env,) = min(near, key=lambda index: pool.episodes[index].geodesic_distance), pool
        await env.reset(seed=index)
        assert (await env.step("Stop/Stand"))[1:4] == (0.0, True, False)
        await env.reset(seed=index)
        oracle, rewards, ended = OracleAgent(pool.episodes[index]), [], False
        while not ended:
            _, reward, ended, _, info = await env.step((await oracle.decide(env.session.view)).action.action_name)
            rewards.append(reward)
    assert rewards[-1] == 1 and not any(rewards[:-1]) and info["is_success"] and info["target_distance_m"] <= 0.2


def test_a_goal_that_asks_to_sit_is_not_met_by_reaching_the_seat(serial_pool):
    reached = {"is_interact_episode": True, "nav_sr_20cm": True, "interact_sr": False}
    assert not serial_pool.driver.task.is_success({"success": reached})
    assert serial_pool.driver.task.is_success({"success": reached | {"interact_sr": True}})


async def test_the_last_step_truncates_and_then_a_reset_is_needed(serial_pool):
    env = serial_pool[0]
    await env.reset(seed=0)
    ends = [(await env.step(action))[2:4] for action in (1, np.int64(4), clawfleet.Choice("Step back<0.2>"))]
    assert ends == [(False, False), (False, False), (False, True)]
    with pytest.raises(clawfleet.RunError, match="call reset first"):
        await env.step(1)


async def test_a_text_that_is_no_action_moves_nothing_and_five_in_a_row_end_the_episode(serial_pool):
    env = serial_pool[0]
    first, _ = await env.reset(seed=0)
    for text in ("Jump", "", "Turn<left><-30>", "stop it\0\ud800" * 1000):
        observation, *outcome, info = await env.step(text)
        assert outcome == [0, False, False] and info["step"] == 0 and "is not an action" in info["rejected"]
        assert np.array_equal(observation["image"], first["image"])
    assert "rejected" not in (await env.step(SCRIPT[0]))[4]
    outcomes = [await env.step("Jump") for _ in range(5)]
    assert [outcome[2] for outcome in outcomes] == [False] * 4 + [True]
    assert not outcomes[-1][4]["metrics"]["success"]["active_stop"]


@pytest.mark.parametrize("action", [16, -1, 1.0, None, [1]])
def test_a_bad_number_is_refused(serial_pool, action):
    with pytest.raises(clawfleet.InputError, match="from 0 to 15"):
        serial_pool.spaces.action(action)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"num_envs": 0}, "num_envs"),
        ({"episode": "builtin:2"}, "did you mean 'episodes'"),
        ({"agent": "random"}, "not a setting"),
        ({"episodes": "builtin:0"}, "builtin:N"),
        ({"episodes": "builtin:2", "offset": 2}, "cannot skip"),
        ({"actions": ["Jump"]}, "actions: 'Jump'"),
        ({"actions": "Stop/Stand"}, "a list"),
        ({"serial": "no"}, "serial"),
    ],
)
def test_bad_settings_are_refused_before_anything_starts(given, words):
    with pytest.raises(clawfleet.InputError, match=words):
        clawfleet.EnvPool(**{"num_envs": 1} | given)


@pytest.mark.parametrize("given", [{"seed": -1}, {"seed": "1"}, {"options": {"episode": 3}}, {"options": {"scene": 1}}])
async def test_a_bad_reset_is_refused(serial_pool, given):
    with pytest.raises(clawfleet.InputError, match=next(iter(given))):
        await serial_pool[0].reset(**given)


@pytest.mark.parametrize("size", [(32, 48), (77, 33)])
def test_an_ego_image_is_decoded_exactly(size):
    image = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    assert np.array_equal(decode_ego_png(encode_png(image), size), image)


def test_the_training_split_is_not_listed():
    task = EnvTask({"offset": 100_000})
    assert len(task.choices) == 20_000 and len(task.episodes) == 1 and task.choices[-1].scene_id == "train4999"


def test_random_resets_stay_in_a_scene_that_is_slow_to_load():
    task = SimpleNamespace(choices=range(40), same_scene={n: [*range(n // 4 * 4, n // 4 * 4 + 4)] for n in range(40)})
    session = EnvSession(SimpleNamespace(task=task), None)
    session._choose_episode(7, {})
    drawn = []
    for _ in range(1600):
        drawn.append(index := session._choose_episode(None, {}))
        session._index = index
    assert set(drawn) == set(range(40)) and {len(set(row)) for row in np.reshape(drawn, (-1, 16)) // 4} == {1}


def test_a_scene_that_is_slow_to_load_stays_with_its_simulator_until_that_has_its_share():
    driver = EnvDriver(SimpleNamespace(generated=False), 4, None)
    driver._loop.close()
    driver._fleet, chosen = SimpleNamespace(slots=lambda: {0: 9, 1: 9}), []
    for scene in "aaab":
        chosen.append(driver._choose_simulator(scene))
        driver._scenes[chosen[-1]][scene] += 1
    assert chosen == [0, 0, 1, 1]


async def test_an_idle_environment_holds_no_other_back_and_abandoned_episodes_are_freed(serial_pool):
    idle, busy = serial_pool
    await idle.reset(seed=0)
    for seed in range(3):
        await busy.reset(seed=seed)
        await busy.step(1)
    await idle.step(0), await busy.step(0)
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each) is LiveEpisode]
    assert not serial_pool.driver._fleet._simulator._worlds


async def test_a_second_step_at_once_is_refused_and_a_cancelled_step_needs_a_reset(serial_pool, monkeypatch):
    env, gate = serial_pool[0], asyncio.Event()
    await env.reset(seed=0)
    monkeypatch.setattr(serial_pool.driver._fleet._motion, "generate", lambda request: gate.wait())
    first = asyncio.create_task(env.step(1))
    await asyncio.sleep(0)
    with pytest.raises(clawfleet.RunError, match="has not returned"):
        await env.step(1)
    first.cancel()
    await asyncio.wait([first])
    monkeypatch.undo()
    serial_pool.driver._loop.call_soon_threadsafe(gate.set)
    with pytest.raises(clawfleet.RunError, match="cannot step"):
        await env.step(1)
    assert (await env.reset(seed=1))[1]["episode_index"] == 1


async def test_a_step_that_is_cancelled_too_late_also_needs_a_reset_and_spares_the_next_episode(serial_pool):
    async def finish_calls():
        await asyncio.gather(*serial_pool.driver._calls - {asyncio.current_task()})

    async def cancel_a_finished_step():
        task = asyncio.create_task(env.step(1))
        await asyncio.sleep(0)
        serial_pool.driver.submit(finish_calls()).result()  # blocks this loop, so the task has not heard of it
        task.cancel()
        return task

    await (env := serial_pool[0]).reset(seed=0)
    await asyncio.wait([await cancel_a_finished_step()])
    with pytest.raises(clawfleet.RunError, match="call reset first"):
        await env.step(1)
    await env.reset(seed=0)
    await cancel_a_finished_step()
    await env.reset(seed=1)
    assert (await env.step(0))[4]["episode_index"] == 1


async def test_a_fault_raises_and_is_never_a_reward(serial_pool, monkeypatch):
    async def fail(request):
        raise EpisodeError("the motion is not finite")

    await serial_pool[0].reset(seed=0)
    monkeypatch.setattr(serial_pool.driver._fleet._motion, "generate", fail)
    with pytest.raises(clawfleet.RunError, match="house00_ep6_chair: the motion is not finite"):
        await serial_pool[0].step(1)


async def test_the_last_view_is_made_again_if_it_is_lost_with_its_host(serial_pool, monkeypatch):
    expected, fleet = await play(serial_pool[0], 0), serial_pool.driver._fleet
    run_job, losses = fleet.run_job, [JobFailure("the episode host died", lost="episode host")]

    async def lose_the_result_once(job, simulator):
        result = await run_job(job, simulator)
        return losses.pop() if losses else result

    monkeypatch.setattr(fleet, "run_job", lose_the_result_once)
    assert await play(serial_pool[0], 0) == expected and not losses


async def test_an_output_folder_reads_like_a_runs_and_can_be_extended(tmp_path):
    settings = SMALL | {"serial": True, "output": tmp_path / "out"}
    with clawfleet.EnvPool(2, **settings) as pool:
        _, metrics = await play(pool[0], 0, [clawfleet.Choice(SCRIPT[0], "a chair", "it is ahead"), "Jump", 0])
        await play(pool[0], 0, [0])
        await play(pool[1], 1, [1])  # is never ended
        with pytest.raises(clawfleet.InputError, match="is writing there"):
            clawfleet.EnvPool(1, **settings)
    with pytest.raises(clawfleet.RunError, match="closed"):
        await pool[1].step(1)
    result = clawfleet.load_run(tmp_path / "out")
    assert result.complete and result.episodes["house00_ep6_chair"] == metrics and not result.damaged
    assert len(result.episodes) == 2 and result.health["calls_rejected"] == 1
    assert "episodes that were begun and not ended are left out (1)" in result.differences and not result.comparable
    assert invoke("report", tmp_path / "out", "--output", tmp_path / "report").exit_code == 0
    assert any("it is ahead" in page.read_text() for page in tmp_path.glob("report/episodes/*"))
    for kind, flags in ("steps", []), ("sft", ["--bare", "--concurrency", 1]):
        to = ["--format", kind, "--output", tmp_path / f"{kind}.parquet"]
        assert (await asyncio.to_thread(invoke, "export", tmp_path / "out", *to, *flags)).exit_code == 0

    for change, words in ({}, "extend=True"), ({"extend": True, "seed": 6}, "seed was 5, now 6"):
        with pytest.raises(clawfleet.InputError, match=words):
            clawfleet.EnvPool(1, **settings | change)
    manifest = json.loads((path := tmp_path / "out" / "run.json").read_text())
    path.write_text(json.dumps(manifest | {"episodes": manifest["episodes"][:1]}))  # as if it had been killed
    with clawfleet.EnvPool(1, extend=True, **settings) as pool:
        await play(pool[0], 0, [0])
    assert [key[-3:] for key in clawfleet.load_run(tmp_path / "out").episodes] == ["air", "r01", "r02"]


def test_the_example_prints_its_table(monkeypatch, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "learn_to_walk.py"))
    example["SETTINGS"]["max_steps"] = 2
    monkeypatch.setattr(sys, "argv", ["", "--serial", "--train", "1", "--test", "2"])
    asyncio.run(example["main"]())
    assert len(re.findall(r"\d ± \d", capsys.readouterr().out)) == 9
