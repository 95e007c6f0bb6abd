"""Chunks a second of the solver that runs use, against the plain one on the same device."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from clawfleet.bench import report
from clawfleet.bench.motion_workload import mixed_calls
from clawfleet.engine.motion.calls import MotionCall
from clawfleet.engine.motion.kernels import has_bfloat16
from clawfleet.engine.motion.lanes import describe_gpu
from clawfleet.engine.motion.modes import using_threads
from clawfleet.engine.motion.plain import PlainSolver
from clawfleet.engine.motion.selfcheck import Checked, start_solver
from clawfleet.engine.motion.solver import PRECISIONS
from clawfleet.engine.motion.tiling import cut, padding
from clawfleet.engine.motion.weights import Weights
from clawfleet.runs.machine import versions

PLAIN_CALLS = 3  # the plain solver takes as long for any call, so a few give its rate
LEAST_SECONDS = 0.3  # a repeat solves again until it has lasted so long
SLOW_SECONDS = 10.0  # by default, a solve that takes longer is timed twice, and others three times


def measure_speed(
    weights: Weights, batches: Sequence[int], device: str, repeats: int | None, seed: int
) -> dict[str, Any]:
    """Times whole solves by the wall clock, each solver after a warm-up and alone in memory."""
    workloads = [mixed_calls(size, seed) for size in sorted({1, *batches})]
    calls = workloads[-1]
    expected, plain = _time_plain(weights, calls[:PLAIN_CALLS], device, repeats)
    solvers, errors = {"plain": plain}, {}
    for precision in PRECISIONS:
        found, solvers[precision] = _time_fast(weights, precision, workloads, device, repeats)
        errors[precision] = float(np.abs(found[: len(expected)] - expected).max())
    return {
        "speedup": {name: solvers[name]["chunks_per_s"] / plain["chunks_per_s"] for name in PRECISIONS},
        "solvers": solvers,
        "max_error": errors,
        "workload": {
            "weights": weights.manifest.name,
            "architecture": asdict(weights.manifest.architecture),
            "batch": len(calls),
            "skills": dict(Counter(call.skill for call in calls).most_common()),
            "seed": seed,
        },
        **machine(device),
    }


def machine(device: str) -> dict[str, Any]:
    hardware = report.hardware() | {
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "bfloat16_instructions": has_bfloat16(),
        "threads": torch.get_num_threads(),
    }
    return {"hardware": hardware | describe_gpu(device), "versions": versions("torch", "numpy")}


def start(weights: Weights, precision: str, device: str) -> Checked:
    checked = start_solver(weights, precision, device)
    for warning in checked.warnings:
        progress(f"warning: {warning}")
    return checked


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _time_plain(
    weights: Weights, calls: list[MotionCall], device: str, repeats: int | None
) -> tuple[np.ndarray, dict[str, Any]]:
    """The better of one thread and all. On shared cores its threads mostly wait for each other, which would flatter."""
    solver, trials = PlainSolver(weights, device), []
    for threads in sorted({1, torch.get_num_threads()}):
        progress(f"plain solver, threads: {threads}")
        with using_threads(threads):
            for call in calls:
                solver.velocity(call, 0.0)
            futures, timing = _timed(lambda turn: solver.solve(calls[turn % len(calls)])[None], repeats)
        trials.append((np.concatenate(futures[: len(calls)]), timing | {"threads": threads}))
    return max(trials, key=lambda trial: trial[1]["chunks_per_s"])


def _time_fast(
    weights: Weights, precision: str, workloads: list[list[MotionCall]], device: str, repeats: int | None
) -> tuple[np.ndarray, dict[str, Any]]:
    """The figures of the last and largest batch, with those of all under `batches`."""
    checked = start(weights, precision, device)
    frames, timings = time_batches(checked, precision, workloads, repeats)
    return frames, timings[-1] | {
        "lone_call_ms": timings[0]["latency_ms"],
        "batches": timings,
        "checks": checked.checks,
    }


def time_batches(
    checked: Checked, precision: str, workloads: list[list[MotionCall]], repeats: int | None
) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """The frames of the last batch, and the figures of each."""
    timings = []
    for calls in workloads:
        progress(f"batched solver, {precision}: batch of {len(calls)}")
        for _ in range(2):  # the first pass may compile kernels, the second settles the allocator
            checked.solver.velocity(calls, 0.0)
        futures, timing = _timed(lambda turn, calls=calls: checked.solver.solve(calls), repeats)
        if sizes := checked.checks.get("tiles"):
            timing["padding"] = padding(cut([call.skill for call in calls], sizes))
        timings.append(timing)
    return futures[0], timings


def _timed(solve: Callable[..., np.ndarray], repeats: int | None) -> tuple[list[np.ndarray], dict[str, Any]]:
    """Each repeat's frames, and the figures. `solve` takes the repeat's number."""
    futures: list[np.ndarray] = []
    rates, cpu_seconds, seconds = [], [], 0.0
    while len(futures) < (repeats or (2 if seconds > SLOW_SECONDS else 3)):
        begun, cpu_begun, chunks = time.perf_counter(), time.process_time(), 0
        while not chunks or seconds < LEAST_SECONDS:
            frames = solve(len(futures))
            chunks, seconds = chunks + len(frames), time.perf_counter() - begun
        futures.append(frames)
        rates.append(chunks / seconds)
        cpu_seconds.append((time.process_time() - cpu_begun) / chunks)
    spread = report.spread(rates)
    return futures, {
        "batch": len(frames),
        "chunks_per_s": spread["median"],
        "spread": spread,
        "repeats": len(rates),
        "latency_ms": 1000 * len(frames) / spread["median"],
        "cpu_s_per_chunk": report.spread(cpu_seconds)["median"],
    }
