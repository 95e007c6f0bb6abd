"""Fleet sizing: how many actors, threads and live episodes fit the cores, memory and GPU memory of a machine.

On a cluster, `RolePolicy` first decides which nodes run motion servers, and which run simulators.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Literal, NamedTuple

from clawfleet.schedulers.placement import SCENES_PER_SIMULATOR

_MB = 1_000_000

# GPU memory. Every figure here is an assumption: none has been measured on a GPU.
GPU_CONTEXT_BYTES = 200 * _MB  # a simulator's GL context, frame buffers, light maps and humanoid
GPU_BYTES_PER_MESH_BYTE = 2.0  # geometry is uploaded as it is, and Basis textures grow to a byte for each pixel
GPU_EPISODE_BYTES = 1 * _MB  # an episode has physics of its own, but is drawn with its scene's meshes
GPU_MOTION_BYTES = 3000 * _MB  # a motion server's CUDA context, graphs, and 1.4 GB of weights
GPU_SHARE = 0.9  # of the free GPU memory; the rest allows for errors in the figures above

# Main memory, as expected before anything has started. Simulators then measure their scenes and episodes.
HABITAT_PROCESS_BYTES = 700 * _MB  # a simulator with no scene
BYTES_PER_MESH_BYTE = 4.0  # a loaded scene, for each byte of its mesh files; HSSD's mean scene has 128 MB of those
HABITAT_EPISODE_BYTES = 30 * _MB
_EMBEDDED_PROCESS_BYTES = 300 * _MB
_EMBEDDED_EPISODE_BYTES = 32 * _MB
_SMALL_MOTION_BYTES = 400 * _MB
_LARGE_MOTION_BYTES = 2000 * _MB
_HOST_PROCESS_BYTES = 150 * _MB
_HOST_EPISODE_BYTES = 4 << 20  # an episode's image, request and history in its host
_HOST_IMAGE_BYTES = 600_000  # each further image of a request: a PNG of 0.25 MB, and its base64 in the body
_RAY_BYTES = 500 * _MB
_EPISODES_SHARE = 0.7  # of the memory that the actors and their scenes leave

_SMALL_WIDTH = 128  # a network up to this wide is bound by per-operation overhead, and gains nothing from threads
_EPISODES_TO_KEEP_BUSY = 16  # per simulator: the published 19 s of model time a step, divided by a 1.2 s world step
_FILES_PER_EPISODE = 2  # its request's socket, and as much again for idle connections and the host's own files

SimulatorLimit = Literal["cores", "memory", "GPU memory", "live episodes", "--workers-per-gpu"]

HardwareKind = tuple[tuple[str, str], ...]


class Gpu(NamedTuple):
    """A GPU that simulators render on."""

    free_bytes: float
    has_motion_server: bool


@dataclass(frozen=True, kw_only=True)
class Machine:
    """What a run may use, before any of its actors has started."""

    cpus: int
    free_bytes: float = math.inf
    gpus: Sequence[Gpu] = ()
    motion_devices: int = 1
    open_files: int = 1024  # for each process


@dataclass(frozen=True, kw_only=True)
class FleetDemand:
    """What a run asks of a machine."""

    episodes: int
    width: int  # of the motion network
    motion_on_gpu: bool = False
    mesh_bytes: Sequence[int] = ()  # of each Habitat scene; generated houses have none
    scenes_per_simulator: int = SCENES_PER_SIMULATOR
    concurrency: int | None = None
    workers_per_gpu: int | None = None
    sharing: bool = True
    images: int = 1  # the most in one request

    @property
    def light_motion(self) -> bool:
        """Whether one core is enough for a motion server."""
        return self.motion_on_gpu or self.width <= _SMALL_WIDTH

    def scenes_held(self, simulators: int, live: int) -> list[int]:
        """The mesh bytes of the scenes that so many simulators hold at most, taking the largest first."""
        each = min(self.scenes_per_simulator if self.sharing else 1, len(self.mesh_bytes))
        copies = min(simulators * each, max(simulators, live))
        return list(islice(cycle(sorted(self.mesh_bytes, reverse=True)), copies))


@dataclass(frozen=True, kw_only=True)
class FleetSize:
    concurrency: int  # as wanted; `episodes_that_fit` may allow fewer
    hosts: int
    simulators: int
    motion_servers: int
    motion_threads: int
    max_batch: int
    simulators_limited_by: SimulatorLimit = "cores"

    @property
    def motion_has_low_priority(self) -> bool:
        """When motion threads fill every core, simulators go first: only motion gets cheaper with a longer queue."""
        return self.motion_threads > 1

    def server_of(self, simulator: int) -> int:
        """The motion server that this simulator's episodes use."""
        return simulator % self.motion_servers


class MeasuredMemory(NamedTuple):
    """The memory that simulators found they need."""

    episode_bytes: float
    scene_bytes: float


