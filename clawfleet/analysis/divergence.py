"""The first step at which two arms acted differently in an episode."""

from itertools import zip_longest
from typing import Any

from clawfleet.analysis.arms import Arm, Repeat
from clawfleet.analysis.plays import Play


def divergences(arm: Arm, baseline: Arm) -> list[dict[str, Any]]:
    """A row for each rollout that has a twin of the same seed; for an episode with none, the first of each arm."""
    rows = []
    for episode, theirs in baseline.episodes.items():
        if not (ours := arm.episodes.get(episode)):
            continue
        twins: list[tuple[Repeat | None, Play, Play]]
        twins = [(repeat, ours[repeat], play) for repeat, play in theirs.items() if repeat in ours]
        for repeat, own, other in twins or [(None, next(iter(ours.values())), next(iter(theirs.values())))]:
            seed, rollout = repeat[:2] if repeat else (None, None)
            rows.append({"episode": episode, "seed": seed, "rollout": rollout, **_first_difference(own, other)})
    return rows


def _first_difference(own: Play, other: Play) -> dict[str, Any]:
    row = {"status": "same", "step": None, "action": None, "baseline_action": None}
    if own.actions is None or other.actions is None:
        return row | {"status": "unreadable"}
    for step, (ours, theirs) in enumerate(zip_longest(own.actions, other.actions)):
        if not ours or not theirs or (ours.skill, ours.condition) != (theirs.skill, theirs.condition):
            texts = {"action": ours and ours.text, "baseline_action": theirs and theirs.text}
            return {"status": "diverged", "step": step, **texts}
    return row
