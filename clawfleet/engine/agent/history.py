"""What later prompts show of earlier steps."""

import sys
from collections import deque
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from clawfleet.engine.agent.actions import text_of
from clawfleet.engine.agent.decision import Action
from clawfleet.engine.agent.variant import MID_LEVEL_FIELDS
from clawfleet.engine.agent.verifier import objects
from clawfleet.engine.agent.wording import Wording

MIN_WINDOW = 10  # the protocol raises any smaller `max_history` to this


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
        self.aim = text_of(plan.get("mid_level_goal") or self.aim) or "Stop/Stand"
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
        if objects(review):
            names = {"proposed": proposed.action_name, "final": final.action_name}
            rejection = self._wording.rejection if text_of(reason) else self._wording.bare_rejection
            row["verifier_rejection"] = _clip(rejection.format(**names, reason=text_of(reason)), 240)
        self.rows.append({key: value for key, value in row.items() if key not in self._hidden})
        self._actions.append(_clip(final.text, 80))
        self.steps += 1

    def recent_actions(self) -> str:
        runs = [f"{text} x{len(list(run))}" for text, run in groupby(self._actions)]
        return "; ".join(runs) or self._wording.no_actions


def _clip(value: Any, limit: int) -> str:
    text = "" if value is None else str(value).strip().replace("\n", " ")  # so a reasoning of 0 or [] shows
    return text if len(text) <= limit else text[: limit - 3] + "..."
