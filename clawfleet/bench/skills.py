"""`clawfleet bench skills`: how well each skill of a set of weights meets its commands, as in the paper's Table 1.

It also measures foot slide and jumps. Each skill is tried alone, and then the same commands of all skills are mixed.
"""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from clawfleet.bench import report
from clawfleet.bench.motion_measure import describe_machine, start_checked_solver
from clawfleet.engine.motion.frames import rest_joints
from clawfleet.engine.motion.manifest import FUTURE
from clawfleet.engine.motion.solver import MotionCall, using_threads
from clawfleet.engine.motion.weights import load_weights
from clawfleet.engine.ports import MotionSetup
from clawfleet.training.evaluation import (
    HEIGHT,
    Amount,
    Command,
    SupportsSolve,
    compare_amounts,
    foot_slide,
    joint_mismatch,
    jumps,
    ratio_figures,
    roll_out,
)

Script = list[Command]

_MAX_VALUE = 100.0  # metres or radians from where a chunk began; a chunk that goes further has failed
_TOLERANCE = 0.05  # of a mean ratio from 1
ORDERS = ("alone", "mixed")  # each command is tried repeated, and again shuffled among those of all skills
_QUALITIES = {"foot_slide_mm": "slide", "jump_mm": "jump", "jump_within_mm": "within", "joint_mismatch_mm": "mismatch"}
_NOISE_MM = 100  # a mean jump within chunks above this is noise; the bundled model's are about 10 at most
_MISMATCH_MM = 50
# Table 1 of arXiv:2607.27180, for the authors' weights.
_PAPER = {
    "walk_forward": {"mean": 0.966, "sd": 0.022},
    "side_walk": {"mean": 1.002, "sd": 0.123},
    "step_back": {"mean": 0.986, "sd": 0.056},
    "turn": {"mean": 0.994, "sd": 0.038},
    "step_climb_up": {"mean": 0.794, "sd": 0.019},
    "step_climb_down": {"mean": 0.738, "sd": 0.052},
    "sit": {"mean": 0.977, "sd": 0.078},
}
_QUALITY_LABELS = {
    "foot_slide_mm": "foot slide",
    "jump_mm": "jump between chunks",
    "jump_within_mm": "jump within chunks",
}
_PLOT_COLUMNS = 4


def single_skill_scripts(skill: str, amounts: Sequence[Amount], chains: int, chunks: int, seed: int) -> list[Script]:
    """Scripts that each repeat one command of a skill. They do not depend on which other skills are tried."""
    rng = np.random.default_rng([seed, zlib.crc32(skill.encode())])
    columns = [rng.permutation(_sweep(amount, chains)).tolist() for amount in amounts]
    return [[(skill, tuple(column[chain] for column in columns))] * chunks for chain in range(chains)]


def _mixed_scripts(scripts: Iterable[Script], chains: int, seed: int) -> list[Script]:
    """Shuffles all the scripts' commands into `chains` new scripts."""
    commands = [command for script in scripts for command in script]
    order = np.random.default_rng(seed).permutation(len(commands)).reshape(chains, -1)
    return [[commands[index] for index in chain] for chain in order]


def _sweep(amount: Amount, chains: int) -> np.ndarray:
    """Evenly spaced values, with both ends of each span."""
    spans = amount.spans()
    counts = [len(range(side, chains, len(spans))) for side in range(len(spans))]
    return np.concatenate([np.linspace(*span, count) for span, count in zip(spans, counts, strict=True)])


@dataclass(frozen=True, kw_only=True, eq=False)
class MeasuredChunk:
    """The measurements of one generated chunk. Lengths are in metres."""

    skill: str
    failed: bool  # not finite, or beyond _MAX_VALUE; then the other fields are meaningless
    last: bool  # whether it ends its script
    amounts: dict[str, tuple[float, float]]  # name: (commanded, achieved)
    slide: np.ndarray  # in each frame
    jump: np.ndarray  # at its first frame; empty for a script's first chunk, which follows none
    within: np.ndarray  # the same at its other frames
    mismatch: float


ChunksByOrder = dict[str, list[MeasuredChunk]]  # one skill's chunks, for each of ORDERS


