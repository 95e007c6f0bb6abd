"""Simulated models of unequal latency in one sweep, against the slowest of them alone."""

import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from clawfleet.api import sweep
from clawfleet.bench import report
from clawfleet.bench.demo import simulated_model
from clawfleet.driver.sweep import SweepConfig
from clawfleet.engine.ports import FleetError
from clawfleet.mock.settings import MockSettings

_SPREAD = 8  # the slowest model's latency over the quickest's


def measure(models: int, slowest_s: float, flags: dict[str, Any], say: Callable[[str], None]) -> dict[str, Any]:
    """The slowest model gets the same replies and latencies both times."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="clawfleet-bench-")))
        latencies = np.geomspace(slowest_s, slowest_s / _SPREAD, models).tolist()
        paths = [stack.enter_context(simulated_model(MockSettings(latency_s=each))) for each in latencies]
        rows = (f'[[models]]\nname = "m{n}"\nconfig = {json.dumps(str(path))}\n' for n, path in enumerate(paths))
        (folder / "sweep.toml").write_text("".join(rows), encoding="utf-8")
        config, timed = SweepConfig(file=folder / "sweep.toml", flags=flags), {}
        for name, only in (("together", []), ("alone", ["m0"])):  # this order gives the sweep the cold start
            say(name)
            timed[name] = _timed(replace(config, output=folder / name, only=only))
    ratios = {key: timed["together"][key] / timed["alone"][key] for key in ("wall_s", "playing_s")}
    return {**timed, "ratio": ratios, "latencies_s": latencies, "workload": flags, "hardware": report.hardware()}


def describe(result: dict[str, Any]) -> str:
    rows = [["", "wall s", "playing s", "steps", "cores busy"]]
    for name, title in (("alone", "the slowest alone"), ("together", f"all {len(result['latencies_s'])}")):
        row = result[name]
        rows.append(
            [title, f"{row['wall_s']:.1f}", f"{row['playing_s']:.1f}", str(row["steps"]), f"{row['cores']:.0%}"]
        )
    return report.table([*rows, ["ratio", *(f"{ratio:.2f}" for ratio in result["ratio"].values()), "", ""]])


def _timed(config: SweepConfig) -> dict[str, float]:
    began = time.monotonic()
    results = sweep(config)
    if cause := next((result.cause for result in results if result.cause), None):
        raise FleetError(cause)
    timing = results[0].timing
    assert timing
    return {
        "wall_s": time.monotonic() - began,
        "playing_s": timing["playing_s"],
        "steps": sum(result.health["steps"] for result in results),
        "cores": timing["use"]["cores"],
    }
