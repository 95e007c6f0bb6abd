"""`EnvPool`: many environments on one fleet, each with an awaitable `reset` and `step` of its own."""

import asyncio
import atexit
import os
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from typing import Any, NoReturn, TypeVar

from clawfleet.engine.tasks.episode import Episode
from clawfleet.envs.driver import EnvDriver, open_driver
from clawfleet.envs.session import EnvSession, Info, Transition
from clawfleet.envs.spaces import Arrays, EnvSpaces
from clawfleet.envs.task import EnvTask
from clawfleet.errors import InputError
from clawfleet.utils.lifetimes import never_free

T = TypeVar("T")

_MAX_ENVS = 100_000
_open_stacks: set[ExitStack] = set()


class AsyncEnv:
    """One environment of a pool. Its calls may be awaited on any event loop, one at a time."""

    def __init__(self, driver: EnvDriver, spaces: EnvSpaces) -> None:
        self.session, self._driver = EnvSession(driver, spaces), driver
        self._calls = 0

    async def reset(self, seed: int | None = None, options: Mapping[str, Any] | None = None) -> tuple[Arrays, Info]:
        """Starts an episode, and returns its first observation and info. One that is under way gets no score.

        `seed` starts episode `seed % len(pool.episodes)`, and seeds the random choices of later resets.
        `options={"episode": INDEX}` starts that one.
        """
        return await self._call(self.session.reset(seed, options))

    async def step(self, action: Any) -> Transition:
        """Takes an index into `pool.actions`, an action's name or a `Choice`, and returns what Gymnasium's does.

        Raises `RunError` if the episode cannot go on. After that, or after a cancelled call, reset the environment.
        """
        return await self._call(self.session.step(action))

    async def _call(self, call: Coroutine[Any, Any, T]) -> T:
        number = self._calls = self._calls + 1
        try:
            return await asyncio.wrap_future(self._driver.submit(call))
        except asyncio.CancelledError:
            # The driver may have finished the call, but its result is lost. A reset may already have followed it.
            if number == self._calls:
                self.session.abandon_soon()
            raise


class EnvPool:
    """Starts a fleet for `num_envs` environments, which are its items. Close it, or use it in a `with` block.

    `actions` are the names of the numbered actions, and `settings` are fields of `RunConfig`. If this process is
    connected to Ray, the actors run there, on this node. Otherwise the pool starts a private Ray.
    """

    def __init__(self, num_envs: int, *, actions: Sequence[str] | None = None, **settings: Any) -> None:
        if type(num_envs) is not int or not 1 <= num_envs <= _MAX_ENVS:
            raise InputError(f"num_envs: expected a whole number from 1 to {_MAX_ENVS}, found {num_envs!r:.80}")
        task = EnvTask(settings)
        self.spaces = EnvSpaces(task, actions)
        self.episodes: Sequence[Episode] = task.choices
        self.actions: tuple[str, ...] = self.spaces.action_names
        self._stack = ExitStack()
        self.driver = enter_until_exit(self._stack, open_driver(task, num_envs))
        self._envs = [AsyncEnv(self.driver, self.spaces) for _ in range(num_envs)]

    @cached_property
    def action_space(self) -> Any:
        """That of one environment. The two spaces need Gymnasium, which nothing else in a pool does."""
        return self.spaces.action_space()

    @cached_property
    def observation_space(self) -> Any:
        return self.spaces.observation_space()

    def __len__(self) -> int:
        return len(self._envs)

    def __getitem__(self, index: int) -> AsyncEnv:
        return self._envs[index]

    def __iter__(self) -> Iterator[AsyncEnv]:
        return iter(self._envs)

    def close(self) -> None:
        """Ends the pool's actors, and completes its output folder. Calls that are under way raise `RunError`."""
        self._stack.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an EnvPool cannot be pickled or copied; make it in the process that uses it")

    def __enter__(self) -> "EnvPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def enter_until_exit(stack: ExitStack, context: AbstractContextManager[T]) -> T:
    """Enters the context, and has the stack closed when this process exits, unless it has been by then."""
    value = stack.enter_context(context)
    atexit.register(close := stack.close)  # only now, so that it runs before the handler that importing Ray registers
    stack.callback(atexit.unregister, close)
    _open_stacks.add(stack)
    stack.callback(_open_stacks.discard, stack)
    return value


def _empty_inherited_stacks() -> None:
    """In a forked child, closing an environment or exiting must leave the parent's fleet and output alone."""
    while _open_stacks:
        never_free(_open_stacks.pop().pop_all())


os.register_at_fork(after_in_child=_empty_inherited_stacks)
