"""`clawfleet metrics`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from clawfleet.cli.output import AsJson, print_results
from clawfleet.engine.userfiles import user_path


def metrics(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run's folder, a folder of runs, or the release's output.")],
    as_json: AsJson = False,
    write_json: Annotated[bool, Option("--write-json", help="Also write metrics_summary.json there.")] = False,
) -> None:
    """Print the paper's tables for a run, finished or not."""
    from clawfleet.analysis.results import SUMMARY, load_all, write_summary

    found = load_all(folder)
    for result in found if isinstance(found, list) else [found]:
        if write_json and not write_summary(result):
            why = "the run has no metrics" if result.complete else "the run is not complete"
            print(f"{result.output / SUMMARY} was not written: {why}", file=sys.stderr)
    if isinstance(found, list) and len({run.name for run in found}) < len(found):  # as in a sweep
        found = [replace(run, name=run.output.relative_to(user_path(folder)).as_posix()) for run in found]
    print_results(found, as_json)
