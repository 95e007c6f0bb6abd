"""Every patch of Ray and every use of its private names and settings, with the check that they still apply.

To support a new Ray, widen the range here and in `pyproject.toml`, search its source for new requests to cloud
metadata addresses, and run `tests/actors`. Ray reads its environment as it is imported, so it is imported late.
"""

import inspect
import logging
import pkgutil
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

from clawfleet.errors import InputError

OLDEST, TOO_NEW = (2, 59), (2, 62)
REQUIREMENT = "ray>={}.{},<{}.{}".format(*OLDEST, *TOO_NEW)
LONGEST_FOLDER = 40  # bytes; Ray adds up to 66 for a socket, whose path may have 107

_OBJECT_STORE_BYTES = 256 << 20  # the default is 30% of memory; an ego image is 0.2 MB
_SETTINGS = {
    "RAY_memory_monitor_refresh_ms": "0",  # it would kill our actors when another program fills the machine
    "RAY_max_direct_call_object_size": str(1 << 20),  # an ego image then skips the object store
    "RAY_enable_metrics_collection": "0",  # nothing reads these three, and they are kept for every call
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_worker_niceness": "5",  # at Ray's 15, a motion server could not give way to the simulators
    "RAY_enable_worker_prestart": "0",  # these two would start an idle worker for each declared CPU
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_register_timeout_seconds": "300",  # many imports at once on shared storage can exceed Ray's 60
}

_NODE = "ray._private.node:Node"
# The functions that we call, each with the parameters that we name.
_CALLED = {
    f"{_NODE}.__init__": ("head", "shutdown_at_exit"),
    f"{_NODE}.check_version_info": (),
    f"{_NODE}.dead_processes": (),
    f"{_NODE}.get_logs_dir_path": (),
    f"{_NODE}.kill_all_processes": ("allow_graceful",),
    "ray._private.parameter:RayParams": ("node_ip_address", "temp_dir", "gcs_address", "gcs_server_port", "resources"),
    "ray._private.services:get_node_ip_address": (),
    "ray._private.authentication.authentication_token_setup:ensure_token_if_auth_enabled": ("create_token_if_missing",),
}
# The names that we replace, each with the function that must still use it for the patch to have any effect.
_PATCHED = {
    f"{_NODE}.start_api_server": f"{_NODE}.start_head_processes",
    f"{_NODE}.start_monitor": f"{_NODE}.start_head_processes",
    "ray._private.worker:listen_error_messages": "ray._private.worker:connect",
    "ray._private.ray_constants:ENABLE_RAY_CLUSTER": "ray._private.services:get_node_ip_address",
}


def check_version() -> None:
    """Raises `InputError` unless a supported Ray is installed. Does not import it."""
    try:
        found = metadata.version("ray")
    except metadata.PackageNotFoundError:
        raise _unsupported("Ray is not installed") from None
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", found)[:2])) < TOO_NEW:
        raise _unsupported(f"Ray {found} is not supported")


def check_internals() -> None:
    """Raises `InputError` if a private name that this file relies on has gone, or a patch would have no effect."""
    check_version()
    changed = [name for name, parameters in _CALLED.items() if not _accepts(name, parameters)]
    changed += [name for name, user in _PATCHED.items() if not _is_used(name, user)]
    if changed:
        names = ", ".join(name.replace(":", ".") for name in changed)
        raise _unsupported(f"this build of Ray {metadata.version('ray')} has changed {names}")


def node_settings(cores: int) -> dict[str, str]:
    """The environment for a node's processes. Ray would start only as many workers at once as it has declared CPUs."""
    return _SETTINGS | {"RAY_worker_maximum_startup_concurrency": str(max(4, cores))}


def start_local(folder: Path) -> None:
    """Starts a Ray on loopback, and connects this process to it as the driver."""
    import ray
    from ray._private import ray_constants

    # The constant is patched in case the caller imported Ray before the environment was set.
    with _patched(), _stop_signals_blocked(), mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        # No CPUs are declared or reserved: on a small machine some actors would never be scheduled.
        ray.init(
            "local", num_cpus=0, _temp_dir=str(folder), log_to_driver=False, logging_level=logging.ERROR, **_options()
        )


