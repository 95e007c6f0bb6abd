"""What every Ray that clawfleet starts has in common: its environment, its private folder, and its clean-up.

A private Ray on this machine: loopback only, token-protected, silent to the outside, and gone afterwards.

Joining a Ray cluster as its driver.

Serving as a node of a Ray cluster, as `ray start --block` would with clawfleet's settings.
"""

import logging
import os
import re
import secrets
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar
from unittest import mock
from urllib.parse import urlsplit

import psutil

from clawfleet.actors import ray_compat
from clawfleet.actors.janitor import kill, marker_environment, remove, start_janitor, with_descendants
from clawfleet.actors.ray_compat import start_local
from clawfleet.engine.ports import FleetError
from clawfleet.errors import InputError

T = TypeVar("T")

_log = logging.getLogger(__name__)
_TRIES = 3
_OPEN_FILES = 65_536
_SHORT_PLACES = ("/tmp", "/var/tmp", "/dev/shm")
KEEP_LOGS = "CLAWFLEET_KEEP_RAY_LOGS"
WORKER_ENVIRONMENT = {
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # the motion server is told its device
    "OMP_NUM_THREADS": "1",  # the motion server sets its own
    "OPENBLAS_NUM_THREADS": "1",
}
DRIVER_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # workers use their node's interpreter
}


def node_environment() -> dict[str, str]:
    """Set it before Ray is imported."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return WORKER_ENVIRONMENT | DRIVER_ENVIRONMENT | ray_compat.node_settings(cores)


@contextmanager
def managed_ray(start: Callable[[Path], T], parent: Path | None = None) -> Iterator[T]:
    """Calls `start` with a private folder for Ray, made under `parent` or the temporary directory.

    Afterwards the processes that it started are ended and the folder is removed, even if this process is killed.
    Ray gives its own agents a fixed 15 s to start, which a busy machine or a cold network disk can exceed, so a start
    that fails is tried again.
    """
    ray_compat.check_internals()
    from ray.exceptions import AuthenticationError

    _allow_open_files()
    with ExitStack() as stack:
        for tries_left in reversed(range(_TRIES)):
            try:
                started = stack.enter_context(_running_once(start, parent))
                break
            except FleetError as error:
                if not tries_left or isinstance(error.__cause__, AuthenticationError):
                    raise
                _log.warning("%s Trying again.", error)
        yield started


@contextmanager
def _running_once(start: Callable[[Path], T], parent: Path | None) -> Iterator[T]:
    mark = secrets.token_hex(16)
    with private_folder(parent) as (folder, to_remove), start_janitor(mark, to_remove):
        others = set(psutil.Process().children())
        roots: set[psutil.Process] = set()
        try:
            # With TMPDIR there, the temporary files of an actor that is killed are removed too.
            with mock.patch.dict(os.environ, marker_environment(mark), TMPDIR=str(folder)):
                try:
                    started = start(folder)
                except Exception as error:
                    raise FleetError(f"Ray did not start: {' '.join(str(error).split())}") from error
            roots = set(psutil.Process().children()) - others
            yield started
        finally:
            family = with_descendants(roots or set(psutil.Process().children()) - others)
            ray_compat.shutdown()
            kill(family)  # a worker busy in native code would linger
            psutil.wait_procs(family, timeout=1)


@contextmanager
def private_folder(parent: Path | None = None) -> Iterator[tuple[Path, list[Path]]]:
    """Gives a folder for Ray, and the folders that are removed at the end.

    Ray opens its folder to all users, so that lies inside one that only this user can enter. Ray's sockets and command
    lines need a short and plain path; if the folder has none, it is reached through a link in /tmp.
    """
    default = Path(tempfile.gettempdir())  # also fixes Python's choice before TMPDIR is changed for Ray
    parent = parent or Path(os.environ.get("RAY_TMPDIR") or default)
    try:
        parent.mkdir(parents=True, exist_ok=True)
        made = [_new_folder(parent.absolute())]
    except OSError as error:
        raise InputError(f"cannot make a temporary folder in {parent}: {error.strerror or error}") from None
    try:
        folder = made[0] / "ray"
        folder.mkdir()
        if not _suits_ray(folder):
            made.append(_new_short_folder(parent))
            link = made[1] / "ray"
            link.symlink_to(folder)
            folder = link if _suits_ray(link) else made[1] / "local"  # some filesystems hold no sockets
            folder.mkdir(exist_ok=True)
        if os.environ.get(KEEP_LOGS) == "1":
            _log.warning("Ray's logs are kept in %s", folder.resolve())
            made = [each for each in made if each.resolve() != folder.resolve().parent]
        yield folder, made
    finally:
        remove(made)


def _new_folder(parent: Path | str) -> Path:
    return Path(tempfile.mkdtemp(prefix="clawfleet-", dir=parent))


def _new_short_folder(unsuitable: Path) -> Path:
    for place in _SHORT_PLACES:
        with suppress(OSError):
            return _new_folder(place)
    raise InputError(
        f"Ray's sockets cannot be in {unsuitable}, and none of {', '.join(_SHORT_PLACES)} can be written; "
        "set TMPDIR to a local folder whose path has at most 17 characters"
    )


def _suits_ray(folder: Path) -> bool:
    if len(str(folder)) > ray_compat.LONGEST_FOLDER or not re.fullmatch(r"[\w./-]+", str(folder), re.ASCII):
        return False
    try:
        with socket.socket(socket.AF_UNIX) as trial:
            trial.bind(str(folder / "trial"))
        (folder / "trial").unlink()
    except OSError:
        return False
    return True


def _allow_open_files() -> None:
    """Ray's processes inherit the limit. A host needs a socket for each request, and the usual limit is 1,024."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower limit than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


_TOKEN = secrets.token_hex(32)  # Ray reads it once in a process, so every run in this one has the same
_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, on Linux too: the node's address is loopback
    "RAY_AUTH_MODE": "token",  # other users of this machine can reach loopback
    "RAY_AUTH_TOKEN": _TOKEN,
}


@contextmanager
def local_ray() -> Iterator[None]:
    """Enter it from a thread that outlives the run: Ray's processes die with the thread that started them."""
    with mock.patch.dict(os.environ, node_environment() | _ENVIRONMENT), managed_ray(start_local):
        yield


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
