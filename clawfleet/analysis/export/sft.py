"""Rows for supervised fine-tuning, in TRL's conversational format: `prompt`, `completion` and `images`.

A built-in agent's requests are rebuilt by running it again on the journal's replies and the redrawn views. Any other
agent's decisions are written as the replies that would make `--agent bare` decide the same. No code, template or key of
the user's is read, and no model is asked.
"""

import asyncio
import hashlib
import json
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from clawfleet.analysis.base import Json
from clawfleet.analysis.export.rows import typed
from clawfleet.analysis.export.runs import EPISODE_COLUMNS, RUN_COLUMNS, ColumnTypes, episode_columns, read_finished
from clawfleet.analysis.export.views import ReplayMismatch, has_digests, redraw_views
from clawfleet.analysis.replay import WorldLoader
from clawfleet.engine.agent.actions import FIRST_DECLARED_ID, DeclaredAction, DeclaredActions, field_text
from clawfleet.engine.agent.bare import BareAgent
from clawfleet.engine.agent.decision import Decision, EpisodeAgent, RequestStage
from clawfleet.engine.agent.planner import PlannerAgent, Variant
from clawfleet.engine.agent.prompts import goal_text
from clawfleet.engine.agent.tool_agent import ToolAgent
from clawfleet.engine.motion.manifest import MAX_SKILLS
from clawfleet.engine.motion.skills import parse_declaration
from clawfleet.engine.records import Call, EpisodeLog, Step
from clawfleet.engine.store.manifest import MANIFEST_FILE, Settings
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.tasks.split import TRAINING_SPLIT
from clawfleet.engine.vlm.messages import (
    AssistantTurn,
    Image,
    Reply,
    Request,
    is_conversation,
    join_texts,
    parse_arguments,
    prompt_of,
)
from clawfleet.engine.vlm.providers.wire import tool_rounds, tools_of
from clawfleet.engine.world.interface import View
from clawfleet.errors import InputError
from clawfleet.utils.validation import JsonFields

SFT_COLUMNS: ColumnTypes = {
    **RUN_COLUMNS,
    **EPISODE_COLUMNS,
    "test_split": bool,
    "images_verified": bool,
    "step": int,
    "prompt_format": str,
    "stage": str,
    "overridden": bool,
    "action": str,
}
_REPLAYED_AGENTS = ("planner", "tools", "bare")
_UNNUMBERED_SKILLS = ("walk_forward", "stand", "turn", "step_climb_up")  # their ids, 0 to 3, are not in an `Action`


def is_test_split(settings: Settings) -> bool:
    """Scores are reported on `builtin` and on the release's validation split, which is the only one that it ships."""
    return settings.split not in (TRAINING_SPLIT, "train")


def prompt_format(settings: Settings, bare: bool) -> str:
    """The agent with which to evaluate a model that was trained on a run's rows."""
    return settings.agent if settings.agent in _REPLAYED_AGENTS and not bare else "bare"


@dataclass(frozen=True, kw_only=True)
class SftJob:
    """One episode to export. It can be sent to a worker."""

    output: Path
    settings: Settings
    columns: Json  # those of the run
    episode: Episode
    bare: bool  # use the bare agent's prompt whatever the agent was
    successful: bool  # leave the episode out unless it succeeded


class SftEpisode(NamedTuple):
    rows: list[Json]
    problem: str | None = None  # why a finished episode could not be exported
    finished: bool = True


def sft_episode(loader: WorldLoader, job: SftJob) -> SftEpisode:
    """An episode gives all of its rows or none. What would fail for every episode, such as no Habitat, is raised."""
    try:
        log = read_finished(job.output, job.episode)
    except InputError as error:
        return SftEpisode([], str(error))
    if not log:
        return SftEpisode([], finished=False)
    shared = job.columns | episode_columns(log)
    if job.successful and not shared["success"]:
        return SftEpisode([])
    shared |= {
        "test_split": is_test_split(job.settings),
        "images_verified": has_digests(log),
        "prompt_format": prompt_format(job.settings, job.bare),
    }
    try:
        with closing(redraw_views(loader, job.output, job.settings, log)) as views:
            samples = asyncio.run(_samples(job, log, views))
    except ReplayMismatch as error:
        return SftEpisode([], str(error))
    return SftEpisode([_row(shared, sample) for sample in samples])


