"""`clawfleet status`: a run's state and progress, from its folder alone.

Nothing is written or locked, so the run may be live.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from clawfleet.analysis import billing
from clawfleet.analysis.base import damage_sentence
from clawfleet.analysis.billing import format_dollars
from clawfleet.analysis.results import check_rollout, relative_damage, scan_folder
from clawfleet.engine.store.cache import read_batches
from clawfleet.engine.store.journal import abandoned_journals, checksum_damage, journal_path, read_journal_progress
from clawfleet.engine.store.manifest import MANIFEST_FILE, REBUILD_ADVICE, RunManifest, read_manifest
from clawfleet.engine.store.rollout import Damage
from clawfleet.engine.tasks.shards import recorded_shard
from clawfleet.errors import InputError
from clawfleet.utils.files import is_locked
from clawfleet.utils.markup import markdown, markdown_table, printable

# In order of precedence: a folder of runs has the first state that any of them has.
_STATES = ("live", "killed", "interrupted", "incomplete", "complete")
_COUNTS = ("planned", "done", "begun", "not_begun", "steps")
_USAGE = ("calls", "input_tokens", "output_tokens")


@dataclass(frozen=True, kw_only=True)
class RunStatus:
    """The field names are the keys of `status --json`."""

    output: str
    name: str
    shard: str | None
    state: str
    cause: str | None
    stopped_early: bool  # by a sweep's early stopping, so nothing is left to do
    planned: int
    done: int
    begun: int
    not_begun: int
    steps: int
    fresh_starts: int  # the times that an episode could not be resumed, and began again
    last_advanced: str | None  # ISO 8601, UTC
    bill: dict[str, Any] | None  # None if no call has been answered
    batches: list[dict[str, Any]]  # the provider batches that are pending
    damaged: dict[str, str]  # what is wrong with each lost or damaged file
    next: str  # what the user should do


def find_runs(folder: Path) -> list[Path]:
    """The folder itself if it is a run, or else the runs below it."""
    if os.path.lexists(folder / MANIFEST_FILE):
        return [folder]
    tree = scan_folder(folder)
    if tree.orphaned:
        raise InputError(f"run {tree.orphaned[0] / MANIFEST_FILE}: is lost; {REBUILD_ADVICE}")
    if tree.runs:
        return tree.runs
    cause = "a run is starting there; ask again" if is_locked(folder) else f"no {MANIFEST_FILE} in it or below it"
    raise InputError(f"run {folder}: {cause}")


def read_status(output: Path) -> RunStatus:
    # The lock is checked before and after the read, so that a run that starts or ends meanwhile does not look killed.
    was_live, manifest = is_locked(output), read_manifest(output)
    live, settings = was_live or is_locked(output), manifest.settings
    outcomes, unpublished, damage = {}, [], Damage()
    for episode in manifest.episodes:
        outcome, found = check_rollout(output, manifest, episode)
        damage |= found
        if outcome:
            outcomes[episode.key] = outcome
            continue
        if progress := read_journal_progress(path := journal_path(output, episode), settings.max_steps):
            unpublished.append(progress)
        if not live and (problem := checksum_damage(path)):  # a live run has already checked its journals
            damage[path] = problem
    planned, done = len(manifest.episodes), len(outcomes) + sum(progress.finished for progress in unpublished)
    state, cause = _state(manifest, live, planned - len(outcomes))
    stopped_early = state == "incomplete" and any(launch.get("early_stop") for launch in manifest.launches[-1:])
    shard = recorded_shard(manifest)
    published_steps = sum(int(outcome.health["steps"]) for outcome in outcomes.values())
    return RunStatus(
        output=str(output),
        name=settings.name,
        shard=shard.name if shard else None,
        state=state,
        cause=cause,
        stopped_early=stopped_early,
        planned=planned,
        done=done,
        begun=len(outcomes) + len(unpublished) - done,
        not_begun=planned - len(outcomes) - len(unpublished),
        steps=published_steps + sum(each.steps for each in unpublished),
        fresh_starts=len(abandoned_journals(output)),
        last_advanced=_last_advanced(output),
        bill=billing.run_bill(output, manifest, billing.episode_tallies(output, manifest, outcomes)),
        damaged=relative_damage(output, damage),
        batches=[
            {"id": batch.id, "submitted": batch.submitted, "requests": len(batch.requests)}
            for batch in read_batches(output)
            if batch.replies is None
        ],
        next=_next_step(output, "complete" if stopped_early else state, bool(shard)),
    )


def _state(manifest: RunManifest, live: bool, without_files: int) -> tuple[str, str | None]:
    """The run's state and its cause."""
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


