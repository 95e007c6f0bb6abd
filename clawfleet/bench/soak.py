"""One long run, with each of its processes' memory and open files as the steps go by."""

import signal
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from clawfleet.bench import report
from clawfleet.bench.harness import RunProcess, process_title
from clawfleet.engine.ports import FleetError
from clawfleet.engine.store.journal import read_journal_progress
from clawfleet.mock.server import MockServer, write_model_config
from clawfleet.mock.settings import MockSettings
from clawfleet.utils.machine import versions

_SAMPLES = 100
_POLL_S = 1.0
_FAULTS = {"server_error": 0.004, "drop": 0.002, "html": 0.002, "cut": 0.002}  # a leak likes a path that failed
_MAX_STEPS = 100
_SLACK = {"memory_mb": (0.05, 16), "open_files": (0.0, 8), "threads": (0.0, 8)}  # the greater of a share and an amount

Sample = dict[str, float]  # `steps`, and the keys of `_SLACK`


@dataclass(frozen=True, kw_only=True)
class SoakWorkload:
    steps: int
    episodes: str
    concurrency: int
    latency_s: float
    seed: int


def measure(work: SoakWorkload, folder: Path, say: Callable[[str], None]) -> dict[str, Any]:
    """The run is interrupted once it has made the steps, so that as many episodes are live at its end as before."""
    with MockServer(MockSettings(seed=work.seed, latency_s=work.latency_s, faults=_FAULTS)) as server:
        flags = ["--episodes", work.episodes, "--max-steps", _MAX_STEPS, "--concurrency", work.concurrency]
        flags += ["--seed", work.seed, "--model-config", write_model_config(server, folder), "--output", folder / "run"]
        with closing(RunProcess(flags, folder / "run.log")) as run:
            series, steps = _follow(run, folder / "run", work.steps, say)
            run.stop(signal.SIGINT)
            run.process.wait()
            left = run.left_behind()
    processes = {name: {**trend(samples, steps), "samples": samples} for name, samples in series.items()}
    return {
        "steps": steps,
        "episodes_finished": len(list(folder.glob("run/*/rollout_00"))),
        "processes": processes,
        "processes_left": left,
        "broken": violations(processes) + [f"a process was left: {name}" for name in left],
        "workload": asdict(work),
        "hardware": report.hardware(),
        "versions": versions("torch", "ray"),
    }


def _follow(
    run: RunProcess, output: Path, goal: int, say: Callable[[str], None]
) -> tuple[dict[str, list[Sample]], int]:
    series: dict[psutil.Process, list[Sample]] = {}
    roles: dict[psutil.Process, str] = {}
    finished: dict[Path, int] = {}
    sampled = 0
    while sampled < goal:
        time.sleep(_POLL_S)
        steps = _steps(output, finished)
        if run.ended:
            short = f"the episodes ran out after {steps} steps; give more --episodes"
            raise FleetError(run.last_words.removeprefix("error: ") if run.process.returncode else short)
        if steps < min(sampled + goal / _SAMPLES, goal):
            continue
        sampled = steps
        say(f"{steps} of {goal} steps")
        for process in run.family():
            with suppress(psutil.Error):
                memory = process.memory_info()  # its own: mapped files come and go with the page cache
                counts = {"open_files": process.num_fds(), "threads": process.num_threads()}
                sample = {"steps": steps, "memory_mb": round((memory.rss - memory.shared) / 1e6, 1), **counts}
                roles[process] = process_title(process) if (role := run.role(process)) == "other" else role
                series.setdefault(process, []).append(sample)
    named, numbers = {}, Counter[str]()
    for process, samples in series.items():
        numbers[role := roles[process]] += 1
        named[role if numbers[role] == 1 else f"{role} {numbers[role]}"] = samples
    return named, sampled


def _steps(output: Path, finished: dict[Path, int]) -> int:
    live = 0
    for path in set(output.glob("journal/*.gz")) - finished.keys():
        if reach := read_journal_progress(path, _MAX_STEPS):
            finished |= {path: reach.steps} if reach.finished else {}
            live += 0 if reach.finished else reach.steps
    return live + sum(finished.values())


def trend(samples: Sequence[Sample], steps: int) -> dict[str, Sample | None]:
    """Medians over the second and the last quarter of the run; the first is its warm-up. None if it was not alive."""
    found: dict[str, Sample | None] = {}
    for name, (low, high) in {"early": (0.25, 0.5), "late": (0.75, 1.0)}.items():
        own = [sample for sample in samples if low * steps < sample["steps"] <= high * steps]
        found[name] = {key: statistics.median(sample[key] for sample in own) for key in _SLACK} if own else None
    return found


def violations(processes: dict[str, dict[str, Any]]) -> list[str]:
    if not processes["driver"]["early"]:
        return ["the run was too short to judge; give more --steps"]
    found = []
    for name, row in processes.items():
        early, late = row["early"], row["late"]
        if bool(early) != bool(late):
            found.append(f"{name} {'ended' if early else 'started'} in mid-run")
        for key, (share, amount) in _SLACK.items():
            if early and late and late[key] - early[key] > max(share * early[key], amount):
                found.append(f"{name}: {key} grew from {early[key]:g} to {late[key]:g}")
    return found


def describe(result: dict[str, Any]) -> str:
    rows = [["second quarter → last", "memory MB", "open files", "threads"]]
    for name, row in result["processes"].items():
        if row["early"] and row["late"]:
            rows.append([name, *(f"{row['early'][key]:.0f} → {row['late'][key]:.0f}" for key in _SLACK)])
    totals = f"{result['steps']} steps, {result['episodes_finished']} episodes finished"
    left = f"processes left: {len(result['processes_left'])}"
    return "\n\n".join([report.heading(result), report.table(rows), f"{totals}; {left}"])


def draw(result: dict[str, Any], path: Path) -> None:
    with report.plot(path, "Each process of one run", 2) as axes:
        for axis, key, label in zip(axes, _SLACK, ("memory, MB", "open files"), strict=False):
            for name, row in result["processes"].items():
                axis.plot(*([sample[part] for sample in row["samples"]] for part in ("steps", key)), label=name)
            axis.set(xlabel="steps", ylabel=label, ylim=(0, None))
        axes[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize="small", frameon=False)
