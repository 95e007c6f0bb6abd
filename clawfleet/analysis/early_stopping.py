"""Early stopping: decides which runs of a sweep need no more episodes."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import permutations
from typing import Annotated

from pydantic import Field

from clawfleet.analysis.base import EpisodeMetrics, Verdict
from clawfleet.analysis.results import TASK_ANALYSES
from clawfleet.analysis.statistics import LeadTest, rate_bounds
from clawfleet.engine.tasks.episode import Episode
from clawfleet.errors import InputError
from clawfleet.utils.strict_model import StrictModel

_NARROW = -1  # in place of a rival's index: the run stops because its own interval is narrow enough


class EarlyStop(StrictModel):
    """The `[early_stop]` table of a sweep file."""

    metric: str = "nav_sr_20cm"  # the key of a success flag
    width: Annotated[float, Field(ge=0, le=100)] = 10  # of the whole interval, in points; 0 never stops for it
    behind: bool = True  # stop a model that is clearly behind another
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.95
    min_episodes: Annotated[int, Field(ge=0)] = 0
    seed: int = 0  # of the screening order


def screening_order(episodes: Sequence[Episode], seed: int) -> list[Episode]:
    """Orders episodes so that every prefix is a fair sample. The order in which they are given does not matter.

    Scenes take turns in proportion to their size, and within a scene so do categories.
    """
    draw = random.Random(f"screening {seed}")
    scenes: dict[str, dict[str, list[Episode]]] = defaultdict(lambda: defaultdict(list))
    for episode in sorted(episodes, key=lambda episode: episode.key):
        scenes[episode.scene_id][episode.object_category].append(episode)

    def shuffled(group: list[Episode]) -> list[Episode]:
        return sorted(group, key=lambda _: draw.random())  # only random() is stable across Python versions

    def interleaved(groups: list[list[Episode]]) -> list[Episode]:
        ranked = [((turn + draw.random()) / len(group), e) for group in groups for turn, e in enumerate(group)]
        return [episode for _, episode in sorted(ranked, key=lambda pair: pair[0])]

    return interleaved([interleaved([*map(shuffled, scene.values())]) for scene in scenes.values()])


@dataclass
class _RunEvidence:
    successes: dict[str, bool] = field(default_factory=dict)  # by episode key
    prefix: int = 0  # how many episodes of the order are finished, with no gap
    counted: list[int] = field(default_factory=list)  # the successes of those that count toward the metric
    stop: tuple[int, int] | None = None  # the earliest stop: how many were counted, and the rival's index or _NARROW


class EarlyStopper:
    """Gives a run a verdict once its interval is narrow enough, or it is clearly behind another run.

    A verdict depends on which episodes have been recorded, never on the order in which they came. No run waits for
    another, so a slower rival that catches up can move a verdict to a shorter prefix.
    """

    def __init__(self, rule: EarlyStop, order: Sequence[Episode], runs: Sequence[str], task: str = "humanclaw") -> None:
        self._rule, self._analysis = rule, TASK_ANALYSES[task]
        self._keys, self._names = [episode.key for episode in order], list(runs)
        self._counts = [self._analysis.counts_toward(episode, rule.metric) for episode in order]
        # The length of the prefix that ends with each episode that counts.
        self._lengths = [index + 1 for index, counts in enumerate(self._counts) if counts]
        if not self._lengths:
            raise InputError(f"early_stop: metric: no episode counts toward {rule.metric}")
        self._runs = {name: _RunEvidence() for name in runs}
        self._leads = {pair: LeadTest(len(self._lengths)) for pair in permutations(runs, 2) if rule.behind}
        self._threshold = len(self._leads) / (1 - rule.confidence)  # all pairs, both ways, share one error rate

    def record(self, run: str, episode_key: str, metrics: EpisodeMetrics) -> None:
        """Adds a finished episode, which may lead to a verdict on any run."""
        own, metric = self._runs[run], self._rule.metric
        if (success := metrics[self._analysis.scores_key].get(metric)) not in (True, False):
            raise InputError(f"early_stop: metric: expected {metric} to be true or false in {episode_key}: {success!r}")
        own.successes[episode_key] = bool(success)
        while own.prefix < len(self._keys) and (key := self._keys[own.prefix]) in own.successes:
            own.prefix += 1
            if self._counts[own.prefix - 1]:
                own.counted.append(own.successes[key])
                self._check(run)

    def verdict(self, run: str) -> Verdict | None:
        """None while the run should go on, and once it has finished every episode, since nothing is then left out."""
        own, metric = self._runs[run], self._rule.metric
        if not own.stop or own.prefix == len(self._keys):
            return None
        seen, rival = own.stop
        low, high = self._bounds(own, seen)
        why = f"known to within {high - low:.1f} points" if rival == _NARROW else f"behind {self._names[rival]}"
        return Verdict(
            reason=f"{self._analysis.success.get(metric, metric)} is {why}",
            judged=self._keys[: self._lengths[seen - 1]],
            estimate=100 * sum(own.counted[:seen]) / seen,
            low=low,
            high=high,
        )

    def _check(self, name: str) -> None:
        """Applies both stopping rules to the episode that has just been counted for this run."""
        own = self._runs[name]
        seen = len(own.counted)
        if self._rule.width and self._may_stop(own, seen, _NARROW):
            low, high = self._bounds(own, seen)
            if high - low <= self._rule.width:
                own.stop = seen, _NARROW
        for other, theirs in self._runs.items() if self._leads else ():
            if other != name and len(theirs.counted) >= seen:
                self._test_lead(name, other, seen)
                self._test_lead(other, name, seen)

    def _test_lead(self, leader: str, trailer: str, seen: int) -> None:
        ahead, behind = self._runs[leader], self._runs[trailer]
        if behind.stop and behind.stop[0] < seen:
            return
        evidence = self._leads[leader, trailer].add(ahead.counted[seen - 1] - behind.counted[seen - 1])
        if evidence >= self._threshold and self._may_stop(behind, seen, rival := self._names.index(leader)):
            behind.stop = seen, rival

    def _may_stop(self, run: _RunEvidence, seen: int, rival: int) -> bool:
        return self._lengths[seen - 1] >= self._rule.min_episodes and (not run.stop or (seen, rival) < run.stop)

    def _bounds(self, run: _RunEvidence, seen: int) -> tuple[float, float]:
        return rate_bounds(sum(run.counted[:seen]), seen, len(self._lengths), 1 - self._rule.confidence)
