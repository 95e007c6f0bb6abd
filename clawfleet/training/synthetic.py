"""Synthetic training data: random chains of procedural gaits, in which every skill follows every other.

`generate_chunks` makes the bundled model's data. `write_clips` writes gaits as AMASS files, for `train generate`.
"""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from clawfleet.engine.motion.frames import BUILTIN_REST, advance_all, initial_state
from clawfleet.engine.motion.manifest import FUTURE, HISTORY
from clawfleet.engine.motion.rig import CONTROLS, to_frames
from clawfleet.engine.skeleton import FPS, JOINTS, PARENTS
from clawfleet.training.amass import SPACING, SUFFIX, Z_UP_TO_Y_UP
from clawfleet.training.dataset import CHUNK, CLIP, PARAMETERS, new_folder
from clawfleet.training.gaits import GaitState, plan_chunk, recentre, standing

# The range of each number of a skill's condition: a little wider than an agent can ask for.
RANGES = {
    "walk_forward": ((-0.15, 0.15), (0.15, 0.65), (-25.0, 25.0)),
    "side_walk": ((0.08, 0.52),),
    "step_back": ((-0.1, 0.1), (-0.63, -0.08)),
    "turn": ((7.0, 125.0),),
    "step_climb_up": ((0.2, 0.31), (0.26, 0.36)),
    "step_climb_down": ((0.15, 0.25), (0.3, 0.45)),
    "sit": ((0.12, 0.88),),
    "stand": (),
}
SKILLS = tuple(RANGES)
_REPEAT = 0.25  # the chance that a chunk repeats the previous skill
_RESTART = 0.03  # the chance that a chain returns to the standing pose
_PERTURB = 0.5  # the chance that a history gets errors
# Standard deviations of the errors, by control: pelvis, lean, swing, seated, then each foot.
_ERRORS = np.array([0, 0.008, 0, 0, 0.015, 0.02, 0.02, *[0.008, 0.002, 0.008, 0.025, 0.015] * 2])

_CLIP_SKILLS = PARAMETERS | {"crouch": ("height",)}
_CROUCH = 0.52, 0.83  # the range of a crouch's pelvis height, in metres
_STEPS = 12  # skill calls in a clip
_AMASS_POSE = 156  # numbers in a frame, with the fingers


@dataclass(frozen=True)
class GaitChunks:
    frames: np.ndarray  # (N, 20, 219) float32: the history, then the future
    commands: np.ndarray  # (N, k)


def seed_frames() -> np.ndarray:
    """The standing history that an episode starts from, (5, 219)."""
    return to_frames(standing(1).controls)[0]


def draw_commands(rng: np.random.Generator, skill: str, count: int) -> np.ndarray:
    """Random conditions (count, k) for a skill."""
    low, high = np.reshape(RANGES[skill], (-1, 2)).T
    share = rng.random((count, len(low)))
    if skill in ("side_walk", "turn", "sit"):
        share **= 1.4  # favour small commands, for which a 10% error is hardest to stay within
    commands = low + (high - low) * share
    if skill in ("side_walk", "turn"):
        commands *= rng.choice([-1, 1], (count, 1))
    if skill in ("walk_forward", "step_back"):
        commands[rng.random(count) < 0.7, ::2] = 0  # straight, as an agent asks
    return commands


def generate_chunks(rng: np.random.Generator, chains: int, length: int) -> dict[str, GaitChunks]:
    """Generates `chains` × `length` chunks, by skill. Some histories get small errors for the model to recover from."""
    seed = bodies = standing(chains)
    skills = rng.integers(len(SKILLS), size=chains)
    found: dict[str, list[GaitChunks]] = {skill: [] for skill in SKILLS}
    for _ in range(length):
        controls, rates = np.empty((chains, HISTORY, CONTROLS)), np.empty((chains, CONTROLS))
        for index, skill in enumerate(SKILLS):
            rows = np.flatnonzero(skills == index)
            history = GaitState(bodies.controls[rows], bodies.rates[rows])
            commands = draw_commands(rng, skill, len(rows))
            future = plan_chunk(history, skill, commands)
            frames = np.concatenate([to_frames(history.controls), to_frames(future.controls)], 1)
            found[skill].append(GaitChunks(frames, commands))
            controls[rows], rates[rows] = future.controls[:, -HISTORY:], future.rates
        controls += rng.normal(size=(chains, 1, CONTROLS)) * _ERRORS * (rng.random((chains, 1, 1)) < _PERTURB)
        restart = rng.random(chains) < _RESTART
        controls[restart], rates[restart] = seed.controls[restart], 0
        bodies = recentre(GaitState(controls, rates))
        skills = np.where(rng.random(chains) < _REPEAT, skills, rng.integers(len(SKILLS), size=chains))
    return {
        skill: GaitChunks(np.concatenate([c.frames for c in parts]), np.concatenate([c.commands for c in parts]))
        for skill, parts in found.items()
    }


def write_clips(output: Path, count: int, seed: int) -> dict[str, Any]:
    """Writes AMASS clips, a body model and skill lists: everything that `train prepare` reads."""
    with new_folder(output) as draft:
        poses, calls = _generate_clips(np.random.default_rng(seed), count)
        names = [f"gaits/{number:05}" for number in range(count)]
        (draft / "amass/gaits").mkdir(parents=True)
        for name, clip in zip(names, poses, strict=True):
            _write_clip(draft / "amass" / f"{name}{SUFFIX}", clip)
        write_body(draft / "smpl.npz", BUILTIN_REST)
        (draft / "lists").mkdir()
        for skill, rows in calls.items():
            with (draft / "lists" / f"{skill}.csv").open("w", newline="") as file:
                table = [[f"{names[clip]}.pkl", chunk, *np.round(command, 6)] for clip, chunk, command in rows]
                csv.writer(file).writerows([[CLIP, CHUNK, *_CLIP_SKILLS[skill]], *table])
    return {"output": str(output), "clips": count, "skills": list(_CLIP_SKILLS)}


def _write_clip(path: Path, poses: np.ndarray) -> None:
    """Writes poses (T, 75), which have Y up, as an AMASS file."""
    to_z_up, rotations = Z_UP_TO_Y_UP.inv(), np.zeros((len(poses), _AMASS_POSE))
    rotations[:, :3] = (to_z_up * Rotation.from_rotvec(poses[:, 3:6])).as_rotvec()
    rotations[:, 3:66] = poses[:, 6:69]
    fields = {"poses": rotations, "trans": to_z_up.apply(poses[:, :3]), "betas": np.zeros(16), "gender": "neutral"}
    np.savez_compressed(path, mocap_framerate=float(FPS), **fields)


def write_body(path: Path, rest: np.ndarray) -> None:
    """An SMPL model with no skin: one vertex at each rest joint."""
    count = len(JOINTS)
    np.savez(path, v_template=rest, J_regressor=np.eye(count), kintree_table=np.array([PARENTS, range(count)]))


def _generate_clips(
    rng: np.random.Generator, count: int
) -> tuple[np.ndarray, dict[str, list[tuple[int, int, np.ndarray]]]]:
    """World poses (count, T, 75), and each skill's calls as (clip, chunk, command)."""
    bodies, seed = standing(count), seed_frames()
    states, poses = [initial_state(seed, (0, 0, 0), 0)[0]] * count, [np.tile(seed[:, :75], (count, 1, 1))]
    skills = rng.integers(len(_CLIP_SKILLS), size=count)
    calls: dict[str, list[tuple[int, int, np.ndarray]]] = {skill: [] for skill in _CLIP_SKILLS}
    for number in range(_STEPS):
        controls, rates = np.empty((count, FUTURE, CONTROLS)), np.empty_like(bodies.rates)
        for index, skill in enumerate(_CLIP_SKILLS):
            rows = np.flatnonzero(skills == index)
            crouches = rng.uniform(*_CROUCH, (len(rows), 1))
            commands = crouches if skill == "crouch" else draw_commands(rng, skill, len(rows))
            future = plan_chunk(GaitState(bodies.controls[rows], bodies.rates[rows]), skill, commands)
            controls[rows], rates[rows] = future.controls, future.rates
            calls[skill] += [
                (int(row), number * FUTURE // SPACING, command) for row, command in zip(rows, commands, strict=True)
            ]
        placed = advance_all(states, to_frames(controls))
        states = [state for state, _ in placed]
        poses.append(np.array([chunk for _, chunk in placed]))
        bodies = recentre(GaitState(controls[:, -HISTORY:], rates))
        skills = np.where(rng.random(count) < _REPEAT, skills, rng.integers(len(_CLIP_SKILLS), size=count))
    last = 2 * poses[-1][:, -1:] - poses[-1][:, -2:-1]  # one more frame, for the last chunk's last velocity
    last[..., 3:6] = poses[-1][:, -1:, 3:6]  # not extrapolated: a rotation vector flips at half a turn
    return np.concatenate([*poses, last], 1), calls
