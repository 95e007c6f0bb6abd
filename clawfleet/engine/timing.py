"""How long each call of an episode queued, and how long it was served. Times are the machine's monotonic clock."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

STAGES = ("model", "motion", "world", "open", "journal")
EPISODE = "episode"  # the span that holds the others


class Service(NamedTuple):
    began: float
    ended: float
    cpu_s: float = 0.0
    batch: int = 1  # the calls that shared it


class Span(NamedTuple):
    """All of it but its service is queueing, which includes transport, and a model's failed tries."""

    job_id: int
    stage: str
    lead_s: float  # since the episode's previous call: its agent's own work
    began: float
    ended: float
    service: Service


_services: ContextVar[list[Service]] = ContextVar("services")


def timed(work: Callable[..., T], *args: Any, batch: int = 1, threads: int | None = 1) -> tuple[T, Service]:
    """`threads` are those that the work uses, or None for an unknown number."""
    cpu_clock = time.thread_time if threads == 1 else time.process_time  # the latter counts Ray's threads too
    began, cpu = time.monotonic(), cpu_clock()
    value = work(*args)
    return value, Service(began, time.monotonic(), cpu_clock() - cpu, batch)


def served(value: T, service: Service) -> T:
    """Tells whoever is timing this task's call, so that no port has to return its timing."""
    _services.get([]).append(service)
    return value


@contextmanager
def listening() -> Iterator[list[Service]]:
    token = _services.set([])
    try:
        yield _services.get()
    finally:
        _services.reset(token)
