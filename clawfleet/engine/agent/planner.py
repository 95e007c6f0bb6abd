"""The planner's settings that the paper's Table 3 varies.

One stage's attempts at a usable answer.

What later prompts show of earlier steps.

The benchmark's agent: a planner proposes an action, and a verifier reviews the risky ones.
"""

import sys
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

from clawfleet.engine.agent.actions import DeclaredActions, field_text, walk
from clawfleet.engine.agent.decision import Action, Decision, EpisodeModel, Exchange, RequestStage
from clawfleet.engine.agent.parsers import ParsedReply, ParserName, extract_object, read_reply, rejects_proposal
from clawfleet.engine.agent.prompts import BUILTIN_WORDING, IMAGES_NOTE, MID_LEVEL_FIELDS, Route, Wording
from clawfleet.engine.vlm.messages import Image, Reply, Request, prompt_of, utf8_safe
from clawfleet.engine.world.interface import View

_PLAIN_ROUTES: dict[str, Route] = {"walk_forward": "walk", "stand": "stop", "step_climb_up": "climb_up"}


def flagged(info: Mapping[str, Any], flag: str) -> bool:
    value = info.get(flag)
    return value is True or (isinstance(value, str) and value.strip().lower() == "true")


def pick_route(proposed: Action, info: Mapping[str, Any]) -> Route | None:
    """`info` is the planner's `additional_info`."""
    if proposed.skill == "turn" and flagged(info, "turn_for_sit"):
        return "turn_for_sit"
    if proposed.is_stop and flagged(info, "stop_after_sit"):
        return "stop_after_sit"
    return _PLAIN_ROUTES.get(proposed.skill)


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The defaults are the paper's baseline."""

    history: int | None = None  # rows, exactly; None is the profile's
    images: int = 1  # the latest ego images, the present one included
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

ATTEMPTS = 5


@dataclass(frozen=True)
class StageResult:
    exchange: Exchange
    reading: ParsedReply | None = None  # None when every attempt was unusable


async def ask_until_usable(
    model: EpisodeModel,
    stage: RequestStage,
    request: Request,
    read: Callable[[Reply], ParsedReply | None],
    backoff_s: float,
) -> StageResult:
    """Sends the same request until a reply can be read. A fault is no attempt, and passes through."""
    request = utf8_safe(request)
    prompt = prompt_of(request)
    for attempt in range(ATTEMPTS):
        if attempt:
            await model.pause(backoff_s * 2 ** (attempt - 1))
        reply = await model.ask(stage, request)
        if reading := read(reply):
            return StageResult(Exchange(stage=stage, prompt=prompt, response=reading.fields), reading)
    error = f"UnusableAnswer: {ATTEMPTS} attempts, the last {_flaw(reply)}"
    return StageResult(Exchange(stage=stage, prompt=prompt, response=reply.text, error=error))


def _flaw(reply: Reply) -> str:
    if reply.refused:
        return "refused"
    if reply.truncated:
        return "cut off at the token limit"
    if extract_object(reply.text):
        return "without exactly one valid action"
    return "without a JSON object" if reply.text.strip() else "empty"


MIN_HISTORY = 10  # the protocol raises any smaller `max_history` to this


