"""Serving as a node of a Ray cluster, as `ray start --block` would with clawfleet's settings."""

import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from clawfleet.actors import ray_compat
from clawfleet.actors.cluster import authentication, knock
from clawfleet.actors.ray_setup import KEEP_LOGS, node_environment, running
from clawfleet.engine.ports import FleetError
from clawfleet.errors import InputError


def serve(address: str | None, port: int, ip: str | None, cores: int, folder: Path | None) -> None:
    """Until it is stopped, or its head is. With no `address`, this is the head."""
    os.environ.update(node_environment() | authentication())
    ray_compat.check_internals()
    if not ray_compat.has_token():
        raise InputError("RAY_AUTH_TOKEN: not set; every node and driver of a cluster needs the same secret")
    if address:
        knock(address)
    start = partial(ray_compat.ClusterNode, head=address and address.strip(), port=port, ip=ip, cores=cores)
    with running(start, folder) as node:
        print(f"Node {node.ip} is up with {cores} cores. Its cluster is --address {node.head_address}", flush=True)
        while not (dead := node.dead_process()):
            time.sleep(1)
        words = ""
        with suppress(OSError):
            words = " ".join((node.logs / f"{dead}.err").read_text(errors="replace").split())[:300]
        raise FleetError(
            f"Ray's {dead} has ended, as it does when the head is gone{words and ': '}{words}; "
            f"{KEEP_LOGS}=1 keeps Ray's logs"
        )
