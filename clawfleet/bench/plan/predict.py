"""A run's wall time, predicted by the real schedulers on a virtual clock over measured costs."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from clawfleet.bench.plan.costs import Costs, read_costs
from clawfleet.bench.plan.fleet import STAGES, Scenario, VirtualFleet
from clawfleet.bench.plan.limits import floors
from clawfleet.bench.plan.published import published_costs, published_scenes
from clawfleet.bench.plan.target import Target
from clawfleet.bench.plan.workload import Course, assumed_courses, courses_like
from clawfleet.errors import InputError
from clawfleet.runs.config import RunConfig
from clawfleet.runs.plan import Plan

_MEASURED = ("weights", "precision", "solver_steps", "device", "scene_dataset_config")
_SWEEP = (0.125, 0.25, 0.5, 2, 4, 8, 16)


def plan_run(
    config: RunConfig,
    target: Target,
    say: Callable[[str], None],
    *,
    like: Path | None = None,
    costs: Path | None = None,
    save_costs: Path | None = None,
    sweep: bool = False,
) -> dict[str, Any]:
    """All input is checked before anything is measured. `sweep` also predicts for other concurrencies."""
    plan = Plan(config)
    scenes = published_scenes() if target.world_ratio else [episode.scene_id for episode in plan.episodes]
    if like and config.max_steps:
        raise InputError("--max-steps: the lengths come from --like; leave one of the two out")
    courses = courses_like(like, scenes) if like else assumed_courses(scenes, plan.max_steps, config.seed)
    if save_costs and (
        save_costs.is_dir() or not save_costs.parent.is_dir() or not os.access(save_costs.parent, os.W_OK)
    ):
        raise InputError(f"--save-costs {save_costs}: cannot be written; choose a file in a folder that exists")
    if target.world_ratio and target.motion_rate and target.cores:
        _refuse_measured_flags(plan, "--world-ratio")
        found = published_costs(target.world_ratio, target.motion_rate, target.cores)
    else:
        found = _stored(plan, costs) if costs else _measured(plan, target, say)
    if save_costs:
        found.write(save_costs)
    scenario = target.scenario(found, courses, config.concurrency, config.seed)
    result, live = predict(scenario), scenario.sizes.concurrency
    others = {min(max(1, int(live * factor)), len(courses)) for factor in _SWEEP if sweep} - {live}
    walls = {other: predict(target.scenario(found, courses, other, config.seed))["wall_s"] for other in others}
    if in_time := target.within and result["wall_s"] <= 60 * target.within:
        say("looking for the lowest motion rate, with one prediction for each rate that is tried")
    return {
        **result,
        "lowest_motion_rate": _lowest_motion_rate(target, found, courses, config) if in_time else None,
        "wall_s_by_concurrency": dict(sorted((walls | {live: result["wall_s"]}).items())),
        "target": asdict(target) | {"cores": scenario.cores, "gpu_count": target.gpus(found.setup.gpus)},
        "lengths_from": str(like) if like else None,
        "assumptions": list(target.assumptions(scenario)),
        "seed": config.seed,
        "hardware": found.hardware,
        "versions": found.versions,
        "costs": found.model_dump(exclude={"version", "hardware", "versions"}),
    }


def predict(scenario: Scenario) -> dict[str, Any]:
    costs, fleet = scenario.costs, VirtualFleet(scenario)
    playing_s, accounts = fleet.run(), fleet.accounts
    work = {name: sum(getattr(course, name) for course in scenario.courses) for name in ("steps", "moves", "calls")}
    limits = floors(scenario, accounts)
    return {
        "predicted": True,
        "wall_s": costs.start_up_s + playing_s + costs.shut_down_s,
        "limit": next(iter(limits)),
        "floors_s": limits,
        "steps_per_s": work["steps"] / playing_s,
        "step_s": {stage: sum(account.spent_s[stage] for account in accounts) / work["steps"] for stage in STAGES},
        "mean_batch_size": work["moves"] / max(1, sum(server.batches_solved for server in fleet.servers)),
        "throttled": sum(account.throttled for account in accounts),
        "workload": {"episodes": len(accounts), **work},
        "fleet": asdict(scenario.sizes) | {"wanted_concurrency": scenario.wanted_concurrency},
    }


def _lowest_motion_rate(target: Target, costs: Costs, courses: Sequence[Course], config: RunConfig) -> float:
    """The lowest whole number of chunks a second that meets `--within`, as the given rate is known to."""
    assert target.within and target.motion_rate

    def in_time(rate: int) -> bool:
        scenario = replace(target, motion_rate=rate).scenario(costs, courses, config.concurrency, config.seed)
        return bool(predict(scenario)["wall_s"] <= limit_s)

    limit_s = 60 * target.within
    # Below this, the motion servers alone would take too long.
    low = max(1, math.ceil(sum(course.moves for course in courses) / limit_s / target.gpus(costs.setup.gpus)))
    high = math.ceil(target.motion_rate)
    while low < high:
        middle = math.isqrt(low * high)  # the answer is most often near the lower end
        low, high = (low, middle) if in_time(middle) else (middle + 1, high)
    return min(high, target.motion_rate)


def _refuse_measured_flags(plan: Plan, source: str) -> None:
    for name in _MEASURED:
        if getattr(plan.config, name) != getattr(RunConfig, name):
            raise InputError(f"--{name.replace('_', '-')}: {source} settles it; leave one of the two out")


def _stored(plan: Plan, path: Path) -> Costs:
    _refuse_measured_flags(plan, "the file of --costs")
    costs = read_costs(path)
    if costs.setup.world != (world := "bullet" if plan.generated else "habitat"):
        raise InputError(
            f"costs {path}: are for {costs.setup.world}, but --episodes {plan.config.episodes} need {world}"
        )
    return costs


def _measured(plan: Plan, target: Target, say: Callable[[str], None]) -> Costs:
    gpus = max(len(plan.gpus), int(plan.device != "cpu"))
    target.gpus(gpus)  # may refuse
    plan.check_habitat_installed()
    from clawfleet.bench.plan.measure import measure_costs  # stored costs need no torch

    return measure_costs(plan, gpus, say)
