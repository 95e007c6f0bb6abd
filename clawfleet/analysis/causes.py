"""How hard a HumanCLAW episode is, and why it failed.

Difficulty comes from the shortest route to a target. Its cut-offs are the paper's, and the other constants are ours.
The root cause is the first rule of the paper's Table 7 that holds, at the first stage that the episode failed.
"""

import json
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from clawfleet.analysis.maps.scene_map import SceneMap
from clawfleet.engine.metrics.score import TRAIL_FILE, TRAIL_VERSION, Trail, pelvis_gaps, trail_of
from clawfleet.engine.store import journal
from clawfleet.engine.store.trajectories import AFTER, BEFORE, TrajectoryFile
from clawfleet.engine.world.body import HUMANOID
from clawfleet.engine.world.frames import swap_frame
from clawfleet.errors import InputError, unknown_version

T = TypeVar("T")

RECONSTRUCTION = (
    "Difficulty and causes are a reconstruction: the authors published their rules, but neither labels nor code."
)
TIERS = ("easy", "medium", "hard")
PUBLISHED_TIERS = {"easy": 281, "medium": 559, "hard": 378}  # of the 1,218 HSSD episodes

_CUT_OFFS = ((3.5, 8.0), (2, 5), (2.5, 5.0))  # the highest easy and medium value of each field of Difficulty
_TURN = np.radians(30)
_NEAR_M = 1.0  # an obstacle counts within this distance of the route
_TOLERANCE_M = 0.25  # of the simplified route
_SPACING_M = 0.5  # between the points where obstacles are counted
_IN_THE_WAY_M = (0.1, 0.5)  # above the floor; an obstacle reaches into this band, unlike rugs and things on tables
_RELEASE_SHIFT = (0.00312, -0.35141, 0.01204)  # from a saved translation to the pelvis, for the release's bodies
_MOVES = ("walk_forward", "side_walk", "step_back", "step_climb_up", "step_climb_down")


