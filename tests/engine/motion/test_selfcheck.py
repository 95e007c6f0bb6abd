import json

import pytest
import torch

from clawfleet.bench.motion_workload import mixed_calls
from clawfleet.engine.motion import folded, selfcheck
from clawfleet.engine.motion.lanes import Lane
from clawfleet.engine.motion.selfcheck import start_solver, start_tiled
from tests.engine.motion.cases import each_device, refusal


@pytest.fixture(autouse=True)
def short_ladder(monkeypatch):
    monkeypatch.setattr(selfcheck, "LADDER", (2, 4, 8))
    monkeypatch.setattr(selfcheck, "TILE", 4)


def spoil_attention(monkeypatch, change):
    attend = folded.attend
    monkeypatch.setattr(folded, "attend", lambda *arguments: change(attend(*arguments)))


def verdict(checked):
    checks = json.loads(json.dumps(checked.checks, allow_nan=False))
    return checks["matches_plain"], checks["batch_invariant"], checks["graphs"]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_sound_cpu_solver_passes(random_weights, precision):
    checked = start_solver(random_weights("paper"), precision, "cpu")
    assert verdict(checked) == (True, True, False) and not checked.warnings
    assert 0 < checked.checks["error"] < checked.checks["tolerance"] / 5


@pytest.mark.parametrize(
    ("change", "expected", "words"),
    [
        (lambda y: y * 1.1, (False, True, False), "from the plain solver's"),
        (lambda y: y * torch.nan, (False, True, False), "is not finite"),
        (lambda y: y * (1 + 1e-5 * len(y)), (True, False, False), "depends on its batch"),
    ],
)
def test_a_wrong_kernel_is_recorded_and_warned_of(random_weights, monkeypatch, change, expected, words):
    spoil_attention(monkeypatch, change)
    checked = start_solver(random_weights("golden"), "float32", "cpu")
    (warning,) = checked.warnings
    assert verdict(checked) == expected and words in warning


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


def failing_capture(lane, work):
    raise RuntimeError("CUDA error: operation not permitted when stream is capturing\nCompile with ...")


def stale_graph(lane, work):
    return work().clone


def one_wrong_graph(lane, work):
    return lambda: (result := work()) + (1e-6 if len(result) == 8 else 0)


@pytest.mark.parametrize(
    ("capture", "cause"),
    [(failing_capture, "not permitted"), (stale_graph, "plain solver"), (one_wrong_graph, "depends on its batch")],
)
def test_bad_graphs_are_dropped_with_a_warning(random_weights, monkeypatch, capture, cause):
    monkeypatch.setattr(Lane, "capture", capture)
    checked = start_tiled(random_weights("golden"), "float32", "cpu")
    assert verdict(checked) == (True, True, False) and checked.checks["tiles"] == [4]
    (warning,) = checked.warnings
    assert "without CUDA graphs" in warning and "\n" not in warning
    assert cause in warning and cause in checked.checks["graph_failure"]
    assert checked.solver.solve(mixed_calls(9)).shape == (9, 15, 219)


def test_an_absent_device_is_refused_in_one_line(random_weights):
    assert "found 'cuda:99'" in refusal(start_solver, random_weights("golden"), "float32", "cuda:99")