class _TrainingSample(NamedTuple):
    """A request, and the reply to learn."""

    step: Step
    stage: RequestStage
    request: Request
    reply: Reply


async def _samples(job: SftJob, log: EpisodeLog, views: Iterable[View]) -> list[_TrainingSample]:
    settings, declared = job.settings, _declared_actions(job)
    version = (settings.release or {}).get("values", {}).get("benchmark.instruction_version", "v1")
    goal = goal_text(job.episode.object_category, version)
    if settings.agent == prompt_format(settings, job.bare):
        journaled = _JournalModel(log)
        return await _replay(_built_in_agent(settings, journaled, goal, declared), journaled, log, views)
    samples, scripted = [], _GivenReply()
    agent = BareAgent(scripted, goal, declared, 0)
    for step, view in zip(log.steps, views, strict=True):
        if not (step.decision.fallback == "planner" or step.decision.early_end):  # the agent did not choose these
            scripted.reply = Reply(text=_bare_reply(step.decision))
            if (await agent.decide(view)).action.action_name != step.decision.action.action_name:
                raise ReplayMismatch(f"step {step.step}: the bare agent cannot take {step.decision.action.action_name}")
            samples.append(_TrainingSample(step, "planner", scripted.request, scripted.reply))
    return samples


def _declared_actions(job: SftJob) -> DeclaredActions:
    actions = []
    for name, stored in job.settings.skills.items():
        fields = JsonFields(f"run {job.output / MANIFEST_FILE}: settings.skills.{name}.", stored)
        action_id = fields.count("id", FIRST_DECLARED_ID + MAX_SKILLS)
        actions.append(DeclaredAction(action_id, name, parse_declaration(fields.section("declaration"))))
    return tuple(actions)


# Agents whose requests the journal does not hold


@dataclass
class _GivenReply:
    """Gives the reply that it was last handed, and keeps the request."""

    reply: Reply = field(default_factory=lambda: Reply(text=""))
    request: Request = ()

    async def ask(self, stage: RequestStage, request: Request) -> Reply:
        self.request = request
        return self.reply

    async def pause(self, seconds: float) -> None:
        """There is no server to wait for."""


def _bare_reply(decision: Decision) -> str:
    action = decision.action
    action_id = _UNNUMBERED_SKILLS.index(action.skill) if action.action_id is None else action.action_id
    reply = {"visible_state": field_text(decision.visible_state), "action_id": action_id}
    return json.dumps(reply | {"action_name": action.action_name}, ensure_ascii=False)


# The built-in agents


class _JournalModel:
    """Answers from the journal, and keeps each request as the model got it.

    The agent that is replayed has the built-in wording, while the run may have had the release's or the user's. So the
    agent gives only the order of the parts, and the wording is taken from the journal. Each request's text is then
    checked against the digest that was stored with its reply.
    """

    def __init__(self, log: EpisodeLog) -> None:
        self.answered: dict[RequestStage, tuple[Request, Reply]] = {}  # each stage's last attempt
        self._calls, self._steps = deque(log.calls), log.steps
        self._own_opening = ""  # the agent's first message, in a conversation

    async def ask(self, stage: RequestStage, request: Request) -> Reply:
        if not self._calls or self._calls[0].stage != stage:
            raise ReplayMismatch(f"the journal has no reply to a request of the {stage}; --bare needs none")
        call = self._calls.popleft()
        request = self._as_sent(request, call)
        if hashlib.sha256(prompt_of(request).encode(errors="backslashreplace")).hexdigest() != call.prompt_sha256:
            raise ReplayMismatch(f"step {call.step}: the {stage}'s prompt cannot be rebuilt; --bare does not need it")
        self.answered[stage] = request, call.reply
        return call.reply

    async def pause(self, seconds: float) -> None:
        """There is no server to wait for."""

    def _as_sent(self, request: Request, call: Call) -> Request:
        if not is_conversation(request):
            return self._stored_prompt(call.step, call.stage), *join_texts(request)[1:]
        at, opening = next((at, part) for at, part in enumerate(request) if isinstance(part, str))
        self._own_opening = self._own_opening or opening
        note = opening.removeprefix(self._own_opening)  # that its image has been dropped
        return *request[:at], self._stored_prompt(0, call.stage) + note, *request[at + 1 :]

    def _stored_prompt(self, step: int, stage: RequestStage) -> str:
        return next((each.prompt for each in self._steps[step].decision.exchanges if each.stage == stage), "")


