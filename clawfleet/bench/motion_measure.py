"""The measurements behind `clawfleet bench motion`: the solvers' speed, the check of a device, and fidelity.

The workload is seeded random weights, and calls in the published mix of skills. Importing this module must need only
torch and numpy.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from clawfleet.bench import report
from clawfleet.engine.motion.inference import has_bfloat16
from clawfleet.engine.motion.manifest import COLUMNS, HISTORY, Architecture, Manifest
from clawfleet.engine.motion.network import Control, MotionDiT
from clawfleet.engine.motion.selfcheck import TOLERANCES, CheckedSolver, start_solver
from clawfleet.engine.motion.skills import PAPER_SKILLS, Condition
from clawfleet.engine.motion.solver import PRECISIONS, MotionCall, PlainSolver, Solver, draw_noise, using_threads
from clawfleet.engine.motion.tiled import describe_gpu, padding_share, split_into_tiles
from clawfleet.engine.motion.weights import Weights, save_weights
from clawfleet.engine.skeleton import PELVIS_OFFSET, REST_JOINTS
from clawfleet.engine.workload import SKILL_SHARES, STOP
from clawfleet.errors import InputError, RunError
from clawfleet.utils.machine import versions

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
_DECLARED_SHARE = 0.05  # of the calls, for each declared skill
_PLAIN_CALLS = 3  # the plain solver takes as long for any call, so a few give its rate
LEAST_SECONDS = 0.3  # each repeat keeps solving until it has lasted this long
_SLOW_SECONDS = 10.0  # by default, a solve that takes longer is timed twice, and others three times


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
    """The skills of `count` calls, with each share rounded to whole calls by the Sainte-Laguë method."""
    shares = {skill: share for skill, share in SKILL_SHARES.items() if skill != STOP}
    quotients = sorted(((taken + 0.5) / share, skill) for skill, share in shares.items() for taken in range(count))
    return [skill for _, skill in quotients[:count]]


def _calls(skills: Sequence[str], seed: int) -> list[MotionCall]:
    random = np.random.default_rng(seed)
    calls = []
    for index in random.permutation(len(skills)).tolist():
        skill = skills[index]
        history = (_rest_history() + random.normal(0, 0.05, (HISTORY, COLUMNS))).astype(np.float32)
        calls.append(MotionCall(skill, TYPICAL_CONDITIONS[skill], history, draw_noise(seed, "benchmark", index)))
    return calls


def chain_scripts(manifest: Manifest, chains: int, chunks: int, seed: int = 0) -> list[Script]:
    """Random chains of calls in the published mix. Their first calls go through the manifest's skills in turn."""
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


def measure_speed(
    weights: Weights, batches: Sequence[int], device: str, repeats: int | None, seed: int
) -> dict[str, Any]:
    """Measures chunks a second of the solver that runs use, and of the plain one on the same device.

    Whole solves are timed by the wall clock, after a warm-up, with one solver in memory at a time.
    """
    workloads = [mixed_calls(size, seed) for size in sorted({1, *batches})]
    calls = workloads[-1]
    expected, plain = _time_plain(weights, calls[:_PLAIN_CALLS], device, repeats)
    solvers, errors = {"plain": plain}, {}
    for precision in PRECISIONS:
        checked = start_checked_solver(weights, precision, device)
        found, timings = _time_batches(checked, precision, workloads, repeats)
        details = {"lone_call_ms": timings[0]["latency_ms"], "batches": timings, "checks": checked.checks}
        solvers[precision] = timings[-1] | details  # the headline figures are those of the largest batch
        del checked  # frees its memory before the next one starts
        errors[precision] = float(np.abs(found[: len(expected)] - expected).max())
    return {
        "speedup": {name: solvers[name]["chunks_per_s"] / plain["chunks_per_s"] for name in PRECISIONS},
        "solvers": solvers,
        "max_error": errors,
        "workload": {
            "weights": weights.manifest.name,
            "architecture": asdict(weights.manifest.architecture),
            "batch": len(calls),
            "skills": dict(Counter(call.skill for call in calls).most_common()),
            "seed": seed,
        },
        **describe_machine(device),
    }


def describe_machine(device: str) -> dict[str, Any]:
    hardware = report.hardware() | {
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "bfloat16_instructions": has_bfloat16(),
        "threads": torch.get_num_threads(),
    }
    return {"hardware": hardware | describe_gpu(device), "versions": versions("torch", "numpy")}


