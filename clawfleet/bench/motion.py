"""Chunks a second of the batched solver against the plain one, on the same cores. Needs only torch and numpy."""

import argparse
import json
import os
import platform
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from clawfleet import __version__
from clawfleet.bench.motion_workload import mixed_calls, save_random_weights
from clawfleet.engine.motion.batched import PRECISIONS, BatchedSolver
from clawfleet.engine.motion.calls import MotionCall
from clawfleet.engine.motion.kernels import has_bfloat16
from clawfleet.engine.motion.manifest import Architecture, load_manifest
from clawfleet.engine.motion.plain import PlainSolver
from clawfleet.engine.motion.weights import Weights, load_weights
from clawfleet.errors import InputError

PLAIN_CALLS = 3  # the plain solver takes as long for any call, so a few give its rate
LEAST_SECONDS = 1.0  # a quicker solve is repeated


def main(argv: list[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    threads = torch.get_num_threads()
    try:
        if options.save_weights:
            manifest = str(save_random_weights(options.save_weights, Architecture(), options.seed))
            print(json.dumps({"manifest": manifest}) if options.json else manifest)
            return 0
        torch.set_num_threads(options.threads or threads)
        with TemporaryDirectory(prefix="clawfleet-bench-") as folder:
            if not options.weights:
                _progress("writing random weights of paper size (1.4 GB, temporary)")
            path = options.weights or save_random_weights(Path(folder), Architecture(), options.seed)
            result = measure(load_weights(load_manifest(path)), options.batch, options.seed)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        torch.set_num_threads(threads)
    print(json.dumps(result, indent=2) if options.json else describe(result))
    return 0


def measure(weights: Weights, batch: int, seed: int) -> dict[str, Any]:
    """Times whole solves by the wall clock, each solver after a warm-up and alone in memory."""
    calls = mixed_calls(batch, seed)
    expected, plain = _time_plain(weights, calls[:PLAIN_CALLS])
    solvers, errors = {"plain": plain}, {}
    for precision in PRECISIONS:
        found, solvers[precision] = _time_batched(weights, precision, calls)
        errors[precision] = float(np.abs(found[: len(expected)] - expected).max())
    return {
        "speedup": {name: solvers[name]["chunks_per_s"] / plain["chunks_per_s"] for name in PRECISIONS},
        "solvers": solvers,
        "max_error": errors,
        "workload": {
            "weights": weights.manifest.name,
            "architecture": asdict(weights.manifest.architecture),
            "batch": batch,
            "skills": dict(Counter(call.skill for call in calls).most_common()),
            "seed": seed,
        },
        "hardware": {
            "cpu": _cpu_name(),
            "instructions": torch.backends.cpu.get_cpu_capability(),
            "bfloat16_instructions": has_bfloat16(),
            "threads": torch.get_num_threads(),
        },
        "versions": {
            "clawfleet": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "numpy": np.__version__,
        },
    }


def describe(result: dict[str, Any]) -> str:
    work, hardware = result["workload"], result["hardware"]
    shape = work["architecture"]
    lines = [
        f"{hardware['cpu']}, {hardware['instructions']}, threads: {hardware['threads']}",
        ", ".join(f"{name} {version}" for name, version in result["versions"].items()),
        f"{work['weights']}: width {shape['hidden_dim']}, {shape['num_layers']} layers, {shape['nfe_steps']} steps",
        f"batch of {work['batch']}: " + ", ".join(f"{count} {skill}" for skill, count in work["skills"].items()),
        "",
        f"{'solver':<18}{'chunks/s':>10}{'CPU s/chunk':>13}{'speed-up':>10}{'max error':>11}",
    ]
    for name, timing in result["solvers"].items():
        figures = f"{timing['chunks_per_s']:>10.3f}{timing['cpu_s_per_chunk']:>13.4f}"
        if name == "plain":
            lines.append(f"{'plain float32':<18}{figures}")
        else:
            lines.append(
                f"batched {name:<10}{figures}{result['speedup'][name]:>9.2f}x{result['max_error'][name]:>11.1e}"
            )
    if not hardware["bfloat16_instructions"]:
        lines += ["", "This CPU has no x86 bfloat16 instructions: bfloat16 ran on float32 kernels and gains nothing."]
    return "\n".join(lines)


def _time_plain(weights: Weights, calls: list[MotionCall]) -> tuple[np.ndarray, dict[str, float]]:
    """The better of one thread and all. On shared cores its threads mostly wait for each other, which would flatter."""
    solver, trials = PlainSolver(weights), []
    for threads in sorted({1, torch.get_num_threads()}):  # ends on the count that it found
        _progress(f"plain solver, threads: {threads}: {len(calls)} chunks, one at a time")
        torch.set_num_threads(threads)
        for call in calls:
            solver.velocity(call, 0.0)
        futures, timing = _timed(lambda: np.stack([solver.solve(call) for call in calls]))
        trials.append((futures, timing | {"threads": threads}))
    return max(trials, key=lambda trial: trial[1]["chunks_per_s"])


def _time_batched(weights: Weights, precision: str, calls: list[MotionCall]) -> tuple[np.ndarray, dict[str, float]]:
    _progress(f"batched solver, {precision}: {len(calls)} chunks at once")
    solver = BatchedSolver(weights, precision)
    for _ in range(2):  # the first pass compiles oneDNN's kernels, the second settles the allocator
        solver.velocity(calls, 0.0)
    return _timed(lambda: solver.solve(calls))


def _timed(solve: Callable[[], np.ndarray]) -> tuple[np.ndarray, dict[str, float]]:
    start, cpu_start, chunks = time.perf_counter(), time.process_time(), 0
    while not chunks or time.perf_counter() - start < LEAST_SECONDS:
        futures = solve()
        chunks += len(futures)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    return futures, {"chunks": chunks, "chunks_per_s": chunks / seconds, "cpu_s_per_chunk": cpu_seconds / chunks}


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _whole(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"expected a whole number from {low} to {high}, found {text!r}")
        return int(text)

    return parse


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="clawfleet bench motion", description=__doc__)
    parser.add_argument("--batch", type=_whole(1, 1024), default=64, help="calls solved together (default: 64)")
    parser.add_argument("--threads", type=_whole(1, os.cpu_count() or 1), help="for every solver (default: torch's)")
    parser.add_argument("--seed", type=_whole(0, 2**32 - 1), default=0, help="of weights and calls (default: 0)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--weights", type=Path, metavar="MANIFEST", help="time these instead of the random weights")
    source.add_argument("--save-weights", type=Path, metavar="DIR", help="only write the random weights, 1.4 GB")
    return parser


if __name__ == "__main__":
    sys.exit(main())