def _measure_chunks(
    solver: SupportsSolve,
    pose: np.ndarray,
    scripts: Sequence[Script],
    amounts: Mapping[str, Sequence[Amount]],
    seed: int,
    solved: Callable[[int], None],
) -> list[MeasuredChunk]:
    """Solves scripts from `pose` (5, 219), which also gives the skeleton. `solved` gets each batch's size."""
    guard, rest = _GuardedSolver(solver, solved), rest_joints(pose[-1])
    rollouts = roll_out(guard, pose, scripts, seed)
    found = []
    for script, frames, failed in zip(scripts, rollouts, np.transpose(guard.failed), strict=True):
        compared = compare_amounts(script, frames, amounts, rest)
        slide = foot_slide(frames[None], rest).reshape(-1, FUTURE)
        jump = np.append(np.nan, jumps(frames[None], rest)).reshape(-1, FUTURE)
        mismatch = joint_mismatch(frames[1:], rest).reshape(len(script), -1).mean(1)
        for i, (skill, _) in enumerate(script):
            chunk = MeasuredChunk(
                skill=skill,
                failed=bool(failed[i]),
                last=i == len(script) - 1,
                amounts=compared[i],
                slide=slide[i],
                jump=jump[i, : 1 if i and not failed[i - 1] else 0],
                within=jump[i, 1:],
                mismatch=float(mismatch[i]),
            )
            found.append(chunk)
    return found


class _GuardedSolver:
    """Replaces a failed chunk by a still pose, so that one skill's failure does not count against the next."""

    def __init__(self, solver: SupportsSolve, solved: Callable[[int], None]) -> None:
        self._solver, self._solved = solver, solved
        self.failed: list[np.ndarray] = []  # for each batch, by call

    def solve(self, calls: Sequence[MotionCall]) -> np.ndarray:
        frames = self._solver.solve(calls)
        self.failed.append(~(np.abs(frames) <= _MAX_VALUE).all((1, 2)))
        for index in np.flatnonzero(self.failed[-1]).tolist():
            frames[index] = calls[index].history[-1]
        self._solved(len(calls))
        return frames


def _ratios(by_order: ChunksByOrder, order: str, amount: Amount) -> tuple[np.ndarray, np.ndarray]:
    """Each chunk's commanded value, and its ratio of achieved to commanded.

    A height may take several chunks to reach, so when its skill is alone only a chain's last chunk counts.
    """
    every = order != "alone" or amount.measure != HEIGHT
    found = [chunk.amounts[amount.name] for chunk in by_order[order] if not chunk.failed and (every or chunk.last)]
    commanded, achieved = np.reshape(found, (-1, 2)).T
    return commanded, achieved / commanded


def summarise(tried: Mapping[str, ChunksByOrder], amounts: Mapping[str, Sequence[Amount]]) -> dict[str, Any]:
    """Turns measured chunks into the benchmark's result. A figure for which no chunk is usable is None."""
    skills, without_ratio, missed = {}, {}, []
    for name, by_order in tried.items():
        ratios: dict[str, Any] = {}
        for amount in amounts[name]:
            if amount.measure:
                figures = {order: ratio_figures(_ratios(by_order, order, amount)[1]) for order in ORDERS}
                ratios[amount.name] = {"measure": amount.measure, **figures}
        quality = {order: _quality(by_order[order]) for order in ORDERS}
        if not ratios:
            without_ratio[name] = {"quality": quality}
            continue
        first = next(iter(ratios.values()))["alone"]
        skills[name] = {"mean": first["mean"], "sd": first["sd"], "amounts": ratios, "quality": quality}
        means = [ratio[order]["mean"] for ratio in ratios.values() for order in ORDERS]
        if any(own["failed"] for own in quality.values()) or any(abs(mean - 1) > _TOLERANCE for mean in means):
            missed.append(name)
    rows = skills | without_ratio
    return {
        "skills": skills,
        "without_ratio": without_ratio,
        "missed": missed,
        "warnings": _warnings(rows),
        "broken": _failures(rows),
    }


