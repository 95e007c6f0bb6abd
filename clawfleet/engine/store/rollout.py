"""A finished episode's folder, in the release's layout: writing it atomically, reading it back, and finding damage."""

import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from isal.isal_zlib import crc32
from pydantic import TypeAdapter, ValidationError

from clawfleet.engine.metrics.score import TRAIL_FILE, episode_health, score, trail_of
from clawfleet.engine.metrics.spend import CallGroup, group_calls, usage_from_cost
from clawfleet.engine.records import EpisodeLog
from clawfleet.engine.store import journal
from clawfleet.engine.store.trajectories import REPLAY_FILES, replay_files
from clawfleet.engine.tasks.episode import Episode
from clawfleet.errors import InputError, unknown_version
from clawfleet.utils.files import atomic_dir, json_bytes, write_all_synced, write_synced
from clawfleet.utils.validation import read_object

HEALTH_VERSION = 2  # version 1 has no tallies and no count of timeouts
ANSWER_FILE = "answer.json"  # replaces the step and replay files for a one-question episode, which has no id
VIDEO_FILE = "execution.mp4"  # such an episode's video, if one was made
FILE_MISSING = "No such file or directory"
_HEALTH, _METRICS = "health.json", "metrics.json"
_FILES = TypeAdapter(dict[str, tuple[int, int]])
_TALLIES = TypeAdapter(list[CallGroup])
_STEP_FILES = {"planner": "percept_mid_low", "verifier": "verifier"}

Damage = dict[Path, str]  # the cause, by lost or damaged file


@dataclass(frozen=True)
class Outcome:
    """A finished episode's scores, health counts and model calls, as its folder has them."""

    metrics: dict[str, Any] | None  # None when the run has metrics off
    health: dict[str, float]
    tallies: list[CallGroup] = field(default_factory=list)

    @classmethod
    def of(cls, log: EpisodeLog) -> "Outcome":
        return cls(score(log) if log.start.metrics else None, episode_health(log), group_calls(log.calls))


def rollout_path(output: Path, episode: Episode) -> Path:
    return output / episode.folder / f"rollout_{episode.rollout:02d}"


def write_rollout(output: Path, log: EpisodeLog) -> Outcome:
    """Scores a HumanCLAW episode and writes its folder."""
    outcome = Outcome.of(log)
    files = replay_files(log)
    for step in log.steps:
        for exchange in step.decision.exchanges:
            row = {"prompt": exchange.prompt, "response": exchange.response}
            if exchange.error:
                row["error"] = exchange.error
            files[f"step{step.step:03d}_{_STEP_FILES[exchange.stage]}.json"] = json_bytes(row)
    if outcome.metrics:
        files[TRAIL_FILE] = trail_of(log).model_dump_json().encode() + b"\n"
    return write_folder(rollout_path(output, log.start.episode), outcome, files)


def write_folder(folder: Path, outcome: Outcome, files: dict[str, bytes]) -> Outcome:
    """Writes the task's own `files`, with `metrics.json` and `health.json`."""
    row = {"version": HEALTH_VERSION, "counts": outcome.health, "tallies": [*map(asdict, outcome.tallies)]}
    row["files"] = {name: [len(data), crc32(data)] for name, data in files.items()}
    if outcome.metrics:
        files[_METRICS] = json_bytes(outcome.metrics)
    with atomic_dir(folder, merge=True) as draft:  # if the folder exists it is being repaired, and added files stay
        write_all_synced(draft, files)
        write_synced(draft / _HEALTH, json_bytes(row))  # last, so that any newer file is known to have been changed
    return outcome


def read_rollout(output: Path, episode: Episode, metrics: bool) -> Outcome | None:
    """None when the folder is absent or damaged, and has to be written again from the journal."""
    return _read(output, episode, metrics)[0]


