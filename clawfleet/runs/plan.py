"""Checks a config and reads every file that it names, before anything is started or written."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

from clawfleet.engine.agent.prompts import OWN_WORDING, goal_text
from clawfleet.engine.motion.manifest import BUNDLED, Manifest, load_manifest
from clawfleet.engine.store.manifest import RunManifest, Settings
from clawfleet.engine.tasks.episode import CATEGORIES, Episode
from clawfleet.engine.tasks.lists import select_episodes
from clawfleet.engine.tasks.split import SPLIT_FILE
from clawfleet.engine.userfiles import user_path
from clawfleet.engine.vlm.config import ModelConfig, load_model_config
from clawfleet.errors import InputError
from clawfleet.runs.config import RunConfig

PAPER_STEPS = 100
MAX_STEPS = 1000  # step files are numbered with three digits
_CHOICES = {"agent": ("planner", "oracle", "random"), "world": ("bullet",), "precision": ("float32", "bfloat16")}
_RANGES = {"seed": (0, 2**63 - 1), "max_steps": (1, MAX_STEPS), "concurrency": (1, 100_000)}
_MOVING_SKILLS = ("walk_forward", "turn", "side_walk", "step_back", "step_climb_up", "step_climb_down", "sit")


@dataclass(frozen=True, kw_only=True)
class Plan:
    config: RunConfig
    output: Path
    episodes: list[Episode]
    model: ModelConfig | None
    weights: Manifest

    def manifest(self) -> RunManifest:
        config = self.config
        wording = OWN_WORDING.digest([goal_text(category) for category in CATEGORIES])
        settings = Settings(
            agent=config.agent,
            model=self.model.identity() if self.model else None,
            prompts={"name": "builtin", "digest": wording} if self.model else None,
            world=config.world,
            split=SPLIT_FILE.stem,
            weights={"name": self.weights.name, "digest": self.weights.digest},
            precision=config.precision,
            device=config.device.partition(":")[0],
            seed=config.seed,
            max_steps=config.max_steps,
            metrics=config.metrics,
        )
        return RunManifest(settings=settings, episodes=self.episodes, differences=self._differences())

    def _differences(self) -> list[str]:
        config = self.config
        checks = {
            "generated houses": True,
            f"motion weights {self.weights.name}": self.weights.name != "paper_fullval_v1",
            "built-in prompts": self.model,
            f"{config.agent} baseline": not self.model,
            "temperature above 0": self.model and self.model.temperature,
            f"at most {config.max_steps} steps": config.max_steps != PAPER_STEPS,
            config.precision: config.precision != "float32",
        }
        return [difference for difference, holds in checks.items() if holds]


def prepare(config: RunConfig) -> Plan:
    _check_flags(config)
    return Plan(
        config=config,
        output=user_path(config.output),
        model=load_model_config(user_path(config.model_config)) if config.model_config else None,
        episodes=select_episodes(
            config.episodes,
            scene_id=config.scene_id,
            episode_id=config.episode_id,
            object_category=config.object_category,
        ),
        weights=_weights(config),
    )


def _check_flags(config: RunConfig) -> None:
    for name, choices in _CHOICES.items():
        if (value := getattr(config, name)) not in choices:
            raise InputError(f"--{name}: expected {' or '.join(choices)}, found {value!r}")
    for name, (low, high) in _RANGES.items():
        value = getattr(config, name)
        if not (type(value) is int and low <= value <= high) and (name, value) != ("concurrency", None):
            flag = name.replace("_", "-")
            raise InputError(f"--{flag}: expected a whole number from {low} to {high}, found {value!r}")
    if config.agent == "planner" and not config.model_config:
        raise InputError("--model-config: missing; give one, or choose --agent oracle or --agent random")
    if config.agent != "planner" and config.model_config:
        raise InputError(f"--model-config: the {config.agent} agent asks no model; leave one of the two out")
    if config.serial and (config.concurrency or 1) > 1:
        raise InputError("--concurrency: a serial run plays one episode at a time; leave one of the two out")
    if not config.serial and "ray" in sys.modules and sys.modules["ray"].is_initialized():
        raise InputError("Ray is already running in this process; call ray.shutdown() first, or run serially")
    if not (device := re.fullmatch(r"cpu|cuda(?::([0-9]{1,3}))?", config.device)):
        raise InputError(f"--device: expected cpu, cuda or cuda:N, found {config.device!r}")
    if config.device != "cpu":
        import torch

        if int(device[1] or 0) >= torch.cuda.device_count():
            raise InputError(f"--device {config.device}: PyTorch sees {torch.cuda.device_count()} CUDA devices")


def _weights(config: RunConfig) -> Manifest:
    if config.weights is None:
        return load_manifest(BUNDLED)
    manifest = load_manifest(user_path(config.weights))
    for skill in _MOVING_SKILLS:
        manifest.skill(skill)
    from clawfleet.engine.motion.weights import check_weights  # the driver imports torch only for this

    check_weights(manifest)
    return manifest
