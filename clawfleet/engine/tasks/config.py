"""The configs of runs. The command line imports this module for `--help`, so it imports nothing heavy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar


@dataclass(frozen=True, kw_only=True)
class TaskConfig:
    """The settings that every task has. Each task subclasses it to add its own."""

    task: ClassVar[str]  # the task's name in the registry, in sweep files and in `run.json`

    output: str | Path
    model_config: str | Path | Mapping[str, Any] | None = None  # a file, or its keys
    model: str | None = None  # in place of `model_config`: a name such as "openai/gpt-5.5"
    model_args: Mapping[str, Any] | Sequence[str] | None = None  # keys of the model config, or texts "KEY=VALUE"
    offset: int = 0
    limit: int = 0  # 0 is no limit
    shard: str | None = None  # "I/N", where I counts from 1
    seed: int = 0
    concurrency: int | None = None
    serial: bool = False
    resume: bool = False
    extend: bool = False
    trace: bool = False
    budget: str | float | None = None  # dollars, or a text such as "$20" or "5M tokens"
    cache: str | Path | None = None
    wait_for_endpoint: bool = False
    hang_timeout: float = 300.0  # seconds


@dataclass(frozen=True, kw_only=True)
class RunConfig(TaskConfig):
    """A HumanCLAW run. Each field is the `clawfleet run` flag of the same name. None leaves the choice to clawfleet."""

    task = "humanclaw"

    episodes: str | Path = "one"  # or "val100", "fullval", "builtin:N", "builtin-train:N", or an episode list
    agent: Any = "planner"  # a built-in agent's name, "MODULE:NAME", "FILE.py:NAME", or a class, factory or policy
    agent_args: Mapping[str, Any] | Sequence[str] | None = None  # for a custom agent's constructor, or "KEY=VALUE"
    agent_revision: str | None = None  # names a custom agent's weights
    agent_command: str | Sequence[str] | None = None  # an outside agent, which is started for each episode
    observe: str | Sequence[str] | None = None  # any of "depth", "proprioception" and "collisions"
    camera_size: str | int | None = None  # "WIDTHxHEIGHT", or the side of a square
    camera_fov: float | None = None  # horizontal, in degrees
    scene_id: str | None = None
    episode_id: str | int | None = None
    object_category: str | None = None
    n_rollouts: int = 1
    release: str | Path | None = None
    profile: str | Path | None = None
    scene_dataset_config: str | Path | None = None
    agent_asset: str | None = None
    world: str | None = None  # "bullet" or "habitat"
    weights: str | Path | None = None  # "builtin", "release", or the path of a weight manifest
    prompts: str | Path | None = None  # "builtin", "release", or the path of a folder of templates
    parser: str | None = None  # "release" or "strict"; None follows the prompts
    history: int | None = None  # how many earlier steps the planner's prompt lists; None is the profile's number
    images: int | None = None  # the most ego images in a request; None is 1, or 50 for the tools agent
    verifier: bool = True
    mid_level_goal: bool = True
    precision: str = "float32"  # or "bfloat16"
    solver_steps: int | None = None  # None is the number in the weights' manifest
    device: str | None = None  # of the motion server: "cpu", "cuda" or "cuda:N"
    gpus: str | None = None  # "auto", "first", "none", or ids such as "0,1"
    workers_per_gpu: int | None = None
    sharing: bool = True
    max_steps: int | None = None
    metrics: bool = True
    thumbnails: bool = True
    video: bool = False
    address: str | None = None  # of a Ray cluster's head, as "HOST:PORT"
