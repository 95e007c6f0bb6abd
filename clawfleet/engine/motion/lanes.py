"""A queue of work on a device. All that the tiled solver needs of CUDA is here."""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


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


class Lane:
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
