"""The motion benchmarks' results as tables and plots."""

from pathlib import Path
from textwrap import indent
from typing import Any

from clawfleet.bench import report
from clawfleet.engine.motion.solver import PRECISIONS

_ERRORS = {"joint_mm": "joint mm", "joint_degrees": "joint °", "root_mm": "root mm", "root_degrees": "root °"}


def describe_speed(result: dict[str, Any]) -> str:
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
        lines.append(f"{name}: {_form(solvers[name]['checks'])}{padding}")
    if not result["hardware"]["bfloat16_instructions"] and "gpu" not in result["hardware"]:
        lines += ["", "This CPU has no x86 bfloat16 instructions: bfloat16 ran on float32 kernels and gains nothing."]
    return "\n".join(lines)


def describe_check(result: dict[str, Any]) -> str:
    lines = [report.heading(result), "{weights} on {device}".format(**result["workload"])]
    for name, found in result["precisions"].items():
        lines += ["", f"{name}: {_verdict(found['passed'])}"]
        if "checks" in found:
            lines.append(f"  started in {found['start_up_s']:.1f} s, with {_form(found['checks'])}")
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


def describe_fidelity(result: dict[str, Any]) -> str:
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
    return "\n".join([*lines, "", "`other noise` is the yardstick: two runs that differ only in their seed."])


def plot_speed(result: dict[str, Any], path: Path) -> None:
    plain = result["solvers"]["plain"]
    with report.plot(path, _title(result)) as (axes,):
        for name in PRECISIONS:
            timings = result["solvers"][name]["batches"]
            sizes = [timing["batch"] for timing in timings]
            median, low, high = ([timing["spread"][key] for timing in timings] for key in ("median", "min", "max"))
            axes.plot(sizes, median, marker="o", label=f"batched {name}")
            axes.fill_between(sizes, low, high, alpha=0.2)
        axes.axhline(plain["chunks_per_s"], color="gray", linestyle="--", label="plain float32")
        axes.set_xscale("log", base=2)
        axes.set_xticks(sizes, map(str, sizes))
        axes.set(xlabel="calls in the batch", ylabel="chunks a second", ylim=(0, None))
        axes.legend(frameon=False)


def plot_fidelity(result: dict[str, Any], path: Path) -> None:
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


def _form(checks: dict[str, Any]) -> str:
    """The form of the solver that passed its start-up check."""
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
