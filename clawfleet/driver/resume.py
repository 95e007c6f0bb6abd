"""Checks that a run may start or resume in its output folder, and builds its manifest."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from clawfleet.analysis.results import TASK_ANALYSES
from clawfleet.engine.store.cache import read_batches
from clawfleet.engine.store.journal import journal_path, read_calls, salvage
from clawfleet.engine.store.manifest import MANIFEST_FILE, DamagedManifest, RunManifest, has_journals, read_manifest
from clawfleet.engine.store.rollout import read_rollout
from clawfleet.engine.tasks.base import Task
from clawfleet.engine.vlm.secrets import public_identity
from clawfleet.errors import InputError


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())


def manifest_for(task: Task) -> RunManifest:
    """The run's manifest, new or continued. Raises `InputError` if the folder cannot be used. Writes nothing."""
    output, config = task.output, task.config
    if not (folder := nearest_existing(output)).is_dir():
        raise InputError(f"output {folder}: is a file, not a folder")
    if not os.access(folder, os.W_OK):
        raise InputError(f"output {output}: {folder} cannot be written to")
    if not (output / MANIFEST_FILE).exists():
        if has_journals(output):
            return _rebuild_manifest(task)
        if any(output.glob("journal/*")) or any(output.glob("*/rollout_*")):
            raise InputError(f"output {output}: holds episodes but no {MANIFEST_FILE}; choose another folder")
        return task.manifest(task.episodes)
    if not (config.resume or config.extend):
        raise InputError(f"output {output}: already holds a run; add --resume to continue it, or choose another folder")
    try:
        stored = read_manifest(output)
    except DamagedManifest:
        return _rebuild_manifest(task)
    if stored.settings.task != config.task:
        title = TASK_ANALYSES[stored.settings.task].title
        raise InputError(f"output {output}: holds a {title} run; choose another folder")
    old, new = ({episode.key: episode for episode in episodes} for episodes in (stored.episodes, task.episodes))
    if not config.resume and (again := [key for key in new if key in old]):
        raise InputError(f"output {output}: already holds {again[0]}; add --resume, or choose another folder")
    wanted = task.manifest(list((old | new).values()))
    if stored.settings.model and wanted.settings.model and not has_calls(output, stored):
        # No call has succeeded yet, so the user may correct a model config that the server rejected.
        stored.settings = stored.settings.model_copy(update={"model": wanted.settings.model})
    if stored.settings.model and task.model:  # redact stored secrets that only the config can recognise
        model = public_identity(stored.settings.model, task.model.secrets)
        stored.settings = stored.settings.model_copy(update={"model": model})
    changes = list(changed_settings(stored.settings.model_dump(), wanted.settings.model_dump()))
    changes += _changed_revision(task, stored)
    if old.keys() != new.keys() and not config.extend:
        if (was := stored.shard and stored.shard.name) != (now := wanted.shard and wanted.shard.name):
            changes.append(f"shard was {was}, now {now}")
        changes.append(f"episodes were {len(old)}, now another set of {len(new)} (--extend adds to a run)")
    if changes:
        raise InputError(f"output {output}: cannot resume with other settings: {'; '.join(changes)}")
    renewed = ("episodes", "scene_set", "differences", "comparable")
    return stored.model_copy(update={key: getattr(wanted, key) for key in renewed})


def _rebuild_manifest(task: Task) -> RunManifest:
    """A new manifest for a run whose own is lost or damaged, if its journals were written under the same settings."""
    output, manifest = task.output, task.manifest(task.episodes)
    where = f"output {output}: holds episodes but no readable {MANIFEST_FILE}"
    if not task.config.resume:
        raise InputError(f"{where}; add --resume to continue with the same settings, or choose another folder")
    paths = {journal_path(output, episode): episode for episode in manifest.episodes}
    digest = manifest.settings.digest
    for path in sorted(output.glob("journal/*.jsonl.gz")):
        if path not in paths:
            raise InputError(f"{where}, and {path.name} is not among these episodes; give the run's own")
        log = None if task.model else salvage(output, paths[path]).log
        for found in {record.settings_digest for record in ([log.start] if log else read_calls(path))} - {digest}:
            cause = "was written under other settings" if found else "is too old to record its settings"
            advice = "give the run's own" if found else f"restore {MANIFEST_FILE}"
            raise InputError(f"{where}, and {path.name} {cause}; {advice}, or choose another folder")
    if changes := _changed_revision(task, manifest):
        raise InputError(f"output {output}: cannot resume with other settings: {changes[0]}")
    return manifest


def _changed_revision(task: Task, manifest: RunManifest) -> list[str]:
    """Describes a change of the model's revision, if the config names one.

    A config that names none may resume. If earlier replies have a revision, the run is then marked as mixed.
    """
    revision = task.model.revision if task.model else None
    others = set()
    for found in _revisions(task.output, manifest) if revision else ():
        if found == revision:  # usually the first one matches, so only one journal is read
            return []
        others.add(found)
    return [f"model.revision was {' and '.join(sorted(map(repr, others)))}, now {revision!r}"] if others else []


def has_calls(output: Path, manifest: RunManifest) -> bool:
    """Whether any episode has been published, or has a model call in its journal."""
    calls = (read_calls(journal_path(output, episode)) for episode in manifest.episodes)
    return any(output.glob("*/rollout_*")) or any(calls)


def _revisions(output: Path, manifest: RunManifest) -> Iterator[str | None]:
    """The model revision of every reply that the run has stored."""
    for episode in manifest.episodes:
        yield from (call.reply.revision for call in read_calls(journal_path(output, episode)))
    for batch in read_batches(output):
        yield from (reply.revision for reply in (batch.replies or {}).values())
    for episode in manifest.episodes:  # a finished episode's journal may have been deleted
        with suppress(InputError):  # `RunState` deals with damaged files
            if outcome := read_rollout(output, episode, manifest.settings.metrics):
                yield from (tally.revision for tally in outcome.tallies)


def changed_settings(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """Describes each difference between two nested dictionaries of settings."""
    for key in sorted({*old, *new}):
        was, now = old.get(key), new.get(key)
        if isinstance(was, dict) and isinstance(now, dict):
            yield from changed_settings(was, now, f"{prefix}{key}.")
        elif was != now:
            yield f"{prefix}{key} was {was!r}, now {now!r}"
