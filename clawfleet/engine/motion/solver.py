"""What the fast solvers share: the folded networks, and the midpoint rule on a float32 state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from clawfleet.engine.motion.calls import MotionCall
from clawfleet.engine.motion.folded import Branch, Clock, Trunk
from clawfleet.engine.motion.kernels import Backend
from clawfleet.engine.motion.modes import no_tf32, side_by_side
from clawfleet.engine.motion.weights import Weights
from clawfleet.errors import InputError

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_LOADERS = 4  # each has a file of 160 MB in memory

Field = Callable[[Tensor, float], Tensor]  # (x, τ) -> velocity, which the next call may overwrite
Rule = Callable[[Field, Tensor, int], Tensor]  # (field, noise, steps) -> result


class Solver(ABC):
    @torch.inference_mode()
    def __init__(
        self, weights: Weights, precision: str = "float32", device: str = "cpu", *, portable: bool = False
    ) -> None:
        if precision not in PRECISIONS:
            raise InputError(f"precision: expected {' or '.join(PRECISIONS)}, found {precision!r}")
        self._manifest = weights.manifest
        architecture = self._manifest.architecture
        self._backend = Backend(find_device(device), PRECISIONS[precision], architecture, portable)
        self.kernels = self._backend.kernels

        skills = self._manifest.skills
        # In bfloat16 the variants have the same matrices, so one base serves every skill.
        merge = precision == "bfloat16" and any(skill.rounded_base for skill in skills.values())
        rounded = {name: skill.rounded_base or merge for name, skill in skills.items()}
        variants = sorted(set(rounded.values()))

        def fold_base(variant: bool) -> tuple[Trunk, Clock]:
            base = weights.base(rounded=variant)
            steps = {skill.nfe_steps for name, skill in skills.items() if rounded[name] == variant}
            clock = Clock(base, sorted({half / (2 * count) for count in steps for half in range(2 * count)}))
            return Trunk(base, clock, self._backend), clock

        def fold_control(name: str) -> Branch:
            return Branch(weights.control(name), bases[rounded[name]][1], self._backend)

        # One thread to a network: BLAS's bits depend on how it divides a product among several.
        loaders = 1 if architecture.narrow or device != "cpu" else min(torch.get_num_threads(), _LOADERS)
        with no_tf32():
            bases = dict(zip(variants, side_by_side(fold_base, variants, loaders), strict=True))
            branches = side_by_side(fold_control, skills, loaders)
        self._branches: dict[str, Branch] = dict(zip(skills, branches, strict=True))
        self._trunks: dict[str, Trunk] = {name: bases[rounded[name]][0] for name in skills}

    def solve(self, calls: Sequence[MotionCall]) -> np.ndarray:
        """Each call's 15 future frames, (calls, 15, 219) float32."""
        with torch.inference_mode(), no_tf32():
            return self._apply(_midpoint, calls)

    def velocity(self, calls: Sequence[MotionCall], tau: float) -> np.ndarray:
        """One pass over each call's history and noise, at a time that the solver visits: a multiple of half a step."""
        with torch.inference_mode(), no_tf32():
            return self._apply(lambda field, noise, steps: field(noise, tau), calls)

    @abstractmethod
    def _apply(self, rule: Rule, calls: Sequence[MotionCall]) -> np.ndarray:
        """Divides the calls into batches, and returns the rule's results in the calls' order."""


def find_device(name: str) -> torch.device:
    cards = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", "cuda", *cards] if cards else ["cpu"]
    if name not in present:
        raise InputError(f"device: expected {' or '.join(present)} on this machine, found {name!r}")
    return torch.device(name)


def stack(arrays: Iterable[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.array(list(arrays), np.float32))


def _midpoint(field: Field, x: Tensor, steps: int) -> Tensor:
    for step in range(steps):
        middle = field(x, 2 * step / (2 * steps)).mul(0.5 / steps).add_(x)
        x = field(middle, (2 * step + 1) / (2 * steps)).mul(1 / steps).add_(x)
    return x
