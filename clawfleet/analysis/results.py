"""Loads a run's result from its folder, or from the release's output, and finds the analysis for its task."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from clawfleet.analysis import billing
from clawfleet.analysis.base import Json, RunResult, TaskAnalysis
from clawfleet.analysis.humanclaw import HUMANCLAW, validate_metrics
from clawfleet.analysis.react import REACT
from clawfleet.engine.store import journal
from clawfleet.engine.store.manifest import MANIFEST_FILE, REBUILD_ADVICE, RunManifest, has_journals, read_manifest
from clawfleet.engine.store.rollout import FILE_MISSING, Damage, Outcome, inspect_rollout, rollout_path
from clawfleet.engine.tasks.episode import Episode
from clawfleet.errors import InputError
from clawfleet.utils.files import replace_json
from clawfleet.utils.strict_model import describe_error
from clawfleet.utils.validation import read_object, user_path

SUMMARY = "metrics_summary.json"

_METRICS = "metrics.json"
_PAPER_PROFILE = "paper_fullval_v1"
_ROLLOUT = re.compile(r"rollout_\d+")
_STEP_FILES = ("step*_percept_mid_low.json", "step*_verifier.json")


class _AnalysisByTask(dict[str, TaskAnalysis]):
    def __missing__(self, task: str) -> TaskAnalysis:
        return TaskAnalysis(task)


# Tables, exported rows and report pages, by the task's name. Any other name gets the base class.
TASK_ANALYSES = _AnalysisByTask(humanclaw=HUMANCLAW, react=REACT)


class StoredRunResult(RunResult):
    """A result whose files are in its folder, as for all that `run`, `sweep` and `load_run` return."""

    def episode_rows(self) -> list[Json]:
        from clawfleet.analysis.export.rows import episode_rows  # slow to import

        return episode_rows(self, TASK_ANALYSES[self.task])[0]

    def step_rows(self) -> Iterator[Json]:
        from clawfleet.analysis.export.rows import run_step_rows
        from clawfleet.analysis.export.runs import JournaledRun

        return run_step_rows(JournaledRun.open(self.output))


def common_analysis(results: Sequence[RunResult]) -> TaskAnalysis:
    """The analysis of these runs' task. Raises `InputError` if they are of several tasks."""
    first, analysis = results[0], TASK_ANALYSES[results[0].task]
    for other in results:
        if other.task != first.task:
            found = f"is a {TASK_ANALYSES[other.task].title} run, and {first.output} a {analysis.title} run"
            raise InputError(f"run {other.output}: {found}; give the runs of one task")
    return analysis


def first_task(folder: Path) -> str:
    """The task of the first run in a folder, without loading it. Errors are left for the full read to report."""
    with suppress(InputError):
        folder = user_path(folder)
        for run in [folder] if os.path.lexists(folder / MANIFEST_FILE) else scan_folder(folder).runs:
            return read_manifest(run).settings.task
    return "humanclaw"


def load_run(output: str | Path) -> RunResult:
    """The result of a run, finished or not, or of the release's output. Raises `InputError` for any other folder."""
    output = user_path(output)
    if os.path.lexists(output / MANIFEST_FILE):
        return _load_own(output)
    tree = scan_folder(output)
    if tree.runs:
        raise InputError(f"run {output}: this is a folder of runs; name one, such as {tree.runs[0]}")
    return _load_release(tree)


def load_all(folder: Path) -> RunResult | list[RunResult]:
    """Like `load_run`, but a folder of runs gives a list. The release's rollouts among them make one more result."""
    folder = user_path(folder)
    if os.path.lexists(folder / MANIFEST_FILE):
        return _load_own(folder)
    tree = scan_folder(folder)
    if not tree.runs:
        return _load_release(tree)
    return [*map(_load_own, tree.runs), *([_load_release(tree)] if tree.scored else [])]


def write_summary(result: RunResult) -> bool:
    """Returns whether it wrote. Our runs get a summary only when complete; the release's output always gets one."""
    if not result.summary or not (result.complete or result.from_release):
        return False
    replace_json(result.output / SUMMARY, result.summary)
    return True


def _load_own(output: Path) -> RunResult:
    manifest = read_manifest(output)
    return gather_result(output, manifest, *_read_episodes(output, manifest))


def read_outcomes(output: Path, manifest: RunManifest) -> dict[str, Outcome]:
    return _read_episodes(output, manifest)[0]


def _read_episodes(output: Path, manifest: RunManifest) -> tuple[dict[str, Outcome], dict[str, str]]:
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
    """The outcome in an episode's folder, and which of its files, the journal included, are lost or damaged."""
    folder, settings = rollout_path(output, episode), manifest.settings
    outcome, damage = inspect_rollout(output, episode, settings.metrics)
    if outcome and outcome.metrics:
        try:
            TASK_ANALYSES[settings.task].metrics_file.model_validate(outcome.metrics)
        except ValidationError as error:
            outcome, damage[folder / _METRICS] = None, describe_error(error)
    if not folder.exists():
        has_ended = manifest.status != "running" and episode.key not in manifest.unfinished
        return None, {folder: FILE_MISSING} if has_ended else {}
    has_journal = episode.episode_id or settings.model  # a task without episode ids journals only its model calls
    if has_journal and not (path := journal.journal_path(output, episode)).exists():
        damage[path] = FILE_MISSING
    return outcome, damage


def relative_damage(output: Path, damage: Damage) -> dict[str, str]:
    return {path.relative_to(output).as_posix(): cause for path, cause in damage.items()}


def gather_result(
    output: Path, manifest: RunManifest, outcomes: Mapping[str, Outcome], damaged: Mapping[str, str] | None = None
) -> RunResult:
    """Builds the result of one of our runs from the outcomes of its finished episodes."""
    keys = [episode.key for episode in manifest.episodes]
    episodes = {key: metrics for key in keys if key in outcomes and (metrics := outcomes[key].metrics)}
    unfinished = {key: manifest.unfinished.get(key, "its files are missing") for key in keys if key not in outcomes}
    health = _totals([outcome.health for outcome in outcomes.values()])
    chunks, batches = health.pop("chunks", 0), health.pop("batches", 0)
    simulated = bool(health.pop("simulated_calls", 0))
    if fresh_starts := len(journal.abandoned_journals(output)):
        health["fresh_starts"] = fresh_starts
    tallies = billing.episode_tallies(output, manifest, outcomes)
    servers = billing.served_by(tallies)
    mixed = billing.is_mixed(output, manifest, servers)
    return StoredRunResult(
        output=output,
        name=manifest.settings.name,
        task=manifest.settings.task,
        protocol=manifest.settings.protocol,
        planned=len(keys),
        unfinished=unfinished,
        cause=(manifest.cause or "the run is still going, was killed or has lost files") if unfinished else None,
        summary=TASK_ANALYSES[manifest.settings.task].summary(episodes.values(), simulated),
        episodes=episodes,
        health=health,
        motion={"chunks": chunks, "batches": batches, "mean_batch_size": chunks / batches if batches else None},
        simulated=simulated,
        comparable=not (manifest.differences or simulated or mixed),
        differences=[*manifest.differences, *(["the model changed during the run"] if mixed else [])],
        timing=_last_timing(manifest),
        bill=billing.run_bill(output, manifest, tallies),
        damaged=dict(damaged or {}),
        mixed=mixed,
        served_by=servers,
        restarts=[restart for launch in manifest.launches for restart in launch.get("restarts", ())],
        drift_m={key: metres for launch in manifest.launches for key, metres in launch.get("drift_m", {}).items()},
    )


def _last_timing(manifest: RunManifest) -> dict[str, Any] | None:
    """The timing of the last launch that has one. In a merged run that is one shard's, so it names the shard."""
    for launch in reversed(manifest.launches):
        if "timing" in launch:
            return launch["timing"] | {"shard": launch["shard"]} if "shard" in launch else launch["timing"]
    return None


def _totals(rows: list[dict[str, float]]) -> dict[str, float]:
    keys = dict.fromkeys(key for row in rows for key in row)
    totals = {key: round(math.fsum(row.get(key, 0) for row in rows), 6) for key in keys}
    return {key: int(total) if total.is_integer() else total for key, total in totals.items()}


