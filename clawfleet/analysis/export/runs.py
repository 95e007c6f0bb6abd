"""A run as an export reads it: the columns that identify it, and its finished episodes' journals, one at a time."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from clawfleet.analysis.base import Json, manifest_verdict
from clawfleet.analysis.humanclaw import HUMANCLAW
from clawfleet.engine.agent.kinds import kind_of
from clawfleet.engine.metrics.score import score
from clawfleet.engine.records import EpisodeLog
from clawfleet.engine.store import journal
from clawfleet.engine.store.manifest import MANIFEST_FILE, RunManifest, Settings, read_manifest
from clawfleet.engine.tasks.episode import Episode
from clawfleet.errors import InputError

ColumnTypes = dict[str, type]  # by name: bool, int, float or str. Any value may also be None

RUN_COLUMNS: ColumnTypes = {"run": str, "model": str, "agent": str, "setting": str, "seed": int, "split": str}
EPISODE_COLUMNS: ColumnTypes = {
    "key": str,
    "scene": str,
    "episode_id": str,
    "category": str,
    "rollout": int,
    "simulated": bool,
    "success": bool,
}
# The optional settings that vary an agent. The others are fixed by the benchmark, or have columns of their own.
_VARIED = ("history", "verifier", "mid_level_goal", "observe", "camera_size", "camera_fov", "agent_args")


def run_columns(output: Path, settings: Settings) -> Json:
    return {
        "run": str(output),
        "model": settings.name,
        "agent": settings.agent,
        "setting": _setting_name(output, settings),
        "seed": settings.seed,
        "split": settings.split,
    }


def _setting_name(output: Path, settings: Settings) -> str | None:
    """A sweep's name for the run's setting. For any other HumanCLAW run, the settings that are not the defaults."""
    if (folder := output.resolve()).name == f"seed-{settings.seed}":
        return folder.parent.name
    if settings.task != "humanclaw":
        return None
    varied: dict[str, Any] = settings.model_dump(mode="json", include={*_VARIED}, exclude_defaults=True)
    if settings.images != (kind_of(settings.agent).images or 1):
        varied["images"] = settings.images
    prompts, digest = ((settings.prompts or {}).get(key, "") for key in ("name", "digest"))
    if prompts == "templates":
        varied["prompts"] = f"templates {digest[:8]}"
    elif prompts == ("release" if settings.generated else "builtin"):
        varied["prompts"] = prompts
    if settings.parser == ("strict" if prompts == "release" else "release"):
        varied["parser"] = settings.parser
    texts = (f"{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in varied.items())
    return ", ".join(texts) or "baseline"


def is_success(metrics: Json) -> bool:
    """Whether the task was done: InteractSR where sitting is asked for, and NavSR@20cm elsewhere."""
    return bool(HUMANCLAW.value(metrics, "overall_sr"))


def episode_columns(log: EpisodeLog) -> Json:
    """For a finished episode. Its success is unknown if the run had metrics off."""
    episode = log.start.episode
    return {
        "key": episode.key,
        "scene": episode.scene_id,
        "episode_id": episode.episode_id,
        "category": episode.object_category,
        "rollout": episode.rollout,
        "simulated": any(call.reply.simulated for call in log.calls),
        "success": is_success(score(log)) if log.start.metrics else None,
    }


def read_finished(output: Path, episode: Episode) -> EpisodeLog | None:
    """The episode's journal, or None if the episode is not finished. Damage is an `InputError`."""
    log, _, damage = journal.salvage(output, episode)
    if damage:
        raise InputError(f"journal {journal.journal_path(output, episode)}: {damage}")
    return log if log and log.finished else None


@dataclass(frozen=True)
class JournaledRun:
    """A HumanCLAW run that clawfleet wrote. Unlike a `RunResult`, it holds no scores, so it is small for any run."""

    output: Path
    manifest: RunManifest

    @classmethod
    def open(cls, output: Path) -> "JournaledRun":
        if not (output / MANIFEST_FILE).exists():
            raise InputError(
                f"run {output}: the release's output has no journals, so only its episodes can be exported"
            )
        manifest = read_manifest(output)
        if (task := manifest.settings.task) != "humanclaw":
            raise InputError(f"run {output}: its task, {task}, journals no steps, so only its episodes can be exported")
        return cls(output, manifest)

    @cached_property
    def columns(self) -> Json:
        return run_columns(self.output, self.manifest.settings)

    @cached_property
    def episodes(self) -> list[Episode]:
        """The planned episodes. If the run was stopped early, only those that it is scored on."""
        if not (verdict := manifest_verdict(self.output, self.manifest)):
            return self.manifest.episodes
        judged = set(verdict.judged)
        return [episode for episode in self.manifest.episodes if episode.key in judged]
