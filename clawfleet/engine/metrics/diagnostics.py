"""Counts that say how far an episode's score can be trusted, and where its time went. They add up across episodes.

`trail.json`: the little that the root causes need of each step, so that no analysis has to read the journal.
"""

from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, Field, model_validator

from clawfleet.engine.metrics.score import acknowledges, ends_seated, pelvis_contacts
from clawfleet.engine.records import Call, EpisodeLog

FALL_M = 5.0  # a drop below the spawn of more than any storey: the body has left the world


def episode_health(log: EpisodeLog) -> dict[str, float]:
    decisions = [step.decision for step in log.steps]
    heights = [view.root[1] for view in log.views]
    misreadings = {
        "actions_misread": sum(d.misreadings.count("other_action") for d in decisions),
        "actions_guessed": sum(d.misreadings.count("guess") for d in decisions),
    }
    return {
        "steps": len(decisions),
        **call_health(log.calls),
        "planner_fallbacks": sum(d.fallback == "planner" for d in decisions),
        "verifier_fallbacks": sum(d.fallback == "verifier" for d in decisions),
        "broken_replies_read_as_stop": sum(d.salvaged and d.proposed.is_stop for d in decisions),
        **(misreadings if log.start.settings_digest else {}),  # an older journal does not record them
        "verifier_overrides": sum(d.action != d.proposed for d in decisions),
        "falls": int(heights[0] - min(heights) > FALL_M),
        "chunks": len(log.moves),
        "batches": sum(1 / move.batch_size for move in log.moves),  # this episode's share of each
        "agent_s": sum(step.agent_s for step in log.steps),
        "motion_s": sum(move.motion_s for move in log.moves),
        "world_s": sum(move.world_s for move in log.moves),
    }


def call_health(calls: list[Call]) -> dict[str, float]:
    replies = [call.reply for call in calls]
    return {
        "calls": len(replies),
        "simulated_calls": sum(reply.simulated for reply in replies),
        "repeated_attempts": sum(call.attempt > 0 for call in calls),
        "truncations": sum(reply.truncated for reply in replies),
        "refusals": sum(reply.refused for reply in replies),
        "faults_retried": sum(len(reply.faults) for reply in replies),
        "timeouts": sum(reply.faults.count("timeout") for reply in replies),
    }


TRAIL_VERSION = 1
TRAIL_FILE = "trail.json"
_FAR_M = 1e9
_COLUMN_M = 1.0  # above and below the pelvis

Metres = Annotated[float, Field(ge=-_FAR_M, le=_FAR_M)]


class Trail(BaseModel, frozen=True):
    """None stands for what was not recorded, as in the release's rollouts."""

    version: int = TRAIL_VERSION
    skills: list[str]  # of each motion step
    pelvis: list[tuple[Metres, Metres, Metres]]  # at the reset, then after each motion step
    target_gaps: list[Metres] | None = None  # at the same moments
    pixels: list[int] | None = None  # of the targets, at each decision
    claimed_last: bool | None = None  # the last decision acknowledged the target
    sat_on_target: bool | None = None  # in any frame of a sit step
    sat_on_anything: bool | None = None  # in any frame from the first sit step on

    @model_validator(mode="after")
    def _in_step(self) -> "Trail":
        if len(self.pelvis) != len(self.skills) + 1 or [] in (self.target_gaps, self.pixels):
            raise ValueError("its lists do not cover the same steps")
        return self


def trail_of(log: EpisodeLog) -> Trail:
    targets, views = log.start.spawn.targets, log.views
    moves = [(step.decision.action.skill, step.move) for step in log.steps if step.move]
    skills = [skill for skill, _ in moves]
    sits = [move for skill, move in moves if skill == "sit"]
    since_sitting = log.moves[skills.index("sit") :] if sits else []
    return Trail(
        skills=skills,
        pelvis=_metres([view.root for view in views]),
        target_gaps=_metres([pelvis_gaps(view.root, view.target_boxes)[0] for view in views]),
        pixels=[views[step.step].target_pixels for step in log.steps],
        claimed_last=acknowledges(log.start.episode.object_category, log.steps[-1].decision.visible_state),
        sat_on_target=any(
            ends_seated(move.played.contacts, targets, frame + 1) for move in sits for frame in range(len(move.chunk))
        ),
        sat_on_anything=any(pelvis_contacts(move.played.contacts) for move in since_sitting),
    )


def _metres(values: ArrayLike) -> Any:
    """Physics that blew up must not cost an episode its folder."""
    return np.nan_to_num(np.asarray(values, float), nan=_FAR_M).clip(-_FAR_M, _FAR_M).round(4).tolist()


def pelvis_gaps(points: ArrayLike, boxes: ArrayLike) -> np.ndarray:
    """From each pelvis to the nearest box. Height counts only beyond a metre, or none would come near a low target."""
    at = np.asarray(points, float).reshape(-1, 1, 3)
    corners = np.sort(np.asarray(boxes, float), axis=1)
    gaps = np.maximum(corners[:, 0] - at, at - corners[:, 1]) - (0, _COLUMN_M, 0)
    return np.linalg.norm(np.maximum(gaps, 0), axis=-1).min(axis=1)
