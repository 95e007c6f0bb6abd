"""How long each stage would make a run if nothing else took any time. The longest is what limits it."""

from collections.abc import Sequence

from clawfleet.bench.plan.fleet import Account, Scenario


def floors(scenario: Scenario, accounts: Sequence[Account]) -> dict[str, float]:
    """Seconds, longest first. How busy a stage is would mislead: the motion server is always busy, in small batches."""
    costs, sizes, rate = scenario.costs, scenario.sizes, scenario.provider.requests_per_s
    alone: list[dict[str, float]] = []  # each episode's time by stage, with no queueing
    world_cpu_s = 0.0
    for course, account in zip(scenario.courses, accounts, strict=True):
        opening = costs.first_open if account.first_open else costs.open
        world_cpu_s += opening.cpu_s + course.moves * costs.step.cpu_s
        alone.append(
            {
                "model": account.spent_s["model"],
                "motion": course.moves * min(wall_s for wall_s, _ in scenario.batches),
                "world": opening.wall_s + course.moves * costs.step.wall_s,
                "engine": (course.calls + course.moves) * (costs.host_s + costs.driver_s),
            }
        )
    total = {stage: sum(episode[stage] for episode in alone) for stage in alone[0]}
    longest = max(alone, key=lambda episode: sum(episode.values()))
    calls, moves = (sum(getattr(course, name) for course in scenario.courses) for name in ("calls", "moves"))
    possible = list(enumerate(scenario.batches[: sizes.concurrency], 1))
    motion_s, motion_cpu_s = (moves * min(work[part] / size for size, work in possible) for part in (0, 1))
    cpu_s = {"motion": motion_cpu_s, "world": world_cpu_s, "engine": total["engine"]}
    found = {
        f"concurrency, mostly {_largest(total)}": sum(total.values()) / sizes.concurrency,
        f"longest episode, mostly {_largest(longest)}": sum(longest.values()),
        f"cores, mostly {_largest(cpu_s)}": sum(cpu_s.values()) / scenario.cores,
        "motion server": motion_s / sizes.motion_servers,
        "simulators": total["world"] / sizes.simulators,
        "hosts": (calls + moves) * costs.host_s / sizes.hosts,
        "driver": (calls + moves) * costs.driver_s,
        "start-up and shut-down": costs.start_up_s + costs.shut_down_s,
    }
    if rate:
        found["rate limit"] = max(0.0, calls - max(rate, 1.0)) / rate
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def _largest(seconds: dict[str, float]) -> str:
    return max(seconds, key=seconds.__getitem__)
