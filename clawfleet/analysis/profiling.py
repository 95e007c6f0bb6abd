"""Where a launch's time went: its timeline, its bottleneck with the setting that would help, and a Chrome trace."""

from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson

from clawfleet.utils.timing import EPISODE_SPAN, STAGES, Span

_KINDS = (*STAGES, EPISODE_SPAN)
_ROW = np.dtype(
    [(name, float) for name in ("job", "kind", "lead_s", "began", "ended", "taken", "done", "cpu_s", "batch")]
)
_PERCENTILES = (50, 95, 99)
_SIMULATING = ("world", "open")  # the stages that simulators serve
_SATURATED = 0.85  # a device that is busy for this share of the time has no spare capacity
_NOTICEABLE = 0.1  # of the episodes' time; a busy motion server that takes less than this merely has small batches
_LONG_QUEUE = 0.25  # of the episodes' time, spent waiting for a simulator
_TRACE_VERSION = 1
_DEVICES, _EPISODES = 1, 2  # process ids
_DRIVER, _SERVER, _SIMULATOR, _SLOT = 1, 1000, 10_000, 100_000  # the first thread id of each

Stages = Mapping[str, Mapping[str, Any]]  # as `Timeline.stages` returns them


class Timeline:
    """All the spans of one launch, packed into one array."""

    def __init__(self) -> None:
        self._numbers = array("d")  # 72 bytes a span: some 35 MB for a full split
        self.simulated: Counter[int] = Counter()  # steps by job, including those replayed from its journal

    def add(self, span: Span) -> None:
        self.simulated[span.job_id] += span.stage == "world"
        self._numbers.extend((span.job_id, _KINDS.index(span.stage), *span[2:-1], *span.service))

    def rows(self) -> np.ndarray:
        """A record for each span. The caller waited from `began` to `ended`, and was served from `taken` to `done`."""
        return np.array(self._numbers).view(_ROW)

    def stages(self, since: float, until: float) -> dict[str, dict[str, Any]]:
        """Figures by stage, for the calls that ended in that time. Only `busy_s` and `cpu_s` count a batch once."""
        rows = self.rows()
        rows = rows[(since < rows["ended"]) & (rows["ended"] <= until)]
        return {
            kind: _stage_figures(own) for index, kind in enumerate(STAGES) if len(own := rows[rows["kind"] == index])
        }


def _stage_figures(rows: np.ndarray) -> dict[str, Any]:
    service = rows["done"] - rows["taken"]
    queue = np.maximum(rows["ended"] - rows["began"] - service, 0)
    return {
        "calls": len(rows),
        "queue_s": _distribution(queue),
        "service_s": _distribution(service),
        "busy_s": round(float(np.sum(service / rows["batch"])), 6),
        "cpu_s": round(float(np.sum(rows["cpu_s"] / rows["batch"])), 6),
        "lead_s": round(float(rows["lead_s"].sum()), 6),
        "mean_batch": round(len(rows) / float(np.sum(1 / rows["batch"])), 2),
        "max_batch": int(rows["batch"].max()),
    }


def _distribution(seconds: np.ndarray) -> dict[str, float]:
    points = dict(zip((f"p{p}" for p in _PERCENTILES), np.percentile(seconds, _PERCENTILES), strict=True))
    return {name: round(float(value), 6) for name, value in {"total": seconds.sum(), **points}.items()}


# The bottleneck


def time_shares(stages: Stages) -> dict[str, float]:
    """Shares of the episodes' time, largest first. A queue builds up before the slowest stage, so it tends to lead."""
    spent = {
        "model": _seconds(stages, "model", parts=["service_s"]),
        "rate limit": _seconds(stages, "model", parts=["queue_s"]),
        "motion": _seconds(stages, "motion"),
        "world": _seconds(stages, *_SIMULATING),
        "journal": _seconds(stages, "journal"),
        "agent": stage_total(stages, "lead_s", *stages),
    }
    whole = sum(spent.values()) or 1.0
    return {name: round(spent[name] / whole, 4) for name in sorted(spent, key=lambda name: -spent[name])}


def _seconds(stages: Stages, *names: str, parts: Sequence[str] = ("queue_s", "service_s")) -> float:
    return sum(stages[name][part]["total"] for name in names if name in stages for part in parts)


def stage_total(stages: Stages, key: str, *names: str) -> float:
    return sum(stages[name][key] for name in names if name in stages)


