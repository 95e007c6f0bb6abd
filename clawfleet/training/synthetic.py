"""Training data: chains of gaits in which every skill follows every other, with small errors to recover from.

Procedural gaits as AMASS clips, with a body model and skill lists: all that `train prepare` reads.
"""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from clawfleet.engine.motion.frames import OWN_REST, advance_all, initial_state
from clawfleet.engine.motion.manifest import FUTURE
from clawfleet.engine.motion.rig import CONTROLS, to_frames
from clawfleet.engine.skeleton import FPS, JOINTS, PARENTS
from clawfleet.training.amass import SPACING, SUFFIX, Z_UP_TO_Y_UP
from clawfleet.training.dataset import CHUNK, CLIP, PARAMETERS, new_folder
from clawfleet.training.gaits import HISTORY, GaitState, plan_chunk, recentre, standing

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
_REPEAT = 0.25  # the chance that a chunk keeps the skill before it
_RESTART = 0.03  # the chance that a chain goes back to the seed
_PERTURB = 0.5
# Standard deviations of the errors, by control: pelvis, lean, swing, seated, then each foot.
_ERRORS = np.array([0, 0.008, 0, 0, 0.015, 0.02, 0.02, *[0.008, 0.002, 0.008, 0.025, 0.015] * 2])


@dataclass(frozen=True)
class GaitChunks:
    frames: np.ndarray  # (N, 20, 219) float32: the history, then the future
    commands: np.ndarray  # (N, k)


def seed_frames() -> np.ndarray:
    """The standing history that an episode starts from, (5, 219)."""
    return to_frames(standing(1).controls)[0]


def draw_commands(rng: np.random.Generator, skill: str, count: int) -> np.ndarray:
    low, high = np.reshape(RANGES[skill], (-1, 2)).T
    share = rng.random((count, len(low)))
    if skill in ("side_walk", "turn", "sit"):
        share **= 1.4  # often small, where a tenth of the command is least
    commands = low + (high - low) * share
    if skill in ("side_walk", "turn"):
        commands *= rng.choice([-1, 1], (count, 1))
    if skill in ("walk_forward", "step_back"):
        commands[rng.random(count) < 0.7, ::2] = 0  # straight, as an agent asks
    return commands


def generate_chunks(rng: np.random.Generator, chains: int, length: int) -> dict[str, GaitChunks]:
    """`chains` × `length` chunks, by skill."""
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


CLIP_SKILLS = PARAMETERS | {"crouch": ("height",)}
_CROUCH = 0.52, 0.83  # of the pelvis, in metres
_STEPS = 12  # skill calls in a clip
_CLIP_REPEAT = 0.25
_AMASS_POSE = 156  # numbers in a frame, with the fingers


def write_clips(output: Path, count: int, seed: int) -> dict[str, Any]:
    with new_folder(output):
        poses, calls = _perform(np.random.default_rng(seed), count)
        names = [f"gaits/{number:05}" for number in range(count)]
        (output / "amass/gaits").mkdir(parents=True)
        for name, clip in zip(names, poses, strict=True):
            write_clip(output / "amass" / f"{name}{SUFFIX}", clip)
        write_body(output / "smpl.npz", OWN_REST)
        (output / "lists").mkdir()
        for skill, rows in calls.items():
            with (output / "lists" / f"{skill}.csv").open("w", newline="") as file:
                table = [[f"{names[clip]}.pkl", chunk, *np.round(command, 6)] for clip, chunk, command in rows]
                csv.writer(file).writerows([[CLIP, CHUNK, *CLIP_SKILLS[skill]], *table])
    return {"output": str(output), "clips": count, "skills": list(CLIP_SKILLS)}


def write_clip(path: Path, poses: np.ndarray, rate: float = FPS) -> None:
    """Poses (T, 75), Y up, as an AMASS file."""
    to_z_up, rotations = Z_UP_TO_Y_UP.inv(), np.zeros((len(poses), _AMASS_POSE))
    rotations[:, :3] = (to_z_up * Rotation.from_rotvec(poses[:, 3:6])).as_rotvec()
    rotations[:, 3:66] = poses[:, 6:69]
    fields = {"poses": rotations, "trans": to_z_up.apply(poses[:, :3]), "betas": np.zeros(16), "gender": "neutral"}
    np.savez_compressed(path, mocap_framerate=float(rate), **fields)


def write_body(path: Path, rest: np.ndarray) -> None:
    """An SMPL model with no skin: one vertex at each rest joint."""
    count = len(JOINTS)
    np.savez(path, v_template=rest, J_regressor=np.eye(count), kintree_table=np.array([PARENTS, range(count)]))


def _perform(rng: np.random.Generator, count: int) -> tuple[np.ndarray, dict[str, list[tuple[int, int, np.ndarray]]]]:
    """World poses (count, T, 75), and each skill's calls as (clip, chunk, command)."""
    bodies, seed = standing(count), seed_frames()
    states, poses = [initial_state(seed, (0, 0, 0), 0)[0]] * count, [np.tile(seed[:, :75], (count, 1, 1))]
    skills = rng.integers(len(CLIP_SKILLS), size=count)
    calls: dict[str, list[tuple[int, int, np.ndarray]]] = {skill: [] for skill in CLIP_SKILLS}
    for number in range(_STEPS):
        controls, rates = np.empty((count, FUTURE, bodies.rates.shape[1])), np.empty_like(bodies.rates)
        for index, skill in enumerate(CLIP_SKILLS):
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
        skills = np.where(rng.random(count) < _CLIP_REPEAT, skills, rng.integers(len(CLIP_SKILLS), size=count))
    last = 2 * poses[-1][:, -1:] - poses[-1][:, -2:-1]  # a frame more, for the last chunk's last velocity
    last[..., 3:6] = poses[-1][:, -1:, 3:6]  # a rotation vector flips at half a turn
    return np.concatenate([*poses, last], 1), calls
