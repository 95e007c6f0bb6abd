"""The settings of an environment, which are a part of a run's, and the episodes that it can be reset to."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from clawfleet.engine.agent.prompts import asks_to_sit
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.engine.tasks.split import SELECTOR_FIELDS, generated_set, is_generated_set
from clawfleet.errors import InputError
from clawfleet.utils.validation import check_bool, suggest_key

AGENT_NAME = "gymnasium"  # in `run.json`
DEFAULT_EPISODES = "builtin-train:120000"
# The fields of `RunConfig` that an environment takes.
SETTINGS = (
    *("episodes", "offset", "limit", *SELECTOR_FIELDS, "max_steps", "seed", "observe", "camera_size", "camera_fov"),
    *("release", "profile", "scene_dataset_config", "agent_asset", "world", "prompts"),
    *("weights", "precision", "solver_steps", "device", "gpus", "workers_per_gpu", "serial", "hang_timeout"),
    *("output", "extend", "thumbnails", "agent_revision"),
)


class EnvTask(HumanClawTask):
    """A run of a user's own agent, except that there is no agent to load and no fixed list of episodes to finish."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        for name in settings.keys() - set(SETTINGS):
            advice = suggest_key(name, SETTINGS) or f"expected any of {', '.join(SETTINGS)}"
            raise InputError(f"{name}: is not a setting of an environment; {advice}")
        self.has_output = settings.get("output") is not None
        given = {"episodes": DEFAULT_EPISODES, **settings, "output": settings["output"] if self.has_output else ""}
        config = RunConfig(agent=f"{AGENT_NAME}:policy", **given)
        check_bool(config, "serial")
        super().__init__(replace(config, thumbnails=config.thumbnails if self.has_output else False))
        self.custom = None
        self.check_inputs()

    @property
    def agent_name(self) -> str:
        return AGENT_NAME

    @cached_property
    def choices(self) -> Sequence[Episode]:
        """What a reset chooses from. The training split is not listed, since drawing all of it takes minutes."""
        config = self.config
        if isinstance(config.episodes, str) and is_generated_set(config.episodes):
            chosen = generated_set(config.episodes)[config.offset :][: config.limit or None]
            if chosen and all(getattr(config, field) is None for field in SELECTOR_FIELDS):
                return chosen
        return super().all_episodes()

    def all_episodes(self) -> list[Episode]:
        """One generated house stands for all, because nothing is read or sized in advance for them."""
        return list(self.choices[:1] if self.generated else self.choices)

    @cached_property
    def same_scene(self) -> dict[int, list[int]]:
        """For each index into `choices`, all those in its scene. It is empty unless scenes are slow to load."""
        by_scene: dict[str, list[int]] = {}
        for index, episode in enumerate(() if self.generated else self.choices):
            by_scene.setdefault(episode.scene_id, []).append(index)
        return {index: indices for indices in by_scene.values() for index in indices}

    def differences(self, episodes: list[Episode]) -> list[str]:
        return [*super().differences(episodes), "a trainer chose the episodes and the actions"]

    def is_success(self, metrics: dict[str, Any]) -> bool:
        """Whether the goal was met: InteractSR if it asks the body to sit, and otherwise NavSR@20cm."""
        success = metrics["success"]
        sits = success["is_interact_episode"] and asks_to_sit(self.benchmark.instruction_version)
        return bool(success["interact_sr" if sits else "nav_sr_20cm"])
