"""The benchmark's agent: a planner proposes an action, and a verifier reviews the risky ones.

Each stage gets five attempts at a usable answer, and then falls back to a default. Failed requests are a different
matter: they use no attempt, and `vlm/retry.py` retries them.
"""

import sys
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from clawfleet.engine.agent.actions import DeclaredActions, field_text, walk
from clawfleet.engine.agent.decision import Action, Decision, EpisodeModel, Exchange, RequestStage
from clawfleet.engine.agent.parsers import ParsedReply, ParserName, extract_object, read_reply, rejects_proposal
from clawfleet.engine.agent.prompts import BUILTIN_WORDING, IMAGES_NOTE, MID_LEVEL_FIELDS, Route, Wording
from clawfleet.engine.agent.senses import observation_images, observation_text
from clawfleet.engine.vlm.messages import Image, Reply, Request, prompt_of, utf8_safe
from clawfleet.engine.world.interface import View

ATTEMPTS = 5
MIN_HISTORY = 10  # the release raises any smaller `max_history` to this

_PLAIN_ROUTES: dict[str, Route] = {"walk_forward": "walk", "stand": "stop", "step_climb_up": "climb_up"}


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The planner settings that the paper's Table 3 varies. The defaults are its baseline."""

    history: int | None = None  # the exact number of history rows; None takes the profile's
    images: int = 1  # how many of the latest ego images are sent, including the current one
    verifier: bool = True
    mid_level_goal: bool = True

    def differences(self) -> list[str]:
        checks = {
            f"history {self.history}": self.history is not None,
            f"{self.images} images": self.images > 1,
            "no verifier": not self.verifier,
            "no mid-level goal": not self.mid_level_goal,
        }
        return [difference for difference, holds in checks.items() if holds]


BASELINE = Variant()


@dataclass(frozen=True)
class StageResult:
    exchange: Exchange
    parsed: ParsedReply | None = None  # None when every attempt was unusable


@dataclass(frozen=True)
class Proposal:
    action: Action
    plan: dict[str, Any]  # the fields of the planner's reply
    visible_state: Any
    answer: StageResult | None = None  # None if a user's agent made the proposal

    @property
    def is_fallback(self) -> bool:
        return bool(self.answer and not self.answer.parsed)

    @property
    def info(self) -> dict[str, Any]:
        return info if isinstance(info := self.plan.get("additional_info"), dict) else {}


@dataclass(frozen=True)
class Review:
    action: Action
    fields: dict[str, Any]  # of the verifier's reply, or else only the reason why there is none
    route: Route | None = None
    answer: StageResult | None = None


async def ask_until_usable(
    model: EpisodeModel,
    stage: RequestStage,
    request: Request,
    parser: ParserName,
    declared: DeclaredActions,
    backoff_s: float,
) -> StageResult:
    """Repeats a request until its reply can be parsed. A fault uses no attempt, and propagates."""
    request = utf8_safe(request)
    prompt = prompt_of(request)
    for attempt in range(ATTEMPTS):
        if attempt:
            await model.pause(backoff_s * 2 ** (attempt - 1))
        reply = await model.ask(stage, request)
        if parsed := read_reply(parser, stage, reply, declared):
            return StageResult(Exchange(stage=stage, prompt=prompt, response=parsed.fields), parsed)
    error = f"UnusableAnswer: {ATTEMPTS} attempts, the last {_why_unusable(reply)}"
    return StageResult(Exchange(stage=stage, prompt=prompt, response=reply.text, error=error))


