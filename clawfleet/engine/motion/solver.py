"""The solvers that turn motion calls into frames, by integrating the network's velocity from noise (τ = 0) to τ = 1.

`PlainSolver` is the reference. `BatchedSolver` is what runs use on a CPU; `TiledSolver`, in tiled.py, is for a GPU.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from threading import Event, Lock
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from clawfleet.engine.motion.inference import FoldedBase, FoldedControl, KernelBackend, SkillGroup, TimeEmbeddings
from clawfleet.engine.motion.manifest import COLUMNS, FUTURE, HISTORY
from clawfleet.engine.motion.skills import Condition, encoder_input
from clawfleet.engine.motion.weights import Weights
from clawfleet.errors import InputError

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16}
LARGEST_SHARE = 16  # calls that one thread solves together; the activations of more do not fit a core's cache
_LOADERS = 4  # threads that load networks; each has a file of 160 MB in memory

VelocityField = Callable[[Tensor, float], Tensor]  # (x, τ) -> velocity, which the next call may overwrite
Integrator = Callable[[VelocityField, Tensor, int], Tensor]  # (field, noise, steps) -> result
T = TypeVar("T")
R = TypeVar("R")

# RandomState's stream is frozen across numpy versions; Generator's is not. One is shared, as making it is slow.
_NOISE_RNG, _NOISE_LOCK = np.random.RandomState(), Lock()


@dataclass(frozen=True, eq=False)
class MotionCall:
    """The input from which a solver generates one chunk."""

    skill: str
    condition: Condition
    history: np.ndarray  # (5, 219)
    noise: np.ndarray  # (15, 219)

    def __post_init__(self) -> None:
        for name, found, frames in ("history", self.history.shape, HISTORY), ("noise", self.noise.shape, FUTURE):
            if found != (frames, COLUMNS):
                raise InputError(f"motion call: {name}: expected shape {(frames, COLUMNS)}, found {found}")


def draw_noise(seed: int, episode_key: str, step: int) -> np.ndarray:
    """A step's starting noise, (15, 219) float32. It depends only on the arguments."""
    digest = hashlib.sha256(f"{seed}/{step}/{episode_key}".encode()).digest()
    with _NOISE_LOCK:
        _NOISE_RNG.seed(np.frombuffer(digest, "<u4"))
        return _NOISE_RNG.standard_normal((FUTURE, COLUMNS)).astype(np.float32)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Sets PyTorch's thread count for the duration of the block."""
    before = torch.get_num_threads()
    if count != before:  # setting it empties a cache of oneDNN's kernels
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if count != before:
            torch.set_num_threads(before)


def _map_in_threads(work: Callable[[T], R], items: Iterable[T], workers: int) -> list[R]:
    """Applies `work` to every item in `workers` threads, in each of which PyTorch is single-threaded."""
    with using_threads(1):
        if workers == 1:
            return [work(item) for item in items]
        pool = _thread_pool(workers)
        try:
            return list(pool.map(torch.inference_mode()(work), items))  # each thread has its own mode
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _thread_pool(count: int) -> ThreadPoolExecutor:
    """Threads in which PyTorch operations are single-threaded. Use them inside `using_threads(1)`."""
    return ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,))


@contextmanager
def no_tf32() -> Iterator[None]:
    """Makes float32 products use full precision within the block, whatever the rest of the process has chosen."""
    # PyTorch 2.9 added a switch for each backend. The older setter sets them all, but its getter raises if they differ.
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.mkldnn.matmul] if hasattr(backends, "fp32_precision") else []
    previous = [switch.fp32_precision for switch in switches]
    try:
        chosen = torch.get_float32_matmul_precision()
    except RuntimeError:
        chosen = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(chosen)
        for switch, value in zip(switches, previous, strict=True):
            switch.fp32_precision = value


