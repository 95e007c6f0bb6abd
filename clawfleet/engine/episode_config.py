"""The settings of a HumanCLAW episode, and the agent that they describe."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from clawfleet.engine.agent.actions import DeclaredActions
from clawfleet.engine.agent.bare import BareAgent, bare_request
from clawfleet.engine.agent.baselines import OracleAgent, RandomAgent
from clawfleet.engine.agent.custom import CustomAgent, EpisodeBrief
from clawfleet.engine.agent.decision import EpisodeAgent, EpisodeModel
from clawfleet.engine.agent.kinds import kind_of
from clawfleet.engine.agent.loading import AgentSource
from clawfleet.engine.agent.parsers import ParserName
from clawfleet.engine.agent.planner import PlannerAgent, Variant
from clawfleet.engine.agent.prompts import (
    Wording,
    asks_to_sit,
    builtin_wording,
    goal_text,
)
from clawfleet.engine.agent.templates import Templates
from clawfleet.engine.agent.tool_agent import ToolAgent
from clawfleet.engine.agent.tools import ToolSession, first_message
from clawfleet.engine.metrics.config import ScoringConfig
from clawfleet.engine.release.prompts import ReleasePrompts
from clawfleet.engine.tasks.episode import CATEGORIES, SEAT_CATEGORIES, Episode
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.messages import Image, Request
from clawfleet.engine.world.camera import PAPER_CAMERA, CameraSettings


@dataclass(frozen=True, kw_only=True)
class EpisodeConfig:
    """The settings that all episodes of a run share."""

    agent: str
    custom: AgentSource | None  # the user's own agent, if there is one
    model: ModelConfig | None
    prompts: ReleasePrompts | None  # None selects the built-in wording
    templates: Templates | None  # these replace parts of the built-in wording
    instruction_version: str
    max_history: int  # from the profile
    variant: Variant
    seed: int
    max_steps: int
    metrics: bool
    scoring: ScoringConfig
    declared: DeclaredActions = ()  # the actions of skills beyond the paper's
    parser: ParserName | None = None  # how the planner's replies are read
    replay: dict[str, Any] | None = None  # the replay manifest's description of the world; None for Bullet
    observe: tuple[str, ...] = ()
    camera: CameraSettings = PAPER_CAMERA

    @property
    def views_needed(self) -> int:
        """How many of the latest ego images a decision can depend on."""
        return self.max_steps if self.custom or self.camera.depth else self.variant.images

    def goal(self, category: str) -> str:
        goal = self.prompts.goal(category) if self.prompts else goal_text(category, self.instruction_version)
        sit = category in SEAT_CATEGORIES and asks_to_sit(self.instruction_version)
        return self.templates.goal(category, sit, goal) if self.templates else goal

    def wording(self) -> Wording:
        mid_level_goal = self.variant.mid_level_goal
        if self.prompts:
            wording = self.prompts.wording(mid_level_goal)
        else:
            wording = builtin_wording(mid_level_goal, self.declared)
        return self.templates.wording(wording, mid_level_goal) if self.templates else wording

    def planner(self, model: EpisodeModel, category: str, split_prefix: bool) -> PlannerAgent:
        """With `split_prefix`, the fixed start of the prompt is sent as a separate text, which a provider can cache."""
        wording = self.wording()
        return PlannerAgent(
            model,
            self.goal(category),
            wording=wording,
            max_history=self.max_history,
            variant=self.variant,
            declared=self.declared,
            parser=self.parser or "release",
            prefix=wording.fixed_prefix() if split_prefix else "",
            backoff_s=self._backoff_s,
        )

    def make_agent(
        self,
        episode: Episode,
        model: EpisodeModel,
        split_prefix: bool = False,
        log: Callable[[str], None] = lambda text: None,
    ) -> EpisodeAgent:
        category = episode.object_category
        if self.custom:
            make_planner = partial(self._planner_for_custom_agent, category)
            return CustomAgent(self.custom, model, self.brief(episode), make_planner, log)
        if self.agent == "tools":
            limits = {"max_steps": self.max_steps, "max_images": self.variant.images}
            return ToolAgent(model, self.goal(category), **limits, declared=self.declared, backoff_s=self._backoff_s)
        if self.agent == "bare":
            return BareAgent(model, self.goal(category), self.declared, self._backoff_s)
        if self.model:
            return self.planner(model, category, split_prefix)
        if self.agent == "oracle":
            return OracleAgent(episode)
        return RandomAgent(self.seed, episode.key, self.declared)

    def brief(self, episode: Episode) -> EpisodeBrief:
        seed = random.Random(f"{self.seed}/{episode.key}").getrandbits(32)
        return EpisodeBrief(key=episode.key, goal=self.goal(episode.object_category), seed=seed, declared=self.declared)

    def first_request(self, number: int, image: Image) -> Request:
        """The agent's request at the start of an episode. `number` goes through the categories in turn."""
        category = CATEGORIES[number % len(CATEGORIES)]
        if kind_of(self.agent).conversation:
            return *ToolSession(self.declared).tools(), first_message(self.goal(category), self.max_steps), image
        if self.agent == "bare":
            return bare_request(self.goal(category), self.declared, image)
        return self.planner(cast(EpisodeModel, None), category, split_prefix=True).planner_request([image])

    def _planner_for_custom_agent(self, category: str, model: EpisodeModel, variant: Variant) -> PlannerAgent:
        """It has the parser and the skills that `--agent planner` would have with the same prompts."""
        if self.prompts:
            return replace(self, variant=variant, parser="release", declared=()).planner(model, category, True)
        return replace(self, variant=variant, parser="strict").planner(model, category, True)

    @property
    def _backoff_s(self) -> float:
        return self.model.attempt_backoff_s if self.model else 0
