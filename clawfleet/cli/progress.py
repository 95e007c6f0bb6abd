"""The progress display: redrawn in place on a terminal, and a line now and then in a log."""

import logging
import math
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from rich.console import Console
from rich.live import Live
from rich.text import Text

from clawfleet.analysis.results import TASK_ANALYSES
from clawfleet.cli.output import LOG_EVERY_S
from clawfleet.driver.progress import Progress, RunProgress

_MOST_RUNS = 20  # a longer view would not fit a terminal
_SCORES = {rate: name for task in TASK_ANALYSES.values() for rate, name in task.running.items()}


@contextmanager
def progress_display() -> Iterator[Callable[[Progress], None]]:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    logged_at = -math.inf

    def log(progress: Progress) -> None:
        nonlocal logged_at
        if time.monotonic() - logged_at >= LOG_EVERY_S:
            logged_at = time.monotonic()
            console.print(" | ".join(describe(progress)))

    with ExitStack() as stack:
        logger, handler = logging.getLogger("clawfleet"), _ConsoleHandler(console)
        logger.addHandler(handler)
        stack.callback(logger.removeHandler, handler)
        news = logging.getLogger("clawfleet.driver")
        stack.callback(news.setLevel, news.level)
        news.setLevel(logging.INFO)
        if console.is_interactive:
            live = stack.enter_context(Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False))
            yield lambda progress: live.update(Text("\n".join(describe(progress))), refresh=True)
        else:
            yield log


def describe(progress: Progress) -> list[str]:
    shown = progress.runs
    if len(shown) > _MOST_RUNS:
        shown = sorted(shown, key=lambda run: run.done == run.planned)[:_MOST_RUNS]
    runs = [_describe_run(run) for run in shown]
    if len(progress.runs) > 1:
        done, planned = (sum(getattr(run, count) for run in progress.runs) for count in ("done", "planned"))
        runs.append(f"all {len(progress.runs)} runs: {done}/{planned} {shown[0].unit}")
    if progress.starting:
        return [*runs, "starting the fleet"]
    parts = [f"{progress.steps_per_s:.1f} steps/s"]
    if progress.waiting:
        parts.append("waiting on " + ", ".join(f"{what} {count}" for what, count in progress.waiting.items()))
    if progress.seconds_left is not None:
        parts.append(f"about {timedelta(seconds=round(progress.seconds_left))} left")
    return [*runs, "; ".join(parts)]


def _describe_run(run: RunProgress) -> str:
    scores = [
        f"{name} {value:.0f}%" for key, name in _SCORES.items() if (value := run.success_percent.get(key)) is not None
    ]
    line = f"{run.name}{' (simulated)' if run.simulated else ''}: {run.done}/{run.planned} {run.unit}"
    state = textwrap.shorten(run.state, 80, placeholder="...")
    return ", ".join(filter(None, [line, f"so far {' '.join(scores)}" if scores else "", run.paid, state]))


class _ConsoleHandler(logging.Handler):
    """Prints through the console, which keeps a message clear of the live lines."""

    def __init__(self, console: Console) -> None:
        super().__init__(logging.INFO)
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print("warning: " * (record.levelno >= logging.WARNING) + record.getMessage())