def start_checked_solver(weights: Weights, precision: str, device: str) -> CheckedSolver:
    checked = start_solver(weights, precision, device)
    for warning in checked.warnings:
        progress(f"warning: {warning}")
    return checked


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _time_plain(
    weights: Weights, calls: list[MotionCall], device: str, repeats: int | None
) -> tuple[np.ndarray, dict[str, Any]]:
    """Times the plain solver with one thread and with all, and returns the faster.

    On shared cores its threads mostly wait for each other, which would overstate the fast solver's speed-up.
    """
    solver, trials = PlainSolver(weights, device), []
    for threads in sorted({1, torch.get_num_threads()}):
        progress(f"plain solver, threads: {threads}")
        with using_threads(threads):
            for call in calls:
                solver.velocity(call, 0.0)
            solved, timing = _timed(lambda turn: solver.solve(calls[turn % len(calls)])[None], repeats)
        trials.append((np.concatenate(solved[: len(calls)]), timing | {"threads": threads}))
    return max(trials, key=lambda trial: trial[1]["chunks_per_s"])


def _time_batches(
    checked: CheckedSolver, precision: str, workloads: list[list[MotionCall]], repeats: int | None
) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """Returns the frames of the last batch, and the timing of each."""
    timings = []
    for calls in workloads:
        progress(f"batched solver, {precision}: batch of {len(calls)}")
        for _ in range(2):  # the first pass may compile kernels, the second settles the allocator
            checked.solver.velocity(calls, 0.0)
        solved, timing = _timed(lambda turn, calls=calls: checked.solver.solve(calls), repeats)
        if sizes := checked.checks.get("tiles"):
            timing["padding"] = padding_share(split_into_tiles([call.skill for call in calls], sizes))
        timings.append(timing)
    return solved[0], timings


def _timed(solve: Callable[..., np.ndarray], repeats: int | None) -> tuple[list[np.ndarray], dict[str, Any]]:
    """Times `solve`, which takes the repeat's number. Returns each repeat's frames, and the timing."""
    solved: list[np.ndarray] = []
    rates, cpu_seconds, seconds = [], [], 0.0
    while len(solved) < (repeats or (2 if seconds > _SLOW_SECONDS else 3)):
        begun, cpu_begun, chunks = time.perf_counter(), time.process_time(), 0
        while not chunks or seconds < LEAST_SECONDS:
            frames = solve(len(solved))
            chunks, seconds = chunks + len(frames), time.perf_counter() - begun
        solved.append(frames)
        rates.append(chunks / seconds)
        cpu_seconds.append((time.process_time() - cpu_begun) / chunks)
    spread = report.spread(rates)
    return solved, {
        "batch": len(frames),
        "chunks_per_s": spread["median"],
        "spread": spread,
        "repeats": len(rates),
        "latency_ms": 1000 * len(frames) / spread["median"],
        "cpu_s_per_chunk": report.spread(cpu_seconds)["median"],
    }


def check_device(
    weights: Weights, batches: Sequence[int], device: str, repeats: int | None, seed: int
) -> dict[str, Any]:
    """Tests whole chunks from the solver that a run would use on a device, and times it at each batch size.

    If one precision fails or raises, that is reported, and the other is still tried.
    """
    described = describe_machine(device)  # now, since after some CUDA errors every call to the GPU fails
    tests = _ChunkTests(weights, max(8, *batches), seed)
    workloads = [mixed_calls(size, seed) for size in sorted({1, *batches})]
    precisions: dict[str, dict[str, Any]] = {}

    def check(precision: str, found: dict[str, Any]) -> None:
        if device != "cpu":
            torch.cuda.init()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
        begun = time.perf_counter()
        checked = start_checked_solver(weights, precision, device)
        found.update(start_up_s=time.perf_counter() - begun, checks=checked.checks, warnings=checked.warnings)
        progress(f"{precision}: testing whole chunks")
        found.update(tests.run(checked.solver, TOLERANCES[precision]))
        found["batches"] = _time_batches(checked, precision, workloads, repeats)[1]
        if device != "cpu":
            found["peak_gpu_bytes"] = torch.cuda.max_memory_reserved(device)

    for precision in PRECISIONS:
        found = precisions[precision] = {}
        try:
            check(precision, found)
        except (RuntimeError, RunError) as error:  # PyTorch's CUDA errors, or a failed start-up check
            found["failure"] = f"{type(error).__name__}: {error}".splitlines()[0]
        found["passed"] = "failure" not in found and all(found["tests"].values())
    return {
        "passed": all(found["passed"] for found in precisions.values()),
        "precisions": precisions,
        "workload": {"weights": weights.manifest.name, "device": device, "seed": seed},
        **described,
    }


