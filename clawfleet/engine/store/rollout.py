"""A finished episode's folder, in the release's layout. It appears whole or not at all."""

import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from clawfleet.engine.metrics import trail
from clawfleet.engine.metrics.health import health
from clawfleet.engine.metrics.score import score
from clawfleet.engine.metrics.tally import Tally, tally, usage_in
from clawfleet.engine.records import Log
from clawfleet.engine.store import journal
from clawfleet.engine.store.files import json_bytes, write_all_synced
from clawfleet.engine.store.trajectories import REPLAY_FILES, replay_files
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.userfiles import read_object
from clawfleet.errors import InputError, unknown_version

HEALTH_VERSION = 2  # version 1 has no tallies and no count of timeouts
ANSWER = "answer.json"  # an episode of one question has it in place of the step and replay files, and no id
VIDEO = "execution.mp4"  # and this, if it was filmed
_TALLIES = TypeAdapter(list[Tally])
_STEP_FILES = {"planner": "percept_mid_low", "verifier": "verifier"}


@dataclass(frozen=True)
class Outcome:
    metrics: dict[str, Any] | None  # None when the run has metrics off
    health: dict[str, float]
    tallies: list[Tally] = field(default_factory=list)

    @classmethod
    def of(cls, log: Log) -> "Outcome":
        return cls(score(log) if log.start.metrics else None, health(log), tally(log.calls))


def rollout_path(output: Path, episode: Episode) -> Path:
    return output / episode.folder / f"rollout_{episode.rollout:02d}"


def write_rollout(output: Path, log: Log) -> Outcome:
    outcome = Outcome.of(log)
    files = replay_files(log)
    for step in log.steps:
        for exchange in step.decision.exchanges:
            row = {"prompt": exchange.prompt, "response": exchange.response}
            if exchange.error:
                row["error"] = exchange.error
            files[f"step{step.step:03d}_{_STEP_FILES[exchange.stage]}.json"] = json_bytes(row)
    if outcome.metrics:
        files[trail.NAME] = trail.trail_of(log).model_dump_json().encode() + b"\n"
    return write_folder(rollout_path(output, log.start.episode), outcome, files)


def write_folder(folder: Path, outcome: Outcome, files: dict[str, bytes]) -> Outcome:
    """`files` are the task's own."""
    tallies = [*map(asdict, outcome.tallies)]
    files["health.json"] = json_bytes({"version": HEALTH_VERSION, "counts": outcome.health, "tallies": tallies})
    if outcome.metrics:
        files["metrics.json"] = json_bytes(outcome.metrics)
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    write_all_synced(draft, files)
    if folder.exists():  # it has lost a file; anything that the user added stays
        for path in draft.iterdir():
            path.replace(folder / path.name)
        draft.rmdir()
    else:
        draft.rename(folder)
    return outcome


def read_rollout(output: Path, episode: Episode, metrics: bool) -> Outcome | None:
    """None when the folder is absent or damaged, and has to be written again from the journal."""
    folder = rollout_path(output, episode)
    try:
        row = read_object(folder / "health.json", "rollout")
        scores = read_object(folder / "metrics.json", "rollout") if metrics else None
    except InputError:
        return None
    if isinstance(version := row.get("version"), int) and version > HEALTH_VERSION:
        raise InputError(f"rollout {folder / 'health.json'}: {unknown_version(version, HEALTH_VERSION)}")
    counts = row.get("counts")
    needed, section = (REPLAY_FILES, "success") if episode.episode_id else ((ANSWER,), "scores")
    whole = all((folder / name).is_file() and (folder / name).stat().st_size for name in needed)
    if not (whole and isinstance(counts, dict) and "steps" in counts and (scores is None or section in scores)):
        return None
    with suppress(ValidationError):
        return Outcome(scores, counts, _TALLIES.validate_python(row.get("tallies")))
    return _recounted(journal.journal_path(output, episode), scores, counts)


def _recounted(path: Path, scores: dict[str, Any] | None, counts: dict[str, float]) -> Outcome:
    """Where the journal has been deleted, the cost metric still has the tokens, though not how they were billed."""
    with suppress(InputError):
        if (log := journal.read(path)[0]) and log.finished:
            return Outcome(scores, health(log) | counts, tally(log.calls))
    with suppress(KeyError, TypeError, ValueError):
        if scores and (calls := int(counts["calls"])):
            return Outcome(scores, counts, [Tally(calls=calls, usage=usage_in(scores["cost"]), estimated=True)])
    return Outcome(scores, counts)
