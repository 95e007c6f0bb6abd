"""`clawfleet metrics`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from clawfleet.cli.output import AsJson, print_results


def metrics(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run's folder, or a folder of runs.")],
    as_json: AsJson = False,
) -> None:
    """Print the paper's tables for a run, finished or not."""
    from clawfleet.analysis.results import load_run, runs_below

    runs = runs_below(folder)
    print_results([load_run(run) for run in runs] if runs else load_run(folder), as_json)
