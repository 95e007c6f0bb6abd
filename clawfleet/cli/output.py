"""What the commands share: results on stdout, and the exit status.

Progress through a known number of things: a bar on a terminal, and a line now and then in a log.

The progress display: redrawn in place on a terminal, and a line now and then in a log.
"""

import io
import json
import logging
import math
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.live import Live
from rich.text import Text

from clawfleet.analysis.results import TASK_ANALYSES
from clawfleet.driver.progress import Progress, RunProgress

if TYPE_CHECKING:
    from clawfleet.analysis.base import RunResult


AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


class _LenientStderr(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def protect_streams() -> None:
    """No command fails for a character that its terminal lacks, or because nothing reads its progress any more."""
    if sys.stdout is sys.__stdout__ and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if (own := sys.__stderr__) and sys.stderr is own:
        raw = _LenientStderr(own.fileno(), "w", closefd=False)
        sys.stderr = io.TextIOWrapper(raw, own.encoding, "backslashreplace", write_through=True)


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def print_fields(fields: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(fields, indent=2))
        return
    for name, value in fields.items():
        print(f"{name}: {(', '.join(map(str, value)) or 'none') if isinstance(value, list) else value}")


def print_results(
    found: "RunResult | list[RunResult]", as_json: bool, more_keys: Sequence[dict[str, Any]] = (), more_text: str = ""
) -> None:
    """The last two are added to each run's JSON, or to the tables."""
    from clawfleet.analysis import billing, tables
    from clawfleet.analysis.base import recorded_verdict

    results = found if isinstance(found, list) else [found]
    if as_json:
        rows = [tables.result_as_json(result) for result in results]
        for row, keys in zip(rows, more_keys, strict=False):
            row.update(keys)
        print(
            json.dumps(
                {"runs": rows, "bill": billing.total_bill(results)} if isinstance(found, list) else rows[0], indent=2
            )
        )
    else:
        print(tables.format_results(results) + (f"\n\n{more_text}" if more_text else ""))
    if not all(result.complete or recorded_verdict(result) for result in results):
        raise typer.Exit(1)


LOG_EVERY_S = 10.0


class ProgressMeter:
    """A context manager, called as the work goes on. It reads "label: 3/10 unit, note"; a new label starts afresh."""

    def __init__(self, unit: str, label: str = "") -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

        console = Console(stderr=True)
        columns = BarColumn(), TimeRemainingColumn(), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
        self._task = self._bar.add_task(label, total=None)
        self._unit, self._label, self._live, self._logged_at = unit, label, console.is_interactive, -math.inf

    def __enter__(self) -> "ProgressMeter":
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def __call__(self, done: int, total: int, note: str = "", *, label: str | None = None) -> None:
        if label not in (None, self._label):
            self._label, self._logged_at = label, -math.inf
            self._bar.reset(self._task)
        count = f"{done:,}/{total:,} {self._unit}" if total else ""
        line = ": ".join(filter(None, [self._label, ", ".join(filter(None, [count, note]))]))
        if self._live:
            self._bar.update(self._task, completed=done, total=total or None, description=line)
        elif line and (done == total or time.monotonic() - self._logged_at >= LOG_EVERY_S):
            self._logged_at = time.monotonic()
            say(line)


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
            console.print(" | ".join(describe_progress(progress)))

    with ExitStack() as stack:
        logger, handler = logging.getLogger("clawfleet"), _ConsoleHandler(console)
        logger.addHandler(handler)
        stack.callback(logger.removeHandler, handler)
        news = logging.getLogger("clawfleet.driver")
        stack.callback(news.setLevel, news.level)
        news.setLevel(logging.INFO)
        if console.is_interactive:
            live = stack.enter_context(Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False))
            yield lambda progress: live.update(Text("\n".join(describe_progress(progress))), refresh=True)
        else:
            yield log


def describe_progress(progress: Progress) -> list[str]:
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
