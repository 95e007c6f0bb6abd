"""The inputs of a prediction: what each stage of a run costs, and how long the episodes are.

Costs are read from a file, derived from the published run, or measured on this machine. Measuring times the motion
model and the world alone in this process, and makes a short trial run for the costs that only a whole fleet has.
"""

import json
import random
import signal
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from clawfleet.analysis.profiling import stage_total
from clawfleet.bench.harness import POLL_S, RunProcess
from clawfleet.bench.report import machine_info
from clawfleet.driver.schedule import FleetSizer
from clawfleet.driver.world_check import check_world_in_subprocess
from clawfleet.engine import workload
from clawfleet.engine.agent.decision import Action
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
from clawfleet.utils.machine import usable_cpus
from clawfleet.utils.strict_model import StrictModel, validated
from clawfleet.utils.timing import timed
from clawfleet.utils.validation import read_object

if TYPE_CHECKING:
    from clawfleet.engine.generator import MotionGenerator

VERSION = 1

Seconds = Annotated[float, Field(ge=0, le=1e5)]
Count = Annotated[int, Field(ge=1, le=100_000)]
Text = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f-\x9f]*$", max_length=200)]  # safe to print


class CallCost(StrictModel):
    """The time of one call on an idle machine. CPU time exceeds wall time with threads, and is less with a GPU."""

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
    """What each stage of a run costs on one machine. It is also the format of the `--costs` file."""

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
    def _sizes_rise(cls, batches: list[BatchCost]) -> list[BatchCost]:
        if batches[0].size != 1 or any(low.size >= high.size for low, high in pairwise(batches)):
            raise ValueError("sizes must rise from 1")
        return batches

    def batch(self, size: int) -> tuple[float, float]:
        """A batch's wall and CPU seconds, interpolated. Beyond the measured sizes, the cost per chunk is constant."""
        if size >= (last := self.motion[-1]).size:
            return last.wall_s * size / last.size, last.cpu_s * size / last.size
        above = max(1, bisect_left([batch.size for batch in self.motion], size))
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
# A made-up scene name for each episode of the split.
EPISODE_SCENES = [f"scene {number}" for number, (episodes, _) in enumerate(SCENES) for _ in range(episodes)]

# The engine's own costs, assumed. Each is on the slow side of what two cores of an AMD EPYC take.
_OPEN_S = 1.0  # to open a world in a scene that is already loaded
_HOST_S = 0.005  # for each request or move
_DRIVER_S = 0.004  # likewise
_START_UP_S = 120.0
_SHUT_DOWN_S = 10.0


def published_costs(world_ratio: float, motion_rate: float, cores: int) -> StageCosts:
    """Costs that need no measurement, and so neither Habitat, a GPU nor the release.

    A world step is `world_ratio` times quicker than the published one, and a GPU makes `motion_rate` chunks a second.
    """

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


_MAX_CALLS = 10  # in a step: five attempts at each of two stages


@dataclass(frozen=True, kw_only=True)
class EpisodeLength:
    """How much work one episode of a predicted run does."""

    scene: str
    steps: int
    moves: int  # one fewer than the steps, if it ends with a Stop
    calls: int


def assumed_lengths(scenes: Sequence[str], max_steps: int, seed: int) -> list[EpisodeLength]:
    """An episode for each entry of `scenes`, drawn from the published workload."""
    rng, lengths = random.Random(f"{seed}/courses"), []
    for scene in scenes:
        skills = workload.draw_episode(rng, max_steps)
        steps, moves = len(skills), len(skills) - (skills[-1] == workload.STOP)
        verified = sum(rng.random() < workload.VERIFIED_SHARE for _ in range(steps))
        lengths.append(EpisodeLength(scene=scene, steps=steps, moves=moves, calls=steps + verified))
    return lengths


def lengths_like(output: Path, scenes: Sequence[str]) -> list[EpisodeLength]:
    """The lengths of a finished run's episodes, repeated in order as often as needed. Its times are not read."""
    manifest, rows = read_manifest(output), []
    for episode in manifest.episodes:
        if not (outcome := read_rollout(output, episode, metrics=False)):
            raise InputError(
                f"--like {output}: {episode.key} is unfinished, and the short episodes alone would mislead"
            )
        steps, moves, calls = counts = [outcome.health.get(name, -1) for name in ("steps", "chunks", "calls")]
        whole = all(type(count) is int and count >= 0 for count in counts)
        if not (whole and 1 <= steps <= MAX_STEPS and moves <= steps and calls <= _MAX_CALLS * steps):
            raise InputError(f"--like {rollout_path(output, episode)}: health.json does not hold an episode's counts")
        rows.append({"steps": int(steps), "moves": int(moves), "calls": int(calls)})
    if not rows:
        raise InputError(f"--like {output}: the run has no episodes")
    return [EpisodeLength(scene=scene, **rows[index % len(rows)]) for index, scene in enumerate(scenes)]


