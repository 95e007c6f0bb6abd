"""Achieved against commanded amounts, and the quality of the motion, read from world frames."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from clawfleet.engine.motion.frames import ORIENTATION, POSITIONS, TRANSLATION
from clawfleet.engine.motion.manifest import FUTURE
from clawfleet.engine.skeleton import JOINTS, PARENTS, PELVIS_OFFSET, REST_JOINTS
from clawfleet.training.rollout import Command

TOES = [JOINTS.index("left_foot"), JOINTS.index("right_foot")]


def agent_command(rng: np.random.Generator) -> Command:
    """A random skill with an amount that an agent can ask for; a third of the amounts are at an end of their range."""

    def amount(low: float, high: float) -> float:
        return float(np.interp(rng.uniform(-0.25, 1.25), [0, 1], [low, high]))

    side = int(rng.choice([-1, 1]))
    commands: list[Command] = [
        ("walk_forward", (0.0, float(rng.choice([0.2, 0.4, 0.6])), 0.0)),
        ("side_walk", (side * amount(0.1, 0.5),)),
        ("step_back", (0.0, -amount(0.1, 0.6))),
        ("turn", (side * amount(10, 120),)),
        ("step_climb_up", (0.28, 0.3)),
        ("step_climb_down", (0.2, 0.4)),
        ("sit", (amount(0.15, 0.85),)),
        ("stand", ()),
    ]
    return commands[rng.integers(len(commands))]


def random_scripts(seed: int, count: int, length: int) -> list[list[Command]]:
    rng = np.random.default_rng(seed)
    return [[agent_command(rng) for _ in range(length)] for _ in range(count)]


def joints(frames: np.ndarray) -> np.ndarray:
    """The joint positions that frames (..., 219) state, (..., 24, 3)."""
    return frames[..., POSITIONS].reshape(*frames.shape[:-1], -1, 3)


def posed_joints(frames: np.ndarray) -> np.ndarray:
    """The joint positions that follow from the translation and rotations, which are all that physics is given."""
    flat = frames.reshape(-1, frames.shape[-1])
    local = Rotation.from_rotvec(flat[:, 3:75].reshape(-1, 3)).as_matrix().reshape(len(flat), -1, 3, 3)
    world, places = [local[:, 0]], [flat[:, TRANSLATION] + PELVIS_OFFSET]
    for j, parent in enumerate(PARENTS[1:], 1):
        places.append(places[parent] + world[parent] @ (REST_JOINTS[j] - REST_JOINTS[parent]))
        world.append(world[parent] @ local[:, j])
    return np.stack(places, 1).reshape(*frames.shape[:-1], -1, 3)


def heading(frames: np.ndarray) -> np.ndarray:
    """The direction that the root faces in frames (T, 219): radians, unwrapped."""
    ahead = Rotation.from_rotvec(frames[:, ORIENTATION]).apply([0, 0, 1])
    return np.unwrap(np.arctan2(ahead[:, 0], ahead[:, 2]))


def ratios(scripts: Sequence[Sequence[Command]], rollouts: np.ndarray) -> dict[str, np.ndarray]:
    """For each amount, what every chunk achieved over what it was asked, along the heading that it began with."""
    found = defaultdict(list)
    for script, frames in zip(scripts, rollouts, strict=True):
        ends, yaw = posed_joints(frames[::FUTURE]), heading(frames)[::FUTURE]
        pelvis, ground = ends[:, 0], ends[:, TOES, 1].min(1)
        left, up, ahead = Rotation.from_rotvec(-yaw[:-1, None] * [0, 1, 0]).apply(np.diff(pelvis, axis=0)).T
        for i, (skill, asked) in enumerate(script):
            if skill in ("walk_forward", "step_back"):
                found[f"{skill} distance"].append(ahead[i] / asked[1])
            elif skill == "side_walk":
                found["side_walk distance"].append(left[i] / asked[0])
            elif skill == "turn":
                found["turn angle"].append(np.degrees(yaw[i + 1] - yaw[i]) / asked[0])
            elif skill == "sit":
                found["sit height"].append((pelvis[i + 1, 1] - ground[i + 1]) / asked[0])
            elif skill != "stand":
                # From a seat the pelvis also rises by standing up, so there the feet tell the stair's height.
                rise = ground[i + 1] - ground[i] if i and script[i - 1][0] == "sit" else up[i]
                found[f"{skill} height"].append(rise / asked[0] * (1 if skill == "step_climb_up" else -1))
                found[f"{skill} run"].append(ahead[i] / asked[1])
    return {name: np.array(values) for name, values in sorted(found.items())}


def foot_slide(rollouts: np.ndarray) -> np.ndarray:
    """For each frame, how far the stiller toe moved over the ground, in metres. One foot should always be planted."""
    toes = posed_joints(rollouts)[..., TOES, ::2]
    return np.linalg.norm(np.diff(toes, axis=1), axis=-1).min(-1)


def joint_mismatch(rollouts: np.ndarray) -> np.ndarray:
    """The distance of each stated joint from where the rotations put it, in metres."""
    return np.linalg.norm(joints(rollouts) - posed_joints(rollouts), axis=-1)
