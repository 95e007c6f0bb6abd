import json
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import closing

import pytest

from clawfleet import InputError
from clawfleet.bench import chaos, harness
from clawfleet.bench.chaos import KillWindow
from clawfleet.bench.harness import FAULT_WEIGHTS, draw_schedule
from clawfleet.mock.server import Receipt
from tests.commands import invoke
from tests.driver.support import wait_until


def bench(*flags):
    return invoke("bench", "chaos", *flags)


def test_a_short_chaos_run_keeps_every_promise():
    kinds = ["server_error", "cut", "kill_simulator", "kill_host", "kill_driver"]
    size = ["--episodes", "builtin:3", "--max-steps", 12, "--concurrency", 2, "--latency", 0.3, "--patience", 60]
    done = bench("--faults", len(kinds), "--kinds", ",".join(kinds), *size, "--json")
    assert done.exit_code == 0, done.output
    result = json.loads(done.stdout)
    assert result["faults"] == dict.fromkeys(kinds, 1) and result["launches"] == result["rounds"] + 1
    assert result["answers"] == result["rounds"] * result["twin"]["calls"] + len(result["repeated"])
    assert "episodes that differ: 0" in chaos.describe(result)


def test_the_schedule_follows_its_seed_and_holds_every_kind():
    blows = draw_schedule(200, list(FAULT_WEIGHTS), 8, 0)
    assert blows == draw_schedule(200, list(FAULT_WEIGHTS), 8, 0) != draw_schedule(200, list(FAULT_WEIGHTS), 8, 1)
    assert Counter(blow.kind for blow in blows) == {kind: 2 * weight for kind, weight in FAULT_WEIGHTS.items()}
    assert {blow.kind for blow in draw_schedule(len(FAULT_WEIGHTS), list(FAULT_WEIGHTS), 8, 0)} == set(FAULT_WEIGHTS)


@pytest.mark.parametrize(
    ("asked", "kill", "once_kept", "excuses"),
    [
        ("abbc", 1.5, (), ["kill"]),
        ("axbybc", 2.5, (), ["kill"]),  # x and y are another episode's
        ("abbc", 0.5, (), [None]),  # asked after the kill
        ("abbc", 2.5, (), [None]),  # asked again before it
        ("abbc", 1.5, (1,), [None]),  # it was on disk
        ("abab", 1.5, (), [None, None]),  # the episode began again
    ],
)
def test_only_a_call_in_flight_at_a_kill_is_excused(asked, kill, once_kept, excuses):
    receipts = [Receipt(digest, at) for at, digest in enumerate(asked)]
    kept = {asked.rindex(digest): "other" if digest in "xy" else "ours" for digest in asked}
    found = chaos.repeated_calls(receipts, kept, once_kept, [KillWindow("kill", kill, kill + 0.1)])
    assert [(row["episode"], row["in_flight_at"]) for row in found] == [("ours", excuse) for excuse in excuses]


def test_a_changed_or_missing_file_is_a_difference(undisturbed, tmp_path):
    output = shutil.copytree(undisturbed.output, tmp_path / "run")
    assert chaos.differing_results(chaos.results_in(output), undisturbed.files) == []
    first, second = sorted(output.glob("*/rollout_00"))
    shutil.copy(second / "trajectory_after.npz", first)
    (second / "metrics.json").unlink()
    assert chaos.differing_results(chaos.results_in(output), undisturbed.files) == [
        first.parent.name,
        second.parent.name,
    ]


def test_an_orphan_is_found_and_ended(tmp_path, monkeypatch):
    sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
    script = f"import subprocess, time; subprocess.Popen({sleeper}); time.sleep(600)"
    monkeypatch.setattr(harness, "_RUN", [sys.executable, "-c", script])
    monkeypatch.setattr(harness, "_LINGER_S", 0.1)
    with subprocess.Popen(sleeper) as stranger, closing(harness.RunProcess([], tmp_path / "log")) as run:
        try:
            wait_until(run.process.children)
            run.process.send_signal(signal.SIGKILL)
            run.process.wait()
            assert len(run.left_behind()) == 1
            wait_until(lambda: not run.family())
            assert stranger.poll() is None
        finally:
            stranger.kill()


@pytest.mark.parametrize(
    "failure",
    [
        {"differing": ["ours"]},
        {"repeated": [{"episode": "ours", "receipt": 3, "in_flight_at": None}]},
        {"processes_left": ["ours"]},
        {"stopped": ["ours"]},
    ],
)
def test_a_broken_promise_is_named_and_gives_exit_1(failure, monkeypatch):
    found = {"differing": [], "repeated": [], "processes_left": [], "stopped": []} | failure
    monkeypatch.setattr(chaos, "measure", lambda *_: {"broken": chaos.violations(found)})
    done = bench("--json")
    assert done.exit_code == 1 and "error: " in done.stderr and ": ours" in done.stderr


@pytest.mark.parametrize("flags", [["--kinds", "kill_hots"], ["--kinds", ","], ["--keep", "."], ["--latency", 30]])
def test_a_bad_flag_is_named(flags):
    with pytest.raises(InputError, match=flags[0].replace("--keep", "output")):
        bench(*flags)
