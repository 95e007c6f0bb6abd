"""Batching policy: which waiting motion calls form the next batch, and how often a host sends its calls."""

from collections import defaultdict
from typing import Generic, TypeVar

T = TypeVar("T")

_PACE_S_PER_EPISODE, _MAX_PACE_S = 0.0005, 0.03
_QUEUE_SHARE, _MAX_QUEUE_S = 0.25, 0.6
_LONG_QUEUE_S, _MESSAGE_SHARE, _MAX_MESSAGE_PACE_S = 0.25, 0.02, 0.1


def pace_s(episodes: int, queue_s: float) -> float:
    """The minimum time between a host's RPCs to a motion server, each of which costs milliseconds of CPU.

    `queue_s` is how long the host's last episode waited for its simulator. An episode that is delayed here spends that
    much less time in the simulator's queue, so it loses nothing.
    """
    return max(min(_PACE_S_PER_EPISODE * (episodes - 1), _MAX_PACE_S), _QUEUE_SHARE * min(queue_s, _MAX_QUEUE_S))


def message_pace_s(queue_s: float) -> float:
    """The minimum time between a host's sends to the driver.

    Messages are cheap, so they are delayed only when the simulators' queue is long. A step sends four or five times,
    and the delays add up to under a tenth of `queue_s`.
    """
    return min(_MESSAGE_SHARE * queue_s, _MAX_MESSAGE_PACE_S) if queue_s >= _LONG_QUEUE_S else 0.0


class Batcher(Generic[T]):
    """The queue of a motion server. It never delays a call to fill a batch: batches grow only while the device is busy.

    Each skill in a batch costs a pass over its own weights. So when more calls wait than fit, a batch is filled skill
    by skill, in the order of each skill's oldest call. The oldest call always goes, so no skill starves.
    """

    def __init__(self, max_size: int) -> None:
        self.max_size = max_size
        self._waiting: list[tuple[str, T]] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, skill: str, call: T) -> None:
        self._waiting.append((skill, call))

    def take(self) -> list[T]:
        by_skill = defaultdict(list)
        for index, (skill, _) in enumerate(self._waiting):
            by_skill[skill].append(index)
        chosen = [index for group in by_skill.values() for index in group][: self.max_size]
        batch = [self._waiting[index][1] for index in chosen]
        for index in sorted(chosen, reverse=True):
            del self._waiting[index]
        return batch
