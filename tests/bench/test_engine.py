import json
from functools import partial

import pytest
from PIL import Image

from clawfleet.bench import engine
from clawfleet.bench.engine import ceiling, overhead
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.driver.support import model_file


def test_the_ceiling_is_set_by_latency_and_then_by_the_cores():
    stages = {"model": {"busy_s": 36}, "motion": {"busy_s": 1, "cpu_s": 2}, "world": {"cpu_s": 2}, "open": {"cpu_s": 1}}
    assert ceiling(stages, steps=10, concurrency=2, cores=4) == 2 / 4.0
    assert ceiling(stages, steps=10, concurrency=200, cores=4) == 4 / 0.5


def test_overhead_is_cpu_time_less_the_work_done():
    stages = {"motion": {"cpu_s": 2}, "world": {"cpu_s": 4}, "open": {"cpu_s": 1}}
    cpu_s = {"driver": 1, "host": 3, "motion server": 2.5, "simulator": 7, "other": 0}
    assert overhead(cpu_s, stages, 1000) == {"driver": 1, "host": 3, "motion server": 0.5, "simulator": 2, "other": 0}


def test_a_measured_run_gives_each_stage_and_a_plot(bench_command, tmp_path):
    flags = ["--concurrency", "3", "--latency", 0.05, "--seconds", 0, "--repeats", 2]
    status, out, err = bench_command("engine", *flags, "--json", "--plot", tmp_path / "engine.png")
    assert status == 0, err
    result = json.loads(out)
    (point,) = result["points"]
    assert result["simulated"] and point["concurrency"] == 3 and point["peak_memory_mb"] > 0
    assert {"model", "motion", "world", "journal"} <= set(point["stages"])
    assert point["work_ms"] > 0 and point["overhead_ms"]["driver"] > 0
    assert point["stages"]["motion"]["max_batch"] <= 3
    assert "simulated provider" in engine.describe(result) and Image.open(tmp_path / "engine.png").width > 900


def test_a_bad_key_gives_its_cause_and_no_figure(bench_command, monkeypatch, tmp_path):
    monkeypatch.setattr("clawfleet.cli.bench.RunConfig", partial(RunConfig, serial=True))  # saves starting Ray
    with MockServer(MockSettings(api_key="another")) as server:
        model = model_file(tmp_path, server.base_url)
        status, out, err = bench_command("engine", "--concurrency", 1, "--model-config", model)
    assert (status, out) == (1, "") and "401" in err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--concurrency", "0,4"], "--concurrency"),
        (["--concurrency", "8", "--episodes", "builtin:4"], "are only 4"),
        (["--seconds", "nan"], "--seconds"),
        (["--plot", "no/such/folder.png"], "--plot"),
    ],
)
def test_bad_flags_get_one_line(bench_command, flags, words):
    status, _, err = bench_command("engine", *flags)
    assert (status, len(err.splitlines())) == (2, 1) and words in err
