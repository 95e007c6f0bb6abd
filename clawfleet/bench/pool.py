"""`bench pool`: the throughput of an `EnvPool`, against the ceiling of `bench engine`.

At each concurrency it first makes `bench engine`'s run. The pool's policy then draws its steps from that run's
journals: it waits for as long as the model did, and takes the same action. So the two have the same workload.
"""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from clawfleet.analysis.profiling import Timeline, stage_total
from clawfleet.bench import engine, report
from clawfleet.engine.store import journal
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.envs.pool import AsyncEnv, EnvPool
from clawfleet.envs.task import SETTINGS

_POLL_S = 0.1


class RecordedStep(NamedTuple):
    model_s: float
    action_name: str


class PoolReading(NamedTuple):
    at: float
    steps: int
    model_s: float
    cpu_s: dict[str, float]  # by role


def measure(
    config: RunConfig, levels: Sequence[int], latency_s: float, seconds: float, repeats: int, say: Callable[[str], None]
) -> dict[str, Any]:
    def add_pool(run: RunConfig, point: dict[str, Any]) -> None:
        say("the same in a pool")
        settings = {name: getattr(run, name) for name in SETTINGS} | {"output": None}
        with EnvPool(point["concurrency"], **settings) as pool:
            load = PoolLoad(pool, _recorded_steps(Path(run.output)), run.seed)
            point["pool"] = found = asyncio.run(load.measure(seconds, repeats))
        found["over_engine_ceiling"] = found["mean_steps_per_s"] / point["ceiling_steps_per_s"]

    return engine.measure(config, levels, latency_s, seconds, repeats, say, add_pool)


def _recorded_steps(output: Path) -> list[RecordedStep]:
    logs = filter(None, (journal.read(path)[0] for path in sorted(output.glob("journal/*.jsonl.gz"))))
    return [
        RecordedStep(
            sum(call.reply.latency_s for call in log.calls if call.step == step.step), step.decision.action.action_name
        )
        for log in logs
        for step in log.steps
    ]


class PoolLoad:
    """Keeps every environment of a pool stepping, each at its own pace."""

    def __init__(self, pool: EnvPool, recorded: Sequence[RecordedStep], seed: int) -> None:
        self._pool, self._recorded, self._rng = pool, recorded, random.Random(seed)
        self._timeline = pool.driver.timeline = Timeline()
        self._episodes = self._steps = 0
        self._model_s = 0.0

    async def measure(self, seconds: float, repeats: int) -> dict[str, Any]:
        """After a warm-up, times `repeats` windows. Each lasts `seconds`, and at least a step of every environment."""
        size, readings = len(self._pool), [self._read()]
        players = [asyncio.create_task(self._play(env)) for env in self._pool]
        try:
            while len(readings) < repeats + 2:
                for failed in (await asyncio.wait(players, timeout=_POLL_S, return_when=asyncio.FIRST_COMPLETED))[0]:
                    failed.result()
                if time.monotonic() - readings[-1].at >= seconds and self._steps - readings[-1].steps >= size:
                    readings.append(self._read())
        finally:
            for player in players:
                player.cancel()
            await asyncio.gather(*players, return_exceptions=True)
        first, last = readings[1], readings[-1]
        steps, stages = last.steps - first.steps, self._timeline.stages(first.at, last.at)
        stages["model"] = {"busy_s": last.model_s - first.model_s}
        rate, limit = steps / (last.at - first.at), engine.ceiling(stages, steps, size, report.hardware()["cores"])
        cpu_s = {role: last.cpu_s[role] - first.cpu_s[role] for role in engine.ROLES}
        return {
            "steps_per_s": report.spread([(b.steps - a.steps) / (b.at - a.at) for a, b in pairwise(readings[1:])]),
            "mean_steps_per_s": rate,
            "ceiling_steps_per_s": limit,
            "efficiency": rate / limit,
            "work_ms": 1e3 * stage_total(stages, "cpu_s", "motion", "world", "open") / steps,
            "overhead_ms": engine.overhead(cpu_s, stages, steps),
        }

    async def _play(self, env: AsyncEnv) -> None:
        while True:
            self._episodes += 1
            await env.reset(seed=self._episodes - 1)  # in the order of a run
            ended = False
            while not ended:
                model_s, action_name = self._rng.choice(self._recorded)
                await asyncio.sleep(model_s)
                _, _, terminated, truncated, _ = await env.step(action_name)
                ended = terminated or truncated
                self._steps += 1
                self._model_s += model_s

    def _read(self) -> PoolReading:
        return PoolReading(time.monotonic(), self._steps, self._model_s, engine.cpu_by_role())


def describe(result: dict[str, Any]) -> str:
    rates = [["live", "", "steps/s", "ceiling", "of its own ceiling", "of the run's"]]
    costs = [["live", "", "motion and worlds", *engine.ROLES]]
    for point in result["points"]:
        for name, row in ("run", point), ("pool", point["pool"]):
            head = [str(point["concurrency"]), name]
            shares = (
                f"{share:.0%}" for share in (row["efficiency"], row.get("over_engine_ceiling", row["efficiency"]))
            )
            rates.append([*head, report.show_spread(row["steps_per_s"]), f"{row['ceiling_steps_per_s']:.3g}", *shares])
            costs.append([*head, *(f"{ms:.1f}" for ms in (row["work_ms"], *row["overhead_ms"].values()))])
    return "\n\n".join(
        [
            f"{report.heading(result)}\n{engine.title(result)}",
            report.table(rates),
            f"CPU milliseconds a step: the work, and what each kind of process adds\n{report.table(costs)}",
        ]
    )
