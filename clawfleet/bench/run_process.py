"""`clawfleet run` in a process of its own, as a user starts it, and every process that descends from it."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from clawfleet.actors.janitor import kill, with_descendants

ACTORS = {
    "host": "ray::EpisodeHost",
    "motion server": "ray::MotionServer",
    "simulator": "ray::SimulatorActor",
}  # titles
POLL_S = 0.05
_RUN = [sys.executable, "-m", "clawfleet", "run"]
_LINGER_S = 15.0  # after the driver's end; a process that lives longer is left behind


class RunProcess:
    def __init__(self, flags: Sequence[object], log: Path) -> None:
        self._log = log
        with log.open("wb") as file:
            self.process = psutil.Popen(
                [*_RUN, *map(str, flags)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=file,
                start_new_session=True,
                preexec_fn=_restore_default_signals,
            )
        self.began = time.monotonic()
        self._family: set[psutil.Process] = set()

    @property
    def ended(self) -> bool:
        return self.process.poll() is not None

    @property
    def last_words(self) -> str:
        lines = self._log.read_text(errors="replace").splitlines()
        return " ".join([line for line in lines if line.startswith("error:")] or lines[-1:])

    def family(self) -> list[psutil.Process]:
        """Those that are alive, oldest first. An orphan is known by its session, or from an earlier look."""
        self._family = set(alive([*self._family, *with_descendants([self.process]), *self._session()]))
        return sorted(self._family, key=lambda process: (process.create_time(), process.pid))

    def role(self, process: psutil.Process) -> str:
        """`driver`, a key of `ACTORS`, or `other`."""
        if process.pid == self.process.pid:
            return "driver"
        return next((role for role, begins in ACTORS.items() if process_title(process).startswith(begins)), "other")

    def stop(self, how: signal.Signals) -> None:
        self.family()
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            if how == signal.SIGKILL:
                self.process.send_signal(how)
            else:  # a terminal signals its whole group, and Slurm every process of a job
                os.killpg(self.process.pid, how)

    def left_behind(self) -> list[str]:
        """Call it once the driver has ended. Gives the titles of those that outlive it, and ends them."""
        deadline = time.monotonic() + _LINGER_S
        while (family := self.family()) and time.monotonic() < deadline:
            time.sleep(POLL_S)
        titles = [process_title(process) for process in family]
        self.close()
        return titles

    def close(self) -> None:
        kill(self.family())
        self.process.wait()

    def _session(self) -> list[psutil.Process]:
        found = []
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                found += [psutil.Process(pid)] if os.getsid(pid) == self.process.pid else []
        return found


def _restore_default_signals() -> None:
    """A shell's background job ignores Ctrl-C, and one under nohup SIGHUP. Both hand that down."""
    for number in signal.SIGINT, signal.SIGHUP:
        signal.signal(number, signal.SIG_DFL)


def alive(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [process] if process.is_running() and process.status() != psutil.STATUS_ZOMBIE else []
    return found


def process_title(process: psutil.Process) -> str:
    """Its program, and the script or module if that is Python."""
    with suppress(psutil.Error):
        words = [Path(word).name for word in process.cmdline()[:3] if word and not word.startswith("-")]
        return " ".join(words[: 2 if words and words[0].startswith("python") else 1])
    return ""
