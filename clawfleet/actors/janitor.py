"""Ends Ray's processes if the driver is killed. Left alone, two of them spend a minute reporting the loss."""

import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress

import psutil


def start_janitor(processes: Iterable[psutil.Process]) -> subprocess.Popen[bytes]:
    """It acts when its standard input closes, as that does however this process ends."""
    return subprocess.Popen(
        [sys.executable, "-m", __name__, *(str(process.pid) for process in processes)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # out of Ctrl-C's reach
    )


def with_descendants(roots: Iterable[psutil.Process]) -> list[psutil.Process]:
    family = []
    for root in roots:
        with suppress(psutil.NoSuchProcess):
            family += [root, *root.children(recursive=True)]
    return family


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # also raised if the id has since gone to another process
            process.kill()


if __name__ == "__main__":
    wards = [process for process in psutil.process_iter() if str(process.pid) in sys.argv[1:]]
    sys.stdin.buffer.read()
    kill(with_descendants(wards))
