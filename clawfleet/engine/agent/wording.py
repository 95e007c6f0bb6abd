"""Every word that the agent shows to a model, apart from the goal. The protocol around it is fixed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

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
