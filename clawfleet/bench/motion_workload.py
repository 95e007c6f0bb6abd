"""What the motion benchmark solves: seeded random weights, and calls in the published mix of skills."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn

from clawfleet.engine.motion.calls import MotionCall, draw_noise
from clawfleet.engine.motion.conditions import PAPER_SKILLS, Condition
from clawfleet.engine.motion.manifest import COLUMNS, HISTORY, Architecture, Manifest
from clawfleet.engine.motion.network import Control, MotionDiT
from clawfleet.engine.motion.weights import save_weights
from clawfleet.engine.skeleton import PELVIS_OFFSET, REST_JOINTS
from clawfleet.engine.workload import SKILL_SHARES, STOP

Script = list[tuple[str, Condition]]  # the skill calls of one chain

TYPICAL_CONDITIONS: dict[str, Condition] = {
    "walk_forward": (0.0, 0.4, 0.0),
    "turn": 45.0,
    "side_walk": 0.25,
    "step_back": 0.3,
    "sit": 0.45,
    "step_climb_up": (0.28, 0.3),
    "step_climb_down": (0.2, 0.4),
    "stand": None,
}
_DECLARED_SHARE = 0.05


def save_random_weights(folder: Path, architecture: Architecture, seed: int = 0) -> Path:
    """Writes untrained weights for the paper's eight skills, and returns their manifest. The motion is finite noise."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        base = MotionDiT(architecture)
        controls = {name: Control(architecture, network) for name, (network, _) in PAPER_SKILLS.items()}
        for network in base, *controls.values():
            # Training starts with some layers at zero, which would leave the blocks with no effect on the result.
            for parameter in network.parameters():
                if not parameter.any():
                    nn.init.uniform_(parameter, -(architecture.hidden_dim**-0.5), architecture.hidden_dim**-0.5)
    rounded = [name for name, (_, variant) in PAPER_SKILLS.items() if variant == "bf16_roundtrip"]
    name = f"random_{architecture.hidden_dim}x{architecture.num_layers}"
    return save_weights(folder, name, base, controls, _rest_history(), rounded_base=rounded)


def mixed_calls(count: int, seed: int = 0) -> list[MotionCall]:
    """Calls in the proportions of the published run, shuffled. A Stop asks for no motion, so it is left out."""
    return _calls(_apportion(count), seed)


def calls_of_every_skill(count: int, seed: int = 0) -> list[MotionCall]:
    """One call of each of the paper's eight skills, as far as `count` goes, and the rest in the published mix."""
    firsts = list(TYPICAL_CONDITIONS)[:count]
    return _calls(firsts + _apportion(count - len(firsts)), seed)


def _apportion(count: int) -> list[str]:
    """By the Sainte-Laguë method, which rounds each skill's share to a whole number of calls."""
    shares = {skill: share for skill, share in SKILL_SHARES.items() if skill != STOP}
    turns = sorted(((taken + 0.5) / share, skill) for skill, share in shares.items() for taken in range(count))
    return [skill for _, skill in turns[:count]]


def _calls(skills: Sequence[str], seed: int) -> list[MotionCall]:
    random = np.random.default_rng(seed)
    calls = []
    for index in random.permutation(len(skills)).tolist():
        skill = skills[index]
        history = (_rest_history() + random.normal(0, 0.05, (HISTORY, COLUMNS))).astype(np.float32)
        calls.append(MotionCall(skill, TYPICAL_CONDITIONS[skill], history, draw_noise(seed, "benchmark", index)))
    return calls


def chain_scripts(manifest: Manifest, chains: int, chunks: int, seed: int = 0) -> list[Script]:
    """Chains start with the manifest's skills in turn, and go on at random in the published proportions."""
    by_network = {
        network: (SKILL_SHARES[name], TYPICAL_CONDITIONS[name]) for name, (network, _) in PAPER_SKILLS.items()
    }
    mix = [
        by_network[network] if isinstance(network, str) else (_DECLARED_SHARE, [p.default for p in network.parameters])
        for network in (skill.network for skill in manifest.skills.values())
    ]
    actions = [(name, condition) for name, (_, condition) in zip(manifest.skills, mix, strict=True)]
    shares = np.array([share for share, _ in mix])
    drawn = np.random.default_rng(seed).choice(len(actions), (chains, chunks), p=shares / shares.sum())
    drawn[:, 0] = np.arange(chains) % len(actions)
    return [[actions[index] for index in chain] for chain in drawn]


def _rest_history() -> np.ndarray:
    joints = REST_JOINTS - [0.0, REST_JOINTS[:, 1].min(), 0.0]
    frame = np.concatenate([joints[0] - PELVIS_OFFSET, np.zeros(72), joints.ravel(), np.zeros(72)])
    return np.tile(frame, (HISTORY, 1))
