"""Which waiting motion calls go into the next batch."""

from collections import defaultdict
from typing import Generic, TypeVar

T = TypeVar("T")


class Batcher(Generic[T]):
    """Never holds a call back to wait for company: batches grow only while the device is busy.

    When more calls wait than fit, each skill in a batch costs a pass over its own weights. So a batch is filled skill
    by skill, in the order of each skill's oldest call. The oldest call always goes, so no skill starves.
    """

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._waiting: list[tuple[str, T]] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, skill: str, call: T) -> None:
        self._waiting.append((skill, call))

    def take(self) -> list[T]:
        by_skill = defaultdict(list)
        for index, (skill, _) in enumerate(self._waiting):
            by_skill[skill].append(index)
        chosen = [index for group in by_skill.values() for index in group][: self._max_size]
        batch = [self._waiting[index][1] for index in chosen]
        for index in sorted(chosen, reverse=True):
            del self._waiting[index]
        return batch
