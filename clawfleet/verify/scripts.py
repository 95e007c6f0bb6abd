"""The replies that both sides get in place of a model's. Together they reach all eight skills and five routes."""

import json
from typing import Any

USAGE = {"prompt_tokens": 3000, "completion_tokens": 250, "total_tokens": 3250}


def _plan(name: str, sees: bool = False, **info: bool) -> str:
    reply: dict[str, Any] = {
        "visible_state": "The target is ahead, about 2 m away." if sees else "A wall and a floor; no target yet.",
        "mid_level_progress_analysis": "The view moved as expected. " * 9,  # long enough to be clipped in the history
        "mid_level_goal": "Cross the room, à petits pas.",
        "low_level_action_reasoning": f"{name} suits that goal.",
        "action_name": name,
        "additional_info": info,
    }
    return json.dumps(reply)


def _verdict(replacement: str | None = None) -> str:
    verdict = "replace" if replacement else "accept"
    return json.dumps({"verdict": verdict, "reason": "Judged from the floor ahead.", "final_action_name": replacement})


_ACCEPT, _PROSE = _verdict(), "I would rather describe the room."

# Each line is a step: the planner's attempts, then the verifier's.
_SCRIPTS = (
    (
        (_plan("Walk<forward><normal>"), _ACCEPT),
        (_plan("Walk<forward><fast>", sees=True), _ACCEPT),
        (_plan("Turn<left><90>", turn_for_sit=True), _ACCEPT),
        (_plan("Turn<left><90>", turn_for_sit=True),),
        (_plan("Step back<0.30>"),),
        (_plan("Sit down<0.45>"),),
        (_plan("Sit down<0.45>"),),
        (_plan("Stop/Stand", stop_after_sit=True), _ACCEPT),
    ),
    (
        (_plan("Turn<right><45>", sees=True),),
        (_plan("Walk<forward><fast>"), _verdict("Side step<left><0.40>")),
        (_PROSE, f"```json\n{_plan('Climb upstairs<normal>')}\n```", _ACCEPT),
        (_plan("Walk downstairs<normal>"),),
        (_plan("Stop/Stand"), _verdict("Walk<forward><slow>")),
        (_plan("Side step<right><0.25>", sees=True),),
        (_plan("Stop/Stand"), _ACCEPT),
    ),
    (
        (_plan("Walk<forward><fast>", sees=True), _ACCEPT),
        (_PROSE,) * 5,
        (_plan("Walk<forward><fast>"), *(_PROSE,) * 5),
        (_plan("Turn<right><120>"),),
        (_plan("Walk<forward><fast>"), _ACCEPT),
        (_plan("Walk<forward><fast>", sees=True), _ACCEPT),
        (_plan("Stop/Stand"), _ACCEPT),
    ),
)


def script(index: int) -> list[str]:
    """The replies of the episode at that place, in the order they are asked for."""
    return [reply for step in _SCRIPTS[index % len(_SCRIPTS)] for reply in step]
