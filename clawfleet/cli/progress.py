"""The progress of a launch: one bar on a terminal, and an occasional line in a log."""

import logging
import math
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from clawfleet.analysis.billing import format_dollars
from clawfleet.analysis.results import TASK_ANALYSES
from clawfleet.cli.output import LOG_EVERY_S
from clawfleet.driver.progress import Progress, RunProgress
from clawfleet.utils.markup import printable

_MAX_RUNS_SHOWN = 20


@contextmanager
def progress_display() -> Iterator[Callable[[Progress], None]]:
    """Yields the function that shows a launch's progress. Meanwhile log messages are printed above it."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    logged_at = -math.inf

    def log(progress: Progress) -> None:
        nonlocal logged_at
        if time.monotonic() - logged_at >= LOG_EVERY_S:
            logged_at = time.monotonic()
            console.print(" | ".join(describe_progress(progress)), soft_wrap=True)

    with ExitStack() as stack:
        logger, handler = logging.getLogger("clawfleet"), _ConsoleHandler(console)
        logger.addHandler(handler)
        stack.callback(logger.removeHandler, handler)
        driver_logger = logging.getLogger("clawfleet.driver")
        stack.callback(driver_logger.setLevel, driver_logger.level)
        driver_logger.setLevel(logging.INFO)
        if console.is_interactive:
            live = stack.enter_context(Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False))
            yield lambda progress: live.update(_fitted(progress, console), refresh=True)
        else:
            yield log


def _fitted(progress: Progress, console: Console) -> RenderableType:
    """The display with as many runs as the terminal has room for. What scrolls off its top could not be erased."""
    for most in range(min(len(progress.runs), _MAX_RUNS_SHOWN), -1, -1):
        display = _with_bar(describe_progress(progress, most), progress.share_done, console.width)
        if len(console.render_lines(display, pad=False)) < console.height:
            break
    return display


def _with_bar(lines: Sequence[str], share_done: float, width: int) -> RenderableType:
    headline, *details = lines
    first = Table.grid(padding=(0, 1))
    first.add_row(ProgressBar(1, share_done, width=max(8, min(40, width - 70))), Text(headline))
    return Group(first, *(Text(line, style="dim") for line in details))


def describe_progress(progress: Progress, most_runs: int = _MAX_RUNS_SHOWN) -> list[str]:
    """The text beside the bar, then the lines below it: one for each run, and what the launch is doing."""
    runs = progress.runs
    done, planned = sum(run.done for run in runs), sum(run.planned for run in runs)
    headline = [f"{done}/{planned} {runs[0].unit}", _scores(runs[0]) if len(runs) == 1 else "", _spend(runs)]
    if progress.seconds_left is not None:
        headline.append(f"{timedelta(seconds=round(progress.seconds_left))} left")
    if len(runs) == 1:
        details = [f"{_name(runs[0])}: {_joined(_state(runs[0]), _activity(progress))}"]
    else:
        hidden = max(0, len(runs) - most_runs)  # then runs that wait or have stopped come first, and finished ones last
        shown = sorted(runs, key=lambda run: (run.done == run.planned, not run.state)) if hidden else runs
        more = [f"and {hidden} more, which `clawfleet status` lists"] if hidden else []
        details = [*map(_describe_run, shown[:most_runs]), *more, _activity(progress)]
    return [printable(line) for line in (_joined(*headline), *details)]


def _describe_run(run: RunProgress) -> str:
    return f"{_name(run)}: {_joined(f'{run.done}/{run.planned} {run.unit}', _scores(run), _spend([run]), _state(run))}"


def _activity(progress: Progress) -> str:
    if progress.starting:
        return "starting up"
    if progress.replaying:
        return f"replaying the steps of earlier launches; episodes to go: {progress.replaying}"
    waits = ", ".join(f"{what} {count}" for what, count in progress.waiting.items())
    return f"{progress.steps_per_s:.1f} steps/s" + f"; waiting on {waits}" * bool(waits)


def _name(run: RunProgress) -> str:
    return run.name + " (simulated)" * run.simulated


def _state(run: RunProgress) -> str:
    return textwrap.shorten(run.state, 80, placeholder="...")


def _scores(run: RunProgress) -> str:
    names = {key: name for task in TASK_ANALYSES.values() for key, name in task.running.items()}
    return " ".join(f"{names[key]} {rate:.0f}%" for key, rate in run.success_percent.items() if rate is not None)


def _spend(runs: Sequence[RunProgress]) -> str:
    """Dollars for the models that have a price, and tokens for the others."""
    priced = [run.dollars for run in runs if run.tokens and run.dollars is not None]
    tokens = sum(run.tokens for run in runs if run.dollars is None)
    parts = [format_dollars(sum(priced)) if priced else "", f"{tokens:,.0f} tokens" if tokens else ""]
    return " and ".join(filter(None, parts))


def _joined(*parts: str) -> str:
    return ", ".join(filter(None, parts))


class _ConsoleHandler(logging.Handler):
    """Prints log messages through the console, so that they do not overwrite the bar."""

    def __init__(self, console: Console) -> None:
        super().__init__(logging.INFO)
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print("warning: " * (record.levelno >= logging.WARNING) + record.getMessage(), soft_wrap=True)
