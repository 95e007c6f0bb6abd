"""What the benchmarks of whole runs share: a `clawfleet run` subprocess, and the faults that can be injected.

It imports nothing heavy, since `clawfleet --help` lists the kinds of fault.
"""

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

# How the process title of each kind of actor begins.
ACTORS = {"host": "ray::EpisodeHost", "motion server": "ray::MotionServer", "simulator": "ray::SimulatorActor"}
POLL_S = 0.05
_RUN = [sys.executable, "-m", "clawfleet", "run"]
_LINGER_S = 15.0  # a process that outlives the driver by more than this counts as left behind

# Each kind of fault, with how often it occurs in a hundred faults.
TRANSIENT_FAULTS = {  # of the provider
    **{"server_error": 10, "throttle": 8, "drop": 8, "html": 6, "cut": 6},
    **{"hang": 4, "gateway_timeout": 5, "gave_up": 6},
}
FATAL_FAULTS = {"quota": 1, "unauthorized": 1}  # of the provider too, but they stop the run, which is then resumed
FAULT_WEIGHTS = {
    **TRANSIENT_FAULTS,
    **FATAL_FAULTS,
    "outage": 2,
    "refusal_spell": 3,
    "broken_setup": 1,
    "kill_simulator": 8,
    "kill_motion_server": 6,
    "kill_host": 6,
    "freeze_simulator": 2,
    "freeze_motion_server": 2,
    "freeze_host": 2,
    "kill_driver": 4,
    "kill_driver_starting": 2,
    "sigterm": 2,
    "ctrl_c": 2,
    "sighup": 1,
    "damaged_journal": 1,
    "lost_run_json": 1,
}


class RunProcess:
    """`clawfleet run` in a session of its own, as a user starts it, with its stderr in `log`."""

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
        self._known: set[psutil.Process] = set()

    @property
    def ended(self) -> bool:
        return self.process.poll() is not None

    @property
    def error_text(self) -> str:
        """The run's error lines, or else the last line of its log."""
        lines = self._log.read_text(errors="replace").splitlines()
        return " ".join([line for line in lines if line.startswith("error:")] or lines[-1:])

    def processes(self) -> list[psutil.Process]:
        """The run's live processes, oldest first. An orphan is found by its session, or from an earlier call."""
        self._known = set(alive([*self._known, *with_descendants([self.process]), *self._in_session()]))
        return sorted(self._known, key=lambda process: (process.create_time(), process.pid))

    def role(self, process: psutil.Process) -> str:
        """`driver`, a key of `ACTORS`, or `other`."""
        return "driver" if process.pid == self.process.pid else actor_role(process)

    def stop(self, how: signal.Signals) -> None:
        self.processes()
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            if how == signal.SIGKILL:
                self.process.send_signal(how)
            else:  # a terminal signals its whole group, and Slurm every process of a job
                os.killpg(self.process.pid, how)

    def left_behind(self) -> list[str]:
        """Once the driver has ended: kills the processes that outlive it, and returns their titles."""
        deadline = time.monotonic() + _LINGER_S
        while (processes := self.processes()) and time.monotonic() < deadline:
            time.sleep(POLL_S)
        titles = [process_title(process) for process in processes]
        self.close()
        return titles

    def close(self) -> None:
        kill(self.processes())
        self.process.wait()

    def _in_session(self) -> list[psutil.Process]:
        found = []
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if os.getsid(pid) == self.process.pid:
                    found.append(psutil.Process(pid))
        return found


def _restore_default_signals() -> None:
    """A shell's background job ignores Ctrl-C and nohup ignores SIGHUP, and a child would inherit that."""
    for number in signal.SIGINT, signal.SIGHUP:
        signal.signal(number, signal.SIG_DFL)


def alive(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def process_title(process: psutil.Process) -> str:
    """The name of the process's program, followed by the script or module if the program is Python."""
    with suppress(psutil.Error):
        words = [Path(word).name for word in process.cmdline()[:3] if word and not word.startswith("-")]
        return " ".join(words[: 2 if words and words[0].startswith("python") else 1])
    return ""


def actor_role(process: psutil.Process) -> str:
    """A key of `ACTORS`, or `other`."""
    return next((role for role, prefix in ACTORS.items() if process_title(process).startswith(prefix)), "other")
