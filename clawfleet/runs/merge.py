"""Joining shards into one ordinary run. They are only read, and it appears whole or not at all."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from clawfleet.analysis.results import check_rollout, gather_result, read_outcomes, write_summary
from clawfleet.engine.release.staging import staged
from clawfleet.engine.store import journal
from clawfleet.engine.store.files import sync_folder, write_synced
from clawfleet.engine.store.manifest import RunManifest
from clawfleet.engine.store.rollout import rollout_path, write_rollout
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.userfiles import user_path
from clawfleet.errors import InputError
from clawfleet.runs.reunion import Part, read_part, reunite
from clawfleet.runs.status import find_runs

_COPIERS = 8  # they mostly wait for the disk to sync


def merge_shards(folders: Sequence[Path], output: Path) -> None:
    """Folders of runs, as a sweep's are, are joined run by run."""
    folders, output = [*map(user_path, folders)], user_path(output)
    if os.path.lexists(output):
        raise InputError(f"output {output}: already exists; name a new folder")
    groups: dict[Path, list[Part]] = {}
    for folder in folders:
        if output.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"output {output}: lies inside {folder}, which is to be merged; name another folder")
        for run in find_runs(folder):
            groups.setdefault(run.relative_to(folder), []).append(read_part(run))
    if Path() in groups and len(groups) > 1:
        raise InputError(f"run {groups[Path()][0].output}: is one run, but another folder holds several")
    manifests = {place: reunite(parts) for place, parts in groups.items()}
    try:
        with staged(output) as draft:
            for place, manifest in manifests.items():
                _fill(draft / place, manifest, groups[place])
    except OSError as error:
        raise InputError(f"output {output}: {error}") from None
    sync_folder(output.parent)


def _fill(draft: Path, manifest: RunManifest, parts: list[Part]) -> None:
    (draft / "journal").mkdir(parents=True)
    with ThreadPoolExecutor(_COPIERS) as pool:
        for part in parts:
            list(pool.map(partial(_copy_episode, part, draft), part.manifest.episodes))
    sync_folder(draft / "journal")
    result = gather_result(draft, manifest, read_outcomes(draft, manifest))
    manifest.simulated, manifest.health, manifest.motion = result.simulated, result.health, result.motion
    manifest.comparable = result.comparable
    write_summary(result)
    manifest.write(draft)


def _copy_episode(part: Part, draft: Path, episode: Episode) -> None:
    source, folder = journal.journal_path(part.output, episode), rollout_path(part.output, episode)
    for path in filter(Path.is_file, [source, *folder.rglob("*")]):
        copy, times = draft / path.relative_to(part.output), path.stat()
        copy.parent.mkdir(parents=True, exist_ok=True)
        write_synced(copy, path.read_bytes())
        os.utime(copy, ns=(times.st_atime_ns, times.st_mtime_ns))
    outcome, damage = check_rollout(draft, part.manifest, episode)
    if damage and (log := journal.salvage(part.output, episode).log) and log.finished:
        write_rollout(draft, log)
    elif not outcome:
        raise InputError(f"{part}: has lost the files of {episode.key}; resume it first")
    sync_folder(rollout_path(draft, episode))