class PlainSolver:
    """The paper's solver: one call at a time, in float32, on ordinary modules. Faster ones are checked against it."""

    def __init__(self, weights: Weights, device: str = "cpu") -> None:
        self._manifest = weights.manifest
        self._tensor = partial(torch.tensor, dtype=torch.float32, device=device)
        variants = {skill.rounded_base for skill in self._manifest.skills.values()}
        self._bases = {rounded: weights.base(rounded=rounded).to(device) for rounded in variants}
        self._controls = {name: weights.control(name).to(device) for name in self._manifest.skills}

    @torch.inference_mode()
    @no_tf32()
    def solve(self, call: MotionCall) -> np.ndarray:
        """The 15 future frames, (15, 219) float32."""
        steps = self._manifest.skill(call.skill).nfe_steps
        velocity, h = self._field(call), 1 / steps
        x = self._tensor(call.noise)
        for step in range(steps):
            x = x + h * velocity(x + h / 2 * velocity(x, step * h), (step + 0.5) * h)
        return x.cpu().numpy()

    @torch.inference_mode()
    @no_tf32()
    def velocity(self, call: MotionCall, tau: float) -> np.ndarray:
        """The velocity at the call's noise and time `tau`, (15, 219) float32, from one network pass."""
        return self._field(call)(self._tensor(call.noise), tau).cpu().numpy()

    def _field(self, call: MotionCall) -> VelocityField:
        skill = self._manifest.skill(call.skill)
        base, control = self._bases[skill.rounded_base], self._controls[call.skill]
        history = self._tensor(call.history)[None]
        condition = control.encode(self._tensor([encoder_input(skill.network, call.condition)]))

        def velocity(x: Tensor, tau: float) -> Tensor:
            prediction = base(history, x[None], self._tensor([tau]), control, condition)[0]
            return (prediction - x) / (1 - tau) if base.architecture.prediction == "sample" else prediction

        return velocity


class Solver(ABC):
    """Base of the fast solvers. It folds the networks, and integrates a float32 state by the midpoint rule."""

    @torch.inference_mode()
    def __init__(
        self, weights: Weights, precision: str = "float32", device: str = "cpu", *, portable: bool = False
    ) -> None:
        if precision not in PRECISIONS:
            raise InputError(f"precision: expected {' or '.join(PRECISIONS)}, found {precision!r}")
        self._manifest = weights.manifest
        architecture = self._manifest.architecture
        self._backend = KernelBackend(find_device(device), PRECISIONS[precision], architecture, portable)
        self.kernels = self._backend.kernels

        skills = self._manifest.skills
        # In bfloat16 the variants have the same matrices, so one base serves every skill.
        merge = precision == "bfloat16" and any(skill.rounded_base for skill in skills.values())
        rounded = {name: skill.rounded_base or merge for name, skill in skills.items()}
        variants = sorted(set(rounded.values()))

        def fold_base(variant: bool) -> tuple[FoldedBase, TimeEmbeddings]:
            base = weights.base(rounded=variant)
            steps = {skill.nfe_steps for name, skill in skills.items() if rounded[name] == variant}
            times = TimeEmbeddings(base, sorted({half / (2 * count) for count in steps for half in range(2 * count)}))
            return FoldedBase(base, times, self._backend), times

        def fold_control(name: str) -> FoldedControl:
            return FoldedControl(weights.control(name), bases[rounded[name]][1], self._backend)

        # Each network is folded by one thread, since BLAS's bits depend on how it splits a product among threads.
        loaders = 1 if architecture.narrow or device != "cpu" else min(torch.get_num_threads(), _LOADERS)
        with no_tf32():
            bases = dict(zip(variants, _map_in_threads(fold_base, variants, loaders), strict=True))
            controls = _map_in_threads(fold_control, skills, loaders)
        self._controls: dict[str, FoldedControl] = dict(zip(skills, controls, strict=True))
        self._bases: dict[str, FoldedBase] = {name: bases[rounded[name]][0] for name in skills}

    def solve(self, calls: Sequence[MotionCall]) -> np.ndarray:
        """Each call's 15 future frames, (calls, 15, 219) float32."""
        with torch.inference_mode(), no_tf32():
            return self._apply(_midpoint, calls)

    def velocity(self, calls: Sequence[MotionCall], tau: float) -> np.ndarray:
        """Each call's velocity at its noise, from one network pass. `tau` must be a multiple of half a step."""
        with torch.inference_mode(), no_tf32():
            return self._apply(lambda field, noise, steps: field(noise, tau), calls)

    @abstractmethod
    def _apply(self, integrate: Integrator, calls: Sequence[MotionCall]) -> np.ndarray:
        """Splits the calls into batches, integrates each, and returns the results in the calls' order."""


