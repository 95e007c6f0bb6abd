"""Measures a motion model before physics: achieved against commanded amounts, foot slide, jumps and other errors."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy.spatial.transform import Rotation

from clawfleet.engine.motion.frames import (
    BUILTIN_REST,
    ORIENTATION,
    POSE,
    TOES,
    TRANSLATION,
    advance_all,
    heading,
    initial_state,
    posed_joints,
    stated_joints,
    to_world,
)
from clawfleet.engine.motion.manifest import COLUMNS, FUTURE
from clawfleet.engine.motion.skills import PAPER_SKILLS, Condition, Declaration
from clawfleet.engine.motion.solver import MotionCall, draw_noise

Command = tuple[str, tuple[float, ...]]  # a skill and its condition

HEIGHT = "pelvis_height"  # the only measure that is a position to reach, and not a change per chunk
_BODY = slice(POSE.start, POSE.start + 21 * 3)  # the last two joint rotations are unused
_LEAST_SHARE = 0.1  # of a declared parameter's largest magnitude; nearer zero, a ratio would be mostly noise


@dataclass(frozen=True)
class Amount:
    """One number of a skill's condition: the range that an agent can ask for, and the measure it is compared with."""

    name: str
    low: float
    high: float
    measure: str | None = None  # one of MEASURES, or "down"; None if it is not measured
    least: float = 0.0  # the smallest magnitude that is asked for

    def spans(self) -> list[tuple[float, float]]:
        """The range as one or two intervals, without the part around zero."""
        if self.least == 0 or self.low == self.high:
            return [(self.low, self.high)]
        sides = (self.low, min(self.high, -self.least)), (max(self.low, self.least), self.high)
        return [(low, high) for low, high in sides if low < high]


_STRAIGHT = Amount("x", 0.0, 0.0)

PAPER_AMOUNTS: dict[str, tuple[Amount, ...]] = {
    "walk_forward": (_STRAIGHT, Amount("distance", 0.2, 0.6, "ahead"), Amount("yaw", 0.0, 0.0)),
    "side_walk": (Amount("distance", -0.5, 0.5, "left", least=0.1),),
    "step_back": (_STRAIGHT, Amount("distance", -0.6, -0.1, "ahead")),
    "turn": (Amount("angle", -120.0, 120.0, "turn", least=10.0),),
    "step_climb_up": (Amount("height", 0.28, 0.28, "up"), Amount("run", 0.3, 0.3, "ahead")),
    "step_climb_down": (Amount("height", 0.2, 0.2, "down"), Amount("run", 0.4, 0.4, "ahead")),
    "sit": (Amount("height", 0.15, 0.85, HEIGHT),),
    "stand": (),
}


def amounts_of(network: str | Declaration) -> tuple[Amount, ...]:
    """The amounts of a manifest's skill, found by its network and not by its name."""
    if isinstance(network, str):
        return next(PAPER_AMOUNTS[skill] for skill, (name, _) in PAPER_SKILLS.items() if name == network)
    return tuple(
        Amount(p.name, p.min, p.max, p.measure, _LEAST_SHARE * max(-p.min, p.max) if p.measure else 0.0)
        for p in network.parameters
    )


class SupportsSolve(Protocol):
    def solve(self, calls: Sequence[MotionCall]) -> np.ndarray: ...


def roll_out(
    solver: SupportsSolve,
    seed: np.ndarray,
    scripts: Sequence[Sequence[tuple[str, Condition]]],
    noise_seed: int = 0,
    key_prefix: str = "",
) -> np.ndarray:
    """Solves equally long scripts of skill calls as episodes would, from the starting history `seed`.

    Returns world frames (scripts, 1 + 15 × chunks, 219), where frame 0 is the seed's last. For its noise, a script's
    episode key is `key_prefix` and its index.
    """
    states = [initial_state(seed, (0, 0, 0), 0)[0]] * len(scripts)
    frames = np.empty((len(scripts), 1 + FUTURE * len(scripts[0]), COLUMNS))
    frames[:, 0] = states[0].history[-1]
    for step, commands in enumerate(zip(*scripts, strict=True)):
        calls = [
            MotionCall(skill, condition, states[i].history, draw_noise(noise_seed, f"{key_prefix}{i}", step))
            for i, (skill, condition) in enumerate(commands)
        ]
        futures = solver.solve(calls)
        frames[:, 1 + FUTURE * step : 1 + FUTURE * (step + 1)] = list(map(to_world, states, futures))
        states = [state for state, _ in advance_all(states, futures)]
    return frames


def _random_command(rng: np.random.Generator) -> Command:
    """A random skill with an amount in an agent's range; a third of the amounts are at an end of their range."""

    def draw(amount: Amount) -> float:
        spans = amount.spans()
        return float(np.interp(rng.uniform(-0.25, 1.25), [0, 1], spans[rng.integers(len(spans))]))

    skill = str(rng.choice(list(PAPER_AMOUNTS)))
    return skill, tuple(map(draw, PAPER_AMOUNTS[skill]))


