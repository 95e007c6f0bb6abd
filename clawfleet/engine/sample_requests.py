"""Requests like those of each built-in agent, made with no world or model, to test an endpoint and estimate cost."""

import json
from collections.abc import Iterator
from functools import cache, cached_property
from typing import cast

import numpy as np

from clawfleet.engine.agent.actions import side_step, walk
from clawfleet.engine.agent.decision import EpisodeModel
from clawfleet.engine.agent.planner import PlannerAgent
from clawfleet.engine.agent.prompts import (
    IMAGES_NOTE,
    MID_LEVEL_PATTERN,
)
from clawfleet.engine.agent.tool_agent import Conversation
from clawfleet.engine.agent.tools import ToolSession
from clawfleet.engine.episode_config import EpisodeConfig
from clawfleet.engine.tasks.base import RequestProfile
from clawfleet.engine.tasks.episode import CATEGORIES
from clawfleet.engine.vlm.messages import AssistantTurn, Image, Reply, Request, Tool, ToolCall, ToolResult, prompt_of
from clawfleet.engine.world.camera import encode_png
from clawfleet.errors import InputError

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
    """The planner's and the verifier's requests."""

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
        request = self._agent(step, longest=True).planner_request(self._images(step))
        return *request, *_depth_maps(self._config, self._size)

    def profile(self) -> RequestProfile:
        config, steps = self._config, np.arange(self._config.max_steps)
        knots = np.unique(np.geomspace(1, config.max_steps, 40).round().astype(int)) - 1
        return RequestProfile(
            chars=np.interp(steps, knots, [len(prompt_of(self.planner(int(step)))) for step in knots]),
            images=np.minimum(steps + 1, config.variant.images) + config.camera.depth,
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


class BareSamples:
    """The bare agent's request, which has the same size at every step."""

    def __init__(self, config: EpisodeConfig, size: tuple[int, int]) -> None:
        self._steps = config.max_steps
        self._images = 1 + config.camera.depth
        self.largest = *config.first_request(0, _image(0, size)), *_depth_maps(config, size)

    def profile(self) -> RequestProfile:
        chars, prefix_chars = len(prompt_of(self.largest)), len(prompt_of(self.largest[:1]))
        images = np.full(self._steps, self._images)
        return RequestProfile(np.full(self._steps, chars), images, prefix_chars, mid_level_goal=False)


class ToolSamples:
    """The tools agent's conversation, if every call is a walk."""

    def __init__(self, config: EpisodeConfig, size: tuple[int, int]) -> None:
        self._config, self._size = config, size

    @cached_property
    def largest(self) -> Request:
        """As much text and as many images as the last step may have, but in one message.

        Made-up turns cannot be sent, since a provider checks their signatures.
        """
        *_, last = self._requests()
        tools = [part for part in last if isinstance(part, Tool)]
        images = (_image(number, self._size) for number in range(int(self.profile().images.max())))
        return *tools, prompt_of(last[len(tools) :]), *images

    def profile(self) -> RequestProfile:
        sizes = [(len(prompt_of(each)), sum(isinstance(part, Image) for part in each)) for each in self._requests()]
        chars, images = np.transpose(sizes)
        return RequestProfile(chars, images)

    def _requests(self) -> Iterator[Request]:
        config, session, image = self._config, ToolSession(), Image(b"")
        conversation = Conversation(config.first_request(0, image)[:-1], config.variant.images)
        for step in range(config.max_steps):
            conversation.add_observation([image] * (1 + config.camera.depth))
            yield conversation.request()
            ids = {"request_id": f"step-{step}", "observation_id": step}
            arguments = ids | {"action_name": walk().action_name, "visible_state": _PROSE[: _TYPICAL["visible_state"]]}
            call = ToolCall(id="", name="walk_forward", arguments=json.dumps(arguments))
            conversation.add(AssistantTurn(Reply(text="", tool_calls=[call])))
            conversation.add(ToolResult(call, session.call(call).result))


def _depth_maps(config: EpisodeConfig, size: tuple[int, int]) -> list[Image]:
    """An image that stands in for the depth map, if the run observes one."""
    return [_image(config.variant.images, size)] * config.camera.depth


@cache
def _image(number: int, size: tuple[int, int]) -> Image:
    """Noisy patches of colour. No two images are alike, so a server cannot reuse one's encoding for another."""
    rng = np.random.default_rng(number)
    rows, columns = (np.arange(length) * 8 // length for length in size)
    patches = rng.integers(40, 200, (8, 8, 3))[rows][:, columns]
    return Image(encode_png((patches + rng.integers(0, _GRAIN, (*size, 3))).astype(np.uint8)))