def find_device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if name not in present:
        raise InputError(f"device: expected {' or '.join(present)} on this machine, found {name!r}")
    return torch.device(name)


def stack_float32(arrays: Iterable[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.array(list(arrays), np.float32))


def _midpoint(field: VelocityField, x: Tensor, steps: int) -> Tensor:
    for step in range(steps):
        middle = field(x, 2 * step / (2 * steps)).mul(0.5 / steps).add_(x)
        x = field(middle, (2 * step + 1) / (2 * steps)).mul(1 / steps).add_(x)
    return x


class BatchedSolver(Solver):
    """The CPU solver, which batches calls of any skills. A call gets the same bits in any batch.

    Each thread solves a share of the batch. No single operation is split among threads, so their number cannot change
    the order of a sum, and they synchronise once per solve and not after every kernel.

    A task for each layer gains nothing, nor do huge pages. A separate single-skill batch for each thread, with no
    barrier, gained only 1 to 3% in a simulation of a Habitat run.
    """

    batched = True  # the self-check clears this if the kernels' bits depend on the batch; calls then go one by one

    def _apply(self, integrate: Integrator, calls: Sequence[MotionCall]) -> np.ndarray:
        # Calls go through the base together when they have the same variant of it and the same times.
        skills = [self._manifest.skill(call.skill) for call in calls]
        order = sorted(range(len(calls)), key=lambda i: (skills[i].rounded_base, skills[i].nfe_steps, calls[i].skill))
        with using_threads(1):  # BLAS's bits depend on how it splits a product among threads
            conditions = [self._controls[call.skill].encode(call.condition) for call in calls]
        results, finished = np.empty((len(calls), FUTURE, COLUMNS), np.float32), Event()

        threads = 1 if self._backend.architecture.narrow else torch.get_num_threads()
        workers = max(1, min(threads, len(calls)))

        def solve_share(share: list[int]) -> None:
            runs = groupby(share, lambda index: (self._bases[calls[index].skill], skills[index].nfe_steps))
            with _thread_pool(1) if threads >= 2 * workers else nullcontext() as helper:
                for (base, steps), members in runs:
                    indices = list(members)
                    batch, vectors = [calls[index] for index in indices], [conditions[index] for index in indices]
                    field = self._field(base, batch, torch.stack(vectors), finished, helper)
                    results[indices] = integrate(field, stack_float32(call.noise for call in batch), steps).numpy()

        try:
            _map_in_threads(solve_share, self._split_into_shares(order, workers), workers)
        finally:
            finished.set()  # after an error or Ctrl-C, the other threads stop at their next network pass
        return results

    def _split_into_shares(self, order: list[int], workers: int) -> list[list[int]]:
        """Splits `order` into consecutive shares, which the workers take in turn.

        The compiled kernels are nearly as efficient on one call as on many. So their shares shrink towards the end, and
        the workers finish together even if another process has delayed one of them.
        """
        if self.batched and self._backend.architecture.narrow and self.kernels == "pytorch":
            return [order]
        largest = LARGEST_SHARE if self.batched else 1
        parts = 2 * workers if self.kernels == "compiled" and workers > 1 else workers
        shares = []
        while order:
            size = min(largest, -(-len(order) // parts))
            taken, order = order[: size * workers], order[size * workers :]
            shares += [taken[start : start + size] for start in range(0, len(taken), size)]
        return shares

    def _field(
        self, base: FoldedBase, batch: list[MotionCall], conditions: Tensor, finished: Event, helper: Executor | None
    ) -> VelocityField:
        groups: list[SkillGroup] = []
        for name, members in groupby(call.skill for call in batch):
            start = groups[-1][1].stop if groups else 0
            rows = slice(start, start + len(list(members)))
            groups.append((self._controls[name], rows, self._backend.put(conditions[rows])))
        history = base.embed(stack_float32(call.history for call in batch))

        def field(x: Tensor, tau: float) -> Tensor:
            if finished.is_set():
                raise CancelledError
            return base.velocity(history, x, base.rows[tau], groups, helper)

        return field
