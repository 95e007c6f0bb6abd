import json
import shutil
from collections import Counter, defaultdict

import pytest

import clawfleet
from clawfleet.analysis.profiling import earlier_launches, time_sentence
from clawfleet.bench.chaos import results_in
from clawfleet.driver import launch, nodes
from clawfleet.driver.config import load_runs
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.commands import run_main
from tests.driver.support import model_file


def test_episodes_queue_for_memory_and_a_trace_holds_every_call_once(tmp_path, undisturbed, monkeypatch, capsys):
    monkeypatch.setattr(nodes, "free_memory", lambda: 0)
    output = tmp_path / "run"
    with MockServer(MockSettings(latency_s=0.05, latency_sigma=0)) as server:
        flags = ["--episodes", "builtin:2", "--max-steps", 3, "--model-config", model_file(tmp_path, server.base_url)]
        status, printed, _ = run_main(capsys, "run", *flags, "--output", output, "--concurrency", 2, "--trace")
    assert not status and "Trace: trace.json" in printed and "Bottleneck: " in run_main(capsys, "metrics", output)[1]
    assert server.peak_in_flight == 1 and results_in(output) == undisturbed.files

    result = clawfleet.load_run(output)
    stages, health = result.timing["stages"], result.health
    calls = {"model": health["calls"], "motion": result.motion["chunks"], "world": result.motion["chunks"], "open": 2}
    calls["journal"] = 2 + health["calls"] + health["steps"]
    assert {name: stage["calls"] for name, stage in stages.items()} == calls
    assert stages["model"]["service_s"]["p50"] >= 0.045  # the provider slept for 0.05
    assert sum(result.timing["shares"].values()) == pytest.approx(1, abs=1e-3)

    pieces = [event for event in json.loads((output / "trace.json").read_bytes())["traceEvents"] if event["ph"] == "X"]
    names = Counter(piece["name"] for piece in pieces if piece["pid"] == 2)
    assert names == Counter(
        calls | {f"{name} queue": n for name, n in calls.items()} | dict.fromkeys(result.episodes, 1)
    )
    assert sum(piece["args"]["calls"] for piece in pieces if piece["name"] == "batch") == calls["motion"]
    tracks = defaultdict(list)
    for piece in sorted(pieces, key=lambda piece: (piece["ts"], -piece["dur"])):  # Perfetto drops what does not nest
        ends = tracks[piece["pid"], piece["tid"]]
        while ends and ends[-1] <= piece["ts"]:
            ends.pop()
        assert piece["dur"] >= 0 and all(piece["ts"] + piece["dur"] <= end for end in ends)
        ends.append(piece["ts"] + piece["dur"])


def test_a_later_launch_keeps_the_earlier_trace(tmp_path):
    flags = {"output": tmp_path, "agent": "random", "max_steps": 1, "serial": True, "trace": True, "extend": True}
    clawfleet.run(clawfleet.RunConfig(episodes="builtin:1", **flags))
    first = (tmp_path / "trace.json").read_bytes()
    result = clawfleet.run(clawfleet.RunConfig(episodes="builtin:2", resume=True, **flags))
    assert result.timing["trace"] == "trace-2.json" and (tmp_path / "trace.json").read_bytes() == first


def test_a_resumed_run_gives_the_time_of_all_its_launches_and_leaves_the_replay_out_of_its_rate(tmp_path, monkeypatch):
    flags = {"episodes": "builtin:1", "agent": "oracle", "max_steps": 8, "serial": True, "resume": True}
    runs, options = load_runs([clawfleet.RunConfig(output=tmp_path / "first", **flags)])
    monkeypatch.setattr(launch, "_TICK_S", 0)
    monkeypatch.setattr(launch, "_CHECKPOINT_S", 0)

    def copy_as_if_killed(driver):
        if driver.steps >= 4:
            shutil.copytree(tmp_path / "first", tmp_path / "run")
        return driver.steps >= 4

    launch.launch(runs, options, watch=copy_as_if_killed)
    (killed,) = read_manifest(tmp_path / "run").launches
    result = clawfleet.run(clawfleet.RunConfig(output=tmp_path / "run", **flags))
    timing = result.timing
    assert killed["checkpoint"]["steps"] == 4
    assert timing["earlier"] == {"launches": 1, "killed": 1, **killed["checkpoint"]}
    assert timing["replay_s"] > 0 and timing["bottleneck"] != "start-up"
    assert timing["stages"]["world"]["calls"] <= 4 and "open" not in timing["stages"]
    assert "checkpoint" not in read_manifest(tmp_path / "run").launches[-1]


def test_the_time_of_earlier_launches_is_added_up():
    launches = [{"wall_s": 3000, "steps": 9}, {"wall_s": 50, "steps": 0}, {"checkpoint": {"wall_s": 540, "steps": 1}}]
    timing = {"startup_s": 10, "replay_s": 20, "playing_s": 30, "steps_per_s": 5}
    last = "10 s to start, 20 s to replay, then 30 s at 5 steps/s."
    assert time_sentence(timing | {"earlier": earlier_launches(launches[1:2])}) == f"Time: {last}"
    for count, total in (2, "0:51:00 in 2"), (3, "at least 1:00:00 in 3"):
        sentence = time_sentence(timing | {"earlier": earlier_launches(launches[:count])})
        assert sentence == f"Time: {total} launches. The last took {last}"


def test_fewer_solver_steps_change_the_motion_and_are_recorded_and_held_to(tmp_path):
    flags = {"episodes": "builtin:1", "agent": "oracle", "max_steps": 1, "serial": True}
    full = clawfleet.run(clawfleet.RunConfig(output=tmp_path / "full", **flags))
    cheap = clawfleet.run(clawfleet.RunConfig(output=tmp_path / "cheap", solver_steps=1, **flags))
    assert set(cheap.differences) - set(full.differences) == {"1 solver steps"}
    motions = [[v for k, v in results_in(r.output).items() if k.endswith("npz:xb_world_75")] for r in (full, cheap)]
    assert motions[0] != motions[1]
    with pytest.raises(clawfleet.InputError, match="solver_steps was 1, now None"):
        clawfleet.run(clawfleet.RunConfig(output=cheap.output, resume=True, **flags))
