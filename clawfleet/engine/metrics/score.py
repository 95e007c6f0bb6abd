"""The benchmark's metrics: `score` computes an episode's `metrics.json`, and `summarise` averages many of those.

Two more things are computed from a journal to explain a score: the health counts, and the `Trail` in `trail.json`. The
token counts in the `cost` section come from `spend.py`.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, Field, model_validator
from scipy.ndimage import uniform_filter1d
from scipy.spatial.transform import Rotation

from clawfleet.engine.metrics.config import PAPER_SCORING, ScoringConfig
from clawfleet.engine.metrics.spend import cost_scores
from clawfleet.engine.records import Call, EpisodeLog
from clawfleet.engine.skeleton import FPS, GROUP_STEMS, POSE_JOINTS
from clawfleet.engine.tasks.episode import SEAT_CATEGORIES
from clawfleet.engine.world.interface import Contact

Metrics = dict[str, Any]

TRAIL_FILE, TRAIL_VERSION = "trail.json", 1
BODY_GROUPS = ("hand_arm", "torso", "leg", "head")
_SUCCESS_METRICS = ("find_sr", "geo_find_sr", "nav_sr_20cm", "geo_nav_sr_20cm", "nav_sr_1m")
SEAT_METRICS = ("interact_sr", "geo_interact_sr")  # averaged only over episodes that ask to sit

_GROUP_OF = {
    link: group for group, stems in GROUP_STEMS.items() for link in POSE_JOINTS if any(s in link for s in stems)
}

_ALIASES = {
    "bed": ("bed", "mattress"),
    "couch": ("couch", "sofa", "loveseat", "sectional"),
    "toilet": ("toilet", "commode"),
    "chair": ("chair", "armchair", "stool", "seat"),
    "tv": ("tv", "television", "screen", "monitor"),
    "potted_plant": ("potted plant", "plant", "flower pot", "flowerpot"),
}
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+")
_NEGATOR = re.compile(r"\b(?:no|not|cannot|can't|don't|isn't|aren't|n't|without|unable|none)\b", re.IGNORECASE)

_FALL_M = 5.0  # a drop of more than any storey below the spawn point: the body has left the world
_MAX_M = 1e9
_IGNORED_HEIGHT_M = 1.0  # above and below the pelvis

Metres = Annotated[float, Field(ge=-_MAX_M, le=_MAX_M)]


def score(log: EpisodeLog) -> dict[str, Any]:
    """The contents of a finished episode's `metrics.json`."""
    if not log.finished:
        raise ValueError("an unfinished episode has no score")
    episode, spawn, config = log.start.episode, log.start.spawn, log.start.scoring
    category = episode.object_category
    views = log.views
    stopped = log.steps[-1].decision.is_active_stop
    sightings = [(views[s.step].target_pixels, s.decision.visible_state) for s in log.steps]
    motions = [
        (step.decision.action.skill, ends_seated(move.played.contacts, spawn.targets, len(move.chunk)))
        for step, move in zip(log.steps, log.moves, strict=False)
    ]
    contacts = [move.played.contacts for move in log.moves]
    return {
        "schema": "humanclaw_paper_metrics_v1",
        "profile": log.profile,
        "episode": {
            "episode_id": episode.episode_id,
            "scene_id": episode.scene_id,
            "object_category": category,
            "rollout_index": episode.rollout,
        },
        "success": {
            **find_scores(category, sightings, config),
            **nav_scores(box_distance(views[-1].body_points, views[-1].target_boxes), stopped, config),
            **interact_scores(category, motions, stopped),
        },
        "body_scene": {
            "physical_metrics_eligible": True,
            **collision_scores(spawn.body_min_y, spawn.floor_hits, spawn.contacts, contacts, config),
            **_disturbance(log),
        },
        "action_quality": {"motion_jerk_m_s3": motion_jerk(log.generated, config)},
        "cost": cost_scores([(call.prompt_chars, call.reply) for call in log.calls], len(log.steps)),
    }


