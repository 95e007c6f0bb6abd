"""The release's side of `clawfleet verify`: one episode through its own `rollout` command, in a subprocess.

The subprocess patches the release to take scripted replies and clawfleet's motion noise, and to record what its files
leave out.
"""

import base64
import importlib
import json
import os
import pickle
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from clawfleet.driver.world_check import last_lines
from clawfleet.engine.motion.frames import MotionState
from clawfleet.engine.motion.solver import draw_noise
from clawfleet.engine.release.profile import HOME_VARIABLE, PACKAGE
from clawfleet.errors import InputError

USAGE = {"prompt_tokens": 3000, "completion_tokens": 250, "total_tokens": 3250}


def _plan(name: str, sees: bool = False, **info: bool) -> str:
    reply: dict[str, Any] = {
        "visible_state": "The target is ahead, about 2 m away." if sees else "A wall and a floor; no target yet.",
        "mid_level_progress_analysis": "The view moved as expected. " * 9,  # long enough to be clipped in the history
        "mid_level_goal": "Cross the room, à petits pas.",
        "low_level_action_reasoning": f"{name} suits that goal.",
        "action_name": name,
        "additional_info": info,
    }
    return json.dumps(reply)


def _verdict(replacement: str | None = None) -> str:
    verdict = "replace" if replacement else "accept"
    return json.dumps({"verdict": verdict, "reason": "Judged from the floor ahead.", "final_action_name": replacement})


_ACCEPT, _PROSE = _verdict(), "I would rather describe the room."

# Both sides get these in place of a model's replies. Together they reach all eight skills and five verifier routes.
# Each line is a step: the planner's attempts, then the verifier's.
_SCRIPTS = (
    (
        (_plan("Walk<forward><normal>"), _ACCEPT),
        (_plan("Walk<forward><fast>", sees=True), _ACCEPT),
        (_plan("Turn<left><90>", turn_for_sit=True), _ACCEPT),
        (_plan("Turn<left><90>", turn_for_sit=True),),
        (_plan("Step back<0.30>"),),
        (_plan("Sit down<0.45>"),),
        (_plan("Sit down<0.45>"),),
        (_plan("Stop/Stand", stop_after_sit=True), _ACCEPT),
    ),
    (
        (_plan("Turn<right><45>", sees=True),),
        (_plan("Walk<forward><fast>"), _verdict("Side step<left><0.40>")),
        (_PROSE, f"```json\n{_plan('Climb upstairs<normal>')}\n```", _ACCEPT),
        (_plan("Walk downstairs<normal>"),),
        (_plan("Stop/Stand"), _verdict("Walk<forward><slow>")),
        (_plan("Side step<right><0.25>", sees=True),),
        (_plan("Stop/Stand"), _ACCEPT),
    ),
    (
        (_plan("Walk<forward><fast>", sees=True), _ACCEPT),
        (_PROSE,) * 5,
        (_plan("Walk<forward><fast>"), *(_PROSE,) * 5),
        (_plan("Turn<right><120>"),),
        (_plan("Walk<forward><fast>"), _ACCEPT),
        (_plan("Walk<forward><fast>", sees=True), _ACCEPT),
        (_plan("Stop/Stand"), _ACCEPT),
    ),
)


def scripted_replies(index: int) -> list[str]:
    """The replies for the episode with this index, in the order they are asked for."""
    return [reply for step in _SCRIPTS[index % len(_SCRIPTS)] for reply in step]


@dataclass(frozen=True, kw_only=True)
class ReleaseJob:
    """What the subprocess needs to run one episode."""

    arguments: list[str]  # of the release's command line
    replies: list[str]
    seed: int
    episode_key: str
    render_device: int


@dataclass
class ReleaseTrace:
    """What the release did that its files leave out."""

    requests: list[tuple[str, bytes]] = field(default_factory=list)  # each attempt's prompt and PNG
    states: list[MotionState] = field(default_factory=list)  # at the reset, then after each chunk
    # With each state: the root's rotation matrices in the world, (frames, 3, 3), and in the history, (5, 3, 3).
    roots: list[tuple[np.ndarray, np.ndarray] | None] = field(default_factory=list)
    target_pixels: list[int] = field(default_factory=list)  # at each decision


def run_release_episode(job: ReleaseJob, root: Path, package: Path, scratch: Path) -> ReleaseTrace:
    """Runs the subprocess. The rollout goes where `job.arguments` say, and the process's log beside `scratch`."""
    scratch.write_bytes(pickle.dumps(job))
    paths = os.pathsep.join(filter(None, [str(package.parent), os.environ.get("PYTHONPATH")]))
    environment = {"OMP_NUM_THREADS": "1", **os.environ, HOME_VARIABLE: str(root), "PYTHONPATH": paths}
    done = subprocess.run([sys.executable, "-m", __name__, scratch], env=environment, capture_output=True)
    scratch.with_suffix(".log").write_bytes(done.stdout + done.stderr)
    if done.returncode:
        cause = last_lines(done.stderr, 1)
        raise InputError(f"release {root}: its rollout of {job.episode_key} failed, status {done.returncode}: {cause}")
    trace = ReleaseTrace(**pickle.loads(scratch.read_bytes()))
    scratch.unlink()
    return trace


class _TracingModel:
    last_usage = USAGE

    def __init__(self, replies: list[str], trace: ReleaseTrace) -> None:
        self._replies, self._trace = iter(replies), trace

    def respond(self, messages: list[dict[str, Any]]) -> str:
        parts = [part for message in messages for part in message["content"]]
        (url,) = (part["image_url"]["url"] for part in parts if "image_url" in part)
        prompt = "".join(part.get("text", "") for part in parts)
        self._trace.requests.append((prompt, base64.b64decode(url.partition(",")[2])))
        return next(self._replies, "{}")  # past the script's end, a Stop


def _traced_rollout(job: ReleaseJob) -> ReleaseTrace:
    import habitat_sim
    import torch

    def release(module: str) -> Any:
        return importlib.import_module(f"{PACKAGE}.{module}")

    trace, factory = ReleaseTrace(), release("vlm.factory")
    runner, env = release("motion.runner").MotionSkillRunner, release("envs.find_nav_interact_env").HCFindNavInteractEnv
    reset, generate, find = runner.reset, runner.generate, env.metric_find_observation
    configuration, state = habitat_sim.SimulatorConfiguration, release("motion.state")
    to_rotvec, matrices = state.rotation_matrix_to_axis_angle, list[np.ndarray]()

    def record_matrix(matrix: Any) -> Any:
        matrices.append(matrix.cpu().numpy().astype(float))
        return to_rotvec(matrix)

    def record_state(motion: Any, result: Any) -> Any:
        history, frame = motion.motion_state[0].cpu().numpy(), motion.T_ref_accum.cpu().numpy().astype(float)
        trace.states.append(MotionState(history, frame[:3, :3], frame[:3, 3], float(motion.floor_y_accum)))
        trace.roots.append((matrices[0], matrices[1]) if len(matrices) == 2 else None)
        matrices.clear()
        return result

    def generate_with_our_noise(motion: Any, *args: Any) -> Any:
        noise = torch.from_numpy(draw_noise(job.seed, job.episode_key, len(trace.states) - 1)[np.newaxis])
        with mock.patch.object(torch, "randn", lambda _, **placement: noise.to(**placement)):
            return record_state(motion, generate(motion, *args))

    def record_pixels(world: Any) -> Any:
        seen = find(world)
        trace.target_pixels.append(seen["target_pixel_count"])
        return seen

    def config_with_our_device() -> Any:
        config = configuration()
        config.gpu_device_id = job.render_device  # the release leaves it at 0, which needs a GPU
        return config

    with ExitStack() as stack:
        for owner, name, replacement in (
            (factory, "build_model", lambda *_: _TracingModel(job.replies, trace)),
            (runner, "reset", lambda motion, *args: record_state(motion, reset(motion, *args))),
            (runner, "generate", generate_with_our_noise),
            (state, "rotation_matrix_to_axis_angle", record_matrix),
            (env, "metric_find_observation", record_pixels),
            (habitat_sim, "SimulatorConfiguration", config_with_our_device),
            (release("agent.planner").time, "sleep", lambda _: None),  # its pauses between attempts
        ):
            stack.enter_context(mock.patch.object(owner, name, replacement))
        release("main").main(job.arguments)
    return trace


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_bytes(pickle.dumps(vars(_traced_rollout(pickle.loads(path.read_bytes())))))
