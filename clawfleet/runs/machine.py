"""What this process may use, which under Slurm or in a container is less than the host has.

psutil is imported where it is used, since the motion benchmark runs without it.
"""

import math
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from clawfleet import __version__

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_LIBRARIES = ("torch", "numpy", "scipy", "pybullet", "numba", "pillow", "ray")


def processor() -> str:
    names = [line.split(":")[1].strip() for line in _lines(Path("/proc/cpuinfo")) if line.startswith("model name")]
    return names[0] if names else platform.machine()


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [math.ceil(int(quota) / int(period)) for quota, period in _limits("cpu.max")]
    return min([cpus, *quotas])


def free_memory() -> int:
    import psutil

    used = _over_family(lambda process: process.memory_info().rss)
    return min([psutil.virtual_memory().available, *(int(limit) - used for (limit,) in _limits("memory.max"))])


def used_memory() -> int:
    """Shared pages are counted once, which takes milliseconds for each process."""
    return _over_family(lambda process: process.memory_full_info().pss)


def cpu_seconds() -> float:
    return _over_family(lambda process: sum(process.cpu_times()[:2]))


def versions(*libraries: str) -> dict[str, str]:
    return {"clawfleet": __version__, "python": platform.python_version()} | {name: version(name) for name in libraries}


def environment() -> dict[str, Any]:
    """All that the last bit of a trajectory can depend on, besides the run's settings."""
    return {"processor": processor(), **versions(*_LIBRARIES)}


def _over_family(read: Callable[[Any], Any]) -> Any:
    import psutil

    ours, total = psutil.Process(), 0
    for process in [ours, *ours.children(recursive=True)]:
        with suppress(psutil.Error):
            total += read(process)
    return total


def _limits(name: str) -> Iterator[list[str]]:
    """The words of a cgroup v2 file, wherever this process's group or one above it sets a limit."""
    for line in _lines(_MEMBERSHIP):
        if line.startswith("0::/"):
            group = Path(line.removeprefix("0::/"))
            for level in (group, *group.parents):
                yield from (row.split() for row in _lines(_CGROUPS / level / name) if not row.startswith("max"))


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []
