"""`clawfleet verify`: runs the same episodes through the release and through clawfleet, and compares them.

The release goes first (`release_side`). clawfleet's own episode loop then gets the same replies, and simulates the
release's chunks in place of its own (`MirroredEpisode`). Stages are compared in the protocol's order, so the first
difference is a cause and not a consequence.
"""

import asyncio
import io
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import uvloop
from scipy.spatial.transform import Rotation

from clawfleet.actors.in_process import LocalSimulator
from clawfleet.engine.agent.decision import RequestStage
from clawfleet.engine.episode import run_episode
from clawfleet.engine.generator import MotionGenerator
from clawfleet.engine.metrics.score import score, without_own_metrics
from clawfleet.engine.motion.frames import ORIENTATION, MotionState
from clawfleet.engine.motion.manifest import FUTURE
from clawfleet.engine.ports import Chunk, ChunkRequest, EpisodeError, FleetError, MotionSetup
from clawfleet.engine.records import Call, EpisodeLog, Record, Start, Step
from clawfleet.engine.release.profile import find_package
from clawfleet.engine.runner import EpisodeContext, Job
from clawfleet.engine.simulator import WorldSimulator
from clawfleet.engine.store.rollout import rollout_path, write_rollout
from clawfleet.engine.store.trajectories import AFTER, BEFORE, TrajectoryFile
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.engine.tasks.humanclaw_inputs import is_generated
from clawfleet.engine.vlm.messages import Image, Reply, Request, prompt_of
from clawfleet.engine.world.config import HabitatSetup
from clawfleet.engine.world.interface import Poses
from clawfleet.errors import InputError
from clawfleet.utils.machine import usable_cpus
from clawfleet.utils.pool import WorkerPool
from clawfleet.verify.release_side import USAGE, ReleaseJob, ReleaseTrace, run_release_episode, scripted_replies

TOLERANCES = {
    "prompts": 0.0,
    "actions": 0.0,
    "chunks": 1e-3,  # metres or radians, after one solve from the same history
    "poses": 1e-6,  # metres or radians; one build gives the same bits
    "images": 1e-3,  # the share of pixels that differ at all
    "target pixels": 0.0,
    "flags and counts": 0.0,
    "figures": 1e-6,  # the other numbers of metrics.json, each in its own unit
}
_RELEASE_PROCESSES = 3  # at once; each holds a scene and the weights
_PER_SCENE = 2  # episodes at least, so that sharing is tested
_MIRRORED_AT_ONCE = 3


class Measurement(NamedTuple):
    """One comparison of the two sides."""

    stage: str
    step: int | None  # None for the whole episode
    gap: float  # for an exact comparison, 1 if the sides differ
    detail: str = ""


@dataclass
class StageTotals:
    tolerance: float
    compared: int = 0
    beyond: int = 0
    largest_gap: float = 0.0  # of those that are finite


@dataclass
class VerifyReport:
    episodes: list[str] = field(default_factory=list)
    stages: dict[str, StageTotals] = field(default_factory=lambda: {k: StageTotals(v) for k, v in TOLERANCES.items()})
    first_difference: str | None = None
    drift: list[str] = field(default_factory=list)  # both sides use the release's wording, even if it has drifted

    @property
    def passed(self) -> bool:
        return self.first_difference is None

    def add(self, episode_key: str, measurement: Measurement) -> None:
        totals, gap = self.stages[measurement.stage], float(measurement.gap)
        totals.compared += 1
        if math.isfinite(gap):
            totals.largest_gap = max(totals.largest_gap, gap)
        if not gap <= totals.tolerance:  # NaN too
            totals.beyond += 1
            where = episode_key if measurement.step is None else f"{episode_key}, step {measurement.step}"
            size = f" (a gap of {gap:.3g}; the tolerance is {totals.tolerance:g})" if totals.tolerance else ""
            self.first_difference = self.first_difference or f"{where}, {measurement.stage}: {measurement.detail}{size}"

    def text(self) -> str:
        lines = [f"{'stage':<18}{'compared':>9}{'differ':>8}{'largest gap':>13}{'tolerance':>11}"]
        for name, totals in self.stages.items():
            sizes = f"{totals.largest_gap:>13.2g}{totals.tolerance:>11g}" if totals.tolerance else f"{'equal':>24}"
            lines.append(f"{name:<18}{totals.compared:>9}{totals.beyond:>8}{sizes}")
        lines.append("")
        if self.drift:
            lines.append(f"The release's wording is not the paper's: {', '.join(self.drift)}.")
        if self.passed:
            return "\n".join([*lines, f"Passed: clawfleet agrees with the release on {len(self.episodes)} episodes."])
        return "\n".join([*lines, f"Failed. The first difference: {self.first_difference}"])