def connect(address: str, worker_environment: dict[str, str]) -> None:
    """Connects this process to a cluster as a driver."""
    import ray

    with _patched():
        # Given a host and port, Ray only connects. It starts no node.
        ray.init(
            address, runtime_env={"env_vars": worker_environment}, log_to_driver=False, logging_level=logging.ERROR
        )


def shutdown() -> None:
    """Kills the processes that `start_local` started. By default Ray would first wait for each to obey a SIGTERM."""
    import ray
    from ray._private.node import Node

    kill = Node.kill_all_processes
    with mock.patch.object(
        Node, "kill_all_processes", lambda node, **how: kill(node, **how | {"allow_graceful": False})
    ):
        ray.shutdown()


def has_token() -> bool:
    """False if authentication is on and Ray finds no token."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray.exceptions import AuthenticationError

    try:
        ensure_token_if_auth_enabled(create_token_if_missing=False)
    except AuthenticationError:
        return False
    return True


class ClusterNode:
    """Starts the processes of one node, as `ray start` does. With no `head` address it is the head, on `port`."""

    def __init__(self, folder: Path, *, head: str | None, port: int, ip: str | None, cores: int) -> None:
        from ray._private.node import Node
        from ray._private.parameter import RayParams
        from ray._private.services import get_node_ip_address

        self.ip: str = ip or get_node_ip_address(head)
        place: dict[str, Any] = {"gcs_address": head} if head else {"gcs_server_port": port}
        params = RayParams(node_ip_address=self.ip, num_cpus=cores, temp_dir=str(folder), **place, **_options())
        with _patched():
            self._node = Node(params, head=not head, shutdown_at_exit=False)
            if head:
                self._node.check_version_info()
        self.head_address: str = self._node.gcs_address
        self.logs = Path(self._node.get_logs_dir_path())

    def dead_process(self) -> str | None:
        """The name of one of the node's processes that has ended, which is also the name of its log."""
        return next((name for name, _ in self._node.dead_processes()), None)


def _options() -> dict[str, Any]:
    return {
        "num_gpus": 0,  # each run finds the GPUs itself, and never reserves them
        "resources": {"TPU": 0},  # if Ray looked for one and found it, it would ask Google's metadata address about it
        "include_dashboard": False,
        "object_store_memory": _OBJECT_STORE_BYTES,
    }


@contextmanager
def sigterm_kept() -> Iterator[None]:
    """Ray takes SIGTERM over as it starts. Afterwards this gives it back, which only the main thread can do."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
        yield


@contextmanager
def _patched() -> Iterator[None]:
    """Ray is only ever started, or connected to, inside this."""
    from ray._private import node, worker

    with sigterm_kept(), ExitStack() as stack:
        # With the dashboard and usage statistics off, Ray still starts an API server, which asks the cloud providers'
        # metadata addresses where it is running. No option prevents that. Nor is the autoscaler needed.
        stack.enter_context(mock.patch.object(node.Node, "start_api_server"))
        stack.enter_context(mock.patch.object(node.Node, "start_monitor"))
        # It would print a page on standard output for each dead actor, which the fleet reports itself.
        stack.enter_context(mock.patch.object(worker, "listen_error_messages"))
        yield


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Makes Ray's processes ignore SIGHUP and SIGTERM: they inherit the signal mask, to which Ray adds SIGINT.

    A terminal or Slurm signals every process of a job, and the hosts must live until the calls in flight are recorded.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP, signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _accepts(function: str, parameters: tuple[str, ...]) -> bool:
    try:
        return inspect.signature(pkgutil.resolve_name(function)).parameters.keys() >= set(parameters)
    except (ImportError, AttributeError):
        return False


def _is_used(name: str, user: str) -> bool:
    try:
        pkgutil.resolve_name(name)
        return re.split("[:.]", name)[-1] in inspect.unwrap(pkgutil.resolve_name(user)).__code__.co_names
    except (ImportError, AttributeError):
        return False


def _unsupported(cause: str) -> InputError:
    return InputError(f"{cause}; install one that clawfleet supports with: pip install '{REQUIREMENT}'")
