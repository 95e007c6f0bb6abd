"""AdamW alone, as in the paper, or with Muon on the blocks' matrices, which suits a short training.

Muon: momentum whose matrix updates are made orthogonal. torch has it only from 2.9, and one matrix at a time.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from clawfleet.training.config import Schedule

_MOMENTUM = 0.9


class Muon:
    def __init__(self, matrices: Iterable[Tensor]) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        self._groups = list(by_shape.values())
        self.momenta = [group[0].new_zeros(len(group), *shape) for shape, group in by_shape.items()]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Applies the gradients and clears them."""
        for group, momentum in zip(self._groups, self.momenta, strict=True):
            gradients = torch.stack([matrix.grad for matrix in group])  # type: ignore[misc]
            momentum.lerp_(gradients, 1 - _MOMENTUM)
            for matrix, update in zip(group, orthogonalise(gradients.lerp_(momentum, _MOMENTUM)), strict=True):
                matrix.sub_(update, alpha=rate)
                matrix.grad = None


def orthogonalise(matrices: Tensor) -> Tensor:
    """(B, m, n) matrices with their singular values taken near 1, by Keller Jordan's Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(4):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


_TIMED_SHARE = 0.03  # of Adam's rate, for what depends on τ: a gait is all but fixed by its history and command


class Optimiser:
    def __init__(self, model: nn.Module, schedule: Schedule, steps: int) -> None:
        self._schedule, self._steps = schedule, steps
        matrices, timed, rest = _groups(model) if schedule.muon_rate else ([], [], list(model.parameters()))
        self._muon = Muon(matrices)
        self._adam = torch.optim.AdamW(
            [{"params": rest}, {"params": timed}],
            betas=(0.9, 0.98 if schedule.muon_rate else 0.999),
            weight_decay=schedule.weight_decay,
            fused=True,
        )

    def step(self, step: int) -> None:
        """Applies the gradients and clears them. Steps count from 0."""
        schedule = self._schedule
        scale = min((step + 1) / max(schedule.warmup, 1), (1 - step / self._steps) ** schedule.decay)
        for group, share in zip(self._adam.param_groups, (1, _TIMED_SHARE), strict=True):
            group["lr"] = schedule.rate * share * scale
        self._adam.step()
        self._adam.zero_grad()
        self._muon.step(schedule.muon_rate * scale)

    def state(self) -> dict[str, Any]:
        return {"adam": self._adam.state_dict(), "muon": self._muon.momenta}

    def restore(self, state: dict[str, Any]) -> None:
        self._adam.load_state_dict(state["adam"])
        for momentum, stored in zip(self._muon.momenta, state["muon"], strict=True):
            momentum.copy_(stored)


def _groups(model: nn.Module) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """The blocks' matrices, what depends on τ, and the rest."""
    matrices: list[Tensor] = []
    timed: list[Tensor] = []
    rest: list[Tensor] = []
    for name, parameter in model.named_parameters():
        if "t_embedder" in name or name.endswith("adaLN_modulation.1.weight"):
            timed.append(parameter)
        elif parameter.ndim == 2 and ("blocks" in name or "zero_linears" in name):
            matrices.append(parameter)
        else:
            rest.append(parameter)
    return matrices, timed, rest
