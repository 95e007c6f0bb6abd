"""A short real run, watched from outside, for the costs that only a whole fleet has."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from clawfleet.bench.demo import simulated_model
from clawfleet.bench.mock import MockSettings
from clawfleet.engine.ports import FleetError
from clawfleet.engine.records import Log
from clawfleet.engine.store import journal
from clawfleet.engine.store.rollout import rollout_path
from clawfleet.engine.tasks.episode import Episode
from clawfleet.runs.config import RunConfig
from clawfleet.runs.trial import last_words

_POLL_S = 0.1
_PASSED_ON = ("release", "scene_dataset_config", "weights", "precision", "solver_steps", "device", "seed")
# Ray names a worker after its actor's class. The hosts answer for Ray's own processes.
_ROLES = {"ray::Simulator": "simulators", "ray::Motion": "motion"}


@dataclass(frozen=True, kw_only=True)
class TrialRun:
    logs: list[Log]
    start_up_s: float  # from the command to the first episode's first record
    shut_down_s: float  # from the last episode's folder to the exit
    cpu_s: dict[str, float]  # between the two: of the driver, hosts, simulators and motion


def trial_run(config: RunConfig, episodes: list[Episode], steps: int) -> TrialRun:
    """Against a simulated provider that answers at once. That runs in this process, so its CPU time is left out."""
    with simulated_model(MockSettings(seed=config.seed)) as model, TemporaryDirectory(prefix="clawfleet-plan-") as name:
        listed, output, errors = Path(name, "episodes.json"), Path(name, "run"), Path(name, "stderr")
        listed.write_text(json.dumps({"episodes": [asdict(episode) for episode in episodes]}))
        flags = {"episodes": listed, "model_config": model, "output": output, "max_steps": steps}
        flags |= {field: value for field in _PASSED_ON if (value := getattr(config, field)) is not None}
        command = [
            sys.executable,
            "-m",
            "clawfleet",
            "run",
            *(f"--{k.replace('_', '-')}={v}" for k, v in flags.items()),
        ]
        began = time.monotonic()
        with errors.open("wb") as file, subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=file) as process:
            try:
                started, ended, cpu_s = _watch(process, output, episodes)
                process.wait()
            finally:
                process.terminate()  # if this one is interrupted; the run then ends its own processes
        shut_down_s = time.monotonic() - ended
        if process.returncode:
            raise FleetError(f"the trial run failed: {last_words(errors.read_bytes(), 2)}")
        logs = [log for episode in episodes if (log := journal.read(journal.journal_path(output, episode))[0])]
    return TrialRun(logs=logs, start_up_s=started - began, shut_down_s=shut_down_s, cpu_s=cpu_s)


def _watch(
    process: subprocess.Popen[bytes], output: Path, episodes: list[Episode]
) -> tuple[float, float, dict[str, float]]:
    while process.poll() is None and not any(output.glob("journal/*")):
        time.sleep(_POLL_S)
    started, roles = time.monotonic(), {}
    with suppress(psutil.Error):
        driver = psutil.Process(process.pid)
        roles = {driver: "driver"} | {child: _role(child) for child in driver.children(recursive=True)}
    first = last = _cpu_times(roles)
    while process.poll() is None and not all(rollout_path(output, episode).exists() for episode in episodes):
        time.sleep(_POLL_S)
        last = last | _cpu_times(roles)
    cpu_s = dict.fromkeys(("driver", "hosts", *_ROLES.values()), 0.0)
    for member, before in first.items():
        cpu_s[roles[member]] += last[member] - before
    return started, time.monotonic(), cpu_s


def _role(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        title = " ".join(process.cmdline())
        return next((role for mark, role in _ROLES.items() if title.startswith(mark)), "hosts")
    return "hosts"


def _cpu_times(processes: dict[psutil.Process, str]) -> dict[psutil.Process, float]:
    times = {}
    for process in processes:
        with suppress(psutil.Error):
            times[process] = sum(process.cpu_times()[:2])
    return times
