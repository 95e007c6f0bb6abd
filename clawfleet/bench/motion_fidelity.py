"""How far bfloat16 and fewer solver steps move the body, and how much time they save."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from clawfleet.bench import report
from clawfleet.bench.motion_measure import Script, chain_scripts, describe_machine, progress, start_checked_solver
from clawfleet.engine.motion import frames
from clawfleet.engine.motion.solver import MotionCall, draw_noise
from clawfleet.engine.motion.weights import Weights
from clawfleet.errors import InputError

_BODY = slice(frames.POSE.start, frames.POSE.start + 21 * 3)  # the last two rotations are unused


@dataclass(frozen=True)
class _Chains:
    world: np.ndarray  # (chunks, chains, 15, 219)
    seconds: np.ndarray  # (chunks,), to solve each batch


def measure_fidelity(
    weights: Weights, *, chains: int, chunks: int, steps: Sequence[int] | None, device: str, seed: int
) -> dict[str, Any]:
    """Every option follows the same calls on the same noise, and carries its own history from chunk to chunk."""
    scripts = chain_scripts(weights.manifest, chains, chunks, seed)
    most = max(skill.nfe_steps for skill in weights.manifest.skills.values())
    fewer = steps or sorted({-(-most // share) for share in (2, 4, 8)} - {most}, reverse=True)
    settings = {"bfloat16": (weights, "bfloat16")}
    settings |= {f"solver steps {count}": (weights.with_steps(count), "float32") for count in fewer}

    reference, options = _follow("float32", weights, "float32", device, scripts, seed), {}
    for name, (changed, precision) in settings.items():
        found = _follow(name, changed, precision, device, scripts, seed)
        speed = report.spread((reference.seconds / found.seconds).tolist())
        options[name] = _compare(found, reference) | {"speed": speed}
    options["other noise"] = _compare(_follow("other noise", weights, "float32", device, scripts, seed + 1), reference)
    workload = {"weights": weights.manifest.name, "steps": most, "chains": chains, "chunks": chunks, "seed": seed}
    return {"options": options, "workload": workload, **describe_machine(device)}


def distances(found: np.ndarray, expected: np.ndarray) -> dict[str, float]:
    """Means over world frames (..., 219). Joints are placed from the pelvis, and turned from their parents."""
    apart = 1000 * (found - expected)
    joints = apart[..., frames.POSITIONS].reshape(-1, 24, 3)
    return {
        "joint_mm": float(np.linalg.norm(joints[:, 1:] - joints[:, :1], axis=-1).mean()),
        "joint_degrees": _degrees(found[..., _BODY], expected[..., _BODY]),
        "root_mm": float(np.linalg.norm(apart[..., frames.TRANSLATION], axis=-1).mean()),
        "root_degrees": _degrees(found[..., frames.ORIENTATION], expected[..., frames.ORIENTATION]),
    }


def _follow(name: str, weights: Weights, precision: str, device: str, scripts: list[Script], seed: int) -> _Chains:
    progress(f"{name}: {len(scripts)} chains of {len(scripts[0])} chunks")
    solver = start_checked_solver(weights, precision, device).solver
    states = [frames.initial_state(weights.seed, (0.0, 0.0, 0.0), 0.0)[0]] * len(scripts)
    world, seconds = [], []
    for step, actions in enumerate(zip(*scripts, strict=True)):
        calls = [
            MotionCall(skill, condition, states[chain].history, draw_noise(seed, f"chain {chain}", step))
            for chain, (skill, condition) in enumerate(actions)
        ]
        solver.velocity(calls, 0.0)  # compiles the kernels for this mix
        begun = time.perf_counter()
        futures = solver.solve(calls)
        seconds.append(time.perf_counter() - begun)
        if not np.isfinite(futures).all():
            raise InputError(f"weights {weights.manifest.path}: {name}: chunk {step + 1} of a chain is not finite")
        world.append([frames.to_world(state, future) for state, future in zip(states, futures, strict=True)])
        states = [frames.advance(state, future)[0] for state, future in zip(states, futures, strict=True)]
    return _Chains(np.array(world), np.array(seconds))


def _compare(found: _Chains, reference: _Chains) -> dict[str, Any]:
    by_chunk = [distances(*pair) for pair in zip(found.world, reference.world, strict=True)]
    return {"chunk": by_chunk[0], "chain": by_chunk[-1], "by_chunk": by_chunk}


def _degrees(found: np.ndarray, expected: np.ndarray) -> float:
    between = Rotation.from_rotvec(found.reshape(-1, 3)) * Rotation.from_rotvec(expected.reshape(-1, 3)).inv()
    return float(np.degrees(between.magnitude()).mean())
