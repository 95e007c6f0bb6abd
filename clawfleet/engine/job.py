"""The unit of work of a fleet: one episode of one run."""

from dataclasses import dataclass
from typing import Any

from clawfleet.engine.agent.decision import Model
from clawfleet.engine.agent.declared import Declared
from clawfleet.engine.agent.parsers import ParserName
from clawfleet.engine.agent.planner import PlannerAgent
from clawfleet.engine.agent.prompts import asks_to_sit, goal_text, own_wording
from clawfleet.engine.agent.source import AgentSource
from clawfleet.engine.agent.templates import Templates
from clawfleet.engine.agent.variant import Variant
from clawfleet.engine.agent.wording import Wording
from clawfleet.engine.metrics.rules import Scoring
from clawfleet.engine.release.prompts import ReleasePrompts
from clawfleet.engine.tasks.episode import SEATS, Episode
from clawfleet.engine.vlm.config import ModelConfig


@dataclass(frozen=True, kw_only=True)
class Rules:
    """How every episode of a run is played."""

    run_id: int
    agent: str
    custom: AgentSource | None  # where the agent is the user's own
    model: ModelConfig | None
    prompts: ReleasePrompts | None  # None is clawfleet's own wording
    templates: Templates | None  # laid over clawfleet's own wording
    instruction_version: str
    max_history: int  # the profile's
    variant: Variant
    seed: int
    max_steps: int
    metrics: bool
    scoring: Scoring
    thumbnails: bool = True  # whether the journal keeps them
    declared: Declared = ()  # the actions on offer beyond the paper's
    parser: ParserName | None = None  # the planner's
    caching: bool = False  # whether the run has a response cache

    @property
    def views_needed(self) -> int:
        """How many of the latest ego images a decision can depend on."""
        return self.max_steps if self.custom else self.variant.images

    def goal(self, category: str) -> str:
        goal = self.prompts.goal(category) if self.prompts else goal_text(category, self.instruction_version)
        sit = category in SEATS and asks_to_sit(self.instruction_version)
        return self.templates.goal(category, sit, goal) if self.templates else goal

    def wording(self) -> Wording:
        mid_level_goal = self.variant.mid_level_goal
        wording = self.prompts.wording(mid_level_goal) if self.prompts else own_wording(mid_level_goal, self.declared)
        return self.templates.wording(wording, mid_level_goal) if self.templates else wording

    def planner(self, model: Model, category: str, split: bool) -> PlannerAgent:
        """With `split`, the part of its prompt that never changes is a text of its own."""
        wording = self.wording()
        return PlannerAgent(
            model,
            self.goal(category),
            wording=wording,
            max_history=self.max_history,
            variant=self.variant,
            declared=self.declared,
            parser=self.parser or "release",
            prefix=wording.fixed_prefix() if split else "",
            backoff_s=self.model.attempt_backoff_s if self.model else 0,
        )


@dataclass(frozen=True, kw_only=True)
class Job:
    job_id: int
    rules: Rules
    episode: Episode
    replay: dict[str, Any] | None  # for the journal's first record
    journal: bytes  # the records so far; empty for a new episode
    settings_digest: str | None = None  # of the run's, for the journal


@dataclass(frozen=True)
class Failure:
    """Why a job was left unfinished."""

    cause: str
    lost: str | None = None  # the role of an actor that died: the job can go on from its journal
