"""The network folded for inference: packed matrices, and a table in place of all that depends on τ alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from clawfleet.engine.motion.conditions import Condition, encoder_input
from clawfleet.engine.motion.kernels import Backend, Linear, attend
from clawfleet.engine.motion.manifest import FUTURE, HISTORY
from clawfleet.engine.motion.network import NORM_EPS, Block, Control, MotionDiT


class Clock:
    """The times at which a solver asks the network, and their embeddings."""

    def __init__(self, base: MotionDiT, times: Sequence[float]) -> None:
        self._times = times
        self._embeddings = base.t_embedder(torch.tensor(times))

    def table(self, modulation: nn.Module, backend: Backend) -> dict[float, tuple[Tensor, ...]]:
        """An adaLN layer's output at each time: (shift, 1 + scale[, gate]) for each of its norms."""
        rows = modulation(self._embeddings).unflatten(1, (-1, self._embeddings.shape[1]))
        rows[:, 1::3] += 1
        return {tau: row.unbind() for tau, row in zip(self._times, backend.put(rows), strict=True)}


class FoldedBlock:
    def __init__(self, block: Block, clock: Clock, backend: Backend, *, last: bool) -> None:
        self._heads = block.attn.heads
        self._first = HISTORY if last else 0  # nothing reads the last layer's history tokens
        self._table = clock.table(block.adaLN_modulation, backend)
        self._qkv, self._proj = _fold(block.attn.qkv, backend), _fold(block.attn.proj, backend)
        self._up, self._down = _fold(block.mlp[0], backend, gelu=True), _fold(block.mlp[2], backend)

    def __call__(self, x: Tensor, tau: float) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = self._table[tau]
        y = self._proj(attend(self._qkv(_modulate(x, shift1, scale1)), self._heads, self._first))
        torch.addcmul(x[:, self._first :] if self._first else x, gate1, y, out=y)
        return y.addcmul_(gate2, self._down(self._up(_modulate(y, shift2, scale2))))


class Branch:
    """One skill's control branch."""

    def __init__(self, control: Control, clock: Clock, backend: Backend) -> None:
        self.blocks = _fold_blocks(control.ctrl_blocks, clock, backend)
        self.outputs = [_fold(layer, backend) for layer in control.zero_linears]
        del control.ctrl_blocks, control.zero_linears  # leaves the encoder
        self._control = control

    def encode(self, condition: Condition) -> Tensor:
        """One call's condition vector, (1, width), in float32 on the CPU."""
        return self._control.encode(torch.tensor([encoder_input(self._control.network, condition)]))


# Consecutive calls of one skill: its branch, their rows of the batch, their condition vectors (calls, 1, width).
Group = tuple[Branch, slice, Tensor]


class Trunk:
    """One variant of the base. Its first and last layers are float32 in either precision: they are 1% of the work."""

    def __init__(self, base: MotionDiT, clock: Clock, backend: Backend) -> None:
        self._dtype = backend.dtype
        self._blocks = _fold_blocks(base.blocks, clock, backend)
        ends = replace(backend, dtype=torch.float32)
        self._input, self._output = _fold(base.in_fc, ends), _fold(base.final_layer.linear, ends)
        self._positions = ends.put(base.pos_enc.pe[0, : HISTORY + FUTURE].clone()).split([HISTORY, FUTURE])
        self._table = clock.table(base.final_layer.adaLN_modulation, ends)

    def embed(self, history: Tensor) -> Tensor:
        return self._input(history).add_(self._positions[0])

    def predict(self, embedded_history: Tensor, noisy: Tensor, tau: float, groups: Sequence[Group]) -> Tensor:
        z = torch.cat([embedded_history, self._input(noisy).add_(self._positions[1])], 1).to(self._dtype)
        for layer, block in enumerate(self._blocks):
            before, z = z, block(z, tau)
            for branch, rows, conditions in groups:
                z[rows].add_(branch.outputs[layer](branch.blocks[layer](before[rows] + conditions, tau)))
        return self._output(_modulate(z.float(), *self._table[tau]))


def _fold(layer: nn.Module, backend: Backend, *, gelu: bool = False) -> Linear:
    return backend.linear(layer.get_parameter("weight"), layer.get_parameter("bias"), gelu=gelu)


def _fold_blocks(blocks: nn.ModuleList, clock: Clock, backend: Backend) -> list[FoldedBlock]:
    return [FoldedBlock(cast(Block, block), clock, backend, last=block is blocks[-1]) for block in blocks]


def _modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.layer_norm(x, shift.shape, scale, shift, NORM_EPS)
