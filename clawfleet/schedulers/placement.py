"""Placement policy: which episode starts next, and on which simulator.

Loading a scene is expensive, so `SceneQueues` keeps each simulator with its scene. `PlacementPolicy` has such queues
for each model, and shares the simulators among the models.
"""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

SCENES_PER_SIMULATOR = 2  # one that is finishing and the next; each keeps its meshes and textures on a GPU


class SceneQueues:
    """A queue of jobs for each scene. A simulator takes a job whenever it has room, so the load evens out.

    A simulator stays with its scene. When that has no job left, it starts a scene that nobody has; when there is none,
    it joins the scene with the longest queue. The jobs of one scene leave in order.
    """

    def __init__(self, scenes: Sequence[str]) -> None:
        """`scenes` has the scene of each job. A job is its index there."""
        self._scenes = scenes
        self._queues: dict[str, deque[int]] = {}
        for job, scene in enumerate(scenes):
            self._queues.setdefault(scene, deque()).append(job)
        self._current: dict[int, str] = {}  # by simulator
        self._live: dict[int, Counter[str]] = defaultdict(Counter)

    @property
    def empty(self) -> bool:
        return not self._queues

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def peek(self, simulator: int, room: int | None = None) -> int | None:
        """The simulator's next job. None if no job is left, or if it must first finish one of its scenes.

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
            simulators_in = Counter(self._current.values())
            free = [name for name in self._queues if not simulators_in[name]]
            if free:
                return self._queues[free[0]][0]
            scene = max(self._queues, key=lambda name: len(self._queues[name]) / simulators_in[name])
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
        """Ends a job. With `again`, it returns to the head of its queue, and its scene is the next to be started."""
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
    """It is doubled with several models, which reach different scenes, so that the slowest cannot block the rest."""
    return SCENES_PER_SIMULATOR * min(models, 2)


class PlacementPolicy:
    """Each model has its own queue and limit. The model with the fewest live episodes goes first.

    The emptiest simulator takes the next job. But when all of a model's episodes start at once, no later job can even
    out the load. Then the simulators are filled to their shares one by one, as they come up, from the scenes that fit
    best.
    """

    def __init__(self, entries: Sequence[QueuedJob], limits: Mapping[str, int], total: int, simulators: int) -> None:
        """A job is its index in `entries`. `limits` bounds each model's live episodes, and `total` their sum."""
        self.live: dict[str, set[int]] = {model: set() for model in limits}
        self._entries, self._limits, self._total = entries, limits, total
        self._jobs = {model: [job for job, entry in enumerate(entries) if entry.model == model] for model in limits}
        self._queues = {
            model: SceneQueues([f"{entries[job].wave}/{entries[job].scene}" for job in jobs])
            for model, jobs in self._jobs.items()
        }
        self._scenes: dict[int, Counter[str]] = defaultdict(Counter)
        self._placed: dict[int, tuple[int, int]] = {}  # a live job's simulator, and its place in its model's queue
        self._shares: dict[int, int] = {}
        all_at_once = len(limits) == 1 and len(entries) <= min(total, *limits.values())
        self._fill_in_turn = all_at_once and len({entry.scene for entry in entries}) > 1
        self._filling: int | None = None  # the simulator that took the last job
        self.resize(dict.fromkeys(range(simulators), total))

    def resize(self, slots: Mapping[int, int]) -> None:
        """Sets the simulators that exist now, each with the most episodes that it can hold."""
        for simulator in self._shares.keys() - slots.keys():
            for queue in self._queues.values():
                queue.retire(simulator)
        self.room = min(self._total, sum(slots.values()))
        share = bisect_left(range(self.room), self.room, key=lambda level: sum(min(level, n) for n in slots.values()))
        self._shares = {simulator: min(share, most) for simulator, most in slots.items()}

    def waiting(self) -> list[str]:
        """The models that have jobs queued."""
        return [model for model, queue in self._queues.items() if not queue.empty]

    def queued(self, model: str) -> int:
        return len(self._queues.get(model, ()))

    def take(self, admit: Callable[[int], bool], throttled: Callable[[str], bool]) -> tuple[int, int] | None:
        """Starts a job that `admit` allows, and returns it with its simulator. Throttled models go last."""
        if len(self._placed) >= self._total:
            return None
        models = [model for model in self.waiting() if len(self.live[model]) < self._limits[model]]
        for model in sorted(models, key=lambda model: (throttled(model), len(self.live[model]))):
            if (slot := self._find_slot(model)) and admit(job := self._jobs[model][slot[1]]):
                self._queues[model].take(slot[0], self._room_to_fill(slot[0]))
                self._filling = slot[0] if self._fill_in_turn else None
                self._placed[job] = slot
                self._scenes[slot[0]][self._entries[job].scene] += 1
                self.live[model].add(job)
                return job, slot[0]
        return None

    def release(self, job: int, again: bool = False) -> None:
        """Ends a job. With `again`, it returns to the head of its queue."""
        (simulator, place), entry = self._placed.pop(job), self._entries[job]
        self._queues[entry.model].release(simulator, place, again)
        self._scenes[simulator] -= Counter([entry.scene])
        self.live[entry.model].remove(job)

    def _room_to_fill(self, simulator: int) -> int | None:
        return self._shares[simulator] - self._scenes[simulator].total() if self._fill_in_turn else None

    def _find_slot(self, model: str) -> tuple[int, int] | None:
        """A simulator with room, and the position in the model's queue of the job that it would take."""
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
