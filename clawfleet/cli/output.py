"""What the commands print: results on stdout, and messages and progress on stderr."""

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

if TYPE_CHECKING:
    from rich.console import Console

    from clawfleet.analysis.base import RunResult
    from clawfleet.driver.progress import Progress, RunProgress

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_LOG_EVERY_S = 10.0  # between progress lines, when stderr is not a terminal
_MAX_RUNS_SHOWN = 20  # more would not fit a terminal


class _LenientStderr(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def protect_streams() -> None:
    """Keeps a command from failing on a character that its terminal lacks, or on a stderr that nobody reads."""
    if sys.stdout is sys.__stdout__ and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if (own := sys.__stderr__) and sys.stderr is own:
        raw = _LenientStderr(own.fileno(), "w", closefd=False)
        sys.stderr = io.TextIOWrapper(raw, own.encoding, "backslashreplace", write_through=True)


def say(line: str) -> None:
    """Prints a message for the user on stderr."""
    print(line, file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_fields(fields: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return print_json(fields)
    for name, value in fields.items():
        print(f"{name}: {(', '.join(map(str, value)) or 'none') if isinstance(value, list) else value}")


def print_results(
    found: "RunResult | list[RunResult]", as_json: bool, more_keys: Sequence[dict[str, Any]] = (), more_text: str = ""
) -> None:
    """Prints the tables of one run or several, and exits with 1 if any is incomplete.

    `more_keys` are added to each run's JSON, and `more_text` follows the tables.
    """
    from clawfleet.analysis import billing, tables
    from clawfleet.analysis.base import recorded_verdict

    results = found if isinstance(found, list) else [found]
    if as_json:
        rows = [tables.result_as_json(result) for result in results]
        for row, keys in zip(rows, more_keys, strict=False):
            row.update(keys)
        print_json({"runs": rows, "bill": billing.total_bill(results)} if isinstance(found, list) else rows[0])
    else:
        print(tables.format_results(results) + (f"\n\n{more_text}" if more_text else ""))
    if not all(result.complete or recorded_verdict(result) for result in results):
        raise typer.Exit(1)


class ProgressMeter:
    """Shows progress through a known number of items: a bar on a terminal, and an occasional line in a log.

    Enter it, then call it as the work goes on. It reads "label: 3/10 unit, note", and a new label restarts it.
    """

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
        elif line and (done == total or time.monotonic() - self._logged_at >= _LOG_EVERY_S):
            self._logged_at = time.monotonic()
            say(line)


@contextmanager
def progress_display() -> Iterator[Callable[["Progress"], None]]:
    """Yields the function that shows a launch's progress: redrawn on a terminal, or an occasional line in a log."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    logged_at = -math.inf

    def log(progress: "Progress") -> None:
        nonlocal logged_at
        if time.monotonic() - logged_at >= _LOG_EVERY_S:
            logged_at = time.monotonic()
            console.print(" | ".join(describe_progress(progress)))

    with ExitStack() as stack:
        logger, handler = logging.getLogger("clawfleet"), _ConsoleHandler(console)
        logger.addHandler(handler)
        stack.callback(logger.removeHandler, handler)
        driver_logger = logging.getLogger("clawfleet.driver")
        stack.callback(driver_logger.setLevel, driver_logger.level)
        driver_logger.setLevel(logging.INFO)
        if console.is_interactive:
            live = stack.enter_context(Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False))
            yield lambda progress: live.update(Text("\n".join(describe_progress(progress))), refresh=True)
        else:
            yield log


def describe_progress(progress: "Progress") -> list[str]:
    shown = progress.runs
    if len(shown) > _MAX_RUNS_SHOWN:
        shown = sorted(shown, key=lambda run: run.done == run.planned)[:_MAX_RUNS_SHOWN]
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


def _describe_run(run: "RunProgress") -> str:
    from clawfleet.analysis.results import TASK_ANALYSES

    names = {key: name for task in TASK_ANALYSES.values() for key, name in task.running.items()}
    scores = [
        f"{name} {rate:.0f}%" for key, name in names.items() if (rate := run.success_percent.get(key)) is not None
    ]
    line = f"{run.name}{' (simulated)' if run.simulated else ''}: {run.done}/{run.planned} {run.unit}"
    state = textwrap.shorten(run.state, 80, placeholder="...")
    return ", ".join(filter(None, [line, f"so far {' '.join(scores)}" if scores else "", run.paid, state]))


class _ConsoleHandler(logging.Handler):
    """Prints log messages through the console, so that they do not overwrite the live progress lines."""

    def __init__(self, console: "Console") -> None:
        super().__init__(logging.INFO)
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print("warning: " * (record.levelno >= logging.WARNING) + record.getMessage())
