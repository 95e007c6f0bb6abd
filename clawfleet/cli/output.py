"""What the commands share: results on stdout, and the exit status."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from clawfleet.analysis.results import RunResult

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def print_fields(fields: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(fields, indent=2))
        return
    for name, value in fields.items():
        print(f"{name}: {(', '.join(map(str, value)) or 'none') if isinstance(value, list) else value}")


def print_results(found: "RunResult | list[RunResult]", as_json: bool) -> None:
    from clawfleet.analysis import bill, tables
    from clawfleet.analysis.stopped import recorded_verdict

    results = found if isinstance(found, list) else [found]
    if as_json:
        rows = [tables.as_json(result) for result in results]
        print(json.dumps({"runs": rows, "bill": bill.total(results)} if isinstance(found, list) else rows[0], indent=2))
    else:
        print(tables.render(results))
    if not all(result.complete or recorded_verdict(result) for result in results):
        raise typer.Exit(1)
