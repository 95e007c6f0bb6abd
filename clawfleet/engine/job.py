"""The unit of work of a fleet: one episode of one run."""

from dataclasses import dataclass

from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.vlm.config import ModelConfig


@dataclass(frozen=True, kw_only=True)
class Rules:
    """How every episode of a run is played."""

    run_id: int
    agent: str
    model: ModelConfig | None
    seed: int
    max_steps: int
    metrics: bool


@dataclass(frozen=True, kw_only=True)
class Job:
    job_id: int
    rules: Rules
    episode: Episode
    journal: bytes  # the records so far; empty for a new episode


@dataclass(frozen=True)
class Failure:
    """Why a job was left unfinished."""

    cause: str
    fleet_lost: bool = False  # an actor died, so no further job should start