def utilisation(
    stages: Stages, seconds: float, launch: Mapping[str, Any], cpu_s: float, cores: int
) -> dict[str, float]:
    """The share of `seconds` for which each resource was busy. `cpu_s` is that of all the run's processes."""
    busy = {
        "motion": stage_total(stages, "busy_s", "motion") / max(1, launch["motion_servers"]),
        "simulators": stage_total(stages, "busy_s", *_SIMULATING) / max(1, launch["simulators"]),
        "cores": cpu_s / cores,
    }
    return {name: round(min(1.0, busy_s / seconds), 4) for name, busy_s in busy.items()}


def find_bottleneck(stages: Stages, busy: Mapping[str, float]) -> str:
    """The stage that held the run back.

    A motion server is busy whenever it has one call, and its batches grow as needed, so being busy proves little.
    """
    spent = time_shares(stages)
    queued = spent["world"] * _seconds(stages, *_SIMULATING, parts=["queue_s"]) / (_seconds(stages, *_SIMULATING) or 1)
    queue_at_simulators = queued > spent["motion"]
    if queue_at_simulators and busy["simulators"] >= _SATURATED:
        return "world"
    if busy["cores"] >= _SATURATED:  # then every stage queues, whichever of them takes the cores
        motion_s, world_s = stage_total(stages, "cpu_s", "motion"), stage_total(stages, "cpu_s", *_SIMULATING)
        return "motion" if motion_s > world_s else "world"
    if queue_at_simulators and queued >= max(_LONG_QUEUE, spent["rate limit"], spent["journal"]):
        return "world"  # some simulators are full, or all were for a part of the run
    if busy["motion"] >= _SATURATED and spent["motion"] >= _NOTICEABLE:
        return "motion"
    return "world" if busy["simulators"] >= _SATURATED else next(iter(spent))


def bottleneck_advice(
    bottleneck: str, busy: Mapping[str, float], launch: Mapping[str, Any], device: str, bfloat16_helps: bool
) -> str:
    """Says which setting would help. `launch` is the launch's entry in `run.json`."""
    if launch["serial"]:
        return "leave --serial out, to run many episodes at once"
    if bottleneck == "start-up":
        return "it is paid once a launch, so put more episodes in one"
    if bottleneck == "rate limit":
        return "requests were held back or retried, so a higher --concurrency will not help; a higher rate limit would"
    if bottleneck == "journal":
        return "put --output on a local disk that syncs quickly"
    if bottleneck == "world" and (more := _more_simulators(busy, launch)):
        return more
    fullest = max(share for name, share in busy.items() if name != "motion" or bottleneck == "motion")
    if fullest < _SATURATED and launch["concurrency"] < launch["episodes"]:
        if launch["concurrency"] < launch["wanted_concurrency"]:
            return f"more {'nodes' if launch.get('nodes') else 'memory'} would allow more live episodes"
        return "raise --concurrency" + (", for as long as the server has room" if bottleneck == "model" else "")
    if bottleneck == "motion":
        ways = ["a GPU (--device cuda)"] * (device == "cpu") + ["--precision bfloat16"] * bfloat16_helps
        return f"try {' or '.join([*ways, '--solver-steps'])}; `clawfleet bench motion --fidelity` shows what they cost"
    if bottleneck == "model":
        return "only a quicker server would help"
    return "more cores would help"


def earlier_launches(launches: Sequence[Mapping[str, Any]]) -> dict[str, Any] | None:
    """The totals of those of these entries of `run.json` that did some work, or None if none did.

    A launch that was killed counts up to its last checkpoint.
    """
    killed = [launch.get("checkpoint", {}) for launch in launches if "wall_s" not in launch]
    worked = [launch for launch in launches if "wall_s" in launch and launch.get("steps")] + killed
    totals = {key: round(sum(launch.get(key, 0) for launch in worked), 2) for key in ("wall_s", "steps")}
    return {"launches": len(worked), "killed": len(killed), **totals} if worked else None


def time_sentence(timing: Mapping[str, Any]) -> str:
    """How long the run took over all its launches, and how the last one divides."""
    whose = f" of shard {timing['shard']}" if "shard" in timing else ""
    replay = f", {_duration(timing['replay_s'])} to replay" if "replay_s" in timing else ""
    last = f"{_duration(timing['startup_s'])} to start{replay}, then {_duration(timing['playing_s'])}"
    last += f" at {timing['steps_per_s']:.3g} steps/s"
    if not (earlier := timing.get("earlier")):
        return f"Time{whose}: {last}."
    total = _duration(earlier["wall_s"] + timing["startup_s"] + timing.get("replay_s", 0) + timing["playing_s"])
    least = "at least " * bool(earlier["killed"])
    return f"Time{whose}: {least}{total} in {earlier['launches'] + 1} launches. The last took {last}."


