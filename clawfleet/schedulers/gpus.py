"""GPU policy for model servers: which model runs next, on which GPUs, and how much of their memory it may take.

Models take turns. Each gets one replica as soon as enough GPUs are free, and GPUs that no waiting model can use become
further replicas. A model keeps its GPUs until its last episode has ended.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_GB = 10**9
# What the simulators and the motion server may use of a GPU that they share with a model server. These are assumptions.
_FLEET_SHARE, _FLEET_MIN_BYTES = 0.12, 5 * _GB
_MAX_SHARE = 0.9  # of a GPU's memory, as in vLLM's own examples
_MARGIN = 0.02  # for the server's CUDA context, which it makes before it measures the free memory
_MIN_FREE = 0.5  # a GPU with less of its memory free is taken to belong to another job
_MIN_SIZE = 0.25  # a GPU with a smaller share of the largest one's memory is taken to be for a display


class ServerGpu(NamedTuple):
    name: str  # as `CUDA_VISIBLE_DEVICES` takes it
    total_bytes: int = 0  # 0 if unknown
    free_bytes: int = 0  # before the launch started anything
    renders: bool = False  # whether simulators or a motion server use it too
    position: int = 0  # among the visible GPUs, which is how PyTorch numbers them

    @property
    def fleet_bytes(self) -> int:
        """The memory that a server leaves for simulators and the motion server."""
        return int(max(_FLEET_MIN_BYTES, _FLEET_SHARE * self.total_bytes)) * self.renders

    @property
    def share(self) -> float:
        """The share of its whole memory that a server may take."""
        if not self.total_bytes:
            return _MAX_SHARE - _FLEET_SHARE * self.renders
        return min(_MAX_SHARE, (self.free_bytes - self.fleet_bytes) / self.total_bytes - _MARGIN)

    @property
    def is_busy(self) -> bool:
        return self.free_bytes < _MIN_FREE * self.total_bytes


def without_small_gpus(gpus: Sequence[ServerGpu]) -> list[ServerGpu]:
    """One display card would otherwise be given a model, and decide how many GPUs every model needs."""
    largest = max((gpu.total_bytes for gpu in gpus), default=0)
    return [gpu for gpu in gpus if not 0 < gpu.total_bytes < _MIN_SIZE * largest]


def gpus_for_memory(gpus: Sequence[ServerGpu], gigabytes: float) -> int:
    """How many of these GPUs hold so much. It is a power of two, since tensor parallelism divides attention heads."""
    each, count = min((gpu.share * gpu.total_bytes for gpu in gpus), default=0), 1
    while each > 0 and count * each < gigabytes * _GB:
        count *= 2
    return count


class GpuDemand(NamedTuple):
    gpus: int  # for each replica
    replicas: int  # the most that could be of use


class GpuAllocator:
    def __init__(self, gpus: Sequence[ServerGpu], demands: Mapping[str, GpuDemand]) -> None:
        """`demands` has the models in the order of their turns."""
        self._gpus = sorted(gpus, key=lambda gpu: -gpu.share)  # so that those that also render are taken last
        self._demands = dict(demands)
        self._holders: dict[ServerGpu, str] = {}
        self._replicas: Counter[str] = Counter()

    def most_replicas(self, model: str) -> int:
        demand = self._demands[model]
        return min(demand.replicas, len(self._gpus) // demand.gpus) if demand.gpus else 1

    def take(self, episodes: Mapping[str, int]) -> tuple[str, list[ServerGpu]] | None:
        """The next replica to start, and its GPUs. `episodes` counts each model's unfinished episodes."""
        free = [gpu for gpu in self._gpus if gpu not in self._holders]
        fitting = [
            model
            for model, demand in self._demands.items()
            if demand.gpus <= len(free) and self._replicas[model] < min(self.most_replicas(model), episodes[model])
        ]
        if not fitting:
            return None
        model = min(fitting, key=self._replicas.__getitem__)
        taken = free[: self._demands[model].gpus]
        self._holders |= dict.fromkeys(taken, model)
        self._replicas[model] += 1
        return model, taken

    def release(self, model: str) -> None:
        """Ends a model's turn, once all its replicas have stopped."""
        del self._demands[model]
        self._holders = {gpu: holder for gpu, holder in self._holders.items() if holder != model}