@dataclass
class MirroredEpisode:
    """clawfleet's side of one episode. It stands in for the loop's model, motion server and journal.

    It records our requests and chunks for the comparison, but hands the loop the release's chunks. Otherwise contacts
    would grow the network's rounding until it hid every other difference.
    """

    job: Job
    replies: list[str]
    theirs: ReleaseTrace
    their_motion: dict[str, np.ndarray]  # their trajectory_before.npz
    generator: MotionGenerator
    requests: list[tuple[str, bytes]] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)  # each made from the release's state before it
    error: str | None = None

    async def ask(self, stage: RequestStage, request: Request) -> Reply:
        prompt = prompt_of(request)
        (image,) = (part for part in request if isinstance(part, Image))
        text = (self.replies[len(self.requests) :] or ["{}"])[0]
        self.requests.append((prompt, image.png))
        reply, step = Reply(text=text, usage=USAGE), len(self.log.steps)
        attempt = sum((call.step, call.stage) == (step, stage) for call in self.log.calls)
        call = Call(step=step, stage=stage, attempt=attempt, prompt_chars=len(prompt), prompt_sha256="", reply=reply)
        self.log.calls.append(call)
        return reply

    async def pause(self, seconds: float) -> None:
        await asyncio.sleep(0)

    async def begin(self, episode: Episode) -> tuple[MotionState, np.ndarray]:
        self.first_state, self.first_pose = self.generator.begin(episode)
        return self.theirs.states[0], self.their_motion["initial_xb_world_75"]

    async def generate(self, request: ChunkRequest) -> Chunk:
        step = request.step
        if step + 1 >= len(self.theirs.states):
            raise EpisodeError(f"the release moved only {step} times")
        (ours,) = self.generator.generate([request])
        if isinstance(ours, EpisodeError):
            raise ours
        self.chunks.append(ours)
        rows = self.their_motion["xb_world_75"][step * FUTURE :][:FUTURE]
        return Chunk(xb_world_75=rows, state=self.theirs.states[step + 1], batch_size=1)

    async def append(self, record: Record) -> None:
        if isinstance(record, Start):
            self.log = EpisodeLog(record)
        elif isinstance(record, Step):
            self.log.steps.append(record)
        await asyncio.sleep(0)  # the episodes take turns, as in a simulator actor

    async def end_step(self) -> None:
        """HumanCLAW ends each step with a record instead."""

    def printed(self, text: str) -> None:
        raise AssertionError("a mirrored episode has no agent of the user's")

    def replaying(self, step: int | None) -> None:
        pass

    def drifted(self, metres: float) -> None:
        raise AssertionError("a mirrored episode is never resumed")


