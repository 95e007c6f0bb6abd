"""The network as the fast solvers run it: the choice of kernels, and layers "folded" for inference.

Folding packs each weight for its kernel, and replaces the adaLN layers (41% of the weights) by tables, since they
depend only on the time τ. The condition and history are embedded once per chunk. On a CPU, every operation gives a call
the same bits whatever else is in its batch.
"""

import math
import platform
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from clawfleet.engine.motion.manifest import FUTURE, HISTORY, Architecture
from clawfleet.engine.motion.network import NORM_EPS, Block, Control, MotionDiT
from clawfleet.engine.motion.skills import Condition, encoder_input

if TYPE_CHECKING:
    from clawfleet.engine.motion.compiled import BlockStack


Linear = Callable[[Tensor], Tensor]  # (calls, tokens, inputs) -> (calls, tokens, outputs)

_TYPICAL_ROWS = 320  # oneDNN chooses a packed layout for this many rows, but then accepts any number


def has_bfloat16() -> bool:
    """Whether this CPU has x86 instructions that multiply in bfloat16, and oneDNN can use them."""
    return (
        platform.machine().lower() in ("x86_64", "amd64")
        and torch.backends.mkldnn.is_available()
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
        and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


@cache
def can_compile() -> bool:
    """Whether the compiled float32 kernels run here."""
    if not find_spec("numba"):  # the motion benchmark also runs without it
        return False
    from clawfleet.engine.motion.compiled import compiles_for

    return compiles_for("avx2") and compiles_for("fma")


@dataclass(frozen=True)
class KernelBackend:
    """The device, precision and kernels that a layer runs with."""

    device: torch.device
    dtype: torch.dtype
    architecture: Architecture
    portable: bool = False  # use only PyTorch's ordinary operations

    @property
    def kernels(self) -> str:
        """Which kernels compute the matrix products: `pytorch`, `onednn` or `compiled`."""
        if self.portable or self.device.type != "cpu":
            return "pytorch"
        if self.dtype == torch.bfloat16 and has_bfloat16():
            return "onednn"
        # A narrow network is too fast to repay the seconds that compiling takes.
        return "compiled" if not self.architecture.narrow and can_compile() else "pytorch"

    @property
    def stacked(self) -> bool:
        """Whether whole blocks are compiled, and not only their linear layers."""
        if self.kernels != "compiled" or self.dtype != torch.float32:
            return False
        from clawfleet.engine.motion import compiled

        return compiled.can_stack(self.architecture)

    def put(self, tensor: Tensor) -> Tensor:
        """Copies a tensor to this device and precision. The result is never a view of a weight file."""
        return tensor.to(self.device, self.dtype, copy=True)

    def linear(self, weight: Tensor, bias: Tensor, *, gelu: bool = False) -> Linear:
        """A linear layer, optionally followed by tanh-GELU. It keeps only the packed copy of the weight."""
        weight, bias = weight.to(self.device, self.dtype), self.put(bias)
        if self.device.type == "cuda":
            if gelu:
                return lambda x: functional.gelu(functional.linear(x, weight, bias), approximate="tanh")
            return lambda x: functional.linear(x, weight, bias)
        if self.kernels == "onednn":
            packed = _pack_for_onednn(weight)
            # The streaming kernel cannot reproduce oneDNN's GELU, which uses a lookup table.
            if self.architecture.narrow or gelu or not can_stream(*weight.shape):
                return _onednn_linear(packed, bias, gelu)
            return _streamed_linear(packed, bias)
        if self.dtype == torch.bfloat16:
            # Rounds as bfloat16 instructions would, and is several times faster than oneDNN's emulation of them.
            wide = replace(self, dtype=torch.float32).linear(weight, bias, gelu=gelu)
            return lambda x: wide(x.float()).bfloat16()
        if self.kernels == "compiled":
            from clawfleet.engine.motion import compiled

            return compiled.CompiledLinear(weight, bias, gelu)
        return _per_call_linear(weight, bias, gelu)


@cache
def can_stream(outputs: int, inputs: int) -> bool:
    """Whether `compiled.multiply_bf16`, the streaming kernel, runs here and gives oneDNN's bits for this shape."""
    if not has_bfloat16() or not can_compile() or torch.cpu._is_amx_tile_supported():  # AMX's tiles are far quicker
        return False
    from clawfleet.engine.motion import compiled

    if outputs % compiled.BF16_PANEL or inputs % 32 or not compiled.compiles_for("avx512bf16"):
        return False
    noise = torch.randn(outputs + 20, inputs, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight, x, half = noise[:outputs], noise[outputs:], inputs // 2
    # In ten rows the two halves of each sum cancel. Only rounding error is left, which reveals the order of summation.
    weight[:, half:], x[:10, half:] = weight[:, :half].flip(1), -x[:10, :half].flip(1)
    packed, bias = _pack_for_onednn(weight), weight[:, 0] * 1e-5
    return torch.equal(_streamed_linear(packed, bias)(x), _onednn_linear(packed, bias)(x))


def _pack_for_onednn(weight: Tensor) -> Tensor:
    """Packs a weight once, at load time. BLAS would repack it for every product."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)


def _onednn_linear(packed: Tensor, bias: Tensor, gelu: bool = False) -> Linear:
    multiply = torch.ops.mkldnn._linear_pointwise.default
    activation, algorithm = ("gelu", "tanh") if gelu else ("none", "")
    return lambda x: multiply(x, packed, bias, activation, [], algorithm)


def _streamed_linear(packed: Tensor, bias: Tensor) -> Linear:
    from clawfleet.engine.motion import compiled

    (outputs, inputs), address, bias = packed.shape, torch.ops.mkldnn.data_ptr(packed), bias.float()

    def linear(x: Tensor) -> Tensor:
        x, (*leading, width), rows = x.contiguous(), x.shape, x.numel() // inputs
        if x.dtype != packed.dtype or width != inputs or rows % compiled.ROWS or not rows:  # the kernel checks nothing
            raise ValueError(f"cannot multiply {x.dtype} {tuple(x.shape)} by {packed.dtype} {(outputs, inputs)}")
        y = x.new_empty(*leading, outputs)
        compiled.multiply_bf16(x.data_ptr(), address, bias.data_ptr(), y.data_ptr(), rows, inputs, outputs)
        return y

    return linear


def _per_call_linear(weight: Tensor, bias: Tensor, gelu: bool) -> Linear:
    """One product per call. BLAS picks its kernel by the number of rows, so one tall product would change bits."""
    columns = weight.T.clone(memory_format=torch.contiguous_format)

    def linear(x: Tensor) -> Tensor:
        y = torch.baddbmm(bias, x, columns.expand(x.shape[0], -1, -1))
        return _gelu(y) if gelu else y

    return linear


def _gelu(x: Tensor) -> Tensor:
    """tanh-GELU. PyTorch's kernel uses a scalar tanh for the last elements, so its rounding depends on the batch."""
    half = x * 0.5
    inner = (x * x).mul_(0.044715 * math.sqrt(2 / math.pi)).add_(math.sqrt(2 / math.pi)).mul_(x)
    return inner.tanh_().mul_(half).add_(half)


def attend(qkv: Tensor, heads: int, first: int) -> Tensor:
    """Attention over (calls, tokens, 3 × width), for the tokens from `first` on. Every reshape here is a view."""
    if qkv.dtype == torch.bfloat16 and qkv.is_cpu:  # at 20 tokens the float32 kernel is quicker, casts included
        return attend(qkv.float(), heads, first).bfloat16()
    query, key, value = qkv.view(*qkv.shape[:2], 3, heads, -1).permute(2, 0, 3, 1, 4).unbind()
    mixed = functional.scaled_dot_product_attention(query[:, :, first:] if first else query, key, value)
    return mixed.transpose(1, 2).flatten(2)


# A row index of the time tables. On a GPU it is a tensor of shape (1,), so that one CUDA graph serves every pass.
Time = int | Tensor


class TimeEmbeddings:
    """The times τ at which a solver evaluates the network, and their embeddings."""

    def __init__(self, base: MotionDiT, times: Sequence[float]) -> None:
        self.rows = {tau: row for row, tau in enumerate(times)}
        self._embeddings = base.t_embedder(torch.tensor(times))

    def table(self, layers: Iterable[nn.Module], backend: KernelBackend) -> Tensor:
        """Precomputes the layers' adaLN outputs, (times, vectors, width): shift, 1 + scale[, gate] for each norm."""
        outputs = [layer.get_submodule("adaLN_modulation")(self._embeddings) for layer in layers]
        rows = torch.cat(outputs, 1).unflatten(1, (-1, self._embeddings.shape[1]))
        rows[:, 1::3] += 1
        return backend.put(rows)


class FoldedBlock:
    """A transformer block made of separate operations, which works for any device, precision and shape."""

    def __init__(self, block: Block, backend: KernelBackend, *, last: bool) -> None:
        self._heads = block.attn.heads
        self._first = HISTORY if last else 0  # nothing reads the last layer's history tokens
        self._qkv, self._proj = _fold(block.attn.qkv, backend), _fold(block.attn.proj, backend)
        self._up, self._down = _fold(block.mlp[0], backend, gelu=True), _fold(block.mlp[2], backend)

    def __call__(self, x: Tensor, modulation: Tensor) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = modulation.unbind()
        y = self._proj(attend(self._qkv(_modulate(x, shift1, scale1)), self._heads, self._first))
        torch.addcmul(x[:, self._first :] if self._first else x, gate1, y, out=y)
        return y.addcmul_(gate2, self._down(self._up(_modulate(y, shift2, scale2))))


class FoldedControl:
    """One skill's control branch."""

    def __init__(self, control: Control, times: TimeEmbeddings, backend: KernelBackend) -> None:
        self.table = times.table(control.ctrl_blocks, backend)
        if backend.stacked:
            self.stack = _stack(control.ctrl_blocks, control.zero_linears)
        else:
            self._blocks = _fold_blocks(control.ctrl_blocks, backend)
            self._outputs = [_fold(layer, backend) for layer in control.zero_linears]
        del control.ctrl_blocks, control.zero_linears  # only the encoder is still needed
        self._control = deepcopy(control)

    def __call__(self, layer: int, x: Tensor, modulation: Tensor) -> Tensor:
        return self._outputs[layer](self._blocks[layer](x, modulation))

    def encode(self, condition: Condition) -> Tensor:
        """One call's condition vector, (1, width), in float32 on the CPU."""
        return self._control.encode(torch.tensor([encoder_input(self._control.network, condition)]))


# Consecutive calls of one skill: its branch, their rows of the batch, their condition vectors (calls, 1, width).
SkillGroup = tuple[FoldedControl, slice, Tensor]


class FoldedBase:
    """One variant of the base network. Its first and last layers, 1% of the work, are always float32."""

    def __init__(self, base: MotionDiT, times: TimeEmbeddings, backend: KernelBackend) -> None:
        self.rows = times.rows
        self._dtype = backend.dtype
        self._table = times.table(base.blocks, backend)
        self._stack = _stack(base.blocks) if backend.stacked else None
        self._blocks = [] if backend.stacked else _fold_blocks(base.blocks, backend)
        float32 = replace(backend, dtype=torch.float32)
        self._input, self._output = _fold(base.in_fc, float32), _fold(base.final_layer.linear, float32)
        self._positions = float32.put(base.pos_enc.pe[0, : HISTORY + FUTURE]).split([HISTORY, FUTURE])
        self._final_table = times.table([base.final_layer], float32)
        self._remaining_time = float32.put(torch.tensor([1 - tau for tau in times.rows]))
        self._predicts_frames = base.architecture.prediction == "sample"

    def embed(self, history: Tensor) -> Tensor:
        return self._input(history).add_(self._positions[0])

    def velocity(
        self,
        embedded_history: Tensor,
        x: Tensor,
        time: Time,
        groups: Sequence[SkillGroup],
        helper: Executor | None = None,
    ) -> Tensor:
        """One network pass. A `helper` thread, if given, runs each base block while this one runs the controls."""
        z = torch.cat([embedded_history, self._input(x).add_(self._positions[1])], 1).to(self._dtype)
        if self._stack:
            controls = [
                (branch.stack, rows, conditions, _look_up(branch.table, time)) for branch, rows, conditions in groups
            ]
            z = self._stack.run(z, _look_up(self._table, time), controls, helper)
        else:
            z = self._run_blocks(z, time, groups, helper)
        prediction = self._output(_modulate(z.float(), *_look_up(self._final_table, time).unbind()))
        return prediction.sub_(x).div_(self._remaining_time[time]) if self._predicts_frames else prediction

    def _run_blocks(self, z: Tensor, time: Time, groups: Sequence[SkillGroup], helper: Executor | None) -> Tensor:
        vectors = _look_up(self._table, time).split(6)
        controls = [_look_up(branch.table, time).split(6) for branch, _, _ in groups]
        for layer, block in enumerate(self._blocks):
            started = helper and helper.submit(torch.inference_mode()(block), z, vectors[layer])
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


def _fold(layer: nn.Module, backend: KernelBackend, *, gelu: bool = False) -> Linear:
    return backend.linear(layer.get_parameter("weight"), layer.get_parameter("bias"), gelu=gelu)


def _fold_blocks(blocks: nn.ModuleList, backend: KernelBackend) -> list[FoldedBlock]:
    return [FoldedBlock(cast(Block, block), backend, last=block is blocks[-1]) for block in blocks]


def _stack(blocks: nn.ModuleList, outputs: nn.ModuleList | None = None) -> "BlockStack":
    from clawfleet.engine.motion.compiled import BlockStack  # imports Numba

    return BlockStack(blocks, outputs)


def _modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.layer_norm(x, shift.shape, scale, shift, NORM_EPS)
