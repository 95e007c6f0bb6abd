"""Tests that take a `device` run on the CPU, and again with real graphs where there is a CUDA device."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.bench.motion_measure import TYPICAL_CONDITIONS, calls_of_every_skill, mixed_calls
from clawfleet.engine.motion.inference import FoldedBase
from clawfleet.engine.motion.solver import BatchedSolver, PlainSolver
from clawfleet.engine.motion.tiled import (
    TILE,
    TILE_SIZES,
    DeviceStream,
    TiledSolver,
    describe_gpu,
    padding_share,
    split_into_tiles,
)
from tests.engine.motion.cases import each_chain, each_device, recorded, refusal, with_skills


def tiled(weights, device, sizes, precision="float32"):
    solver = TiledSolver(weights, precision, device)
    solver.set_tiles(sizes, graphs=True)
    return solver


@pytest.fixture(autouse=True)
def graph_like(monkeypatch):
    """On the CPU, a pass overwrites its last result, as a graph does."""
    capture = DeviceStream.capture

    def overwriting(stream, work):
        if (replay := capture(stream, work)) is not work:
            return replay
        result = work()
        return lambda: result.copy_(work())

    monkeypatch.setattr(DeviceStream, "capture", overwriting)


@pytest.mark.golden
@each_chain
@each_device
def test_tiles_give_the_recorded_futures(folder, device):
    chain = recorded(folder)
    found = tiled(chain.weights, device, [2]).solve(chain.calls)
    np.testing.assert_allclose(found, chain.future, rtol=0, atol=1e-4)


@each_device
@pytest.mark.parametrize(
    ("size", "precision", "tolerance"),
    [("bundled", "float32", 2e-5), ("ragged", "float32", 2e-5), ("golden", "bfloat16", 3e-2)],
)
def test_tiles_agree_with_the_plain_solver_at_mixed_step_counts(random_weights, device, size, precision, tolerance):
    weights = with_skills(random_weights(size), lambda name: {"nfe_steps": 3 if name == "turn" else 2})
    plain, calls = PlainSolver(weights, device), calls_of_every_skill(20)
    found = tiled(weights, device, [2, 4], precision).solve(calls)
    np.testing.assert_allclose(found, [plain.solve(call) for call in calls], rtol=0, atol=tolerance)


@each_device
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_fixed_tile_gives_a_call_the_same_bits_in_any_batch(random_weights, device, precision):
    solver, calls = tiled(random_weights("bundled"), device, [4], precision), calls_of_every_skill(40)
    together, random = solver.solve(calls), np.random.default_rng(0)
    for length in 0, 1, 1, 3, 9, 40:
        chosen = random.permutation(40)[:length]
        np.testing.assert_array_equal(solver.solve([calls[index] for index in chosen]), together[chosen])


@pytest.mark.parametrize("seed", range(4))
def test_on_a_cpu_any_ladder_and_mix_give_the_batched_solvers_bits(random_weights, seed):
    weights, random = random_weights("bundled"), np.random.default_rng(seed)
    solver = tiled(weights, "cpu", random.choice(range(1, 12), 3, replace=False).tolist())
    calls = calls_of_every_skill(64, seed)[: random.integers(1, 64)]
    calls = [replace(call, condition=random.uniform(-90, 90)) if call.skill == "turn" else call for call in calls]
    np.testing.assert_array_equal(solver.solve(calls), BatchedSolver(weights).solve(calls))


def test_the_network_sees_only_the_ladders_shapes_and_time_as_data(random_weights, monkeypatch):
    seen, velocity = set(), FoldedBase.velocity

    def watched(base, history, x, time, groups):
        seen.add((len(x), type(time), history.data_ptr(), x.data_ptr(), time.data_ptr(), groups[0][2].data_ptr()))
        return velocity(base, history, x, time, groups)

    monkeypatch.setattr(FoldedBase, "velocity", watched)
    solver = tiled(random_weights("golden"), "cpu", [2, 8])
    captured = set(seen)
    for count in 1, 7, 50:
        solver.solve(calls_of_every_skill(count))
    assert seen == captured and {shape[:2] for shape in seen} == {(2, torch.Tensor), (8, torch.Tensor)}


@each_device
def test_a_nan_or_a_refused_call_leaves_nothing_behind(random_weights, device):
    solver = tiled(random_weights("golden"), device, [4])
    calls = [replace(call, skill="turn", condition=30.0) for call in calls_of_every_skill(6)]
    clean = solver.solve(calls)
    found = solver.solve([calls[0], replace(calls[1], history=np.full((5, 219), np.nan)), *calls[2:]])
    assert np.isnan(found[1]).all()
    np.testing.assert_array_equal(np.delete(found, 1, 0), np.delete(clean, 1, 0))
    assert "no 'fly' among" in refusal(solver.solve, [*calls, replace(calls[0], skill="fly")])
    np.testing.assert_array_equal(solver.solve(calls[:1]), clean[:1])


counts = st.dictionaries(st.sampled_from(list(TYPICAL_CONDITIONS)), st.integers(0, 300))
size_lists = st.lists(st.sampled_from(TILE_SIZES), min_size=1, unique=True)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(counts, st.randoms(use_true_random=True), size_lists)
def test_every_call_is_in_one_tile_of_its_skill_and_no_tile_is_wasted(count, random, sizes):
    skills = list(Counter(count).elements())
    random.shuffle(skills)
    tiles = split_into_tiles(skills, sizes)
    assert sorted(index for tile in tiles for index in tile.calls) == list(range(len(skills)))
    for tile in tiles:
        assert {skills[index] for index in tile.calls} == {tile.skill}
        assert tile.size in sizes and len(tile.calls) <= tile.size
        assert not any(len(tile.calls) <= size < tile.size for size in sizes)
        assert tile.size - len(tile.calls) < TILE or tile.size == min(sizes)
    padded = Counter(tile.skill for tile in tiles if len(tile.calls) < tile.size)
    assert max(padded.values(), default=0) <= 1


def test_a_skill_takes_few_tiles():
    sizes = [[tile.size for tile in split_into_tiles("a" * count, TILE_SIZES)] for count in (1, 5, 13, 18, 39, 60, 300)]
    assert sizes == [[4], [8], [16], [16, 4], [32, 8], [64], [128, 128, 32, 16]]


def test_skills_take_turns():
    assert "".join(tile.skill for tile in split_into_tiles("aaaaabbbc", [2])) == "abcaba"


def test_padding_is_what_the_docs_state():
    def percent(calls, sizes):
        return round(100 * padding_share(split_into_tiles([call.skill for call in mixed_calls(calls)], sizes)))

    assert [percent(calls, TILE_SIZES) for calls in (1, 8, 64, 256)] == [75, 50, 16, 4]
    assert [percent(calls, [TILE]) for calls in (1, 8, 64, 256)] == [88, 67, 27, 9]


@pytest.fixture
def log(monkeypatch):
    """The order of CUDA calls, recorded by stand-ins."""
    log = []
    graph = create_autospec(torch.cuda.CUDAGraph, instance=True)  # refuses arguments that PyTorch would
    for name in "capture_begin", "capture_end", "replay":
        getattr(graph, name).side_effect = lambda name=name, **options: log.append(name)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: object())
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: log.append("synchronize"))
    return log


def test_capture_follows_a_warm_up_and_replay_runs_no_python(log):
    stream = DeviceStream(torch.device("cuda"))
    replay = stream.capture(lambda: log.append("work") or torch.zeros(1))
    assert replay() is replay()
    assert " ".join(log) == "synchronize work synchronize capture_begin work capture_end replay replay"


def test_a_capture_that_fails_is_ended(log):
    def work():
        if "capture_begin" in log:
            raise RuntimeError("not capturable")

    with pytest.raises(RuntimeError, match="not capturable"):
        DeviceStream(torch.device("cuda")).capture(work)
    assert log[-1] == "capture_end"


@pytest.mark.parametrize(
    ("script", "driver"), [("echo 550.54.15; echo 550.54.15", "550.54.15"), ("echo Failed; exit 9", None), (None, None)]
)
def test_a_gpu_is_described_with_its_driver_if_nvidia_smi_gives_it(monkeypatch, tmp_path, script, driver):
    card = SimpleNamespace(name="NVIDIA A40", total_memory=2**35, major=8, minor=6)
    monkeypatch.setattr(torch.cuda, "get_device_properties", {"cuda:1": card}.get)
    monkeypatch.setattr(torch.version, "cuda", "12.4")
    monkeypatch.setenv("PATH", str(tmp_path))
    if script:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    known = {"gpu": "NVIDIA A40", "gpu_memory_bytes": 2**35, "compute_capability": "8.6", "cuda": "12.4"}
    assert describe_gpu("cuda:1") == known | {"driver": driver}
