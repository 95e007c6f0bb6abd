"""What differs between the tasks once their episodes are scored.

A run that was stopped early is scored on the episodes that its verdict judged, and on no others.

Output folders with no `run.json`, as the release writes them: all that is known is in the rollout folders.

A run's result, from its folder.
"""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from clawfleet.analysis import base, billing, humanclaw
from clawfleet.analysis.base import RunResult, Verdict
from clawfleet.analysis.humanclaw import HumanClawMetricsFile, validate_metrics
from clawfleet.analysis.react import results as measures
from clawfleet.engine.metrics.score import summarise
from clawfleet.engine.store import journal
from clawfleet.engine.store.manifest import MANIFEST_FILE, REBUILD_ADVICE, RunManifest, has_journals, read_manifest
from clawfleet.engine.store.rollout import FILE_MISSING, Damage, Outcome, inspect_rollout, rollout_path
from clawfleet.engine.tasks.episode import Episode
from clawfleet.errors import InputError
from clawfleet.utils.files import replace_json
from clawfleet.utils.validation import read_object, user_path


@dataclass(frozen=True, kw_only=True)
class TaskAnalysis:
    title: str
    unit: str  # what its episodes are called
    metrics_file: type[BaseModel]
    summarise: Callable[[Sequence[base.EpisodeMetrics]], dict[str, Any]]
    columns: dict[str, str]  # what can be compared
    success: dict[str, str]  # what is either met or not, so that a sweep can stop early by it
    default_metric: str  # the success rate to go by, unless one is named
    running: dict[str, str]  # what a live run shows


TASK_ANALYSES = {
    "humanclaw": TaskAnalysis(
        title="HumanCLAW",
        unit="episodes",
        metrics_file=HumanClawMetricsFile,
        summarise=summarise,
        columns=humanclaw.COLUMNS,
        success=humanclaw.SUCCESS,
        default_metric="nav_sr_20cm",
        running={"find_sr": "Find", "nav_sr_20cm": "Nav", "interact_sr": "Interact"},
    ),
    "react": TaskAnalysis(
        title="ReactHuman",
        unit="scenes",
        metrics_file=measures.ReactMetricsFile,
        summarise=measures.summarise,
        columns={key: name for key, name in measures.COLUMNS.items() if key not in ("touched", "caught", "clear")},
        success=measures.SUCCESS,
        default_metric="saa",
        running=measures.SUCCESS,
    ),
}
COLUMNS = {key: column for task in TASK_ANALYSES.values() for key, column in task.columns.items()}
SUCCESS = {key: column for task in TASK_ANALYSES.values() for key, column in task.success.items()}


def require_one_task(results: Sequence[RunResult]) -> str:
    first = results[0]
    for other in results:
        if other.task != first.task:
            found = f"is a {TASK_ANALYSES[other.task].title} run, and {first.output} a {TASK_ANALYSES[first.task].title} run"
            raise InputError(f"run {other.output}: {found}; give the runs of one task")
    return first.task


def as_judged(result: RunResult, verdict: Verdict | None) -> RunResult:
    """Episodes that finished beyond the prefix are the short ones, and would bias the score."""
    if not verdict:
        return result
    episodes = {key: result.episodes[key] for key in verdict.judged if key in result.episodes}
    summarise = TASK_ANALYSES[result.task].summarise
    marks = {"simulated": True} if result.simulated else {}
    return replace(result, episodes=episodes, summary=summarise([*episodes.values()]) | marks if episodes else None)


_METRICS = "metrics.json"
_PAPER_PROFILE = "paper_fullval_v1"
_ROLLOUT = re.compile(r"rollout_\d+")
_STEP_FILES = ("step*_percept_mid_low.json", "step*_verifier.json")


@dataclass
class OutputTree:
    root: Path
    runs: list[Path] = field(default_factory=list)  # clawfleet's own; the other two lists hold nothing from them
    scored: list[Path] = field(default_factory=list)
    unscored: list[Path] = field(default_factory=list)
    orphaned: list[Path] = field(default_factory=list)  # runs of ours that have lost their run.json


