"""`HumanCLAW-v0` for `gymnasium.make` and `gymnasium.make_vec`."""

import weakref
from collections.abc import Coroutine, Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import gymnasium
import numpy as np
from gymnasium.utils import EzPickle
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array

from clawfleet.envs.driver import EnvDriver, open_driver
from clawfleet.envs.pool import EnvPool, enter_until_exit
from clawfleet.envs.session import EnvSession, Info, Transition
from clawfleet.envs.spaces import Arrays, EnvSpaces
from clawfleet.envs.task import EnvTask
from clawfleet.errors import InputError
from clawfleet.utils.lifetimes import SharedResources

T = TypeVar("T")

_METADATA = {"render_modes": ["rgb_array"], "render_fps": 2}  # a step lasts half a second
_ANY_NUMBER = 100_000  # of the environments that share a process
_drivers = SharedResources()


class HumanClawEnv(gymnasium.Env[Arrays, Any], EzPickle):
    """One environment, in this process and without Ray. It takes the settings of `EnvPool`.

    Nothing is loaded before the first reset. Environments with equal settings share one motion model and simulator.
    """

    metadata = _METADATA

    def __init__(self, render_mode: str | None = None, actions: Sequence[str] | None = None, **settings: Any) -> None:
        EzPickle.__init__(self, render_mode, actions, **settings)
        self.render_mode = _check_render_mode(render_mode)
        if not settings.setdefault("serial", True):
            raise InputError("serial: one environment always is; gymnasium.make_vec and EnvPool use the fleet")
        self._task = EnvTask(settings)
        self._spaces = EnvSpaces(self._task, actions)
        self.episodes, self.actions = self._task.choices, self._spaces.action_names
        self.action_space, self.observation_space = self._spaces.action_space(), self._spaces.observation_space()
        self._stack = ExitStack()
        self._opened: tuple[EnvDriver, EnvSession] | None = None
        self._image: np.ndarray | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Arrays, Info]:
        super().reset(seed=seed)
        if not self._opened or self._opened[0].inherited:
            shared = _drivers.use(repr(self._task.config), partial(open_driver, self._task, _ANY_NUMBER))
            driver = enter_until_exit(self._stack, shared)
            session = EnvSession(driver, self._spaces)
            self._stack.callback(lambda: driver.submit(session.abandon()).result())
            self._stack.callback(weakref.finalize(self, session.abandon_soon).detach)  # if it is never closed
            self._opened = driver, session
        return self._call(self._opened[1].reset(seed, options))

    def step(self, action: Any) -> Transition:
        if not self._opened:
            raise gymnasium.error.ResetNeeded("the environment cannot step; call reset first")
        return self._call(self._opened[1].step(action))

    def render(self) -> Any:
        return self._image

    def close(self) -> None:
        self._opened = None
        self._stack.close()

    def _call(self, call: Coroutine[Any, Any, Any]) -> Any:
        assert self._opened
        result = self._opened[0].submit(call).result()
        self._image = result[0]["image"].copy() if self.render_mode else None
        return result


class HumanClawVectorEnv(VectorEnv):
    """An `EnvPool` that is stepped in lockstep. An environment whose episode has ended is reset by its next step."""

    metadata = _METADATA | {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(self, num_envs: int = 1, render_mode: str | None = None, **settings: Any) -> None:
        self.render_mode = _check_render_mode(render_mode)
        self._pool = EnvPool(num_envs, **settings)
        self.num_envs, self.episodes, self.actions = num_envs, self._pool.episodes, self._pool.actions
        self.single_action_space, self.single_observation_space = self._pool.action_space, self._pool.observation_space
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self._ended = np.zeros(num_envs, bool)
        self._images: tuple[np.ndarray, ...] | None = None

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Arrays, Info]:
        """With one `seed`, the environments get that number and the following ones."""
        if not isinstance(seed, Sequence):
            super().reset(seed=seed)
            seed = [None if seed is None else seed + index for index in range(self.num_envs)]
        pairs = zip(self._pool, self._one_each("seed", seed), strict=True)
        observations, infos = zip(*self._gather([env.session.reset(each, options) for env, each in pairs]), strict=True)
        self._ended[:] = False
        return self._batch(observations, infos)

    def step(self, actions: Any) -> tuple[Arrays, np.ndarray, np.ndarray, np.ndarray, Info]:
        rows = [*zip(self._pool, self._one_each("actions", actions), self._ended, strict=True)]
        for env, action, ended in rows:
            if not ended:
                env.session.decision(action)  # a bad number must raise before any environment moves
        calls = [_restart(env.session) if ended else env.session.step(action) for env, action, ended in rows]
        observations, rewards, terminated, truncated, infos = zip(*self._gather(calls), strict=True)
        self._ended = np.logical_or(terminated, truncated)
        batch, info = self._batch(observations, infos)
        return batch, np.array(rewards), np.array(terminated), np.array(truncated), info

    def render(self) -> Any:
        return self._images

    def close_extras(self, **_: Any) -> None:
        self._pool.close()

    def _one_each(self, name: str, values: Any) -> Any:
        if len(values) != self.num_envs:
            raise InputError(f"{name}: expected one for each of {self.num_envs} environments, found {len(values)}")
        return values

    def _gather(self, calls: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
        wait(futures := [*map(self._pool.driver.submit, calls)])
        return [future.result() for future in futures]

    def _batch(self, observations: Sequence[Arrays], infos: Sequence[Info]) -> tuple[Arrays, Info]:
        space, merged = self.single_observation_space, Info()
        for index, info in enumerate(infos):
            merged = self._add_info(merged, info, index)
        self._images = tuple(each["image"] for each in observations) if self.render_mode else None
        batch: Any = create_empty_array(space, self.num_envs, np.empty)
        concatenate(space, observations, batch)
        return batch, merged


async def _restart(session: EnvSession) -> Transition:
    observation, info = await session.reset()
    return observation, 0.0, False, False, info


def _check_render_mode(mode: str | None) -> str | None:
    if mode not in (None, "rgb_array"):
        raise InputError(f"render_mode: expected 'rgb_array' or None, found {mode!r:.80}")
    return mode
