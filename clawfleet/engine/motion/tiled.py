"""How a batch of any size and mix of skills is cut into tiles of a few fixed sizes. Needs only the standard library.

A queue of work on a device. All that the tiled solver needs of CUDA is here.

The solver for a GPU: tiles of one skill and a fixed size, one lane for each skill, one graph for each size.
"""

import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clawfleet.engine.motion.inference import FoldedBase, FoldedControl, KernelBackend
from clawfleet.engine.motion.manifest import COLUMNS, FUTURE, HISTORY
from clawfleet.engine.motion.solver import Integrator, MotionCall, Solver, no_tf32, stack_float32, using_threads
from clawfleet.engine.motion.weights import Weights

TILE = 8  # calls. This size defines a call's bits; another is used only where it gives the same.
LADDER = (4, TILE, 16, 32, 64, 128)


@dataclass(frozen=True)
class Tile:
    skill: str
    size: int
    calls: list[int]  # their places in the batch; the rest of the tile is padding


def split_into_tiles(skills: Sequence[str], sizes: Sequence[int]) -> list[Tile]:
    """A skill's calls take the smallest size that holds them, if that adds fewer than `TILE` rows of padding.

    Otherwise they fill the largest size that they can, and the rest are cut in the same way.
    Skills take turns in the result, so that every skill's stream has work before any is given more.
    """
    places = defaultdict(list)
    for index, skill in enumerate(skills):
        places[skill].append(index)
    queues = []
    for skill, indices in places.items():
        queue = []
        while count := len(indices):
            close = [size for size in sizes if count <= size < count + TILE]
            size = min(close) if close else max((size for size in sizes if size < count), default=min(sizes))
            queue.append(Tile(skill, size, indices[:size]))
            indices = indices[size:]
        queues.append(queue)
    return [tile for turn in zip_longest(*queues) for tile in turn if tile]


def padding_share(tiles: Sequence[Tile]) -> float:
    """The share of the tiles' rows that hold no call."""
    return 1 - sum(len(tile.calls) for tile in tiles) / sum(tile.size for tile in tiles)


def describe_gpu(device: str) -> dict[str, Any]:
    """What decides a GPU's bits, for `run.json` and reports. Empty for the CPU."""
    if device == "cpu":
        return {}
    card = torch.cuda.get_device_properties(device)
    return {
        "gpu": card.name,
        "gpu_memory_bytes": card.total_memory,
        "compute_capability": f"{card.major}.{card.minor}",
        "driver": _driver_version(),
        "cuda": torch.version.cuda,
    }


def _driver_version() -> str | None:
    """None if `nvidia-smi` is absent or fails. A machine's GPUs all have the same driver."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        words = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return None
    return words[0] if words else None


class DeviceStream:
    """A CUDA stream, whose copies and kernels overlap those of other lanes. On a CPU, work is done as it is given."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if self._stream is not None:
            torch.cuda.synchronize(device)  # the weights were sent on the default stream, which this one ignores

    @contextmanager
    def current(self) -> Iterator[None]:
        """Work given in this context joins the lane. Every method but `wait` needs it."""
        if self._stream is None:
            yield
        else:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield

    def upload(self, rows: Tensor, size: int) -> Tensor:
        """The rows on the device, padded to `size` with zeros."""
        # PyTorch hands a pinned block out again only once the copies that use it have ended.
        staged = torch.zeros((size, *rows.shape[1:]), dtype=rows.dtype, pin_memory=self._stream is not None)
        staged[: len(rows)] = rows
        return staged.to(self._device, non_blocking=True)

    def download(self, rows: Tensor) -> Tensor:
        """A copy on the host, to be read after `wait`."""
        staged = torch.empty(rows.shape, dtype=rows.dtype, pin_memory=self._stream is not None)
        return staged.copy_(rows, non_blocking=True)

    def wait(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """The same work as a CUDA graph, which reads the same tensors and overwrites its last result.

        Graphs of one lane share its cuBLAS workspace, and some versions of PyTorch free that with any one of them.
        So replay them only on this lane, and drop all or none.
        """
        if self._stream is None:
            return work
        work()  # cuBLAS sets up its handle and workspace, which it cannot do during capture
        torch.cuda.synchronize(self._device)
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which stays on its stream if capture fails, and may collect garbage each time.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            result = work()
        finally:
            graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


class _Pass:
    """One pass of the network over a tile, with inputs that stay at the same addresses."""

    def __init__(self, trunk: FoldedBase, branch: FoldedControl, size: int, width: int, backend: KernelBackend) -> None:
        zeros = partial(torch.zeros, device=backend.device)
        self.history, self.conditions = zeros(size, HISTORY, width), zeros(size, 1, width, dtype=backend.dtype)
        self._x, self._time, self._rows = zeros(size, FUTURE, COLUMNS), zeros(1, dtype=torch.long), trunk.rows
        groups = [(branch, slice(None), self.conditions)]
        self.run: Callable[[], Tensor] = partial(trunk.velocity, self.history, self._x, self._time, groups)

    def __call__(self, x: Tensor, tau: float) -> Tensor:
        self._x.copy_(x)
        self._time.fill_(self._rows[tau])
        return self.run()


class TiledSolver(Solver):
    """A kernel sees only a tile's shape, whatever the batch. It starts with tiles of `TILE` calls and no graphs."""

    def __init__(self, weights: Weights, precision: str = "float32", device: str = "cpu") -> None:
        super().__init__(weights, precision, device)
        self._lanes = {name: DeviceStream(self._backend.device) for name in self._manifest.skills}
        self.use([TILE], graphs=False)

    @torch.inference_mode()
    def use(self, sizes: Sequence[int], *, graphs: bool) -> None:
        """Sets up tiles of these sizes, in place of the present ones. If it raises, call it again."""
        self.sizes = sorted(sizes)
        self._passes: dict[tuple[str, int], _Pass] = {}
        width = self._manifest.architecture.hidden_dim
        for name, lane in self._lanes.items():
            with lane.current(), no_tf32():
                for size in sizes:
                    work = _Pass(self._trunks[name], self._branches[name], size, width, self._backend)
                    if graphs:
                        work.run = lane.capture(work.run)
                    self._passes[name, size] = work

    def _apply(self, rule: Integrator, calls: Sequence[MotionCall]) -> np.ndarray:
        """Nothing waits for the device until every tile is queued, so a tile is prepared while others are solved."""
        tiles = split_into_tiles([call.skill for call in calls], self.sizes)
        results = np.empty((len(calls), FUTURE, COLUMNS), np.float32)
        try:
            with using_threads(1):
                queued = [self._queue(rule, [calls[index] for index in tile.calls], tile.size) for tile in tiles]
        finally:
            for lane in self._lanes.values():
                lane.wait()
        for tile, rows in zip(tiles, queued, strict=True):
            results[tile.calls] = rows.numpy()
        return results

    def _queue(self, rule: Integrator, calls: list[MotionCall], size: int) -> Tensor:
        name = calls[0].skill
        steps = self._manifest.skill(name).nfe_steps
        lane, field = self._lanes[name], self._passes[name, size]
        conditions = torch.stack([self._branches[name].encode(call.condition) for call in calls])
        with lane.current():
            field.conditions.copy_(lane.upload(conditions, size))
            field.history.copy_(
                self._trunks[name].embed(lane.upload(stack_float32(call.history for call in calls), size))
            )
            noise = lane.upload(stack_float32(call.noise for call in calls), size)
            return lane.download(rule(field, noise, steps)[: len(calls)])