def scan_folder(root: Path) -> OutputTree:
    def refuse(error: OSError) -> None:
        raise InputError(f"run {error.filename}: {error.strerror}")

    tree = OutputTree(root)
    for place, folders, files in os.walk(root, onerror=refuse):
        folder = Path(place)
        # Like the release, the walk follows no link; but a link to one of our runs counts.
        tree.runs += [folder / name for name in folders if os.path.lexists(folder / name / MANIFEST_FILE)]
        folders[:] = sorted(name for name in folders if folder / name not in tree.runs)
        if "journal" in folders and has_journals(folder):
            tree.orphaned.append(folder)
        if _METRICS in files:
            tree.scored.append(folder)
        elif _ROLLOUT.fullmatch(folder.name):
            tree.unscored.append(folder)
    tree.runs.sort()
    return tree


def load_tree(tree: OutputTree) -> RunResult:
    def key(folder: Path) -> str:
        return folder.relative_to(tree.root).as_posix()

    if tree.orphaned and not tree.scored:
        raise InputError(f"run {tree.orphaned[0] / MANIFEST_FILE}: is lost; {REBUILD_ADVICE}")
    if not tree.scored:
        hint = f"; its {len(tree.unscored)} rollout folders crashed or were run without --metrics"
        raise InputError(
            f"run {tree.root}: no {MANIFEST_FILE}, and no {_METRICS} below it{hint if tree.unscored else ''}"
        )
    files = {folder: read_object(folder / _METRICS, "metrics") for folder in tree.scored}
    rows = [
        validate_metrics(row, folder / _METRICS, null_is_absent=True) for folder, row in files.items()
    ]  # as the release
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
        damaged={key(folder / MANIFEST_FILE): "it is lost" for folder in tree.orphaned},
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


SUMMARY = "metrics_summary.json"

_MIXED = "the model changed during the run"


def load_run(output: str | Path) -> RunResult:
    """The result of a run, finished or not, or of a tree that the release wrote. Raises `InputError` for all else."""
    output = user_path(output)
    if os.path.lexists(output / MANIFEST_FILE):
        return _load_own(output)
    tree = scan_folder(output)
    if tree.runs:
        raise InputError(f"run {output}: this is a folder of runs; name one, such as {tree.runs[0]}")
    return load_tree(tree)


def load_all(folder: Path) -> RunResult | list[RunResult]:
    """A list for a folder of our runs, which are never pooled. The release's rollouts beside them make one more."""
    folder = user_path(folder)
    if os.path.lexists(folder / MANIFEST_FILE):
        return _load_own(folder)
    tree = scan_folder(folder)
    if not tree.runs:
        return load_tree(tree)
    return [*map(_load_own, tree.runs), *([load_tree(tree)] if tree.scored else [])]


def write_summary(result: RunResult) -> bool:
    """Our own run has a summary only once it is complete. The release's tree gets one regardless, as it does there."""
    if not result.summary or (result.planned is not None and not result.complete):
        return False
    replace_json(result.output / SUMMARY, result.summary)
    return True


def _load_own(output: Path) -> RunResult:
    manifest = read_manifest(output)
    return gather_result(output, manifest, *read_episodes(output, manifest))


def read_outcomes(output: Path, manifest: RunManifest) -> dict[str, Outcome]:
    return read_episodes(output, manifest)[0]


def read_episodes(output: Path, manifest: RunManifest) -> tuple[dict[str, Outcome], dict[str, str]]:
    """The finished episodes' outcomes, each from its folder or else its journal, and the lost or damaged files."""
    outcomes, damage = {}, Damage()
    for episode in manifest.episodes:
        outcome, found = check_rollout(output, manifest, episode)
        damage |= found
        if not outcome:
            log, _, cause = journal.salvage(output, episode)
            damage |= {journal.journal_path(output, episode): cause} if cause else {}
            outcome = Outcome.of(log) if log and log.finished else None
        if outcome:
            outcomes[episode.key] = outcome
    return outcomes, relative_damage(output, damage)


