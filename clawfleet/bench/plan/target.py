"""The machine and the provider that a prediction is for, and what has to be assumed to get there from the costs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from clawfleet.bench.mock_settings import MockSettings
from clawfleet.bench.plan.costs import Costs
from clawfleet.bench.plan.fleet import Scenario
from clawfleet.bench.plan.published import SCENES
from clawfleet.bench.plan.workload import Course
from clawfleet.engine import workload
from clawfleet.errors import InputError
from clawfleet.schedulers.sizing import Demand, Gpu, Machine, episodes_that_fit, size_fleet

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


@dataclass(frozen=True, kw_only=True)
class Target:
    """Each field is the flag of the same name. None is as measured, or no limit."""

    latency: float = workload.median_call_s(MockSettings.latency_sigma)
    rate_limit: float | None = None
    cores: int | None = None
    gpu_count: int | None = None
    motion_rate: float | None = None
    memory: float | None = None  # GiB, as is the next
    gpu_memory: float | None = None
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
        """A GPU's costs say nothing of a CPU's, nor the other way round."""
        wanted = max(measured, 1 if self.motion_rate else 0) if self.gpu_count is None else self.gpu_count
        if wanted and not measured and not self.motion_rate:
            raise InputError("--gpu-count: no GPU is measured; give --costs from a machine with one, or --motion-rate")
        if not wanted and (measured or self.motion_rate):
            raise InputError(f"--gpu-count 0: {'the costs are' if measured else '--motion-rate is'} for a GPU")
        if not wanted and self.gpu_memory:
            raise InputError("--gpu-memory: the machine has no GPU; give --costs from one that has, or --motion-rate")
        return wanted

    def scenario(self, costs: Costs, courses: Sequence[Course], concurrency: int | None, seed: int) -> Scenario:
        setup, gpus, cores = costs.setup, self.gpus(costs.setup.gpus), self.cores or costs.setup.cores
        on_gpu, habitat = setup.device != "cpu" or bool(self.motion_rate), setup.world == "habitat"
        machine = Machine(
            cpus=cores,
            free_bytes=(self.memory or math.inf) * _GIB,
            gpus=[Gpu((self.gpu_memory or math.inf) * _GIB, on_gpu)] * (gpus if habitat else 0),
            motion_devices=max(1, gpus) if on_gpu else 1,
        )
        scenes = len({course.scene for course in courses}) if habitat else 0
        demand = Demand(
            episodes=len(courses),
            width=setup.width,
            motion_on_gpu=on_gpu,
            mesh_bytes=[megabytes * 10**6 for _, megabytes in SCENES[:scenes]],
            concurrency=concurrency,
        )
        wanted = size_fleet(machine, demand)
        sizes = replace(wanted, concurrency=min(wanted.concurrency, episodes_that_fit(machine, demand, wanted)))
        every = range(1, sizes.max_batch + 1)
        if self.motion_rate:
            batches = [(size / self.motion_rate, size / self.motion_rate) for size in every]  # a core waits on it
        else:
            speed_up = sizes.motion_threads / setup.motion_threads
            batches = [(wall_s / speed_up, cpu_s) for wall_s, cpu_s in map(costs.batch, every)]
        provider = MockSettings(seed=seed, latency_s=self.latency, requests_per_s=self.rate_limit)
        return Scenario(
            costs=costs,
            courses=courses,
            provider=provider,
            cores=cores,
            sizes=sizes,
            wanted_concurrency=wanted.concurrency,
            batches=batches,
        )

    def assumptions(self, scenario: Scenario) -> Iterator[str]:
        """Those that reach beyond what was measured."""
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
