"""`clawfleet node`."""

from pathlib import Path
from typing import Annotated

from typer import Option


def node(
    address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="The head to join.  [default: be the head]")
    ] = None,
    port: Annotated[int, Option(min=0, max=65535, help="Where a head listens; 0 picks a free port.")] = 6379,
    ip: Annotated[str | None, Option(help="This machine's, as the other nodes reach it.")] = None,
    cores: Annotated[int | None, Option(min=0, help="For motion and simulators.  [default: all]")] = None,
    temp_dir: Annotated[
        Path | None, Option(metavar="DIR", help="For Ray's logs and for copies of weights, while the node is up.")
    ] = None,
) -> None:
    """Lend this machine to runs with --address, until stopped."""
    from clawfleet.actors.node_service import serve
    from clawfleet.engine.userfiles import user_path
    from clawfleet.runs.machine import usable_cpus

    folder = user_path(temp_dir) if temp_dir else None
    serve(address, port, ip, usable_cpus() if cores is None else cores, folder)