def inspect_rollout(output: Path, episode: Episode, metrics: bool) -> tuple[Outcome | None, Damage]:
    """As `read_rollout`, and also lists every lost or damaged file of the folder, even one that no score needs."""
    folder = rollout_path(output, episode)
    if not folder.exists():
        return None, {}
    outcome, damage, listed = _read(output, episode, metrics)
    if listed:
        written_ns = (folder / _HEALTH).stat().st_mtime_ns
        causes = {folder / name: _file_damage(folder / name, *sums, written_ns) for name, sums in listed.items()}
        damage = {path: cause for path, cause in causes.items() if cause} | damage
    return outcome, damage


def _read(output: Path, episode: Episode, metrics: bool) -> tuple[Outcome | None, Damage, dict[str, tuple[int, int]]]:
    """Returns the outcome, the damage that prevents reading it, and the recorded size and checksum of each file."""
    folder, damage, listed = rollout_path(output, episode), Damage(), {}
    needed, section = (REPLAY_FILES, "success") if episode.episode_id else ((ANSWER_FILE,), "scores")

    def read(name: str, key: str) -> dict[str, Any]:
        try:
            row = read_object(folder / name, "rollout")
        except InputError as error:
            damage[folder / name] = str(error).removeprefix(f"rollout {folder / name}: ")
            return {}
        if not isinstance(row.get(key), dict):
            damage[folder / name] = f"{key}: missing"
        return row

    row, scores = read(_HEALTH, "counts"), read(_METRICS, section) if metrics else None
    if isinstance(version := row.get("version"), int) and version > HEALTH_VERSION:
        raise InputError(f"rollout {folder / _HEALTH}: {unknown_version(version, HEALTH_VERSION)}")
    if folder / _HEALTH not in damage and "steps" not in row["counts"]:
        damage[folder / _HEALTH] = "counts.steps: missing"
    for path in (folder / name for name in needed):
        if not (path.is_file() and path.stat().st_size):
            damage[path] = "it is empty" if path.is_file() else FILE_MISSING
    with suppress(ValidationError):
        listed = {name: sums for name, sums in _FILES.validate_python(row.get("files")).items() if "/" not in name}
    if damage:
        return None, damage, listed
    with suppress(ValidationError):
        return Outcome(scores, row["counts"], _TALLIES.validate_python(row.get("tallies"))), damage, listed
    return _outcome_without_tallies(journal.journal_path(output, episode), scores, row["counts"]), damage, listed


def _file_damage(path: Path, size: int, checksum: int, written_ns: int) -> str | None:
    """How a file differs from what was written. For speed, its checksum is tested only if it is newer than that."""
    try:
        status = path.stat()
        if status.st_size == size and (status.st_mtime_ns <= written_ns or crc32(path.read_bytes()) == checksum):
            return None
    except OSError as error:
        return FILE_MISSING if isinstance(error, FileNotFoundError) else error.strerror
    return "it has changed since it was written"


def _outcome_without_tallies(path: Path, scores: dict[str, Any] | None, counts: dict[str, float]) -> Outcome:
    """For a `health.json` of version 1: counts the calls again from the journal.

    If that has been deleted, the cost metric still has the tokens, though not how they were billed.
    """
    with suppress(InputError):
        if (log := journal.read(path)[0]) and log.finished:
            return Outcome(scores, episode_health(log) | counts, group_calls(log.calls))
    with suppress(KeyError, TypeError, ValueError):
        if scores and (calls := int(counts["calls"])):
            tally = CallGroup(calls=calls, usage=usage_from_cost(scores["cost"]), estimated=True)
            return Outcome(scores, counts, [tally])
    return Outcome(scores, counts)


def set_aside(output: Path, path: Path, keep_bytes: int = 0) -> Path:
    """Moves a damaged file or folder into the run's `damaged` folder. A file's first `keep_bytes` stay in place."""
    name = "-".join(path.relative_to(output).parts)
    places = (output / "damaged" / (f"{number}-{name}" if number > 1 else name) for number in count(1))
    place = next(place for place in places if not os.path.lexists(place))
    place.parent.mkdir(exist_ok=True)
    if keep_bytes:
        write_synced(place, path.read_bytes())
        os.truncate(path, keep_bytes)
    else:
        path.rename(place)
    return place