def _next_step(output: Path, state: str, is_shard: bool) -> str:
    if state == "live":
        return "wait; `clawfleet metrics` gives the scores so far"
    if state == "complete":
        return "`clawfleet merge` joins it to the other shards" if is_shard else "`clawfleet metrics` gives the scores"
    in_sweep = re.fullmatch(r"seed-\d+", output.absolute().name)
    return "the same command continues the sweep" if in_sweep else "the same command with --resume continues the run"


def combine_statuses(folder: Path, runs: Sequence[RunStatus]) -> dict[str, Any]:
    """The totals of several runs. `dollars` is None if the price of any run is unknown."""
    first = min(runs, key=lambda run: (run.stopped_early, _STATES.index(run.state)))
    bills = [run.bill for run in runs if run.bill]
    dollars = [bill["dollars"] for bill in bills]
    used = {key: sum(bill[key] for bill in bills) for key in _USAGE}
    return {
        "output": str(folder),
        "state": "complete" if first.stopped_early else first.state,
        **{key: sum(getattr(run, key) for run in runs) for key in (*_COUNTS, "fresh_starts")},
        "last_advanced": max((run.last_advanced for run in runs if run.last_advanced), default=None),
        "bill": {"dollars": None if None in dollars else round(sum(dollars), 9), **used} if bills else None,
        "batches": [batch for run in runs for batch in run.batches],
        "next": first.next,
        "runs": [*map(asdict, runs)],
    }


def status_text(status: dict[str, Any]) -> str:
    """Formats the fields of a `RunStatus`, or the result of `combine_statuses`, for a terminal."""
    counts = "{done:,} of {planned:,} done, {begun:,} begun, {not_begun:,} not begun".format_map(status)
    fields = {
        "run": status.get("name"),
        "shard": status.get("shard"),
        "state": _state_text(status),
        "cause": status.get("cause"),
        "episodes": counts,
        "steps": f"{status['steps']:,}",
        "fresh starts": status["fresh_starts"],
        "last advanced": _age_text(status["last_advanced"]),
        "bill so far": _bill_text(status["bill"]),
        "pending batches": "; ".join(map(_batch_text, status["batches"])),
        "files": status.get("damaged") and damage_sentence(status["damaged"]),
        "next": status["next"],
    }
    lines = [printable(f"{name}: {value}") for name, value in fields.items() if value]
    return "\n".join([*_run_table(status), *lines])


def _run_table(status: dict[str, Any]) -> list[str]:
    if "runs" not in status:
        return []
    rows, causes = [["run", "state", "done", "begun", "not begun", "steps", "bill"]], []
    for run in status["runs"]:
        name = Path(run["output"]).relative_to(status["output"]).as_posix()
        counts = [f"{run[key]:,}" for key in _COUNTS[1:]]
        rows.append([markdown(name), _state_text(run), *counts, _dollars_text(run["bill"])])
        causes += [printable(f"{name}: {run['cause']}")] if run["cause"] else []
        causes += [printable(f"{name}: files {damage_sentence(run['damaged'])}")] if run["damaged"] else []
    return [markdown_table(printable(f"Runs in {status['output']}"), rows), "", *causes, *[""] * bool(causes)]


def _state_text(status: dict[str, Any]) -> str:
    return "stopped early" if status.get("stopped_early") else str(status["state"])


def _batch_text(batch: dict[str, Any]) -> str:
    return f"{batch['id'] or 'one not yet confirmed'}, {batch['requests']:,} requests, submitted {batch['submitted']}"


def _age_text(time: str | None) -> str:
    if not time:
        return "never"
    seconds = max(0.0, (datetime.now(timezone.utc) - datetime.fromisoformat(time)).total_seconds())
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    unit, size = next(((unit, size) for unit, size in units if seconds >= 2 * size), ("s", 1))
    return f"{time}, {seconds // size:.0f} {unit} ago"


def _dollars_text(bill: dict[str, Any] | None) -> str:
    return "nothing" if not bill else "price unknown" if bill["dollars"] is None else format_dollars(bill["dollars"])


def _bill_text(bill: dict[str, Any] | None) -> str:
    used = "; {input_tokens:,} input and {output_tokens:,} output tokens in {calls:,} calls"
    return _dollars_text(bill) + (used.format_map(bill) if bill else "")
