"""What each stage of a run costs on one machine, and the file that keeps it.

The paper's split and its costs, for a prediction that needs neither Habitat, a GPU nor the release.

How long the episodes of a predicted run are, and how often they ask the model.
"""

import random
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, field_validator, model_validator

from clawfleet.engine import workload
from clawfleet.engine.release.profile import MAX_STEPS
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.engine.store.rollout import read_rollout, rollout_path
from clawfleet.errors import InputError, unknown_version
from clawfleet.utils.files import replace_json
from clawfleet.utils.strict_model import StrictModel, validated
from clawfleet.utils.validation import read_object

VERSION = 1

Seconds = Annotated[float, Field(ge=0, le=1e5)]
Count = Annotated[int, Field(ge=1, le=100_000)]
Text = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f-\x9f]*$", max_length=200)]  # it is printed


class CallCost(StrictModel):
    """Of one call on an idle machine. CPU time is more than wall time with threads, and less while a GPU works."""

    wall_s: Annotated[float, Field(ge=1e-7, le=1e5)]
    cpu_s: Seconds

    @model_validator(mode="after")
    def _is_possible(self) -> "CallCost":
        if self.cpu_s > 4096 * self.wall_s:
            raise ValueError("cpu_s is more than 4,096 cores give in wall_s")
        return self


class BatchCost(CallCost):
    size: Count


class MeasuredSetup(StrictModel):
    weights: Text
    width: Count
    precision: Text
    solver_steps: Count
    device: Text
    motion_threads: Count
    world: Literal["bullet", "habitat"]
    renderer: Text
    cores: Count
    gpus: Annotated[int, Field(ge=0, le=1024)]


class StageCosts(StrictModel):
    version: int = VERSION
    hardware: dict[Text, Text | int]
    versions: dict[Text, Text]
    setup: MeasuredSetup
    motion: Annotated[list[BatchCost], Field(min_length=2)]
    first_open: CallCost  # of a world whose scene has to be loaded
    open: CallCost
    step: CallCost
    host_s: Seconds  # CPU for each exchange: a model request or a move
    driver_s: Seconds
    start_up_s: Seconds
    shut_down_s: Seconds

    @field_validator("motion")
    @classmethod
    def _is_a_ladder(cls, rungs: list[BatchCost]) -> list[BatchCost]:
        if rungs[0].size != 1 or any(low.size >= high.size for low, high in pairwise(rungs)):
            raise ValueError("sizes must rise from 1")
        return rungs

    def batch(self, size: int) -> tuple[float, float]:
        """Wall and CPU seconds, interpolated. Past the last measured size, a chunk costs what it did there."""
        if size >= (last := self.motion[-1]).size:
            return last.wall_s * size / last.size, last.cpu_s * size / last.size
        above = max(1, bisect_left([rung.size for rung in self.motion], size))
        low, high = self.motion[above - 1 : above + 1]
        part = (size - low.size) / (high.size - low.size)
        return low.wall_s + part * (high.wall_s - low.wall_s), low.cpu_s + part * (high.cpu_s - low.cpu_s)

    def write(self, path: Path) -> None:
        replace_json(path, self.model_dump())


def read_costs(path: Path) -> StageCosts:
    row = read_object(path, "costs")
    if (version := row.get("version")) != VERSION:
        raise InputError(f"costs {path}: {unknown_version(version, VERSION)}")
    return validated(StageCosts, row, f"costs {path}")


# For each of the split's scenes: its episodes, and the MB of its mesh files by the release's list of HSSD's assets.
SCENES = (
    *((30, 82), (30, 73), (30, 141), (30, 110), (30, 192), (28, 71), (30, 153), (30, 144), (30, 163), (28, 127)),
    *((30, 123), (30, 96), (30, 216), (30, 128), (30, 114), (30, 68), (30, 145), (30, 131), (30, 115), (28, 65)),
    *((30, 21), (30, 211), (30, 94), (30, 119), (30, 135), (30, 67), (30, 90), (30, 139), (30, 233), (28, 71)),
    *((30, 163), (28, 149), (30, 110), (30, 72), (30, 130), (30, 220), (30, 118), (30, 82), (28, 74), (30, 316)),
    (30, 169),
)

