"""What each stage of a run costs on one machine, and the file that keeps it.

The paper's split and its costs, for a prediction that needs neither Habitat, a GPU nor the release.

How long the episodes of a predicted run are, and how often they ask the model.

Timing the motion model and the world in this process, each alone on the machine.

A short real run, watched from outside, for the costs that only a whole fleet has.

This machine's costs, for the weights and the world that a run would use.
"""

import json
import random
import subprocess
import sys
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

import psutil
from pydantic import Field, field_validator, model_validator

from clawfleet.analysis.profiling import stage_total
from clawfleet.bench.motion_measure import mixed_calls
from clawfleet.bench.report import hardware
from clawfleet.driver.schedule import FleetSizer
from clawfleet.driver.world_check import check_world_in_subprocess, last_lines
from clawfleet.engine import workload
from clawfleet.engine.agent.decision import Action
from clawfleet.engine.generator import MotionGenerator
from clawfleet.engine.motion.frames import MotionState
from clawfleet.engine.ports import ChunkRequest, FleetError
from clawfleet.engine.records import EpisodeLog
from clawfleet.engine.release.profile import MAX_STEPS
from clawfleet.engine.simulator import WorldSimulator
from clawfleet.engine.store import journal
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.engine.store.rollout import read_rollout, rollout_path
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.errors import InputError, unknown_version
from clawfleet.mock.server import simulated_model
from clawfleet.mock.settings import MockSettings
from clawfleet.utils.files import replace_json
from clawfleet.utils.machine import usable_cpus, versions
from clawfleet.utils.strict_model import StrictModel, validated
from clawfleet.utils.timing import timed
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


_REPEATS = 7
_RUNG_S = 1.5  # a batch size is repeated for about this long
_LAST_S = 4.0  # from 8 up, a batch that takes longer is the last size


def time_motion(generator: MotionGenerator, state: MotionState, max_batch: int, seed: int) -> list[BatchCost]:
    """Skills are drawn as an agent would ask for them, so that a small batch holds few."""
    rng = random.Random(f"{seed}/skills")
    mix = [Action(skill=call.skill, cond=call.condition, action_name=call.skill) for call in mixed_calls(64)]  # type: ignore[arg-type]

    def solve(actions: Sequence[Action]) -> CallCost:
        calls = [ChunkRequest(seed=seed, episode_key="", step=n, action=a, state=state) for n, a in enumerate(actions)]
        return _cost(generator.generate, calls)

    solve(list({action.skill: action for action in mix}.values()))  # reads every skill's weights once
    rungs: list[BatchCost] = []
    for size in (2**power for power in range(max_batch.bit_length())):
        if not rungs or rungs[-1].wall_s < _RUNG_S:  # the first of a size may compile, which a long solve hides
            solve(rng.choices(mix, k=size))
        costs = [solve(rng.choices(mix, k=size))]
        while len(costs) < _REPEATS and sum(cost.wall_s for cost in costs) < _RUNG_S:
            costs.append(solve(rng.choices(mix, k=size)))
        wall_s, cpu_s = median(cost.wall_s for cost in costs), median(cost.cpu_s for cost in costs)
        rungs.append(BatchCost(size=size, wall_s=wall_s, cpu_s=cpu_s))
        if size >= 8 and wall_s > _LAST_S:
            break
    return rungs


def time_worlds(simulator: WorldSimulator, logs: Sequence[EpisodeLog]) -> dict[str, list[CallCost]]:
    """Plays a run's own chunks again. The episodes of one scene must be next to each other."""

    def open_world(job_id: int, log: EpisodeLog) -> CallCost:
        return _cost(simulator.open, job_id, log.start.episode, log.start.initial_xb_world_75, True)

    open_world(0, logs[-1])  # pays for imports and compilation
    for move in logs[-1].moves[:1]:
        simulator.step(0, move.chunk, True)
    simulator.close(0)
    costs: dict[str, list[CallCost]] = {"first_open": [], "open": [], "step": []}
    seen = {logs[-1].start.episode.scene_id}
    for log in logs:
        opened = open_world(0, log)
        if log.start.episode.scene_id not in seen:
            seen.add(log.start.episode.scene_id)
            costs["first_open"].append(opened)
        costs["open"].append(open_world(1, log))
        simulator.close(1)
        costs["step"] += [_cost(simulator.step, 0, move.chunk, True) for move in log.moves]
        simulator.close(0)
    return costs | {"first_open": costs["first_open"] or costs["open"]}


def _cost(call: Callable[..., object], *args: Any) -> CallCost:
    _, service = timed(call, *args, threads=None)
    return CallCost(wall_s=service.ended - service.began, cpu_s=service.cpu_s)


