"""Where a run stands, from its folder alone. Nothing is written or locked, so the run may be live."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from clawfleet.analysis import bill
from clawfleet.analysis.release_tree import survey
from clawfleet.analysis.results import check_rollout, within
from clawfleet.engine.store.batches import read_batches
from clawfleet.engine.store.journal import checksum_damage, journal_path
from clawfleet.engine.store.liveness import is_live
from clawfleet.engine.store.manifest import NAME, REBUILD_ADVICE, RunManifest, read_manifest
from clawfleet.engine.store.reach import read_reach
from clawfleet.engine.store.rollout import Damage
from clawfleet.errors import InputError
from clawfleet.runs.shards import recorded_shard

STATES = ("live", "killed", "interrupted", "incomplete", "complete")  # several runs are in the first that any is in


@dataclass(frozen=True, kw_only=True)
class Status:
    output: str
    name: str
    shard: str | None
    state: str
    cause: str | None
    stopped_early: bool  # by a sweep's rule, so nothing is left to do
    planned: int
    done: int
    begun: int
    not_begun: int
    steps: int
    last_advanced: str | None  # ISO 8601, UTC
    bill: dict[str, Any] | None  # None if no call has been answered
    batches: list[dict[str, Any]]  # those that are pending
    damaged: dict[str, str]  # the cause, by lost or damaged file
    next: str


def find_runs(folder: Path) -> list[Path]:
    """The folder itself, or the runs below it."""
    if os.path.lexists(folder / NAME):
        return [folder]
    tree = survey(folder)
    if tree.orphaned:
        raise InputError(f"run {tree.orphaned[0] / NAME}: is lost; {REBUILD_ADVICE}")
    if tree.runs:
        return tree.runs
    cause = "a run is starting there; ask again" if is_live(folder) else f"no {NAME} in it or below it"
    raise InputError(f"run {folder}: {cause}")


def read_status(output: Path) -> Status:
    # Asked on both sides, so that a run that starts or ends meanwhile is not taken for killed.
    was_live, manifest = is_live(output), read_manifest(output)
    live, settings = was_live or is_live(output), manifest.settings
    outcomes, reaches, damage = {}, [], Damage()
    for episode in manifest.episodes:
        outcome, found = check_rollout(output, manifest, episode)
        damage |= found
        if outcome:
            outcomes[episode.key] = outcome
            continue
        if reach := read_reach(path := journal_path(output, episode), settings.max_steps):
            reaches.append(reach)
        if not live and (problem := checksum_damage(path)):  # a live run has read its journals
            damage[path] = problem
    planned, done = len(manifest.episodes), len(outcomes) + sum(reach.finished for reach in reaches)
    state, cause = _state(manifest, live, planned - len(outcomes))
    stopped_early = state == "incomplete" and any(launch.get("early_stop") for launch in manifest.launches[-1:])
    shard = recorded_shard(manifest)
    return Status(
        output=str(output),
        name=settings.name,
        shard=shard.name if shard else None,
        state=state,
        cause=cause,
        stopped_early=stopped_early,
        planned=planned,
        done=done,
        begun=len(outcomes) + len(reaches) - done,
        not_begun=planned - len(outcomes) - len(reaches),
        steps=sum(int(outcome.health["steps"]) for outcome in outcomes.values()) + sum(r.steps for r in reaches),
        last_advanced=_last_advanced(output),
        bill=bill.of_run(output, manifest, bill.answered(output, manifest, outcomes)),
        damaged=within(output, damage),
        batches=[
            {"id": batch.id, "submitted": batch.submitted, "requests": len(batch.requests)}
            for batch in read_batches(output)
            if batch.replies is None
        ],
        next=_advice(output, "complete" if stopped_early else state, bool(shard)),
    )


def _state(manifest: RunManifest, live: bool, without_files: int) -> tuple[str, str | None]:
    if manifest.status == "complete" and not without_files:
        return "complete", None
    if live:
        return "live", None
    if manifest.status == "running":
        return "killed", "it recorded no end, and no process is seen to hold its lock"
    if manifest.status == "complete":
        return "incomplete", f"it was complete, but {without_files:,} of its episodes have lost files"
    return manifest.status, manifest.cause


def _last_advanced(output: Path) -> str | None:
    times = []
    for path in output.glob("journal/*.jsonl.gz"):
        with suppress(FileNotFoundError):
            times.append(path.stat().st_mtime)
    return datetime.fromtimestamp(max(times), timezone.utc).isoformat(timespec="seconds") if times else None


def _advice(output: Path, state: str, is_shard: bool) -> str:
    if state == "live":
        return "wait; `clawfleet metrics` gives the scores so far"
    if state == "complete":
        return "`clawfleet merge` joins it to the other shards" if is_shard else "`clawfleet metrics` gives the scores"
    in_sweep = re.fullmatch(r"seed-\d+", output.absolute().name)
    return "the same command continues the sweep" if in_sweep else "the same command with --resume continues the run"
