"""Playing scripted replies through the release's agent or ours, and noting what each would send and do."""

import base64
import io
import json
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, cast

import PIL.Image

from clawfleet.engine.agent.decision import Stage
from clawfleet.engine.agent.planner import PlannerAgent
from clawfleet.engine.agent.wording import Wording
from clawfleet.engine.release.importer import PrivateCopy
from clawfleet.engine.vlm.messages import Image, Reply, Request
from clawfleet.engine.world.readings import View

Script = Sequence[Sequence[dict[str, Any] | str]]  # each step's replies in turn; its last answers any further call
Transcript = list[tuple[list[Any], str, Any]]  # each step's requests as chat messages, action name and condition

_GOAL = "Reach the {goal} é."
_FRAME = PIL.Image.new("RGB", (2, 2), "teal")
_BACK_FILLS = ("visual_state_description", "reasoning_and_reflection", "language_plan", "current_subgoal")


def play_theirs(code: PrivateCopy, script: Script, **options: Any) -> Transcript:
    planner = code.module("agent.planner")
    planner.VLM_RETRY_BACKOFF_SECONDS = [0.0] * len(planner.VLM_RETRY_BACKOFF_SECONDS)
    model = _ScriptedModel()
    agent = code.module("agent").PSVEgoAgent(model, **options)
    agent.reset(SimpleNamespace(instruction=_GOAL))
    history: list[dict[str, Any]] = []
    transcript = []
    for step, replies in enumerate(script):
        model.load(replies)
        result = agent.act(_FRAME, history, [])
        history.append(
            {key: result.raw_plan.get(key, "") for key in _BACK_FILLS}
            | {"step": step, "planner_skill": result.planner_skill, "verifier": result.verifier}
            | {
                "action": result.action.to_json(),
                "action_text": code.module("agent.skills").skill_to_text(result.action),
            }
        )
        transcript.append((model.requests, result.action.action_name, result.action.cond))
    return transcript


def play_ours(wording: Wording, script: Script, **options: Any) -> Transcript:
    model = _ScriptedModel()
    agent = PlannerAgent(model, _GOAL, backoff_s=0, wording=wording, **options)
    view = cast(View, SimpleNamespace(png=_png()))  # all that the planner reads
    transcript = []
    for replies in script:
        model.load(replies)
        # Nothing here suspends, so one send runs the step; the caller may already be inside an event loop.
        try:
            agent.decide(view).send(None)
        except StopIteration as done:
            transcript.append((model.requests, done.value.action.action_name, done.value.action.cond))
    return transcript


class _ScriptedModel:
    """Serves both agents."""

    def load(self, replies: Sequence[dict[str, Any] | str]) -> None:
        self._replies = replies
        self.requests: list[Any] = []

    def respond(self, messages: Any) -> str:
        reply = self._replies[min(len(self.requests), len(self._replies) - 1)]
        self.requests.append(messages)
        return reply if isinstance(reply, str) else json.dumps(reply)

    async def ask(self, stage: Stage, request: Request) -> Reply:
        text, image = cast(tuple[str, Image], request)
        url = f"data:image/png;base64,{base64.b64encode(image.png).decode()}"
        content = [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": url}}]
        return Reply(text=self.respond([{"role": "user", "content": content}]))

    async def pause(self, seconds: float) -> None:
        """A rehearsal never waits."""


def _png() -> bytes:
    buffer = io.BytesIO()
    _FRAME.save(buffer, format="PNG")
    return buffer.getvalue()
