"""What the commands share: results on stdout, and the exit status."""

import io
import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from clawfleet.analysis.results import RunResult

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
    from clawfleet.analysis import bill, tables
    from clawfleet.analysis.stopped import recorded_verdict

    results = found if isinstance(found, list) else [found]
    if as_json:
        rows = [tables.as_json(result) for result in results]
        for row, keys in zip(rows, more_keys, strict=False):
            row.update(keys)
        print(json.dumps({"runs": rows, "bill": bill.total(results)} if isinstance(found, list) else rows[0], indent=2))
    else:
        print(tables.render(results) + (f"\n\n{more_text}" if more_text else ""))
    if not all(result.complete or recorded_verdict(result) for result in results):
        raise typer.Exit(1)
