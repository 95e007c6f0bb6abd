"""The numbers of each skill's condition: what an agent can ask for, and what they are compared with.

Chains of skill calls through a solver, placed in the world as an episode places them.

Achieved against commanded amounts, and the quality of the motion, read from world frames.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy.spatial.transform import Rotation

from clawfleet.engine.motion.frames import (
    OWN_REST,
    TOES,
    advance_all,
    heading,
    initial_state,
    posed_joints,
    stated_joints,
    to_world,
)
from clawfleet.engine.motion.manifest import COLUMNS, FUTURE
from clawfleet.engine.motion.skills import PAPER_SKILLS, Declaration
from clawfleet.engine.motion.solver import MotionCall, draw_noise

HEIGHT = "pelvis_height"  # the one measure that is a place to reach, and not a step to take in every chunk
_LEAST_SHARE = 0.1  # of a declared parameter's largest size; nearer zero, a ratio would be mostly noise


@dataclass(frozen=True)
class Amount:
    name: str
    low: float
    high: float
    measure: str | None = None  # as a declared parameter's, or "down"
    least: float = 0.0  # no amount is smaller in size

    def spans(self) -> list[tuple[float, float]]:
        """The range, less the part around zero."""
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
    """For a manifest's skill, whatever its name."""
    if isinstance(network, str):
        return next(PAPER_AMOUNTS[skill] for skill, (name, _) in PAPER_SKILLS.items() if name == network)
    return tuple(
        Amount(p.name, p.min, p.max, p.measure, _LEAST_SHARE * max(-p.min, p.max) if p.measure else 0.0)
        for p in network.parameters
    )


Command = tuple[str, tuple[float, ...]]  # a skill and its condition


class SupportsSolve(Protocol):
    def solve(self, calls: Sequence[MotionCall]) -> np.ndarray: ...


def roll_out(
    solver: SupportsSolve, seed: np.ndarray, scripts: Sequence[Sequence[Command]], noise_seed: int = 0
) -> np.ndarray:
    """World frames (scripts, 1 + 15 × chunks, 219) of equally long scripts; frame 0 is the seed's last."""
    states = [initial_state(seed, (0, 0, 0), 0)[0]] * len(scripts)
    frames = np.empty((len(scripts), 1 + FUTURE * len(scripts[0]), COLUMNS))
    frames[:, 0] = states[0].history[-1]
    for step, commands in enumerate(zip(*scripts, strict=True)):
        calls = [
            MotionCall(skill, condition, states[i].history, draw_noise(noise_seed, str(i), step))
            for i, (skill, condition) in enumerate(commands)
        ]
        futures = solver.solve(calls)
        frames[:, 1 + FUTURE * step : 1 + FUTURE * (step + 1)] = list(map(to_world, states, futures))
        states = [state for state, _ in advance_all(states, futures)]
    return frames


def agent_command(rng: np.random.Generator) -> Command:
    """A random skill with an amount in an agent's range; a third of the amounts are at an end of their range."""

    def draw(amount: Amount) -> float:
        spans = amount.spans()
        return float(np.interp(rng.uniform(-0.25, 1.25), [0, 1], spans[rng.integers(len(spans))]))

    skill = str(rng.choice(list(PAPER_AMOUNTS)))
    return skill, tuple(map(draw, PAPER_AMOUNTS[skill]))


def random_scripts(seed: int, count: int, length: int) -> list[list[Command]]:
    rng = np.random.default_rng(seed)
    return [[agent_command(rng) for _ in range(length)] for _ in range(count)]


def compare_amounts(
    script: Sequence[Command], frames: np.ndarray, amounts: Mapping[str, Sequence[Amount]], rest: np.ndarray = OWN_REST
) -> list[dict[str, tuple[float, float]]]:
    """For each chunk of one rollout, by the name of each measured amount: commanded and achieved."""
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
    scripts: Sequence[Sequence[Command]], rollouts: np.ndarray, rest: np.ndarray = OWN_REST
) -> dict[str, np.ndarray]:
    """For each amount of the paper's skills, what every chunk achieved over what it was asked."""
    found = defaultdict(list)
    for script, frames in zip(scripts, rollouts, strict=True):
        for (skill, _), chunk in zip(script, compare_amounts(script, frames, PAPER_AMOUNTS, rest), strict=True):
            for name, (asked, done) in chunk.items():
                found[f"{skill} {name}"].append(done / asked)
    return {name: np.array(values) for name, values in sorted(found.items())}


def ratio_figures(values: np.ndarray) -> dict[str, Any]:
    """With no values, each figure is None."""
    figures: dict[str, Callable[..., Any]] = {"mean": np.mean, "sd": np.std, "min": np.min, "max": np.max}
    return {"chunks": len(values)} | {name: float(of(values)) if len(values) else None for name, of in figures.items()}


def foot_slide(rollouts: np.ndarray, rest: np.ndarray = OWN_REST) -> np.ndarray:
    """For each frame, how far the stiller toe moved over the ground, in metres. One foot should always be planted."""
    toes = posed_joints(rollouts, rest)[..., TOES, ::2]
    return np.linalg.norm(np.diff(toes, axis=1), axis=-1).min(-1)


def jumps(rollouts: np.ndarray, rest: np.ndarray = OWN_REST) -> np.ndarray:
    """For each frame from the third, how far the mean joint is from where its last velocity led, in metres."""
    return np.linalg.norm(np.diff(posed_joints(rollouts, rest), 2, axis=1), axis=-1).mean(-1)


def joint_mismatch(rollouts: np.ndarray, rest: np.ndarray = OWN_REST) -> np.ndarray:
    """The distance of each stated joint from where the rotations put it, in metres."""
    return np.linalg.norm(stated_joints(rollouts) - posed_joints(rollouts, rest), axis=-1)


def _achieved(frames: np.ndarray, seated: Sequence[bool], rest: np.ndarray) -> dict[str, np.ndarray]:
    """By measure, what each chunk of one rollout did, along the heading that it began with: metres and degrees.

    `seated` marks the chunks that set the pelvis's height. After one, the pelvis also rises by standing up, so there
    the feet tell how far the body climbed.
    """
    ends, yaw = posed_joints(frames[::FUTURE], rest), heading(frames)[::FUTURE]
    pelvis, ground = ends[:, 0], ends[:, TOES, 1].min(1)
    left, up, ahead = Rotation.from_rotvec(-yaw[:-1, None] * [0, 1, 0]).apply(np.diff(pelvis, axis=0)).T
    up = np.where([False, *seated[:-1]], np.diff(ground), up)
    height = (pelvis[:, 1] - ground)[1:]
    return {"ahead": ahead, "left": left, "up": up, "down": -up, "turn": np.degrees(np.diff(yaw)), HEIGHT: height}
