"""What the world benchmark plays: seeded chunks of the bundled model.

The cost of a world: a step by stage, opening one, and keeping it alive.

The world benchmark's table and plot.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import psutil

from clawfleet.bench import report
from clawfleet.engine.agent.baselines import RandomAgent
from clawfleet.engine.agent.decision import Action
from clawfleet.engine.generator import MotionGenerator
from clawfleet.engine.ports import ChunkRequest, EpisodeError, MotionSetup
from clawfleet.engine.simulator import WorldSimulator
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.engine.world.controller import TIMED_STAGES
from clawfleet.engine.world.interface import View
from clawfleet.utils.machine import versions


@dataclass(frozen=True)
class EpisodeMotion:
    episode: Episode
    initial: np.ndarray  # (75,)
    chunks: list[np.ndarray]  # each (15, 75)


def generate_motions(plan: HumanClawTask, steps: int) -> list[EpisodeMotion]:
    """The random agent's actions, as the motion model plays them."""
    seed, episodes = plan.config.seed, plan.episodes
    generator = MotionGenerator(MotionSetup(manifest=plan.weights, precision="float32", device="cpu", threads=1))
    scripts = []
    for episode in episodes:
        (state, initial), chunks = generator.begin(episode), []
        for step, action in enumerate(asyncio.run(_moves(RandomAgent(seed, episode.key), steps))):
            request = ChunkRequest(seed=seed, episode_key=episode.key, step=step, action=action, state=state)
            (chunk,) = generator.generate([request])
            if isinstance(chunk, EpisodeError):
                raise chunk
            state = chunk.state
            chunks.append(chunk.xb_world_75)
        scripts.append(EpisodeMotion(episode, initial, chunks))
    return scripts


async def _moves(agent: RandomAgent, count: int) -> list[Action]:
    moves: list[Action] = []
    while len(moves) < count:
        action = (await agent.decide(cast(View, None))).action  # it never looks
        if action.skill != "stand":
            moves.append(action)
    return moves


def measure(plan: HumanClawTask, steps: int, repeats: int) -> dict[str, Any]:
    """Each repeat plays the same chunks in new worlds, those of a scene taking turns. Times are means, in ms."""
    scripts = generate_motions(plan, steps)
    scenes = dict.fromkeys(script.episode.scene_id for script in scripts)
    totals = [dict.fromkeys([*TIMED_STAGES, "step", "step_cpu", "open"], 0.0) for _ in range(repeats)]
    loads, growths = [], []
    began = time.perf_counter()
    with ExitStack() as stack:
        simulator = WorldSimulator(plan.world_on(0))
        stack.callback(simulator.shut_down)
        make = partial(simulator.new_world, contacts=plan.config.metrics)
        for scene in scenes:
            group = [script for script in scripts if script.episode.scene_id == scene]
            with closing(_open(make, group[0])) as first:  # it keeps the scene loaded
                loads.append(time.perf_counter() - began)
                first.step(group[0].chunks[0])
                growths += [_repeat(make, group, total) for total in totals]
            began = time.perf_counter()
    counts = {name: len(scripts) * (1 if name == "open" else steps) for name in totals[0]}
    return {
        "hardware": report.hardware() | {"renderer": simulator.renderer if plan.habitat else "embedded"},
        "versions": versions("numpy", "numba", *([] if plan.habitat else ["pybullet"])),
        "world": plan.world,
        "workload": {
            **{"episodes": len(scripts), "scenes": len(scenes), "steps": steps, "repeats": repeats},
            **{"seed": plan.config.seed, "metrics": plan.config.metrics},
        },
        "ms": {name: report.spread([1e3 * total[name] / n for total in totals]) for name, n in counts.items()},
        "first_world_s": loads[0],
        "further_scene_s": report.spread(loads[1:]) if loads[1:] else None,
        "further_world_mb": growths[0] / 1e6,  # later worlds reuse the memory that these gave back
    }


def _open(make: Callable[[Episode], Any], script: EpisodeMotion) -> Any:
    world = make(script.episode)
    world.reset(script.initial)
    return world


def _repeat(make: Callable[[Episode], Any], scripts: list[EpisodeMotion], total: dict[str, float]) -> float:
    """Adds its seconds to `total`. Returns the bytes by which each world grew the process."""
    memory = psutil.Process().memory_info
    with ExitStack() as stack:
        before, began = memory().rss, time.perf_counter()
        worlds = [stack.enter_context(closing(_open(make, script))) for script in scripts]
        opened, cpu = time.perf_counter(), time.process_time()
        for chunks in zip(*(script.chunks for script in scripts), strict=True):
            for world, chunk in zip(worlds, chunks, strict=True):
                world.step(chunk)
                for stage, seconds in world.watch.seconds.items():
                    total[stage] += seconds
        total["open"] += opened - began
        total["step"] += time.perf_counter() - opened
        total["step_cpu"] += time.process_time() - cpu
        return (memory().rss - before) / len(worlds)


_STAGES = {"physics": "physics", "contacts": "contacts", "render": "render", "png": "PNG"}


def describe(result: dict[str, Any]) -> str:
    ms = result["ms"]
    rows = [["", "ms: median (min–max)", "share"]]
    for name, label in _STAGES.items():
        rows.append([label, report.show_spread(ms[name], ".1f"), f"{ms[name]['median'] / ms['step']['median']:.0%}"])
    for name, label in ("step", "one step"), ("step_cpu", "one step, CPU time"), ("open", "open a further world"):
        rows.append([label, report.show_spread(ms[name], ".1f"), ""])
    lines = [report.heading(result), _workload(result), "", report.table(rows), ""]
    lines.append(f"the first world, with imports: {result['first_world_s']:.2f} s")
    if result["further_scene_s"]:
        lines.append(f"the first world of each further scene: {report.show_spread(result['further_scene_s'], '.2f')} s")
    lines.append(f"memory of each further live world: {result['further_world_mb']:.0f} MB")
    return "\n".join(lines)


def draw(result: dict[str, Any], path: Path) -> None:
    bars = _STAGES | {"step": "one step", "open": "open a world"}
    figures = [result["ms"][name] for name in bars]
    medians = [figure["median"] for figure in figures]
    whiskers = [[abs(figure[end] - figure["median"]) for figure in figures] for end in ("min", "max")]
    with report.plot(path, f"The {result['world']} world on {result['hardware']['cpu']}") as (axes,):
        drawn = axes.barh(list(bars.values()), medians, xerr=whiskers, color=["C0"] * len(_STAGES) + ["C1", "C7"])
        axes.bar_label(drawn, fmt="%.1f", padding=4)
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.set_xlabel("ms: median and range of the repeats")


def _workload(result: dict[str, Any]) -> str:
    settings = result["workload"] | {"metrics": "on" if result["workload"]["metrics"] else "off"}
    return ", ".join(f"{name} {value}" for name, value in {"world": result["world"], **settings}.items())
