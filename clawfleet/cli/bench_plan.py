"""`clawfleet bench plan`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from clawfleet.cli.bench_shared import Plot
from clawfleet.cli.flags import config_flags
from clawfleet.cli.output import AsJson, say
from clawfleet.errors import InputError
from clawfleet.runs.config import RunConfig


@config_flags(
    *("concurrency", "max_steps"),
    *("weights", "precision", "solver_steps", "device", "release", "scene_dataset_config"),
)
def plan(
    episodes: Annotated[str | None, Option(metavar="SET", help="As for `run`.  [default: builtin:1218]")] = None,
    latency: Annotated[
        float | None, Option(help="The provider's median seconds to a reply.  [default: the published workload's]")
    ] = None,
    rate_limit: Annotated[float | None, Option(help="The provider's requests a second.  [default: no limit]")] = None,
    cores: Annotated[int | None, Option(help="Of the machine to predict for.  [default: as measured]")] = None,
    gpu_count: Annotated[int | None, Option(help="Of the machine to predict for.  [default: as measured]")] = None,
    motion_rate: Annotated[float | None, Option(help="Chunks a second of a GPU that was not measured.")] = None,
    memory: Annotated[float | None, Option(metavar="GIB", help="Free memory.  [default: no limit]")] = None,
    gpu_memory: Annotated[float | None, Option(metavar="GIB", help="Free on each GPU.  [default: no limit]")] = None,
    world_ratio: Annotated[
        float | None,
        Option(help="Measure nothing: the paper's split, at this many times the release's world speed."),
    ] = None,
    within: Annotated[
        float | None, Option(metavar="MINUTES", help="Also find the lowest motion rate that takes no longer.")
    ] = None,
    like: Annotated[Path | None, Option(metavar="DIR", help="A finished run, for its episodes' lengths.")] = None,
    costs: Annotated[Path | None, Option(metavar="FILE", help="Saved costs.  [default: measure this machine]")] = None,
    save_costs: Annotated[Path | None, Option(metavar="FILE", help="Keep the costs for --costs.")] = None,
    seed: Annotated[int, Option(help="Of the sample that is measured, the lengths and the latencies.")] = 0,
    plot: Plot = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Predict a run's wall time from measured costs, and name what limits it."""
    from clawfleet.bench.plan.predict import plan_run
    from clawfleet.bench.plan.report import describe, draw
    from clawfleet.bench.plan.target import Target
    from clawfleet.bench.report import check_plot

    check_plot(plot)
    if world_ratio is not None and (episodes or costs):
        raise InputError(f"{'--costs' if costs else '--episodes'}: --world-ratio settles it; leave one of the two out")
    target = Target(
        latency=Target.latency if latency is None else latency,
        rate_limit=rate_limit,
        cores=cores,
        gpu_count=gpu_count,
        motion_rate=motion_rate,
        memory=memory,
        gpu_memory=gpu_memory,
        world_ratio=world_ratio,
        within=within,
    )
    # The random agent has no model to check.
    config = RunConfig(output="", agent="random", episodes=episodes or "builtin:1218", seed=seed, **flags)
    result = plan_run(config, target, say, like=like, costs=costs, save_costs=save_costs, sweep=bool(plot))
    print(json.dumps(result, indent=2) if as_json else describe(result))
    if plot:
        draw(result, plot)
