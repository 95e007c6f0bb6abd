"""Which proposals get a second look, and what the verdict does to them."""

from collections.abc import Mapping
from typing import Any, Literal

from clawfleet.engine.agent.actions import text_of
from clawfleet.engine.agent.decision import Action

Route = Literal["turn_for_sit", "stop_after_sit", "walk", "stop", "climb_up"]

PLACEHOLDER = "<final action>"  # stands in the reply schema; a model that copies it has named no action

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


def objects(review: Mapping[str, Any]) -> bool:
    return text_of(review.get("verdict")).lower() == "replace"


def replacement_name(review: Mapping[str, Any]) -> str | None:
    """Anything short of an objection that names its replacement accepts the proposal."""
    name = text_of(review.get("final_action_name"))
    return name if objects(review) and name and PLACEHOLDER not in name else None
