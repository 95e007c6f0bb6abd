"""The network folded for inference: packed matrices, and a table in place of all that depends on τ alone.

The tables replace the adaLN layers, which are 41% of the weights. Condition and history are embedded once a chunk.
"""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from clawfleet.engine.motion.conditions import Condition, encoder_input
from clawfleet.engine.motion.kernels import Backend, Linear, attend
from clawfleet.engine.motion.manifest import FUTURE, HISTORY
from clawfleet.engine.motion.network import NORM_EPS, Block, Control, MotionDiT

if TYPE_CHECKING:
    from clawfleet.engine.motion.compiled import Stack

# A row of the tables. As a tensor of shape (1,) on the device it is data, so one CUDA graph serves every pass.
Time = int | Tensor


class Clock:
    """The times at which a solver asks the network, and their embeddings."""

    def __init__(self, base: MotionDiT, times: Sequence[float]) -> None:
        self.rows = {tau: row for row, tau in enumerate(times)}
        self._embeddings = base.t_embedder(torch.tensor(times))

    def table(self, layers: Iterable[nn.Module], backend: Backend) -> Tensor:
        """(times, vectors, width): the layers' adaLN outputs, as shift, 1 + scale[, gate] for each of their norms."""
        outputs = [layer.get_submodule("adaLN_modulation")(self._embeddings) for layer in layers]
        rows = torch.cat(outputs, 1).unflatten(1, (-1, self._embeddings.shape[1]))
        rows[:, 1::3] += 1
        return backend.put(rows)


class FoldedBlock:
    """A block as a series of operations, for any device, precision and shape."""

    def __init__(self, block: Block, backend: Backend, *, last: bool) -> None:
        self._heads = block.attn.heads
        self._first = HISTORY if last else 0  # nothing reads the last layer's history tokens
        self._qkv, self._proj = _fold(block.attn.qkv, backend), _fold(block.attn.proj, backend)
        self._up, self._down = _fold(block.mlp[0], backend, gelu=True), _fold(block.mlp[2], backend)

    def __call__(self, x: Tensor, modulation: Tensor) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = modulation.unbind()
        y = self._proj(attend(self._qkv(_modulate(x, shift1, scale1)), self._heads, self._first))
        torch.addcmul(x[:, self._first :] if self._first else x, gate1, y, out=y)
        return y.addcmul_(gate2, self._down(self._up(_modulate(y, shift2, scale2))))


class Branch:
    """One skill's control branch."""

    def __init__(self, control: Control, clock: Clock, backend: Backend) -> None:
        self.table = clock.table(control.ctrl_blocks, backend)
        if backend.stacked:
            self.stack = _stack(control.ctrl_blocks, control.zero_linears)
        else:
            self._blocks = _fold_blocks(control.ctrl_blocks, backend)
            self._outputs = [_fold(layer, backend) for layer in control.zero_linears]
        del control.ctrl_blocks, control.zero_linears  # leaves the encoder
        self._control = deepcopy(control)

    def __call__(self, layer: int, x: Tensor, modulation: Tensor) -> Tensor:
        return self._outputs[layer](self._blocks[layer](x, modulation))

    def encode(self, condition: Condition) -> Tensor:
        """One call's condition vector, (1, width), in float32 on the CPU."""
        return self._control.encode(torch.tensor([encoder_input(self._control.network, condition)]))


# Consecutive calls of one skill: its branch, their rows of the batch, their condition vectors (calls, 1, width).
Group = tuple[Branch, slice, Tensor]


class Trunk:
    """One variant of the base. Its first and last layers are float32 in either precision: they are 1% of the work."""

    def __init__(self, base: MotionDiT, clock: Clock, backend: Backend) -> None:
        self.rows = clock.rows
        self._dtype = backend.dtype
        self._table = clock.table(base.blocks, backend)
        self._stack = _stack(base.blocks) if backend.stacked else None
        self._blocks = [] if backend.stacked else _fold_blocks(base.blocks, backend)
        ends = replace(backend, dtype=torch.float32)
        self._input, self._output = _fold(base.in_fc, ends), _fold(base.final_layer.linear, ends)
        self._positions = ends.put(base.pos_enc.pe[0, : HISTORY + FUTURE]).split([HISTORY, FUTURE])
        self._final_table = clock.table([base.final_layer], ends)
        self._time_left = ends.put(torch.tensor([1 - tau for tau in clock.rows]))
        self._predicts_frames = base.architecture.prediction == "sample"

    def embed(self, history: Tensor) -> Tensor:
        return self._input(history).add_(self._positions[0])

    def velocity(
        self, embedded_history: Tensor, x: Tensor, time: Time, groups: Sequence[Group], spare: Executor | None = None
    ) -> Tensor:
        """A `spare` thread runs each of the base's blocks while this one runs the control blocks."""
        z = torch.cat([embedded_history, self._input(x).add_(self._positions[1])], 1).to(self._dtype)
        if self._stack:
            controls = [
                (branch.stack, rows, conditions, _look_up(branch.table, time)) for branch, rows, conditions in groups
            ]
            z = self._stack.run(z, _look_up(self._table, time), controls, spare)
        else:
            z = self._run_blocks(z, time, groups, spare)
        prediction = self._output(_modulate(z.float(), *_look_up(self._final_table, time).unbind()))
        return prediction.sub_(x).div_(self._time_left[time]) if self._predicts_frames else prediction

    def _run_blocks(self, z: Tensor, time: Time, groups: Sequence[Group], spare: Executor | None) -> Tensor:
        vectors = _look_up(self._table, time).split(6)
        controls = [_look_up(branch.table, time).split(6) for branch, _, _ in groups]
        for layer, block in enumerate(self._blocks):
            started = spare and spare.submit(torch.inference_mode()(block), z, vectors[layer])
            changes = [
                (rows, branch(layer, z[rows] + conditions, control[layer]))
                for (branch, rows, conditions), control in zip(groups, controls, strict=True)
            ]
            z = started.result() if started else block(z, vectors[layer])
            for rows, change in changes:
                z[rows].add_(change)
        return z


def _look_up(table: Tensor, time: Time) -> Tensor:
    return table[time] if isinstance(time, int) else table.index_select(0, time)[0]


def _fold(layer: nn.Module, backend: Backend, *, gelu: bool = False) -> Linear:
    return backend.linear(layer.get_parameter("weight"), layer.get_parameter("bias"), gelu=gelu)


def _fold_blocks(blocks: nn.ModuleList, backend: Backend) -> list[FoldedBlock]:
    return [FoldedBlock(cast(Block, block), backend, last=block is blocks[-1]) for block in blocks]


def _stack(blocks: nn.ModuleList, outputs: nn.ModuleList | None = None) -> "Stack":
    from clawfleet.engine.motion.compiled import Stack  # only now is Numba needed

    return Stack(blocks, outputs)


def _modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.layer_norm(x, shift.shape, scale, shift, NORM_EPS)
