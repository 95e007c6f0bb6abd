"""The prediction's table and plot."""

from pathlib import Path
from typing import Any

from clawfleet.bench.report import heading, plot, table

_UNITS = (("h", 3600), ("min", 60), ("s", 1))


def describe(result: dict[str, Any]) -> str:
    work, target, fleet = result["workload"], result["target"], result["fleet"]
    lengths = (
        f"as in {result['lengths_from']}" if result["lengths_from"] else "as in the published workload; see --like"
    )
    limit = f"at most {target['rate_limit']:g} requests a second" if target["rate_limit"] else "no rate limit"
    step = ", ".join(f"{stage} {seconds:.2f} s" for stage, seconds in result["step_s"].items())
    floors = [(stage, _duration(seconds)) for stage, seconds in result["floors_s"].items()]
    short = " (limited by memory)" * (fleet["concurrency"] < fleet["wanted_concurrency"])
    lines = [
        _title(result),
        "",
        f"episodes: {work['steps'] / work['episodes']:.1f} steps each, "
        f"{work['calls'] / work['steps']:.2f} requests a step ({lengths})",
        f"provider: median {target['latency']:.3g} s, {limit}",
        f"machine: cores {target['cores']}, GPUs {target['gpu_count']}, concurrency {fleet['concurrency']}{short}, "
        f"simulators {fleet['simulators']} (limited by {fleet['simulators_limited_by']}), hosts {fleet['hosts']}",
        f"predicted: {result['steps_per_s']:.1f} steps a second, mean batch {result['mean_batch_size']:.1f}",
        *_lowest_rate(result),
        f"a mean step, with queueing: {step}",
        *(f"assumes: {assumption}" for assumption in result["assumptions"]),
        "",
        table([("stage", "alone would take"), *floors]),
        "",
        *_origin_of_costs(result),
        "",
        table([("cost", "wall ms", "CPU ms"), *_cost_rows(result["costs"])]),
    ]
    return "\n".join(lines)


def draw(result: dict[str, Any], path: Path) -> None:
    unit, size = _unit(result["wall_s"])
    floors, walls = result["floors_s"], result["wall_s_by_concurrency"]
    with plot(path, _title(result), panels=2) as (stages, sweep):
        colours = ["C1", *["C0"] * (len(floors) - 1)]
        stages.barh(list(floors), [seconds / size for seconds in floors.values()], color=colours)
        stages.axvline(result["wall_s"] / size, color="grey", linestyle=":", label="the whole run")
        stages.invert_yaxis()
        stages.set(xlabel=f"each stage alone, {unit}")
        stages.legend(frameon=False, loc="lower right", borderaxespad=1.5)
        sweep.plot(list(walls), [seconds / size for seconds in walls.values()], "o-")
        sweep.plot(result["fleet"]["concurrency"], result["wall_s"] / size, "o", label="this prediction")
        sweep.set_xscale("log", base=2)
        ticks = [live for live in walls if not max(walls) / 1.4 < live < max(walls)]  # their labels would overlap
        sweep.set_xticks(ticks, map(str, ticks))
        sweep.set(xlabel="concurrency", ylabel=f"predicted wall time, {unit}", ylim=(0, None))
        sweep.legend(frameon=False)


def _title(result: dict[str, Any]) -> str:
    count = result["workload"]["episodes"]
    episodes = f"{count:,} episodes" if count > 1 else "one episode"
    return f"Predicted: {_duration(result['wall_s'])} for {episodes}; limit: {result['limit']}"


def _lowest_rate(result: dict[str, Any]) -> list[str]:
    minutes, rate = result["target"]["within"], result["lowest_motion_rate"]
    if not minutes:
        return []
    found = f"{rate:g} chunks a second" if rate else f"none up to {result['target']['motion_rate']:g} chunks a second"
    return [f"lowest motion rate for {minutes:g} min: {found}"]


def _origin_of_costs(result: dict[str, Any]) -> list[str]:
    if not result["hardware"]:
        return ["Not measured: these costs are published, given or assumed."]
    setup = result["costs"]["setup"]
    motion = f"{setup['weights']}, {setup['precision']}, {setup['solver_steps']} steps, on {setup['device']}"
    return [f"Measured: {motion}; {setup['world']} with {setup['renderer']}", heading(result)]


def _cost_rows(costs: dict[str, Any]) -> list[tuple[str, str, str]]:
    worlds = {"first_open": "world, open in a new scene", "open": "world, open", "step": "world, step"}
    timed = [(f"motion, batch of {rung['size']}", rung) for rung in costs["motion"]]
    timed += [(label, costs[name]) for name, label in worlds.items()]
    return [
        *((label, _ms(cost["wall_s"]), _ms(cost["cpu_s"])) for label, cost in timed),
        ("host and Ray, a request or move", "", _ms(costs["host_s"])),
        ("driver, a request or move", "", _ms(costs["driver_s"])),
        ("start-up", _ms(costs["start_up_s"]), ""),
        ("shut-down", _ms(costs["shut_down_s"]), ""),
    ]


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.1f}"


def _unit(seconds: float) -> tuple[str, int]:
    return next((unit for unit in _UNITS if seconds >= 2 * unit[1]), _UNITS[-1])


def _duration(seconds: float) -> str:
    unit, size = _unit(seconds)
    return f"{seconds / size:,.1f} {unit}"
