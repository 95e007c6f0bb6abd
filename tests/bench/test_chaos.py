import json
import shutil
from collections import Counter

import pytest

from clawfleet import InputError
from clawfleet.bench import chaos
from clawfleet.bench.chaos import KillWindow, draw_schedule
from clawfleet.bench.harness import FAULT_WEIGHTS
from clawfleet.mock.server import Receipt
from tests.commands import invoke


def bench(*flags):
    return invoke("bench", "chaos", *flags)


def test_the_schedule_follows_its_seed_and_holds_every_kind():
    faults = draw_schedule(200, list(FAULT_WEIGHTS), 8, 0)
    assert faults == draw_schedule(200, list(FAULT_WEIGHTS), 8, 0) != draw_schedule(200, list(FAULT_WEIGHTS), 8, 1)
    assert Counter(fault.kind for fault in faults) == {kind: 2 * weight for kind, weight in FAULT_WEIGHTS.items()}
    assert {fault.kind for fault in draw_schedule(len(FAULT_WEIGHTS), list(FAULT_WEIGHTS), 8, 0)} == set(FAULT_WEIGHTS)


def test_a_short_chaos_run_keeps_every_promise():
    kinds = ["server_error", "cut", "kill_simulator", "kill_host", "kill_driver"]
    size = ["--episodes", "builtin:3", "--max-steps", 12, "--concurrency", 2, "--latency", 0.3, "--hang-timeout", 60]
    done = bench("--faults", len(kinds), "--kinds", ",".join(kinds), *size, "--json")
    assert done.exit_code == 0, done.output
    result = json.loads(done.stdout)
    assert result["faults"] == dict.fromkeys(kinds, 1) and result["launches"] == result["rounds"] + 1
    assert result["journalled"] == result["rounds"] * result["twin"]["calls"]
    # The rest are set-up checks, which follow refusals. Which requests are refused depends on the images' last bits.
    assert result["answers"] >= result["journalled"] + len(result["repeated"]) and not result["broken"]
    assert "episodes that differ: 0" in chaos.describe(result)


@pytest.mark.parametrize(
    ("asked", "kill", "seen_on_disk", "excuses"),
    [
        ("abbc", 1.5, (), ["kill"]),
        ("axbybc", 2.5, (), ["kill"]),  # x and y are another episode's
        ("abbc", 0.5, (), [None]),  # asked after the kill
        ("abbc", 2.5, (), [None]),  # asked again before it
        ("abbc", 1.5, (1,), [None]),  # it was on disk
        ("abab", 1.5, (), [None, None]),  # the episode began again
    ],
)
def test_only_a_call_in_flight_at_a_kill_is_excused(asked, kill, seen_on_disk, excuses):
    receipts = [Receipt(digest, at) for at, digest in enumerate(asked)]
    on_disk = {asked.rindex(digest): "other" if digest in "xy" else "ours" for digest in asked}
    found = chaos.repeated_calls(receipts, on_disk, seen_on_disk, [KillWindow("kill", kill, kill + 0.1)])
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


@pytest.mark.parametrize(
    "failure",
    [
        {"differing": ["ours"]},
        {"repeated": [{"episode": "ours", "receipt": 3, "in_flight_at": None}]},
        {"processes_left": ["ours"]},
        {"stopped": ["ours"]},
    ],
)
def test_a_violation_is_named_and_gives_exit_1(failure, monkeypatch):
    found = {"differing": [], "repeated": [], "processes_left": [], "stopped": []} | failure
    monkeypatch.setattr(chaos, "measure", lambda *_: {"broken": chaos.violations(found)})
    done = bench("--json")
    assert done.exit_code == 1 and "error: " in done.stderr and ": ours" in done.stderr


@pytest.mark.parametrize("flags", [["--kinds", "kill_hots"], ["--kinds", ","], ["--output", "."], ["--latency", 30]])
def test_a_bad_flag_is_named(flags):
    with pytest.raises(InputError, match=flags[0].replace("--output", "output")):
        bench(*flags)
