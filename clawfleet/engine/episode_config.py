"""The settings of a HumanCLAW episode, the agent that they describe, and samples of that agent's requests."""

import random
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, cast

import numpy as np

from clawfleet.engine.agent.actions import DeclaredActions, side_step, walk
from clawfleet.engine.agent.baselines import OracleAgent, RandomAgent
from clawfleet.engine.agent.custom import AgentSource, CustomAgent
from clawfleet.engine.agent.decision import EpisodeAgent, EpisodeModel
from clawfleet.engine.agent.parsers import ParserName
from clawfleet.engine.agent.planner import PlannerAgent, Variant
from clawfleet.engine.agent.prompts import (
    IMAGES_NOTE,
    MID_LEVEL_PATTERN,
    Wording,
    asks_to_sit,
    builtin_wording,
    goal_text,
)
from clawfleet.engine.agent.templates import Templates
from clawfleet.engine.metrics.config import ScoringConfig
from clawfleet.engine.release.prompts import ReleasePrompts
from clawfleet.engine.tasks.base import RequestProfile
from clawfleet.engine.tasks.episode import CATEGORIES, SEAT_CATEGORIES, Episode
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.messages import Image, Request, prompt_of
from clawfleet.engine.world.camera import encode_png
from clawfleet.errors import InputError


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

    @property
    def views_needed(self) -> int:
        """How many of the latest ego images a decision can depend on."""
        return self.max_steps if self.custom else self.variant.images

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
            backoff_s=self.model.attempt_backoff_s if self.model else 0,
        )

    def make_agent(self, episode: Episode, model: EpisodeModel, split_prefix: bool = False) -> EpisodeAgent:
        category = episode.object_category
        if self.custom:
            seed = random.Random(f"{self.seed}/{episode.key}").getrandbits(32)
            return CustomAgent(self.custom, model, self.goal(category), seed, self.declared)
        if self.model:
            return self.planner(model, category, split_prefix)
        if self.agent == "oracle":
            return OracleAgent(episode)
        return RandomAgent(self.seed, episode.key, self.declared)

    def first_request(self, number: int, image: Image) -> Request:
        """The planner's request at the start of an episode. `number` goes through the categories in turn."""
        planner = self.planner(cast(EpisodeModel, None), CATEGORIES[number % len(CATEGORIES)], split_prefix=True)
        return planner.planner_request([image])


# Realistic prose, because filler text would give a very different number of tokens.
_PROSE = (
    "A low wooden table stands about 1.4 meters ahead, slightly to the left, and a doorway opens behind it on the "
    "right. The floor between them is clear, so the next move should line the body up with that opening without "
    "touching the furniture, and then carry on into the room beyond. "
)
# Lengths in characters. Models usually fill a history row's fields to their limits, except the goal.
_TYPICAL = {"visible_state": 220, "mid_level_progress_analysis": 220, "mid_level_goal": 80}
_LONGEST = dict.fromkeys((*_TYPICAL, "action_name"), len(_PROSE))
_REJECTED_EVERY = 10  # steps
_GRAIN = 3  # grey levels of noise, which give a PNG the size of a furnished room's: about 0.25 MB


class SampleRequests:
    """Planner-like requests, made with no world or model, for testing an endpoint and estimating cost."""

    def __init__(self, config: EpisodeConfig, size: tuple[int, int]) -> None:
        self._config = config
        self._size = size

    def planner(self, step: int) -> Request:
        """A typical request at that step, counted from 0."""
        return self._agent(step).planner_request(self._images(step))

    @cached_property
    def verifier(self) -> Request | None:
        """The commonest verifier request, which reviews a walk, with all its images. None without a verifier."""
        if not self._config.variant.verifier:
            return None
        return self._agent(0).verifier_request("walk", walk("normal"), {}, self._images(self._config.max_steps - 1))

    @cached_property
    def largest(self) -> Request:
        """The last step's request, after replies that filled every field of every history row."""
        step = self._config.max_steps - 1
        return self._agent(step, longest=True).planner_request(self._images(step))

    def profile(self) -> RequestProfile:
        config, steps = self._config, np.arange(self._config.max_steps)
        knots = np.unique(np.geomspace(1, config.max_steps, 40).round().astype(int)) - 1
        return RequestProfile(
            chars=np.interp(steps, knots, [len(prompt_of(self.planner(int(step)))) for step in knots]),
            images=np.minimum(steps + 1, config.variant.images),
            verifier_chars=len(prompt_of(self.verifier or ())),
            prefix_chars=len(config.wording().fixed_prefix()),
            mid_level_goal=config.variant.mid_level_goal,
        )

    def check(self) -> None:
        """Raises `InputError` if the wording fails on a likely input, or does not follow the settings."""
        config, frames = self._config, [Image(b"")] * 2
        config.wording().parts()
        planned = prompt_of(self._agent(_REJECTED_EVERY).planner_request(frames))
        reviewed = prompt_of(self._agent(0).verifier_request("walk", walk(), {}, frames))
        if not config.variant.mid_level_goal and (left := MID_LEVEL_PATTERN.search(planned)):
            raise InputError(
                f"--no-mid-level-goal: planner.jinja still says {left[0]!r}; put that in {{% if mid_level_goal %}}"
            )
        note = IMAGES_NOTE.format(count=len(frames))
        if config.prompts and config.variant.images > 1 and not (note in planned and note in reviewed):
            raise InputError("--images: the release's prompts no longer show their input, so cannot explain the images")

    def _agent(self, step: int, longest: bool = False) -> PlannerAgent:
        config = self._config
        category = max(CATEGORIES, key=lambda category: len(config.goal(category)))
        agent = config.planner(cast(EpisodeModel, None), category, split_prefix=True)  # only its prompts are used
        plan = {field: _PROSE[:size] for field, size in (_LONGEST if longest else _TYPICAL).items()}
        plan["low_level_action_reasoning"] = _PROSE
        for number in range(1, step + 1):
            if longest or number % _REJECTED_EVERY == 0:
                agent.history.add(plan, {"verdict": "replace", "reason": _PROSE}, walk("normal"), side_step(0.25))
            else:
                agent.history.add(plan, {}, walk("normal"), walk("normal"))
        return agent

    def _images(self, step: int) -> list[Image]:
        return [_image(number, self._size) for number in range(min(step + 1, self._config.variant.images))]


@cache
def _image(number: int, size: tuple[int, int]) -> Image:
    """Noisy patches of colour. No two images are alike, so a server cannot reuse one's encoding for another."""
    rng = np.random.default_rng(number)
    rows, columns = (np.arange(length) * 8 // length for length in size)
    patches = rng.integers(40, 200, (8, 8, 3))[rows][:, columns]
    return Image(encode_png((patches + rng.integers(0, _GRAIN, (*size, 3))).astype(np.uint8)))