# The engine's own costs, assumed. Each is on the slow side of what two cores of an AMD EPYC take.
_OPEN_S = 1.0  # a world in a loaded scene
_HOST_S = 0.005  # for each request or move, as is the next
_DRIVER_S = 0.004
_START_UP_S = 120.0
_SHUT_DOWN_S = 10.0


def published_scenes() -> list[str]:
    """The scene of each episode."""
    return [f"scene {number}" for number, (episodes, _) in enumerate(SCENES) for _ in range(episodes)]


def published_costs(world_ratio: float, motion_rate: float, cores: int) -> StageCosts:
    """The release's published world step, `world_ratio` times quicker, and a GPU that makes `motion_rate` chunks."""

    def on_one_core(seconds: float) -> CallCost:
        return CallCost(wall_s=seconds, cpu_s=seconds)

    return StageCosts(
        hardware={},
        versions={},
        setup=MeasuredSetup(
            weights="paper size",
            width=512,
            precision="float32",
            solver_steps=30,
            device="cuda",
            motion_threads=1,
            world="habitat",
            renderer="the published run's GPU",
            cores=cores,
            gpus=1,
        ),
        motion=[BatchCost(size=size, wall_s=size / motion_rate, cpu_s=size / motion_rate) for size in (1, 2)],
        first_open=on_one_core(workload.RESET_S),
        open=on_one_core(_OPEN_S),
        step=on_one_core(workload.WORLD_STEP_S / world_ratio),
        host_s=_HOST_S,
        driver_s=_DRIVER_S,
        start_up_s=_START_UP_S,
        shut_down_s=_SHUT_DOWN_S,
    )


_MOST_CALLS = 10  # in a step: five attempts at each of two stages


@dataclass(frozen=True, kw_only=True)
class EpisodeLength:
    """One episode."""

    scene: str
    steps: int
    moves: int  # one fewer, if it ends with a Stop
    calls: int


def assumed_lengths(scenes: Sequence[str], max_steps: int, seed: int) -> list[EpisodeLength]:
    """Drawn from the published workload."""
    rng, courses = random.Random(f"{seed}/courses"), []
    for scene in scenes:
        skills = workload.draw_episode(rng, max_steps)
        steps, moves = len(skills), len(skills) - (skills[-1] == workload.STOP)
        verified = sum(rng.random() < workload.VERIFIED_SHARE for _ in range(steps))
        courses.append(EpisodeLength(scene=scene, steps=steps, moves=moves, calls=steps + verified))
    return courses


def lengths_like(output: Path, scenes: Sequence[str]) -> list[EpisodeLength]:
    """The run's episodes in their order, over and over. None of its times is read."""
    manifest, rows = read_manifest(output), []
    for episode in manifest.episodes:
        if not (outcome := read_rollout(output, episode, metrics=False)):
            raise InputError(
                f"--like {output}: {episode.key} is unfinished, and the short episodes alone would mislead"
            )
        steps, moves, calls = counts = [outcome.health.get(name, -1) for name in ("steps", "chunks", "calls")]
        whole = all(type(count) is int and count >= 0 for count in counts)
        if not (whole and 1 <= steps <= MAX_STEPS and moves <= steps and calls <= _MOST_CALLS * steps):
            raise InputError(f"--like {rollout_path(output, episode)}: health.json does not hold an episode's counts")
        rows.append({"steps": int(steps), "moves": int(moves), "calls": int(calls)})
    if not rows:
        raise InputError(f"--like {output}: the run has no episodes")
    return [EpisodeLength(scene=scene, **rows[index % len(rows)]) for index, scene in enumerate(scenes)]
