"""Every word that the agent shows to a model, apart from the goal. The protocol around it is fixed."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from clawfleet.engine.agent.actions import WALK_METRES, climb_up, stop, turn, walk
from clawfleet.engine.agent.decision import Action
from clawfleet.engine.agent.verifier import Route

_PROPOSALS: dict[Route, list[Action]] = {
    "turn_for_sit": [turn(90), turn(-90)],
    "stop_after_sit": [stop()],
    "walk": [walk(speed) for speed in WALK_METRES],
    "stop": [stop()],
    "climb_up": [climb_up()],
}
_ROW_TEXTS = (
    "visible_state",
    "mid_level_progress_analysis",
    "mid_level_goal",
    "low_level_action_reasoning",
    "action_name",
    "verifier_rejection",
)
_FIRST = {"goal": "é", "current_ego_view_image": "", "current_step": 0, "history": []}
SAMPLE_INPUTS = (_FIRST, _FIRST | {"current_step": 1, "history": [{"step": 0} | dict.fromkeys(_ROW_TEXTS, "")]})
MID_LEVEL = re.compile(r"mid[-_ ]level\w*", re.IGNORECASE)


def input_json(inputs: dict[str, Any]) -> str:
    return json.dumps(inputs, indent=2, ensure_ascii=False)


@dataclass(frozen=True, kw_only=True)
class Wording:
    planner_prompt: Callable[[dict[str, Any]], str]  # from the input JSON
    verifier_prompt: Callable[[Route, Action, dict[str, Any]], str]  # from the route, proposal and input JSON
    image_note: str  # stands for the image in the planner's input

    # What history rows say where no model spoke.
    rejection: str  # a template over {proposed}, {final} and {reason}
    bare_rejection: str  # the same, when the verifier gave no reason
    reflection: str  # stands for a missing analysis: a template over the planner's {reasoning} and that {reason}
    no_actions: str  # the recent actions at step 0
    unrouted_reason: str
    verifier_fallback_reason: str
    planner_fallback_reason: str
    fallback_analysis: str
    fallback_goal: str
    fallback_reasoning: str

    def parts(self) -> dict[str, list[str]]:
        """Sample texts that between them hold every word, by the name of the part."""
        lines = {name: value for name, value in vars(self).items() if isinstance(value, str)}
        parts = {"planner": [self.planner_prompt(inputs) for inputs in SAMPLE_INPUTS]}
        for route, proposals in _PROPOSALS.items():
            flags = {"goal": "é", "proposed_action": "", "additional_info": {route: True}, "recent_actions": ""}
            parts[f"{route} verifier"] = [self.verifier_prompt(route, action, flags) for action in proposals]
        return parts | {"image note": [lines.pop("image_note")], "history phrases": list(lines.values())}

    def fixed_prefix(self) -> str:
        """What every planner prompt starts with: all that precedes the input JSON."""
        first, later = SAMPLE_INPUTS
        other = later | {"goal": "?", "current_ego_view_image": "?"}
        shared = os.path.commonprefix([self.planner_prompt(first), self.planner_prompt(other)])  # noqa: RUF071 (texts)
        return shared.removesuffix('{\n  "goal": "')

    def digest(self, goals: list[str]) -> str:
        """Changes with any word, so that a resumed run cannot mix two wordings."""
        return hashlib.sha256(ascii([goals, self.parts()]).encode()).hexdigest()
