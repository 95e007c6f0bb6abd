"""Which job a simulator takes next."""

from collections import Counter, deque
from collections.abc import Sequence


class Placement:
    """One queue, from which each simulator draws whenever it has room, so that none is given more than its share.

    A simulator stays with the scenes that it has loaded. When they run out, it starts one that nobody has; when there
    is none, it joins the scene with the longest queue. Jobs of one scene leave in order.
    """

    def __init__(self, scenes: Sequence[str], simulators: int) -> None:
        """`scenes` has each job's; a job is its index there."""
        self._queues: dict[str, deque[int]] = {}
        for job, scene in enumerate(scenes):
            self._queues.setdefault(scene, deque()).append(job)
        self._current: list[str | None] = [None] * simulators

    def take(self, simulator: int) -> int | None:
        if not self._queues:
            return None
        scene = self._current[simulator]
        if scene not in self._queues:
            takers = Counter(self._current)
            free = [name for name in self._queues if not takers[name]]
            scene = free[0] if free else max(self._queues, key=lambda name: len(self._queues[name]) / takers[name])
            self._current[simulator] = scene
        job = self._queues[scene].popleft()
        if not self._queues[scene]:
            del self._queues[scene]
        return job
