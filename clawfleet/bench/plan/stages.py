"""Timing the motion model and the world in this process, each alone on the machine."""

import random
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

from clawfleet.bench.motion_workload import mixed_calls
from clawfleet.bench.plan.costs import BatchCost, Cost
from clawfleet.engine.agent.decision import Action
from clawfleet.engine.generator import Generator
from clawfleet.engine.motion.frames import MotionState
from clawfleet.engine.ports import ChunkRequest
from clawfleet.engine.records import Log
from clawfleet.engine.simulator import Simulator
from clawfleet.engine.timing import timed

_REPEATS = 7
_RUNG_S = 1.5  # a batch size is repeated for about this long
_LAST_S = 4.0  # from 8 up, a batch that takes longer is the last size


def time_motion(generator: Generator, state: MotionState, max_batch: int, seed: int) -> list[BatchCost]:
    """Skills are drawn as an agent would ask for them, so that a small batch holds few."""
    rng = random.Random(f"{seed}/skills")
    mix = [Action(skill=call.skill, cond=call.condition, action_name=call.skill) for call in mixed_calls(64)]  # type: ignore[arg-type]

    def solve(actions: Sequence[Action]) -> Cost:
        calls = [ChunkRequest(seed=seed, episode_key="", step=n, action=a, state=state) for n, a in enumerate(actions)]
        return _cost(generator.generate, calls)

    solve(list({action.skill: action for action in mix}.values()))  # reads every skill's weights once
    rungs: list[BatchCost] = []
    for size in (2**power for power in range(max_batch.bit_length())):
        if not rungs or rungs[-1].wall_s < _RUNG_S:  # the first of a size may compile, which a long solve hides
            solve(rng.choices(mix, k=size))
        costs = [solve(rng.choices(mix, k=size))]
        while len(costs) < _REPEATS and sum(cost.wall_s for cost in costs) < _RUNG_S:
            costs.append(solve(rng.choices(mix, k=size)))
        wall_s, cpu_s = median(cost.wall_s for cost in costs), median(cost.cpu_s for cost in costs)
        rungs.append(BatchCost(size=size, wall_s=wall_s, cpu_s=cpu_s))
        if size >= 8 and wall_s > _LAST_S:
            break
    return rungs


def time_worlds(simulator: Simulator, logs: Sequence[Log]) -> dict[str, list[Cost]]:
    """Plays a run's own chunks again. The episodes of one scene must be next to each other."""

    def open_world(job_id: int, log: Log) -> Cost:
        return _cost(simulator.open, job_id, log.start.episode, log.start.initial_xb_world_75, True)

    open_world(0, logs[-1])  # pays for imports and compilation
    for move in logs[-1].moves[:1]:
        simulator.play(0, move.chunk, True)
    simulator.close(0)
    costs: dict[str, list[Cost]] = {"first_open": [], "open": [], "step": []}
    seen = {logs[-1].start.episode.scene_id}
    for log in logs:
        opened = open_world(0, log)
        if log.start.episode.scene_id not in seen:
            seen.add(log.start.episode.scene_id)
            costs["first_open"].append(opened)
        costs["open"].append(open_world(1, log))
        simulator.close(1)
        costs["step"] += [_cost(simulator.play, 0, move.chunk, True) for move in log.moves]
        simulator.close(0)
    return costs | {"first_open": costs["first_open"] or costs["open"]}


def _cost(call: Callable[..., object], *args: Any) -> Cost:
    _, service = timed(call, *args, threads=None)
    return Cost(wall_s=service.ended - service.began, cpu_s=service.cpu_s)
