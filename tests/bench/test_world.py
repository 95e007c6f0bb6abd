import json
from functools import partial

import numpy as np
import pytest
from PIL import Image

from clawfleet.bench.world import generate_motions
from clawfleet.driver.config import load_task
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.engine.world.controller import TIMED_STAGES
from tests.data import needs_habitat
from tests.releases import room_release

SMALL = ("--max-steps", 1, "--repeats", 2)


@pytest.fixture
def bench(bench_command):
    return partial(bench_command, "world")


def test_the_stages_make_up_the_step_over_several_houses(bench):
    status, out, _ = bench("--offset", 3, "--limit", 2, "--max-steps", 2, "--repeats", 1, "--json")
    result = json.loads(out)
    ms = {name: figure["median"] for name, figure in result["ms"].items()}
    assert (status, result["world"], result["workload"]["scenes"]) == (0, "bullet", 2)
    assert all(ms.values()) and sum(map(ms.get, TIMED_STAGES)) <= ms["step"]
    assert result["further_scene_s"] and "pybullet" in result["versions"]


def test_the_table_and_plot_show_no_contacts_without_metrics(bench, tmp_path):
    status, out, _ = bench("--limit", 1, *SMALL, "--no-metrics", "--plot", tmp_path / "world.png")
    (row,) = (line.split() for line in out.splitlines() if line.startswith("contacts"))
    assert (status, row) == (0, ["contacts", "0.0", "(0.0–0.0)", "0%"])
    assert "metrics off" in out and "further scene" not in out
    Image.open(tmp_path / "world.png").verify()


def test_the_motion_follows_the_seed_and_goes_somewhere():
    tasks = (load_task(RunConfig(output=".", episodes="builtin:1", agent="random", seed=seed)) for seed in (0, 0, 1))
    first, again, other = (np.array(generate_motions(task, 3)[0].chunks) for task in tasks)
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert np.ptp(first[..., :3], axis=(0, 1)).max() > 0.1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--plot {tmp}/world.txt", "--plot"),
        ("--episodes builtin:0", "expected builtin:N"),
        ("--release {tmp}/none", "none"),
        ("--agent-asset paper", "is for Habitat"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2(bench, tmp_path, options, cause):
    status, out, err = bench(*options.format(tmp=tmp_path).split())
    assert (status, out, len(err.splitlines())) == (2, "", 1) and cause in err


@needs_habitat
def test_a_release_is_measured_in_habitat(bench, tmp_path):
    status, out, _ = bench("--release", room_release(tmp_path), "--limit", 1, *SMALL, "--json")
    result = json.loads(out)
    assert (status, result["world"]) == (0, "habitat") and "habitat-sim" in result["hardware"]["renderer"]
    assert all(result["ms"][stage]["min"] for stage in TIMED_STAGES)