def summarise(episodes: Sequence[Metrics]) -> Metrics:
    """The contents of `metrics_summary.json`, from each episode's `metrics.json`."""
    success = [episode.get("success", {}) for episode in episodes]
    interact = [row for row in success if row.get("is_interact_episode")]
    physical = [episode for episode in episodes if episode.get("body_scene", {}).get("physical_metrics_eligible")]
    scenes = [episode["body_scene"] for episode in physical]
    by_group = [scene.get("by_body_group_step_fraction", {}) for scene in scenes]
    costs = [episode.get("cost", {}) for episode in episodes]
    return {
        "schema": "humanclaw_paper_metrics_summary_v1",
        "counts": {
            "episodes": len(episodes),
            "interact_episodes": len(interact),
            "physical_metric_episodes": len(physical),
            "initial_penetration_excluded": len(episodes) - len(physical),
        },
        "high_level_success_percent": {
            **{key: _rate(success, key) for key in _SUCCESS_METRICS},
            **{key: _rate(interact, key) for key in SEAT_METRICS},
        },
        "body_scene": {
            "collision_step_percent": _percent(scenes, "collision_step_fraction"),
            "collision_by_body_group_percent": {group: _percent(by_group, group) for group in BODY_GROUPS},
            "disturbed_objects_per_episode": _mean(s.get("affected_dynamic_object_count") for s in scenes),
            "disturbed_object_path_length_mean_m": _ratio(
                scenes, "affected_object_path_length_sum_m", "mapped_affected_dynamic_object_count"
            ),
        },
        "action_quality": {
            "motion_jerk_m_s3": _mean(e.get("action_quality", {}).get("motion_jerk_m_s3") for e in physical)
        },
        "cost": {
            "average_steps": _mean(cost.get("decision_steps") for cost in costs),
            "input_tokens_per_step": _ratio(costs, "input_tokens", "decision_steps"),
            "visible_output_tokens_per_step": _ratio(costs, "visible_output_tokens", "decision_steps"),
            "token_sources": sorted({str(cost.get("token_source")) for cost in costs}),
        },
    }


def without_own_metrics(row: dict[str, Any]) -> dict[str, Any]:
    """An episode's scores or a summary without the section "own", which holds metrics that the release lacks."""
    return {key: value for key, value in row.items() if key != "own"}


# The individual metrics


def acknowledges(category: str, visible_state: Any) -> bool:
    """Whether the planner says that it sees the target.

    The published scores depend on this loose rule, by which "bedroom" mentions a bed and "never" is no negation.
    """
    words = ("target", *_ALIASES.get(category, (category.replace("_", " "),)))
    return any(
        any(word in sentence.lower() for word in words) and not _NEGATOR.search(sentence)
        for sentence in _SENTENCE_END.split(str(visible_state or "").strip())
    )


def find_scores(
    category: str, sightings: Sequence[tuple[int, Any]], config: ScoringConfig = PAPER_SCORING
) -> dict[str, Any]:
    """FindSR: the target was in the image, and the planner said so in the same step.

    `sightings` holds (target pixels, visible_state) for each decision.
    """
    said_in_view = [said for pixels, said in sightings if pixels >= config.find_pixel_threshold]
    return {
        "find_sr": any(acknowledges(category, said) for said in said_in_view),
        "geo_find_sr": bool(said_in_view),
        "max_target_pixel_count": max((pixels for pixels, _ in sightings), default=0),
        "find_pixel_threshold": config.find_pixel_threshold,
    }


def box_distance(points: ArrayLike, boxes: ArrayLike) -> float:
    """The least distance from any of (N, 3) points to any of (M, 2, 3) axis-aligned boxes."""
    at = np.asarray(points, dtype=np.float64).reshape(-1, 1, 3)
    corners = np.sort(np.asarray(boxes, dtype=np.float64).reshape(-1, 2, 3), axis=1)
    if not len(at) or not len(corners):
        raise ValueError("a distance needs at least one body point and one target")
    gaps = np.maximum(np.maximum(corners[:, 0] - at, at - corners[:, 1]), 0.0)
    return float(np.linalg.norm(gaps, axis=-1).min())


def nav_scores(distance: float, active_stop: bool, config: ScoringConfig = PAPER_SCORING) -> dict[str, Any]:
    """NavSR: the body ends next to a target, and the agent chose to stop."""
    return {
        "nav_sr_20cm": distance <= config.nav_distance_m and active_stop,
        "geo_nav_sr_20cm": distance <= config.nav_distance_m,
        "nav_sr_1m": distance < config.nav_relaxed_distance_m and active_stop,
        "final_body_target_aabb_distance_m": distance,
        "active_stop": active_stop,
    }


def pelvis_contacts(contacts: Iterable[Contact]) -> list[Contact]:
    return [contact for contact in contacts if contact.part.lower() in ("pelvis", "base")]


def ends_seated(contacts: Iterable[Contact], targets: Collection[str], frames: int) -> bool:
    """Whether the pelvis touches a target in the last frame, or in Habitat any object made from a target's template."""
    templates = [target.partition(":")[0].rstrip("_") for target in targets if ":" in target]
    seats = {c.other for c in pelvis_contacts(contacts) if c.frame == frames - 1}
    return any(seat in targets or any(template in seat for template in templates) for seat in seats)


