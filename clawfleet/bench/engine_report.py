"""The engine benchmark as tables and as a plot."""

from pathlib import Path
from typing import Any

from clawfleet.bench import report
from clawfleet.engine.timing import STAGES

_POINTS = ("p50", "p95", "p99")


def describe(result: dict[str, Any]) -> str:
    points = result["points"]
    rows = [
        ["live", "steps/s", "episodes/h", "efficiency", "batch, max", "motion", "simulators", "cores", "MB", "limit"]
    ]
    for point in points:
        motion = point["stages"].get("motion")
        rows.append(
            [
                str(point["concurrency"]),
                report.show_spread(point["steps_per_s"]),
                f"{point['episodes_per_hour']:,.0f}",
                f"{point['efficiency']:.0%}",
                f"{motion['mean_batch']:.1f}, {motion['max_batch']}" if motion else "none",
                *(f"{point['use'][device]:.0%}" for device in ("motion", "simulators", "cores")),
                f"{point['peak_memory_mb']:,}",
                point["bottleneck"],
            ]
        )
    stages = [["live", "stage", "calls", *(f"{part} {p}" for part in ("queue", "service") for p in _POINTS)]]
    for point in points:
        for name, stage in point["stages"].items():
            times = (f"{1e3 * stage[part][p]:,.1f}" for part in ("queue_s", "service_s") for p in _POINTS)
            stages.append([str(point["concurrency"]), name, str(stage["calls"]), *times])
    costs = [["live", "motion and worlds", *points[0]["overhead_ms"]]]
    for point in points:
        parts = point["work_ms"], *point["overhead_ms"].values()
        costs.append([str(point["concurrency"]), *(f"{part:.1f}" for part in parts)])
    best = max(points, key=lambda point: point["steps_per_s"]["median"])
    return "\n\n".join(
        [
            f"{report.heading(result)}\n{_title(result)}",
            report.table(rows),
            f"CPU milliseconds a step: the work, and what each kind of process adds\n{report.table(costs)}",
            f"Milliseconds a call\n{report.table(stages)}",
            f"Most steps a second at concurrency {best['concurrency']}, where the bottleneck is {best['bottleneck']}.",
        ]
    )


def draw(result: dict[str, Any], path: Path) -> None:
    points = sorted(result["points"], key=lambda point: point["concurrency"])
    live = [point["concurrency"] for point in points]
    low, median, high = ([point["steps_per_s"][key] for point in points] for key in ("min", "median", "max"))
    with report.plot(path, _title(result), panels=2) as (rate, queue):
        rate.plot(live, [point["ceiling_steps_per_s"] for point in points], "k--", label="ceiling")
        rate.plot(live, median, "o-", label="measured")
        rate.fill_between(live, low, high, alpha=0.25)
        rate.set(ylabel="steps a second", yscale="log")
        for name in STAGES:
            waits = [
                1e3 * point["stages"][name]["queue_s"]["p95"] if name in point["stages"] else None for point in points
            ]
            queue.plot(live, waits, "o-", label=name)
        queue.set(ylabel="queueing, p95 (ms)", yscale="log")
        for axes in rate, queue:
            axes.set(xscale="log", xlabel="live episodes")
            axes.set_xticks(live, map(str, live))
            axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
            axes.legend(frameon=False)


def _title(result: dict[str, Any]) -> str:
    work = result["workload"]
    model = "".join(filter(str.isprintable, work["model"])) + (" (simulated)" if result["simulated"] else "")
    if work["latency_s"] is not None:
        model = f"simulated provider, median {work['latency_s']:g} s"
    return f"{model}; {work['episodes']}; {work['weights']} in {work['precision']} on {work['device']}"
