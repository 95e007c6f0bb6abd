"""An order of episodes whose every prefix is a fair sample.

Early stopping: which models need no more episodes.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import permutations
from typing import Annotated, Any

from pydantic import Field, field_validator

from clawfleet.analysis.base import EpisodeMetrics, Verdict
from clawfleet.analysis.humanclaw import rate_named
from clawfleet.analysis.results import SUCCESS
from clawfleet.analysis.statistics import LeadTest, rate_bounds
from clawfleet.engine.metrics.score import SEAT_METRICS
from clawfleet.engine.tasks.episode import SEAT_CATEGORIES, Episode
from clawfleet.errors import InputError
from clawfleet.utils.strict_model import StrictModel


def screening_order(episodes: Sequence[Episode], seed: int) -> list[Episode]:
    """Scenes take turns in proportion to their size, and within a scene so do categories.

    It depends on the set of episodes and not on their order.
    """
    draw = random.Random(f"screening {seed}")
    scenes: dict[str, dict[str, list[Episode]]] = defaultdict(lambda: defaultdict(list))
    for episode in sorted(episodes, key=lambda episode: episode.key):
        scenes[episode.scene_id][episode.object_category].append(episode)

    def shuffled(group: list[Episode]) -> list[Episode]:
        return sorted(group, key=lambda _: draw.random())  # only random() is promised to stay across Python versions

    def interleaved(groups: list[list[Episode]]) -> list[Episode]:
        places = [((turn + draw.random()) / len(group), e) for group in groups for turn, e in enumerate(group)]
        return [episode for _, episode in sorted(places, key=lambda place: place[0])]

    return interleaved([interleaved([*map(shuffled, scene.values())]) for scene in scenes.values()])


class EarlyStop(StrictModel):
    metric: str = "nav_sr_20cm"
    width: Annotated[float, Field(ge=0, le=100)] = 10  # of the whole interval, in points; 0 never stops for it
    behind: bool = True  # stop a model that is clearly behind another
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.95
    min_episodes: Annotated[int, Field(ge=0)] = 0
    seed: int = 0  # of the order

    @field_validator("metric", mode="before")
    @classmethod
    def _is_a_success_rate(cls, name: Any) -> str:
        return rate_named(str(name), SUCCESS)


@dataclass
class _RunEvidence:
    outcomes: dict[str, bool] = field(default_factory=dict)
    prefix: int = 0  # episodes of the order that are finished, with no gap
    counted: list[int] = field(default_factory=list)  # the outcomes of those that count toward the metric
    stop: tuple[int, int] | None = None  # the earliest: how many were counted, and the rival's place or _NARROW


_NARROW = -1


class EarlyStopper:
    """A verdict depends on which outcomes have been recorded, never on the order in which they came.

    No arm waits for another. So a slower rival that catches up can move a verdict to a shorter prefix.
    """

    def __init__(self, rule: EarlyStop, episodes: Sequence[Episode], arms: Sequence[str]) -> None:
        self._rule, self._keys, self._names = rule, [episode.key for episode in episodes], list(arms)
        self._counts = [
            rule.metric not in SEAT_METRICS or episode.object_category in SEAT_CATEGORIES for episode in episodes
        ]
        self._lengths = [place + 1 for place, counts in enumerate(self._counts) if counts]  # of the prefix, at each
        if not self._lengths:
            raise InputError(f"early_stop: metric: no episode counts toward {rule.metric}")
        self._arms = {name: _RunEvidence() for name in arms}
        self._leads = {pair: LeadTest(len(self._lengths)) for pair in permutations(arms, 2) if rule.behind}
        self._enough = len(self._leads) / (1 - rule.confidence)  # every pair, both ways, shares one error rate

    def record(self, arm: str, episode_key: str, metrics: EpisodeMetrics) -> None:
        """`metrics` is the episode's `metrics.json`. It may bring about a verdict on any arm."""
        own = self._arms[arm]
        own.outcomes[episode_key] = bool(metrics["scores" if "task" in metrics else "success"][self._rule.metric])
        while own.prefix < len(self._keys) and (key := self._keys[own.prefix]) in own.outcomes:
            own.prefix += 1
            if self._counts[own.prefix - 1]:
                own.counted.append(own.outcomes[key])
                self._look(arm)

    def verdict(self, arm: str) -> Verdict | None:
        """None while the arm should go on, and once it has finished every episode, since nothing is then left out."""
        own = self._arms[arm]
        if not own.stop or own.prefix == len(self._keys):
            return None
        seen, rival = own.stop
        low, high = self._bounds(own, seen)
        why = f"known to within {high - low:.1f} points" if rival == _NARROW else f"behind {self._names[rival]}"
        return Verdict(
            reason=f"{SUCCESS[self._rule.metric]} is {why}",
            judged=self._keys[: self._lengths[seen - 1]],
            estimate=100 * sum(own.counted[:seen]) / seen,
            low=low,
            high=high,
        )

    def _look(self, name: str) -> None:
        own = self._arms[name]
        seen = len(own.counted)
        if self._rule.width and self._may_stop(own, seen, _NARROW):
            low, high = self._bounds(own, seen)
            if high - low <= self._rule.width:
                own.stop = seen, _NARROW
        for other, theirs in self._arms.items() if self._leads else ():
            if other != name and len(theirs.counted) >= seen:
                self._bet(name, other, seen)
                self._bet(other, name, seen)

    def _bet(self, leader: str, trailer: str, seen: int) -> None:
        ahead, behind = self._arms[leader], self._arms[trailer]
        if behind.stop and behind.stop[0] < seen:
            return
        evidence = self._leads[leader, trailer].add(ahead.counted[seen - 1] - behind.counted[seen - 1])
        if evidence >= self._enough and self._may_stop(behind, seen, rival := self._names.index(leader)):
            behind.stop = seen, rival

    def _may_stop(self, arm: _RunEvidence, seen: int, rival: int) -> bool:
        return self._lengths[seen - 1] >= self._rule.min_episodes and (not arm.stop or (seen, rival) < arm.stop)

    def _bounds(self, arm: _RunEvidence, seen: int) -> tuple[float, float]:
        return rate_bounds(sum(arm.counted[:seen]), seen, len(self._lengths), 1 - self._rule.confidence)