def verify_release(config: RunConfig, count: int, say: Callable[[str], None]) -> VerifyReport:
    """Compares `count` episodes. Each side's rollouts and images go to `release/` and `clawfleet/` in the output."""
    if is_generated(config):
        raise InputError(f"episodes {config.episodes}: the release cannot run the generated houses")
    with TemporaryDirectory() as scratch:
        model = Path(scratch, "model.json")
        task = HumanClawTask(_with_unused_model(config, model))
        task.check_inputs()
        if task.output.is_file() or any(task.output.glob("*")):
            raise InputError(f"output {task.output}: is not an empty folder; choose another")
        episodes, habitat = choose_episodes(task.episodes, count), task.habitat_on(0)
        assert habitat and task.prompts
        theirs, ours = task.output / "release", task.output / "clawfleet"
        theirs.mkdir(parents=True)
        say(f"running {len(episodes)} episodes through the release")
        with WorkerPool(min(usable_cpus(), _RELEASE_PROCESSES), threads=True) as pool:
            traces = list(pool.map(partial(_run_in_release, task, model, say), episodes, range(len(episodes))))

    say("running them through clawfleet")
    setup = MotionSetup(manifest=task.weights, precision="float32", device=task.device, threads=usable_cpus())
    generator, mirrors = MotionGenerator(setup), []
    for index, episode in enumerate(episodes):
        job, motion = task.job(index, 0, episode, b""), TrajectoryFile(rollout_path(theirs, episode) / BEFORE).arrays
        mirrors.append(MirroredEpisode(job, scripted_replies(index), traces[index], motion, generator))
    try:
        uvloop.run(_run_mirrored(mirrors, habitat))
    except (EpisodeError, FleetError) as error:
        raise InputError(str(error)) from None

    report = VerifyReport(episodes=[episode.key for episode in episodes], drift=task.prompts.drift())
    for episode, mirror in zip(episodes, mirrors, strict=True):
        for measurement in _compare_episode(mirror, rollout_path(theirs, episode)):
            report.add(episode.key, measurement)
        if mirror.log.finished:
            write_rollout(ours, mirror.log)
        for side, requests in (ours, mirror.requests), (theirs, mirror.theirs.requests):
            rollout_path(side, episode).mkdir(parents=True, exist_ok=True)
            for call, (_, png) in zip(mirror.log.calls, requests, strict=False):
                (rollout_path(side, episode) / f"step{call.step:03d}_ego.png").write_bytes(png)
    return report


