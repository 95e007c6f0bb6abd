"""A run's result, from its folder."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clawfleet.analysis import bill
from clawfleet.analysis.metrics_file import checked
from clawfleet.analysis.release_tree import load_tree, survey
from clawfleet.analysis.run_result import RunResult
from clawfleet.analysis.tasks import TASKS
from clawfleet.engine.store import journal
from clawfleet.engine.store.files import replace_json
from clawfleet.engine.store.manifest import NAME, RunManifest, read_manifest
from clawfleet.engine.store.rollout import LOST, Damage, Outcome, inspect_rollout, rollout_path
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.userfiles import user_path
from clawfleet.errors import InputError

SUMMARY = "metrics_summary.json"

_MIXED = "the model changed during the run"


def load_run(output: str | Path) -> RunResult:
    """The result of a run, finished or not, or of a tree that the release wrote. Raises `InputError` for all else."""
    output = user_path(output)
    if os.path.lexists(output / NAME):
        return _load_own(output)
    tree = survey(output)
    if tree.runs:
        raise InputError(f"run {output}: this is a folder of runs; name one, such as {tree.runs[0]}")
    return load_tree(tree)


def load_all(folder: Path) -> RunResult | list[RunResult]:
    """A list for a folder of our runs, which are never pooled. The release's rollouts beside them make one more."""
    folder = user_path(folder)
    if os.path.lexists(folder / NAME):
        return _load_own(folder)
    tree = survey(folder)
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
    return outcomes, within(output, damage)


def check_rollout(output: Path, manifest: RunManifest, episode: Episode) -> tuple[Outcome | None, Damage]:
    """The outcome in the episode's folder, the folder's lost or damaged files, and its journal if that is lost."""
    folder, settings = rollout_path(output, episode), manifest.settings
    outcome, damage = inspect_rollout(output, episode, settings.metrics)
    if outcome and outcome.metrics:
        path = folder / "metrics.json"
        try:
            checked(outcome.metrics, path, null_is_absent=False, form=TASKS[settings.task].metrics_file)
        except InputError as error:
            outcome, damage[path] = None, str(error).removeprefix(f"metrics {path}: ")
    if not folder.exists():
        has_ended = manifest.status != "running" and episode.key not in manifest.unfinished
        return None, {folder: LOST} if has_ended else {}
    has_journal = episode.episode_id or settings.model  # a baseline's ReactHuman scene has none
    if has_journal and not (path := journal.journal_path(output, episode)).exists():
        damage[path] = LOST
    return outcome, damage


def within(output: Path, damage: Damage) -> dict[str, str]:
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
    summary = TASKS[manifest.settings.task].summarise(list(episodes.values())) if episodes else None
    if summary and simulated:
        summary["simulated"] = True
    tallies = bill.answered(output, manifest, outcomes)
    servers = bill.served_by(tallies)
    mixed = bill.is_mixed(servers) or bill.changed_between_launches(manifest)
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
        bill=bill.of_run(output, manifest, tallies),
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
