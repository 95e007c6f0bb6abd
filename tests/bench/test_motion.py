import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from clawfleet.bench import motion, motion_measure
from clawfleet.bench.motion_measure import (
    TYPICAL_CONDITIONS,
    calls_of_every_skill,
    chain_scripts,
    mixed_calls,
    save_random_weights,
)
from clawfleet.engine.motion import selfcheck
from clawfleet.engine.motion.manifest import BUNDLED, Architecture, load_manifest
from clawfleet.engine.motion.solver import BatchedSolver
from clawfleet.engine.motion.weights import load_weights
from tests.data import ROOT

TINY = Architecture(hidden_dim=16, num_layers=1, num_heads=2, nfe_steps=1)

# Runs the module as `python -m` does, where only torch, what torch requires, and numpy can be imported.
ONLY_TORCH_AND_NUMPY = """
import pkgutil, runpy, site, sys
allowed = "clawfleet numpy torch torchgen functorch filelock fsspec jinja2 markupsafe mpmath networkx setuptools sympy"
for module in pkgutil.iter_modules(site.getsitepackages()):
    if module.name not in [*allowed.split(), "typing_extensions", *sys.modules]:
        sys.modules[module.name] = None
assert sys.modules["scipy"] is None
runpy.run_module("clawfleet.bench.motion", run_name="__main__")
"""


@pytest.fixture
def tiny(monkeypatch):
    """Shrinks the default weights, and the least time that a solver is given."""
    monkeypatch.setattr(motion, "Architecture", lambda: TINY)
    monkeypatch.setattr(motion_measure, "LEAST_SECONDS", 0)


def test_it_runs_as_a_module_with_only_torch_and_numpy(tmp_path):
    options = ["--json", "--batch", "8", "--threads", "1", "--weights", save_random_weights(tmp_path, TINY)]
    run = subprocess.run([sys.executable, "-c", ONLY_TORCH_AND_NUMPY, *options], capture_output=True, cwd=ROOT)
    assert run.returncode == 0, run.stderr.decode()
    result = json.loads(run.stdout)
    rates = {name: timing["chunks_per_s"] for name, timing in result["solvers"].items()}
    assert result["speedup"] == {name: rates[name] / rates["plain"] for name in ("float32", "bfloat16")}
    assert result["max_error"]["float32"] < 1e-5 < result["max_error"]["bfloat16"] < 3e-2
    assert result["hardware"]["threads"] == 1 and result["workload"]["skills"] == {
        "walk_forward": 5,
        "turn": 2,
        "side_walk": 1,
    }
    assert b"plain solver" in run.stderr


@pytest.mark.parametrize("instructions", [False, True])
def test_the_table_says_when_the_cpu_lacks_bfloat16(tiny, capsys, monkeypatch, instructions):
    monkeypatch.setattr(motion_measure, "has_bfloat16", lambda: instructions)
    assert motion.main(["--batch", "2"]) == 0
    table = capsys.readouterr().out
    assert "batched float32" in table and "batched bfloat16" in table
    assert ("no x86 bfloat16 instructions" in table) != instructions