class _ChunkTests:
    """A batch with every skill, and as its reference the plain solver's chunk on the CPU for one call of each."""

    def __init__(self, weights: Weights, count: int, seed: int) -> None:
        self._calls = [call for call in calls_of_every_skill(count, seed) if call.skill in weights.manifest.skills]
        samples = {call.skill: index for index, call in enumerate(self._calls)}
        progress(f"plain solver on the CPU: a chunk for each of {len(samples)} skills")
        self._samples = list(samples.values())
        self._plain = np.stack(
            [PlainSolver(weights.only(skill)).solve(self._calls[index]) for skill, index in samples.items()]
        )

    def run(self, solver: Solver, tolerance: float) -> dict[str, Any]:
        calls, samples = self._calls, self._samples
        together = solver.solve(calls)
        distance, norm = np.linalg.norm([together[samples] - self._plain, self._plain], axis=(2, 3))
        error = float((distance / norm).max())
        alone = np.concatenate([solver.solve([calls[index]]) for index in samples])
        with_nan = [replace(call, noise=call.noise * np.nan) if index % 2 else call for index, call in enumerate(calls)]
        tests = {
            "matches_plain": error <= tolerance,
            "same_bits_alone": np.array_equal(alone, together[samples]),
            "same_bits_beside_nan": np.array_equal(solver.solve(with_nan)[::2], together[::2]),
            "same_bits_in_reverse_order": np.array_equal(solver.solve(calls[::-1])[::-1], together),
        }
        return {"tests": tests, "error": error if np.isfinite(error) else None}


def measure_fidelity(
    weights: Weights, *, chains: int, chunks: int, steps: Sequence[int] | None, device: str, seed: int
) -> dict[str, Any]:
    """Measures how far bfloat16 and fewer solver steps move the body, and how much time they save. Needs SciPy.

    Every option solves the same calls on the same noise, and carries its own history from chunk to chunk.
    """
    from clawfleet.training.evaluation import motion_distances, roll_out  # imports SciPy

    scripts = chain_scripts(weights.manifest, chains, chunks, seed)
    most = max(skill.nfe_steps for skill in weights.manifest.skills.values())
    fewer = steps or sorted({-(-most // share) for share in (2, 4, 8)} - {most}, reverse=True)
    settings = {"bfloat16": (weights, "bfloat16")}
    settings |= {f"solver steps {count}": (weights.with_steps(count), "float32") for count in fewer}

    def solve(name: str, weights: Weights, precision: str, seed: int) -> tuple[list[np.ndarray], np.ndarray]:
        """For each chunk, all chains' world frames and the seconds that their batch took."""
        progress(f"{name}: {chains} chains of {chunks} chunks")
        solver = start_checked_solver(weights, precision, device).solver
        timed = _TimedSolver(solver, f"weights {weights.manifest.path}: {name}")
        world = roll_out(timed, weights.seed, scripts, seed, key_prefix="chain ")
        return np.split(world[:, 1:], chunks, axis=1), np.array(timed.seconds)

    def compare(found: list[np.ndarray]) -> dict[str, Any]:
        by_chunk = list(map(motion_distances, found, reference))
        return {"chunk": by_chunk[0], "chain": by_chunk[-1], "by_chunk": by_chunk}

    (reference, reference_seconds), options = solve("float32", weights, "float32", seed), {}
    for name, (changed, precision) in settings.items():
        found, seconds = solve(name, changed, precision, seed)
        options[name] = compare(found) | {"speed": report.spread((reference_seconds / seconds).tolist())}
    options["other noise"] = compare(solve("other noise", weights, "float32", seed + 1)[0])
    workload = {"weights": weights.manifest.name, "steps": most, "chains": chains, "chunks": chunks, "seed": seed}
    return {"options": options, "workload": workload, **describe_machine(device)}


class _TimedSolver:
    """Records the time of each solve, and raises InputError about `source` if its frames are not finite."""

    def __init__(self, solver: Solver, source: str) -> None:
        self._solver, self._source = solver, source
        self.seconds: list[float] = []

    def solve(self, calls: Sequence[MotionCall]) -> np.ndarray:
        self._solver.velocity(calls, 0.0)  # compiles the kernels for this mix
        begun = time.perf_counter()
        solved = self._solver.solve(calls)
        self.seconds.append(time.perf_counter() - begun)
        if not np.isfinite(solved).all():
            raise InputError(f"{self._source}: chunk {len(self.seconds)} of a chain is not finite")
        return solved
