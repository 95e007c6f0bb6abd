"""`clawfleet status`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from clawfleet.cli.output import AsJson


def status(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run's folder, or a folder of runs such as a sweep's.")],
    as_json: AsJson = False,
) -> None:
    """Say where a live or stopped run stands, and what to do next."""
    from clawfleet.engine.userfiles import user_path
    from clawfleet.runs.status import find_runs, read_status
    from clawfleet.runs.status_report import render, together

    folder = user_path(folder)
    outputs = find_runs(folder)
    runs = [*map(read_status, outputs)]
    found = asdict(runs[0]) if outputs == [folder] else together(folder, runs)
    print(json.dumps(found, indent=2) if as_json else render(found))
    if not all(run.state == "complete" or run.stopped_early for run in runs):
        raise Exit(1)
