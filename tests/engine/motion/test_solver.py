import threading
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

from clawfleet.bench.motion_measure import calls_of_every_skill
from clawfleet.engine.motion import inference
from clawfleet.engine.motion.inference import FoldedBase
from clawfleet.engine.motion.manifest import load_manifest
from clawfleet.engine.motion.selfcheck import start_solver
from clawfleet.engine.motion.solver import LARGEST_SHARE, BatchedSolver, MotionCall, PlainSolver, draw_noise, no_tf32
from clawfleet.engine.motion.weights import open_weights
from tests.engine.motion.cases import refusal, with_skills


@cache
def plain_futures(weights):
    solver = PlainSolver(weights)
    return [solver.solve(call) for call in calls_of_every_skill(8)]


@pytest.fixture
def solver_for(monkeypatch):
    """Builds a solver on one of the CPU's kernel paths, whichever this machine would choose."""

    def build(weights, path):
        if path == "bfloat16-packed" and not (
            torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        ):
            pytest.skip("oneDNN can neither run nor emulate bfloat16 on this CPU")
        monkeypatch.setattr(inference, "has_bfloat16", lambda: path == "bfloat16-packed")
        return BatchedSolver(weights, path.partition("-")[0], portable=path.endswith("portable"))

    return build


@pytest.mark.parametrize(
    ("size", "path", "count"),
    [
        ("golden", "float32", 70),
        ("bundled", "float32", 70),
        ("ragged", "float32", 33),
        ("one head", "float32", 33),
        ("wide and ragged", "float32", 33),
        ("wide and ragged", "bfloat16-widened", 33),
        ("paper", "float32", 64),
        ("paper", "float32-portable", 8),
        ("bundled", "bfloat16-widened", 33),
        ("bundled", "bfloat16-packed", 33),
        ("paper", "bfloat16-packed", 9),
    ],
)
def test_a_call_has_the_same_bits_in_any_batch(random_weights, solver_for, size, path, count):
    solver, calls = solver_for(random_weights(size), path), calls_of_every_skill(count)
    together = solver.solve(calls)
    assert together.dtype == np.float32 and np.isfinite(together).all()
    random = np.random.default_rng(0)
    for length in 2, 3, 5, count // 3:
        chosen = random.permutation(count)[:length]
        np.testing.assert_array_equal(solver.solve([calls[index] for index in chosen]), together[chosen])
    for index in {call.skill: index for index, call in enumerate(calls)}.values():
        np.testing.assert_array_equal(solver.solve([calls[index]])[0], together[index])


@pytest.mark.parametrize(
    ("size", "precision", "portable"),
    [
        ("bundled", "float32", False),
        ("one head", "float32", True),
        ("wide and ragged", "float32", False),
        ("paper", "float32", False),
        ("paper", "bfloat16", False),
    ],
)
def test_the_number_of_threads_changes_no_bit(random_weights, size, precision, portable):
    results, calls = [], calls_of_every_skill(9)
    for threads in 1, 2, 6:  # given two or more, a lone call has a helper thread for the base's blocks
        torch.set_num_threads(threads)
        solver = BatchedSolver(random_weights(size), precision, portable=portable)
        results.append(np.concatenate([solver.solve(calls), solver.solve(calls[:1])]))
        assert torch.get_num_threads() == threads
        np.testing.assert_array_equal(results[-1], results[0])


@pytest.mark.parametrize("portable", [False, True])
def test_shares_hold_every_call_once_and_none_is_larger_than_those_checked(random_weights, portable):
    solver = BatchedSolver(random_weights("one head"), portable=portable)
    for count, workers in product(range(100), (1, 2, 3, 64)):
        shares = solver._split_into_shares(list(range(count)), workers)
        assert [index for share in shares for index in share] == list(range(count))
        assert all(0 < len(share) <= LARGEST_SHARE for share in shares)


def test_a_share_that_fails_ends_the_solve_and_the_other_share(random_weights, monkeypatch):
    torch.set_num_threads(2)
    solver, passes = BatchedSolver(random_weights("paper").only("turn").with_steps(50)), []
    calls = [replace(call, skill="turn", condition=30.0) for call in calls_of_every_skill(2)]
    begun, ended, others = threading.Event(), threading.Event(), set(threading.enumerate())

    def velocity(base, history, x, time, groups, helper):
        passes.append(np.array_equal(x[0], calls[0].noise))
        if np.array_equal(x[0], calls[0].noise):
            begun.wait(10)
            raise MemoryError
        begun.set()
        ended.wait(10)
        return x

    monkeypatch.setattr(FoldedBase, "velocity", velocity)
    with pytest.raises(MemoryError):
        solver.solve(calls)
    ended.set()
    for thread in set(threading.enumerate()) - others:
        thread.join()
    assert sorted(passes) == [False, True] and torch.get_num_threads() == 2


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_started_solver_keeps_no_weight_file_mapped(manifest_path, precision):
    checked = start_solver(open_weights(load_manifest(manifest_path)), precision, "cpu")
    assert str(manifest_path.parent) not in Path("/proc/self/maps").read_text()
    assert np.isfinite(checked.solver.solve(calls_of_every_skill(8))).all()


@pytest.mark.parametrize(
    ("size", "path"),
    [
        *((size, "float32") for size in ("bundled", "ragged", "one head", "wide and ragged", "paper")),
        ("paper", "float32-portable"),
    ],
)
def test_float32_agrees_with_the_plain_solver(random_weights, solver_for, size, path):
    weights = random_weights(size)
    found = solver_for(weights, path).solve(calls_of_every_skill(8))
    np.testing.assert_allclose(found, plain_futures(weights), rtol=0, atol=1e-5)


