"""The functions that run an evaluation from Python."""

import time

from clawfleet.analysis.base import RunResult
from clawfleet.driver.config import load_runs
from clawfleet.driver.launch import launch
from clawfleet.driver.sweep import SweepConfig, load_sweep
from clawfleet.engine.tasks.config import TaskConfig


def run(config: TaskConfig) -> RunResult:
    """Runs every episode, or as many as can be run: see the result's `complete` and `cause`.

    The config's type chooses the task, and `RunConfig` is HumanCLAW's. Raises `InputError` for a bad setting or file,
    before anything starts. Ctrl-C leaves the run resumable.
    """
    began = time.monotonic()
    return launch(*load_runs([config]), began=began)[0]


def sweep(config: SweepConfig) -> list[RunResult]:
    """Runs what is left of a sweep, and returns a result for each run, named by its model, setting and seed.

    Raises `InputError` for a bad setting or file, before anything starts. Ctrl-C leaves the sweep resumable.
    """
    began = time.monotonic()
    return launch(*load_sweep(config), began=began)
