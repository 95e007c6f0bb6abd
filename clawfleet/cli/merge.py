"""`clawfleet merge`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from clawfleet.cli.output import AsJson, print_results


def merge(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Each shard's folder, of a run or of a sweep.")],
    output: Annotated[Path, Option(metavar="DIR", help="A folder that does not exist yet.")],
    as_json: AsJson = False,
) -> None:
    """Join the shards that --shard made into one run, and print its tables."""
    from clawfleet.analysis.results import load_all
    from clawfleet.runs.merge import merge_shards

    merge_shards(folders, output)
    print_results(load_all(output), as_json)
