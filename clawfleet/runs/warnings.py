"""What a user should know before a run starts, though it can go ahead."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from clawfleet.engine.tasks.episode import Episode
from clawfleet.runs.machine import usable_cpus
from clawfleet.runs.plan import Plan
from clawfleet.schedulers.sizing import Sizes

STEP_BYTES = 120_000  # journal and rollout files, with the paper's prompts and HSSD's median count of loose objects


def warnings(plan: Plan, episodes: Sequence[Episode], sizes: Sizes) -> Iterator[str]:
    config = plan.config
    if plan.prompts and (drift := plan.prompts.drift()):
        yield f"the release's wording has drifted from the paper's ({', '.join(drift)}); scores are not comparable"
    if plan.without_gpu:
        yield "PyTorch sees no GPU, so motion runs on the CPU, and Habitat most likely renders in software"
    if config.workers_per_gpu and 4 * sizes.simulators <= min(usable_cpus(), sizes.concurrency):
        yield f"physics runs on {sizes.simulators} of {usable_cpus()} cores; leave --workers-per-gpu out to use more"
    needed, free = disk_bytes(plan, episodes)
    if needed > free:
        yield f"{plan.output} may need {needed / 1e9:.1f} GB, but {free / 1e9:.1f} GB are free"


def disk_bytes(plan: Plan, episodes: Sequence[Episode]) -> tuple[int, int]:
    """What the episodes take if none stops early, and what is free."""
    return len(episodes) * plan.max_steps * STEP_BYTES, shutil.disk_usage(nearest_existing(plan.output)).free


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())