def interact_scores(category: str, motions: Sequence[tuple[str, bool]], active_stop: bool) -> dict[str, Any]:
    """InteractSR: the agent sat, and its pelvis rests on a target when it stops.

    `motions` holds (skill, ends seated) for each motion step.
    """
    sits = [seated for skill, seated in motions if skill == "sit"]
    asked = category in SEAT_CATEGORIES
    return {
        "is_interact_episode": asked,
        "interact_sr": asked and active_stop and bool(sits) and motions[-1][1],
        "geo_interact_sr": asked and any(sits),
        "n_sit": len(sits),
    }


def select_floor(body_min_y: float, hits: Iterable[float], epsilon: float) -> tuple[float, str]:
    below = [y for y in hits if y <= body_min_y + epsilon]
    return (max(below), "spawn_raycast") if below else (body_min_y, "agent_min_y_fallback")


def colliding_groups(contacts: Iterable[Contact], floor: float, clearance: float) -> set[str]:
    return {_GROUP_OF.get(c.part, "torso") for c in contacts if not c.dynamic and c.height - floor > clearance}


def collision_scores(
    body_min_y: float,
    floor_hits: Iterable[float],
    at_reset: Iterable[Contact],
    steps: Sequence[Iterable[Contact]],
    config: ScoringConfig = PAPER_SCORING,
) -> dict[str, Any]:
    """Contacts with fixed objects above the floor of the spawn point. Stairs and seats count, as in the paper."""
    floor, source = select_floor(body_min_y, floor_hits, config.floor_select_epsilon_m)
    depth = max([0.0, *(-contact.distance for contact in at_reset)])
    groups = [colliding_groups(contacts, floor, config.fixed_contact_min_height_m) for contacts in steps]
    colliding = sum(map(bool, groups))
    count = max(1, len(steps))
    return {
        "initial_penetration_depth_m": depth,
        "initial_penetration_threshold_m": config.initial_penetration_threshold_m,
        "initial_penetration_detected": depth > config.initial_penetration_threshold_m,
        "initial_penetration_excluded": False,
        "episode_floor_y": floor,
        "episode_floor_source": source,
        "collision_contact_source": "post_physics_30hz",
        "collision_step_fraction": colliding / count,
        "collision_steps": colliding,
        "motion_steps": len(steps),
        "fixed_contact_min_height_m": config.fixed_contact_min_height_m,
        "by_body_group_step_fraction": {group: sum(group in hit for hit in groups) / count for group in BODY_GROUPS},
    }


def disturbance_scores(
    touches: Iterable[tuple[int, str]], pairs: Iterable[tuple[int, str, str]], tracks: Mapping[str, np.ndarray]
) -> dict[str, Any]:
    """The movable objects that the body touched, directly or through other objects, and how far they then moved.

    Frames count from the start of the episode. A track is an object's (T, 3) positions, with NaN where unknown.
    """
    touched: dict[int, set[str]] = defaultdict(set)
    touching: dict[int, list[tuple[str, str]]] = defaultdict(list)
    for frame, name in touches:
        touched[frame].add(name)
    for frame, a, b in pairs:
        touching[frame].append((a, b))

    first_frame: dict[str, int] = {}
    for frame in sorted({*touched, *touching}):
        for name in touched[frame]:
            first_frame.setdefault(name, frame)
        # The disturbance spreads along this frame's contacts between an affected object and one that is not.
        while spreading := [(a, b) for a, b in touching[frame] if (a in first_frame) != (b in first_frame)]:
            for name in chain(*spreading):
                first_frame.setdefault(name, frame)

    lengths = [
        _path_length(tracks[name][frame:])
        for name, frame in sorted(first_frame.items())
        if name in tracks and np.isfinite(tracks[name]).all(axis=1).any()
    ]
    direct = len(set().union(*touched.values()))
    return {
        "affected_dynamic_object_count": len(first_frame),
        "direct_dynamic_object_count": direct,
        "indirect_dynamic_object_count": len(first_frame) - direct,
        "mapped_affected_dynamic_object_count": len(lengths),
        "affected_object_path_length_sum_m": sum(lengths, 0.0),
        "affected_object_path_length_mean_m": sum(lengths) / len(lengths) if lengths else None,
    }


def _path_length(track: np.ndarray) -> float:
    known = track[np.isfinite(track).all(axis=1)].astype(np.float64)
    return float(np.linalg.norm(np.diff(known, axis=0), axis=1).sum())


def motion_jerk(xb_world_75: np.ndarray, config: ScoringConfig) -> float | None:
    """The jerk of the generated motion in m/s³, before physics and with the body held rigid. None if it is too short.

    It is the mean over all frames and the 22 rest joints.
    """
    stride = config.jerk_stride
    if len(xb_world_75) <= 3 * stride:
        return None
    root = xb_world_75[:, :6].astype(np.float64)
    joints = config.rest_joints @ Rotation.from_rotvec(root[:, 3:]).as_matrix().transpose(0, 2, 1) + root[:, None, :3]
    change = uniform_filter1d(joints, config.jerk_smooth_window, axis=0, mode="nearest")
    for _ in range(3):
        change = change[stride:] - change[:-stride]
    return float(np.linalg.norm(change, axis=-1).mean() / (stride / FPS) ** 3)


