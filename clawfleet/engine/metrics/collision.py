"""Collisions: contacts with fixed things above the floor of the spawn. Stairs and seats count, as in the paper."""

from collections.abc import Iterable, Sequence
from typing import Any

from clawfleet.engine.metrics.rules import PAPER_SCORING, Scoring
from clawfleet.engine.skeleton import POSE_JOINTS
from clawfleet.engine.world.readings import Contact

GROUPS = ("hand_arm", "torso", "leg", "head")

_STEMS = {
    "head": ("head", "jaw", "eye"),
    "hand_arm": ("collar", "shoulder", "elbow", "wrist", "index", "middle", "pinky", "ring", "thumb"),
    "leg": ("hip", "knee", "ankle", "foot"),
}
_GROUP_OF = {link: group for group, stems in _STEMS.items() for link in POSE_JOINTS if any(s in link for s in stems)}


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
    rules: Scoring = PAPER_SCORING,
) -> dict[str, Any]:
    floor, source = select_floor(body_min_y, floor_hits, rules.floor_select_epsilon_m)
    depth = max([0.0, *(-contact.distance for contact in at_reset)])
    groups = [colliding_groups(contacts, floor, rules.fixed_contact_min_height_m) for contacts in steps]
    colliding = sum(map(bool, groups))
    count = max(1, len(steps))
    return {
        "initial_penetration_depth_m": depth,
        "initial_penetration_threshold_m": rules.initial_penetration_threshold_m,
        "initial_penetration_detected": depth > rules.initial_penetration_threshold_m,
        "initial_penetration_excluded": False,
        "episode_floor_y": floor,
        "episode_floor_source": source,
        "collision_contact_source": "post_physics_30hz",
        "collision_step_fraction": colliding / count,
        "collision_steps": colliding,
        "motion_steps": len(steps),
        "fixed_contact_min_height_m": rules.fixed_contact_min_height_m,
        "by_body_group_step_fraction": {group: sum(group in hit for hit in groups) / count for group in GROUPS},
    }
