"""A task of many steps that exists only in this file, and gets runs, resuming, budgets, sweeps and `compare`."""

import json
import random
import re
from dataclasses import dataclass, replace
from functools import cached_property

import pytest

import clawfleet
from clawfleet.engine.ports import Simulator
from clawfleet.engine.tasks.base import TASKS, Resources, Task, register_task
from clawfleet.engine.tasks.config import TaskConfig
from clawfleet.engine.tasks.episode import Episode
from tests import commands
from tests.driver.scripted_server import ScriptedServer, completion
from tests.driver.support import model_file

QUESTION = "Guess my number. It is from {} to {}."


@dataclass(frozen=True, kw_only=True)
class GuessConfig(TaskConfig):
    task = "guess"

    games: int = 6
    highest: int = 31


class Referee(Simulator):
    """Holds each game's secret number, and says how a guess compares with it."""

    def __init__(self, gpu):
        self._secrets = {}

    def open(self, job_id, seed, highest):
        self._secrets[job_id] = random.Random(seed).randint(1, highest)

    def step(self, job_id, guess):
        return (self._secrets[job_id] > guess) - (self._secrets[job_id] < guess)

    def close(self, job_id):
        self._secrets.pop(job_id, None)


class GuessTask(Task):
    config_type = GuessConfig
    sweep_settings = ("highest",)
    max_steps = 5

    @cached_property
    def resources(self):
        return Resources(simulator=Referee)

    def all_episodes(self):
        return [Episode.of_scene(f"game{number}", "number") for number in range(self.config.games)]

    def settings(self):
        return self.settings_without_motion(agent="model", prompts=None, split=f"1 to {self.config.highest}")

    def largest_request(self):
        return (QUESTION.format(1, self.config.highest),)

    def episode_input(self, episode):
        return f"{self.config.seed}/{episode.key}", self.config.highest

    @staticmethod
    async def run_episode(job, context):
        (seed, high), low, guesses = job.input, 1, []
        await context.simulator.open(job.job_id, seed, high)
        for _ in range(GuessTask.max_steps):
            reply = await context.model.ask("guess", (QUESTION.format(low, high),))
            guesses.append(guess := int(reply.text))
            sign = await context.simulator.step(job.job_id, guess)
            await context.journal.end_step()
            if not sign:
                return guesses, True
            low, high = (guess + 1, high) if sign > 0 else (low, guess - 1)
        return guesses, False

    def publish(self, episode, result):
        guesses, success = result
        metrics = {"episode": {"scene_id": episode.scene_id}, "scores": {"success": success, "guesses": len(guesses)}}
        return self.write_episode(episode, len(guesses), metrics, guesses)


def guess(number, body):
    """The model `halves` bisects the range, which always succeeds. The model `counts` goes up one by one."""
    model, (low, high) = json.loads(body)["model"], map(int, re.search(rb"from (\d+) to (\d+)", body).groups())
    usage = {"prompt_tokens": 12, "completion_tokens": 3}
    return completion(str((low + high) // 2 if model == "halves" else low), model=model, usage=usage)


@pytest.fixture
def server():
    register_task(GuessTask)
    with ScriptedServer(guess, models=[{"id": "halves"}, {"id": "counts"}]) as server:
        yield server
    del TASKS["guess"]


@pytest.fixture
def config(server, tmp_path):
    model = model_file(tmp_path, server.base_url, model="halves", max_tokens=10)
    return GuessConfig(output=tmp_path / "run", model_config=model, serial=True)


def test_it_gives_the_same_result_on_ray_as_serially(config, server, tmp_path):
    serial = clawfleet.run(config)
    assert serial.complete and serial.summary["scores"]["success"]["estimate"] == 100
    assert 6 < len(server.bodies) == serial.health["steps"] == serial.bill["calls"]

    on_ray = clawfleet.run(replace(config, output=tmp_path / "ray", serial=False))
    assert on_ray.episodes == serial.episodes == clawfleet.load_run(tmp_path / "ray").episodes
    (launch,) = json.loads((tmp_path / "ray/run.json").read_text())["launches"]
    assert launch["simulators"] and launch["hosts"] and launch["steps"] == serial.health["steps"]


def test_it_resumes_in_the_middle_of_an_episode_and_pays_for_no_call_twice(config, server, tmp_path):
    whole, calls = clawfleet.run(replace(config, output=tmp_path / "whole")), len(server.bodies)
    assert whole.episodes["game0"]["scores"]["guesses"] > 2

    revoked = 401, {"error": {"message": "The key was revoked."}}
    server.answer = lambda number, body: guess(number, body) if number <= calls + 2 else revoked
    stopped = clawfleet.run(config)
    assert len(stopped.unfinished) == 6 and stopped.bill["calls"] == 2
    assert not clawfleet.load_run(config.output).damaged

    server.answer, server.bodies = guess, []
    resumed = clawfleet.run(replace(config, resume=True))
    assert resumed.episodes == whole.episodes and len(server.bodies) == calls - 2
    with pytest.raises(clawfleet.InputError, match="split was '1 to 31', now '1 to 7'"):
        clawfleet.run(replace(config, resume=True, highest=7))


def test_a_budget_stops_it_and_a_larger_one_finishes_it(config, server):
    stopped = clawfleet.run(replace(config, budget="650 tokens"))
    assert "budget" in stopped.cause and 0 < 15 * len(server.bodies) <= 650

    finished = clawfleet.run(replace(config, budget="5000 tokens", resume=True))
    assert finished.complete and len(server.bodies) == finished.health["steps"]


def test_it_is_swept_estimated_and_compared(server, tmp_path):
    for name in "halves", "counts":
        model_file(tmp_path, server.base_url, model=name).rename(tmp_path / f"{name}.json")
    file = tmp_path / "sweep.toml"
    file.write_text(
        'task = "guess"\nmodels = ["halves.json", "counts.json"]\noutput = "out"\ngames = 20\nserial = true'
    )
    estimate = json.loads(commands.invoke("sweep", file, "--estimate", "--json").stdout)
    assert estimate["total"]["episodes"] == 40 and not server.bodies

    halves, counts = clawfleet.sweep(clawfleet.SweepConfig(file=file))
    best, worst = (result.summary["scores"]["success"]["estimate"] for result in (halves, counts))
    assert best == 100 and worst < 50

    (pair,) = json.loads(commands.invoke("compare", halves.output, counts.output, "--json").stdout)["pairs"]
    assert abs(pair["differences"]["success"]["estimate"]) == pytest.approx(best - worst)
    assert "halves" in commands.invoke("status", tmp_path / "out").stdout
