"""The checks of a config that need no file."""

import sys

from clawfleet.actors.cluster import split_address
from clawfleet.actors.ray_compat import check_version
from clawfleet.engine.release.profile import MAX_STEPS
from clawfleet.engine.world.kinds import HABITAT, HOUSE_WORLDS
from clawfleet.errors import InputError
from clawfleet.runs.config import RunConfig
from clawfleet.runs.shards import read_shard

BASELINES = ("oracle", "random")
_RANGES = {
    "seed": (0, 2**63 - 1),
    "max_steps": (1, MAX_STEPS),
    "history": (0, MAX_STEPS),
    "images": (1, 100),
    "solver_steps": (1, 1000),
    "concurrency": (1, 100_000),
    "workers_per_gpu": (1, 256),
    "n_rollouts": (1, 100),  # their folders are numbered with two digits
    "offset": (0, 10**9),
    "limit": (0, 10**9),
}
_DAY_S = 86_400
_NO_IDS = "to choose GPUs, set CUDA_VISIBLE_DEVICES where each node is started"
_PLANNER_ONLY = ("parser", "history", "images", "verifier", "mid_level_goal")
_HABITAT_ONLY = ("profile", "scene_dataset_config", "agent_asset", "sharing")


def check_flags(config: RunConfig) -> None:
    if config.agent not in ("planner", *BASELINES) and not (isinstance(config.agent, str) and ":" in config.agent):
        raise InputError(
            f"--agent: expected planner or oracle or random, found {config.agent!r}; "
            "one of your own is MODULE:CLASS or FILE.py:CLASS"
        )
    allowed = {"world": (*HOUSE_WORLDS, HABITAT), "precision": ("float32", "bfloat16"), "parser": ("release", "strict")}
    for name, choices in allowed.items():
        if _given(config, name) and (value := getattr(config, name)) not in choices:
            raise InputError(f"{_flag(name)}: expected {' or '.join(choices)}, found {value!r}")
    check_common(config)
    for name in ("verifier", "mid_level_goal", "thumbnails", "video"):
        if not isinstance(value := getattr(config, name), bool):
            raise InputError(f"--{name.replace('_', '-')}: expected true or false, found {value!r}")
    for name in _PLANNER_ONLY:
        if config.agent != "planner" and _given(config, name):
            raise InputError(f"{_flag(name)}: is a setting of the planner, not of --agent {config.agent}")
    if config.agent == "planner" and not config.model_config:
        raise InputError("--model-config: missing; give one, or choose --agent oracle or --agent random")
    for name in ("model_config", "prompts"):
        if config.agent in BASELINES and getattr(config, name):
            raise InputError(f"{_flag(name)}: the {config.agent} agent asks no model; leave one of the two out")


def check_common(config: RunConfig) -> None:
    """Those that hold for any task."""
    for name, (low, high) in _RANGES.items():
        if _given(config, name) and not (type(value := getattr(config, name)) is int and low <= value <= high):
            raise InputError(f"{_flag(name)}: expected a whole number from {low} to {high}, found {value!r}")
    if not (type(config.hang_timeout) in (int, float) and 1 <= config.hang_timeout <= _DAY_S):
        raise InputError(f"--hang-timeout: expected seconds from 1 to {_DAY_S}, found {config.hang_timeout!r}")
    if config.shard is not None:
        read_shard(config.shard)
        if config.extend:
            raise InputError("--shard: cannot go with --extend; merge the shards, then extend the merged run")
    if config.serial and (config.concurrency or 1) > 1:
        raise InputError("--concurrency: a serial run plays one episode at a time; leave one of the two out")
    if config.address is not None:
        _check_cluster(config, config.address)
    if not config.serial:
        check_version()
    if not config.serial and "ray" in sys.modules and sys.modules["ray"].is_initialized():
        raise InputError("Ray is already running in this process; call ray.shutdown() first, or run serially")


def check_world(config: RunConfig, generated: bool) -> None:
    if generated:
        if config.world == HABITAT:
            raise InputError(f"--world habitat: episodes {config.episodes} are in generated houses, which need bullet")
        for name in _HABITAT_ONLY:
            if _given(config, name):
                raise InputError(
                    f"{_flag(name)}: is for Habitat, but episodes {config.episodes} are in generated houses"
                )
    elif config.world in HOUSE_WORLDS:
        raise InputError(f"--world {config.world}: episodes {config.episodes} are the release's, which need habitat")
    elif config.agent == "oracle":
        raise InputError("--agent oracle: has maps of the generated houses only; give --episodes builtin:N")


def _check_cluster(config: RunConfig, address: str) -> None:
    split_address(address)
    if config.serial:
        raise InputError("--address: a serial run stays in one process; leave one of the two out")
    if (config.gpus or "auto").strip().lower() not in ("auto", "first", "none"):
        raise InputError(f"--gpus: with --address, expected auto, first or none, found {config.gpus!r}; {_NO_IDS}")
    if config.device not in (None, "cpu", "cuda"):
        raise InputError(f"--device: with --address, expected cpu or cuda, found {config.device!r}; {_NO_IDS}")


def _given(config: RunConfig, name: str) -> bool:
    value, default = getattr(config, name), getattr(RunConfig, name)
    return type(value) is not type(default) or value != default


def _flag(name: str) -> str:
    return f"--{'no-' if getattr(RunConfig, name) is True else ''}{name.replace('_', '-')}"
