"""Which job a simulator takes next."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence

SCENES_PER_SIMULATOR = 2  # one that is running out and the next; each holds its meshes and textures on a GPU


class Placement:
    """One queue, from which each simulator draws whenever it has room, so that none is given more than its share.

    A simulator stays with its scene. When that has no job left, it starts one that nobody has; when there is none, it
    joins the scene with the longest queue. Jobs of one scene leave in order.
    """

    def __init__(self, scenes: Sequence[str]) -> None:
        """`scenes` has each job's; a job is its index there."""
        self._scenes = scenes
        self._queues: dict[str, deque[int]] = {}
        for job, scene in enumerate(scenes):
            self._queues.setdefault(scene, deque()).append(job)
        self._current: dict[int, str] = {}  # by simulator
        self._live: dict[int, Counter[str]] = defaultdict(Counter)

    @property
    def empty(self) -> bool:
        return not self._queues

    def peek(self, simulator: int, room: int | None = None) -> int | None:
        """None if no job is left, or if the simulator must first finish one of its scenes.

        `room` is given when simulators are filled one after another: it is how many more jobs this one is to take.
        """
        scene = self._current.get(simulator)
        if scene is None or scene not in self._queues:
            if loaded := [name for name in self._live[simulator] if name in self._queues]:
                return self._queues[loaded[0]][0]
            if self.empty or len(self._live[simulator]) >= SCENES_PER_SIMULATOR:
                return None
            if room:
                return self._queues[self._best_fit(room, len(self._live[simulator]) + 1 >= SCENES_PER_SIMULATOR)][0]
            takers = Counter(self._current.values())
            free = [name for name in self._queues if not takers[name]]
            scene = free[0] if free else max(self._queues, key=lambda name: len(self._queues[name]) / takers[name])
        return self._queues[scene][0]

    def take(self, simulator: int, room: int | None = None) -> int | None:
        if (job := self.peek(simulator, room)) is None:
            return None
        scene = self._current[simulator] = self._scenes[job]
        self._queues[scene].popleft()
        if not self._queues[scene]:
            del self._queues[scene]
        self._live[simulator][scene] += 1
        return job

    def release(self, simulator: int, job: int, again: bool = False) -> None:
        """With `again`, the job is the next of its scene, and that scene the next to be started."""
        scene = self._scenes[job]
        self._live[simulator] -= Counter([scene])
        if again:
            self._queues = {scene: deque()} | self._queues
            self._queues[scene].appendleft(job)

    def retire(self, simulator: int) -> None:
        self._current.pop(simulator, None)

    def _best_fit(self, room: int, last_scene: bool) -> str:
        """The shortest queue with which the simulator can still be filled, or else the longest."""
        lengths = {name: len(queue) for name, queue in self._queues.items()}
        needed = room if last_scene else room - max(lengths.values())
        enough = [name for name, length in lengths.items() if length >= needed]
        return min(enough, key=lengths.__getitem__) if enough else max(lengths, key=lengths.__getitem__)
