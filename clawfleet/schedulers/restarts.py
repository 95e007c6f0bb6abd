"""Restart policy: which episode caused an actor's death, and when to give up on the episode or the actor.

`actors/supervisor.py` does the restarting. Every limit here counts deaths with no completed step between them.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

MAX_EPISODE_CRASHES = 3  # deaths during one episode's call
MAX_ACTOR_FAILURES = 5  # deaths outside any call, plus episodes abandoned
MAX_ACTOR_DEATHS = 50  # deaths of any kind; isolating one fatal call among 256 takes 12
_RECOVERY_BATCHES = 8  # a death in mid-batch is remembered for so many times that batch's size in steps
_RELAPSE_FACTOR = 4  # it is remembered so much longer each time that full batches turn out to be fatal again


@dataclass
class _BatchDeaths:
    """An actor's recent deaths during a batch of several calls."""

    suspects: set[int] = field(default_factory=set)  # the jobs of those batches that have not made a step since
    limit: int | None = None
    restored: bool = False  # the limit has been lifted since the last death
    steps: int = 0  # since the last death, or since the limit was lifted
    steps_needed: int = 0


class RestartPolicy:
    """Actors are known by name, which stays the same across restarts."""

    def __init__(self) -> None:
        self.abandoned: dict[int, str] = {}  # job: cause
        self._crashes: Counter[int] = Counter()
        self._failures: Counter[str] = Counter()
        self._deaths: Counter[str] = Counter()
        self._batch_deaths: dict[str, _BatchDeaths] = {}

    def stepped(self, job: int, actors: Collection[str]) -> None:
        """Records that the job completed a step on these actors, which resets their counts."""
        self.cleared(job)
        for actor in actors:
            self._failures.pop(actor, None)
            self._deaths.pop(actor, None)
            self._recover(actor)

    def cleared(self, job: int) -> None:
        """The job is no longer a suspect, since it has made a step or has ended."""
        self._crashes.pop(job, None)
        for recent in self._batch_deaths.values():
            recent.suspects.discard(job)

    def died(self, actor: str, suspects: Collection[int], cause: str) -> bool:
        """Records a death. `suspects` are the jobs that it was working for. True if it should be restarted."""
        self._deaths[actor] += 1
        if len(suspects) > 1:
            self._died_in_batch(actor, suspects)
        elif not suspects or self._count_crash(actor, min(suspects), cause):
            self._failures[actor] += 1
        return self._failures[actor] < MAX_ACTOR_FAILURES and self._deaths[actor] < MAX_ACTOR_DEATHS

    def deaths_in_a_row(self, actor: str) -> int:
        return self._deaths[actor]

    def batch_limit(self, actor: str, usual: int) -> int:
        """The largest batch that a motion server may take.

        It is halved after repeated deaths in mid-batch, which frees memory and in the end isolates a fatal call.
        """
        recent = self._batch_deaths.get(actor)
        return recent.limit if recent and recent.limit else usual

    def _died_in_batch(self, actor: str, suspects: Collection[int]) -> None:
        if recent := self._batch_deaths.get(actor):
            recent.limit = len(suspects) // 2
            recent.steps_needed *= _RELAPSE_FACTOR if recent.restored else 1
        else:  # once may be chance
            recent = self._batch_deaths[actor] = _BatchDeaths()
        recent.suspects.update(suspects)
        recent.restored, recent.steps = False, 0
        recent.steps_needed = max(recent.steps_needed, _RECOVERY_BATCHES * len(suspects))

    def _recover(self, actor: str) -> None:
        """After enough steps without a death the limit is lifted, and after as many again the deaths are forgotten."""
        if not (recent := self._batch_deaths.get(actor)):
            return
        recent.steps += 1
        if recent.suspects or recent.steps < recent.steps_needed:
            return
        if recent.limit:
            recent.limit, recent.restored, recent.steps = None, True, 0
        else:
            del self._batch_deaths[actor]

    def _count_crash(self, actor: str, job: int, cause: str) -> bool:
        """True if the job has now crashed an actor too often, and is abandoned."""
        self._crashes[job] += 1
        if self._crashes[job] < MAX_EPISODE_CRASHES:
            return False
        self.abandoned[job] = f"{MAX_EPISODE_CRASHES} times at the same step, {cause}"
        self._batch_deaths.pop(actor, None)  # the batch size was not the cause
        return True