class Difficulty(NamedTuple):
    route_m: float
    choice_points: int
    obstacles: float

    @property
    def tier(self) -> str:
        """From the sum of the three measures' tiers, each 0 to 2: up to 1 is easy, up to 3 medium, and more is hard."""
        return TIERS[min(sum(map(bisect_left, _CUT_OFFS, self)) // 2, 2)]


def difficulty(scene_map: SceneMap, category: str, start: ArrayLike) -> Difficulty | None:
    """None if no route leads from `start`, a point on the floor, to a target."""
    if not (nodes := scene_map.route_nodes(category, start)):
        return None
    route = scene_map.points[nodes].astype(float)
    rooms = len(set(scene_map.rooms[nodes].tolist()) - {-1})
    return Difficulty(
        route_m=round(float(scene_map.routes[category].metres[nodes[0]]), 3),
        choice_points=_turn_count(_simplified(route[:, ::2])) + max(rooms, 1),
        obstacles=round(_mean_obstacles(route, scene_map.obstacles), 3),
    )


def _simplified(line: np.ndarray) -> np.ndarray:
    """The Douglas-Peucker simplification of a polyline."""
    if len(line) < 3:
        return line
    chord, offsets = line[-1] - line[0], line - line[0]
    along = np.clip(offsets @ chord / max(chord @ chord, 1e-12), 0, 1)
    gaps = np.linalg.norm(offsets - along[:, None] * chord, axis=1)
    if gaps[far := int(gaps.argmax())] <= _TOLERANCE_M:
        return line[[0, -1]]
    return np.concatenate([_simplified(line[: far + 1])[:-1], _simplified(line[far:])])


def _turn_count(line: np.ndarray) -> int:
    bearings = np.arctan2(*np.diff(line, axis=0).T)
    return int((abs(np.diff(np.unwrap(bearings))) > _TURN).sum())


def _mean_obstacles(route: np.ndarray, boxes: np.ndarray) -> float:
    walked = np.r_[0, np.linalg.norm(np.diff(route[:, ::2], axis=0), axis=1).cumsum()]
    samples = route[walked.searchsorted(np.arange(0, max(walked[-1], 1e-9), _SPACING_M))][:, None]
    low, high = boxes[:, 0] - samples, boxes[:, 1] - samples  # (samples, boxes, 3)
    near = np.linalg.norm(np.maximum(np.maximum(low, -high), 0)[..., ::2], axis=-1) <= _NEAR_M
    return float((near & (high[..., 1] > _IN_THE_WAY_M[0]) & (low[..., 1] < _IN_THE_WAY_M[1])).sum(axis=1).mean())


# Reading an episode's trail


def read_trail(folder: Path, journal_file: Path | None, generated: bool) -> Trail | None:
    """An episode's trail from its own file, or else its journal, or else as far as its replay files show it."""
    shift = HUMANOID.shift if generated else _RELEASE_SHIFT
    return _stored_trail(folder / TRAIL_FILE) or _journal_trail(journal_file) or _replay_trail(folder, shift)


def _stored_trail(path: Path) -> Trail | None:
    try:
        row = json.loads(path.read_bytes())
        if (version := row["version"]) <= TRAIL_VERSION:
            return Trail.model_validate(row)
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
    raise InputError(f"trail {path}: {unknown_version(version, TRAIL_VERSION)}")


def _journal_trail(path: Path | None) -> Trail | None:
    try:
        log = journal.read(path)[0] if path else None
    except InputError:
        return None
    return trail_of(log) if log and log.finished else None


def _replay_trail(folder: Path, shift: ArrayLike) -> Trail | None:
    try:
        before = TrajectoryFile(folder / BEFORE, ("step_action_skill", "initial_human_transl"))
        after = TrajectoryFile(folder / AFTER, ("transl", "step_starts", "step_lengths"))
        later = after.numbers("transl", None, 3)[after.indices("step_starts") + after.indices("step_lengths") - 1]
        pelvis = swap_frame(np.vstack([before.arrays["initial_human_transl"], later]) + np.asarray(shift))
        return Trail(skills=list(before.texts("step_action_skill")), pelvis=pelvis.tolist())
    except (InputError, ValueError, LookupError, TypeError):
        return None


# Root causes


class NotRecordedError(Exception):
    """The rollout lacks what a rule needs."""


def _known(value: T | None) -> T:
    if value is None:
        raise NotRecordedError
    return value


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What the rules ask about an episode. An answer is computed only if a rule asks for it."""

    category: str
    success: dict[str, Any]  # that section of `metrics.json`
    trail: Callable[[], Trail | None]
    scene_map: SceneMap | None  # also None if the map has no route from the start
    start_m: float | None  # the geodesic distance at the start

    def scored(self, name: str) -> Any:
        """A field of the episode's `success` metrics."""
        return _known(self.success[name])

    def recorded(self, name: str) -> Any:
        """A field of the episode's trail."""
        return _known(getattr(_known(self.trail()), name))

    def nearest_m(self) -> float:
        trail = _known(self.trail())
        return min(trail.target_gaps or pelvis_gaps(trail.pelvis, _known(self.scene_map).routes[self.category].targets))

    def in_view(self) -> list[bool]:
        return [pixels >= self.scored("find_pixel_threshold") for pixels in self.recorded("pixels")]

    def stuck(self, steps: int = 8, metres: float = 0.1) -> bool:
        """Whether that many moves in a row each covered less than `metres`."""
        moved = np.linalg.norm(np.diff(self._path(), axis=0), axis=1)
        return bool(_windows(np.isin(self.recorded("skills"), _MOVES) & (moved < metres), steps).any())

    def boxed_in(self, steps: int, metres: float) -> bool:
        busy = _windows(np.isin(self.recorded("skills"), (*_MOVES, "turn")), steps)
        if not busy.any():
            return False
        extents = np.ptp(sliding_window_view(self._path(), steps + 1, axis=0), axis=-1)
        return bool((busy & (extents.max(axis=1) <= metres)).any())

    def turned_back(self, below: float, above: float) -> bool:
        """Whether the geodesic distance fell under the share `below` of its first value, and ended over `above`."""
        left = _known(self.scene_map).geodesics(self.category, self.recorded("pelvis"))
        return bool(left.min() < below * left[0] and left[-1] > above * left[0])

    def left_the_seat(self) -> bool:
        if not self.scored("n_sit"):
            return False
        # Nav passed, so the agent stopped, and Interact failed only for want of contact in the last frame.
        return self.scored("geo_interact_sr") or self.recorded("sat_on_target")

    def _path(self) -> np.ndarray:
        return np.array(self.recorded("pelvis"))[:, ::2]


def _windows(holds: np.ndarray, length: int) -> np.ndarray:
    """For each window of that many steps, whether `holds` is true throughout."""
    counts = np.r_[0, holds.cumsum()]
    return counts[length:] - counts[:-length] == length


class Cause(NamedTuple):
    stage: str
    name: str
    meaning: str


_STUCK = "8 moves in a row each covered less than 0.1 m"
# stage: its rules in order, as (name, meaning, test)
_RULES: dict[str, list[tuple[str, str, Callable[[Evidence], bool]]]] = {
    "find": [
        ("in view, unseen", "the agent had the target in view and never said so", lambda e: e.scored("geo_find_sr")),
        ("near, not in view", "the pelvis came within 1.5 m of a target", lambda e: e.nearest_m() <= 1.5),
        ("too far", "the route to the nearest target was over 20 m long", lambda e: _known(e.start_m) > 20),
        ("stuck", _STUCK, Evidence.stuck),
        ("ineffective", "25 moves or turns in a row stayed in a 2 m square", lambda e: e.boxed_in(steps=25, metres=2)),
        (
            "gave up",
            "the body got over half way, but ended with over 60% of the route left",
            lambda e: e.turned_back(0.5, 0.6),
        ),
        ("poor exploration", "the target never came into view, and no other rule applies", lambda e: True),
    ],
    "nav": [
        (
            "arrived unaware",
            "the pelvis came within 0.2 m of a target, but the agent never stopped",
            lambda e: not e.scored("active_stop") and e.nearest_m() <= 0.2,
        ),
        (
            "stopped far",
            "the agent stopped, but the pelvis was never within 0.2 m of a target",
            lambda e: e.scored("active_stop") and e.nearest_m() > 0.2,
        ),
        ("found late", "the target first came into view after step 70", lambda e: not any(e.in_view()[:71])),
        ("stuck", f"the target was in the last image, and {_STUCK}", lambda e: e.in_view()[-1] and e.stuck()),
        ("ineffective", "the target was in the last image, but was not reached", lambda e: e.in_view()[-1]),
        (
            "hallucinated",
            "the agent claimed to see a target that was not in the last image",
            lambda e: e.recorded("claimed_last"),
        ),
        ("lost", "at the end the target was neither in view nor claimed", lambda e: True),
    ],
    "interact": [
        ("sat, then rose", "the pelvis touched the target in a sit, but not at the end", Evidence.left_the_seat),
        (
            "sat on air",
            "the agent sat, and the pelvis touched nothing from then on",
            lambda e: e.scored("n_sit") and not e.recorded("sat_on_anything"),
        ),
        ("wrong place", "the agent sat on something other than a target", lambda e: e.scored("n_sit")),
        ("never sat", "the agent stopped by the target without sitting", lambda e: True),
    ],
}
_UNDETERMINED = ("undetermined", "a rule needs something that was not recorded")


def _key(stage: str, name: str) -> str:
    return f"{stage}_{name.replace(',', '').replace(' ', '_')}"


CAUSES = {
    _key(stage, name): Cause(stage, name, meaning)
    for stage, rules in _RULES.items()
    for name, meaning in (*(rule[:2] for rule in rules), _UNDETERMINED)
}


def failed_stage(success: dict[str, Any]) -> str | None:
    passed = {
        "find": success["find_sr"],
        "nav": success["nav_sr_20cm"],
        "interact": success["interact_sr"] or not success["is_interact_episode"],
    }
    return next((stage for stage, holds in passed.items() if not holds), None)


def root_cause(evidence: Evidence) -> str | None:
    """A key of `CAUSES`, or None for a success. A rule that cannot be checked is never skipped for a later one."""
    if not (stage := failed_stage(evidence.success)):
        return None
    try:
        return _key(stage, next(name for name, _, holds in _RULES[stage] if holds(evidence)))
    except NotRecordedError:
        return _key(stage, _UNDETERMINED[0])
