"""What an episode asks of a solver. Needs only numpy.

PyTorch's threads and precision, set for the length of a solve and then put back.

The solver as the paper states it, one call at a time: the oracle and baseline for the batched one.

What the fast solvers share: the folded networks, and the midpoint rule on a float32 state.

The solver for a CPU: the calls of many episodes together, whatever their skills.
"""

import hashlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from threading import Event
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from clawfleet.engine.motion.inference import FoldedBase, FoldedControl, KernelBackend, SkillGroup, TimeEmbeddings
from clawfleet.engine.motion.manifest import COLUMNS, FUTURE, HISTORY
from clawfleet.engine.motion.skills import Condition, encoder_input
from clawfleet.engine.motion.weights import Weights
from clawfleet.errors import InputError

# RandomState's stream is frozen across numpy versions; Generator's is not. Making one takes longer than the draw.
_STREAM, _DRAWING = np.random.RandomState(), threading.Lock()


@dataclass(frozen=True, eq=False)
class MotionCall:
    skill: str
    condition: Condition
    history: np.ndarray  # (5, 219)
    noise: np.ndarray  # (15, 219)

    def __post_init__(self) -> None:
        for name, found, frames in ("history", self.history.shape, HISTORY), ("noise", self.noise.shape, FUTURE):
            if found != (frames, COLUMNS):
                raise InputError(f"motion call: {name}: expected shape {(frames, COLUMNS)}, found {found}")


def draw_noise(seed: int, episode_key: str, step: int) -> np.ndarray:
    """A step's starting noise, (15, 219) float32: a function of its arguments alone."""
    digest = hashlib.sha256(f"{seed}/{step}/{episode_key}".encode()).digest()
    with _DRAWING:
        _STREAM.seed(np.frombuffer(digest, "<u4"))
        return _STREAM.standard_normal((FUTURE, COLUMNS)).astype(np.float32)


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


def _map_in_threads(work: Callable[[T], R], items: Iterable[T], workers: int) -> list[R]:
    """`work` on every item, by workers that each have one of PyTorch's threads."""
    with using_threads(1):
        if workers == 1:
            return [work(item) for item in items]
        pool = _thread_pool(workers)
        try:
            return list(pool.map(torch.inference_mode()(work), items))  # each thread has its own mode
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _thread_pool(count: int) -> ThreadPoolExecutor:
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


class PlainSolver:
    """In float32, with PyTorch's ordinary modules."""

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
        """One pass over the call's history and noise, (15, 219) float32."""
        return self._field(call)(self._tensor(call.noise), tau).cpu().numpy()

    def _field(self, call: MotionCall) -> Callable[[Tensor, float], Tensor]:
        skill = self._manifest.skill(call.skill)
        base, control = self._bases[skill.rounded_base], self._controls[call.skill]
        history = self._tensor(call.history)[None]
        condition = control.encode(self._tensor([encoder_input(skill.network, call.condition)]))

        def velocity(x: Tensor, tau: float) -> Tensor:
            prediction = base(history, x[None], self._tensor([tau]), control, condition)[0]
            return (prediction - x) / (1 - tau) if base.architecture.prediction == "sample" else prediction

        return velocity


PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_LOADERS = 4  # each has a file of 160 MB in memory

VelocityField = Callable[[Tensor, float], Tensor]  # (x, τ) -> velocity, which the next call may overwrite
Integrator = Callable[[VelocityField, Tensor, int], Tensor]  # (field, noise, steps) -> result


