"""`bench plan`: predicts a run's wall time on a given machine and provider, and names what limits it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from clawfleet.bench.plan.costs import (
    EPISODE_SCENES,
    SCENES,
    EpisodeLength,
    StageCosts,
    assumed_lengths,
    lengths_like,
    measure_costs,
    published_costs,
    read_costs,
)
from clawfleet.bench.plan.simulation import WAIT_STAGES, Scenario, VirtualFleet, lower_bounds
from clawfleet.bench.report import check_writable, heading, plot, table
from clawfleet.engine import workload
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.errors import InputError
from clawfleet.mock.settings import MockSettings
from clawfleet.schedulers.sizing import FleetDemand, Gpu, Machine, episodes_that_fit, size_fleet
from clawfleet.utils.validation import reject_given

_RANGES = {
    "cores": (1, 4096),
    "gpu_count": (0, 1024),
    "motion_rate": (0.01, 1e6),
    "latency": (0, 3600),
    "rate_limit": (0.1, 1e6),
    "memory": (0.1, 1e6),
    "gpu_memory": (0.1, 1e4),
    "world_ratio": (0.01, 1000),
    "within": (0.1, 1e6),
}
_GIB = 1 << 30
_MEASURED_FLAGS = ("weights", "precision", "solver_steps", "device", "scene_dataset_config")  # costs depend on these
_CONCURRENCY_FACTORS = (0.125, 0.25, 0.5, 2, 4, 8, 16)  # for the plot
_UNITS = (("h", 3600), ("min", 60), ("s", 1))


@dataclass(frozen=True, kw_only=True)
class PredictionTarget:
    """The machine and the provider to predict for. Each field is the flag of that name.

    None means as measured, or no limit.
    """

    latency: float = workload.median_call_s(MockSettings.latency_sigma)
    rate_limit: float | None = None
    cores: int | None = None
    gpu_count: int | None = None
    motion_rate: float | None = None
    memory: float | None = None  # GiB
    gpu_memory: float | None = None  # GiB
    world_ratio: float | None = None  # with it, the costs are the published ones
    within: float | None = None  # minutes

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise InputError(f"--{name.replace('_', '-')}: expected {low} to {high:,.0f}, found {value}")
        if self.world_ratio and not (self.cores and self.motion_rate):
            raise InputError("--world-ratio: nothing is measured with it, so give --cores and --motion-rate too")
        if self.within and not self.motion_rate:
            raise InputError("--within: give --motion-rate too, as the highest rate to try")

    def gpus(self, measured: int) -> int:
        """The number of GPUs to predict for. Costs measured on a CPU cannot be used for a GPU, nor the reverse."""
        wanted = max(measured, 1 if self.motion_rate else 0) if self.gpu_count is None else self.gpu_count
        if wanted and not measured and not self.motion_rate:
            raise InputError("--gpu-count: no GPU is measured; give --costs from a machine with one, or --motion-rate")
        if not wanted and (measured or self.motion_rate):
            raise InputError(f"--gpu-count 0: {'the costs are' if measured else '--motion-rate is'} for a GPU")
        if not wanted and self.gpu_memory:
            raise InputError("--gpu-memory: the machine has no GPU; give --costs from one that has, or --motion-rate")
        return wanted

    def scenario(
        self, costs: StageCosts, lengths: Sequence[EpisodeLength], concurrency: int | None, seed: int
    ) -> Scenario:
        """Sizes a fleet for this machine as a run would, and scales the motion costs to it."""
        setup, gpus, cores = costs.setup, self.gpus(costs.setup.gpus), self.cores or costs.setup.cores
        on_gpu, habitat = setup.device != "cpu" or bool(self.motion_rate), setup.world == "habitat"
        machine = Machine(
            cpus=cores,
            free_bytes=(self.memory or math.inf) * _GIB,
            gpus=[Gpu((self.gpu_memory or math.inf) * _GIB, on_gpu)] * (gpus if habitat else 0),
            motion_devices=max(1, gpus) if on_gpu else 1,
        )
        scenes = len({length.scene for length in lengths}) if habitat else 0
        demand = FleetDemand(
            episodes=len(lengths),
            width=setup.width,
            motion_on_gpu=on_gpu,
            mesh_bytes=[megabytes * 10**6 for _, megabytes in SCENES[:scenes]],
            concurrency=concurrency,
        )
        wanted = size_fleet(machine, demand)
        sizes = replace(wanted, concurrency=min(wanted.concurrency, episodes_that_fit(machine, demand, wanted)))
        every = range(1, sizes.max_batch + 1)
        if self.motion_rate:
            batches = [(size / self.motion_rate, size / self.motion_rate) for size in every]  # a core waits for the GPU
        else:
            speed_up = sizes.motion_threads / setup.motion_threads
            batches = [(wall_s / speed_up, cpu_s) for wall_s, cpu_s in map(costs.batch, every)]
        provider = MockSettings(seed=seed, latency_s=self.latency, requests_per_s=self.rate_limit)
        return Scenario(
            costs=costs,
            lengths=lengths,
            provider=provider,
            cores=cores,
            sizes=sizes,
            wanted_concurrency=wanted.concurrency,
            batches=batches,
        )

    def assumptions(self, scenario: Scenario) -> Iterator[str]:
        """What the prediction assumes beyond what was measured."""
        setup, threads = scenario.costs.setup, scenario.sizes.motion_threads
        gpus = self.gpus(setup.gpus)
        if self.world_ratio:
            yield f"in every scene, a world step takes the published {workload.WORLD_STEP_S} s / {self.world_ratio:g}"
        if scenario.cores != setup.cores:
            yield f"each core, and the start-up, is as quick as on the {setup.cores} measured"
        if self.motion_rate:
            yield f"motion makes {self.motion_rate:g} chunks a second at any batch size, as given"
        elif threads != setup.motion_threads:
            yield f"motion scales perfectly from {setup.motion_threads} threads to {threads}"
        if (servers := scenario.sizes.motion_servers) > 1:
            yield f"each of {servers} GPUs runs motion as quickly as one alone"
        if gpus and setup.world == "habitat":
            yield f"rendering takes as long as on {setup.renderer}, however many simulators share a GPU"
            yield (
                "simulators take the GPU memory that the sizing assumes"
                if self.gpu_memory
                else "GPU memory never limits the simulators; see --gpu-memory"
            )


def predict_run(
    config: RunConfig,
    target: PredictionTarget,
    say: Callable[[str], None],
    *,
    like: Path | None = None,
    costs: Path | None = None,
    save_costs: Path | None = None,
    sweep: bool = False,
) -> dict[str, Any]:
    """Checks all input, gets the costs and predicts. `sweep` also predicts for other concurrencies."""
    task = HumanClawTask(config)
    scenes = EPISODE_SCENES if target.world_ratio else [episode.scene_id for episode in task.episodes]
    if like and config.max_steps:
        raise InputError("--max-steps: the lengths come from --like; leave one of the two out")
    lengths = lengths_like(like, scenes) if like else assumed_lengths(scenes, task.max_steps, config.seed)
    if save_costs:
        check_writable("--save-costs", save_costs)
    if target.world_ratio and target.motion_rate and target.cores:
        reject_given(config, _MEASURED_FLAGS, "--world-ratio already determines it; leave one of the two out")
        found = published_costs(target.world_ratio, target.motion_rate, target.cores)
    else:
        found = _stored_costs(task, costs) if costs else _measured_costs(task, target, say)
    if save_costs:
        found.write(save_costs)
    scenario = target.scenario(found, lengths, config.concurrency, config.seed)
    result, live = predict(scenario), scenario.sizes.concurrency
    others = {min(max(1, int(live * factor)), len(lengths)) for factor in _CONCURRENCY_FACTORS if sweep} - {live}
    walls = {other: predict(target.scenario(found, lengths, other, config.seed))["wall_s"] for other in others}
    if in_time := target.within and result["wall_s"] <= 60 * target.within:
        say("looking for the lowest motion rate, with one prediction for each rate that is tried")
    return {
        **result,
        "lowest_motion_rate": _lowest_motion_rate(target, found, lengths, config) if in_time else None,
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
    playing_s, times = fleet.run(), fleet.times
    work = {name: sum(getattr(length, name) for length in scenario.lengths) for name in ("steps", "moves", "calls")}
    limits = lower_bounds(scenario, times)
    return {
        "predicted": True,
        "wall_s": costs.start_up_s + playing_s + costs.shut_down_s,
        "limit": next(iter(limits)),
        "floors_s": limits,
        "steps_per_s": work["steps"] / playing_s,
        "step_s": {stage: sum(timing.spent_s[stage] for timing in times) / work["steps"] for stage in WAIT_STAGES},
        "mean_batch_size": work["moves"] / max(1, sum(server.batches_solved for server in fleet.servers)),
        "throttled": sum(timing.throttled for timing in times),
        "workload": {"episodes": len(times), **work},
        "fleet": asdict(scenario.sizes) | {"wanted_concurrency": scenario.wanted_concurrency},
    }


def _lowest_motion_rate(
    target: PredictionTarget, costs: StageCosts, lengths: Sequence[EpisodeLength], config: RunConfig
) -> float:
    """Bisects for the lowest whole number of chunks a second that meets `--within`. The given rate must meet it."""
    assert target.within and target.motion_rate

    def in_time(rate: int) -> bool:
        scenario = replace(target, motion_rate=rate).scenario(costs, lengths, config.concurrency, config.seed)
        return bool(predict(scenario)["wall_s"] <= limit_s)

    limit_s = 60 * target.within
    # Below this, the motion servers alone would take too long.
    low = max(1, math.ceil(sum(length.moves for length in lengths) / limit_s / target.gpus(costs.setup.gpus)))
    high = math.ceil(target.motion_rate)
    while low < high:
        middle = math.isqrt(low * high)  # the answer is most often near the lower end
        low, high = (low, middle) if in_time(middle) else (middle + 1, high)
    return min(high, target.motion_rate)


def _stored_costs(task: HumanClawTask, path: Path) -> StageCosts:
    reject_given(task.config, _MEASURED_FLAGS, "the file of --costs already determines it; leave one of the two out")
    costs = read_costs(path)
    if costs.setup.world != (world := "bullet" if task.generated else "habitat"):
        raise InputError(
            f"costs {path}: are for {costs.setup.world}, but --episodes {task.config.episodes} need {world}"
        )
    return costs


def _measured_costs(task: HumanClawTask, target: PredictionTarget, say: Callable[[str], None]) -> StageCosts:
    gpus = max(len(task.gpus), int(task.device != "cpu"))
    target.gpus(gpus)  # checks the GPU flags before anything is measured
    task.check_habitat_installed()
    return measure_costs(task, gpus, say)


def describe(result: dict[str, Any]) -> str:
    work, target, fleet = result["workload"], result["target"], result["fleet"]
    lengths = (
        f"as in {result['lengths_from']}" if result["lengths_from"] else "as in the published workload; see --like"
    )
    limit = f"at most {target['rate_limit']:g} requests a second" if target["rate_limit"] else "no rate limit"
    step = ", ".join(f"{stage} {seconds:.2f} s" for stage, seconds in result["step_s"].items())
    bounds = [(stage, _duration(seconds)) for stage, seconds in result["floors_s"].items()]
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
        table([("stage", "alone would take"), *bounds]),
        "",
        *_origin_of_costs(result),
        "",
        table([("cost", "wall ms", "CPU ms"), *_cost_rows(result["costs"])]),
    ]
    return "\n".join(lines)


def draw(result: dict[str, Any], path: Path) -> None:
    unit, size = _unit(result["wall_s"])
    bounds, walls = result["floors_s"], result["wall_s_by_concurrency"]
    with plot(path, _title(result), panels=2) as (stages, sweep):
        colours = ["C1", *["C0"] * (len(bounds) - 1)]
        stages.barh(list(bounds), [seconds / size for seconds in bounds.values()], color=colours)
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
    timed = [(f"motion, batch of {batch['size']}", batch) for batch in costs["motion"]]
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
