"""The batched solver's arithmetic. On a CPU, each operation gives a call the same bits whatever is batched with it."""

import math
import platform
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn import functional

from clawfleet.engine.motion.manifest import Architecture

Linear = Callable[[Tensor], Tensor]  # (calls, tokens, inputs) -> (calls, tokens, outputs)

_TYPICAL_ROWS = 320  # oneDNN chooses a packed layout for this many, and then multiplies any number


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
class Backend:
    """Where, and in which precision, a layer runs."""

    device: torch.device
    dtype: torch.dtype
    architecture: Architecture
    portable: bool = False  # keeps to PyTorch's ordinary operations

    @property
    def kernels(self) -> str:
        """What makes the products: `pytorch`, `onednn` or `compiled`."""
        if self.portable or self.device.type != "cpu":
            return "pytorch"
        if self.dtype == torch.bfloat16 and has_bfloat16():
            return "onednn"
        # A narrow network's products take too little time to be worth the seconds of a compilation.
        return "compiled" if not self.architecture.narrow and can_compile() else "pytorch"

    @property
    def stacked(self) -> bool:
        """Whether whole blocks are compiled, and not only their linear layers."""
        if self.kernels != "compiled" or self.dtype != torch.float32:
            return False
        from clawfleet.engine.motion import compiled

        return compiled.can_stack(self.architecture)

    def put(self, tensor: Tensor) -> Tensor:
        """A copy, never a view of a weight file."""
        return tensor.to(self.device, self.dtype, copy=True)

    def linear(self, weight: Tensor, bias: Tensor, *, gelu: bool = False) -> Linear:
        """A linear layer, perhaps followed by tanh-GELU. It holds the weight once, in the form that it multiplies."""
        weight, bias = weight.to(self.device, self.dtype), self.put(bias)
        if self.device.type == "cuda":
            if gelu:
                return lambda x: functional.gelu(functional.linear(x, weight, bias), approximate="tanh")
            return lambda x: functional.linear(x, weight, bias)
        if self.kernels == "onednn":
            packed = _pack(weight)
            if (
                self.architecture.narrow or gelu or not can_stream(*weight.shape)
            ):  # GELU's bits come from a table of oneDNN's
                return _by_onednn(packed, bias, gelu)
            return _streamed(packed, bias)
        if self.dtype == torch.bfloat16:
            # The same roundings as the instructions make, several times sooner than oneDNN's emulation of them.
            wide = replace(self, dtype=torch.float32).linear(weight, bias, gelu=gelu)
            return lambda x: wide(x.float()).bfloat16()
        if self.kernels == "compiled":
            from clawfleet.engine.motion import compiled

            return compiled.Linear(weight, bias, gelu)
        return _call_by_call(weight, bias, gelu)


@cache
def can_stream(outputs: int, inputs: int) -> bool:
    """Whether the bfloat16 streaming kernel runs on this processor, and gives oneDNN's bits for such a weight."""
    if not has_bfloat16() or not can_compile() or torch.cpu._is_amx_tile_supported():  # AMX's tiles are far quicker
        return False
    from clawfleet.engine.motion import compiled, streaming

    if outputs % streaming.PANEL or inputs % 32 or not compiled.compiles_for("avx512bf16"):
        return False
    noise = torch.randn(outputs + 20, inputs, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight, x, half = noise[:outputs], noise[outputs:], inputs // 2
    # In ten rows the two halves of a sum cancel. What is left is rounding, which tells one order from another.
    weight[:, half:], x[:10, half:] = weight[:, :half].flip(1), -x[:10, :half].flip(1)
    packed, bias = _pack(weight), weight[:, 0] * 1e-5
    return torch.equal(_streamed(packed, bias)(x), _by_onednn(packed, bias)(x))


def _pack(weight: Tensor) -> Tensor:
    """Once, as the weights load: BLAS would repack a matrix at every product."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)


def _by_onednn(packed: Tensor, bias: Tensor, gelu: bool = False) -> Linear:
    multiply = torch.ops.mkldnn._linear_pointwise.default
    activation, algorithm = ("gelu", "tanh") if gelu else ("none", "")
    return lambda x: multiply(x, packed, bias, activation, [], algorithm)


def _streamed(packed: Tensor, bias: Tensor) -> Linear:
    from clawfleet.engine.motion import streaming

    (outputs, inputs), address, bias = packed.shape, torch.ops.mkldnn.data_ptr(packed), bias.float()

    def linear(x: Tensor) -> Tensor:
        x, (*leading, width), rows = x.contiguous(), x.shape, x.numel() // inputs
        if (
            x.dtype != packed.dtype or width != inputs or rows % streaming.ROWS or not rows
        ):  # the kernel trusts its addresses
            raise ValueError(f"cannot multiply {x.dtype} {tuple(x.shape)} by {packed.dtype} {(outputs, inputs)}")
        y = x.new_empty(*leading, outputs)
        streaming.multiply(x.data_ptr(), address, bias.data_ptr(), y.data_ptr(), rows, inputs, outputs)
        return y

    return linear


def _call_by_call(weight: Tensor, bias: Tensor, gelu: bool) -> Linear:
    """One product a call. BLAS picks its kernel by the number of rows, so a single tall product would change bits."""
    columns = weight.T.clone(memory_format=torch.contiguous_format)

    def linear(x: Tensor) -> Tensor:
        y = torch.baddbmm(bias, x, columns.expand(x.shape[0], -1, -1))
        return _gelu(y) if gelu else y

    return linear


def _gelu(x: Tensor) -> Tensor:
    """torch's own kernel finishes a tensor, or a thread's share of it, with a scalar tanh that rounds differently."""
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
