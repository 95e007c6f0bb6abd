"""A timeline as Chrome trace events, which Perfetto opens."""

from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from clawfleet.analysis.timeline import KINDS, Timeline
from clawfleet.engine.timing import EPISODE

VERSION = 1
_DEVICES, _EPISODES = 1, 2  # process ids
_DRIVER, _SERVER, _SIMULATOR, _SLOT = 1, 1000, 10_000, 100_000  # the first thread id of each


class Seat(NamedTuple):
    """Where a job was played."""

    name: str
    slot: int  # of the `concurrency` that there are; one episode at a time has it
    simulator: int
    server: int


def write_trace(folder: Path, timeline: Timeline, seats: Mapping[int, Seat], began: float, ready: float) -> Path:
    """`trace.json`, or `trace-2.json` and so on if an earlier launch left one."""
    paths = (folder / ("trace.json" if number == 1 else f"trace-{number}.json") for number in count(1))
    path = next(path for path in paths if not path.exists())
    with path.open("wb") as file:  # streamed: a full split has a million events
        file.write(b'{"otherData":{"version":%d},"traceEvents":[' % VERSION)
        for index, event in enumerate(_events(timeline, seats, began, ready)):
            file.write((b",\n" if index else b"\n") + orjson.dumps(event))
        file.write(b"\n]}\n")
    return path


def _events(timeline: Timeline, seats: Mapping[int, Seat], zero: float, ready: float) -> Iterator[dict[str, Any]]:
    def piece(pid: int, tid: int, name: str, began: float, ended: float, **args: Any) -> dict[str, Any]:
        start, end = round((began - zero) * 1e6), round((ended - zero) * 1e6)
        return {"ph": "X", "pid": pid, "tid": tid, "name": name, "ts": start, "dur": end - start, "args": args}

    tracks = {(_DEVICES, _DRIVER): "driver"}
    for seat in seats.values():
        tracks[_DEVICES, _SERVER + seat.server] = f"motion server {seat.server}"
        tracks[_DEVICES, _SIMULATOR + seat.simulator] = f"simulator {seat.simulator}"
        tracks[_EPISODES, _SLOT + seat.slot] = f"slot {seat.slot}"
    for pid, name in (_DEVICES, "devices"), (_EPISODES, "episodes"):
        yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": name}}
    for (pid, tid), name in tracks.items():
        yield {"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": name}}
    yield piece(_DEVICES, _DRIVER, "start-up", zero, ready)
    batches = set()
    for row in timeline.rows():
        job, kind, _, began, ended, taken, done, _, batch = row.item()
        stage, seat = KINDS[int(kind)], seats[int(job)]
        if stage == EPISODE:
            yield piece(_EPISODES, _SLOT + seat.slot, seat.name, began, ended)
            continue
        yield piece(_EPISODES, _SLOT + seat.slot, f"{stage} queue", began, taken)
        yield piece(_EPISODES, _SLOT + seat.slot, stage, taken, done)
        if stage in ("world", "open"):
            yield piece(_DEVICES, _SIMULATOR + seat.simulator, stage, taken, done, episode=seat.name)
        elif stage == "motion" and (seat.server, taken) not in batches:
            batches.add((seat.server, taken))
            yield piece(_DEVICES, _SERVER + seat.server, "batch", taken, done, calls=int(batch))
