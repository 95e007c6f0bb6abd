"""An environment for VAGEN (github.com/mll-lab-nu/VAGEN), which trains vision-language models with multi-turn RL.

It has the methods of VAGEN's `GymImageEnv`. VAGEN checks no base class, so nothing of it is imported. The prompt and
the reply are those of `--agent bare`, with which the trained model can then be evaluated.
"""

import asyncio
import io
import weakref
from collections.abc import Mapping
from threading import Lock
from typing import Any

from PIL import Image

from clawfleet.engine.agent.bare import bare_request
from clawfleet.engine.agent.decision import Decision, Exchange
from clawfleet.engine.agent.parsers import after_thinking, read_reply
from clawfleet.engine.agent.senses import observation_images, observation_text
from clawfleet.engine.vlm.messages import Reply
from clawfleet.envs.pool import AsyncEnv, EnvPool
from clawfleet.envs.session import EnvSession, Info
from clawfleet.errors import RunError

_PLACEHOLDER = "<image>"
_DEFAULT_ENVS = 32
_REJECTED = "Your reply named no action in the required form, so nothing happened.\n\n"
_PLAIN_INFO = ("episode_key", "step", "target_distance_m", "rejected")  # VAGEN writes infos as JSON

_pools: dict[str, EnvPool] = {}  # by settings
_pools_lock = Lock()


class VagenEnv:
    """One episode. VAGEN makes an instance for each, so those of a process share a pool that outlives them.

    `env_config` has the settings of `EnvPool`. At most `num_envs` episodes are live, and further resets wait.
    """

    def __init__(self, env_config: Mapping[str, Any]) -> None:
        self.config = env_config
        self._env: AsyncEnv | None = None
        self._prompt = ""

    async def system_prompt(self) -> dict[str, Any]:
        pool = await asyncio.to_thread(_shared_pool, self.config)
        return {"obs_str": str(bare_request("", pool.driver.task.declared)[0]).strip()}

    async def reset(self, seed: int) -> tuple[dict[str, Any], Info]:
        """The same seed gives the same episode, and consecutive seeds go through all of them."""
        if not self._env:
            pool = await asyncio.to_thread(_shared_pool, self.config)
            self._env, self._declared = AsyncEnv(pool.driver, pool.spaces), pool.driver.task.declared
            # VAGEN does not close an environment whose rollout raised an error, and its place must be freed.
            self._release = weakref.finalize(self, self._env.session.abandon_soon)
        _, info = await self._env.reset(seed)
        return self._observation(self._env.session, info), _plain(info)

    async def step(self, action_str: str) -> tuple[dict[str, Any], float, bool, Info]:
        """`action_str` is the model's whole reply: the JSON object that the prompt asks for, or an action's name."""
        if not self._env:
            raise RunError("the environment cannot step; call reset first")
        action: Decision | str = after_thinking(action_str)
        if (parsed := read_reply("strict", "planner", Reply(text=action_str), self._declared)) and parsed.action:
            seen = parsed.fields.get("visible_state")
            exchange = Exchange(stage="planner", prompt=self._prompt, response=parsed.fields)
            action = Decision(action=parsed.action, proposed=parsed.action, visible_state=seen, exchanges=[exchange])
        _, reward, terminated, truncated, info = await self._env.step(action)
        return self._observation(self._env.session, info), reward, terminated or truncated, _plain(info)

    async def close(self) -> None:
        if self._env:
            self._env = None
            self._release()

    def _observation(self, session: EnvSession, info: Info) -> dict[str, Any]:
        images = [Image.open(io.BytesIO(image.png)) for image in observation_images(session.view)]
        text = _REJECTED * ("rejected" in info) + f"The task: {info['goal']}{observation_text(session.view)}"
        self._prompt = text.replace(_PLACEHOLDER, "image")
        text = f"{self._prompt}\n{_PLACEHOLDER * len(images)}"
        return {"obs_str": text, "multi_modal_input": {_PLACEHOLDER: images}}


def close_pools() -> None:
    """Closes the pools that this process's `VagenEnv`s have started. Otherwise they last until it exits."""
    with _pools_lock:
        while _pools:
            _pools.popitem()[1].close()


def _shared_pool(config: Mapping[str, Any]) -> EnvPool:
    with _pools_lock:
        if (key := repr(sorted(config.items()))) not in _pools:
            _pools[key] = EnvPool(**{"num_envs": _DEFAULT_ENVS, **config})
        return _pools[key]


def _plain(info: Info) -> Info:
    plain = {key: info[key] for key in _PLAIN_INFO if key in info} | {"success": info.get("is_success", False)}
    return plain | ({"benchmark_metrics": info["metrics"]} if "metrics" in info else {})
