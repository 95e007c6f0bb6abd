"""Every word that the agent shows to a model, apart from the goal. The protocol around it is fixed."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args

from clawfleet.engine.agent.actions import walk
from clawfleet.engine.agent.decision import Action
from clawfleet.engine.agent.verifier import Route


@dataclass(frozen=True, kw_only=True)
class Wording:
    planner_prompt: Callable[[dict[str, Any]], str]  # from the input JSON
    verifier_prompt: Callable[[Route, Action, dict[str, Any]], str]  # from the route, proposal and input JSON
    image_note: str  # stands for the image in the planner's input

    # What history rows say where no model spoke.
    rejection: str  # a template over {proposed}, {final} and {reason}
    reason_labels: tuple[str, str]  # for the planner's reasoning and the verifier's reason
    unrouted_reason: str
    verifier_fallback_reason: str
    planner_fallback_reason: str
    fallback_analysis: str
    fallback_goal: str
    fallback_reasoning: str

    def digest(self, goals: list[str]) -> str:
        """Changes with any word, so that a resumed run cannot mix two wordings."""
        prompts = [self.planner_prompt({}), *(self.verifier_prompt(r, walk("slow"), {}) for r in get_args(Route))]
        lines = [value for value in vars(self).values() if not callable(value)]
        return hashlib.sha256(repr([goals, prompts, lines]).encode()).hexdigest()
