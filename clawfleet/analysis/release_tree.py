"""Output folders with no `run.json`, as the release writes them: all that is known is in the rollout folders."""

import os
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clawfleet.analysis.metrics_file import checked
from clawfleet.analysis.run_result import RunResult
from clawfleet.engine.metrics.summary import summarise
from clawfleet.engine.store.manifest import NAME, REBUILD_ADVICE, has_journals
from clawfleet.engine.userfiles import read_object
from clawfleet.errors import InputError

_METRICS = "metrics.json"
_PAPER_PROFILE = "paper_fullval_v1"
_ROLLOUT = re.compile(r"rollout_\d+")
_STEP_FILES = ("step*_percept_mid_low.json", "step*_verifier.json")


@dataclass
class Tree:
    root: Path
    runs: list[Path] = field(default_factory=list)  # clawfleet's own; the other two lists hold nothing from them
    scored: list[Path] = field(default_factory=list)
    unscored: list[Path] = field(default_factory=list)
    orphaned: list[Path] = field(default_factory=list)  # runs of ours that have lost their run.json


def survey(root: Path) -> Tree:
    def refuse(error: OSError) -> None:
        raise InputError(f"run {error.filename}: {error.strerror}")

    tree = Tree(root)
    for place, folders, files in os.walk(root, onerror=refuse):
        folder = Path(place)
        # Like the release, the walk follows no link; but a link to one of our runs counts.
        tree.runs += [folder / name for name in folders if os.path.lexists(folder / name / NAME)]
        folders[:] = sorted(name for name in folders if folder / name not in tree.runs)
        if "journal" in folders and has_journals(folder):
            tree.orphaned.append(folder)
        if _METRICS in files:
            tree.scored.append(folder)
        elif _ROLLOUT.fullmatch(folder.name):
            tree.unscored.append(folder)
    tree.runs.sort()
    return tree


def load_tree(tree: Tree) -> RunResult:
    def key(folder: Path) -> str:
        return folder.relative_to(tree.root).as_posix()

    if tree.orphaned and not tree.scored:
        raise InputError(f"run {tree.orphaned[0] / NAME}: is lost; {REBUILD_ADVICE}")
    if not tree.scored:
        hint = f"; its {len(tree.unscored)} rollout folders crashed or were run without --metrics"
        raise InputError(f"run {tree.root}: no {NAME}, and no {_METRICS} below it{hint if tree.unscored else ''}")
    files = {folder: read_object(folder / _METRICS, "metrics") for folder in tree.scored}
    rows = [checked(row, folder / _METRICS, null_is_absent=True) for folder, row in files.items()]  # as the release
    health: Counter[str] = Counter()
    for folder, row in zip(tree.scored, rows, strict=True):
        health.update(_health(folder, row["cost"]["decision_steps"] or 0))
    simulated = any(map(_simulated, tree.scored))
    return RunResult(
        output=tree.root,
        name="unknown model",
        planned=None,
        unfinished={key(folder): f"it has no {_METRICS}" for folder in tree.unscored},
        cause=f"rollouts without a {_METRICS} crashed, are still going or had metrics off" if tree.unscored else None,
        summary=summarise(rows) | ({"simulated": True} if simulated else {}),
        episodes={key(folder): row for folder, row in files.items()},
        health=dict(health),
        motion={},
        simulated=simulated,
        comparable=False,
        differences=_doubts(rows),
        damaged={key(folder / NAME): "it is lost" for folder in tree.orphaned},
    )


def _health(folder: Path, steps: int) -> dict[str, int]:
    """A step file's `error` is the only trace of a fallback."""
    planner, verifier = ([*filter(None, map(_optional, folder.glob(pattern)))] for pattern in _STEP_FILES)
    return {
        "steps": max(steps, len(planner)),
        "planner_fallbacks": sum(bool(row.get("error")) for row in planner),
        "verifier_fallbacks": sum(bool(row.get("error")) for row in verifier),
        "fallbacks_without_reply": sum(
            bool(row.get("error")) and not row.get("response") for row in planner + verifier
        ),
        "unchecked_steps": max(steps - len(planner), 0),
    }


def _simulated(folder: Path) -> bool:
    """Our own rollouts say so, even when they have been parted from their `run.json`."""
    counts = _optional(folder / "health.json").get("counts")
    return isinstance(counts, dict) and bool(counts.get("simulated_calls"))


def _optional(path: Path) -> dict[str, Any]:
    try:
        return read_object(path, "rollout")
    except InputError:
        return {}


def _doubts(rows: list[dict[str, Any]]) -> list[str]:
    doubts = ["the model is not recorded", "the planned episodes are not recorded"]
    doubts += [f"profile {name!r}" for name in sorted({row["profile"] for row in rows} - {_PAPER_PROFILE, None})]
    names = Counter(f"{e.get('scene_id')}/{e.get('episode_id')}" for row in rows if (e := row["episode"]))
    if repeats := names.total() - len(names):
        doubts.append(f"{repeats} of {len(rows)} rollouts repeat an episode")
    return doubts