_TRIAL_EPISODES = 12
_EPISODES_PER_SCENE = 2
_TRIAL_STEPS = (3, 10)  # the fewest and the most
_TRIAL_MOTION_S = 30.0  # the trial is shortened if its motion would take longer
_TRIAL_FLAGS = ("release", "scene_dataset_config", "weights", "precision", "solver_steps", "device", "seed")
_MAX_REPEATS = 7
_SIZE_S = 1.5  # each batch size is timed for about this long
_SLOW_BATCH_S = 4.0  # no larger size is timed after a batch of 8 or more that takes this long


def measure_costs(task: HumanClawTask, gpus: int, say: Callable[[str], None]) -> StageCosts:
    """This machine's costs, for the weights and the world that the task would use."""
    from clawfleet.engine.generator import MotionGenerator  # imports torch, which stored costs do not need

    config, width, episodes = task.config, task.weights.architecture.hidden_dim, _sample_episodes(task)
    sizes = FleetSizer(task).size(1, 1)

    say(f"timing {task.weights.name} on {task.device}; other work on this machine would spoil the figures")
    threads = sizes.motion_threads
    generator = MotionGenerator(task.motion(threads))
    state, pose = generator.begin(episodes[0])
    motion = _time_motion(generator, state, sizes.max_batch, config.seed)
    del generator  # the trial run loads its own

    # With a slow motion model the trial is short and so less exact, but its figures then hardly matter.
    affordable = int(_TRIAL_MOTION_S / len(episodes) * motion[-1].size / motion[-1].wall_s)
    steps = min(max(affordable, _TRIAL_STEPS[0]), _TRIAL_STEPS[1])
    say(f"a trial run of {len(episodes)} episodes, {steps} steps each, against the simulated provider")
    # This fills numba's cache of compiled code, which only the first run on a machine has to pay for.
    check_world_in_subprocess(task.world_on(0), episodes[0], pose)
    trial = trial_run(config, episodes, steps)
    moves = sum(len(log.moves) for log in trial.logs)
    if not moves:
        raise FleetError("the trial run was too short to time; choose more episodes or another --seed")
    exchanges = moves + sum(len(log.calls) for log in trial.logs)

    say("timing the world on the trial run's motion")
    simulator = WorldSimulator(task.world_on(0))
    try:
        first_open, opened, step = _time_worlds(simulator, trial.logs)
    finally:
        simulator.shut_down()
    extra_s = max(0.0, trial.steps_cpu_s / moves - step.cpu_s)  # the same calls cost more beside other processes
    return StageCosts(
        **machine_info("torch", "numpy", "ray"),
        setup=MeasuredSetup(
            weights=task.weights.name[:200],
            width=width,
            precision=config.precision,
            solver_steps=config.solver_steps or task.weights.architecture.nfe_steps,
            device=task.device,
            motion_threads=threads,
            world="habitat" if task.habitat else "bullet",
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


def _sample_episodes(task: HumanClawTask) -> list[Episode]:
    """A few episodes from each of a few scenes, scene by scene."""
    scenes: dict[str, list[Episode]] = {}
    for episode in random.Random(f"{task.config.seed}/sample").sample(task.episodes, len(task.episodes)):
        scenes.setdefault(episode.scene_id, []).append(episode)
    each = max(_EPISODES_PER_SCENE, _TRIAL_EPISODES // len(scenes))
    return [episode for episodes in scenes.values() for episode in episodes[:each]][:_TRIAL_EPISODES]


def _time_motion(generator: "MotionGenerator", state: MotionState, max_batch: int, seed: int) -> list[BatchCost]:
    """Times batches of 1, 2, 4 and so on. Skills are drawn as an agent would choose them, so a small batch has few."""
    from clawfleet.bench.motion_measure import mixed_calls

    rng = random.Random(f"{seed}/skills")
    mix = [Action(skill=call.skill, cond=call.condition, action_name=call.skill) for call in mixed_calls(64)]  # type: ignore[arg-type]

    def solve(actions: Sequence[Action]) -> CallCost:
        calls = [ChunkRequest(seed=seed, episode_key="", step=n, action=a, state=state) for n, a in enumerate(actions)]
        return _cost(generator.generate, calls)

    solve(list({action.skill: action for action in mix}.values()))  # reads every skill's weights once
    batches: list[BatchCost] = []
    for size in (2**power for power in range(max_batch.bit_length())):
        if not batches or batches[-1].wall_s < _SIZE_S:  # warm up, unless a solve is long enough to hide compiling
            solve(rng.choices(mix, k=size))
        costs = [solve(rng.choices(mix, k=size))]
        while len(costs) < _MAX_REPEATS and sum(cost.wall_s for cost in costs) < _SIZE_S:
            costs.append(solve(rng.choices(mix, k=size)))
        wall_s, cpu_s = median(cost.wall_s for cost in costs), median(cost.cpu_s for cost in costs)
        batches.append(BatchCost(size=size, wall_s=wall_s, cpu_s=cpu_s))
        if size >= 8 and wall_s > _SLOW_BATCH_S:
            break
    return batches


def _time_worlds(simulator: WorldSimulator, logs: Sequence[EpisodeLog]) -> list[CallCost]:
    """Simulates a run's chunks again, for the mean costs of a scene's first world, a further world and a step.

    The logs of one scene must be next to each other.
    """

    def open_world(job_id: int, log: EpisodeLog) -> CallCost:
        return _cost(simulator.open, job_id, log.start.episode, log.start.initial_xb_world_75, True)

    open_world(0, logs[-1])  # pays for imports and compilation
    for move in logs[-1].moves[:1]:
        simulator.step(0, move.chunk, True)
    simulator.close(0)
    first_opens, opens, steps = [], [], []
    seen = {logs[-1].start.episode.scene_id}
    for log in logs:
        opened = open_world(0, log)
        if log.start.episode.scene_id not in seen:
            seen.add(log.start.episode.scene_id)
            first_opens.append(opened)
        opens.append(open_world(1, log))
        simulator.close(1)
        steps += [_cost(simulator.step, 0, move.chunk, True) for move in log.moves]
        simulator.close(0)
    return [
        CallCost(wall_s=fmean(cost.wall_s for cost in costs), cpu_s=fmean(cost.cpu_s for cost in costs))
        for costs in (first_opens or opens, opens, steps)
    ]


def _cost(call: Callable[..., object], *args: Any) -> CallCost:
    _, service = timed(call, *args, threads=None)
    return CallCost(wall_s=service.ended - service.began, cpu_s=service.cpu_s)


@dataclass(frozen=True, kw_only=True)
class TrialRun:
    logs: list[EpisodeLog]
    start_up_s: float  # from the command to the first episode's start
    shut_down_s: float  # from the last episode's folder to the exit
    steps_cpu_s: float  # of the worlds
    driver_cpu_s: float
    hosts_cpu_s: float  # includes Ray's own processes, and the other actors' handling of messages


def trial_run(config: RunConfig, episodes: list[Episode], steps: int) -> TrialRun:
    """Watches a `clawfleet run` whose simulated provider answers at once.

    The provider runs in this process, so its CPU time is not counted.
    """
    with simulated_model(MockSettings(seed=config.seed)) as model, TemporaryDirectory(prefix="clawfleet-plan-") as name:
        listed, output = Path(name, "episodes.json"), Path(name, "run")
        listed.write_text(json.dumps({"episodes": [asdict(episode) for episode in episodes]}))
        flags = {"episodes": listed, "model_config": model, "output": output, "max_steps": steps}
        flags |= {field: value for field in _TRIAL_FLAGS if (value := getattr(config, field)) is not None}
        run = RunProcess([f"--{key.replace('_', '-')}={value}" for key, value in flags.items()], Path(name, "log"))
        try:
            driver_s, ended = _driver_cpu_s(run, output, episodes), time.monotonic()
            run.process.wait()
        finally:
            if not run.ended:  # this process was interrupted
                run.stop(signal.SIGTERM)
                run.process.wait()
        shut_down_s = time.monotonic() - ended
        if run.process.returncode:
            raise FleetError(f"the trial run failed: {run.error_text}")
        logs = [log for episode in episodes if (log := journal.read(journal.journal_path(output, episode))[0])]
        timing = read_manifest(output).launches[-1].get("timing")
    if not timing:
        raise FleetError("the trial run made no step")
    stages, whole_s = timing["stages"], timing["use"]["cores"] * usable_cpus() * timing["playing_s"]
    return TrialRun(
        logs=logs,
        start_up_s=max(0.0, ended - run.began - timing["playing_s"]),
        shut_down_s=shut_down_s,
        steps_cpu_s=stage_total(stages, "cpu_s", "world"),
        driver_cpu_s=driver_s,
        hosts_cpu_s=max(0.0, whole_s - driver_s - stage_total(stages, "cpu_s", "motion", "world", "open")),
    )


def _driver_cpu_s(run: RunProcess, output: Path, episodes: list[Episode]) -> float:
    """Waits until every episode has its folder, and returns the driver's CPU seconds since the first record."""
    seen: list[float] = []
    while not run.ended and not all(rollout_path(output, episode).exists() for episode in episodes):
        if seen or any(output.glob("journal/*")):
            seen.append(sum(run.process.cpu_times()[:2]))
        time.sleep(POLL_S)
    return seen[-1] - seen[0] if seen else 0.0
