"""The most steps a second that the driver can serve: a real run, in which every other stage takes no time."""

import asyncio
import json
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from clawfleet.actors.link import HostLink
from clawfleet.actors.local_ray import local_ray
from clawfleet.actors.messages import HOST, Address, Play
from clawfleet.actors.nodes import spawn, this_node
from clawfleet.actors.plumbing import result
from clawfleet.bench import report
from clawfleet.bench.driver_workload import LOOSE_OBJECTS, StandInHost
from clawfleet.engine.job import Failure, Job
from clawfleet.engine.ports import Desk, FleetError
from clawfleet.errors import InputError
from clawfleet.runs.config import RunConfig
from clawfleet.runs.driver import Driver, Fleet
from clawfleet.runs.launch import as_cells, launch
from clawfleet.runs.machine import cpu_seconds, versions
from clawfleet.runs.plan import Plan

_NOWHERE = Address("stand-in", None, 0.0)
_MODEL = {  # nothing is ever sent to it
    "backend": "openai_compatible",
    "model": "stand-in",
    "revision": "none",
    "base_url": "http://127.0.0.1:9/v1",
    "api_key": "EMPTY",
    "max_tokens": 1200,
    "temperature": 0.0,
    "response_format": None,
}


def measure(config: RunConfig, folder: Path | None) -> dict[str, Any]:
    """Plays every episode in a temporary folder inside `folder`. The time is that from the first job to the last file.

    `config.output` is not used.
    """
    with ExitStack() as stack:
        try:
            scratch = Path(stack.enter_context(TemporaryDirectory(prefix="clawfleet-bench-", dir=folder)))
        except OSError as error:
            raise InputError(f"--folder {folder}: {error.strerror}") from None
        (scratch / "model.json").write_text(json.dumps(_MODEL))
        plan = _StandInPlan(replace(config, output=scratch / "run", model_config=scratch / "model.json"))
        (run,) = launch(*as_cells([plan.config], prepare=lambda *_: plan))
        if not run.complete:
            raise FleetError(str(run.cause))
        written = sum(path.stat().st_size for path in plan.output.rglob("*") if path.is_file())
    driver, (began, ended), steps = plan.driver, plan.fleet.clocks, run.health["steps"]
    driver_s = ended.driver_cpu_s - began.driver_cpu_s
    return {
        "steps_per_s": steps / (ended.wall_s - began.wall_s),
        "cpu_ms_per_step": {
            "driver": 1e3 * driver_s / steps,
            "event_loop": 1e3 * (ended.loop_cpu_s - began.loop_cpu_s) / steps,
            "others": 1e3 * (ended.all_cpu_s - began.all_cpu_s - driver_s) / steps,
        },
        "workload": {
            "episodes": len(driver.jobs),
            "concurrency": driver.concurrency,
            "hosts": driver.sizes.hosts,
            "steps": steps,
            "calls": run.health["calls"],
            "loose_objects": LOOSE_OBJECTS,
            "bytes_per_step": round(written / steps),
            "folder": str(scratch.parent),
            "seed": config.seed,
        },
        "hardware": report.hardware(),
        "versions": versions("ray", "numpy"),
    }


def describe(figures: dict[str, Any]) -> str:
    work, cpu = figures["workload"], figures["cpu_ms_per_step"]
    rows = [
        ["process", "CPU ms a step"],
        ["the driver", f"{cpu['driver']:.2f}"],
        ["  of which its event loop", f"{cpu['event_loop']:.2f}"],
        ["hosts and Ray", f"{cpu['others']:.2f}"],
    ]
    return (
        f"{report.heading(figures)}\n"
        f"{work['episodes']:,} episodes, {work['concurrency']:,} live; {work['steps']:,} steps and {work['calls']:,} "
        f"calls; {work['bytes_per_step'] / 1e3:.0f} KB a step written under {work['folder']}\n\n"
        f"{report.table(rows)}\n\n"
        f"The driver served {figures['steps_per_s']:.0f} steps a second."
    )


class _Clocks(NamedTuple):
    wall_s: float
    loop_cpu_s: float
    driver_cpu_s: float
    all_cpu_s: float

    @classmethod
    def now(cls) -> "_Clocks":
        """Call it on the driver's event loop."""
        return cls(time.monotonic(), time.thread_time(), time.process_time(), cpu_seconds())


class _StandInPlan(Plan):
    def own_fleet(self, driver: Driver, stack: ExitStack) -> Fleet:
        stack.enter_context(local_ray())
        self.driver, self.fleet = driver, _HostFleet(driver.sizes.hosts, driver.sizes.concurrency, self.config.seed)
        return self.fleet


class _HostFleet:
    """Episode hosts on Ray, linked to the driver as in any run, and no other actor."""

    def __init__(self, hosts: int, concurrency: int, seed: int) -> None:
        self.clocks: list[_Clocks] = []  # when the hosts were up, and when the last episode was published
        self.waiting: Counter[str] = Counter()
        self._hosts, self._concurrency, self._seed = hosts, concurrency, seed
        self._links: list[HostLink] = []

    async def start(self, desk: Desk) -> None:
        hosts = [spawn(StandInHost, this_node()) for _ in range(self._hosts)]
        await asyncio.gather(*(result(host.prepare.remote(self._seed), HOST) for host in hosts))
        self._links = [HostLink(host, desk, lambda job_id: None) for host in hosts]
        self.clocks.append(_Clocks.now())

    def room(self) -> dict[int, int]:
        return {0: self._concurrency}

    def server_of(self, simulator: int) -> int:
        return 0

    async def play(self, job: Job, simulator: int) -> Failure | None:
        link = min(self._links, key=lambda link: len(link.jobs))
        failure = await link.play(Play(job, job.job_id, _NOWHERE, _NOWHERE))
        return failure and Failure(failure.cause)  # a lost host is not replaced, so the job is not tried again

    def report(self) -> dict[str, Any]:
        return {"renderers": [], "motion_checks": []}

    async def close(self) -> None:
        self.clocks.append(_Clocks.now())
        await asyncio.gather(*(link.close() for link in self._links))
