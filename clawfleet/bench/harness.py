"""`clawfleet run` in a process of its own, as a user starts it, and every process that descends from it.

Which faults a chaos run meets, and in what order.
"""

import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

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


TRANSIENT_FAULTS = {  # the provider's
    **{"server_error": 10, "throttle": 8, "drop": 8, "html": 6, "cut": 6},
    **{"hang": 4, "gateway_timeout": 5, "gave_up": 6},
}
FATAL_FAULTS = {"quota": 1, "unauthorized": 1}  # these stop the run, which is then resumed
FAULT_WEIGHTS = {  # in a hundred faults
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


class ScheduledFault(NamedTuple):
    kind: str
    after: int  # answers, since the one before
    chance: float  # from 0 to 1: picks the victim, and the moment


def draw_schedule(count: int, kinds: Sequence[str], concurrency: int, seed: int) -> list[ScheduledFault]:
    """Each kind comes once before any comes twice, and the rest by weight."""
    rng = random.Random(f"{seed}/chaos")
    turns = sorted((turn / FAULT_WEIGHTS[kind], kind) for kind in kinds for turn in range(count))
    chosen = [kind for _, kind in turns[:count]]
    rng.shuffle(chosen)
    # A process is struck only after steps have been made: a run rightly gives up on one that dies time after time.
    gaps = [
        rng.randint(1, 4) if kind in TRANSIENT_FAULTS else rng.randint(concurrency, 3 * concurrency) for kind in chosen
    ]
    return [ScheduledFault(kind, gap, rng.random()) for kind, gap in zip(chosen, gaps, strict=True)]
