"""A run's output folder while the run is live: what is done, and what is left."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from clawfleet.analysis.markup import some
from clawfleet.analysis.results import SUMMARY, RunResult, check_rollout, gather_result, within
from clawfleet.engine.records import Log
from clawfleet.engine.store import journal
from clawfleet.engine.store.files import replace_json, set_aside
from clawfleet.engine.store.locking import locked
from clawfleet.engine.store.manifest import NAME, RunManifest
from clawfleet.engine.store.rollout import Damage, Outcome, rollout_path, write_rollout
from clawfleet.engine.tasks.episode import Episode
from clawfleet.runs.plan import Plan
from clawfleet.runs.resuming import has_calls, manifest_for

_log = logging.getLogger(__name__)


class Ledger:
    def __init__(self, plan: Plan, manifest: RunManifest) -> None:
        self.plan = plan
        self.manifest = manifest
        self.outcomes: dict[str, Outcome] = {}
        self.steps: dict[str, int] = {}  # journalled so far, for each unfinished episode
        self.causes: dict[str, str] = {}
        self.steps_made = 0  # in this launch
        self.settings_digest = manifest.settings.digest
        self._damage = Damage()  # that could not be repaired
        for episode in manifest.episodes:
            self._take_up(episode)
        if lost := [path for path in self._damage if path.parent.name == "journal"]:
            names = some([str(path) for path in lost], 2)
            _log.warning("no journal: %s; the scores are kept. To play an episode afresh, delete its folder too", names)

    def _take_up(self, episode: Episode) -> None:
        """Finds how far the episode has come, and rebuilds what it can of any lost or damaged file."""
        plan, output, key = self.plan, self.plan.output, episode.key
        outcome, damage = check_rollout(output, self.manifest, episode)
        if outcome and plan.is_done(episode, outcome) and not damage:
            self.outcomes[key] = outcome
            return
        log = self._recover_journal(episode)
        if log and log.finished:
            self.outcomes[key] = write_rollout(output, log)
        elif outcome and not plan.is_answered(episode):
            self.outcomes[key] = outcome
            self._damage |= damage
            return
        else:
            self.steps[key] = len(log.steps) if log else 0
            if (folder := rollout_path(output, episode)).exists() and not plan.is_answered(episode):
                set_aside(output, folder)  # its other files would be mixed with those of the new play
            damage.pop(folder, None)  # the episode may be new to the run
        for path, cause in damage.items():
            _log.warning("%s: %s; it is written again", path, cause)

    def _recover_journal(self, episode: Episode) -> Log | None:
        """Leaves only its sound records, so that it can be appended to."""
        output = self.plan.output
        path, (log, end, cause) = journal.journal_path(output, episode), journal.salvage(output, episode)
        if cause:
            place = set_aside(output, path, keep_bytes=end)
            _log.warning("journal %s: %s; it is kept as %s, and its sound records are used", path, cause, place)
        elif path.exists():
            os.truncate(path, end)
        return log

    @property
    def location(self) -> Path:
        """The output folder, under its new name if it has been renamed."""
        output, held = self.plan.output, self.plan.folder
        return output if output.exists() and held.exists() and output.samefile(held) else held.resolve()

    @property
    def pending(self) -> list[Episode]:
        return [episode for episode in self.plan.episodes if episode.key in self.steps]

    def begin(self, launch: dict[str, Any]) -> None:
        self.manifest.launches.append(launch)
        if self.steps:
            self.manifest.status, self.manifest.cause = "running", None
            self.manifest.unfinished = dict.fromkeys(self.steps, "not finished")
            (self.plan.folder / SUMMARY).unlink(missing_ok=True)
        self.manifest.write(self.plan.folder)
        (self.plan.folder / "journal").mkdir(exist_ok=True)

    def drifted(self, key: str, metres: float) -> None:
        """Written at once: the episode may finish, and this launch then be killed."""
        self.manifest.launches[-1].setdefault("drift_m", {})[key] = metres
        self._write_manifest()

    def other_weights(self, served: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
        """Those that gave the run's answers so far, if they are not `served`. Otherwise it records `served`."""
        launches = self.manifest.launches
        earlier = next((each["served_weights"] for each in reversed(launches) if "served_weights" in each), served)
        has_answers = any(self.steps.values()) or self.outcomes or has_calls(self.plan.output, self.manifest)
        if has_answers and any(each not in earlier for each in served):
            return earlier
        launches[-1]["served_weights"] = served
        self._write_manifest()
        return None

    def _write_manifest(self) -> None:
        with suppress(OSError):  # a full disk shows at the next record
            self.manifest.write(self.plan.folder)

    def close(self, cause: str | None, interrupted: bool) -> RunResult:
        manifest = self.manifest
        manifest.unfinished = {key: self.causes.get(key) or cause or "not finished" for key in self.steps}
        if not self.steps:
            manifest.status, manifest.cause = "complete", None
        else:
            manifest.status = "interrupted" if interrupted else "incomplete"
            manifest.cause = cause or next(iter(manifest.unfinished.values()))
        result = gather_result(self.location, manifest, self.outcomes, within(self.plan.output, self._damage))
        manifest.simulated, manifest.health, manifest.motion = result.simulated, result.health, result.motion
        manifest.comparable = result.comparable
        try:
            if result.complete and result.summary:
                replace_json(self.plan.folder / SUMMARY, result.summary)
            manifest.write(self.plan.folder)
        except OSError:
            if result.complete:  # otherwise the result already has a cause, most likely this same full disk
                raise
        return result


@contextmanager
def open_ledger(plan: Plan) -> Iterator[Ledger]:
    with locked(plan.output, "another run is writing there") as held:
        manifest = manifest_for(plan)
        if not manifest.launches and (path := plan.output / NAME).exists():  # it is a new one
            _log.warning("%s is damaged; it is kept as %s, and written again", path, set_aside(plan.output, path))
        plan.held = held
        try:
            yield Ledger(plan, manifest)
        finally:
            plan.held = None