def _built_in_agent(settings: Settings, model: _JournalModel, goal: str, declared: DeclaredActions) -> EpisodeAgent:
    if settings.agent == "bare":
        return BareAgent(model, goal, declared, 0)
    if settings.agent == "tools":
        return ToolAgent(model, goal, max_steps=settings.max_steps, max_images=settings.images, declared=declared)
    variant = Variant(images=settings.images, verifier=settings.verifier)  # its other fields change only the wording
    parser = settings.parser or "release"
    return PlannerAgent(model, goal, backoff_s=0, variant=variant, declared=declared, parser=parser)


async def _replay(
    agent: EpisodeAgent, model: _JournalModel, log: EpisodeLog, views: Iterable[View]
) -> list[_TrainingSample]:
    """A sample for each reply that the agent acted on. Unusable replies are left out."""
    samples = []
    for step, view in zip(log.steps, views, strict=True):
        model.answered.clear()
        decision = step.decision
        if (await agent.decide(view)).action != decision.action:
            raise ReplayMismatch(f"step {step.step}: the agent no longer decides as the journal says; try --bare")
        for stage, (request, reply) in model.answered.items():
            if not (decision.fallback == stage or decision.early_end or (decision.salvaged and stage == "planner")):
                samples.append(_TrainingSample(step, stage, request, reply))
    return samples


# TRL's format


def _row(shared: Json, sample: _TrainingSample) -> Json:
    decision, request = sample.step.decision, sample.request
    values = shared | {
        "step": sample.step.step,
        "stage": sample.stage,
        "overridden": sample.stage == "planner"
        and shared["prompt_format"] == "planner"
        and decision.action != decision.proposed,
        "action": decision.action.action_name,
    }
    tools = [{"type": "function", "function": vars(tool)} for tool in tools_of(request)]
    return {name: typed(values[name], kind) for name, kind in SFT_COLUMNS.items()} | {
        "prompt": list(_prompt_messages(request)),
        "completion": [_assistant_message(sample.reply)],
        "images": [{"bytes": part.png, "path": None} for part in request if isinstance(part, Image)],
        "tools": json.dumps(tools) if tools else None,
    }


def _prompt_messages(request: Request) -> Iterator[Json]:
    """The messages as an OpenAI-compatible server gets them: a tool's images follow it, in a user message."""
    first_turn = next((at for at, part in enumerate(request) if isinstance(part, AssistantTurn)), None)
    yield _message("user", join_texts(request[:first_turn]))
    for each in tool_rounds(request):
        yield _assistant_message(each.turn.reply)
        for result, _ in each.results:
            yield _message("tool", [result.text], name=result.call["name"], tool_call_id=result.call["id"])
        if each.images:
            yield _message("user", each.images)


def _assistant_message(reply: Reply) -> Json:
    functions = ((c["id"], {"name": c["name"], "arguments": parse_arguments(c) or {}}) for c in reply.tool_calls)
    calls = [{"id": call_id, "type": "function", "function": function} for call_id, function in functions]
    return _message("assistant", [reply.text], **({"tool_calls": calls} if calls else {}))


def _message(role: str, parts: Iterable[str | Image], **more: Any) -> Json:
    content = [{"type": "text", "text": typed(p, str)} if isinstance(p, str) else {"type": "image"} for p in parts]
    return {"role": role, "content": content, **more}