def _disturbance(log: EpisodeLog) -> dict[str, Any]:
    touches, pairs, first = [], [], 0
    for move in log.moves:
        touches += [(first + contact.frame, contact.other) for contact in move.played.contacts if contact.dynamic]
        pairs += [(first + frame, a, b) for frame, a, b in move.played.pairs]
        first += len(move.chunk)
    tracks = log.poses.object_position.transpose(1, 0, 2)
    return disturbance_scores(touches, pairs, dict(zip(log.start.spawn.object_names, tracks, strict=True)))


def _mean(values: Iterable[float | None]) -> float | None:
    # fsum is exact, so the result does not depend on the order in which episodes finished.
    known = [value for value in values if value is not None and math.isfinite(value)]
    return math.fsum(known) / len(known) if known else None


def _rate(rows: Sequence[Metrics], key: str) -> float | None:
    return 100.0 * sum(bool(row.get(key)) for row in rows) / len(rows) if rows else None


def _percent(rows: Sequence[Metrics], key: str) -> float | None:
    return 100.0 * (_mean(row.get(key) for row in rows) or 0.0) if rows else None


def _ratio(rows: Sequence[Metrics], numerator: str, denominator: str) -> float | None:
    total = math.fsum(row.get(denominator) or 0 for row in rows)
    return math.fsum(row.get(numerator) or 0 for row in rows) / total if total else None


# Health counts and trails


def episode_health(log: EpisodeLog) -> dict[str, float]:
    """Counts that show how far a score can be trusted, and where the time went. They can be summed over episodes."""
    decisions = [step.decision for step in log.steps]
    heights = [view.root[1] for view in log.views]
    misreadings = {
        "actions_misread": sum(d.misreadings.count("other_action") for d in decisions),
        "actions_guessed": sum(d.misreadings.count("guess") for d in decisions),
    }
    tool_counts = {
        "calls_rejected": sum(len(d.rejections or ()) for d in decisions),
        "turns_ended_early": sum(d.early_end == "turn_ended" for d in decisions),
        "attempts_used_up": sum(d.early_end == "attempts_used" for d in decisions),
    }
    return {
        "steps": len(decisions),
        **call_health(log.calls),
        "planner_fallbacks": sum(d.fallback == "planner" for d in decisions),
        "verifier_fallbacks": sum(d.fallback == "verifier" for d in decisions),
        "broken_replies_read_as_stop": sum(d.salvaged and d.proposed.is_stop for d in decisions),
        **(misreadings if log.start.settings_digest else {}),  # an older journal does not record them
        **(tool_counts if any(d.rejections is not None for d in decisions) else {}),
        "verifier_overrides": sum(d.action != d.proposed for d in decisions),
        "falls": int(heights[0] - min(heights) > _FALL_M),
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


class Trail(BaseModel, frozen=True):
    """What the analysis of failure causes needs of each step, so that it does not have to read the journal.

    A field is None if it was not recorded, as in the release's rollouts.
    """

    version: int = TRAIL_VERSION
    skills: list[str]  # of each motion step
    pelvis: list[tuple[Metres, Metres, Metres]]  # at the reset, then after each motion step
    target_gaps: list[Metres] | None = None  # from the pelvis to the nearest target, at the same moments
    pixels: list[int] | None = None  # of the targets, at each decision
    claimed_last: bool | None = None  # the last decision acknowledged the target
    sat_on_target: bool | None = None  # in any frame of a sit step
    sat_on_anything: bool | None = None  # in any frame from the first sit step on

    @model_validator(mode="after")
    def _check_lengths(self) -> "Trail":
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
    """Rounds and bounds the values, so that an episode whose physics diverged can still be written."""
    return np.nan_to_num(np.asarray(values, float), nan=_MAX_M).clip(-_MAX_M, _MAX_M).round(4).tolist()


def pelvis_gaps(points: ArrayLike, boxes: ArrayLike) -> np.ndarray:
    """The distance from each pelvis position to the nearest box.

    Only height differences beyond a metre count, or a standing body would never be close to a low target.
    """
    at = np.asarray(points, float).reshape(-1, 1, 3)
    corners = np.sort(np.asarray(boxes, float), axis=1)
    gaps = np.maximum(corners[:, 0] - at, at - corners[:, 1]) - (0, _IGNORED_HEIGHT_M, 0)
    return np.linalg.norm(np.maximum(gaps, 0), axis=-1).min(axis=1)