def _quality(chunks: Sequence[MeasuredChunk]) -> dict[str, Any]:
    good = [chunk for chunk in chunks if not chunk.failed]
    found: dict[str, Any] = {"chunks": len(chunks), "failed": len(chunks) - len(good)}
    for key, field in _QUALITIES.items():
        values = 1000 * np.hstack([[], *(getattr(chunk, field) for chunk in good)])
        found[key] = {
            "mean": float(values.mean()) if len(values) else None,
            "p99": float(np.percentile(values, 99)) if len(values) else None,
        }
    return found


def _warnings(rows: Mapping[str, Any]) -> list[str]:
    def over(key: str, limit: float) -> list[str]:
        return [name for name, row in rows.items() if (row["quality"]["alone"][key]["mean"] or 0) > limit]

    noise = over("jump_within_mm", _NOISE_MM)
    mismatched = [name for name in over("joint_mismatch_mm", _MISMATCH_MM) if name not in noise]
    causes = {
        f"the joints jump by over {_NOISE_MM} mm a frame, which is noise and no body's motion": noise,
        f"the stated joints are over {_MISMATCH_MM} mm from where the rotations put them; "
        "the weights are barely trained, or their starting pose is of another skeleton": mismatched,
    }
    return [f"{', '.join(names)}: {cause}" for cause, names in causes.items() if names]


def _failures(rows: Mapping[str, Any]) -> list[str]:
    found = []
    for name, row in rows.items():
        failed, chunks = (sum(row["quality"][order][key] for order in ORDERS) for key in ("failed", "chunks"))
        if failed:
            found.append(
                f"{name}: {failed} of {chunks} chunks held NaN or a value beyond {_MAX_VALUE:g}, and are left out"
            )
    return found


@dataclass(frozen=True, kw_only=True)
class SkillWorkload:
    amounts: Mapping[str, Sequence[Amount]]  # by skill
    chains: int
    chunks: int  # in each chain
    seed: int

    @property
    def size(self) -> int:
        """The total number of chunks. Each command is solved alone, and again among the others."""
        return 2 * len(self.amounts) * self.chains * self.chunks


def measure_skills(
    setup: MotionSetup, work: SkillWorkload, progress: Callable[[int, int], None]
) -> tuple[dict[str, Any], dict[str, ChunksByOrder]]:
    """Tries the skills through the solver that a run would use, and returns the result and the measured chunks.

    `progress` gets the number of chunks done, and the total.
    """
    weights, done = load_weights(setup.manifest).with_steps(setup.solver_steps), 0

    def solved(count: int) -> None:
        nonlocal done
        done += count
        progress(done, work.size)

    with using_threads(min(torch.get_num_threads(), setup.threads)):
        solver = start_checked_solver(weights, setup.precision, setup.device).solver
        tried = try_skills(solver, weights.seed, work, solved)
        workload = {
            "weights": setup.manifest.name,
            "digest": setup.manifest.digest,
            "precision": setup.precision,
            "solver_steps": max(weights.manifest.skill(name).nfe_steps for name in tried),
            "chains": work.chains,
            "chunks": work.chunks,
            "seed": work.seed,
        }
        return summarise(tried, work.amounts) | {"workload": workload} | describe_machine(setup.device), tried


def try_skills(
    solver: SupportsSolve, pose: np.ndarray, work: SkillWorkload, solved: Callable[[int], None]
) -> dict[str, ChunksByOrder]:
    alone = {
        name: single_skill_scripts(name, own, work.chains, work.chunks, work.seed) for name, own in work.amounts.items()
    }
    shuffled = _mixed_scripts((script for own in alone.values() for script in own), work.chains, work.seed)
    measure = partial(_measure_chunks, solver, pose, amounts=work.amounts, seed=work.seed, solved=solved)
    repeated = {name: measure(own) for name, own in alone.items()}
    mixed = measure(shuffled)
    return {name: {"alone": repeated[name], "mixed": [each for each in mixed if each.skill == name]} for name in alone}


