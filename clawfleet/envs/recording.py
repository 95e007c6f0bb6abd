"""Keeps an environment's finished episodes in an output folder, which then reads like that of a run."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timezone
from threading import Lock
from typing import Any

from clawfleet.analysis.results import SUMMARY, load_run, write_summary
from clawfleet.driver.resume import changed_settings
from clawfleet.engine.records import EpisodeLog
from clawfleet.engine.store import journal
from clawfleet.engine.store.manifest import MANIFEST_FILE, RunManifest, read_manifest
from clawfleet.engine.store.rollout import write_rollout
from clawfleet.envs.task import EnvTask
from clawfleet.errors import InputError
from clawfleet.utils.files import lock_folder, write_synced
from clawfleet.utils.machine import environment

_WRITING_SHARE = 0.01  # `run.json` lists every episode, so the longer it grows, the less often it is written


class EpisodeRecorder:
    """Stores each episode once it has ended. One that is played again becomes that episode's next rollout."""

    def __init__(self, task: EnvTask, manifest: RunManifest) -> None:
        self._task, self._manifest, self._lock = task, manifest, Lock()
        self._adopt_unlisted_journals()
        self._rollouts: Counter[str] = Counter()  # the next rollout's number, by the episode's folder
        for episode in manifest.episodes:
            self._rollouts[episode.folder] = max(self._rollouts[episode.folder], episode.rollout + 1)
        started = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self.launch: dict[str, Any] = {"started": started, "environment": environment(), "serial": task.config.serial}
        self.launch |= {"steps": 0, "episodes": 0, "episodes_abandoned": 0}
        manifest.launches.append(self.launch)
        manifest.status = "running"
        (task.folder / SUMMARY).unlink(missing_ok=True)
        (task.folder / "journal").mkdir(exist_ok=True)
        self._write_manifest()

    def add(self, log: EpisodeLog, records: Sequence[bytes]) -> None:
        """`records` are the journal that `log` was decoded from. Thread-safe."""
        folder, episode = self._task.folder, log.start.episode
        with self._lock:
            episode = replace(episode, rollout=self._rollouts[episode.folder])
            self._rollouts[episode.folder] += 1
        start = replace(log.start, episode=episode, settings_digest=self._manifest.settings.digest)
        write_synced(journal.journal_path(folder, episode), b"".join([journal.encode(start), *records[1:]]))
        write_rollout(folder, replace(log, start=start))
        with self._lock:
            self._manifest.episodes.append(episode)
            self.launch["episodes"] += 1
            self.launch["steps"] += len(log.steps)
            if time.monotonic() >= self._due:
                self._write_manifest()

    def close(self) -> None:
        with self._lock:
            self._manifest.status = "complete"
            self._write_manifest()
            result = load_run(self._task.folder)
            self._manifest.health, self._manifest.motion = result.health, result.motion
            self._write_manifest()
            write_summary(result)

    def _adopt_unlisted_journals(self) -> None:
        """A process that was killed may have stored episodes after it last wrote `run.json`."""
        folder = self._task.folder
        listed = {journal.journal_path(folder, episode) for episode in self._manifest.episodes}
        for path in sorted(set(folder.glob("journal/*.jsonl.gz")) - listed):
            if (log := journal.read(path)[0]) and log.finished:
                write_rollout(folder, log)
                self._manifest.episodes.append(log.start.episode)

    def _write_manifest(self) -> None:
        began, manifest = time.monotonic(), self._manifest
        manifest.differences = self._task.differences(manifest.episodes)
        if abandoned := sum(launch.get("episodes_abandoned", 0) for launch in manifest.launches):
            manifest.differences.append(f"episodes that were begun and not ended are left out ({abandoned:,})")
        manifest.write(self._task.folder)
        self._due = began + (time.monotonic() - began) / _WRITING_SHARE


@contextmanager
def open_recorder(task: EnvTask) -> Iterator[EpisodeRecorder]:
    """Locks the task's output folder for as long as the context lasts."""
    with lock_folder(task.output, "another run or environment is writing there") as held:
        manifest = _manifest_for(task)
        task.held_folder = held
        try:
            recorder = EpisodeRecorder(task, manifest)
            try:
                yield recorder
            finally:
                recorder.close()
        finally:
            task.held_folder = None


def _manifest_for(task: EnvTask) -> RunManifest:
    output, new = task.output, task.manifest([])
    if not (output / MANIFEST_FILE).exists():
        if any(output.glob("journal/*")) or any(output.glob("*/rollout_*")):
            raise InputError(f"output {output}: holds episodes but no {MANIFEST_FILE}; choose another folder")
        return new
    if not task.config.extend:
        raise InputError(f"output {output}: already holds a run; give extend=True to add to it, or choose another")
    stored = read_manifest(output)
    if changes := [*changed_settings(stored.settings.model_dump(), new.settings.model_dump())]:
        raise InputError(f"output {output}: cannot add episodes with other settings: {'; '.join(changes)}")
    return stored
