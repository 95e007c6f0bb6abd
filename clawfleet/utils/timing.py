"""Timing an episode's calls: how long each one queued, and how long it was being served.

Whoever does the work measures it with `timed`. The caller's end of the port passes that to `report_service`, and the
episode's `Stopwatch` combines it with the total wait into a `Span`. Times are from the machine's monotonic clock.
"""

import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

STAGES = ("model", "motion", "world", "open", "journal")
EPISODE_SPAN = "episode"  # the span that holds the others


class ServiceTime(NamedTuple):
    """When a call was actually being worked on."""

    began: float
    ended: float
    cpu_s: float = 0.0
    batch: int = 1  # the calls that shared it


class Span(NamedTuple):
    """One call of an episode. Time outside `service` counts as queueing, including transport and a model's retries."""

    job_id: int
    stage: str
    lead_s: float  # since the episode's previous call: its agent's own work
    began: float
    ended: float
    service: ServiceTime


_services: ContextVar[list[ServiceTime]] = ContextVar("services")


def timed(work: Callable[..., T], *args: Any, batch: int = 1, threads: int | None = 1) -> tuple[T, ServiceTime]:
    """Calls `work` and measures it. `threads` is the number that it uses, or None if that is unknown."""
    cpu_clock = time.thread_time if threads == 1 else time.process_time  # the latter counts Ray's threads too
    began, cpu = time.monotonic(), cpu_clock()
    value = work(*args)
    return value, ServiceTime(began, time.monotonic(), cpu_clock() - cpu, batch)


def report_service(value: T, service: ServiceTime) -> T:
    """Passes `service` to whoever is timing this task's call, and returns `value`. So no port has to return timings."""
    _services.get([]).append(service)
    return value


@contextmanager
def collect_services() -> Iterator[list[ServiceTime]]:
    """Yields a list that receives what `report_service` is given inside the block."""
    token = _services.set([])
    try:
        yield _services.get()
    finally:
        _services.reset(token)


class Stopwatch:
    """Times one episode's calls. `waiting` counts those in progress by port, and `note` receives each `Span`."""

    def __init__(self, job_id: int, waiting: Counter[str], note: Callable[[Span], None]) -> None:
        self._job_id = job_id
        self._waiting = waiting
        self._note = note
        self._began = self._returned = time.monotonic()

    def watch(self, port: object, name: str) -> Any:
        """Wraps a port, so that every call of its async methods is timed."""
        return _TimedPort(port, name, self)

    def stop(self) -> None:
        """Reports the span of the whole episode."""
        now = time.monotonic()
        self._note(Span(self._job_id, EPISODE_SPAN, 0.0, self._began, now, ServiceTime(self._began, now)))

    async def call(self, name: str, stage: str, method: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        began = time.monotonic()
        self._waiting[name] += 1
        with collect_services() as services:
            try:
                return await method(*args)
            finally:
                self._waiting[name] -= 1
                lead_s, self._returned = began - self._returned, time.monotonic()
                if services:
                    self._note(Span(self._job_id, stage, lead_s, began, self._returned, services[-1]))


@dataclass
class _TimedPort:
    port: object
    name: str
    stopwatch: Stopwatch

    def __getattr__(self, method: str) -> Any:
        stage = "open" if method == "open" else self.name
        return partial(self.stopwatch.call, self.name, stage, getattr(self.port, method))
