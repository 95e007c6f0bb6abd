"""The paper's split and its costs, for a prediction that needs neither Habitat, a GPU nor the release."""

from clawfleet.bench.plan.costs import BatchCost, Cost, Costs, Setup
from clawfleet.engine import workload

# For each of the split's scenes: its episodes, and the MB of its mesh files by the release's list of HSSD's assets.
SCENES = (
    *((30, 82), (30, 73), (30, 141), (30, 110), (30, 192), (28, 71), (30, 153), (30, 144), (30, 163), (28, 127)),
    *((30, 123), (30, 96), (30, 216), (30, 128), (30, 114), (30, 68), (30, 145), (30, 131), (30, 115), (28, 65)),
    *((30, 21), (30, 211), (30, 94), (30, 119), (30, 135), (30, 67), (30, 90), (30, 139), (30, 233), (28, 71)),
    *((30, 163), (28, 149), (30, 110), (30, 72), (30, 130), (30, 220), (30, 118), (30, 82), (28, 74), (30, 316)),
    (30, 169),
)

# The engine's own costs, assumed. Each is on the slow side of what two cores of an AMD EPYC take.
_OPEN_S = 1.0  # a world in a loaded scene
_HOST_S = 0.005  # for each request or move, as is the next
_DRIVER_S = 0.004
_START_UP_S = 120.0
_SHUT_DOWN_S = 10.0


def published_scenes() -> list[str]:
    """The scene of each episode."""
    return [f"scene {number}" for number, (episodes, _) in enumerate(SCENES) for _ in range(episodes)]


def published_costs(world_ratio: float, motion_rate: float, cores: int) -> Costs:
    """The release's published world step, `world_ratio` times quicker, and a GPU that makes `motion_rate` chunks."""

    def on_one_core(seconds: float) -> Cost:
        return Cost(wall_s=seconds, cpu_s=seconds)

    return Costs(
        hardware={},
        versions={},
        setup=Setup(
            weights="paper size",
            width=512,
            precision="float32",
            solver_steps=30,
            device="cuda",
            motion_threads=1,
            world="habitat",
            renderer="the published run's GPU",
            cores=cores,
            gpus=1,
        ),
        motion=[BatchCost(size=size, wall_s=size / motion_rate, cpu_s=size / motion_rate) for size in (1, 2)],
        first_open=on_one_core(workload.RESET_S),
        open=on_one_core(_OPEN_S),
        step=on_one_core(workload.WORLD_STEP_S / world_ratio),
        host_s=_HOST_S,
        driver_s=_DRIVER_S,
        start_up_s=_START_UP_S,
        shut_down_s=_SHUT_DOWN_S,
    )
