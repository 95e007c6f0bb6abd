"""What a launch is given: a `RunSpec` for each run, and the options that they share."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from clawfleet.actors.ray_compat import check_version
from clawfleet.actors.ray_setup import split_address
from clawfleet.analysis.early_stopping import EarlyStop
from clawfleet.driver.costs import check_budget
from clawfleet.engine.store.manifest import MANIFEST_FILE
from clawfleet.engine.tasks.base import Task, task_class
from clawfleet.engine.tasks.config import RunConfig, TaskConfig
from clawfleet.errors import InputError
from clawfleet.schedulers.budget import BudgetLimit


class RunSpec(NamedTuple):
    """One of the runs that share a fleet."""

    task: Task
    model: str  # runs with the same model name share a rate limiter, a budget and a limit on live episodes
    label: str  # its name in messages and tables


@dataclass(frozen=True, kw_only=True)
class LaunchOptions:
    folder: Path  # for files that belong to no single run
    budgets: Mapping[str, BudgetLimit] = field(default_factory=dict)  # by model
    overall_budget: BudgetLimit | None = None
    labels: Mapping[Path, str] = field(default_factory=dict)  # of all of a sweep's runs, in this launch or not
    early_stop: EarlyStop | None = None
    pilot: int = 0  # if not 0, only so many episodes of each run are run

    def other_runs(self, runs: Sequence[RunSpec]) -> dict[Path, str]:
        """The folders and models of a sweep's runs that are not in this launch. They count toward its budgets."""
        paths = self.folder.glob(f"*/*/seed-*/{MANIFEST_FILE}") if self.labels else ()
        launched = {run.task.output for run in runs}
        return {path.parent: path.parents[2].name for path in paths if path.parent not in launched}

    def check_budgets(self, runs: Sequence[RunSpec]) -> None:
        """Raises `InputError` if a budget could not be enforced."""
        for run in runs:
            for limit in filter(None, (self.budgets.get(run.model), self.overall_budget)):
                if run.task.model:
                    check_budget(limit, run.task.model, run.model)


def load_runs(configs: Sequence[TaskConfig], keyless: bool = False) -> tuple[list[RunSpec], LaunchOptions]:
    """Loads runs that share a fleet, which the first one's resources define, but no rate limiter or budget."""
    runs: list[RunSpec] = []
    budgets = {}
    for config in configs:
        task = load_task(config, keyless=keyless)
        name = task.model.model if task.model else task.agent_name
        runs.append(RunSpec(task, f"{name} {len(runs)}" if runs else name, name))
        if config.budget is not None:
            budgets[runs[-1].model] = BudgetLimit.read(config.budget, "--budget")
    options = LaunchOptions(folder=runs[0].task.output, budgets=budgets)
    options.check_budgets(runs)
    return runs, options


def load_task(config: TaskConfig, like: Task | None = None, keyless: bool = False) -> Task:
    """Makes the config's task and checks its inputs. `like` is a run of the same sweep, whose inputs are reused."""
    task = task_class(config.task)(config, keyless)
    check_ray(config)
    if like:
        vars(task).update({name: value for name, value in vars(like).items() if name in task.shared_inputs})
    task.check_inputs()
    return task


def check_ray(config: TaskConfig) -> None:
    """Raises `InputError` if the run could not start Ray or join its cluster."""
    if config.serial:
        return
    if isinstance(config, RunConfig) and config.address is not None:
        split_address(config.address)
    check_version()
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        raise InputError("Ray is already running in this process; call ray.shutdown() first, or run serially")