def describe_skills(result: dict[str, Any]) -> str:
    work = result["workload"]
    settings = "{weights}: {precision}, solver steps {solver_steps}, chains {chains}, chunks {chunks}, seed {seed}"
    parts = [f"{report.heading(result)}\n{settings.format(**work)}"]
    if result["skills"]:
        rows = [["achieved over commanded", *ORDERS, "the paper's model"]]
        for name, row in result["skills"].items():
            for index, (amount, ratio) in enumerate(row["amounts"].items()):
                paper = _mean_and_sd(_PAPER[name]) if name in _PAPER and not index else ""
                rows.append([f"{name} {amount}", *(_mean_and_sd(ratio[order]) for order in ORDERS), paper])
        parts.append(report.table(rows))
    rows = [["mean mm a frame: alone, mixed", *_QUALITY_LABELS.values()]]
    for name, quality in _qualities(result).items():
        cells = (", ".join(_number(quality[order][key]["mean"], "4.1f") for order in ORDERS) for key in _QUALITY_LABELS)
        rows.append([name, *cells])
    parts.append(report.table(rows))
    lines = [f"no amount to measure: {', '.join(result['without_ratio'])}"] if result["without_ratio"] else []
    if result["missed"]:
        lines.append(f"not within {_TOLERANCE:.0%}: {', '.join(result['missed'])}")
    elif result["skills"]:
        lines.append(f"every mean is within {_TOLERANCE:.0%}")
    return "\n\n".join([*parts, "\n".join(lines)])


def measured_amounts(amounts: Mapping[str, Sequence[Amount]]) -> list[tuple[str, Amount]]:
    return [(name, amount) for name, own in amounts.items() for amount in own if amount.measure]


def plot_skills(
    result: dict[str, Any], tried: Mapping[str, ChunksByOrder], amounts: Mapping[str, Sequence[Amount]], path: Path
) -> None:
    measured = measured_amounts(amounts)
    title = f"The skills of {result['workload']['weights']}"
    with report.plot(path, title, len(measured) + len(_QUALITY_LABELS), _PLOT_COLUMNS) as axes:
        for axis, (name, amount) in zip(axes, measured, strict=False):
            _draw_ratios(axis, tried[name], amount)
            failed = sum(chunk.failed for order in ORDERS for chunk in tried[name][order])
            axis.set_title(f"{name} {amount.name}" + (f": {failed} chunks failed" if failed else ""), parse_math=False)
        for axis, (key, label) in zip(axes[len(measured) :], _QUALITY_LABELS.items(), strict=True):
            _draw_quality(axis, _qualities(result), key)
            axis.set_title(label)
        axes[0].figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)


def _draw_ratios(axis: Any, by_order: ChunksByOrder, amount: Amount) -> None:
    for order, marker, layer in zip(ORDERS, "ox", (3, 2), strict=True):
        axis.plot(*_ratios(by_order, order, amount), marker, markersize=4, alpha=0.6, label=order, zorder=layer)
    axis.axhspan(1 - _TOLERANCE, 1 + _TOLERANCE, color="0.93", zorder=0, label=f"within {_TOLERANCE:.0%}")
    axis.set(xlabel=f"commanded, {'degrees' if amount.measure == 'turn' else 'm'}", ylabel="achieved over commanded")


def _draw_quality(axis: Any, qualities: Mapping[str, Any], key: str) -> None:
    places = np.arange(len(qualities))
    for order, shift in zip(ORDERS, (-0.2, 0.2), strict=True):
        means = np.array([quality[order][key]["mean"] for quality in qualities.values()], float)
        axis.barh(places + shift, means, 0.4, label=order)
        for place in places[np.isnan(means)]:
            axis.text(0, place + shift, " none", va="center", fontsize="small")
    axis.set_yticks(places, list(qualities), parse_math=False)
    axis.set(xlabel="mean mm a frame", xlim=(0, None), ylim=(len(places) - 0.5, -0.5))


def _qualities(result: dict[str, Any]) -> dict[str, Any]:
    return {name: row["quality"] for name, row in (result["skills"] | result["without_ratio"]).items()}


def _mean_and_sd(figure: Mapping[str, Any]) -> str:
    return "none" if figure["mean"] is None else f"{figure['mean']:.3f} ± {figure['sd']:.3f}"


def _number(value: float | None, spec: str) -> str:
    return "none" if value is None else format(value, spec)