class History:
    def __init__(self, wording: Wording, window: int, mid_level_goal: bool) -> None:
        window = min(window, sys.maxsize)
        self.steps = 0
        self.aim = ""  # the latest mid-level goal
        self.rows: deque[dict[str, Any]] = deque(maxlen=window)
        self._actions: deque[str] = deque(maxlen=window)
        self._wording = wording
        self._hidden = () if mid_level_goal else MID_LEVEL_FIELDS

    def add(self, plan: Mapping[str, Any], review: Mapping[str, Any], proposed: Action, final: Action) -> None:
        """Records a step from the planner's and the verifier's replies, filling what the planner left empty."""
        self.aim = field_text(plan.get("mid_level_goal") or self.aim) or "Stop/Stand"
        analysis = plan.get("mid_level_progress_analysis")
        reasoning = plan.get("low_level_action_reasoning")
        reason = review.get("reason", "")
        name = plan.get("action_name")
        # Here alone the protocol strips neither text, and spells out a null or false reason.
        reflection = self._wording.reflection.format(reasoning=str(reasoning or ""), reason=str(reason))
        row = {
            "step": self.steps,
            "visible_state": _clip(
                plan.get("visible_state") or review.get("lane_observation") or reason or analysis or "", 220
            ),
            "mid_level_progress_analysis": _clip(analysis or reflection, 220),
            "mid_level_goal": _clip(plan.get("mid_level_goal") or name or self.aim, 160),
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
    text = "" if value is None else str(value).strip().replace("\n", " ")  # so a reasoning of 0 or [] shows
    return text if len(text) <= limit else text[: limit - 3] + "..."


class PlannerAgent:
    """Sees ego images and its own history, and nothing else of the view.

    State changes only once a step's last reply is in, so a step that a fault interrupts can be asked again.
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
        """A planner prompt that starts with `prefix` is passed as two texts, for a prefix cache to break between."""
        window = max(max_history, MIN_HISTORY) if variant.history is None else variant.history
        self.history = History(wording, window, variant.mid_level_goal)
        self.turning_to_sit = False  # the turn-for-sit gate: only the first turn of a run of them is verified
        self._model = model
        self._goal = goal
        self._backoff_s = backoff_s
        self._wording = wording
        self._verifies = variant.verifier
        self._prefix = prefix
        self._declared = declared
        self._parser = parser
        self._earlier: deque[Image] = deque(maxlen=variant.images - 1)

    async def decide(self, view: View) -> Decision:
        if view.png is None:
            raise ValueError("the planner needs a rendered view")
        images = [*self._earlier, Image(view.png)]
        decision = await self._decide(images)
        self._earlier.append(images[-1])
        return decision

    def planner_request(self, images: list[Image]) -> Request:
        inputs = {
            "goal": self._goal,
            "current_ego_view_image": _note(images) or self._wording.image_note,
            "current_step": self.history.steps,
            "history": list(self.history.rows),
        }
        prompt = self._wording.planner_prompt(inputs)
        rest = prompt.removeprefix(self._prefix)
        splits = rest != prompt and rest.strip() and self._prefix.strip()  # some providers refuse a blank text
        return (self._prefix, rest, *images) if splits else (prompt, *images)

    def verifier_request(self, route: Route, proposed: Action, info: dict[str, Any], images: list[Image]) -> Request:
        inputs: dict[str, Any] = {"goal": self._goal, "proposed_action": proposed.action_name}
        if note := _note(images):
            inputs["current_ego_view_image"] = note
        if info:
            inputs["additional_info"] = info
        if route == "stop_after_sit":
            inputs["recent_actions"] = self.history.recent_actions()
        return (self._wording.verifier_prompt(route, proposed, inputs), *images)

    async def _consult(self, stage: RequestStage, request: Request) -> StageResult:
        read = partial(read_reply, self._parser, stage, declared=self._declared)
        return await ask_until_usable(self._model, stage, request, read, self._backoff_s)

    async def _decide(self, images: list[Image]) -> Decision:
        planned = await self._consult("planner", self.planner_request(images))
        if not (planned.reading and planned.reading.action):
            return self._walk_on(planned)

        plan, proposed = planned.reading.fields, planned.reading.action
        info = plan["additional_info"] if isinstance(plan.get("additional_info"), dict) else {}
        route = pick_route(proposed, info) if self._verifies else None
        wants_sit_turn = route == "turn_for_sit"
        if wants_sit_turn and self.turning_to_sit:
            route = None

        answers, action = [planned], proposed
        review: dict[str, Any] = {"reason": self._wording.unrouted_reason}
        if route:
            answers.append(await self._consult("verifier", self.verifier_request(route, proposed, info, images)))
            if verdict := answers[-1].reading:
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
            fallback=None if answers[-1].reading else "verifier",
            salvaged=planned.reading.inner,
            misreadings=[each.reading.misreading for each in answers if each.reading and each.reading.misreading],
            exchanges=[each.exchange for each in answers],
        )

    def _walk_on(self, failed: StageResult) -> Decision:
        """The protocol's step when the planner gave nothing usable: a slow walk, unverified."""
        action = walk("slow")
        plan = {
            "mid_level_progress_analysis": self._wording.fallback_analysis,
            "mid_level_goal": self.history.aim or self._wording.fallback_goal,
            "low_level_action_reasoning": self._wording.fallback_reasoning,
            "action_name": action.action_name,
        }
        self.turning_to_sit = False
        self.history.add(plan, {"reason": self._wording.planner_fallback_reason}, action, action)
        exchange = replace(failed.exchange, error=f"{failed.exchange.error}; fell back to {action.action_name}")
        return Decision(action=action, proposed=action, visible_state="", fallback="planner", exchanges=[exchange])


def _note(images: list[Image]) -> str | None:
    return IMAGES_NOTE.format(count=len(images)) if len(images) > 1 else None