class PlannerAgent:
    """Decides from the ego images, any senses that `--observe` adds, and its own history.

    Its state changes only after a step's last reply arrives, so a step that a fault interrupts can be repeated.
    """

    def __init__(
        self,
        model: EpisodeModel,
        goal: str,
        *,
        backoff_s: float,
        wording: Wording = BUILTIN_WORDING,
        max_history: int = MIN_HISTORY,
        variant: Variant = BASELINE,
        prefix: str = "",
        declared: DeclaredActions = (),
        parser: ParserName = "release",
    ) -> None:
        """`prefix` is split off the planner's prompt as a part of its own, so that a provider can cache it."""
        window = max(max_history, MIN_HISTORY) if variant.history is None else variant.history
        self.history = History(wording, window, variant.mid_level_goal)
        self.turning_to_sit = False  # of consecutive turns flagged `turn_for_sit`, only the first is verified
        self._model = model
        self._goal = goal
        self._backoff_s = backoff_s
        self._wording = wording
        self._verifies = variant.verifier
        self._prefix = prefix
        self._declared = declared
        self._parser = parser
        self._earlier_images: deque[Image] = deque(maxlen=variant.images - 1)

    async def decide(self, view: View) -> Decision:
        proposal = await self.propose(view)
        return self.conclude(view, proposal, await self.review(view, proposal))

    async def propose(self, view: View, note: str = "") -> Proposal:
        """If no reply is usable, the proposal is a slow walk. `note` is added to the prompt."""
        images = self._images(view)
        planned = await self._ask("planner", self.planner_request(images), view, note)
        if planned.parsed and planned.parsed.action:
            return Proposal(
                planned.parsed.action, planned.parsed.fields, planned.parsed.fields.get("visible_state"), planned
            )
        action = walk("slow")
        plan = {
            "mid_level_progress_analysis": self._wording.fallback_analysis,
            "mid_level_goal": self.history.last_goal or self._wording.fallback_goal,
            "low_level_action_reasoning": self._wording.fallback_reasoning,
            "action_name": action.action_name,
        }
        exchange = replace(planned.exchange, error=f"{planned.exchange.error}; fell back to {action.action_name}")
        return Proposal(action, plan, "", StageResult(exchange))

    async def review(self, view: View, proposal: Proposal) -> Review:
        """Asks the verifier if the proposal is risky. A fallback is not reviewed."""
        route = self._route(proposal)
        if not route or (route == "turn_for_sit" and self.turning_to_sit):
            return self.unreviewed(proposal)
        request = self.verifier_request(route, proposal.action, proposal.info, self._images(view))
        answer = await self._ask("verifier", request, view)
        if verdict := answer.parsed:
            return Review(verdict.action or proposal.action, verdict.fields, route, answer)
        return Review(proposal.action, {"reason": self._wording.verifier_fallback_reason}, route, answer)

    def unreviewed(self, proposal: Proposal) -> Review:
        reason = self._wording.planner_fallback_reason if proposal.is_fallback else self._wording.unrouted_reason
        return Review(proposal.action, {"reason": reason})

    def conclude(self, view: View, proposal: Proposal, review: Review) -> Decision:
        """Adds the step to the history."""
        self.turning_to_sit = self._route(proposal) == "turn_for_sit" and review.action.skill == "turn"
        self.history.add(proposal.plan, review.fields, proposal.action, review.action)
        self._earlier_images.append(Image(view.png or b""))
        answers = [each for each in (proposal.answer, review.answer) if each]
        return Decision(
            action=review.action,
            proposed=proposal.action,
            visible_state=proposal.visible_state,
            route=review.route,
            fallback=next((each.exchange.stage for each in answers if not each.parsed), None),
            salvaged=bool(proposal.answer and proposal.answer.parsed and proposal.answer.parsed.inner),
            misreadings=[each.parsed.misreading for each in answers if each.parsed and each.parsed.misreading],
            exchanges=[each.exchange for each in answers],
        )

    def planner_request(self, images: list[Image]) -> Request:
        inputs = {
            "goal": self._goal,
            "current_ego_view_image": _images_note(images) or self._wording.image_note,
            "current_step": self.history.steps,
            "history": list(self.history.rows),
        }
        prompt = self._wording.planner_prompt(inputs)
        rest = prompt.removeprefix(self._prefix)
        splits = rest != prompt and rest.strip() and self._prefix.strip()  # some providers reject a blank part
        return (self._prefix, rest, *images) if splits else (prompt, *images)

    def verifier_request(self, route: Route, proposed: Action, info: dict[str, Any], images: list[Image]) -> Request:
        inputs: dict[str, Any] = {"goal": self._goal, "proposed_action": proposed.action_name}
        if note := _images_note(images):
            inputs["current_ego_view_image"] = note
        if info:
            inputs["additional_info"] = info
        if route == "stop_after_sit":
            inputs["recent_actions"] = self.history.recent_actions()
        return (self._wording.verifier_prompt(route, proposed, inputs), *images)

    def _route(self, proposal: Proposal) -> Route | None:
        return pick_route(proposal.action, proposal.info) if self._verifies and not proposal.is_fallback else None

    def _images(self, view: View) -> list[Image]:
        if view.png is None:
            raise ValueError("the planner needs a rendered view")
        return [*self._earlier_images, Image(view.png)]

    async def _ask(self, stage: RequestStage, request: Request, view: View, note: str = "") -> StageResult:
        """Adds any further senses to the request, and the note."""
        *prefix, prompt = (part for part in request if isinstance(part, str))
        prompt += observation_text(view) + (f"\n\n{note}" if note else "")
        request = (*prefix, prompt, *request[len(prefix) + 1 :], *observation_images(view)[1:])
        return await ask_until_usable(self._model, stage, request, self._parser, self._declared, self._backoff_s)


