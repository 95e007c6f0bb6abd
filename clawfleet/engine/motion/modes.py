"""PyTorch's threads and precision, set for the length of a solve and then put back."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if count != before:  # setting it empties a cache of oneDNN's kernels
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if count != before:
            torch.set_num_threads(before)


def side_by_side(work: Callable[[T], R], items: Iterable[T], workers: int) -> list[R]:
    """`work` on every item, by workers that each have one of PyTorch's threads."""
    with using_threads(1):
        if workers == 1:
            return [work(item) for item in items]
        pool = single_threads(workers)
        try:
            return list(pool.map(torch.inference_mode()(work), items))  # each thread has its own mode
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def single_threads(count: int) -> ThreadPoolExecutor:
    """Threads that do not divide a PyTorch operation any further. Use them within `using_threads(1)`."""
    return ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,))


@contextmanager
def no_tf32() -> Iterator[None]:
    """Float32 products keep all their bits, whatever the rest of the process has chosen."""
    # PyTorch 2.9 added a switch for each backend. The older setter sets them all, but its getter raises if they differ.
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.mkldnn.matmul] if hasattr(backends, "fp32_precision") else []
    positions = [switch.fp32_precision for switch in switches]
    try:
        chosen = torch.get_float32_matmul_precision()
    except RuntimeError:
        chosen = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(chosen)
        for switch, position in zip(switches, positions, strict=True):
            switch.fp32_precision = position
