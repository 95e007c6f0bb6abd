import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from clawfleet.bench.motion_measure import calls_of_every_skill, mixed_calls
from clawfleet.engine.motion import compiled, inference, selfcheck
from clawfleet.engine.motion.selfcheck import start_solver, start_tiled
from clawfleet.engine.motion.solver import PlainSolver, using_threads
from clawfleet.engine.motion.tiled import DeviceStream
from clawfleet.errors import RunError
from tests.engine.motion.cases import each_device, refusal


@pytest.fixture(autouse=True)
def short_ladder(monkeypatch):
    monkeypatch.setattr(selfcheck, "TILE_SIZES", (2, 4, 8))
    monkeypatch.setattr(selfcheck, "TILE", 4)


def spoil_attention(monkeypatch, change):
    attend = inference.attend
    monkeypatch.setattr(inference, "attend", lambda *arguments: change(attend(*arguments)))


def verdict(checked):
    checks = json.loads(json.dumps(checked.checks, allow_nan=False))
    return checks["matches_plain"], checks["batch_invariant"], checks["graphs"]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_sound_cpu_solver_passes(random_weights, precision):
    with using_threads(2):
        checked = start_solver(random_weights("paper").only("walk_forward"), precision, "cpu")  # it checks one skill
    assert verdict(checked) == (True, True, False) and not checked.warnings
    assert 0 < checked.checks["error"] < checked.checks["tolerance"] / 5


@pytest.mark.parametrize("start", [start_solver, start_tiled])
@pytest.mark.parametrize(("factor", "words"), [(1.1, "from the plain solver's"), (torch.nan, "is not finite")])
def test_a_solver_that_is_wrong_in_every_mode_is_refused(random_weights, monkeypatch, start, factor, words):
    spoil_attention(monkeypatch, lambda y: y * factor)
    with pytest.raises(RunError, match=f"fails its check on cpu.*{words}"):
        start(random_weights("golden"), "float32", "cpu")


def test_weights_that_give_no_finite_velocity_are_refused_as_input(random_weights, monkeypatch):
    monkeypatch.setattr(PlainSolver, "velocity", lambda *_: np.full((15, 219), np.inf))
    line = refusal(start_solver, random_weights("golden"), "float32", "cpu")
    assert "manifest.json: skills.walk_forward: its velocity is not finite" in line


def assert_batch_invariant(solver, calls):
    np.testing.assert_array_equal(solver.solve(calls), [solver.solve([call])[0] for call in calls])


@pytest.mark.parametrize("threads", [1, 2, 6])
@pytest.mark.parametrize("least", [2, 5, 16])
def test_kernels_that_depend_on_the_batch_are_given_one_call_at_a_time(random_weights, monkeypatch, threads, least):
    """However many threads would divide the check's batches into shares too small to show it."""
    spoil_attention(monkeypatch, lambda y: y * (1 + 1e-5) if len(y) >= least else y)
    with using_threads(threads):
        checked = start_solver(random_weights("wide and ragged").only("turn"), "float32", "cpu")
        calls = [replace(call, skill="turn", condition=30.0) for call in mixed_calls(16)]
        assert_batch_invariant(checked.solver, calls)
    assert verdict(checked) == (True, True, False) and not checked.checks["batched"]
    (warning,) = checked.warnings
    assert "one call at a time" in warning and "depends on its batch" in checked.checks["fallback_cause"]


def test_onednn_is_tried_on_every_size_of_share(random_weights, monkeypatch):
    linear = inference.KernelBackend.linear  # the products are PyTorch's, so that this runs on any processor
    monkeypatch.setattr(inference, "has_bfloat16", lambda: True)
    monkeypatch.setattr(
        inference.KernelBackend, "linear", lambda backend, *a, **k: linear(replace(backend, portable=True), *a, **k)
    )
    spoil_attention(monkeypatch, lambda y: y * 1.02 if len(y) == 11 else y)
    checks = start_solver(random_weights("golden"), "bfloat16", "cpu").checks
    assert (checks["kernels"], checks["batched"]) == ("onednn", False)


@pytest.mark.skipif(not inference.can_compile(), reason="needs AVX2")
def test_wrong_compiled_kernels_give_way_to_pytorchs(random_weights, monkeypatch):
    monkeypatch.setattr(compiled.BlockStack, "run", lambda stack, z, *_: z[:, 5:])
    checked = start_solver(random_weights("one head"), "float32", "cpu")
    assert verdict(checked) == (True, True, False)
    assert (checked.checks["kernels"], checked.checks["batched"]) == ("pytorch", True)
    assert "from the plain solver's" in checked.warnings[0]


def test_a_tile_whose_rows_differ_gives_way_to_tiles_of_one(random_weights, monkeypatch):
    spoil_attention(monkeypatch, lambda y: y * (1 + 1e-5 * torch.arange(len(y))[:, None, None]))
    checked = start_tiled(random_weights("golden"), "float32", "cpu")
    assert verdict(checked) == (True, True, False) and checked.checks["tiles"] == [1]
    assert_batch_invariant(checked.solver, calls_of_every_skill(24))


@each_device
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_sound_tiles_keep_their_graphs(random_weights, device, precision):
    checked = start_tiled(random_weights("bundled"), precision, device)
    assert verdict(checked) == (True, True, True) and not checked.warnings
    assert device == "cuda" or checked.checks["tiles"] == [2, 4, 8]


def test_a_size_that_rounds_differently_leaves_the_ladder(random_weights, monkeypatch):
    spoil_attention(monkeypatch, lambda y: y * (1 + 1e-5) if len(y) == 2 else y)
    checked = start_tiled(random_weights("golden"), "float32", "cpu")
    assert verdict(checked) == (True, True, True) and checked.checks["tiles"] == [4, 8] and not checked.warnings


def failing_capture(stream, work):
    raise RuntimeError("CUDA error: operation not permitted when stream is capturing\nCompile with ...")


def stale_graph(stream, work):
    return work().clone


def one_wrong_graph(stream, work):
    return lambda: (result := work()) + (1e-6 if len(result) == 8 else 0)


@pytest.mark.parametrize(
    ("capture", "cause"),
    [(failing_capture, "not permitted"), (stale_graph, "plain solver"), (one_wrong_graph, "depends on its batch")],
)
def test_bad_graphs_are_dropped_with_a_warning(random_weights, monkeypatch, capture, cause):
    monkeypatch.setattr(DeviceStream, "capture", capture)
    checked = start_tiled(random_weights("golden"), "float32", "cpu")
    assert verdict(checked) == (True, True, False) and checked.checks["tiles"] == [4]
    (warning,) = checked.warnings
    assert "without CUDA graphs" in warning and "\n" not in warning
    assert cause in warning and cause in checked.checks["graph_failure"]
    assert checked.solver.solve(calls_of_every_skill(9)).shape == (9, 15, 219)


def test_an_absent_device_is_refused_in_one_line(random_weights):
    assert "found 'cuda:99'" in refusal(start_solver, random_weights("golden"), "float32", "cuda:99")
