"""Actors that die, hang or meet a poisonous episode, in whole runs through real Ray."""

import json
import os
import subprocess
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import clawfleet
from clawfleet.actors.fleet import _still_works
from clawfleet.actors.simulator import SimulatorActor
from clawfleet.bench.chaos import results_in
from clawfleet.engine.simulator import WorldSimulator
from clawfleet.engine.tasks.split import builtin_episodes
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from clawfleet.schedulers.restarts import MAX_ACTOR_FAILURES, MAX_EPISODE_CRASHES
from tests.driver.support import CLI, alive, logs_in, model_file, wait_until


def restarts_in(output):
    return json.loads((output / "run.json").read_bytes())["launches"][-1]["restarts"]


def actor(process, kind):
    for member in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if " ".join(member.cmdline()).startswith(f"ray::{kind}"):
                return member
    raise AssertionError(f"no {kind}")


def test_each_actor_is_killed_and_one_hangs_and_the_run_equals_its_twin(undisturbed, tmp_path):
    output = tmp_path / "run"
    faults = [
        ("SimulatorActor", "kill"),
        ("MotionServer", "kill"),
        ("EpisodeHost", "kill"),
        ("SimulatorActor", "suspend"),
    ]
    with MockServer(MockSettings()) as server:
        # Every answer is followed by a call that hangs, during which the next actor is killed or frozen.
        server.script(*["ok", "hang"] * len(faults))
        command = ["run", "--episodes", "builtin:2", "--max-steps", "3", "--output", output, "--concurrency", "1"]
        command += ["--hang-timeout", "10", "--model-config", model_file(tmp_path, server.base_url, timeout_s=3)]
        with subprocess.Popen([*CLI, *map(str, command)], stdout=-1, stderr=-1, text=True) as process:
            try:
                victims = []
                for count, (kind, fault) in enumerate(faults, 1):
                    wait_until(lambda count=count: server.counts["hang"] >= count or process.poll() is not None)
                    victims.append(actor(process, kind))
                    getattr(victims[-1], fault)()
                    wait_until(lambda: not alive(victims))
                printed, errors = process.communicate()
            finally:
                process.kill()
    assert process.returncode == 0, errors
    assert results_in(output) == undisturbed.files
    assert server.counts["replies"] == undisturbed.counts["replies"]
    assert [restart["cause"] for restart in restarts_in(output)] == [
        "the simulator died",
        "the motion server died",
        "the episode host died",
        "the simulator hung for 10 s (--hang-timeout)",
    ]
    assert errors.count("restarting it") == 4 and "Actors lost: 4;" in printed and "raylet" not in printed


@pytest.fixture
def sabotaged(undisturbed, tmp_path, monkeypatch):
    def run(target, simulators=1):
        paths = [str(Path(__file__).with_name("sabotage")), str(Path(clawfleet.__file__).parents[1])]
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
        monkeypatch.setenv("SABOTAGE", target)
        monkeypatch.setenv("SABOTAGE_FOLDER", str(tmp_path))
        with MockServer(MockSettings()) as server:
            flags = {**undisturbed.flags, "serial": False, "workers_per_gpu": simulators}
            model = model_file(tmp_path, server.base_url)
            return clawfleet.run(clawfleet.RunConfig(output=tmp_path / "run", model_config=model, **flags)), server

    return run


def test_a_poisonous_episode_is_named_and_its_neighbour_finishes(undisturbed, sabotaged):
    poisonous, sound = (log.start.episode for log in logs_in(undisturbed.output))
    result, _ = sabotaged(poisonous.key)
    cause = f"{MAX_EPISODE_CRASHES} times at the same step, the simulator died: bad mesh"
    assert result.unfinished == {poisonous.key: cause} and len(restarts_in(result.output)) == MAX_EPISODE_CRASHES
    found = results_in(result.output)
    assert found and found == {name: bits for name, bits in undisturbed.files.items() if name.startswith(sound.key)}


def test_a_lost_gl_context_and_a_sticky_cuda_error_get_new_actors_and_the_run_equals_its_twin(undisturbed, sabotaged):
    result, server = sabotaged("devices")
    assert result.complete and results_in(result.output) == undisturbed.files
    assert server.counts["replies"] == undisturbed.counts["replies"]
    restarts = sorted(restarts_in(result.output), key=lambda restart: restart["actor"])
    assert [restart["actor"] for restart in restarts] == ["motion server 0", "motion server 0", "simulator 0"]
    for restart, words in zip(restarts, ["illegal memory access", "device is busy", "GL_CONTEXT_LOST"], strict=True):
        assert words in restart["cause"] and restart["outcome"] == "restarted"


async def test_a_sound_simulator_passes_the_check_that_follows_an_error_and_keeps_no_world_from_it():
    simulator, sample = SimulatorActor(), builtin_episodes()[0]
    simulator.start(WorldSimulator, sample)

    async def serve(calls):
        return simulator.serve(calls)

    instance = SimpleNamespace(actor=SimpleNamespace(serve=SimpleNamespace(remote=serve)))
    assert await _still_works(instance, 7, sample) and not simulator._simulator._worlds


def test_a_simulator_that_is_slow_to_start_holds_up_no_episode(undisturbed, sabotaged, tmp_path):
    result, _ = sabotaged("stall", simulators=2)
    assert not (tmp_path / "alone").exists(), "Ray started its workers one at a time"
    assert result.complete and results_in(result.output) == undisturbed.files and not restarts_in(result.output)


def test_a_simulator_that_aborts_at_every_start_ends_the_run_in_its_own_words(sabotaged):
    result, server = sabotaged("start")
    assert "no graphics context" in result.cause and "clawfleet doctor" in result.cause
    assert len(restarts_in(result.output)) == MAX_ACTOR_FAILURES and server.counts["requests"] == 0
