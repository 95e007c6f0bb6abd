"""Limits the requests in flight at a server from its own metrics: its queue, its KV cache and its preemptions.

A batching server is quickest when it always has a request to add to its batch, but never runs out of KV cache. When it
does run out, it preempts a request and later computes it again. Requests that wait on our side instead lose nothing:
they cannot time out, and they go to whichever replica has room first.
"""

import math
from typing import NamedTuple

_FIRST_LIMIT = 8
_QUEUE_SHARE, _MIN_QUEUE = 0.25, 2  # the queue to keep at the server, as a share of the requests that it is running
_KV_TARGETS = 0.6, 0.95  # bounds on the use of the KV cache to aim for
_KV_CUT, _KV_RECOVERY = 0.01, 0.002  # the target's change for a reading with preemptions, and for one without
_KV_MEMORY = 0.95  # the weight that earlier readings keep in the mean size of a request
_SHARED_READINGS = 5  # so many readings with other clients' requests, net, show that the server is shared


class ServerLoad(NamedTuple):
    """One reading of a server's metrics."""

    running: float
    waiting: float
    kv_usage: float | None = None  # from 0 to 1; llama.cpp does not report it
    preemptions: float = 0.0  # since the server started


class LoadLimiter:
    """Sets no limit without readings, or at a server that others use too, where a short queue would only lose turns."""

    def __init__(self) -> None:
        self.preemptions = 0  # seen while reading
        self._limit = math.inf
        self._kv_target = _KV_TARGETS[1]
        self._kv_used = self._admitted = 0.0  # decaying sums over the readings
        self._last: ServerLoad | None = None
        self._peak = 0  # the most requests in flight since the last reading
        self._shared = 0

    @property
    def limit(self) -> float:
        return math.inf if self._shared >= _SHARED_READINGS else self._limit

    @property
    def is_idle(self) -> bool:
        """Whether nothing has been in flight since the last reading."""
        return not self._peak

    def sent(self, in_flight: int) -> None:
        self._peak = max(self._peak, in_flight)

    def observe(self, load: ServerLoad | None, in_flight: int) -> None:
        """Takes a reading, which should come about once a second. None means that there are no more."""
        last, self._last = self._last, load
        peak, self._peak = max(self._peak, in_flight), in_flight
        if load is None:
            self._limit = math.inf
            return
        others = load.running + load.waiting > 1.25 * peak + _MIN_QUEUE
        self._shared = min(max(self._shared + (1 if others else -1), 0), 2 * _SHARED_READINGS)
        preempted = int(max(0, load.preemptions - last.preemptions)) if last else 0
        self.preemptions += preempted
        # Requests that are still being decoded or tokenised are in neither of the server's counts.
        admitted = max(0.0, in_flight - load.waiting)
        if load.waiting:
            by_queue = admitted + max(_MIN_QUEUE, _QUEUE_SHARE * admitted)
        else:
            by_queue = max(2 * peak, self._limit if last else _FIRST_LIMIT)
        self._limit = max(_MIN_QUEUE, int(min(by_queue, self._fitting(load.kv_usage, admitted, preempted))))

    def _fitting(self, kv_usage: float | None, admitted: float, preempted: int) -> float:
        """How many requests of the recent mean size fill the KV cache to its target."""
        if not kv_usage or not admitted:
            return math.inf
        target = self._kv_target + (-_KV_CUT if preempted else _KV_RECOVERY)
        self._kv_target = min(max(target, _KV_TARGETS[0]), _KV_TARGETS[1])
        self._kv_used = _KV_MEMORY * self._kv_used + kv_usage
        self._admitted = _KV_MEMORY * self._admitted + admitted
        return self._kv_target * self._admitted / self._kv_used + 0.5
