"""This machine's costs, for the weights and the world that a run would use."""

import random
from collections.abc import Callable, Sequence
from statistics import fmean

from clawfleet.bench.plan.costs import Cost, Costs, Setup
from clawfleet.bench.plan.stages import time_motion, time_worlds
from clawfleet.bench.plan.trial import trial_run
from clawfleet.bench.report import hardware
from clawfleet.engine.generator import Generator
from clawfleet.engine.ports import FleetError
from clawfleet.engine.simulator import Simulator
from clawfleet.engine.tasks.episode import Episode
from clawfleet.runs.machine import usable_cpus, versions
from clawfleet.runs.plan import Plan
from clawfleet.runs.trial import try_world

_EPISODES = 12
_FROM_A_SCENE = 2
_STEPS = (3, 10)  # the fewest and the most
_TRIAL_MOTION_S = 30.0


def measure_costs(plan: Plan, gpus: int, say: Callable[[str], None]) -> Costs:
    config, width, episodes = plan.config, plan.weights.architecture.hidden_dim, _sample(plan)
    sizes = plan.sizes(1, 1)

    say(f"timing {plan.weights.name} on {plan.device}; other work on this machine would spoil the figures")
    threads = sizes.motion_threads
    generator = Generator(plan.motion(threads))
    state, pose = generator.begin(episodes[0])
    motion = time_motion(generator, state, sizes.max_batch, config.seed)
    del generator  # the trial run loads its own

    # Slow motion shortens the trial, whose figures then hardly matter beside it.
    affordable = int(_TRIAL_MOTION_S / len(episodes) * motion[-1].size / motion[-1].wall_s)
    steps = min(max(affordable, _STEPS[0]), _STEPS[1])
    say(f"a trial run of {len(episodes)} episodes, {steps} steps each, against the simulated provider")
    try_world(plan.world_on(0), episodes[0], pose)  # fills the compiler's cache, which only a first run ever pays for
    trial = trial_run(config, episodes, steps)
    moves = sum(len(log.moves) for log in trial.logs)
    if not moves:
        raise FleetError("the trial run was too short to time; choose more episodes or another --seed")
    exchanges = moves + sum(len(log.calls) for log in trial.logs)

    say("timing the world on the trial run's motion")
    simulator = Simulator(plan.world_on(0))
    try:
        timed = time_worlds(simulator, trial.logs)
    finally:
        simulator.shut_down()
    first_open, opened, step = (_mean(timed[name]) for name in ("first_open", "open", "step"))
    extra_s = max(0.0, trial.steps_cpu_s / moves - step.cpu_s)  # the same calls cost more beside other processes
    return Costs(
        hardware=hardware(),
        versions=versions("torch", "numpy", "ray"),
        setup=Setup(
            weights=plan.weights.name[:200],
            width=width,
            precision=config.precision,
            solver_steps=config.solver_steps or plan.weights.architecture.nfe_steps,
            device=plan.device,
            motion_threads=threads,
            world="habitat" if plan.habitat else "bullet",
            renderer=simulator.renderer[:200],
            cores=usable_cpus(),
            gpus=gpus,
        ),
        motion=motion,
        first_open=first_open,
        open=opened,
        step=Cost(wall_s=step.wall_s + extra_s, cpu_s=step.cpu_s + extra_s),
        host_s=trial.hosts_cpu_s / exchanges,
        driver_s=trial.driver_cpu_s / exchanges,
        start_up_s=trial.start_up_s,
        shut_down_s=trial.shut_down_s,
    )


def _sample(plan: Plan) -> list[Episode]:
    """A few episodes from each of a few scenes, scene by scene."""
    scenes: dict[str, list[Episode]] = {}
    for episode in random.Random(f"{plan.config.seed}/sample").sample(plan.episodes, len(plan.episodes)):
        scenes.setdefault(episode.scene_id, []).append(episode)
    each = max(_FROM_A_SCENE, _EPISODES // len(scenes))
    return [episode for episodes in scenes.values() for episode in episodes[:each]][:_EPISODES]


def _mean(costs: Sequence[Cost]) -> Cost:
    return Cost(wall_s=fmean(cost.wall_s for cost in costs), cpu_s=fmean(cost.cpu_s for cost in costs))