def test_each_batch_size_is_repeated_and_drawn(tiny, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    assert motion.main(["--batch", "9,4", "--repeats", "4", "--json", "--plot", str(tmp_path / "rates.svg")]) == 0
    fast = json.loads(capsys.readouterr().out)["solvers"]["float32"]
    assert [(timing["batch"], timing["repeats"]) for timing in fast["batches"]] == [(1, 4), (4, 4), (9, 4)]
    assert fast["batch"] == 9 and fast["spread"]["min"] < fast["chunks_per_s"] < fast["spread"]["max"]
    assert fast["lone_call_ms"] == pytest.approx(1000 / fast["batches"][0]["chunks_per_s"])
    assert "batched bfloat16" in (tmp_path / "rates.svg").read_text()


def test_the_table_gives_the_tiled_solvers_padding(tiny, capsys, monkeypatch):
    monkeypatch.setattr(motion_measure, "start_solver", selfcheck.start_tiled)
    monkeypatch.setattr(selfcheck, "TILE_SIZES", (8, 32))
    assert motion.main(["--batch", "2", "--repeats", "1"]) == 0
    assert "tiles of [8, 32] with graphs; 88% of rows are padding" in capsys.readouterr().out


def test_the_check_tests_times_and_reports_the_tiled_solver(tiny, capsys, monkeypatch):
    monkeypatch.setattr(motion_measure, "start_solver", selfcheck.start_tiled)
    monkeypatch.setattr(selfcheck, "TILE_SIZES", (4, 8))
    assert motion.main(["--check", "--batch", "12", "--repeats", "1"]) == 0
    text = capsys.readouterr().out
    assert text.count(": passed") == 10 and text.count("tiles of [4, 8] with graphs") == text.count(" 75%") == 2


def crash(frames):
    raise RuntimeError("CUDA error: an illegal memory access\nCompile with ...")


@pytest.mark.parametrize(
    ("change", "failed"),
    [
        (lambda frames: frames * 1.1, "matches_plain"),
        (lambda frames: frames + 1e-6 * (len(frames) == 1), "same_bits_alone"),
        (lambda frames: frames + 0 * frames.sum(), "same_bits_beside_nan"),
        (lambda frames: np.concatenate([frames[:1] + 1e-6, frames[1:]]), "same_bits_in_reverse_order"),
        (crash, None),
    ],
)
def test_the_check_finds_faults_that_only_a_whole_solve_shows(tiny, capsys, monkeypatch, change, failed):
    solve = BatchedSolver.solve
    monkeypatch.setattr(BatchedSolver, "solve", lambda solver, calls: change(solve(solver, calls)))
    assert motion.main(["--check", "--repeats", "1", "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    for found in result["precisions"].values():
        assert not found["tests"][failed] if failed else found["failure"].endswith("an illegal memory access")
    assert "float32: FAILED" in motion.describe_check(result)


def test_saved_weights_follow_the_seed_and_have_no_idle_layer(tiny, tmp_path, capsys):
    manifests = []
    for folder, seed in ("a", "0"), ("b", "0"), ("c", "1"):
        assert motion.main(["--save-weights", str(tmp_path / folder), "--seed", seed]) == 0
        manifests.append(load_manifest(Path(capsys.readouterr().out.strip())))
    assert manifests[0].digest == manifests[1].digest != manifests[2].digest
    weights = load_weights(manifests[0])
    for network in weights.base(rounded=False), *map(weights.control, TYPICAL_CONDITIONS):
        assert all(parameter.any() for parameter in network.parameters())


def test_bad_input_exits_with_2(tiny, tmp_path, capsys):
    (tmp_path / "file").touch()
    for options in (
        ["--weights", str(tmp_path / "absent.json")],
        ["--save-weights", str(tmp_path / "file")],
        ["--device", "cuda:99"],
        ["--plot", str(tmp_path / "absent" / "rates.png")],
        ["--seed-pose", str(tmp_path / "file"), "--fidelity"],
    ):
        assert motion.main(options) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert options[1] in line
    for words in (
        "--batch 0",
        "--batch 8,",
        "--chunks 3",
        "--repeats 2 --fidelity",
        "--save-weights x --fidelity",
        "--check --fidelity",
        "--check --plot x.png",
    ):
        with pytest.raises(SystemExit, match="2"):
            motion.main(words.split())
        (line,) = capsys.readouterr().err.splitlines()
        assert words.split()[0] in line


def test_a_batch_of_64_has_the_published_mix_and_no_two_calls_alike():
    calls = mixed_calls(64)
    expected = {"walk_forward": 39, "turn": 18, "side_walk": 5, "sit": 1, "step_back": 1}
    assert Counter(call.skill for call in calls) == expected
    assert {call.skill for call in calls_of_every_skill(8)} == set(TYPICAL_CONDITIONS)
    assert len(np.unique([call.noise[0, 0] for call in calls])) == 64


SHORT = ["--fidelity", "--chains", "3", "--chunks", "2", "--threads", "1"]


def test_only_a_changed_setting_moves_the_body(capsys):
    assert motion.main([*SHORT, "--solver-steps", "2,1", "--json"]) == 0
    options = json.loads(capsys.readouterr().out)["options"]
    assert list(options) == ["bfloat16", "solver steps 2", "solver steps 1", "other noise"]
    for name, option in options.items():
        errors = np.array([list(option[span].values()) for span in ("chunk", "chain")])
        assert errors.max() < 1e-9 if name == "solver steps 2" else 0 < errors.min() < errors.max() < 50
        assert option["by_chunk"] == [option["chunk"], option["chain"]]
        assert ("speed" in option) == (name != "other noise")


def test_it_prints_both_tables_and_draws_them(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    assert motion.main([*SHORT, "--plot", str(tmp_path / "errors.svg")]) == 0
    text = capsys.readouterr().out
    assert text.count("solver steps 1") == 2 and "one chunk" in text and "chunk 2 of a chain" in text
    assert "other noise" in (tmp_path / "errors.svg").read_text()


def test_every_skill_starts_a_chain_and_the_rest_follows_the_seed():
    manifest = load_manifest(BUNDLED)
    scripts = chain_scripts(manifest, 8, 6)
    assert {script[0][0] for script in scripts} == set(TYPICAL_CONDITIONS)
    assert scripts == chain_scripts(manifest, 8, 6) != chain_scripts(manifest, 8, 6, seed=1)
