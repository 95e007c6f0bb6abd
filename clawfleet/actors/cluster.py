"""Joining a Ray cluster as its driver."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock
from urllib.parse import urlsplit

from clawfleet.actors import ray_compat
from clawfleet.actors.ray_setup import DRIVER_ENVIRONMENT, WORKER_ENVIRONMENT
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
def joined(address: str) -> Iterator[None]:
    """Ray ends a driver's actors when it leaves or dies, and the cluster stays."""
    knock(address)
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


def knock(address: str) -> None:
    """Ray would go on trying for many minutes."""
    try:
        socket.create_connection(split_address(address), _KNOCK_S).close()
    except OSError as error:
        raise FleetError(f"--address {address}: no head answers there: {error.strerror or error}") from None
