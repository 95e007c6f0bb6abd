"""Counts and times the calls that one episode makes on its ports."""

import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from clawfleet.engine.timing import EPISODE, Service, Span, listening


class Stopwatch:
    def __init__(self, job_id: int, waiting: Counter[str], note: Callable[[Span], None]) -> None:
        self._job_id = job_id
        self._waiting = waiting
        self._note = note
        self._began = self._returned = time.monotonic()

    def watch(self, port: object, name: str) -> Any:
        return _Watched(port, name, self)

    def stop(self) -> None:
        now = time.monotonic()
        self._note(Span(self._job_id, EPISODE, 0.0, self._began, now, Service(self._began, now)))

    async def call(self, name: str, stage: str, method: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        began = time.monotonic()
        self._waiting[name] += 1
        with listening() as services:
            try:
                return await method(*args)
            finally:
                self._waiting[name] -= 1
                lead_s, self._returned = began - self._returned, time.monotonic()
                if services:
                    self._note(Span(self._job_id, stage, lead_s, began, self._returned, services[-1]))


@dataclass
class _Watched:
    port: object
    name: str
    stopwatch: Stopwatch

    def __getattr__(self, method: str) -> Any:
        stage = "open" if method == "open" else self.name
        return partial(self.stopwatch.call, self.name, stage, getattr(self.port, method))
