"""One solver for the calls of many episodes, whatever their skills."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from clawfleet.engine.motion.calls import MotionCall
from clawfleet.engine.motion.folded import Branch, Clock, Group, Trunk
from clawfleet.engine.motion.kernels import Backend
from clawfleet.engine.motion.manifest import COLUMNS, FUTURE
from clawfleet.engine.motion.weights import Weights
from clawfleet.errors import InputError

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_NARROW_BELOW = 128

Field = Callable[[Tensor, float], Tensor]  # (x, τ) -> velocity


class BatchedSolver:
    """On a CPU, a call's result is the same to the bit in any batch. The solver's state is always float32."""

    @torch.inference_mode()
    def __init__(self, weights: Weights, precision: str = "float32", device: str = "cpu") -> None:
        if precision not in PRECISIONS:
            raise InputError(f"precision: expected {' or '.join(PRECISIONS)}, found {precision!r}")
        self._manifest = weights.manifest
        narrow = self._manifest.architecture.hidden_dim < _NARROW_BELOW
        self._backend = Backend(_find_device(device), PRECISIONS[precision], narrow)
        self._trunks: dict[str, Trunk] = {}  # by skill
        self._branches: dict[str, Branch] = {}

        skills = self._manifest.skills
        # In bfloat16 the variants have the same matrices, so one base serves every skill.
        merge = precision == "bfloat16" and any(skill.rounded_base for skill in skills.values())
        variants = defaultdict(list)
        for name, skill in skills.items():
            variants[skill.rounded_base or merge].append(name)
        with _no_tf32(), _one_thread():
            for rounded, names in variants.items():
                self._fold(weights, rounded, names)

    def solve(self, calls: Sequence[MotionCall]) -> np.ndarray:
        """Each call's 15 future frames, (calls, 15, 219) float32."""
        return self._each_batch(calls, _midpoint)

    def velocity(self, calls: Sequence[MotionCall], tau: float) -> np.ndarray:
        """One pass over each call's history and noise, at a time that the solver visits: a multiple of half a step."""
        return self._each_batch(calls, lambda field, noise, steps: field(noise, tau))

    def _fold(self, weights: Weights, rounded: bool, names: list[str]) -> None:
        base = weights.base(rounded=rounded)
        steps = {self._manifest.skills[name].nfe_steps for name in names}
        clock = Clock(base, sorted({half / (2 * count) for count in steps for half in range(2 * count)}))
        self._trunks |= dict.fromkeys(names, Trunk(base, clock, self._backend))
        del base
        for name in names:
            self._branches[name] = Branch(weights.control(name), clock, self._backend)

    @torch.inference_mode()
    def _each_batch(self, calls: Sequence[MotionCall], run: Callable[[Field, Tensor, int], Tensor]) -> np.ndarray:
        """Calls go through the base together when they share its variant and their times."""
        batches = defaultdict(list)
        for index in sorted(range(len(calls)), key=lambda index: calls[index].skill):
            name = calls[index].skill
            batches[self._manifest.skill(name).nfe_steps, self._trunks[name]].append(index)
        results = np.empty((len(calls), FUTURE, COLUMNS), np.float32)
        with _no_tf32(), _one_thread() if self._backend.narrow else nullcontext():
            for (steps, trunk), indices in batches.items():
                batch = [calls[index] for index in indices]
                noise = self._stack([call.noise for call in batch])
                results[indices] = run(self._field(trunk, batch), noise, steps).cpu().numpy()
        return results

    def _field(self, trunk: Trunk, batch: list[MotionCall]) -> Field:
        groups: list[Group] = []
        with _one_thread():
            for name, members in groupby(batch, lambda call: call.skill):
                branch, start = self._branches[name], groups[-1][1].stop if groups else 0
                conditions = torch.stack([branch.encode(call.condition) for call in members])
                groups.append((branch, slice(start, start + len(conditions)), self._backend.put(conditions)))
        history = trunk.embed(self._stack([call.history for call in batch]))
        predicts_frames = self._manifest.architecture.prediction == "sample"

        def field(x: Tensor, tau: float) -> Tensor:
            prediction = trunk.predict(history, x, tau, groups)
            return prediction.sub_(x).div_(1 - tau) if predicts_frames else prediction

        return field

    def _stack(self, arrays: list[np.ndarray]) -> Tensor:
        return torch.tensor(np.array(arrays, np.float32), device=self._backend.device)


def _midpoint(field: Field, x: Tensor, steps: int) -> Tensor:
    for step in range(steps):
        middle = field(x, 2 * step / (2 * steps)).mul_(0.5 / steps).add_(x)
        x = field(middle, (2 * step + 1) / (2 * steps)).mul_(1 / steps).add_(x)
    return x


def _find_device(name: str) -> torch.device:
    cards = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", "cuda", *cards] if cards else ["cpu"]
    if name not in present:
        raise InputError(f"device: expected {' or '.join(present)} on this machine, found {name!r}")
    return torch.device(name)


@contextmanager
def _one_thread() -> Iterator[None]:
    """For every product that goes through BLAS, whose bits depend on how it divides the work among threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _no_tf32() -> Iterator[None]:
    """Float32 products keep all their bits, whatever the rest of the process has chosen."""
    chosen = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(chosen)
