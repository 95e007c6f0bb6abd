"""What held a run back, and which setting would help."""

from collections.abc import Mapping
from typing import Any

Stages = Mapping[str, Mapping[str, Any]]
FULL = 0.85  # a device that is busy for this share of the time has no room left
_FELT = 0.1  # of the episodes' time; a full motion server that takes less than this only has small batches
_LONG_QUEUE = 0.25  # of the episodes' time, spent waiting for a simulator


def shares(stages: Stages) -> dict[str, float]:
    """Of the episodes' time, largest first. A queue grows before the slowest stage, so it tends to lead."""

    def seconds(*names: str, parts: tuple[str, ...] = ("queue_s", "service_s")) -> float:
        return sum(stages[name][part]["total"] for name in names if name in stages for part in parts)

    spent = {
        "model": seconds("model", parts=("service_s",)),
        "rate limit": seconds("model", parts=("queue_s",)),
        "motion": seconds("motion"),
        "world": seconds("world", "open"),
        "journal": seconds("journal"),
        "agent": total(stages, "lead_s", *stages),
    }
    whole = sum(spent.values()) or 1.0
    return {name: round(spent[name] / whole, 4) for name in sorted(spent, key=lambda name: -spent[name])}


def total(stages: Stages, figure: str, *names: str) -> float:
    return sum(stages[name][figure] for name in names if name in stages)


def use(stages: Stages, seconds: float, launch: Mapping[str, Any], cpu_s: float, cores: int) -> dict[str, float]:
    """The share of `seconds` for which each was busy. `cpu_s` is that of all the run's processes."""
    busy = {
        "motion": total(stages, "busy_s", "motion") / max(1, launch["motion_servers"]),
        "simulators": total(stages, "busy_s", "world", "open") / max(1, launch["simulators"]),
        "cores": cpu_s / cores,
    }
    return {name: round(min(1.0, busy_s / seconds), 4) for name, busy_s in busy.items()}


def bottleneck(stages: Stages, busy: Mapping[str, float]) -> str:
    """A motion server is busy whenever it has one call, and its batches grow as needed, so being busy proves little."""
    spent = shares(stages)
    queued = spent["world"] * _queued_part(stages, "world", "open")
    queue_at_simulators = queued > spent["motion"]
    if queue_at_simulators and busy["simulators"] >= FULL:
        return "world"
    if busy["cores"] >= FULL:  # then every stage queues, whichever of them takes the cores
        return "motion" if total(stages, "cpu_s", "motion") > total(stages, "cpu_s", "world", "open") else "world"
    if queue_at_simulators and queued >= max(_LONG_QUEUE, spent["rate limit"], spent["journal"]):
        return "world"  # some simulators are full, or all were for a part of the run
    if busy["motion"] >= FULL and spent["motion"] >= _FELT:
        return "motion"
    return "world" if busy["simulators"] >= FULL else next(iter(spent))


def advice(limit: str, busy: Mapping[str, float], launch: Mapping[str, Any], device: str, bfloat16_pays: bool) -> str:
    """`launch` is the entry of run.json."""
    if launch["serial"]:
        return "leave --serial out, to play many episodes at once"
    if limit == "start-up":
        return "it is paid once a launch, so put more episodes in one"
    if limit == "rate limit":
        return "requests were held back or retried, so a higher --concurrency will not help; a higher rate limit would"
    if limit == "journal":
        return "put --output on a local disk that syncs quickly"
    if limit == "world" and (more := _more_simulators(busy, launch)):
        return more
    fullest = max(share for name, share in busy.items() if name != "motion" or limit == "motion")
    if fullest < FULL and launch["concurrency"] < launch["episodes"]:
        if launch["concurrency"] < launch["wanted_concurrency"]:
            return f"more {'nodes' if launch.get('nodes') else 'memory'} would allow more live episodes"
        return "raise --concurrency" + (", for as long as the server has room" if limit == "model" else "")
    if limit == "motion":
        ways = ["a GPU (--device cuda)"] * (device == "cpu") + ["--precision bfloat16"] * bfloat16_pays
        return f"try {' or '.join([*ways, '--solver-steps'])}; `clawfleet bench motion --fidelity` shows what they cost"
    if limit == "model":
        return "only a quicker server would help"
    return "more cores would help"


def sentences(timing: Mapping[str, Any]) -> list[str]:
    trace = [f"Its timeline is {timing['trace']}, which Perfetto opens."] if "trace" in timing else []
    spent = ", ".join(f"{name} {share:.0%}" for name, share in timing["shares"].items() if share >= 0.005)
    whose = f" of shard {timing['shard']}" if "shard" in timing else ""
    return [
        f"Time{whose}: {timing['startup_s']:.0f} s to start, then {timing['playing_s']:.0f} s at "
        f"{timing['steps_per_s']:.3g} steps/s, with the cores {timing['use']['cores']:.0%} busy. "
        f"Episodes waited on: {spent}.",
        f"Bottleneck: {timing['bottleneck']}; {timing['advice']}.",
        *trace,
    ]


def _queued_part(stages: Stages, *names: str) -> float:
    """Of the time that episodes spent in those stages."""
    queue_s, service_s = (
        sum(stages[name][part]["total"] for name in names if name in stages) for part in ("queue_s", "service_s")
    )
    return queue_s / (queue_s + service_s or 1.0)


def _more_simulators(busy: Mapping[str, float], launch: Mapping[str, Any]) -> str | None:
    """How to get more of them, if episodes share simulators while some core has none."""
    nodes = [node for node in launch.get("nodes") or [launch] if 0 < node["simulators"] < node["cores"]]
    if not nodes or launch["concurrency"] <= launch["simulators"] or busy["simulators"] < FULL <= busy["cores"]:
        return None
    limited_by = nodes[0].get("simulators_limited_by")
    if limited_by == "GPU memory":
        return (
            "more free GPU memory, or another GPU, would allow more simulators; "
            "if nvidia-smi shows room, raise --workers-per-gpu"
        )
    if limited_by == "memory":
        return "more memory would allow more simulators; if some is still free, raise --workers-per-gpu"
    return "raise --workers-per-gpu, for more simulator processes"
