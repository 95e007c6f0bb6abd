"""A small process that ends Ray's or a model server's processes, and removes their folders, even after a SIGKILL.

Without it, two of Ray's would run on for a minute, and a server for ever. This is a module of its own so that it starts
quickly.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

import psutil

_VARIABLE = "CLAWFLEET_RAY"
_TIMEOUT_S = 10.0  # a process that waits for a stalled disk cannot be killed
_GRACE_S = 3.0  # between SIGTERM and SIGKILL
_janitors: WeakSet[subprocess.Popen[bytes]] = WeakSet()


def marker_environment(mark: str) -> dict[str, str]:
    """Variables that Ray's processes inherit. They identify a run's processes even once those are orphans."""
    return {_VARIABLE: mark, "SPT_NOENV": "1"}  # or setting a worker's title would overwrite them


def start_janitor(mark: str, folders: Iterable[Path] = ()) -> subprocess.Popen[bytes]:
    """The janitor acts when its standard input closes, which happens however this process ends.

    Each process group whose id has been written there on a line is first asked to end, and is then killed too. A line
    with the negative id takes a group off that list.
    """
    janitor = subprocess.Popen(
        [sys.executable, "-m", __name__, mark, *folders],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # out of Ctrl-C's reach
    )
    _janitors.add(janitor)
    return janitor


def _release_pipes() -> None:
    """A forked child, such as a data loader's worker, would keep each janitor waiting for as long as it lives."""
    for janitor in _janitors:
        if janitor.stdin and not janitor.stdin.closed:
            with Path(os.devnull).open("wb") as null:
                os.dup2(null.fileno(), janitor.stdin.fileno(), inheritable=False)


os.register_at_fork(after_in_child=_release_pipes)


def with_descendants(roots: Iterable[psutil.Process]) -> list[psutil.Process]:
    processes = []
    for root in roots:
        with suppress(psutil.NoSuchProcess):
            processes += [root, *root.children(recursive=True)]
    return processes


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # also raised if the id has since gone to another process
            process.kill()


def remove(folders: Iterable[Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def _marked_processes(mark: str) -> set[psutil.Process]:
    everyone = psutil.process_iter(["environ"])
    return {process for process in everyone if (process.info["environ"] or {}).get(_VARIABLE) == mark}


def _group_members(groups: Collection[int]) -> list[psutil.Process]:
    members = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getpgid(process.pid) in groups and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members


def _signal_groups(groups: Collection[int], number: int) -> None:
    for group in groups:
        with suppress(OSError):
            os.killpg(group, number)


def _end_groups(groups: Collection[int]) -> None:
    """SIGTERM comes first, since only that reaches a server through a client such as `docker run` or `srun`."""
    _signal_groups(groups, signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_S
    while groups and _group_members(groups) and time.monotonic() < deadline:
        time.sleep(0.05)
    _signal_groups(groups, signal.SIGKILL)


if __name__ == "__main__":
    for number in signal.SIGTERM, signal.SIGHUP:  # Slurm and systemd send them to every process of a job
        signal.signal(number, signal.SIG_IGN)
    latest = {abs(group): group for group in map(int, sys.stdin.buffer)}
    _end_groups([group for group in latest.values() if group > 0])
    deadline = time.monotonic() + _TIMEOUT_S
    # Until none is left: one may have started another meanwhile, or may still be writing.
    while (remaining := _marked_processes(sys.argv[1])) and time.monotonic() < deadline:
        for process in remaining:  # the group that one leads may hold children that have cleared their environment
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        kill(remaining)
        time.sleep(0.01)
    remove(map(Path, sys.argv[2:]))