def check_rollout(output: Path, manifest: RunManifest, episode: Episode) -> tuple[Outcome | None, Damage]:
    """The outcome in the episode's folder, the folder's lost or damaged files, and its journal if that is lost."""
    folder, settings = rollout_path(output, episode), manifest.settings
    outcome, damage = inspect_rollout(output, episode, settings.metrics)
    if outcome and outcome.metrics:
        path = folder / "metrics.json"
        try:
            validate_metrics(
                outcome.metrics, path, null_is_absent=False, form=TASK_ANALYSES[settings.task].metrics_file
            )
        except InputError as error:
            outcome, damage[path] = None, str(error).removeprefix(f"metrics {path}: ")
    if not folder.exists():
        has_ended = manifest.status != "running" and episode.key not in manifest.unfinished
        return None, {folder: FILE_MISSING} if has_ended else {}
    has_journal = episode.episode_id or settings.model  # a baseline's ReactHuman scene has none
    if has_journal and not (path := journal.journal_path(output, episode)).exists():
        damage[path] = FILE_MISSING
    return outcome, damage


def relative_damage(output: Path, damage: Damage) -> dict[str, str]:
    return {path.relative_to(output).as_posix(): cause for path, cause in damage.items()}


def gather_result(
    output: Path, manifest: RunManifest, outcomes: Mapping[str, Outcome], damaged: Mapping[str, str] | None = None
) -> RunResult:
    keys = [episode.key for episode in manifest.episodes]
    episodes = {key: metrics for key in keys if key in outcomes and (metrics := outcomes[key].metrics)}
    unfinished = {key: manifest.unfinished.get(key, "its files are missing") for key in keys if key not in outcomes}
    health = _totals([outcome.health for outcome in outcomes.values()])
    chunks, batches = health.pop("chunks", 0), health.pop("batches", 0)
    simulated = bool(health.pop("simulated_calls", 0))
    summary = TASK_ANALYSES[manifest.settings.task].summarise(list(episodes.values())) if episodes else None
    if summary and simulated:
        summary["simulated"] = True
    tallies = billing.episode_tallies(output, manifest, outcomes)
    servers = billing.served_by(tallies)
    mixed = billing.is_mixed(servers) or billing.changed_between_launches(manifest)
    return RunResult(
        output=output,
        name=manifest.settings.name,
        task=manifest.settings.task,
        planned=len(keys),
        unfinished=unfinished,
        cause=(manifest.cause or "the run is still going, was killed or has lost files") if unfinished else None,
        summary=summary,
        episodes=episodes,
        health=health,
        motion={"chunks": chunks, "batches": batches, "mean_batch_size": chunks / batches if batches else None},
        simulated=simulated,
        comparable=not (manifest.differences or simulated or mixed),
        differences=[*manifest.differences, *([_MIXED] if mixed else [])],
        timing=_last_timing(manifest),
        bill=billing.run_bill(output, manifest, tallies),
        damaged=dict(damaged or {}),
        mixed=mixed,
        served_by=servers,
        restarts=[restart for launch in manifest.launches for restart in launch.get("restarts", ())],
        drift_m={key: metres for launch in manifest.launches for key, metres in launch.get("drift_m", {}).items()},
    )


def _last_timing(manifest: RunManifest) -> dict[str, Any] | None:
    """That of a merged run is one shard's, which it names."""
    for launch in reversed(manifest.launches):
        if "timing" in launch:
            return launch["timing"] | {"shard": launch["shard"]} if "shard" in launch else launch["timing"]
    return None


def _totals(rows: list[dict[str, float]]) -> dict[str, float]:
    keys = dict.fromkeys(key for row in rows for key in row)
    totals = {key: round(math.fsum(row.get(key, 0) for row in rows), 6) for key in keys}
    return {key: int(total) if total.is_integer() else total for key, total in totals.items()}
