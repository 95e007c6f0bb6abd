"""Whole runs in Habitat, in the recorded room."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import av
import pytest

import clawfleet
from clawfleet.analysis.video.render import VIDEOS
from clawfleet.bench.chaos import results_in
from clawfleet.engine.metrics.score import without_own_metrics
from clawfleet.engine.release.profile import HOME_VARIABLE
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.commands import invoke
from tests.data import RELEASE, close, needs_habitat, needs_release_code
from tests.driver.support import model_file, record_ends
from tests.releases import add_second_room, room_release


@pytest.fixture(scope="module")
def serial(tmp_path_factory):
    """The config of a finished serial run of six episodes in two scenes."""
    folder = tmp_path_factory.mktemp("habitat")
    root = room_release(folder / "release")
    add_second_room(root)
    with MockServer(MockSettings()) as server:
        config = clawfleet.RunConfig(
            output=folder / "serial",
            release=root,
            episodes="fullval",
            offset=11,
            limit=6,
            max_steps=3,
            model_config=model_file(folder, server.base_url),
            prompts="builtin",
            weights="builtin",
            gpus="none",
        )
        assert clawfleet.run(replace(config, serial=True)).complete
        yield config


@needs_habitat
@pytest.mark.parametrize("flags", [{"workers_per_gpu": 2}, {"sharing": False, "workers_per_gpu": 2}], ids=str)
def test_a_ray_run_gives_the_serial_runs_bits(serial, tmp_path, flags):
    result = clawfleet.run(replace(serial, output=tmp_path, **flags))
    assert result.complete and "other scenes" in result.differences and not result.comparable
    assert results_in(tmp_path) == results_in(serial.output)


@needs_habitat
def test_a_run_resumes_in_the_middle_of_an_episode(serial, tmp_path):
    shutil.copytree(serial.output, tmp_path, dirs_exist_ok=True)
    path = max(tmp_path.glob("journal/*"), key=lambda path: path.stat().st_size)
    shutil.rmtree(tmp_path / path.name.removesuffix(".jsonl.gz"))
    os.truncate(path, record_ends(path.read_bytes())[-2])
    assert clawfleet.run(replace(serial, output=tmp_path, serial=True, resume=True)).complete
    assert results_in(tmp_path) == results_in(serial.output)


@needs_habitat
def test_a_run_replays_exactly(serial):
    found = json.loads(invoke("replay", serial.output, "--json").stdout)
    assert len(found["rollouts"]) == 6 and set(found["largest"].values()) == {0}


@needs_habitat
def test_a_run_gets_its_videos_without_sharing_too(serial, tmp_path):
    flags = {"limit": 1, "max_steps": 1, "serial": True, "video": True, "sharing": False}
    assert clawfleet.run(replace(serial, output=tmp_path, **flags)).complete
    (folder,) = tmp_path.glob("*/rollout_00")
    for name in VIDEOS:
        with av.open(str(folder / name)) as video:
            assert video.streams.video[0].frames == 1 + 15


def in_release(root, code, *arguments):
    environment = os.environ | {HOME_VARIABLE: str(root), "PYTHONPATH": str(root / "src")}
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout[done.stdout.index("{\n") :])


@needs_habitat
@needs_release_code
def test_the_releases_metrics_command_reads_our_run(serial):
    theirs = in_release(
        serial.release, "from humanclaw_bench.main import main; main()", "metrics", serial.output, "--json"
    )
    ours = json.loads((serial.output / "metrics_summary.json").read_bytes())
    assert ours.pop("simulated") and theirs == close(without_own_metrics(ours))


_IN_SOFTWARE = """
import runpy, sys, habitat_sim
plain = habitat_sim.SimulatorConfiguration
def software():
    config = plain()
    config.gpu_device_id = -1
    return config
habitat_sim.SimulatorConfiguration = software
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@needs_habitat
@needs_release_code
def test_the_releases_replay_check_accepts_our_rollout(serial):
    check = RELEASE / "tests" / "runtime_forward_replay.py"
    if not check.exists():
        pytest.skip("the release's tests are absent")
    folder = min(serial.output.glob("*/rollout_00"))
    report = in_release(serial.release, _IN_SOFTWARE, check, folder, "--max-steps=0")
    assert (report["status"], report["replayed_steps"]) == ("ok", 3) and max(report["max_errors"].values()) < 1e-12