class Solver(ABC):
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
            clock = TimeEmbeddings(base, sorted({half / (2 * count) for count in steps for half in range(2 * count)}))
            return FoldedBase(base, clock, self._backend), clock

        def fold_control(name: str) -> FoldedControl:
            return FoldedControl(weights.control(name), bases[rounded[name]][1], self._backend)

        # One thread to a network: BLAS's bits depend on how it divides a product among several.
        loaders = 1 if architecture.narrow or device != "cpu" else min(torch.get_num_threads(), _LOADERS)
        with no_tf32():
            bases = dict(zip(variants, _map_in_threads(fold_base, variants, loaders), strict=True))
            branches = _map_in_threads(fold_control, skills, loaders)
        self._branches: dict[str, FoldedControl] = dict(zip(skills, branches, strict=True))
        self._trunks: dict[str, FoldedBase] = {name: bases[rounded[name]][0] for name in skills}

    def solve(self, calls: Sequence[MotionCall]) -> np.ndarray:
        """Each call's 15 future frames, (calls, 15, 219) float32."""
        with torch.inference_mode(), no_tf32():
            return self._apply(_midpoint, calls)

    def velocity(self, calls: Sequence[MotionCall], tau: float) -> np.ndarray:
        """One pass over each call's history and noise, at a time that the solver visits: a multiple of half a step."""
        with torch.inference_mode(), no_tf32():
            return self._apply(lambda field, noise, steps: field(noise, tau), calls)

    @abstractmethod
    def _apply(self, rule: Integrator, calls: Sequence[MotionCall]) -> np.ndarray:
        """Divides the calls into batches, and returns the rule's results in the calls' order."""


def find_device(name: str) -> torch.device:
    cards = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", "cuda", *cards] if cards else ["cpu"]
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


LARGEST_SHARE = 16  # calls; the activations of more fall out of a core's cache


class BatchedSolver(Solver):
    """A call's result is the same to the bit in any batch.

    No operation is divided among threads, so their number cannot change a sum's order.
    """

    batched = True  # if false, no kernel is given two calls at once, for kernels whose bits depend on that

    def _apply(self, rule: Integrator, calls: Sequence[MotionCall]) -> np.ndarray:
        """Threads take shares of the batch, so they meet once; within a share they would meet after every kernel."""
        # Calls go through the base together when they have the same variant of it and the same times.
        skills = [self._manifest.skill(call.skill) for call in calls]
        order = sorted(range(len(calls)), key=lambda i: (skills[i].rounded_base, skills[i].nfe_steps, calls[i].skill))
        with using_threads(1):  # BLAS's bits depend on how it divides a product among several
            conditions = [self._branches[call.skill].encode(call.condition) for call in calls]
        results, over = np.empty((len(calls), FUTURE, COLUMNS), np.float32), Event()

        threads = 1 if self._backend.architecture.narrow else torch.get_num_threads()
        workers = max(1, min(threads, len(calls)))

        def solve_share(share: list[int]) -> None:
            kinds = groupby(share, lambda index: (self._trunks[calls[index].skill], skills[index].nfe_steps))
            with _thread_pool(1) if threads >= 2 * workers else nullcontext() as spare:
                for (trunk, steps), members in kinds:
                    indices = list(members)
                    batch, vectors = [calls[index] for index in indices], [conditions[index] for index in indices]
                    field = self._field(trunk, batch, torch.stack(vectors), over, spare)
                    results[indices] = rule(field, stack_float32(call.noise for call in batch), steps).numpy()

        try:
            _map_in_threads(solve_share, self._divide(order, workers), workers)
        finally:
            over.set()  # if this raises, as on Ctrl-C, shares that are under way stop at their next pass
        return results

    def _divide(self, order: list[int], workers: int) -> list[list[int]]:
        """Runs of `order`, which the workers take in turn.

        The compiled kernels are nearly as quick on one call as on many. So their shares shrink towards the end, and
        the workers finish together even if another process has held one of them up.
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
        self, trunk: FoldedBase, batch: list[MotionCall], conditions: Tensor, over: Event, spare: Executor | None
    ) -> VelocityField:
        groups: list[SkillGroup] = []
        for name, members in groupby(call.skill for call in batch):
            start = groups[-1][1].stop if groups else 0
            rows = slice(start, start + len(list(members)))
            groups.append((self._branches[name], rows, self._backend.put(conditions[rows])))
        history = trunk.embed(stack_float32(call.history for call in batch))

        def field(x: Tensor, tau: float) -> Tensor:
            if over.is_set():
                raise CancelledError
            return trunk.velocity(history, x, trunk.rows[tau], groups, spare)

        return field
