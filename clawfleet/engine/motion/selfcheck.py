"""Starts the solver for a device, and checks that it matches the plain solver and gives the same bits in any batch.

If the fastest mode fails the check, slower ones are tried in turn. If none passes, no solver is started.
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
from clawfleet.engine.motion.tiled import TILE, TILE_SIZES, TiledSolver, describe_gpu
from clawfleet.engine.motion.weights import Weights
from clawfleet.errors import InputError, RunError

# The largest error of a velocity, relative to its norm. TF32 rounds to 5e-4, so it fails the float32 check.
TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2}
_TAU = 0.5  # the solver evaluates this time with any number of steps


@dataclass(frozen=True)
class CheckedSolver:
    """A solver that passed, with the check's results for `run.json` and a warning if it is in a slower mode."""

    solver: Solver
    checks: dict[str, Any]
    warnings: list[str]


def start_solver(weights: Weights, precision: str, device: str) -> CheckedSolver:
    """Starts the fastest solver that passes the check on this device, or raises `RunError`."""
    return start_batched(weights, precision) if device == "cpu" else start_tiled(weights, precision, device)


def start_batched(weights: Weights, precision: str) -> CheckedSolver:
    """Tries, in order: the fastest kernels in batches, then call by call; PyTorch's kernels in the same two ways."""
    # Every skill runs the same kernels here, so checking one is enough.
    probes, cause = _Probes(weights, list(weights.manifest.skills)[:1], precision), ""
    for portable in False, True:
        solver = BatchedSolver(weights, precision, portable=portable)
        for batched in True, False:
            solver.batched = batched
            checks = probes.check(solver, _batch_sizes_to_check(solver), threaded=3)
            checks |= {"kernels": solver.kernels, "batched": batched, "graphs": False}
            if problems := _mismatches(checks):
                cause = cause or problems
            elif not cause:
                return CheckedSolver(solver, checks, [])
            else:
                mode = f"on the {solver.kernels} kernels, {'in batches' if batched else 'one call at a time'}"
                warning = f"motion runs {mode}, which is slower. In its fastest mode {cause}"
                return CheckedSolver(solver, checks | {"fallback_cause": cause}, [warning])
        del solver  # so that two copies of the weights are never in memory
    raise _check_failed(problems, precision, "cpu")


def start_tiled(weights: Weights, precision: str, device: str) -> CheckedSolver:
    """Tries, in order: graphs for all sizes that match the reference tile; that tile without graphs; tiles of 1."""
    solver = TiledSolver(weights, precision, device)
    probes, gpu = _Probes(weights, list(weights.manifest.skills), precision), describe_gpu(device)
    try:
        solver.set_tiles(_matching_sizes(solver, weights), graphs=True)
        checks = probes.check(solver, solver.sizes)
        cause = _mismatches(checks)
    except RuntimeError as error:  # also what a full GPU raises
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
    if not cause:
        return CheckedSolver(solver, checks | {"graphs": True, "tiles": solver.sizes} | gpu, [])
    for size in TILE, 1:
        solver.set_tiles([size], graphs=False)
        checks = probes.check(solver, [TILE]) | {"graphs": False, "tiles": solver.sizes, "graph_failure": cause}
        if not (problems := _mismatches(checks)):
            warning = f"motion runs without CUDA graphs, in tiles of {size}, which is slower. With graphs: {cause}"
            return CheckedSolver(solver, checks | gpu, [warning])
    raise _check_failed(problems, precision, device)


def _batch_sizes_to_check(solver: BatchedSolver) -> Sequence[int]:
    """oneDNN chooses a kernel by the number of rows, so it is tried on every size."""
    if not solver.batched:
        return [2]
    return range(2, LARGEST_SHARE + 1) if solver.kernels == "onednn" else [2, 5, LARGEST_SHARE]


def _check_failed(problems: str, precision: str, device: str) -> RunError:
    if precision != "float32":
        advice = "--precision float32"
    else:
        advice = "another build of PyTorch" if device == "cpu" else "another build of PyTorch, or --device cpu"
    return RunError(f"the motion solver fails its check on {device}, even one call at a time: {problems}. Try {advice}")


class _Probes:
    """Two sample calls for each skill, and the plain solver's velocity for the first."""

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
        """Solves each call alone, and compares that with batches that hold each of `counts` calls per skill.

        Those batches run on one thread, so that they reach the kernels unsplit and the verdict does not depend on the
        number of threads. One more batch, of `threaded` calls per skill, runs on all threads.
        """
        alone = np.concatenate([solver.velocity([call], _TAU) for call in self._calls])

        def same_bits(count: int, threads: int) -> bool:
            indices = np.arange(count * len(self._plain)) % len(self._calls)
            with using_threads(threads):
                together = solver.velocity([self._calls[index] for index in indices], _TAU)
            return np.array_equal(together, alone[indices], equal_nan=True)

        invariant = all(same_bits(count, 1) for count in counts) and same_bits(threaded, torch.get_num_threads())
        with np.errstate(all="ignore"):
            difference, norm = np.linalg.norm([alone[: len(self._plain)] - self._plain, self._plain], axis=(2, 3))
            error = float((difference / np.maximum(norm, 1e-30)).max())
        return {
            "matches_plain": error <= self._tolerance,
            "error": float(f"{error:.2g}") if np.isfinite(error) else None,
            "tolerance": self._tolerance,
            "batch_invariant": invariant,
        }


def _matching_sizes(solver: TiledSolver, weights: Weights) -> list[int]:
    """The tile sizes that give the reference tile's bits. cuBLAS's order of summation depends on the shape.

    Every skill has the same shapes, so one skill is enough.
    """
    calls = [_probe(weights, next(iter(weights.manifest.skills)), number) for number in range(max(TILE_SIZES))]
    found = {}
    for size in TILE_SIZES:
        solver.set_tiles([size], graphs=False)
        found[size] = solver.velocity(calls, _TAU)
    return [size for size in TILE_SIZES if np.array_equal(found[size], found[TILE], equal_nan=True)]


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
