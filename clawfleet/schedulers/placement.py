"""Which simulator gets an episode."""

from collections import Counter


class Placement:
    """Keeps a scene's episodes together until that would leave its simulator more than `slack` above the idlest."""

    def __init__(self, simulators: int, slack: int = 1) -> None:
        self._scenes: list[Counter[str]] = [Counter() for _ in range(simulators)]
        self._slack = slack

    @property
    def loads(self) -> list[int]:
        return [scenes.total() for scenes in self._scenes]

    def place(self, scene: str) -> int:
        loads = self.loads
        # An idle simulator is never passed over: a core at work is worth more than a shared scene.
        limit = min(loads) + self._slack if min(loads) else 0
        candidates = [index for index, load in enumerate(loads) if load <= limit]
        chosen = min(candidates, key=lambda index: (not self._scenes[index][scene], loads[index]))
        self._scenes[chosen][scene] += 1
        return chosen

    def release(self, simulator: int, scene: str) -> None:
        self._scenes[simulator] -= Counter([scene])