def _images_note(images: list[Image]) -> str | None:
    return IMAGES_NOTE.format(count=len(images)) if len(images) > 1 else None


def pick_route(proposed: Action, info: Mapping[str, Any]) -> Route | None:
    """The route on which to review a proposal, or None for no review. `info` is the planner's `additional_info`."""
    if proposed.skill == "turn" and _flagged(info, "turn_for_sit"):
        return "turn_for_sit"
    if proposed.is_stop and _flagged(info, "stop_after_sit"):
        return "stop_after_sit"
    return _PLAIN_ROUTES.get(proposed.skill)


def _flagged(info: Mapping[str, Any], flag: str) -> bool:
    value = info.get(flag)
    return value is True or (isinstance(value, str) and value.strip().lower() == "true")


def _why_unusable(reply: Reply) -> str:
    if reply.refused:
        return "refused"
    if reply.truncated:
        return "cut off at the token limit"
    if extract_object(reply.text):
        return "without exactly one valid action"
    return "without a JSON object" if reply.text.strip() else "empty"


class History:
    """The rows about earlier steps that the planner's prompt shows."""

    def __init__(self, wording: Wording, window: int, mid_level_goal: bool) -> None:
        window = min(window, sys.maxsize)
        self.steps = 0
        self.last_goal = ""  # the latest mid-level goal
        self.rows: deque[dict[str, Any]] = deque(maxlen=window)
        self._actions: deque[str] = deque(maxlen=window)
        self._wording = wording
        self._hidden = () if mid_level_goal else MID_LEVEL_FIELDS

    def add(self, plan: Mapping[str, Any], review: Mapping[str, Any], proposed: Action, final: Action) -> None:
        """Adds a row from the planner's and verifier's replies, filling empty fields as the release does."""
        self.last_goal = field_text(plan.get("mid_level_goal") or self.last_goal) or "Stop/Stand"
        analysis = plan.get("mid_level_progress_analysis")
        reasoning = plan.get("low_level_action_reasoning")
        reason = review.get("reason", "")
        name = plan.get("action_name")
        # Only here does the release leave both texts unstripped, and write out a reason that is null or false.
        reflection = self._wording.reflection.format(reasoning=str(reasoning or ""), reason=str(reason))
        row = {
            "step": self.steps,
            "visible_state": _clip(
                plan.get("visible_state") or review.get("lane_observation") or reason or analysis or "", 220
            ),
            "mid_level_progress_analysis": _clip(analysis or reflection, 220),
            "mid_level_goal": _clip(plan.get("mid_level_goal") or name or self.last_goal, 160),
            "low_level_action_reasoning": _clip(reasoning, 180),
            "action_name": _clip(name or final.text, 80),
        }
        if rejects_proposal(review):
            names = {"proposed": proposed.action_name, "final": final.action_name}
            rejection = self._wording.rejection if field_text(reason) else self._wording.bare_rejection
            row["verifier_rejection"] = _clip(rejection.format(**names, reason=field_text(reason)), 240)
        self.rows.append({key: value for key, value in row.items() if key not in self._hidden})
        self._actions.append(_clip(final.text, 80))
        self.steps += 1

    def recent_actions(self) -> str:
        runs = [f"{text} x{len(list(run))}" for text, run in groupby(self._actions)]
        return "; ".join(runs) or self._wording.no_actions


def _clip(value: Any, limit: int) -> str:
    text = "" if value is None else str(value).strip().replace("\n", " ")  # keeps values such as 0 and []
    return text if len(text) <= limit else text[: limit - 3] + "..."