def size_fleet(machine: Machine, demand: FleetDemand) -> FleetSize:
    """Chooses the numbers of actors. A number that the user gave is taken as it is, whatever the memory."""
    live = min(demand.episodes, demand.concurrency or default_concurrency(machine.cpus, demand))
    limits: dict[SimulatorLimit, int] = {"live episodes": live}
    if demand.workers_per_gpu:
        limits["--workers-per-gpu"] = demand.workers_per_gpu * max(1, len(machine.gpus))
    elif demand.sharing or not demand.concurrency:
        # A large network on the CPU takes about as long as a Habitat step, and many times an embedded one.
        cores_each = 1 if demand.light_motion else 2 if demand.mesh_bytes else 8
        most = limits["cores"] = max(1, machine.cpus // cores_each)
        limits["memory"] = _simulators_in_memory(machine, demand, live, most)
        if machine.gpus:
            limits["GPU memory"] = sum(_simulators_on(gpu, machine, demand, live, most) for gpu in machine.gpus)
    limited_by = min(limits, key=limits.__getitem__)
    simulators = max(1, limits[limited_by])
    live = live if demand.sharing else simulators
    return FleetSize(
        concurrency=live,
        hosts=_hosts(machine, live),
        simulators=simulators,
        motion_servers=min(machine.motion_devices, simulators),
        motion_threads=1 if demand.light_motion else machine.cpus,  # not by concurrency: threads can change bits
        max_batch=256 if demand.motion_on_gpu else 64,
        simulators_limited_by=limited_by,
    )


def default_concurrency(cpus: int, demand: FleetDemand) -> int:
    """Enough episodes to fill the cores while a provider takes 4 s to answer. A large network on a CPU needs fewer."""
    return (64 if demand.light_motion else 16) * cpus


def gpu_of_each_simulator(machine: Machine, demand: FleetDemand, sizes: FleetSize) -> list[int]:
    """Indices into `machine.gpus`. Simulators take the GPUs in turn, and skip one that is full."""
    indices, count = range(len(machine.gpus)), sizes.simulators
    if demand.workers_per_gpu or not indices:
        return list(islice(cycle(indices), count))
    room = [_simulators_on(gpu, machine, demand, sizes.concurrency, count) for gpu in machine.gpus]
    fitting = [index for turn in range(count) for index in indices if turn < room[index]]
    emptiest = max(indices, key=lambda index: _gpu_budget(machine.gpus[index]))
    return list(islice(cycle(fitting or [emptiest]), count))


def episodes_that_fit(
    machine: Machine, demand: FleetDemand, sizes: FleetSize, measured: MeasuredMemory | None = None
) -> int:
    """The live episodes that memory allows once every actor is up and holds its scenes. It is at least one.

    It starts from what was free before the run, so the answer does not depend on how much has started since.
    """
    if not demand.sharing:
        return sizes.simulators
    fit = _episodes_in_memory(machine, demand, sizes.simulators, sizes.concurrency, measured)
    if machine.gpus and not demand.workers_per_gpu:
        indices = gpu_of_each_simulator(machine, demand, sizes)
        spare = sum(
            _gpu_budget(machine.gpus[index]) - _gpu_bytes(demand, indices.count(index), sizes.concurrency)
            for index in set(indices)
        )
        fit = min(fit, max(spare / GPU_EPISODE_BYTES, _EPISODES_TO_KEEP_BUSY * sizes.simulators))
    return int(max(1, min(fit, sizes.concurrency * sizes.simulators)))


def episodes_in(spare_bytes: float, episode_bytes: float = 0, images: int = 1) -> float:
    """The live episodes that so much memory holds, each with its part of a host."""
    return _EPISODES_SHARE * spare_bytes / (episode_bytes + _HOST_EPISODE_BYTES + (images - 1) * _HOST_IMAGE_BYTES)


def _hosts(machine: Machine, live: int) -> int:
    return max(1, min(machine.cpus // 8, live // 32), math.ceil(live * _FILES_PER_EPISODE / machine.open_files))


def _episodes_in_memory(
    machine: Machine, demand: FleetDemand, simulators: int, live: int, measured: MeasuredMemory | None = None
) -> float:
    scenes = demand.scenes_held(simulators, live)
    if demand.mesh_bytes:
        process_bytes, episode_bytes = HABITAT_PROCESS_BYTES, HABITAT_EPISODE_BYTES
    else:
        process_bytes, episode_bytes = _EMBEDDED_PROCESS_BYTES, _EMBEDDED_EPISODE_BYTES
    small_motion = demand.width <= _SMALL_WIDTH and not demand.motion_on_gpu
    taken = (
        _RAY_BYTES
        + _hosts(machine, live) * _HOST_PROCESS_BYTES
        + min(machine.motion_devices, simulators) * (_SMALL_MOTION_BYTES if small_motion else _LARGE_MOTION_BYTES)
        + simulators * process_bytes
        + (len(scenes) * measured.scene_bytes if measured else sum(scenes) * BYTES_PER_MESH_BYTE)
    )
    return episodes_in(machine.free_bytes - taken, measured.episode_bytes if measured else episode_bytes, demand.images)


def _simulators_in_memory(machine: Machine, demand: FleetDemand, live: int, most: int) -> int:
    """The most simulators that leave memory for the episodes that keep them busy."""
    each = _EPISODES_TO_KEEP_BUSY if demand.sharing else 1
    counts = range(1, most + 1)
    return sum(_episodes_in_memory(machine, demand, count, live) >= min(live, each * count) for count in counts)


def _simulators_on(gpu: Gpu, machine: Machine, demand: FleetDemand, live: int, most: int) -> int:
    episodes_bytes = live / len(machine.gpus) * GPU_EPISODE_BYTES if demand.sharing else 0
    return sum(_gpu_bytes(demand, count, live) + episodes_bytes <= _gpu_budget(gpu) for count in range(1, most + 1))


def _gpu_bytes(demand: FleetDemand, simulators: int, live: int) -> float:
    return simulators * GPU_CONTEXT_BYTES + sum(demand.scenes_held(simulators, live)) * GPU_BYTES_PER_MESH_BYTE


def _gpu_budget(gpu: Gpu) -> float:
    return GPU_SHARE * gpu.free_bytes - gpu.has_motion_server * GPU_MOTION_BYTES


@dataclass(frozen=True, kw_only=True)
class NodeInfo:
    """A node's hardware and software."""

    cores: int
    environment: dict[str, str]  # the processor and library versions
    gpus: dict[int, str]  # the name of each that may be used
    scene_problem: str | None = None  # why it cannot open the run's scenes
    free_bytes: float = math.inf
    gpu_free_bytes: dict[int, int] = field(default_factory=dict)  # of each that may render


@dataclass(frozen=True, kw_only=True)
class NodeRole:
    devices: list[str]  # one for each motion server
    simulates: bool
    gpus: list[int]  # to render on
    why_unused: str | None  # why it gets no work at all


class RolePolicy:
    """Motion and simulation each run on one kind of hardware: the most plentiful among the `first` nodes.

    The last bits of a trajectory depend on the hardware, so with several kinds a score would depend on placement.
    """

    def __init__(self, first: Sequence[NodeInfo], motion_on_gpu: bool, render_on_gpu: bool) -> None:
        self._motion_on_gpu, self._render_on_gpu = motion_on_gpu, render_on_gpu
        self._motion = _most_plentiful(first, motion_on_gpu)
        self._world = _most_plentiful([node for node in first if not node.scene_problem], render_on_gpu)
        cores = [node.cores for node in first if self._motion in _hardware(node, motion_on_gpu).values()]
        self.motion_cores = min(cores, default=1)  # sets every server's threads, since bits can depend on those

    def of(self, node: NodeInfo) -> NodeRole:
        motion = [at for at, kind in _hardware(node, self._motion_on_gpu).items() if kind == self._motion]
        world = [at for at, kind in _hardware(node, self._render_on_gpu).items() if kind == self._world]
        simulates = bool(world) and not node.scene_problem
        return NodeRole(
            devices=["cpu" if at is None else f"cuda:{at}" for at in motion],
            simulates=simulates,
            gpus=[at for at in world if at is not None and simulates],
            why_unused=None if motion or simulates else self._why_unused(node),
        )

    def _why_unused(self, node: NodeInfo) -> str:
        hardware = _hardware(node, self._render_on_gpu)
        if node.scene_problem or not hardware:
            return node.scene_problem or ("it has no GPU" if node.cores else "it declares no CPU")
        wanted = dict(self._world or ())
        own = min(hardware.values())
        unlike = [f"{key} {value}, not {wanted.get(key)}" for key, value in own if value != wanted.get(key)]
        return f"a score would depend on its {'; '.join(unlike)}"


def _hardware(node: NodeInfo, on_gpu: bool) -> dict[int | None, HardwareKind]:
    """The kind of each of the node's GPUs by index, or the kind of its CPU under the key None."""
    kind = tuple(sorted(node.environment.items()))
    if not node.cores:
        return {}
    return {at: (*kind, ("GPU", name)) for at, name in node.gpus.items()} if on_gpu else {None: kind}


def _most_plentiful(nodes: Sequence[NodeInfo], on_gpu: bool) -> HardwareKind | None:
    sizes: Counter[HardwareKind] = Counter()
    for node in nodes:
        for kind in _hardware(node, on_gpu).values():
            sizes[kind] += 1 if on_gpu else node.cores
    return max(sorted(sizes), key=sizes.__getitem__, default=None)
