"""Tests the solver that a run would use on a device with whole chunks, and times it at the batch sizes of a run."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from clawfleet.bench.motion_speed import machine, progress, start, time_batches
from clawfleet.bench.motion_workload import calls_of_every_skill, mixed_calls
from clawfleet.engine.motion.plain import PlainSolver
from clawfleet.engine.motion.selfcheck import TOLERANCES
from clawfleet.engine.motion.solver import PRECISIONS, Solver
from clawfleet.engine.motion.weights import Weights
from clawfleet.errors import RunError


def check_device(
    weights: Weights, batches: Sequence[int], device: str, repeats: int | None, seed: int
) -> dict[str, Any]:
    """If one precision fails or raises, that is reported, and the other is still tried."""
    described = machine(device)  # now, since after some CUDA errors every call to the GPU fails
    tests = _ChunkTests(weights, max(8, *batches), seed)
    workloads = [mixed_calls(size, seed) for size in sorted({1, *batches})]
    precisions: dict[str, dict[str, Any]] = {}

    def check(precision: str, found: dict[str, Any]) -> None:
        if device != "cpu":
            torch.cuda.init()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
        begun = time.perf_counter()
        checked = start(weights, precision, device)
        found.update(start_up_s=time.perf_counter() - begun, checks=checked.checks, warnings=checked.warnings)
        progress(f"{precision}: testing whole chunks")
        found.update(tests.run(checked.solver, TOLERANCES[precision]))
        found["batches"] = time_batches(checked, precision, workloads, repeats)[1]
        if device != "cpu":
            found["peak_gpu_bytes"] = torch.cuda.max_memory_reserved(device)

    for precision in PRECISIONS:
        found = precisions[precision] = {}
        try:
            check(precision, found)
        except (RuntimeError, RunError) as error:  # PyTorch's CUDA errors, or a refusal at start-up
            found["failure"] = f"{type(error).__name__}: {error}".splitlines()[0]
        found["passed"] = "failure" not in found and all(found["tests"].values())
    return {
        "passed": all(found["passed"] for found in precisions.values()),
        "precisions": precisions,
        "workload": {"weights": weights.manifest.name, "device": device, "seed": seed},
        **described,
    }


class _ChunkTests:
    """A batch that has every skill, and the plain solver's chunk, made on the CPU, for one call of each."""

    def __init__(self, weights: Weights, count: int, seed: int) -> None:
        self._calls = [call for call in calls_of_every_skill(count, seed) if call.skill in weights.manifest.skills]
        samples = {call.skill: index for index, call in enumerate(self._calls)}
        progress(f"plain solver on the CPU: a chunk for each of {len(samples)} skills")
        self._samples = list(samples.values())
        self._plain = np.stack(
            [PlainSolver(weights.only(skill)).solve(self._calls[index]) for skill, index in samples.items()]
        )

    def run(self, solver: Solver, tolerance: float) -> dict[str, Any]:
        calls, samples = self._calls, self._samples
        together = solver.solve(calls)
        apart, norm = np.linalg.norm([together[samples] - self._plain, self._plain], axis=(2, 3))
        error = float((apart / norm).max())
        alone = np.concatenate([solver.solve([calls[index]]) for index in samples])
        spoiled = [replace(call, noise=call.noise * np.nan) if index % 2 else call for index, call in enumerate(calls)]
        tests = {
            "matches_plain": error <= tolerance,
            "same_bits_alone": np.array_equal(alone, together[samples]),
            "same_bits_beside_nan": np.array_equal(solver.solve(spoiled)[::2], together[::2]),
            "same_bits_in_reverse_order": np.array_equal(solver.solve(calls[::-1])[::-1], together),
        }
        return {"tests": tests, "error": error if np.isfinite(error) else None}
