"""What the commands print: results on stdout, and messages and progress on stderr."""

import io
import json
import math
import os
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from clawfleet.analysis.base import RunResult

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

LOG_EVERY_S = 10.0  # between progress lines, when stderr is not a terminal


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


def reserve_stdout() -> None:
    """Keeps stdout for `print` alone. What a subprocess or a C library writes to it goes to stderr from now on.

    This is never undone, since a C library may flush its buffer only when the process exits.
    """
    if (own := sys.__stdout__) and sys.stdout is own and sys.__stderr__:
        own.flush()
        sys.stdout = os.fdopen(os.dup(own.fileno()), "w", buffering=1, encoding=own.encoding, errors=own.errors)
        os.dup2(sys.__stderr__.fileno(), own.fileno())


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
        elif line and (done == total or time.monotonic() - self._logged_at >= LOG_EVERY_S):
            self._logged_at = time.monotonic()
            say(line)
