"""What a user asks of a run."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Each field is the `clawfleet run` flag of the same name."""

    output: str | Path
    episodes: str | Path  # "builtin:N", or the path of an episode list
    model_config: str | Path | None = None
    agent: str = "planner"  # or "oracle" or "random", which take no model
    scene_id: str | None = None
    episode_id: str | int | None = None
    object_category: str | None = None
    world: str = "bullet"
    weights: str | Path | None = None  # a weight manifest; None is the bundled model
    precision: str = "float32"  # or "bfloat16"
    device: str = "cpu"  # of the motion server: "cpu", "cuda" or "cuda:N"
    seed: int = 0
    max_steps: int = 100
    metrics: bool = True
    concurrency: int | None = None  # None sizes it from the machine
    serial: bool = False
    resume: bool = False
