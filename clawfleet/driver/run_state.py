"""The progress of a live run: which episodes are done, which are left, and the manifest that records it."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from clawfleet.analysis.base import RunResult
from clawfleet.analysis.results import SUMMARY, check_rollout, gather_result, relative_damage
from clawfleet.driver.resume import has_calls, manifest_for
from clawfleet.engine.records import EpisodeLog
from clawfleet.engine.store import journal
from clawfleet.engine.store.manifest import MANIFEST_FILE, RunManifest
from clawfleet.engine.store.rollout import Damage, Outcome, rollout_path, set_aside
from clawfleet.engine.tasks.base import Task
from clawfleet.engine.tasks.episode import Episode
from clawfleet.utils.files import lock_folder, replace_json
from clawfleet.utils.markup import short_list

LOGS_FOLDER = "logs"
MAX_LOG_BYTES = 16 << 20
_log = logging.getLogger(__name__)


class RunState:
    """Reads the output folder when a launch begins, repairing what it can, and writes the manifest when it ends."""

    def __init__(self, task: Task, manifest: RunManifest) -> None:
        self.task = task
        self.manifest = manifest
        self.outcomes: dict[str, Outcome] = {}
        self.steps: dict[str, int] = {}  # journalled so far, for each unfinished episode
        self.causes: dict[str, str] = {}  # why an episode failed in this launch
        self.steps_made = 0  # in this launch
        self.settings_digest = manifest.settings.digest
        self._damage = Damage()  # damaged files that could not be repaired
        for episode in manifest.episodes:
            self._load_episode(episode)
        if lost := [path for path in self._damage if path.parent.name == "journal"]:
            names = short_list([str(path) for path in lost], 2)
            _log.warning("no journal: %s; the scores are kept. To run an episode again, delete its folder too", names)

    def _load_episode(self, episode: Episode) -> None:
        """Finds how far the episode has come, and rebuilds any lost or damaged file that its journal allows."""
        task, output, key = self.task, self.task.output, episode.key
        outcome, damage = check_rollout(output, self.manifest, episode)
        if outcome and task.is_done(episode, outcome) and not damage:
            self.outcomes[key] = outcome
            return
        log = self._recover_journal(episode)
        if log and log.finished:
            self.outcomes[key] = task.publish(episode, None)
        elif outcome and not task.is_answered(episode):
            self.outcomes[key] = outcome
            self._damage |= damage
            return
        else:
            self.steps[key] = len(log.steps) if log else self._steps_before_last_call(episode)
            if (folder := rollout_path(output, episode)).exists() and not task.is_answered(episode):
                set_aside(output, folder)  # its other files would be mixed with those of the new attempt
            damage.pop(folder, None)  # the episode may be new to the run
        for path, cause in damage.items():
            _log.warning("%s: %s; it is written again", path, cause)

    def _steps_before_last_call(self, episode: Episode) -> int:
        """The number of steps that are known to be finished, for a journal that holds only calls."""
        calls = journal.read_calls(journal.journal_path(self.task.output, episode))
        return calls[-1].step if calls else 0

    def _recover_journal(self, episode: Episode) -> EpisodeLog | None:
        """Cuts the journal back to its intact records, so that it can be appended to, and returns them."""
        output = self.task.output
        path, (log, end, cause) = journal.journal_path(output, episode), journal.salvage(output, episode)
        if cause:
            place = set_aside(output, path, keep_bytes=end)
            _log.warning("journal %s: %s; it is kept as %s, and its intact records are used", path, cause, place)
        elif path.exists():
            os.truncate(path, end)
        return log

    @property
    def location(self) -> Path:
        """The output folder, under its new name if it has been renamed."""
        output, held = self.task.output, self.task.folder
        return output if output.exists() and held.exists() and output.samefile(held) else held.resolve()

    @property
    def pending(self) -> list[Episode]:
        return [episode for episode in self.task.episodes if episode.key in self.steps]

    def begin(self, launch: dict[str, Any]) -> None:
        """Records the start of a launch in the manifest."""
        self.manifest.launches.append(launch)
        if self.steps:
            self.manifest.status, self.manifest.cause = "running", None
            self.manifest.unfinished = dict.fromkeys(self.steps, "not finished")
            (self.task.folder / SUMMARY).unlink(missing_ok=True)
        self.manifest.write(self.task.folder)
        (self.task.folder / "journal").mkdir(exist_ok=True)

    def start_afresh(self, episode: Episode) -> None:
        """Gives up an unfinished episode's steps. Its journal is kept apart, for the bill and the count of tries."""
        journal.abandon(self.task.folder, episode)
        self.steps[episode.key] = 0

    def log(self, name: str, text: str) -> None:
        """Appends to a log, up to a limit. No score depends on a log, so a failure to write is ignored."""
        path = self.task.folder / LOGS_FOLDER / f"{name}.log"
        with suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                file.write(text.encode(errors="backslashreplace")[: max(0, MAX_LOG_BYTES - file.tell())])

    def drifted(self, key: str, metres: float) -> None:
        """Records a replay's drift. It is written at once, since the episode may finish and the launch be killed."""
        self.manifest.launches[-1].setdefault("drift_m", {})[key] = metres
        self._write_manifest()

    def other_weights(self, served: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
        """Returns the weights behind the run's answers so far if they differ from `served`, else records `served`."""
        if (earlier := self.earlier("served_weights")) and any(each not in earlier for each in served):
            return earlier
        self.record("served_weights", served)
        return None

    def earlier(self, field: str) -> Any:
        """A field of the latest launch that has it. None if the run has no answers yet, since then nothing binds it."""
        found = next((each[field] for each in reversed(self.manifest.launches) if field in each), None)
        has_answers = any(self.steps.values()) or self.outcomes
        return found if found and (has_answers or has_calls(self.task.output, self.manifest)) else None

    def record(self, field: str, value: Any) -> None:
        """Adds a field to this launch's entry, and writes it at once, since the launch may be killed."""
        self.manifest.launches[-1][field] = value
        self._write_manifest()

    def _write_manifest(self) -> None:
        with suppress(OSError):  # a full disk is reported when the next record is written
            self.manifest.write(self.task.folder)

    def close(self, cause: str | None, interrupted: bool) -> RunResult:
        """Records how the launch ended, and writes the summary if the run is complete."""
        manifest = self.manifest
        manifest.unfinished = {key: self.causes.get(key) or cause or "not finished" for key in self.steps}
        if not self.steps:
            manifest.status, manifest.cause = "complete", None
        else:
            manifest.status = "interrupted" if interrupted else "incomplete"
            manifest.cause = cause or next(iter(manifest.unfinished.values()))
        result = gather_result(self.location, manifest, self.outcomes, relative_damage(self.task.output, self._damage))
        manifest.simulated, manifest.health, manifest.motion = result.simulated, result.health, result.motion
        manifest.comparable = result.comparable
        try:
            if result.complete and result.summary:
                replace_json(self.task.folder / SUMMARY, result.summary)
            manifest.write(self.task.folder)
        except OSError:
            if result.complete:  # otherwise the result already has a cause, most likely this same full disk
                raise
        return result


@contextmanager
def open_run_state(task: Task) -> Iterator[RunState]:
    """Locks the task's output folder for as long as the context lasts, and yields its state."""
    with lock_folder(task.output, "another run is writing there") as held:
        manifest = manifest_for(task)
        if not manifest.launches and (path := task.output / MANIFEST_FILE).exists():  # it was rebuilt
            _log.warning("%s is damaged; it is kept as %s, and written again", path, set_aside(task.output, path))
        task.held_folder = held
        try:
            yield RunState(task, manifest)
        finally:
            task.held_folder = None
