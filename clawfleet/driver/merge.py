"""`clawfleet merge`: joins shards into one ordinary run.

The shards are only read, and the merged folder appears atomically.
"""

import logging
import os
from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from clawfleet.analysis.billing import unscored_journals
from clawfleet.analysis.results import check_rollout, gather_result, read_outcomes, write_summary
from clawfleet.driver.resume import changed_settings
from clawfleet.driver.status import find_runs
from clawfleet.engine.store import journal
from clawfleet.engine.store.manifest import RunManifest, Shard, read_manifest
from clawfleet.engine.store.rollout import rollout_path, write_rollout
from clawfleet.engine.store.sweep_order import read_sweep_order, write_sweep_order
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.tasks.humanclaw import set_differences
from clawfleet.engine.tasks.shards import recorded_shard, set_digest
from clawfleet.errors import InputError
from clawfleet.utils.files import atomic_dir, is_locked, sync_folder, write_synced
from clawfleet.utils.markup import printable, short_list
from clawfleet.utils.pool import WorkerPool
from clawfleet.utils.validation import user_path

_log = logging.getLogger(__name__)
_MISMATCH_WARNINGS = {
    "environment": "the shards ran on different processors or library versions, so motion may differ in its last bits",
    "price": "the shards had different prices; the bill is at that of the last launch",
}
_COPY_THREADS = 8  # they mostly wait for the disk to sync


class ShardRun(NamedTuple):
    output: Path
    manifest: RunManifest
    shard: Shard

    def __str__(self) -> str:
        return f"shard {self.shard.name} in {self.output}"


def merge_shards(folders: Sequence[Path], output: Path) -> None:
    """If the folders hold several runs each, as those of a sweep do, runs at the same relative path are merged."""
    folders, output = [*map(user_path, folders)], user_path(output)
    if os.path.lexists(output):
        raise InputError(f"output {output}: already exists; name a new folder")
    groups: dict[Path, list[ShardRun]] = {}
    for folder in folders:
        if output.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"output {output}: lies inside {folder}, which is to be merged; name another folder")
        for run in find_runs(folder):
            groups.setdefault(run.relative_to(folder), []).append(_read_shard_run(run))
    if Path() in groups and len(groups) > 1:
        raise InputError(f"run {groups[Path()][0].output}: is one run, but another folder holds several")
    manifests = {relative: merge_manifests(parts) for relative, parts in groups.items()}
    try:
        with atomic_dir(output) as draft:
            for relative, manifest in manifests.items():
                _write_run(draft / relative, manifest, groups[relative])
            if order := read_sweep_order(folders[0]):
                write_sweep_order(draft, (draft / run.relative_to(folders[0]) for run in order))
    except OSError as error:
        raise InputError(f"output {output}: {error}") from None
    sync_folder(output.parent)


def _read_shard_run(output: Path) -> ShardRun:
    if is_locked(output):
        raise InputError(f"run {output}: is live; wait for it to end")
    manifest = read_manifest(output)
    if not (shard := recorded_shard(manifest)):
        cause = "has been extended since it was a shard" if manifest.shard else "was not run with --shard"
        raise InputError(f"run {output}: {cause}")
    part = ShardRun(output, manifest, shard)
    if manifest.status != "complete":
        raise InputError(f"{part}: is unfinished ({printable(manifest.cause or 'killed')}); resume it first")
    return part


