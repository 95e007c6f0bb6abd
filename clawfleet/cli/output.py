"""What the commands share: results on stdout, progress on stderr, and the exit status."""

import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from clawfleet.runs.config import RunConfig

if TYPE_CHECKING:
    from clawfleet.analysis.results import RunResult

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def run_with_progress(configs: Sequence[RunConfig], advice: str) -> list["RunResult"]:
    """`advice` says what to do about a run that stopped early."""
    try:
        from clawfleet.cli.progress import progress_display
        from clawfleet.runs.launch import run_together

        with progress_display() as display:
            results = run_together(configs, display)
    except KeyboardInterrupt:
        print(f"interrupted; {advice}", file=sys.stderr)
        raise typer.Exit(130) from None
    for result in results:
        if not result.complete:
            left = f"{len(result.unfinished)} of {result.planned} episodes are unfinished"
            print(f"error: {result.cause}\n{left}; {advice}", file=sys.stderr)
    return results


def print_fields(fields: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(fields, indent=2))
        return
    for name, value in fields.items():
        print(f"{name}: {(', '.join(map(str, value)) or 'none') if isinstance(value, list) else value}")


def print_results(found: "RunResult | list[RunResult]", as_json: bool) -> None:
    from clawfleet.analysis import tables

    results = found if isinstance(found, list) else [found]
    if as_json:
        rows = [tables.as_json(result) for result in results]
        print(json.dumps({"runs": rows} if isinstance(found, list) else rows[0], indent=2))
    else:
        print(tables.render(results))
    if not all(result.complete for result in results):
        raise typer.Exit(1)
