"""Chunks a second of the batched solver against the plain one.

With --check, a test and timing of the solver on a device; with --fidelity, the error of each cheaper option.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

import torch

from clawfleet.bench import motion_report, report
from clawfleet.bench.motion_check import check_device
from clawfleet.bench.motion_speed import measure_speed, progress
from clawfleet.bench.motion_workload import save_random_weights
from clawfleet.engine.motion.manifest import BUNDLED, MAX_STEPS, Architecture, load_manifest
from clawfleet.engine.motion.modes import using_threads
from clawfleet.engine.motion.solver import find_device
from clawfleet.engine.motion.weights import load_weights
from clawfleet.errors import InputError, RunError
from clawfleet.runs.machine import usable_cpus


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
        describe = motion_report.describe_fidelity if options.fidelity else motion_report.describe_speed
        describe = motion_report.describe_check if options.check else describe
        print(json.dumps(result, indent=2) if options.json else describe(result))
        if options.plot:
            (motion_report.plot_fidelity if options.fidelity else motion_report.plot_speed)(result, options.plot)
    except (InputError, OSError, torch.cuda.OutOfMemoryError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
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
    from clawfleet.bench.motion_fidelity import measure_fidelity

    weights = load_weights(load_manifest(options.weights or BUNDLED, seed=options.seed_pose))
    chains, chunks = options.chains or 8, options.chunks or 5
    return measure_fidelity(
        weights, chains=chains, chunks=chunks, steps=options.solver_steps, device=options.device, seed=options.seed
    )


def _whole(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"expected a whole number from {low} to {high}, found {text!r}")
        return int(text)

    return parse


def _several(parse: Callable[[str], int]) -> Callable[[str], list[int]]:
    return lambda text: [parse(part.strip()) for part in text.split(",")]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="clawfleet bench motion", description=__doc__)
    add = parser.add_argument
    add("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    add("--threads", type=_whole(1, os.cpu_count() or 1), help="for every solver (default: the usable cores)")
    add("--seed", type=_whole(0, 2**32 - 1), default=0, help="of weights and calls (default: 0)")
    add("--json", action="store_true", help="print the result as JSON")
    add("--plot", type=Path, metavar="FILE", help="also draw it, as .png, .svg or .pdf")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--weights", type=Path, metavar="MANIFEST", help="default: random, of paper size; for --fidelity, the bundled")
    add("--save-weights", type=Path, metavar="DIR", help="only write the random weights, 1.4 GB")
    add = parser.add_argument_group("speed").add_argument
    speed = [
        add("--batch", type=_several(_whole(1, 1024)), metavar="N,...", help="besides 1 (default: 64; CUDA: 256)"),
        add("--repeats", type=_whole(1, 100), help="default: 3, or 2 of a solve that takes over 10 s"),
        add(
            "--check", action="store_true", help="test whole chunks on the device, time it, and exit with 1 if it fails"
        ),
    ]
    add = parser.add_argument_group("fidelity").add_argument
    add("--fidelity", action="store_true", help="joint and root error of bfloat16 and of fewer solver steps")
    fidelity = [
        add("--solver-steps", type=_several(_whole(1, MAX_STEPS)), metavar="N,...", help="default: 1/2, 1/4 and 1/8"),
        add("--chains", type=_whole(1, 256), help="solved together (default: 8)"),
        add("--chunks", type=_whole(1, 100), help="in each chain (default: 5)"),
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


if __name__ == "__main__":
    sys.exit(main())