def random_scripts(seed: int, count: int, length: int) -> list[list[Command]]:
    rng = np.random.default_rng(seed)
    return [[_random_command(rng) for _ in range(length)] for _ in range(count)]


def compare_amounts(
    script: Sequence[Command],
    frames: np.ndarray,
    amounts: Mapping[str, Sequence[Amount]],
    rest: np.ndarray = BUILTIN_REST,
) -> list[dict[str, tuple[float, float]]]:
    """For each chunk of one rollout, maps the name of each measured amount to (commanded, achieved)."""
    done = _achieved(frames, [any(each.measure == HEIGHT for each in amounts[skill]) for skill, _ in script], rest)
    return [
        {
            amount.name: (asked, float(done[amount.measure][i]))
            for amount, asked in zip(amounts[skill], condition, strict=False)  # a walk may leave out its yaw
            if amount.measure
        }
        for i, (skill, condition) in enumerate(script)
    ]


def ratios(
    scripts: Sequence[Sequence[Command]], rollouts: np.ndarray, rest: np.ndarray = BUILTIN_REST
) -> dict[str, np.ndarray]:
    """For each amount of the paper's skills, every chunk's achieved value over its commanded one."""
    found = defaultdict(list)
    for script, frames in zip(scripts, rollouts, strict=True):
        for (skill, _), chunk in zip(script, compare_amounts(script, frames, PAPER_AMOUNTS, rest), strict=True):
            for name, (asked, done) in chunk.items():
                found[f"{skill} {name}"].append(done / asked)
    return {name: np.array(values) for name, values in sorted(found.items())}


def ratio_figures(values: np.ndarray) -> dict[str, Any]:
    """The count, mean, s.d. and range of some ratios. Without any, all but the count are None."""
    figures: dict[str, Callable[..., Any]] = {"mean": np.mean, "sd": np.std, "min": np.min, "max": np.max}
    return {"chunks": len(values)} | {name: float(of(values)) if len(values) else None for name, of in figures.items()}


def foot_slide(rollouts: np.ndarray, rest: np.ndarray = BUILTIN_REST) -> np.ndarray:
    """For each frame, how far the slower toe moved over the ground, in metres. One foot should always be planted."""
    toes = posed_joints(rollouts, rest)[..., TOES, ::2]
    return np.linalg.norm(np.diff(toes, axis=1), axis=-1).min(-1)


def jumps(rollouts: np.ndarray, rest: np.ndarray = BUILTIN_REST) -> np.ndarray:
    """For each frame from the third, the change in the joints' velocity, in metres a frame, averaged over joints."""
    return np.linalg.norm(np.diff(posed_joints(rollouts, rest), 2, axis=1), axis=-1).mean(-1)


def joint_mismatch(rollouts: np.ndarray, rest: np.ndarray = BUILTIN_REST) -> np.ndarray:
    """The distance of each stated joint from where the rotations put it, in metres."""
    return np.linalg.norm(stated_joints(rollouts) - posed_joints(rollouts, rest), axis=-1)


def motion_distances(found: np.ndarray, expected: np.ndarray) -> dict[str, float]:
    """Mean errors between two sets of world frames (..., 219), for the root and for the other joints.

    A joint's position is taken relative to the pelvis, and its rotation relative to its parent.
    """

    def degrees(columns: slice) -> float:
        one, other = (Rotation.from_rotvec(frames[..., columns].reshape(-1, 3)) for frames in (found, expected))
        return float(np.degrees((one * other.inv()).magnitude()).mean())

    millimetres = 1000 * (found - expected)
    joints = stated_joints(millimetres).reshape(-1, 24, 3)
    return {
        "joint_mm": float(np.linalg.norm(joints[:, 1:] - joints[:, :1], axis=-1).mean()),
        "joint_degrees": degrees(_BODY),
        "root_mm": float(np.linalg.norm(millimetres[..., TRANSLATION], axis=-1).mean()),
        "root_degrees": degrees(ORIENTATION),
    }


def _achieved(frames: np.ndarray, seated: Sequence[bool], rest: np.ndarray) -> dict[str, np.ndarray]:
    """What each chunk of one rollout achieved, by measure, in metres and degrees from the heading it began with.

    `seated` marks the chunks that set the pelvis's height. In the chunk after one, the pelvis also rises by standing
    up, so the climb is measured at the feet.
    """
    ends, yaw = posed_joints(frames[::FUTURE], rest), heading(frames)[::FUTURE]
    pelvis, ground = ends[:, 0], ends[:, TOES, 1].min(1)
    left, up, ahead = Rotation.from_rotvec(-yaw[:-1, None] * [0, 1, 0]).apply(np.diff(pelvis, axis=0)).T
    up = np.where([False, *seated[:-1]], np.diff(ground), up)
    height = (pelvis[:, 1] - ground)[1:]
    return {"ahead": ahead, "left": left, "up": up, "down": -up, "turn": np.degrees(np.diff(yaw)), HEIGHT: height}
