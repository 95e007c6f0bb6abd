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
        if view.png is None:
            raise ValueError("the planner needs a rendered view")
        ego, *depth = observation_images(view)
        decision = await self._decide([*self._earlier_images, ego], observation_text(view), depth)
        self._earlier_images.append(ego)
        return decision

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

    async def _decide(self, images: list[Image], observed: str, depth: list[Image]) -> Decision:
        async def ask(stage: RequestStage, request: Request) -> StageResult:
            *texts, last = request[: -len(images)]
            request = (*texts, f"{last}{observed}", *images, *depth)
            return await ask_until_usable(self._model, stage, request, self._parser, self._declared, self._backoff_s)

        planned = await ask("planner", self.planner_request(images))
        if not (planned.parsed and planned.parsed.action):
            return self._fallback(planned)

        plan, proposed = planned.parsed.fields, planned.parsed.action
        info = plan["additional_info"] if isinstance(plan.get("additional_info"), dict) else {}
        route = pick_route(proposed, info) if self._verifies else None
        wants_sit_turn = route == "turn_for_sit"
        if wants_sit_turn and self.turning_to_sit:
            route = None

        answers, action = [planned], proposed
        review: dict[str, Any] = {"reason": self._wording.unrouted_reason}
        if route:
            answers.append(await ask("verifier", self.verifier_request(route, proposed, info, images)))
            if verdict := answers[-1].parsed:
                review, action = verdict.fields, verdict.action or proposed
            else:
                review = {"reason": self._wording.verifier_fallback_reason}

        self.turning_to_sit = wants_sit_turn and action.skill == "turn"
        self.history.add(plan, review, proposed, action)
        return Decision(
            action=action,
            proposed=proposed,
            visible_state=plan.get("visible_state"),
            route=route,
            fallback=None if answers[-1].parsed else "verifier",
            salvaged=planned.parsed.inner,
            misreadings=[each.parsed.misreading for each in answers if each.parsed and each.parsed.misreading],
            exchanges=[each.exchange for each in answers],
        )

    def _fallback(self, failed: StageResult) -> Decision:
        """The decision when no planner reply was usable: a slow walk, with no review."""
        action = walk("slow")
        plan = {
            "mid_level_progress_analysis": self._wording.fallback_analysis,
            "mid_level_goal": self.history.last_goal or self._wording.fallback_goal,
            "low_level_action_reasoning": self._wording.fallback_reasoning,
            "action_name": action.action_name,
        }
        self.turning_to_sit = False
        self.history.add(plan, {"reason": self._wording.planner_fallback_reason}, action, action)
        exchange = replace(failed.exchange, error=f"{failed.exchange.error}; fell back to {action.action_name}")
        return Decision(action=action, proposed=action, visible_state="", fallback="planner", exchanges=[exchange])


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
