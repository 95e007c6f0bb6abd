"""Acts plans out, off the event loop: in Ray actors, or in one thread of this process."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from clawfleet.actors.local_ray import local_ray
from clawfleet.engine.ports import EpisodeError
from clawfleet.engine.timing import Service, served, timed
from clawfleet.react.plan import Plan

_TRIES, _START_S = 3, 300.0

Acted = tuple[dict[str, Any], Service]
Performer = Callable[[Path, Plan | None, Path | None], Awaitable[Acted]]


class Troupe:
    def __init__(self, size: int, serial: bool, hang_timeout: float, stack: ExitStack) -> None:
        self._idle: asyncio.Queue[Performer] = asyncio.Queue()
        for performer in () if not size else [_in_thread(stack)] if serial else _on_ray(size, hang_timeout, stack):
            self._idle.put_nowait(performer)

    async def act(self, folder: Path, plan: Plan | None, video: Path | None) -> dict[str, Any]:
        """The paths are absolute."""
        performer = await self._idle.get()
        try:
            return served(*await performer(folder, plan, video))
        finally:
            self._idle.put_nowait(performer)


class _Stagehand:
    def start(self) -> None:
        """Loads the physics, which does not count toward the hang timeout."""
        import_module("clawfleet.react.act.execute")

    def act(self, folder: Path, plan: Plan | None, video: Path | None) -> Acted:
        from clawfleet.react.act.execute import execute  # it loads the physics

        outcome, service = timed(execute, folder, plan, video)
        return outcome.model_dump(mode="json"), service


def _in_thread(stack: ExitStack) -> Performer:
    thread = stack.enter_context(ThreadPoolExecutor(1, "act"))
    return lambda *args: asyncio.wrap_future(thread.submit(_Stagehand().act, *args))


def _on_ray(size: int, hang_timeout: float, stack: ExitStack) -> list[Performer]:
    """Acting is a pure function of the scene and the plan, so it is done again after a crash or a hang."""
    stack.enter_context(local_ray())
    import ray
    from ray.exceptions import RayError, RayTaskError

    declare: Any = ray.remote
    kind = declare(num_cpus=0, enable_task_events=False)(_Stagehand)
    actors = [kind.remote() for _ in range(size)]

    async def act(index: int, *args: Any) -> Acted:
        for _ in range(_TRIES):
            try:
                await asyncio.wait_for(actors[index].start.remote(), max(_START_S, hang_timeout))
                return await asyncio.wait_for(actors[index].act.remote(*args), hang_timeout)
            except RayTaskError as error:
                raise error.cause from None
            except (RayError, asyncio.TimeoutError) as error:
                cause = "died" if isinstance(error, RayError) else f"hung for {hang_timeout:g} s (--hang-timeout)"
                ray.kill(actors[index])
                actors[index] = kind.remote()
        raise EpisodeError(f"the simulator {cause} each time that it acted this plan out")

    return [partial(act, index) for index in range(size)]
