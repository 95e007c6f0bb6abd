"""A short real run, watched from outside, for the costs that only a whole fleet has."""

import json
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from clawfleet.analysis.bottleneck import total
from clawfleet.bench.demo import simulated_model
from clawfleet.bench.mock import MockSettings
from clawfleet.engine.ports import FleetError
from clawfleet.engine.records import Log
from clawfleet.engine.store import journal
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.engine.store.rollout import rollout_path
from clawfleet.engine.tasks.episode import Episode
from clawfleet.runs.config import RunConfig
from clawfleet.runs.machine import usable_cpus
from clawfleet.runs.trial import last_words

_POLL_S = 0.05
_PASSED_ON = ("release", "scene_dataset_config", "weights", "precision", "solver_steps", "device", "seed")


@dataclass(frozen=True, kw_only=True)
class TrialRun:
    logs: list[Log]
    start_up_s: float  # from the command to the first episode's start
    shut_down_s: float  # from the last episode's folder to the exit
    steps_cpu_s: float  # of the worlds
    driver_cpu_s: float
    hosts_cpu_s: float  # they answer for Ray's own processes, and for the other actors' messages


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
                driver_s, ended = _watch(process, output, episodes), time.monotonic()
                process.wait()
            finally:
                process.terminate()  # if this one is interrupted; the run then ends its own processes
        shut_down_s = time.monotonic() - ended
        if process.returncode:
            raise FleetError(f"the trial run failed: {last_words(errors.read_bytes(), 2)}")
        logs = [log for episode in episodes if (log := journal.read(journal.journal_path(output, episode))[0])]
        timing = read_manifest(output).launches[-1].get("timing")
    if not timing:
        raise FleetError("the trial run made no step")
    stages, whole_s = timing["stages"], timing["use"]["cores"] * usable_cpus() * timing["playing_s"]
    return TrialRun(
        logs=logs,
        start_up_s=max(0.0, ended - began - timing["playing_s"]),
        shut_down_s=shut_down_s,
        steps_cpu_s=total(stages, "cpu_s", "world"),
        driver_cpu_s=driver_s,
        hosts_cpu_s=max(0.0, whole_s - driver_s - total(stages, "cpu_s", "motion", "world", "open")),
    )


def _watch(process: subprocess.Popen[bytes], output: Path, episodes: list[Episode]) -> float:
    """Returns once every episode has its folder: the driver's CPU seconds since the first record."""
    driver = psutil.Process(process.pid)
    seen: list[float] = []
    while process.poll() is None and not all(rollout_path(output, episode).exists() for episode in episodes):
        if seen or any(output.glob("journal/*")):
            seen.append(sum(driver.cpu_times()[:2]))
        time.sleep(_POLL_S)
    return seen[-1] - seen[0] if seen else 0.0
