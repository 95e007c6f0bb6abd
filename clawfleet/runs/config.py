"""What a user asks of a run."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Each field is the `clawfleet run` flag of the same name. None leaves the choice to clawfleet."""

    output: str | Path
    episodes: str | Path = "one"  # or "val100", "fullval", "builtin:N", or the path of an episode list
    model_config: str | Path | None = None
    agent: str = "planner"  # or "oracle" or "random", which take no model, or "MODULE:CLASS" or "FILE.py:CLASS"
    scene_id: str | None = None
    episode_id: str | int | None = None
    object_category: str | None = None
    offset: int = 0
    limit: int = 0  # 0 is no limit
    n_rollouts: int = 1
    shard: str | None = None  # "I/N", where I counts from 1
    release: str | Path | None = None
    profile: str | Path | None = None
    scene_dataset_config: str | Path | None = None
    agent_asset: str | None = None
    world: str | None = None  # "bullet" or "habitat"
    weights: str | Path | None = None  # "builtin", "release", or the path of a weight manifest
    prompts: str | Path | None = None  # "builtin", "release", or the path of a folder of templates
    parser: str | None = None  # "release" or "strict"; None follows the prompts
    history: int | None = None  # earlier steps that the planner reads of; None is the profile's
    images: int = 1  # the latest ego images in each request
    verifier: bool = True
    mid_level_goal: bool = True
    precision: str = "float32"  # or "bfloat16"
    solver_steps: int | None = None  # None is the weights' own
    device: str | None = None  # of the motion server: "cpu", "cuda" or "cuda:N"
    gpus: str | None = None  # "auto", "first", "none", or ids such as "0,1"
    workers_per_gpu: int | None = None
    sharing: bool = True
    seed: int = 0
    max_steps: int | None = None
    metrics: bool = True
    concurrency: int | None = None
    serial: bool = False
    resume: bool = False
    extend: bool = False
    trace: bool = False
    thumbnails: bool = True
    video: bool = False
    budget: str | float | None = None  # dollars, or a text such as "$20" or "5M tokens"
    cache: str | Path | None = None
    wait_for_endpoint: bool = False
    hang_timeout: float = 300.0  # seconds
    address: str | None = None  # of a Ray cluster's head, as "HOST:PORT"
