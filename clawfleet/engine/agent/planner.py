"""The benchmark's agent: a planner proposes an action, and a verifier reviews the risky ones."""

from collections import deque
from dataclasses import replace
from functools import partial
from typing import Any

from clawfleet.engine.agent.actions import walk
from clawfleet.engine.agent.attempts import Answer, consult
from clawfleet.engine.agent.decision import Action, Decision, Model, Stage
from clawfleet.engine.agent.declared import Declared
from clawfleet.engine.agent.history import MIN_WINDOW, History
from clawfleet.engine.agent.parsers import ParserName, read_reply
from clawfleet.engine.agent.prompts import OWN_WORDING
from clawfleet.engine.agent.variant import BASELINE, IMAGES_NOTE, Variant
from clawfleet.engine.agent.verifier import Route, pick_route
from clawfleet.engine.agent.wording import Wording
from clawfleet.engine.vlm.messages import Image, Request
from clawfleet.engine.world.readings import View


class PlannerAgent:
    """Sees ego images and its own history, and nothing else of the view.

    State changes only once a step's last reply is in, so a step that a fault interrupts can be asked again.
    """

    def __init__(
        self,
        model: Model,
        goal: str,
        *,
        backoff_s: float,
        wording: Wording = OWN_WORDING,
        max_history: int = MIN_WINDOW,
        variant: Variant = BASELINE,
        prefix: str = "",
        declared: Declared = (),
        parser: ParserName = "release",
    ) -> None:
        """A planner prompt that starts with `prefix` is passed as two texts, for a prefix cache to break between."""
        window = max(max_history, MIN_WINDOW) if variant.history is None else variant.history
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

    async def _consult(self, stage: Stage, request: Request) -> Answer:
        read = partial(read_reply, self._parser, stage, declared=self._declared)
        return await consult(self._model, stage, request, read, self._backoff_s)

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

    def _walk_on(self, failed: Answer) -> Decision:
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