def choose_episodes(episodes: list[Episode], count: int) -> list[Episode]:
    """Takes about two episodes from each scene, evenly spaced, since a scene's episodes are ordered by category."""
    scenes: dict[str, list[Episode]] = {}
    for episode in episodes:
        scenes.setdefault(episode.scene_id, []).append(episode)
    groups = list(scenes.values())
    used = min(len(groups), -(-count // _PER_SCENE))
    picks = [group[:: max(1, len(group) * used // count)] for group in groups[:used]]
    in_turn = [episode for turn in zip_longest(*picks) for episode in turn if episode]
    return list(dict.fromkeys([*in_turn, *episodes]))[:count]


def _with_unused_model(config: RunConfig, path: Path) -> RunConfig:
    """Adds a model config that suits the profile. Both sides require one, though neither opens a connection."""
    config = replace(config, model_config=path)
    model = {
        "backend": "openai_compatible",
        "model": "scripted",
        "base_url": "http://127.0.0.1/unused",
        "api_key": "EMPTY",
        "max_tokens": 1,
        "temperature": HumanClawTask(config).release.profile.vlm.temperature or 0,
        "response_format": None,
    }
    path.write_text(json.dumps(model))
    return config


def _run_in_release(
    task: HumanClawTask, model: Path, say: Callable[[str], None], episode: Episode, index: int
) -> ReleaseTrace:
    config, release, habitat = task.config, task.release, task.habitat_on(0)
    package, output = find_package(release.root), task.output.absolute() / "release"
    assert habitat and package
    flags = {
        "profile": release.profile_file,
        "model-config": model,
        "scene-id": episode.scene_id,
        "episode-id": episode.episode_id,
        "scene-dataset-config": habitat.dataset,
        "output-root": output,
        "device": task.device,
        "max-steps": task.max_steps,
        "agent-asset": config.agent_asset,
    }
    options = [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
    job = ReleaseJob(
        arguments=["rollout", "--metrics", *options],
        replies=scripted_replies(index),
        seed=config.seed,
        episode_key=episode.key,
        render_device=habitat.device,
    )
    trace = run_release_episode(job, release.root, package, output / f"{episode.key}.pickle")
    say(f"  {episode.key}")
    return trace


async def _run_mirrored(mirrors: Sequence[MirroredEpisode], habitat: HabitatSetup) -> None:
    """Runs a few episodes at once, scene by scene, so that a renderer is shared, and dropped while another draws."""
    simulator = WorldSimulator(habitat)
    worlds, slots = LocalSimulator(simulator), asyncio.Semaphore(_MIRRORED_AT_ONCE if habitat.sharing else 1)

    async def run_one(mirror: MirroredEpisode) -> None:
        async with slots:
            try:
                context = EpisodeContext(model=mirror, journal=mirror, motion=mirror, simulator=worlds)
                await run_episode(mirror.job, context, mirror.job.input.make_agent(mirror.job.episode, mirror))
            except EpisodeError as error:
                if not hasattr(mirror, "log"):
                    raise
                mirror.error = str(error)
            finally:
                await worlds.close(mirror.job.job_id)

    try:
        await asyncio.gather(*map(run_one, sorted(mirrors, key=lambda mirror: mirror.job.episode.scene_id)))
    finally:
        simulator.shut_down()


def _compare_episode(mirror: MirroredEpisode, folder: Path) -> Iterator[Measurement]:
    """Yields every comparison of one episode. `folder` is the release's rollout."""
    log, theirs, before = mirror.log, mirror.theirs, mirror.their_motion
    after, first_pose = TrajectoryFile(folder / AFTER).arrays, before["initial_xb_world_75"]
    yield Measurement("chunks", 0, _motion_gap(mirror.first_pose[None], first_pose[None]), "the first pose")
    yield Measurement("chunks", 0, _state_gap(mirror.first_state, theirs.states[0]), "the first history")
    requests = list(zip(log.calls, mirror.requests, theirs.requests, strict=False))
    for step, (view, pixels) in enumerate(zip(log.views, theirs.target_pixels, strict=False)):
        for call, (prompt, png), (their_prompt, their_png) in requests:
            if call.step == step:
                yield Measurement("images", step, *_image_gap(png, their_png))
                mismatch = _first_mismatch(call.stage, prompt, their_prompt)
                yield Measurement("prompts", step, prompt != their_prompt, mismatch)
        yield _same("target pixels", step, "count", view.target_pixels, pixels)
        if step >= len(log.steps):
            break
        action, move = log.steps[step].decision.action, log.steps[step].move
        ours = [action.skill, action.cond, action.text] if move else "a Stop"
        yield _same("actions", step, "action", ours, _their_action(before, step))
        if move:
            made, (chunk, state) = mirror.chunks[step], with_exact_roots(move.chunk, move.state, theirs.roots[step + 1])
            yield Measurement("chunks", step, _motion_gap(made.xb_world_75, chunk), "the chunk")
            yield Measurement("chunks", step, _state_gap(made.state, state), "the history after it")
            yield from _compare_poses(step, move.played.poses, log.start.spawn.object_names, after)
    yield _same("prompts", None, "requests", len(mirror.requests), len(theirs.requests))
    if mirror.error:
        yield Measurement("actions", len(log.steps), 1, mirror.error)
        return
    trees = without_own_metrics(score(log)), json.loads((folder / "metrics.json").read_bytes())
    scores = [dict(_leaves(tree)) for tree in trees]
    for key in scores[0] | scores[1]:
        mine, other = (side.get(key, "nothing") for side in scores)
        if type(mine) is type(other) is float:
            yield Measurement("figures", None, abs(mine - other), f"{key}: {mine} here, {other} in the release")
        else:
            yield _same("flags and counts", None, key, mine, other)


def _same(stage: str, step: int | None, name: str, ours: Any, theirs: Any) -> Measurement:
    return Measurement(stage, step, ours != theirs, f"{name}: {ours!r} here, {theirs!r} in the release")


def _their_action(before: dict[str, np.ndarray], step: int) -> Any:
    if step >= len(before["step_starts"]):
        return "a Stop"
    skill, cond, text = (str(before[f"step_action_{key}"][step]) for key in ("skill", "cond_json", "text"))
    return [skill, json.loads(cond), text]


def _first_mismatch(stage: str, ours: str, theirs: str) -> str:
    at = next((at for at, (a, b) in enumerate(zip_longest(ours, theirs)) if a != b), 0)
    return f"the {stage}'s, from character {at}: {ours[at:][:60]!r} here, {theirs[at:][:60]!r} in the release"


def _image_gap(*pngs: bytes) -> tuple[float, str]:
    ours, theirs = (np.asarray(PIL.Image.open(io.BytesIO(png)).convert("RGB"), int) for png in pngs)
    if ours.shape != theirs.shape:
        return 1, f"size {ours.shape[:2]} here, {theirs.shape[:2]} in the release"
    gaps = np.abs(ours - theirs).max(axis=-1)
    return float((gaps > 0).mean()), f"{np.count_nonzero(gaps):,} pixels, by up to {gaps.max()} of 255"


def _compare_poses(
    step: int, poses: Poses, names: tuple[str, ...], after: dict[str, np.ndarray]
) -> Iterator[Measurement]:
    frames = slice(step * FUTURE, (step + 1) * FUTURE)
    yield Measurement("poses", step, _gap(poses.transl, after["transl"][frames]), "the body's position")
    for name, key in ("the body's rotation", "global_orient"), ("a joint", "body_pose"):
        yield Measurement("poses", step, _angle(getattr(poses, key), after[key][frames]), name)
    for index, (name, their_name) in enumerate(zip_longest(names, after["object_names"].tolist())):
        if name != their_name:
            yield _same("poses", step, f"loose object {index}", name, their_name)
            return
        position, turn = (after[f"object_{index:03d}_{key}"][frames] for key in ("position", "rotation"))
        ours = poses.object_rotation[:, index]
        turn = turn * np.sign((turn * ours).sum(axis=1, keepdims=True))  # q and -q are one rotation
        gap = _gap(np.hstack([poses.object_position[:, index], ours]), np.hstack([position, turn]))
        yield Measurement("poses", step, gap, name)


def with_exact_roots(
    chunk: np.ndarray, state: MotionState, roots: tuple[np.ndarray, np.ndarray] | None
) -> tuple[np.ndarray, MotionState]:
    """The release's chunk and state, with the root's rotations taken from its matrices and not its rotation vectors.

    It converts them in float32, by an arc cosine, which errs by a milliradian or more when the body faces backwards.
    """
    if roots is None:
        return chunk, state
    in_world, in_history = map(Rotation.from_matrix, roots)
    frames, history = chunk.astype(float), state.history.astype(float)
    error = Rotation.from_rotvec(frames[:, ORIENTATION]).inv() * in_world
    frames[:, ORIENTATION] = in_world.as_rotvec()
    history[:, ORIENTATION] = (in_history * error[-len(history) :]).as_rotvec()  # it was made from those vectors
    return frames, replace(state, history=history)


def _state_gap(ours: MotionState, theirs: MotionState) -> float:
    gaps = [_gap(getattr(ours, name), getattr(theirs, name)) for name in ("rotation", "translation", "floor")]
    return float(np.max([*gaps, _motion_gap(ours.history, theirs.history)]))


def _motion_gap(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The root's rotation vector flips at a half turn, so it is compared as an angle."""
    rest = [np.delete(frames, ORIENTATION, axis=1) for frames in (ours, theirs)]
    return float(np.max([_gap(*rest), _angle(ours[:, ORIENTATION], theirs[:, ORIENTATION])]))


def _angle(*rotvecs: np.ndarray) -> float:
    if np.array_equal(rotvecs[0], rotvecs[1]):
        return 0.0
    ours, theirs = (Rotation.from_rotvec(each.reshape(-1, 3).astype(float)) for each in rotvecs)
    return float(np.max((ours.inv() * theirs).magnitude()))


def _gap(ours: Any, theirs: Any) -> float:
    return float(np.max(np.abs(np.subtract(ours, theirs, dtype=float))))


def _leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
