"""The cores, memory and GPUs that this process may use, which under Slurm or in a container are less than the host's.

A GPU is identified by its index among the visible ones. psutil and torch are imported where they are used, since the
motion benchmark runs without the first and the command line starts without the second.
"""

import math
import os
import platform
import re
import resource
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from clawfleet.errors import InputError
from clawfleet.version import __version__

_MOUNTS = Path("/proc/self/mountinfo")
_MEMBERSHIP = Path("/proc/self/cgroup")
_LIBRARIES = ("torch", "numpy", "scipy", "pybullet", "numba", "pillow", "ray")
_GPU_QUERY = ("nvidia-smi", "--query-gpu=uuid,memory.free", "--format=csv,noheader,nounits")
_GPU_QUERY_S = 30


def usable_cpus() -> int:
    """The cores in this process's affinity mask, limited by any cgroup quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = []
    for folder in _cgroup_folders("cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():  # no limit is "max" in version 2, and -1 in version 1
            quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return min([cpus, *quotas])


def free_memory() -> int:
    """The bytes that can still be allocated, within any cgroup limit."""
    import psutil

    free, ours = [psutil.virtual_memory().available], _sum_over_processes(lambda process: process.memory_info().rss)
    for folder in _cgroup_folders("memory"):
        # A model server in the same job counts against the limit too. Cached files do not: the kernel drops them.
        counts = dict(line.split() for line in _lines(folder / "memory.stat"))
        names = ("anon", "shmem") if "anon" in counts else ("total_rss", "total_shmem")  # version 2, version 1
        held = sum(int(counts.get(name, 0)) for name in names)
        for word in _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes"):
            if word.isdigit():
                free.append(int(word) - (held or ours))
    return min(free)


def used_memory() -> int:
    """The bytes used by this process and its children. Counting shared pages once takes milliseconds a process."""
    return _sum_over_processes(lambda process: process.memory_full_info().pss)


def cpu_seconds() -> float:
    """The CPU time of this process and its live children."""
    return _sum_over_processes(lambda process: sum(process.cpu_times()[:2]))


def open_files_limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 1 << 20 if soft == resource.RLIM_INFINITY else soft


def processor() -> str:
    names = [line.split(":")[1].strip() for line in _lines(Path("/proc/cpuinfo")) if line.startswith("model name")]
    return names[0] if names else platform.machine()


def versions(*libraries: str) -> dict[str, str]:
    return {"clawfleet": __version__, "python": platform.python_version()} | {name: version(name) for name in libraries}


def environment() -> dict[str, Any]:
    """Everything besides a run's settings that can change the last bit of a trajectory."""
    return {"processor": processor(), **versions(*_LIBRARIES)}


def _sum_over_processes(read: Callable[[Any], Any]) -> Any:
    import psutil

    ours, total = psutil.Process(), 0
    for process in [ours, *ours.children(recursive=True)]:
        with suppress(psutil.Error):
            total += read(process)
    return total


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, in version 2 and in version 1's tree for `controller`."""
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


# GPUs


def pick_gpus(wanted: str, flag: str = "--gpus") -> tuple[int, ...]:
    """Parses `auto`, `first`, `none`, or a list of ids in the form that `CUDA_VISIBLE_DEVICES` takes."""
    word = wanted.strip().lower()
    if word == "none":
        return ()
    count = gpu_count()
    if word in ("auto", "first"):
        return tuple(range(count))[: 1 if word == "first" else None]
    visible = _split_ids(os.environ.get("CUDA_VISIBLE_DEVICES", ""))[:count] or list(map(str, range(count)))
    ids = _split_ids(wanted)
    if not ids or len(set(ids)) < len(ids):
        raise InputError(f"{flag}: expected auto, first, none or ids such as 0,1, each once; found {wanted!r}")
    for name in ids:
        if name not in visible:
            seen = f"only {', '.join(visible)}" if visible else "no CUDA devices"
            raise InputError(f"{flag}: there is no GPU {name!r}; PyTorch sees {seen}")
    return tuple(map(visible.index, ids))


def motion_device(requested: str | None, default: str, gpus: tuple[int, ...]) -> str:
    """Resolves the motion model's device. A plain `cuda` means the run's first GPU.

    With no GPU, `cuda` falls back to the CPU if it is only the default, and is an error if it was requested.
    """
    device = requested or default
    if not (parts := re.fullmatch(r"cpu|cuda(?::([0-9]{1,3}))?", device)):
        raise InputError(f"--device: expected cpu, cuda or cuda:N, found {device!r}")
    if device == "cpu" or (device == "cuda" and not requested and not gpus):
        return "cpu"
    index = int(parts[1] or (gpus[0] if gpus else 0))
    if index >= gpu_count():
        source = "--device" if requested else "profile key motion.device"
        raise InputError(f"{source} {device}: PyTorch sees {gpu_count()} CUDA devices")
    return f"cuda:{index}"


def motion_devices(first: str, named: bool, gpus: tuple[int, ...]) -> list[str]:
    """The device of each motion server: every GPU of the same model as the first, unless the user named one.

    Other models are left out because their results differ, so a score would depend on where an episode ran.
    """
    if first == "cpu" or named or not gpus:
        return [first]
    return [f"cuda:{index}" for index in gpus if gpu_name(index) == gpu_name(gpus[0])]


def free_gpu_memory(gpus: Sequence[int]) -> list[int]:
    """The free bytes of each GPU. One that cannot be queried counts as full."""
    listed = _listed_gpu_memory() if gpus else {}
    return [_free_on_gpu(index, listed) for index in gpus]


def gpu_name(index: int) -> str:
    import torch

    return torch.cuda.get_device_name(index)


def gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


def _listed_gpu_memory() -> dict[str, int]:
    """Free bytes by UUID, from nvidia-smi. Asking CUDA would keep a context of several hundred MB on each GPU."""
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


def _split_ids(text: str) -> list[str]:
    return text.replace(",", " ").split()
