"""`clawfleet bench motion`: its arguments, tables and plots. The measurements are in motion_measure.py.

It uses argparse, so that `python -m clawfleet.bench.motion` runs where only torch and numpy are installed.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import indent
from typing import Any, NoReturn

import torch

from clawfleet.bench import report
from clawfleet.bench.motion_measure import check_device, measure_fidelity, measure_speed, progress, save_random_weights
from clawfleet.engine.motion.manifest import BUNDLED, MAX_STEPS, Architecture, load_manifest
from clawfleet.engine.motion.solver import PRECISIONS, find_device, using_threads
from clawfleet.engine.motion.weights import load_weights
from clawfleet.errors import InputError, RunError
from clawfleet.utils.machine import usable_cpus

_DESCRIPTION = """Chunks a second of the batched solver against the plain one.
With --check, a test and timing of the solver on a device; with --fidelity, the error of each cheaper option."""
_ERRORS = {"joint_mm": "joint mm", "joint_degrees": "joint °", "root_mm": "root mm", "root_degrees": "root °"}


def main(argv: list[str] | None = None) -> int:
    options = _parse(argv)
    try:
        if options.save_weights:
            manifest = str(save_random_weights(options.save_weights, Architecture(), options.seed))
            print(json.dumps({"manifest": manifest}) if options.json else manifest)
            return 0
        find_device(options.device)
        report.check_plot(options.plot)
        with using_threads(options.threads or min(torch.get_num_threads(), usable_cpus())):
            result = _fidelity(options) if options.fidelity else _speed(options)
        describe = _describe_fidelity if options.fidelity else _describe_speed
        describe = describe_check if options.check else describe
        print(json.dumps(result, indent=2) if options.json else describe(result))
        if options.plot:
            (_plot_fidelity if options.fidelity else _plot_speed)(result, options.plot)
    except (InputError, RunError, OSError, torch.cuda.OutOfMemoryError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, RunError) else 2
    except KeyboardInterrupt:
        return 130
    return 1 if options.check and not result["passed"] else 0


def _speed(options: argparse.Namespace) -> dict[str, Any]:
    with TemporaryDirectory(prefix="clawfleet-bench-") as folder:
        if not options.weights:
            progress("writing random weights of paper size (1.4 GB, temporary)")
        path = options.weights or save_random_weights(Path(folder), Architecture(), options.seed)
        if options.check:
            measure, batches = check_device, [8] if options.device == "cpu" else [4, 8, 16, 64, 256]
        else:
            measure, batches = measure_speed, [64 if options.device == "cpu" else 256]
        weights = load_weights(load_manifest(path))
        return measure(weights, options.batch or batches, options.device, options.repeats, options.seed)


def _fidelity(options: argparse.Namespace) -> dict[str, Any]:
    if not find_spec("scipy"):
        raise InputError("--fidelity: needs SciPy; install it, or all of clawfleet")
    weights = load_weights(load_manifest(options.weights or BUNDLED, seed=options.seed_pose))
    chains, chunks = options.chains or 8, options.chunks or 5
    return measure_fidelity(
        weights, chains=chains, chunks=chunks, steps=options.solver_steps, device=options.device, seed=options.seed
    )


def _integer(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"expected a whole number from {low} to {high}, found {text!r}")
        return int(text)

    return parse


def _list_of(parse: Callable[[str], int]) -> Callable[[str], list[int]]:
    return lambda text: [parse(part.strip()) for part in text.split(",")]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="clawfleet bench motion", description=_DESCRIPTION)
    add = parser.add_argument
    add("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    add("--threads", type=_integer(1, os.cpu_count() or 1), help="for every solver (default: the usable cores)")
    add("--seed", type=_integer(0, 2**32 - 1), default=0, help="of weights and calls (default: 0)")
    add("--json", action="store_true", help="print the result as JSON")
    add("--plot", type=Path, metavar="FILE", help="also draw it, as .png, .svg or .pdf")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--weights", type=Path, metavar="MANIFEST", help="default: random, of paper size; for --fidelity, the bundled")
    add("--save-weights", type=Path, metavar="DIR", help="only write the random weights, 1.4 GB")
    add = parser.add_argument_group("speed").add_argument
    speed = [
        add("--batch", type=_list_of(_integer(1, 1024)), metavar="N,...", help="besides 1 (default: 64; CUDA: 256)"),
        add("--repeats", type=_integer(1, 100), help="default: 3, or 2 of a solve that takes over 10 s"),
        add(
            "--check", action="store_true", help="test whole chunks on the device, time it, and exit with 1 if it fails"
        ),
    ]
    add = parser.add_argument_group("fidelity").add_argument
    add("--fidelity", action="store_true", help="joint and root error of bfloat16 and of fewer solver steps")
    fidelity = [
        add("--solver-steps", type=_list_of(_integer(1, MAX_STEPS)), metavar="N,...", help="default: 1/2, 1/4 and 1/8"),
        add("--chains", type=_integer(1, 256), help="solved together (default: 8)"),
        add("--chunks", type=_integer(1, 100), help="in each chain (default: 5)"),
        add(
            "--seed-pose", type=Path, metavar="FILE", help="the history that chains start from (default: the weights')"
        ),
    ]
    options = parser.parse_args(argv)
    for action in speed if options.fidelity else fidelity:
        if getattr(options, action.dest):
            parser.error(f"{action.option_strings[0]}: {'not with' if options.fidelity else 'needs'} --fidelity")
    if options.save_weights and (options.fidelity or options.plot):
        parser.error("--save-weights: measures nothing, so it takes neither --fidelity nor --plot")
    if options.check and (options.save_weights or options.plot):
        parser.error("--check: takes neither --save-weights nor --plot")
    return options


def _describe_speed(result: dict[str, Any]) -> str:
    work, solvers = result["workload"], result["solvers"]
    shape, plain = work["architecture"], solvers["plain"]
    rows = [["solver", "batch", "chunks/s (range)", "repeats", "ms/solve", "CPU s/chunk", "speed-up", "max error"]]
    rows.append(["plain float32", *_cells(plain, plain), ""])
    for name in PRECISIONS:
        rows += [[f"batched {name}", *_cells(timing, plain), ""] for timing in solvers[name]["batches"]]
        rows[-1][-1] = f"{result['max_error'][name]:.1e}"
    lines = [
        report.heading(result),
        f"{work['weights']}: width {shape['hidden_dim']}, {shape['num_layers']} layers, {shape['nfe_steps']} steps",
        f"batch of {work['batch']}: " + ", ".join(f"{count} {skill}" for skill, count in work["skills"].items()),
        "",
        report.table(rows),
    ]
    for name in PRECISIONS:
        padding = f"; {solvers[name]['padding']:.0%} of rows are padding" if "padding" in solvers[name] else ""
        lines.append(f"{name}: {_solver_mode(solvers[name]['checks'])}{padding}")
    if not result["hardware"]["bfloat16_instructions"] and "gpu" not in result["hardware"]:
        lines += ["", "This CPU has no x86 bfloat16 instructions: bfloat16 ran on float32 kernels and gains nothing."]
    return "\n".join(lines)


def describe_check(result: dict[str, Any]) -> str:
    lines = [report.heading(result), "{weights} on {device}".format(**result["workload"])]
    for name, found in result["precisions"].items():
        lines += ["", f"{name}: {_verdict(found['passed'])}"]
        if "checks" in found:
            lines.append(f"  started in {found['start_up_s']:.1f} s, with {_solver_mode(found['checks'])}")
            lines += [f"  warning: {warning}" for warning in found["warnings"]]
        for test, passed in found.get("tests", {}).items():
            error = f" (relative error {found['error']:.1e})" if test == "matches_plain" and found["error"] else ""
            lines.append(f"  {test.replace('_', ' ')}: {_verdict(passed)}{error}")
        if "failure" in found:
            lines.append(f"  {found['failure']}")
        if "peak_gpu_bytes" in found:
            lines.append(f"  peak GPU memory: {found['peak_gpu_bytes'] / 1e9:.1f} GB")
        if "batches" in found:
            rows = [["batch", "chunks/s (range)", "repeats", "ms/solve", "CPU s/chunk", "padding"]]
            rows += [[*_cells(timing, timing)[:-1], f"{timing.get('padding', 0):.0%}"] for timing in found["batches"]]
            lines += ["", indent(report.table(rows), "  ")]
    return "\n".join(lines)


def _describe_fidelity(result: dict[str, Any]) -> str:
    work = result["workload"]
    lines = [
        report.heading(result),
        f"{work['weights']}: {work['chains']} chains; mean distance from float32 with the manifest's steps",
    ]
    for span, title in ("chunk", "one chunk"), ("chain", f"chunk {work['chunks']} of a chain"):
        rows = [[title, *_ERRORS.values(), "speed (range)" if span == "chunk" else ""]]
        for name, option in result["options"].items():
            speed = report.show_spread(option["speed"], ".2f") if span == "chunk" and "speed" in option else ""
            rows.append([name, *(_three_digits(option[span][error]) for error in _ERRORS), speed])
        lines += ["", report.table(rows)]
    return "\n".join([*lines, "", "`other noise` is for comparison: two runs that differ only in their seed."])


def _plot_speed(result: dict[str, Any], path: Path) -> None:
    plain = result["solvers"]["plain"]
    with report.plot(path, _title(result)) as (axes,):
        for name in PRECISIONS:
            timings = result["solvers"][name]["batches"]
            sizes = [timing["batch"] for timing in timings]
            report.plot_spreads(axes, sizes, [timing["spread"] for timing in timings], f"batched {name}", alpha=0.2)
        axes.axhline(plain["chunks_per_s"], color="gray", linestyle="--", label="plain float32")
        axes.set_xscale("log", base=2)
        axes.set_xticks(sizes, map(str, sizes))
        axes.set(xlabel="calls in the batch", ylabel="chunks a second", ylim=(0, None))
        axes.legend(frameon=False)


def _plot_fidelity(result: dict[str, Any], path: Path) -> None:
    with report.plot(path, _title(result), panels=2) as panels:
        for axes, error in zip(panels, ("joint_mm", "root_mm"), strict=True):
            for name, option in result["options"].items():
                values = [chunk[error] for chunk in option["by_chunk"]]
                style = {} if "speed" in option else {"color": "gray", "linestyle": "--"}
                axes.plot(range(1, len(values) + 1), values, marker=".", label=name, **style)
            axes.set(xlabel="chunk of the chain", ylabel=f"mean error, {_ERRORS[error]}", ylim=(0, None))
            axes.locator_params(axis="x", integer=True)
        panels[0].legend(frameon=False)


def _verdict(passed: bool) -> str:
    return "passed" if passed else "FAILED"


def _solver_mode(checks: dict[str, Any]) -> str:
    """Describes the mode in which the solver passed its start-up check."""
    if "tiles" in checks:
        return f"tiles of {checks['tiles']} {'with' if checks['graphs'] else 'without'} graphs"
    return f"{checks['kernels']} kernels{'' if checks['batched'] else ', one call at a time'}"


def _title(result: dict[str, Any]) -> str:
    hardware = result["hardware"]
    device = hardware.get("gpu") or f"{hardware['cpu']}, threads: {hardware['threads']}"
    return f"{result['workload']['weights']} on {device}"


def _three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def _cells(timing: dict[str, Any], plain: dict[str, Any]) -> list[str]:
    rate = timing["chunks_per_s"]
    return [
        str(timing["batch"]),
        report.show_spread(timing["spread"], ".0f" if rate >= 100 else "#.3g"),
        str(timing["repeats"]),
        f"{timing['latency_ms']:.1f}",
        f"{timing['cpu_s_per_chunk']:.4f}",
        f"{rate / plain['chunks_per_s']:.2f}x",
    ]


if __name__ == "__main__":
    sys.exit(main())
