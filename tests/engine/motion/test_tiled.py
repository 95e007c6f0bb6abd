"""Each test runs on the CPU, and again with real graphs where there is a CUDA device."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from clawfleet.bench.motion_measure import calls_of_every_skill
from clawfleet.engine.motion.inference import FoldedBase
from clawfleet.engine.motion.solver import BatchedSolver, PlainSolver
from clawfleet.engine.motion.tiled import DeviceStream, TiledSolver
from tests.engine.motion.cases import each_chain, each_device, recorded, refusal, with_skills


def tiled(weights, device, sizes, precision="float32"):
    solver = TiledSolver(weights, precision, device)
    solver.use(sizes, graphs=True)
    return solver


@pytest.fixture(autouse=True)
def graph_like(monkeypatch):
    """On the CPU, a pass overwrites its last result, as a graph does."""
    capture = DeviceStream.capture

    def overwriting(lane, work):
        if (replay := capture(lane, work)) is not work:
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

    def watched(trunk, history, x, time, groups):
        seen.add((len(x), type(time), history.data_ptr(), x.data_ptr(), time.data_ptr(), groups[0][2].data_ptr()))
        return velocity(trunk, history, x, time, groups)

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
