"""A private Ray on this machine: loopback only, token-protected, silent to the outside, and gone afterwards."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from clawfleet.actors.ray_compat import start_local
from clawfleet.actors.ray_setup import node_environment, running

_TOKEN = secrets.token_hex(32)  # Ray reads it once in a process, so every run in this one has the same
_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, on Linux too: the node's address is loopback
    "RAY_AUTH_MODE": "token",  # other users of this machine can reach loopback
    "RAY_AUTH_TOKEN": _TOKEN,
}


@contextmanager
def local_ray() -> Iterator[None]:
    """Enter it from a thread that outlives the run: Ray's processes die with the thread that started them."""
    with mock.patch.dict(os.environ, node_environment() | _ENVIRONMENT), running(start_local):
        yield
