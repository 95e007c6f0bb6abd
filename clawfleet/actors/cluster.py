"""Joining a Ray cluster as its driver.

Serving as a node of a Ray cluster, as `ray start --block` would with clawfleet's settings.
"""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

from clawfleet.actors import ray_compat
from clawfleet.actors.local import DRIVER_ENVIRONMENT, KEEP_LOGS, WORKER_ENVIRONMENT, managed_ray, node_environment
from clawfleet.engine.ports import FleetError
from clawfleet.errors import InputError

_KNOCK_S = 10.0


def split_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address.strip()}")
        if parts.hostname and parts.port and parts.netloc == address.strip():
            return parts.hostname, parts.port
    except (ValueError, AttributeError):
        pass
    raise InputError(f"--address: expected the head's HOST:PORT, such as node1:6379, found {address!r}")


@contextmanager
def join_cluster(address: str) -> Iterator[None]:
    """Ray ends a driver's actors when it leaves or dies, and the cluster stays."""
    check_reachable(address)
    with mock.patch.dict(os.environ, DRIVER_ENVIRONMENT | authentication()):
        ray_compat.check_internals()
        import ray

        try:
            ray_compat.connect(address.strip(), WORKER_ENVIRONMENT)
        except Exception as error:
            raise FleetError(f"--address {address}: could not join: {' '.join(str(error).split())}") from error
        try:
            yield
        finally:
            ray.shutdown()


def authentication() -> dict[str, str]:
    """Without it, whoever reaches a node's ports can run code there."""
    return {"RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token")}


def check_reachable(address: str) -> None:
    """Ray would go on trying for many minutes."""
    try:
        socket.create_connection(split_address(address), _KNOCK_S).close()
    except OSError as error:
        raise FleetError(f"--address {address}: no head answers there: {error.strerror or error}") from None


def serve_node(address: str | None, port: int, ip: str | None, cores: int, folder: Path | None) -> None:
    """Until it is stopped, or its head is. With no `address`, this is the head."""
    os.environ.update(node_environment() | authentication())
    ray_compat.check_internals()
    if not ray_compat.has_token():
        raise InputError("RAY_AUTH_TOKEN: not set; every node and driver of a cluster needs the same secret")
    if address:
        check_reachable(address)
    start = partial(ray_compat.ClusterNode, head=address and address.strip(), port=port, ip=ip, cores=cores)
    with managed_ray(start, folder) as node:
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
