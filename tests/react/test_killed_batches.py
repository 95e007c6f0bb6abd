import json
import subprocess
import time
from dataclasses import replace

import pytest

from clawfleet.bench.chaos import results_in
from clawfleet.driver import batches
from clawfleet.engine.store.cache import read_batches
from clawfleet.errors import InputError
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.driver.support import CLI
from tests.react.test_runs import Bench, invoke


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "GATHER_S", 0.2)
    monkeypatch.setattr(batches, "POLL_S", (0.02, 0.02))
    with MockServer(MockSettings(receipts=True)) as server:
        yield Bench(tmp_path, server)


def kill_when(bench, condition, *flags):
    paths = ("--scenes", bench.scenes, "--model-config", bench.model, "--output", bench.folder / "run")
    with subprocess.Popen([*CLI, "react", "run", *paths, "--batch", *flags]) as process:
        try:
            while not condition():
                assert process.poll() is None
                time.sleep(0.02)
        finally:
            process.kill()


def test_a_run_killed_before_it_records_a_batch_and_again_while_that_is_pending_pays_once(bench):
    server, output = bench.server, bench.folder / "run"
    server.settings = replace(server.settings, batch_s=3600)
    server.script_batches("hang")
    kill_when(bench, lambda: server.counts["batches"])
    assert "pending batches: one not yet confirmed" in invoke("status", output, status=1)
    kill_when(bench, lambda: all(batch.id for batch in read_batches(output)), "--resume")
    status = json.loads(invoke("status", output, "--json", status=1))
    assert (status["state"], status["done"], status["batches"][0]["id"]) == ("killed", 0, "batch-2")
    with pytest.raises(InputError, match="resume with --batch"):
        bench.run("run", "--resume")

    server.settings = replace(server.settings, batch_s=0)
    run = bench.run("run", "--batch", "--resume")["run"]
    assert (run["bill"]["batch_calls"], server.counts["batched"], bench.answered) == (8, 8, 8)
    assert run["timing"]["stages"]["model"]
    assert "pending" not in invoke("status", output)
    bench.run("direct")
    assert results_in(output) == results_in(bench.folder / "direct")


def test_what_a_batch_did_not_answer_is_no_violation_and_can_be_finished_one_by_one(bench):
    assert bench.run("run", "--batch", "--estimate")["runs"][0]["hours_left"] is None
    bench.server.script_batches("cancelled")
    found = bench.run("run", "--batch", status=1)
    assert 4 <= found["overall"]["scenes"] == bench.answered < 8
    assert (found["overall"]["violations"]["R1"], "cancelled" in found["run"]["cause"]) == (0, True)
    assert (bench.run("run", "--resume")["run"]["bill"]["calls"], bench.answered) == (8, 8)