def prefix_cache_sentences(timing: Mapping[str, Any]) -> list[str]:
    return [f"The server's prefix cache served {timing['prefix_cache']}."] if "prefix_cache" in timing else []


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else str(timedelta(seconds=round(seconds)))


def timing_sentences(timing: Mapping[str, Any]) -> list[str]:
    trace = [f"Its timeline is {timing['trace']}, which Perfetto opens."] if "trace" in timing else []
    spent = ", ".join(f"{name} {share:.0%}" for name, share in timing["shares"].items() if share >= 0.005)
    return [
        f"{time_sentence(timing)} The cores were {timing['use']['cores']:.0%} busy. Episodes waited on: {spent}.",
        f"Bottleneck: {timing['bottleneck']}; {timing['advice']}.",
        *prefix_cache_sentences(timing),
        *trace,
    ]


def _more_simulators(busy: Mapping[str, float], launch: Mapping[str, Any]) -> str | None:
    """How to get more simulators, if episodes share them while some core has none."""
    nodes = [node for node in launch.get("nodes") or [launch] if 0 < node["simulators"] < node["cores"]]
    if not nodes or launch["concurrency"] <= launch["simulators"] or busy["simulators"] < _SATURATED <= busy["cores"]:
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


# The trace


class JobTrack(NamedTuple):
    """Where a job ran, which decides the tracks that show it in a trace."""

    name: str
    slot: int  # from 0 to the concurrency; it holds one episode at a time
    simulator: int
    server: int


def write_trace(folder: Path, timeline: Timeline, jobs: Mapping[int, JobTrack], began: float, ready: float) -> Path:
    """Writes `trace.json` for Perfetto, or `trace-2.json` and so on if an earlier launch left one."""
    paths = (folder / ("trace.json" if number == 1 else f"trace-{number}.json") for number in count(1))
    path = next(path for path in paths if not path.exists())
    with path.open("wb") as file:  # streamed: a full split has a million events
        file.write(b'{"otherData":{"version":%d},"traceEvents":[' % _TRACE_VERSION)
        for index, event in enumerate(_events(timeline, jobs, began, ready)):
            file.write((b",\n" if index else b"\n") + orjson.dumps(event))
        file.write(b"\n]}\n")
    return path


def _events(timeline: Timeline, jobs: Mapping[int, JobTrack], origin: float, ready: float) -> Iterator[dict[str, Any]]:
    def event(pid: int, tid: int, name: str, began: float, ended: float, **args: Any) -> dict[str, Any]:
        start, end = round((began - origin) * 1e6), round((ended - origin) * 1e6)
        return {"ph": "X", "pid": pid, "tid": tid, "name": name, "ts": start, "dur": end - start, "args": args}

    tracks = {(_DEVICES, _DRIVER): "driver"}
    for track in jobs.values():
        tracks[_DEVICES, _SERVER + track.server] = f"motion server {track.server}"
        tracks[_DEVICES, _SIMULATOR + track.simulator] = f"simulator {track.simulator}"
        tracks[_EPISODES, _SLOT + track.slot] = f"slot {track.slot}"
    for pid, name in (_DEVICES, "devices"), (_EPISODES, "episodes"):
        yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": name}}
    for (pid, tid), name in tracks.items():
        yield {"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": name}}
    yield event(_DEVICES, _DRIVER, "start-up", origin, ready)
    batches = set()
    for row in timeline.rows():
        job, kind, _, began, ended, taken, done, _, batch = row.item()
        stage, track = _KINDS[int(kind)], jobs[int(job)]
        if stage == EPISODE_SPAN:
            yield event(_EPISODES, _SLOT + track.slot, track.name, began, ended)
            continue
        yield event(_EPISODES, _SLOT + track.slot, f"{stage} queue", began, taken)
        yield event(_EPISODES, _SLOT + track.slot, stage, taken, done)
        if stage in _SIMULATING:
            yield event(_DEVICES, _SIMULATOR + track.simulator, stage, taken, done, episode=track.name)
        elif stage == "motion" and (track.server, taken) not in batches:
            batches.add((track.server, taken))
            yield event(_DEVICES, _SERVER + track.server, "batch", taken, done, calls=int(batch))
