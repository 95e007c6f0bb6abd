"""One function over many scenes, here or on Ray."""

from collections.abc import Callable, Generator, Iterator
from itertools import islice
from typing import Any, TypeVar

from clawfleet.actors.ray_setup import local_ray
from clawfleet.engine.ports import FleetError
from clawfleet.errors import InputError
from clawfleet.utils.machine import free_memory, usable_cpus

Item = TypeVar("Item")
Result = TypeVar("Result")

_WORKER_BYTES = 500 << 20
_QUEUED = 2  # for each worker, so that none waits while the caller is busy


class _Worker:
    def call(self, function: Callable[[Any], Any], item: Any) -> Any:
        return function(item)


def spread(
    function: Callable[[Item], Result], items: Iterator[Item], count: int, *, serial: bool = False
) -> Generator[Result, None, None]:
    """In the order of finishing. Only a few results for each worker exist at once, however great `count` is."""
    if serial:
        yield from map(function, items)
        return
    size = max(1, min(usable_cpus(), free_memory() // _WORKER_BYTES, count))
    with local_ray():
        import ray
        from ray.exceptions import RayError, RayTaskError

        declare: Any = ray.remote
        actor = declare(num_cpus=0, enable_task_events=False)(_Worker)
        idle = [actor.remote() for _ in range(size)] * _QUEUED
        busy: dict[Any, Any] = {}
        while True:
            for item in islice(items, len(idle)):
                worker = idle.pop()
                busy[worker.call.remote(function, item)] = worker
            if not busy:
                return
            (ready,), _ = ray.wait(list(busy))
            idle.append(busy.pop(ready))
            try:
                yield ray.get(ready)
            except RayTaskError as error:
                raise error.cause if isinstance(error.cause, InputError) else error from None
            except RayError as error:
                raise FleetError(f"a scene worker died: {str(error).strip().splitlines()[-1]}") from None