def merge_manifests(parts: Sequence[ShardRun]) -> RunManifest:
    """The `run.json` of the merged run. Raises unless the shards are all the parts of one run, each once."""
    _check_shards(parts)
    parts = sorted(parts, key=lambda part: part.shard.index)
    placed = [pair for part in parts for pair in zip(part.shard.places, part.manifest.episodes, strict=True)]
    episodes = [episode for _, episode in sorted(placed, key=lambda pair: pair[0])]
    if set_digest(episodes) != parts[0].shard.digest:
        raise InputError(
            f"{parts[0]}: with the other shards, its episodes are not the set that they were cut from; "
            "a run.json has been edited, or different versions of clawfleet cut them"
        )
    launches = [launch | {"shard": part.shard.name} for part in parts for launch in part.manifest.launches]
    for key, warning in _MISMATCH_WARNINGS.items():
        values = [launch.get(key) for part in parts for launch in part.manifest.launches[-1:]]
        if any(value != values[0] for value in values):
            _log.warning("%s", warning)
    differences = list(dict.fromkeys(each for part in parts for each in _differences(part.manifest, episodes)))
    return RunManifest(
        status="complete",
        settings=parts[0].manifest.settings,
        episodes=episodes,
        scene_set=parts[0].manifest.scene_set,
        differences=differences,
        comparable=not differences,
        launches=sorted(launches, key=lambda launch: str(launch.get("started"))),
    )


def _check_shards(parts: Sequence[ShardRun]) -> None:
    first, seen = parts[0], dict[int, ShardRun]()
    for part in parts:
        if changes := list(changed_settings(first.manifest.settings.model_dump(), part.manifest.settings.model_dump())):
            raise InputError(f"{part}: has other settings than {first}: {printable('; '.join(changes))}")
        if (weights := _served_weights(part)) and weights != (theirs := _served_weights(first) or weights):
            raise InputError(printable(f"{part}: was answered by other weights than {first}: {weights}, not {theirs}"))
        if part.shard.digest != first.shard.digest:
            raise InputError(f"{part}: was cut from other episodes than {first}, or from another order of them")
        if part.shard.count != first.shard.count:
            raise InputError(f"{part}: is one of {part.shard.count}, but {first} is one of {first.shard.count}")
        if (other := seen.setdefault(part.shard.index, part)) is not part:
            raise InputError(f"{part}: overlaps {other}; give each shard once")
    count = first.shard.count
    if missing := list(islice((f"{index}/{count}" for index in range(1, count + 1) if index not in seen), 10**4)):
        raise InputError(f"{first}: cannot be merged without {short_list(missing)}; give every shard")


def _served_weights(part: ShardRun) -> list[Any] | None:
    """The weights of the shard's latest server, if clawfleet ran it."""
    return next((each["server"].get("weights") for each in reversed(part.manifest.launches) if "server" in each), None)


def _differences(manifest: RunManifest, whole: list[Episode]) -> list[str]:
    """A shard's differences from the paper, with those caused by its episodes replaced by those of the whole set."""
    generated = manifest.settings.release is None
    own = set_differences(manifest.episodes, generated)
    rest = [difference for difference in manifest.differences if difference not in own]
    at = next((at for at, difference in enumerate(manifest.differences) if difference in own), len(rest))
    return [*rest[:at], *set_differences(whole, generated), *rest[at:]]


def _write_run(draft: Path, manifest: RunManifest, parts: list[ShardRun]) -> None:
    (draft / "journal").mkdir(parents=True)
    with WorkerPool(_COPY_THREADS, threads=True) as pool:
        for part in parts:
            list(pool.map(partial(_copy_episode, part, draft), part.manifest.episodes))
    sync_folder(draft / "journal")
    for part in parts:
        for path in unscored_journals(part.output):  # for the bill, and the count of fresh starts
            (copy := draft / path.relative_to(part.output)).parent.mkdir(exist_ok=True)
            write_synced(copy, path.read_bytes())
            sync_folder(copy.parent)
    result = gather_result(draft, manifest, read_outcomes(draft, manifest))
    manifest.simulated, manifest.health, manifest.motion = result.simulated, result.health, result.motion
    manifest.comparable = result.comparable
    write_summary(result)
    manifest.write(draft)


def _copy_episode(part: ShardRun, draft: Path, episode: Episode) -> None:
    """Copies the journal and the rollout's folder. A damaged folder is rebuilt from the journal."""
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
