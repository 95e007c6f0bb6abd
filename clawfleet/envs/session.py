"""The rules of one environment: which episode a reset starts, what an action does, and what is returned.

`EnvPool`, the Gymnasium environments and the VAGEN adapter are all fronts on `EnvSession`.
"""

import asyncio
import operator
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import numpy as np

from clawfleet.engine.agent.actions import NO_ACTION
from clawfleet.engine.agent.custom import own_decision
from clawfleet.engine.agent.decision import Decision
from clawfleet.engine.agent.interface import Choice, parse_choice
from clawfleet.engine.agent.planner import ATTEMPTS
from clawfleet.engine.metrics.score import box_distance
from clawfleet.engine.world.interface import View
from clawfleet.envs.driver import EnvDriver, LiveEpisode
from clawfleet.envs.spaces import Arrays, EnvSpaces
from clawfleet.errors import InputError, RunError

Info = dict[str, Any]
Transition = tuple[Arrays, float, bool, bool, Info]  # the observation, reward, terminated, truncated and info

_EPISODES_PER_SCENE = 16  # drawn in a row, where a scene takes seconds to load


class EnvSession:
    """One environment's episodes, one after another. Its coroutines run on the driver's event loop."""

    view: View  # the latest

    def __init__(self, driver: EnvDriver, spaces: EnvSpaces) -> None:
        self._driver, self._task, self._spaces = driver, driver.task, spaces
        self._rng = np.random.default_rng()
        self._index = 0  # of the episode, among the task's choices
        self._left_in_scene = 0
        self._live: LiveEpisode | None = None
        self._resetting = asyncio.Lock()
        self._may_step = False
        self._rejections: list[str] = []  # since the last action

    async def reset(self, seed: int | None = None, options: Mapping[str, Any] | None = None) -> tuple[Arrays, Info]:
        index = self._choose_episode(seed, options or {})
        async with self._resetting:
            await self.abandon()
            episode = await asyncio.to_thread(self._task.choices.__getitem__, index)  # it may have to be drawn
            live = self._live = self._driver.begin(episode)
            self._index, self._goal = index, self._task.episode_config().goal(episode.object_category)
        await self._await_arrival(live)
        return self._spaces.observation(episode, self.view), self._info(live, moved=True)

    async def step(self, action: Any) -> Transition:
        if not (live := self._live) or not self._may_step:
            cause = "its last call has not returned" if live else "it has no episode under way; call reset first"
            raise RunError(f"the environment cannot step: {cause}")
        decision, rejected = self.decision(action), None
        if isinstance(decision, str):
            self._rejections.append(rejected := decision)
            if len(self._rejections) < ATTEMPTS:
                info = self._info(live, moved=False) | {"rejected": rejected}
                return self._spaces.observation(live.episode, self.view), 0.0, False, False, info
            decision = Decision(action=NO_ACTION, proposed=NO_ACTION, visible_state="", early_end="attempts_used")
        live.act(replace(decision, rejections=self._rejections) if self._rejections else decision)
        metrics, stopped = await self._await_arrival(live), decision.action.is_stop
        info = self._info(live, moved=not stopped) | ({"rejected": rejected} if rejected else {})
        if metrics:
            info |= {"is_success": self._task.is_success(metrics), "metrics": metrics}
        observation = self._spaces.observation(live.episode, self.view)
        return observation, float(info.get("is_success", 0)), stopped, bool(metrics) and not stopped, info

    async def abandon(self) -> None:
        """Leaves the episode that is under way, if any. It gets no score."""
        if self._live:
            self._live.fail(RunError(f"episode {self._live.episode.key}: its environment was reset or closed"))
        self._live, self._may_step = None, False

    def abandon_soon(self) -> None:
        """Does not wait, so any thread may call it, and so may the garbage collector."""
        with suppress(RunError):  # the driver has been closed
            self._driver.submit(self.abandon())

    async def _await_arrival(self, live: LiveEpisode) -> dict[str, Any] | None:
        """Returns the metrics if the episode has ended. A call that fails or is cancelled abandons the episode."""
        self._may_step, self._rejections = False, []
        try:
            self.view, metrics = await live.arrival()
        except BaseException:
            if live is self._live:
                await self.abandon()
            raise
        self._live, self._may_step = None if metrics else live, not metrics
        return metrics

    def _choose_episode(self, seed: int | None, options: Mapping[str, Any]) -> int:
        count, same_scene = len(self._task.choices), self._task.same_scene
        if not isinstance(options, Mapping) or options.keys() - {"episode"}:
            raise InputError(f"options: expected only the key 'episode', found {options!r:.80}")
        index = _whole_number("options: episode", options["episode"], count) if options else None
        if seed is not None:
            seed = _whole_number("seed", seed)
            self._rng, self._left_in_scene = np.random.default_rng(seed), 0
            return seed % count if index is None else index
        if index is not None:
            return index
        if self._left_in_scene:
            self._left_in_scene -= 1
            return int(self._rng.choice(same_scene[self._index]))
        self._left_in_scene = _EPISODES_PER_SCENE - 1 if same_scene else 0
        return int(self._rng.integers(count))

    def decision(self, given: Any) -> Decision | str:
        """A text that is no action gives the reason. It is a policy's mistake, whereas a bad number is a program's."""
        if isinstance(given, Decision):
            return given
        if isinstance(given, str | Choice):
            try:
                action = parse_choice(given if isinstance(given, str) else given.action, self._task.declared)
            except ValueError as error:
                return str(error)
        else:
            action = self._spaces.action(given)
        seen, reasoning = (given.visible_state, given.reasoning) if isinstance(given, Choice) else ("", "")
        return own_decision(action, seen, reasoning)

    def _info(self, live: LiveEpisode, moved: bool) -> Info:
        view = self.view
        assert view.senses
        # The key "episode" is left free, since Gymnasium's and Stable-Baselines3's statistics wrappers write there.
        return {
            "episode_key": live.episode.key,
            "episode_index": self._index,
            "goal": self._goal,
            "step": len(live.decisions),
            "contacts": tuple(view.senses.contacts) if moved else (),
            "position": np.array(view.root),
            "heading": view.heading,
            "target_distance_m": box_distance(view.body_points, view.target_boxes),
            "target_pixels": view.target_pixels,
        }


def _whole_number(name: str, value: Any, below: float = float("inf")) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 0 <= operator.index(value) < below:
        expected = "of at least 0" if below == float("inf") else f"from 0 to {below - 1}"
        raise InputError(f"{name}: expected a whole number {expected}, found {value!r:.80}")
    return cast(int, operator.index(value))
