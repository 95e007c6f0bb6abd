"""The GPU solver. It splits a batch into single-skill tiles of a few fixed sizes, and replays a CUDA graph for each.

Each skill has a CUDA stream of its own. The same code runs on a CPU, without streams or graphs, for the tests.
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

TILE = 8  # calls in the reference tile. Another size is used only if it gives the same bits as this one.
TILE_SIZES = (4, TILE, 16, 32, 64, 128)


@dataclass(frozen=True)
class Tile:
    skill: str
    size: int
    calls: list[int]  # indices into the batch; the rest of the tile is padding


def split_into_tiles(skills: Sequence[str], sizes: Sequence[int]) -> list[Tile]:
    """Splits a batch, given as each call's skill, into tiles of the given sizes.

    A skill's calls take the smallest size that holds them, if that adds fewer than `TILE` rows of padding. Otherwise
    they fill the largest size that they can, and the rest are split in the same way. Skills alternate in the result, so
    that every skill's stream has work before any is given more.
    """
    by_skill = defaultdict(list)
    for index, skill in enumerate(skills):
        by_skill[skill].append(index)
    queues = []
    for skill, indices in by_skill.items():
        queue = []
        while count := len(indices):
            close = [size for size in sizes if count <= size < count + TILE]
            size = min(close) if close else max((size for size in sizes if size < count), default=min(sizes))
            queue.append(Tile(skill, size, indices[:size]))
            indices = indices[size:]
        queues.append(queue)
    return [tile for turn in zip_longest(*queues) for tile in turn if tile]


def padding_share(tiles: Sequence[Tile]) -> float:
    """The fraction of the tiles' rows that are padding."""
    return 1 - sum(len(tile.calls) for tile in tiles) / sum(tile.size for tile in tiles)


def describe_gpu(device: str) -> dict[str, Any]:
    """The properties of a GPU that affect its results, for `run.json` and reports. Empty for the CPU."""
    if device == "cpu":
        return {}
    gpu = torch.cuda.get_device_properties(device)
    return {
        "gpu": gpu.name,
        "gpu_memory_bytes": gpu.total_memory,
        "compute_capability": f"{gpu.major}.{gpu.minor}",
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
    """A CUDA stream, whose copies and kernels overlap those of other streams. On a CPU, work runs immediately."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if self._stream is not None:
            torch.cuda.synchronize(device)  # the weights were sent on the default stream, which this one ignores

    @contextmanager
    def current(self) -> Iterator[None]:
        """Queues the block's work on this stream. Call every other method but `wait` inside it."""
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
        """Captures `work` as a CUDA graph. Each replay reads the same tensors and overwrites the last result.

        A stream's graphs share its cuBLAS workspace, which some versions of PyTorch free along with any one of them. So
        replay them only on this stream, and drop either all or none.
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


class _TilePass:
    """One pass of the network over a tile, with inputs that stay at the same addresses."""

    def __init__(self, base: FoldedBase, control: FoldedControl, size: int, width: int, backend: KernelBackend) -> None:
        zeros = partial(torch.zeros, device=backend.device)
        self.history, self.conditions = zeros(size, HISTORY, width), zeros(size, 1, width, dtype=backend.dtype)
        self._x, self._time, self._rows = zeros(size, FUTURE, COLUMNS), zeros(1, dtype=torch.long), base.rows
        groups = [(control, slice(None), self.conditions)]
        self.run: Callable[[], Tensor] = partial(base.velocity, self.history, self._x, self._time, groups)

    def __call__(self, x: Tensor, tau: float) -> Tensor:
        self._x.copy_(x)
        self._time.fill_(self._rows[tau])
        return self.run()


class TiledSolver(Solver):
    """The GPU solver. Kernels see only a tile's shape, whatever the batch.

    It starts with tiles of `TILE` calls and no graphs; the self-check then calls `set_tiles`.
    """

    def __init__(self, weights: Weights, precision: str = "float32", device: str = "cpu") -> None:
        super().__init__(weights, precision, device)
        self._streams = {name: DeviceStream(self._backend.device) for name in self._manifest.skills}
        self.set_tiles([TILE], graphs=False)

    @torch.inference_mode()
    def set_tiles(self, sizes: Sequence[int], *, graphs: bool) -> None:
        """Replaces the tile sizes, and their graphs. If this raises, call it again before solving."""
        self.sizes = sorted(sizes)
        self._passes: dict[tuple[str, int], _TilePass] = {}
        width = self._manifest.architecture.hidden_dim
        for name, stream in self._streams.items():
            with stream.current(), no_tf32():
                for size in sizes:
                    work = _TilePass(self._bases[name], self._controls[name], size, width, self._backend)
                    if graphs:
                        work.run = stream.capture(work.run)
                    self._passes[name, size] = work

    def _apply(self, integrate: Integrator, calls: Sequence[MotionCall]) -> np.ndarray:
        """Queues every tile before waiting for the device, so tiles are prepared while others are being solved."""
        tiles = split_into_tiles([call.skill for call in calls], self.sizes)
        results = np.empty((len(calls), FUTURE, COLUMNS), np.float32)
        try:
            with using_threads(1):
                queued = [self._queue(integrate, [calls[index] for index in tile.calls], tile.size) for tile in tiles]
        finally:
            for stream in self._streams.values():
                stream.wait()
        for tile, rows in zip(tiles, queued, strict=True):
            results[tile.calls] = rows.numpy()
        return results

    def _queue(self, integrate: Integrator, calls: list[MotionCall], size: int) -> Tensor:
        name = calls[0].skill
        steps = self._manifest.skill(name).nfe_steps
        stream, field = self._streams[name], self._passes[name, size]
        conditions = torch.stack([self._controls[name].encode(call.condition) for call in calls])
        with stream.current():
            field.conditions.copy_(stream.upload(conditions, size))
            history = stream.upload(stack_float32(call.history for call in calls), size)
            field.history.copy_(self._bases[name].embed(history))
            noise = stream.upload(stack_float32(call.noise for call in calls), size)
            return stream.download(integrate(field, noise, steps)[: len(calls)])
