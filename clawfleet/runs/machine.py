"""What this process may use, which under Slurm or in a container is less than the host has.

psutil is imported where it is used, since the motion benchmark runs without it.
"""

import math
import os
import platform
import resource
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from clawfleet import __version__

_MOUNTS = Path("/proc/self/mountinfo")
_MEMBERSHIP = Path("/proc/self/cgroup")
_LIBRARIES = ("torch", "numpy", "scipy", "pybullet", "numba", "pillow", "ray")
_GPU_QUERY = ("nvidia-smi", "--query-gpu=uuid,memory.free", "--format=csv,noheader,nounits")
_GPU_QUERY_S = 30


def processor() -> str:
    names = [line.split(":")[1].strip() for line in _lines(Path("/proc/cpuinfo")) if line.startswith("model name")]
    return names[0] if names else platform.machine()


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = []
    for folder in _cgroup_folders("cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():  # no limit is "max" in version 2, and -1 in version 1
            quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return min([cpus, *quotas])


def free_memory() -> int:
    import psutil

    free, ours = [psutil.virtual_memory().available], _over_family(lambda process: process.memory_info().rss)
    for folder in _cgroup_folders("memory"):
        # A model server in the same job counts against the limit too. Cached files do not: the kernel drops them.
        counts = dict(line.split() for line in _lines(folder / "memory.stat"))
        names = ("anon", "shmem") if "anon" in counts else ("total_rss", "total_shmem")  # version 2, version 1
        held = sum(int(counts.get(name, 0)) for name in names)
        for word in _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes"):
            if word.isdigit():
                free.append(int(word) - (held or ours))
    return min(free)


def free_gpu_memory(gpus: Sequence[int]) -> list[int]:
    """The free bytes of each, by its index among the visible GPUs. One that cannot be asked counts as full."""
    listed = _listed_gpu_memory() if gpus else {}
    return [_free_on_gpu(index, listed) for index in gpus]


def open_files_limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 1 << 20 if soft == resource.RLIM_INFINITY else soft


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


def _listed_gpu_memory() -> dict[str, int]:
    """Free bytes by UUID. Asking CUDA instead would keep a context of some hundred MB on each GPU for the whole run."""
    try:
        listing = subprocess.run(_GPU_QUERY, capture_output=True, text=True, timeout=_GPU_QUERY_S, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return {}
    rows = (line.partition(", ") for line in listing.splitlines())
    return {uuid.removeprefix("GPU-"): int(mib) << 20 for uuid, _, mib in rows if mib.isdigit()}


def _free_on_gpu(index: int, listed: dict[str, int]) -> int:
    import torch

    try:
        properties = torch.cuda.get_device_properties(index)
        free = listed.get(str(properties.uuid), math.inf)
        # A MIG instance is listed only as part of its whole GPU.
        return int(free if free <= properties.total_memory else torch.cuda.mem_get_info(index)[0])
    except (RuntimeError, AssertionError):  # it has no room for a context, or PyTorch has no CUDA
        return 0


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Of this process's group and those above it, under cgroup version 2 and in version 1's tree for `controller`."""
    groups = {}
    for line in _lines(_MEMBERSHIP):
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(group)
    for line in _lines(_MOUNTS):
        fields = line.split()
        root, mount, kind, options = fields[3], Path(fields[4]), fields[fields.index("-") + 1], fields[-1].split(",")
        if kind in groups and (kind == "cgroup2" or controller in options):
            # A container mounts its own group as the root, though the membership file may give the host's path.
            below = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else Path()
            yield from (mount / level for level in (below, *below.parents))


def _words(path: Path) -> list[str]:
    return " ".join(_lines(path)).split()


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []
