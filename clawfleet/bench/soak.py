"""`bench soak`: looks for leaks, by sampling each process's memory, open files and threads over one long run."""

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
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings, write_model_config

_SAMPLES = 100
_POLL_S = 1.0
_FAULTS = {"server_error": 0.004, "drop": 0.002, "html": 0.002, "cut": 0.002}  # leaks often hide in error paths
_MAX_STEPS = 100
# How much each quantity may grow: the greater of a share of its early value, and a fixed amount.
_ALLOWED_GROWTH = {"memory_mb": (0.05, 16), "open_files": (0.0, 8), "threads": (0.0, 8)}

Sample = dict[str, float]  # `steps`, and the keys of `_ALLOWED_GROWTH`


@dataclass(frozen=True, kw_only=True)
class SoakWorkload:
    steps: int
    episodes: str
    concurrency: int
    latency_s: float
    seed: int


def measure(work: SoakWorkload, folder: Path, say: Callable[[str], None]) -> dict[str, Any]:
    """Interrupts the run once it has made enough steps, so that its concurrency never falls off at the end."""
    with MockServer(MockSettings(seed=work.seed, latency_s=work.latency_s, faults=_FAULTS)) as server:
        model = write_model_config(server.base_url, folder)
        flags = ["--episodes", work.episodes, "--max-steps", _MAX_STEPS, "--concurrency", work.concurrency]
        flags += ["--seed", work.seed, "--model-config", model, "--output", folder / "run"]
        with closing(RunProcess(flags, folder / "run.log")) as run:
            series, steps = _sample_run(run, folder / "run", work.steps, say)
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
        **report.machine_info("torch", "ray"),
    }


def _sample_run(
    run: RunProcess, output: Path, goal: int, say: Callable[[str], None]
) -> tuple[dict[str, list[Sample]], int]:
    """Returns each process's samples, by a name made from its role, and the number of steps that were made."""
    series: dict[psutil.Process, list[Sample]] = {}
    roles: dict[psutil.Process, str] = {}
    finished: dict[Path, int] = {}
    sampled = 0
    while sampled < goal:
        time.sleep(_POLL_S)
        steps = _count_steps(output, finished)
        if run.ended:
            short = f"the episodes ran out after {steps} steps; give more --episodes"
            raise FleetError(run.error_text.removeprefix("error: ") if run.process.returncode else short)
        if steps < min(sampled + goal / _SAMPLES, goal):
            continue
        sampled = steps
        say(f"{steps} of {goal} steps")
        for process in run.processes():
            with suppress(psutil.Error):
                memory = process.memory_info()  # shared pages are left out, since they vary with the page cache
                counts = {"open_files": process.num_fds(), "threads": process.num_threads()}
                sample = {"steps": steps, "memory_mb": round((memory.rss - memory.shared) / 1e6, 1), **counts}
                roles[process] = process_title(process) if (role := run.role(process)) == "other" else role
                series.setdefault(process, []).append(sample)
    named, numbers = {}, Counter[str]()
    for process, samples in series.items():
        numbers[role := roles[process]] += 1
        named[role if numbers[role] == 1 else f"{role} {numbers[role]}"] = samples
    return named, sampled


def _count_steps(output: Path, finished: dict[Path, int]) -> int:
    """The steps in all journals. `finished` keeps the counts of finished episodes from call to call."""
    live = 0
    for path in set(output.glob("journal/*.gz")) - finished.keys():
        if progress := read_journal_progress(path, _MAX_STEPS):
            if progress.finished:
                finished[path] = progress.steps
            else:
                live += progress.steps
    return live + sum(finished.values())


def trend(samples: Sequence[Sample], steps: int) -> dict[str, Sample | None]:
    """A process's medians over the second and the last quarter of the run, or None where it was not alive.

    The first quarter is the warm-up.
    """
    found: dict[str, Sample | None] = {}
    for name, (low, high) in {"early": (0.25, 0.5), "late": (0.75, 1.0)}.items():
        own = [sample for sample in samples if low * steps < sample["steps"] <= high * steps]
        found[name] = (
            {key: statistics.median(sample[key] for sample in own) for key in _ALLOWED_GROWTH} if own else None
        )
    return found


def violations(processes: dict[str, dict[str, Any]]) -> list[str]:
    if not processes["driver"]["early"]:
        return ["the run was too short to judge; give more --steps"]
    found = []
    for name, row in processes.items():
        early, late = row["early"], row["late"]
        if bool(early) != bool(late):
            found.append(f"{name} {'ended' if early else 'started'} in mid-run")
        for key, (share, amount) in _ALLOWED_GROWTH.items():
            if early and late and late[key] - early[key] > max(share * early[key], amount):
                found.append(f"{name}: {key} grew from {early[key]:g} to {late[key]:g}")
    return found


def describe(result: dict[str, Any]) -> str:
    rows = [["second quarter → last", "memory MB", "open files", "threads"]]
    for name, row in result["processes"].items():
        if row["early"] and row["late"]:
            rows.append([name, *(f"{row['early'][key]:.0f} → {row['late'][key]:.0f}" for key in _ALLOWED_GROWTH)])
    totals = f"{result['steps']} steps, {result['episodes_finished']} episodes finished"
    left = f"processes left: {len(result['processes_left'])}"
    return "\n\n".join([report.heading(result), report.table(rows), f"{totals}; {left}"])


def draw(result: dict[str, Any], path: Path) -> None:
    with report.plot(path, "Each process of one run", 2) as axes:
        for axis, key, label in zip(axes, _ALLOWED_GROWTH, ("memory, MB", "open files"), strict=False):
            for name, row in result["processes"].items():
                axis.plot(*([sample[part] for sample in row["samples"]] for part in ("steps", key)), label=name)
            axis.set(xlabel="steps", ylabel=label, ylim=(0, None))
        axes[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize="small", frameon=False)
