"""`bench world`: the cost of a world step by stage, of opening a world, and of keeping one in memory."""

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
from clawfleet.engine.ports import ChunkRequest, EpisodeError, FleetError
from clawfleet.engine.simulator import WorldSimulator
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.engine.world.controller import TIMED_STAGES
from clawfleet.engine.world.interface import View
from clawfleet.errors import InputError
from clawfleet.utils.machine import versions

_STAGE_LABELS = {"physics": "physics", "contacts": "contacts", "render": "render", "png": "PNG"}


@dataclass(frozen=True)
class EpisodeMotion:
    episode: Episode
    initial: np.ndarray  # (75,)
    chunks: list[np.ndarray]  # each (15, 75)


def generate_motions(task: HumanClawTask, steps: int) -> list[EpisodeMotion]:
    """The chunks that the motion model makes for the random agent's actions in each episode."""
    from clawfleet.engine.generator import MotionGenerator  # imports torch

    seed, episodes = task.config.seed, task.episodes
    generator = MotionGenerator(task.motion(threads=1))
    motions = []
    for episode in episodes:
        (state, initial), chunks = generator.begin(episode), []
        for step, action in enumerate(asyncio.run(_random_moves(RandomAgent(seed, episode.key), steps))):
            request = ChunkRequest(seed=seed, episode_key=episode.key, step=step, action=action, state=state)
            (chunk,) = generator.generate([request])
            if isinstance(chunk, EpisodeError):
                raise chunk
            state = chunk.state
            chunks.append(chunk.xb_world_75)
        motions.append(EpisodeMotion(episode, initial, chunks))
    return motions


async def _random_moves(agent: RandomAgent, count: int) -> list[Action]:
    moves: list[Action] = []
    while len(moves) < count:
        action = (await agent.decide(cast(View, None))).action  # it ignores the view
        if action.skill != "stand":
            moves.append(action)
    return moves


def measure(config: RunConfig, steps: int, repeats: int) -> dict[str, Any]:
    """Each repeat simulates the same chunks in new worlds, and a scene's worlds take turns. Times are means, in ms."""
    task = HumanClawTask(config)
    task.check_inputs()
    try:
        return _time_worlds(task, steps, repeats)
    except (EpisodeError, FleetError) as error:  # a scene without its goals, or a Habitat without the patch
        raise InputError(str(error)) from None


def _time_worlds(task: HumanClawTask, steps: int, repeats: int) -> dict[str, Any]:
    motions = generate_motions(task, steps)
    scenes = dict.fromkeys(motion.episode.scene_id for motion in motions)
    totals = [dict.fromkeys([*TIMED_STAGES, "step", "step_cpu", "open"], 0.0) for _ in range(repeats)]
    loads, growths = [], []
    began = time.perf_counter()
    with ExitStack() as stack:
        simulator = WorldSimulator(task.world_on(0))
        stack.callback(simulator.shut_down)
        make = partial(simulator.new_world, contacts=task.config.metrics)
        for scene in scenes:
            group = [motion for motion in motions if motion.episode.scene_id == scene]
            with closing(_open(make, group[0])) as first:  # it keeps the scene loaded
                loads.append(time.perf_counter() - began)
                first.step(group[0].chunks[0])
                growths += [_time_repeat(make, group, total) for total in totals]
            began = time.perf_counter()
    counts = {name: len(motions) * (1 if name == "open" else steps) for name in totals[0]}
    return {
        "hardware": report.hardware() | {"renderer": simulator.renderer if task.habitat else "embedded"},
        "versions": versions("numpy", "numba", *([] if task.habitat else ["pybullet"])),
        "world": task.world,
        "workload": {
            **{"episodes": len(motions), "scenes": len(scenes), "steps": steps, "repeats": repeats},
            **{"seed": task.config.seed, "metrics": task.config.metrics},
        },
        "ms": {name: report.spread([1e3 * total[name] / n for total in totals]) for name, n in counts.items()},
        "first_world_s": loads[0],
        "further_scene_s": report.spread(loads[1:]) if loads[1:] else None,
        "further_world_mb": growths[0] / 1e6,  # later worlds reuse the memory that the first ones freed
    }


def _open(make: Callable[[Episode], Any], motion: EpisodeMotion) -> Any:
    world = make(motion.episode)
    world.reset(motion.initial)
    return world


def _time_repeat(make: Callable[[Episode], Any], motions: list[EpisodeMotion], total: dict[str, float]) -> float:
    """Simulates the motions once, and adds the seconds to `total`. Returns the bytes that each world took."""
    memory = psutil.Process().memory_info
    with ExitStack() as stack:
        before, began = memory().rss, time.perf_counter()
        worlds = [stack.enter_context(closing(_open(make, motion))) for motion in motions]
        opened, cpu = time.perf_counter(), time.process_time()
        for chunks in zip(*(motion.chunks for motion in motions), strict=True):
            for world, chunk in zip(worlds, chunks, strict=True):
                world.step(chunk)
                for stage, seconds in world.timer.seconds.items():
                    total[stage] += seconds
        total["open"] += opened - began
        total["step"] += time.perf_counter() - opened
        total["step_cpu"] += time.process_time() - cpu
        return (memory().rss - before) / len(worlds)


def describe(result: dict[str, Any]) -> str:
    ms = result["ms"]
    rows = [["", "ms: median (min–max)", "share"]]
    for name, label in _STAGE_LABELS.items():
        rows.append([label, report.show_spread(ms[name], ".1f"), f"{ms[name]['median'] / ms['step']['median']:.0%}"])
    for name, label in ("step", "one step"), ("step_cpu", "one step, CPU time"), ("open", "open a further world"):
        rows.append([label, report.show_spread(ms[name], ".1f"), ""])
    work = {"world": result["world"], **result["workload"], "metrics": "on" if result["workload"]["metrics"] else "off"}
    settings = ", ".join(f"{name} {value}" for name, value in work.items())
    lines = [report.heading(result), settings, "", report.table(rows), ""]
    lines.append(f"the first world, with imports: {result['first_world_s']:.2f} s")
    if result["further_scene_s"]:
        lines.append(f"the first world of each further scene: {report.show_spread(result['further_scene_s'], '.2f')} s")
    lines.append(f"memory of each further live world: {result['further_world_mb']:.0f} MB")
    return "\n".join(lines)


def draw(result: dict[str, Any], path: Path) -> None:
    bars = _STAGE_LABELS | {"step": "one step", "open": "open a world"}
    figures = [result["ms"][name] for name in bars]
    medians = [figure["median"] for figure in figures]
    whiskers = [[abs(figure[end] - figure["median"]) for figure in figures] for end in ("min", "max")]
    with report.plot(path, f"The {result['world']} world on {result['hardware']['cpu']}") as (axes,):
        drawn = axes.barh(list(bars.values()), medians, xerr=whiskers, color=["C0"] * len(_STAGE_LABELS) + ["C1", "C7"])
        axes.bar_label(drawn, fmt="%.1f", padding=4)
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.set_xlabel("ms: median and range of the repeats")
