"""Whose fault an actor's death was, and when to stop trying. Every bound is on deaths with no step between them."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

MAX_EPISODE_CRASHES = 3  # deaths during its own call
MAX_ACTOR_FAILURES = 5  # deaths that no episode is still on trial for
MAX_ACTOR_DEATHS = 50  # deaths of any kind; finding one deadly call among 256 takes 12
_RECOVERY_BATCHES = 8  # a death in mid-batch is remembered for so many times that batch's size in steps
_RELAPSE_FACTOR = 4  # it is remembered so much longer each time that full batches turn out to be fatal again


@dataclass
class _BatchDeaths:
    """A post's recent deaths in a batch of several calls."""

    suspects: set[int] = field(default_factory=set)  # the jobs of those batches that have not made a step since
    limit: int | None = None
    restored: bool = False  # the limit has been lifted since the last death
    steps: int = 0  # since the last death, or since the limit was lifted
    steps_needed: int = 0


class RestartPolicy:
    """A post is an actor and its replacements."""

    def __init__(self) -> None:
        self.abandoned: dict[int, str] = {}  # job: cause
        self._strikes: Counter[int] = Counter()
        self._failures: Counter[str] = Counter()
        self._deaths: Counter[str] = Counter()
        self._batch_deaths: dict[str, _BatchDeaths] = {}

    def stepped(self, job: int, posts: Collection[str]) -> None:
        self.cleared(job)
        for post in posts:
            self._failures.pop(post, None)
            self._deaths.pop(post, None)
            self._recover(post)

    def cleared(self, job: int) -> None:
        """The job is no longer a suspect, since it has made a step or has ended."""
        self._strikes.pop(job, None)
        for recent in self._batch_deaths.values():
            recent.suspects.discard(job)

    def died(self, post: str, suspects: Collection[int], cause: str) -> bool:
        """`suspects` are the jobs that it was working for. True if the post is to be filled again."""
        self._deaths[post] += 1
        if len(suspects) > 1:
            self._died_in_batch(post, suspects)
        elif not suspects or self._strike(post, min(suspects), cause):
            self._failures[post] += 1
        return self._failures[post] < MAX_ACTOR_FAILURES and self._deaths[post] < MAX_ACTOR_DEATHS

    def deaths_in_a_row(self, post: str) -> int:
        return self._deaths[post]

    def batch_limit(self, post: str, usual: int) -> int:
        """Halving frees memory, and in the end leaves a deadly call on its own. Steps without a death undo it."""
        recent = self._batch_deaths.get(post)
        return recent.limit if recent and recent.limit else usual

    def _died_in_batch(self, post: str, suspects: Collection[int]) -> None:
        if recent := self._batch_deaths.get(post):
            recent.limit = len(suspects) // 2
            recent.steps_needed *= _RELAPSE_FACTOR if recent.restored else 1
        else:  # once may be chance
            recent = self._batch_deaths[post] = _BatchDeaths()
        recent.suspects.update(suspects)
        recent.restored, recent.steps = False, 0
        recent.steps_needed = max(recent.steps_needed, _RECOVERY_BATCHES * len(suspects))

    def _recover(self, post: str) -> None:
        """A long enough time without a death lifts the limit, and as long again forgets the deaths."""
        if not (recent := self._batch_deaths.get(post)):
            return
        recent.steps += 1
        if recent.suspects or recent.steps < recent.steps_needed:
            return
        if recent.limit:
            recent.limit, recent.restored, recent.steps = None, True, 0
        else:
            del self._batch_deaths[post]

    def _strike(self, post: str, job: int, cause: str) -> bool:
        self._strikes[job] += 1
        if self._strikes[job] < MAX_EPISODE_CRASHES:
            return False
        self.abandoned[job] = f"{MAX_EPISODE_CRASHES} times at the same step, {cause}"
        self._batch_deaths.pop(post, None)  # its size was not the trouble
        return True