# Folders without a run.json: a folder of runs, or the release's output


@dataclass
class OutputTree:
    """What lies below a folder that has no `run.json` of its own."""

    root: Path
    runs: list[Path] = field(default_factory=list)  # clawfleet's own runs, which are not searched further
    scored: list[Path] = field(default_factory=list)  # rollout folders with a metrics.json
    unscored: list[Path] = field(default_factory=list)
    orphaned: list[Path] = field(default_factory=list)  # runs of ours that have lost their run.json


def scan_folder(root: Path) -> OutputTree:
    def fail(error: OSError) -> None:
        raise InputError(f"run {error.filename}: {error.strerror}")

    tree = OutputTree(root)
    for path, folders, files in os.walk(root, onerror=fail):
        folder = Path(path)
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


def _load_release(tree: OutputTree) -> RunResult:
    """The result of the release's output, where the rollout folders hold all that is known."""

    def key(folder: Path) -> str:
        return folder.relative_to(tree.root).as_posix()

    if tree.orphaned and not tree.scored:
        raise InputError(f"run {tree.orphaned[0] / MANIFEST_FILE}: is lost; {REBUILD_ADVICE}")
    if not tree.scored:
        hint = f"; its {len(tree.unscored)} rollout folders crashed or were run without --metrics" * bool(tree.unscored)
        raise InputError(f"run {tree.root}: no {MANIFEST_FILE}, and no {_METRICS} below it{hint}")
    files = {folder: read_object(folder / _METRICS, "metrics") for folder in tree.scored}
    rows = [validate_metrics(row, folder / _METRICS) for folder, row in files.items()]
    health: Counter[str] = Counter()
    for folder, row in zip(tree.scored, rows, strict=True):
        health.update(_release_health(folder, row["cost"]["decision_steps"] or 0))
    simulated = any(map(_is_simulated, tree.scored))
    return StoredRunResult(
        output=tree.root,
        name="unknown model",
        planned=None,
        unfinished={key(folder): f"it has no {_METRICS}" for folder in tree.unscored},
        cause=f"rollouts without a {_METRICS} crashed, are still going or had metrics off" if tree.unscored else None,
        summary=HUMANCLAW.summary(rows, simulated),
        episodes={key(folder): row for folder, row in files.items()},
        health=dict(health),
        motion={},
        simulated=simulated,
        comparable=False,
        differences=_release_differences(rows),
        damaged={key(folder / MANIFEST_FILE): "it is lost" for folder in tree.orphaned},
    )


def _release_health(folder: Path, steps: int) -> dict[str, int]:
    """Counts a rollout's fallbacks. The release records one only as an `error` in a step's file."""
    planner, verifier = ([*filter(None, map(_read_or_empty, folder.glob(pattern)))] for pattern in _STEP_FILES)
    return {
        "steps": max(steps, len(planner)),
        "planner_fallbacks": sum(bool(row.get("error")) for row in planner),
        "verifier_fallbacks": sum(bool(row.get("error")) for row in verifier),
        "fallbacks_without_reply": sum(not row.get("response") for row in planner + verifier if row.get("error")),
        "unchecked_steps": max(steps - len(planner), 0),
    }


def _is_simulated(folder: Path) -> bool:
    """Our own rollouts record simulated replies themselves, so the mark survives the loss of `run.json`."""
    counts = _read_or_empty(folder / "health.json").get("counts")
    return isinstance(counts, dict) and bool(counts.get("simulated_calls"))


def _read_or_empty(path: Path) -> dict[str, Any]:
    try:
        return read_object(path, "rollout")
    except InputError:
        return {}


def _release_differences(rows: list[dict[str, Any]]) -> list[str]:
    differences = ["the model is not recorded", "the planned episodes are not recorded"]
    differences += [f"profile {name!r}" for name in sorted({row["profile"] for row in rows} - {_PAPER_PROFILE, None})]
    names = Counter(f"{e.get('scene_id')}/{e.get('episode_id')}" for row in rows if (e := row["episode"]))
    if repeats := names.total() - len(names):
        differences.append(f"{repeats} of {len(rows)} rollouts repeat an episode")
    return differences
