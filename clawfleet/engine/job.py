"""The unit of work of a fleet: one episode of one run."""

from dataclasses import dataclass
from typing import Any

from clawfleet.engine.metrics.rules import Scoring
from clawfleet.engine.release.prompts import ReleasePrompts
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.vlm.config import ModelConfig


@dataclass(frozen=True, kw_only=True)
class Rules:
    """How every episode of a run is played."""

    run_id: int
    agent: str
    model: ModelConfig | None
    prompts: ReleasePrompts | None  # None is clawfleet's own wording
    instruction_version: str
    max_history: int
    seed: int
    max_steps: int
    metrics: bool
    scoring: Scoring


@dataclass(frozen=True, kw_only=True)
class Job:
    job_id: int
    rules: Rules
    episode: Episode
    replay: dict[str, Any] | None  # for the journal's first record
    journal: bytes  # the records so far; empty for a new episode


@dataclass(frozen=True)
class Failure:
    """Why a job was left unfinished."""

    cause: str
    fleet_lost: bool = False  # an actor died, so no further job should start
