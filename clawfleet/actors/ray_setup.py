"""Starting Ray, or joining it.

`local_ray` starts a private Ray on this machine, `join_cluster` connects a driver to a cluster, and `serve_node` runs
one node of a cluster. Any Ray that clawfleet starts has a private folder, and is cleaned up however its owner ends.
`shared_ray` is for a process that does other work too, such as a trainer, and may have a Ray of its own.
"""

import logging
import os
import re
import secrets
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar
from unittest import mock
from urllib.parse import urlsplit

import psutil

from clawfleet.actors import ray_compat
from clawfleet.actors.janitor import kill, marker_environment, remove, start_janitor, with_descendants
from clawfleet.engine.ports import FleetError
from clawfleet.errors import InputError
from clawfleet.utils.lifetimes import SharedResources, in_own_thread

T = TypeVar("T")

_log = logging.getLogger(__name__)
_TRIES = 3
_CONNECT_TIMEOUT_S = 10.0
_OPEN_FILES = 65_536
_SHORT_PARENTS = ("/tmp", "/var/tmp", "/dev/shm")
KEEP_LOGS = "CLAWFLEET_KEEP_RAY_LOGS"
_WORKER_ENVIRONMENT = {
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # the motion server is told its device
    "OMP_NUM_THREADS": "1",  # the motion server sets its own
    "OPENBLAS_NUM_THREADS": "1",
}
_DRIVER_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # workers use their node's interpreter
}
_TOKEN = secrets.token_hex(32)  # Ray reads it once in a process, so every run in this one has the same
_LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, on Linux too: the node's address is loopback
    "RAY_AUTH_MODE": "token",  # other users of this machine can reach loopback
    "RAY_AUTH_TOKEN": _TOKEN,
}
_private_ray = SharedResources()


@contextmanager
def local_ray() -> Iterator[None]:
    """Runs a private Ray: on loopback only, protected by a token, and making no outside connection.

    Enter it from a thread that outlives the run, since Ray's processes die with the thread that started them.
    """
    with _variables(_LOCAL_ENVIRONMENT), ExitStack() as stack:
        # Only Ray's processes keep these. They would limit the caller's own model to one thread.
        with _variables(_node_environment()):
            stack.enter_context(_managed_ray(ray_compat.start_local))
        yield


@contextmanager
def shared_ray() -> Iterator[dict[str, str]]:
    """Uses the Ray that this process is connected to, or else a private one that lasts until its last user has left.

    Any thread may enter and leave it. It yields the variables that actors must be given.
    """
    with _private_ray.lock:
        theirs = not _private_ray and "ray" in sys.modules and sys.modules["ray"].is_initialized()
    if theirs:
        ray_compat.check_version()
        # An actor reserves no GPU, and must see those of this process under the same numbers.
        yield _WORKER_ENVIRONMENT | {name: os.environ[name] for name in ["CUDA_VISIBLE_DEVICES"] if name in os.environ}
    else:
        with _private_ray.use("ray", _local_ray_in_thread):
            yield {}


@contextmanager
def _local_ray_in_thread() -> Iterator[None]:
    with ExitStack() as stack:
        with ray_compat.sigterm_kept():
            stack.enter_context(in_own_thread(local_ray(), "ray"))
        try:
            yield
        finally:
            with ray_compat.sigterm_kept():
                stack.close()


@contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for the block. Others that the caller changes meanwhile stay changed."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def join_cluster(address: str) -> Iterator[None]:
    """Connects this process as a driver. Ray ends a driver's actors when it leaves or dies, and the cluster stays."""
    _check_reachable(address)
    with mock.patch.dict(os.environ, _DRIVER_ENVIRONMENT | _authentication()):
        ray_compat.check_internals()
        import ray

        try:
            ray_compat.connect(address.strip(), _WORKER_ENVIRONMENT)
        except Exception as error:
            raise FleetError(f"--address {address}: could not join: {' '.join(str(error).split())}") from error
        try:
            yield
        finally:
            ray.shutdown()


def serve_node(address: str | None, port: int, ip: str | None, cores: int, folder: Path | None) -> None:
    """Runs a node, as `ray start --block` would, until it or its head is stopped. With no `address` it is the head."""
    os.environ.update(_node_environment() | _authentication())
    ray_compat.check_internals()
    if not ray_compat.has_token():
        raise InputError("RAY_AUTH_TOKEN: not set; every node and driver of a cluster needs the same secret")
    if address:
        _check_reachable(address)
    start = partial(ray_compat.ClusterNode, head=address and address.strip(), port=port, ip=ip, cores=cores)
    with _managed_ray(start, folder) as node:
        print(f"Node {node.ip} is up with {cores} cores. Its cluster is --address {node.head_address}", flush=True)
        while not (dead := node.dead_process()):
            time.sleep(1)
        output = ""
        with suppress(OSError):
            output = " ".join((node.logs / f"{dead}.err").read_text(errors="replace").split())[:300]
        raise FleetError(
            f"Ray's {dead} has ended, as it does when the head is gone{output and ': '}{output}; "
            f"{KEEP_LOGS}=1 keeps Ray's logs"
        )


def _node_environment() -> dict[str, str]:
    """The variables for a node's processes. They must be set before Ray is imported."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return _WORKER_ENVIRONMENT | _DRIVER_ENVIRONMENT | ray_compat.node_settings(cores)


@contextmanager
def _managed_ray(start: Callable[[Path], T], parent: Path | None = None) -> Iterator[T]:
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
                started = stack.enter_context(_managed_ray_once(start, parent))
                break
            except FleetError as error:
                if not tries_left or isinstance(error.__cause__, AuthenticationError):
                    raise
                _log.warning("%s Trying again.", error)
        yield started


@contextmanager
def _managed_ray_once(start: Callable[[Path], T], parent: Path | None) -> Iterator[T]:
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
            processes = with_descendants(roots or set(psutil.Process().children()) - others)
            ray_compat.shutdown()
            kill(processes)  # a worker busy in native code would linger
            psutil.wait_procs(processes, timeout=1)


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
    for place in _SHORT_PARENTS:
        with suppress(OSError):
            return _new_folder(place)
    raise InputError(
        f"Ray's sockets cannot be in {unsuitable}, and none of {', '.join(_SHORT_PARENTS)} can be written; "
        "set TMPDIR to a local folder whose path has at most 17 characters"
    )


def _suits_ray(folder: Path) -> bool:
    """Whether the path is short and plain enough for Ray, on a filesystem that supports sockets."""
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
    """Raises the limit on open files, usually 1,024, which Ray's processes inherit. Each request needs a socket."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower limit than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def split_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address.strip()}")
        if parts.hostname and parts.port and parts.netloc == address.strip():
            return parts.hostname, parts.port
    except (ValueError, AttributeError):
        pass
    raise InputError(f"--address: expected the head's HOST:PORT, such as node1:6379, found {address!r}")


def _authentication() -> dict[str, str]:
    """Turns token authentication on by default. Without it, whoever reaches a node's ports can run code there."""
    return {"RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token")}


def _check_reachable(address: str) -> None:
    """Fails at once if no head listens at the address. Ray would go on trying for many minutes."""
    try:
        socket.create_connection(split_address(address), _CONNECT_TIMEOUT_S).close()
    except OSError as error:
        raise FleetError(f"--address {address}: no head answers there: {error.strerror or error}") from None
