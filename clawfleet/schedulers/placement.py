"""Which job a simulator takes next.

Whose episode starts next, and on which simulator.
"""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

SCENES_PER_SIMULATOR = 2  # one that is running out and the next; each holds its meshes and textures on a GPU


class SceneQueues:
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


class QueuedJob(NamedTuple):
    model: str
    scene: str
    wave: int = 0  # a scene's episodes are kept together only within a wave


def scenes_per_simulator(models: int) -> int:
    """Models of unequal speed drift into different scenes, and the slowest must not take all the room."""
    return SCENES_PER_SIMULATOR * min(models, 2)


class PlacementPolicy:
    """Each model has a queue and a limit of its own. When room is short, the one with the fewest live episodes goes.

    The emptiest simulator draws next. But when all of a model's episodes start at once, no later draw can even out the
    simulators, so each is filled to its share in turn, from scenes that fit, in whatever order they become ready.
    """

    def __init__(self, entries: Sequence[QueuedJob], limits: Mapping[str, int], total: int, simulators: int) -> None:
        """A job is its index in `entries`. `limits` has each model's live episodes, and `total` those of all."""
        self.live: dict[str, set[int]] = {model: set() for model in limits}
        self._entries, self._limits, self._total = entries, limits, total
        self._jobs = {model: [job for job, entry in enumerate(entries) if entry.model == model] for model in limits}
        self._queues = {
            model: SceneQueues([f"{entries[job].wave}/{entries[job].scene}" for job in jobs])
            for model, jobs in self._jobs.items()
        }
        self._scenes: dict[int, Counter[str]] = defaultdict(Counter)
        self._seats: dict[int, tuple[int, int]] = {}  # a live job's simulator, and its place in its model's queue
        self._shares: dict[int, int] = {}
        all_at_once = len(limits) == 1 and len(entries) <= min(total, *limits.values())
        self._packs = all_at_once and len({entry.scene for entry in entries}) > 1
        self._filling: int | None = None  # the simulator that took the last job
        self.resize(dict.fromkeys(range(simulators), total))

    def resize(self, seats: Mapping[int, int]) -> None:
        """`seats` has the simulators that there are now, each with the most episodes that it can hold."""
        for simulator in self._shares.keys() - seats.keys():
            for queue in self._queues.values():
                queue.retire(simulator)
        self.room = min(self._total, sum(seats.values()))
        share = bisect_left(range(self.room), self.room, key=lambda level: sum(min(level, n) for n in seats.values()))
        self._shares = {simulator: min(share, most) for simulator, most in seats.items()}

    def waiting(self) -> list[str]:
        return [model for model, queue in self._queues.items() if not queue.empty]

    def take(self, admit: Callable[[int], bool], throttled: Callable[[str], bool]) -> tuple[int, int] | None:
        """A job that `admit` allows, and its simulator. A throttled model gets only room that no other wants."""
        if len(self._seats) >= self._total:
            return None
        models = [model for model in self.waiting() if len(self.live[model]) < self._limits[model]]
        for model in sorted(models, key=lambda model: (throttled(model), len(self.live[model]))):
            if (seat := self._seat(model)) and admit(job := self._jobs[model][seat[1]]):
                self._queues[model].take(seat[0], self._room_to_fill(seat[0]))
                self._filling = seat[0] if self._packs else None
                self._seats[job] = seat
                self._scenes[seat[0]][self._entries[job].scene] += 1
                self.live[model].add(job)
                return job, seat[0]
        return None

    def release(self, job: int, again: bool = False) -> None:
        """With `again`, it goes back to the head of its queue."""
        (simulator, place), entry = self._seats.pop(job), self._entries[job]
        self._queues[entry.model].release(simulator, place, again)
        self._scenes[simulator] -= Counter([entry.scene])
        self.live[entry.model].remove(job)

    def _room_to_fill(self, simulator: int) -> int | None:
        return self._shares[simulator] - self._scenes[simulator].total() if self._packs else None

    def _seat(self, model: str) -> tuple[int, int] | None:
        most = scenes_per_simulator(len(self._limits))
        for simulator in sorted(self._shares, key=lambda each: (each != self._filling, self._scenes[each].total())):
            scenes = self._scenes[simulator]
            if scenes.total() >= self._shares[simulator]:
                continue
            if (place := self._queues[model].peek(simulator, self._room_to_fill(simulator))) is not None:
                loaded = self._entries[self._jobs[model][place]].scene in scenes
                if loaded or len(scenes) < most or not self.live[model]:  # no model is ever shut out
                    return simulator, place
        return None