_POLL_S = 0.05
_PASSED_ON = ("release", "scene_dataset_config", "weights", "precision", "solver_steps", "device", "seed")


@dataclass(frozen=True, kw_only=True)
class TrialRun:
    logs: list[EpisodeLog]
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
            raise FleetError(f"the trial run failed: {last_lines(errors.read_bytes(), 2)}")
        logs = [log for episode in episodes if (log := journal.read(journal.journal_path(output, episode))[0])]
        timing = read_manifest(output).launches[-1].get("timing")
    if not timing:
        raise FleetError("the trial run made no step")
    stages, whole_s = timing["stages"], timing["use"]["cores"] * usable_cpus() * timing["playing_s"]
    return TrialRun(
        logs=logs,
        start_up_s=max(0.0, ended - began - timing["playing_s"]),
        shut_down_s=shut_down_s,
        steps_cpu_s=stage_total(stages, "cpu_s", "world"),
        driver_cpu_s=driver_s,
        hosts_cpu_s=max(0.0, whole_s - driver_s - stage_total(stages, "cpu_s", "motion", "world", "open")),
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


_EPISODES = 12
_FROM_A_SCENE = 2
_STEPS = (3, 10)  # the fewest and the most
_TRIAL_MOTION_S = 30.0


def measure_costs(plan: HumanClawTask, gpus: int, say: Callable[[str], None]) -> StageCosts:
    config, width, episodes = plan.config, plan.weights.architecture.hidden_dim, _sample(plan)
    sizes = FleetSizer(plan).size(1, 1)

    say(f"timing {plan.weights.name} on {plan.device}; other work on this machine would spoil the figures")
    threads = sizes.motion_threads
    generator = MotionGenerator(plan.motion(threads))
    state, pose = generator.begin(episodes[0])
    motion = time_motion(generator, state, sizes.max_batch, config.seed)
    del generator  # the trial run loads its own

    # Slow motion shortens the trial, whose figures then hardly matter beside it.
    affordable = int(_TRIAL_MOTION_S / len(episodes) * motion[-1].size / motion[-1].wall_s)
    steps = min(max(affordable, _STEPS[0]), _STEPS[1])
    say(f"a trial run of {len(episodes)} episodes, {steps} steps each, against the simulated provider")
    check_world_in_subprocess(
        plan.world_on(0), episodes[0], pose
    )  # fills the compiler's cache, which only a first run ever pays for
    trial = trial_run(config, episodes, steps)
    moves = sum(len(log.moves) for log in trial.logs)
    if not moves:
        raise FleetError("the trial run was too short to time; choose more episodes or another --seed")
    exchanges = moves + sum(len(log.calls) for log in trial.logs)

    say("timing the world on the trial run's motion")
    simulator = WorldSimulator(plan.world_on(0))
    try:
        timed = time_worlds(simulator, trial.logs)
    finally:
        simulator.shut_down()
    first_open, opened, step = (_mean(timed[name]) for name in ("first_open", "open", "step"))
    extra_s = max(0.0, trial.steps_cpu_s / moves - step.cpu_s)  # the same calls cost more beside other processes
    return StageCosts(
        hardware=hardware(),
        versions=versions("torch", "numpy", "ray"),
        setup=MeasuredSetup(
            weights=plan.weights.name[:200],
            width=width,
            precision=config.precision,
            solver_steps=config.solver_steps or plan.weights.architecture.nfe_steps,
            device=plan.device,
            motion_threads=threads,
            world="habitat" if plan.habitat else "bullet",
            renderer=simulator.renderer[:200],
            cores=usable_cpus(),
            gpus=gpus,
        ),
        motion=motion,
        first_open=first_open,
        open=opened,
        step=CallCost(wall_s=step.wall_s + extra_s, cpu_s=step.cpu_s + extra_s),
        host_s=trial.hosts_cpu_s / exchanges,
        driver_s=trial.driver_cpu_s / exchanges,
        start_up_s=trial.start_up_s,
        shut_down_s=trial.shut_down_s,
    )


def _sample(plan: HumanClawTask) -> list[Episode]:
    """A few episodes from each of a few scenes, scene by scene."""
    scenes: dict[str, list[Episode]] = {}
    for episode in random.Random(f"{plan.config.seed}/sample").sample(plan.episodes, len(plan.episodes)):
        scenes.setdefault(episode.scene_id, []).append(episode)
    each = max(_FROM_A_SCENE, _EPISODES // len(scenes))
    return [episode for episodes in scenes.values() for episode in episodes[:each]][:_EPISODES]


def _mean(costs: Sequence[CallCost]) -> CallCost:
    return CallCost(wall_s=fmean(cost.wall_s for cost in costs), cpu_s=fmean(cost.cpu_s for cost in costs))
