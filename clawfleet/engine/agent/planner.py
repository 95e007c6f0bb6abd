"""The benchmark's agent: a planner proposes an action, and a verifier reviews the risky ones."""

from dataclasses import replace
from typing import Any

from clawfleet.engine.agent.actions import parse_action, walk
from clawfleet.engine.agent.attempts import Answer, consult
from clawfleet.engine.agent.decision import Action, Decision, Model
from clawfleet.engine.agent.history import History
from clawfleet.engine.agent.prompts import OWN_WORDING
from clawfleet.engine.agent.verifier import Route, final_action, pick_route
from clawfleet.engine.agent.wording import Wording
from clawfleet.engine.vlm.messages import Image
from clawfleet.engine.world.readings import View


class PlannerAgent:
    """Sees the ego image and its own history, and nothing else of the view.

    State changes only once a step's last reply is in, so a step that a fault interrupts can be asked again.
    """

    def __init__(
        self, model: Model, goal: str, *, backoff_s: float, wording: Wording = OWN_WORDING, max_history: int = 10
    ) -> None:
        self.history = History(wording, max_history)
        self.turning_to_sit = False  # the turn-for-sit gate: only the first turn of a run of them is verified
        self._model = model
        self._goal = goal
        self._backoff_s = backoff_s
        self._wording = wording

    async def decide(self, view: View) -> Decision:
        if view.png is None:
            raise ValueError("the planner needs a rendered view")
        image = Image(view.png)
        planned = await self._plan(image)
        if planned.fields is None:
            return self._walk_on(planned)

        plan = planned.fields
        proposed = parse_action(plan)
        info = plan["additional_info"] if isinstance(plan.get("additional_info"), dict) else {}
        route = pick_route(proposed, info)
        wants_sit_turn = route == "turn_for_sit"
        if wants_sit_turn and self.turning_to_sit:
            route = None

        exchanges = [planned.exchange]
        review: dict[str, Any] = {"reason": self._wording.unrouted_reason}
        unverified = False
        if route:
            verified = await self._verify(route, proposed, info, image)
            exchanges.append(verified.exchange)
            unverified = verified.fields is None
            review = {"reason": self._wording.verifier_fallback_reason} if verified.fields is None else verified.fields

        action = final_action(proposed, review)
        self.turning_to_sit = wants_sit_turn and action.skill == "turn"
        self.history.add(plan, review, proposed, action)
        return Decision(
            action=action,
            proposed=proposed,
            visible_state=plan.get("visible_state"),
            route=route,
            fallback="verifier" if unverified else None,
            salvaged=planned.inner,
            exchanges=exchanges,
        )

    async def _plan(self, image: Image) -> Answer:
        inputs = {
            "goal": self._goal,
            "current_ego_view_image": self._wording.image_note,
            "current_step": self.history.steps,
            "history": list(self.history.rows),
        }
        return await consult(self._model, "planner", self._wording.planner_prompt(inputs), image, self._backoff_s)

    async def _verify(self, route: Route, proposed: Action, info: dict[str, Any], image: Image) -> Answer:
        inputs: dict[str, Any] = {"goal": self._goal, "proposed_action": proposed.action_name}
        if info:
            inputs["additional_info"] = info
        if route == "stop_after_sit":
            inputs["recent_actions"] = self.history.recent_actions()
        prompt = self._wording.verifier_prompt(route, proposed, inputs)
        return await consult(self._model, "verifier", prompt, image, self._backoff_s)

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
