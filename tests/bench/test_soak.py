import json
from contextlib import closing

import pytest

from clawfleet.bench import soak
from clawfleet.bench.chaos import results_in
from clawfleet.bench.harness import ACTORS, RunProcess
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.commands import invoke
from tests.driver.support import model_file, wait_until


def test_a_short_soak_and_another_run_share_a_host(undisturbed, tmp_path):
    with MockServer(MockSettings()) as server:
        server.script("hang")
        flags = ["--episodes", "builtin:2", "--max-steps", 3, "--concurrency", 1, "--output", tmp_path / "run"]
        flags += ["--model-config", model_file(tmp_path, server.base_url)]
        with closing(RunProcess(flags, tmp_path / "log")) as other:
            wait_until(lambda: server.counts["hang"] or other.ended)
            size = ["--steps", "8", "--episodes", "builtin:4", "--concurrency", "1", "--latency", "0.3"]
            done = invoke("bench", "soak", *size, "--json", "--plot", str(tmp_path / "soak.png"))
            assert not other.ended
            server.__exit__()  # this drops the request that hangs
            server.__enter__()
            assert other.process.wait() == 0
    assert results_in(tmp_path / "run") == undisturbed.files
    result = json.loads(done.stdout)
    assert done.exit_code == bool(result["broken"])  # so short a run is all warm-up
    assert result["steps"] >= 8 and not result["processes_left"] and (tmp_path / "soak.png").stat().st_size
    for role in ("driver", *ACTORS):
        assert min(result["processes"][role]["samples"][-1].values()) > 0
    assert "motion server" in soak.describe(result)


@pytest.mark.parametrize(
    ("memory", "files", "until", "broken"),
    [
        (lambda steps: min(steps, 200) + 30 * (steps % 30 == 0), lambda steps: 40 + steps % 3, 1000, []),
        (lambda steps: 200 + steps / 20, lambda steps: 40, 1000, ["driver: memory_mb grew from 219 to 244"]),
        (lambda steps: 200, lambda steps: steps // 10, 1000, ["driver: open_files grew from 38 to 88"]),
        (lambda steps: 200, lambda steps: 40, 600, ["driver ended in mid-run"]),
        (lambda steps: 200, lambda steps: 40, 100, ["the run was too short to judge; give more --steps"]),
    ],
)
def test_a_leak_is_told_from_a_warm_up_and_from_noise(memory, files, until, broken):
    moments = range(0, until + 1, 10)
    samples = [{"steps": n, "memory_mb": memory(n), "open_files": files(n), "threads": 9} for n in moments]
    assert soak.violations({"driver": soak.trend(samples, 1000)}) == broken
