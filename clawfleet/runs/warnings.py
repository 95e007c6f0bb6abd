"""What a user should know before a run starts, though it can go ahead."""

import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from clawfleet.engine.release.published import published_row
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.vlm.price import price_of
from clawfleet.runs.machine import usable_cpus
from clawfleet.runs.plan import Plan
from clawfleet.schedulers.sizing import Sizes

_log = logging.getLogger(__name__)
STEP_BYTES = 120_000  # journal and rollout files, with the paper's prompts and HSSD's median count of loose objects


def warn(runs: Sequence[tuple[Plan, Sequence[Episode]]], sizes: Sizes) -> None:
    """`runs` has each plan with the episodes that are left of it. They share a disk."""
    found = dict.fromkeys(warning for plan, _ in runs for warning in _warnings(plan, sizes))
    for warning in found:
        _log.warning("%s", warning)
    needs, free = zip(*(disk_bytes(plan, episodes) for plan, episodes in runs), strict=True)
    if sum(needs) > free[0]:
        folder = os.path.commonpath([plan.output.absolute() for plan, _ in runs])
        _log.warning("%s may need %.1f GB, but %.1f GB are free", folder, sum(needs) / 1e9, free[0] / 1e9)


def _warnings(plan: Plan, sizes: Sizes) -> Iterator[str]:
    config = plan.config
    if plan.prompts and (drift := plan.prompts.drift()):
        yield f"the release's wording has drifted from the paper's ({', '.join(drift)}); scores are not comparable"
    if plan.prompts and not plan.declared and (names := ", ".join(plan.weights.declared)):
        yield f"the release's prompts cannot offer the declared skills ({names}); give --prompts builtin to use them"
    if plan.model and (plan.model.at_vendor or published_row(plan.model)) and not price_of(plan.model):
        yield f"the price of {plan.model.model} is unknown, so the bill is in tokens; add `price` to its config"
    if plan.without_gpu:
        yield "PyTorch sees no GPU, so motion runs on the CPU, and Habitat most likely renders in software"
    if config.workers_per_gpu and 4 * sizes.simulators <= min(usable_cpus(), sizes.concurrency):
        yield f"physics runs on {sizes.simulators} of {usable_cpus()} cores; leave --workers-per-gpu out to use more"


def disk_bytes(plan: Plan, episodes: Sequence[Episode]) -> tuple[int, int]:
    """What the episodes take if none stops early, and what is free."""
    return len(episodes) * plan.max_steps * STEP_BYTES, shutil.disk_usage(nearest_existing(plan.output)).free


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())
