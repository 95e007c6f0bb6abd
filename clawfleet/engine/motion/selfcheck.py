"""Starts the solver for a device, and holds it against the plain solver and against itself in other batches.

A solver that fails gives way to a slower form. If no form passes, none is started.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from clawfleet.engine.motion.skills import NETWORKS
from clawfleet.engine.motion.solver import (
    LARGEST_SHARE,
    BatchedSolver,
    MotionCall,
    PlainSolver,
    Solver,
    draw_noise,
    using_threads,
)
from clawfleet.engine.motion.tiled import LADDER, TILE, TiledSolver, describe_gpu
from clawfleet.engine.motion.weights import Weights
from clawfleet.errors import InputError, RunError

# A velocity's error, as a share of its norm. TF32 rounds to 5e-4, so it fails float32's.
TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2}
_TAU = 0.5  # visited with any number of steps


@dataclass(frozen=True)
class CheckedSolver:
    solver: Solver
    checks: dict[str, Any]
    warnings: list[str]


def start_solver(weights: Weights, precision: str, device: str) -> CheckedSolver:
    """Raises `RunError` if no form of the solver passes its check on this device."""
    return start_batched(weights, precision) if device == "cpu" else start_tiled(weights, precision, device)


def start_batched(weights: Weights, precision: str) -> CheckedSolver:
    """The first to pass of: the fastest kernels in batches, and call by call; then PyTorch's, in the same two ways."""
    # Every skill runs the same kernels here, so one stands for all.
    probes, cause = _Probes(weights, list(weights.manifest.skills)[:1], precision), ""
    for portable in False, True:
        solver = BatchedSolver(weights, precision, portable=portable)
        for solver.batched in True, False:
            checks = probes.check(solver, _shares_to_try(solver), threaded=3)
            checks |= {"kernels": solver.kernels, "batched": solver.batched}
            if not (faults := _mismatches(checks)):
                if not cause:
                    return CheckedSolver(solver, checks | {"graphs": False}, [])
                form = f"on the {solver.kernels} kernels, {'in batches' if solver.batched else 'one call at a time'}"
                warning = f"motion runs {form}, which is slower. In its fastest form {cause}"
                return CheckedSolver(solver, checks | {"graphs": False, "fallback_cause": cause}, [warning])
            cause = cause or faults
        del solver  # so that two copies of the weights are never in memory
    raise _refusal(faults, precision, "cpu")


def start_tiled(weights: Weights, precision: str, device: str) -> CheckedSolver:
    """The first to pass of: graphs for every size that gives a fixed tile's bits; that tile alone; tiles of one."""
    solver = TiledSolver(weights, precision, device)
    probes, gpu = _Probes(weights, list(weights.manifest.skills), precision), describe_gpu(device)
    try:
        solver.use(_matching_sizes(solver, weights), graphs=True)
        checks = probes.check(solver, solver.sizes)
        cause = _mismatches(checks)
    except RuntimeError as error:  # also what a full GPU raises
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
    if not cause:
        return CheckedSolver(solver, checks | {"graphs": True, "tiles": solver.sizes} | gpu, [])
    for size in TILE, 1:
        solver.use([size], graphs=False)
        checks = probes.check(solver, [TILE]) | {"graphs": False, "tiles": solver.sizes, "graph_failure": cause}
        if not (faults := _mismatches(checks)):
            warning = f"motion runs without CUDA graphs, in tiles of {size}, which is slower. With graphs: {cause}"
            return CheckedSolver(solver, checks | gpu, [warning])
    raise _refusal(faults, precision, device)


def _shares_to_try(solver: BatchedSolver) -> Sequence[int]:
    """oneDNN chooses a kernel by the number of rows, so it is tried on every share that a thread can be given."""
    if not solver.batched:
        return [2]
    return range(2, LARGEST_SHARE + 1) if solver.kernels == "onednn" else [2, 5, LARGEST_SHARE]


def _refusal(faults: str, precision: str, device: str) -> RunError:
    if precision != "float32":
        advice = "--precision float32"
    else:
        advice = "another build of PyTorch" if device == "cpu" else "another build of PyTorch, or --device cpu"
    return RunError(f"the motion solver fails its check on {device}, even one call at a time: {faults}. Try {advice}")


class _Probes:
    """Two calls for each skill, and the plain solver's velocity for the first."""

    def __init__(self, weights: Weights, skills: Sequence[str], precision: str) -> None:
        self._tolerance = TOLERANCES[precision]
        self._calls = [_probe(weights, skill, number) for number in range(2) for skill in skills]
        firsts = self._calls[: len(skills)]
        with using_threads(1):  # so that the recorded error is the same for any number
            self._plain = np.stack([PlainSolver(weights.only(call.skill)).velocity(call, _TAU) for call in firsts])
        for skill, velocity in zip(skills, self._plain, strict=True):
            if not np.isfinite(velocity).all():
                raise InputError(f"weights {weights.manifest.path}: skills.{skill}: its velocity is not finite")

    def check(self, solver: Solver, counts: Sequence[int], threaded: int = 0) -> dict[str, Any]:
        """Each call alone, and then in batches that hold so many calls of every skill.

        Those have one thread, so that each reaches the kernels whole and the verdict is the same for any number of
        threads. A batch of `threaded` calls, if given, has all of them.
        """
        alone = np.concatenate([solver.velocity([call], _TAU) for call in self._calls])

        def same_bits(count: int, threads: int) -> bool:
            crowd = np.arange(count * len(self._plain)) % len(self._calls)
            with using_threads(threads):
                together = solver.velocity([self._calls[index] for index in crowd], _TAU)
            return np.array_equal(together, alone[crowd], equal_nan=True)

        invariant = all(same_bits(count, 1) for count in counts) and same_bits(threaded, torch.get_num_threads())
        with np.errstate(all="ignore"):
            apart, norm = np.linalg.norm([alone[: len(self._plain)] - self._plain, self._plain], axis=(2, 3))
            error = float((apart / np.maximum(norm, 1e-30)).max())
        return {
            "matches_plain": error <= self._tolerance,
            "error": float(f"{error:.2g}") if np.isfinite(error) else None,
            "tolerance": self._tolerance,
            "batch_invariant": invariant,
        }


def _matching_sizes(solver: TiledSolver, weights: Weights) -> list[int]:
    """cuBLAS chooses a kernel by shape, and some sum in another order. Every skill has the same shapes."""
    calls = [_probe(weights, next(iter(weights.manifest.skills)), number) for number in range(max(LADDER))]
    found = {}
    for size in LADDER:
        solver.use([size], graphs=False)
        found[size] = solver.velocity(calls, _TAU)
    return [size for size in LADDER if np.array_equal(found[size], found[TILE], equal_nan=True)]


def _probe(weights: Weights, skill: str, number: int) -> MotionCall:
    network, amount = weights.manifest.skills[skill].network, 0.3 + number / 1000
    if isinstance(network, str):
        condition = [amount] * NETWORKS[network].lengths[0]
    else:
        condition = [each.min + amount * (each.max - each.min) for each in network.parameters]
    return MotionCall(skill, condition, weights.seed, draw_noise(0, skill, number))


def _mismatches(checks: dict[str, Any]) -> str:
    found = []
    if not checks["matches_plain"]:
        error = "is not finite" if checks["error"] is None else f"is {checks['error']:g} from the plain solver's"
        found.append(f"the velocity {error}, where {checks['tolerance']:g} is allowed")
    if not checks["batch_invariant"]:
        found.append("a call's result depends on its batch")
    return "; ".join(found)
