import json
from functools import partial

from clawfleet.bench import pool
from clawfleet.engine.tasks.config import RunConfig


def test_the_pool_is_measured_against_the_runs_ceiling(bench_command, monkeypatch):
    monkeypatch.setattr("clawfleet.cli.bench.RunConfig", partial(RunConfig, serial=True, camera_size=32))
    flags = ["--concurrency", 1, "--latency", 0.05, "--seconds", 0, "--repeats", 1, "--json"]
    status, out, err = bench_command("pool", *flags)
    assert status == 0, err
    (point,) = (result := json.loads(out))["points"]
    found = point["pool"]
    assert found["over_engine_ceiling"] == found["mean_steps_per_s"] / point["ceiling_steps_per_s"]
    assert found["work_ms"] > 0 and "of the run's" in pool.describe(result)