# A midpoint solve on predicted frames ends at 2·x̂₂ − x̂₁, which magnifies their independent errors by √5.
@pytest.mark.parametrize(
    ("size", "path", "gain"), [("bundled", "bfloat16-widened", 5**0.5), ("paper", "bfloat16-packed", 1)]
)
def test_bfloat16_is_within_its_own_resolution_of_the_plain_solver(random_weights, solver_for, size, path, gain):
    weights = random_weights(size)
    expected = np.array(plain_futures(weights))
    errors = (solver_for(weights, path).solve(calls_of_every_skill(8)) - expected).std(axis=(1, 2)) / expected.std()
    assert errors.min() > 1e-4 and errors.max() < gain * torch.finfo(torch.bfloat16).eps


def test_skills_with_different_step_counts_share_a_batch(random_weights):
    steps = {"turn": 3, "sit": 5, "side_walk": 1}
    weights = with_skills(random_weights("bundled"), lambda name: {"nfe_steps": steps.get(name, 2)})
    plain, calls = PlainSolver(weights), calls_of_every_skill(12)
    found = BatchedSolver(weights).solve(calls)
    np.testing.assert_allclose(found, [plain.solve(call) for call in calls], rtol=0, atol=1e-5)
    changed = (found != BatchedSolver(random_weights("bundled")).solve(calls)).any(axis=(1, 2))
    assert changed.tolist() == [call.skill in steps for call in calls]


@pytest.mark.parametrize(
    ("size", "path"), [("bundled", "float32"), ("paper", "float32"), ("golden", "bfloat16-packed")]
)
def test_a_nan_stays_in_its_own_call(random_weights, solver_for, size, path):
    solver = solver_for(random_weights(size), path)
    calls = [replace(call, skill="turn", condition=30.0) for call in calls_of_every_skill(7)]
    clean = solver.solve(calls)
    calls[1] = replace(calls[1], noise=np.full((15, 219), np.nan))
    calls[3] = replace(calls[3], history=np.full((5, 219), np.inf))
    calls[5] = replace(calls[5], condition=float("nan"))
    found = solver.solve(calls)
    assert np.isnan(found[1::2]).all()
    np.testing.assert_array_equal(found[::2], clean[::2])


def test_read_only_inputs_are_accepted_and_left_alone(random_weights):
    (call,), (twin,) = calls_of_every_skill(1), calls_of_every_skill(1)
    call.noise.flags.writeable = call.history.flags.writeable = False
    BatchedSolver(random_weights("golden")).solve([call])
    assert np.array_equal(call.noise, twin.noise) and np.array_equal(call.history, twin.history)


def test_an_empty_batch_gives_no_frames(random_weights):
    assert BatchedSolver(random_weights("golden")).solve([]).shape == (0, 15, 219)


def test_reduced_float32_precision_is_off_during_a_solve_and_back_after(random_weights, monkeypatch):
    solver, seen, multiply = BatchedSolver(random_weights("golden")), set(), torch.baddbmm
    monkeypatch.setattr(torch, "baddbmm", lambda *a: seen.add(torch.get_float32_matmul_precision()) or multiply(*a))
    torch.set_float32_matmul_precision("high")
    try:
        solver.solve(calls_of_every_skill(1))
        assert (seen, torch.get_float32_matmul_precision()) == ({"highest"}, "high")
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this PyTorch has one switch only")
def test_tf32_chosen_by_the_newer_switch_is_off_too():
    switch = torch.backends.cuda.matmul
    before, switch.fp32_precision = switch.fp32_precision, "tf32"
    try:
        with no_tf32():
            assert switch.fp32_precision == "ieee" and not switch.allow_tf32
        assert switch.fp32_precision == "tf32"
    finally:
        switch.fp32_precision = before


def test_wrong_usage_is_refused_in_one_line(random_weights):
    weights, (call,) = random_weights("golden"), calls_of_every_skill(1)
    assert "float32 or bfloat16, found 'float16'" in refusal(BatchedSolver, weights, "float16")
    solver = BatchedSolver(weights)
    assert "no 'fly' among walk_forward" in refusal(solver.solve, [replace(call, skill="fly")])
    assert "takes 2 or 3 numbers" in refusal(solver.solve, [replace(call, condition=0.4)])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 3e-2)])
def test_cuda_agrees_with_the_plain_solver(random_weights, precision, tolerance):
    weights = random_weights("paper")
    found = start_solver(weights, precision, "cuda").solver.solve(calls_of_every_skill(8))
    np.testing.assert_allclose(found, plain_futures(weights), rtol=0, atol=tolerance)


def test_noise_is_standard_normal_and_depends_on_seed_episode_and_step_alone():
    arguments = [(1, "a", 11), (11, "a", 1), (1, "1a", 1), (1, "b", 11), (-1, "a", 11)]
    noises = np.array([draw_noise(*each) for each in arguments])
    assert noises.shape == (5, 15, 219) and noises.dtype == np.float32
    assert abs(noises.mean()) < 0.03 and abs(noises.std() - 1) < 0.03
    assert np.abs(np.corrcoef(noises.reshape(5, -1)) - np.eye(5)).max() < 0.08
    np.testing.assert_array_equal(draw_noise(1, "a", 11), noises[0])


def test_noise_is_the_same_in_every_process_and_version():
    np.testing.assert_array_equal(draw_noise(0, "episode", 0)[0, :3], np.float32([-0.34864876, 0.24412993, 1.1954725]))


def test_a_call_with_misshapen_frames_is_refused():
    line = refusal(MotionCall, "turn", 10.0, np.zeros((5, 75)), np.zeros((15, 219)))
    assert "history: expected shape (5, 219), found (5, 75)" in line
