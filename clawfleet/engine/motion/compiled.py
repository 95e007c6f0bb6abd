"""CPU kernels compiled by Numba: a float32 linear layer and stack of transformer blocks, and a bfloat16 product.

The float32 kernels need AVX2 or AVX-512. Every output of a product is one chain of fused multiply-adds, in the order of
its inputs. So its bits do not depend on the other rows, on the shape of a tile, or on the version of PyTorch.

A weight is stored as panels of `PANEL` output columns. The next panel is prefetched while one is multiplied, so even a
single call does not wait for memory. The compiled functions take raw addresses, so their callers check every shape.
They are all in this file because Numba's cache notices changes only in the file of the cached function.
"""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from itertools import product
from typing import Any, cast

import numpy as np
import torch
from llvmlite import binding, ir
from numba import carray, njit, types
from numba.core import cgutils, registry
from numba.extending import intrinsic
from torch import Tensor, nn
from torch.nn import functional

from clawfleet.engine.motion.manifest import FUTURE, HISTORY, Architecture
from clawfleet.engine.motion.network import NORM_EPS, Block


def compiles_for(feature: str) -> bool:
    return f"+{feature}" in registry.cpu_target.target_context.codegen().magic_tuple()[2].split(",")


_LANES, _LINE = 16, 64  # float32s in a vector (two AVX2 registers); bytes in a vector, and in a cache line
# A tile's sums fill 10 of AVX2's 16 registers, or 20 of AVX-512's 32. A call has 15 or 20 tokens.
ROWS, PANEL = 5, 64 if compiles_for("avx512f") else 16
_PARTS = PANEL // _LANES
_UNROLL = 4  # inputs per iteration of a tile's loop
_TOKENS = HISTORY + FUTURE
_QUERIES = -(-_TOKENS // _LANES) * _LANES  # the tokens, padded to whole vectors
_PLAIN, _GELU, _GATED = range(3)  # what a tile does with its sums: y = s, y = gelu(s), or y += gate × s
BF16_PANEL = 64  # with ROWS, a bfloat16 tile fills 20 of AVX-512's 32 registers
_BF16_RUN = 512  # inputs that oneDNN sums before it starts a new partial sum
_BF16_BYTES = 2
_int64: Any = np.int64  # Numba would compile a function again for each constant that it is given as a plain int


class CompiledLinear:
    """A linear layer of any shape, perhaps followed by tanh-GELU, for a multiple of `ROWS` rows."""

    def __init__(self, weight: Tensor, bias: Tensor, gelu: bool = False) -> None:
        self._outputs, self._inputs = weight.shape
        self._packed = _pack([(weight, bias)])
        self._epilogue = _GELU if gelu else _PLAIN

    def __call__(self, x: Tensor) -> Tensor:
        *leading, inputs = x.shape
        rows = math.prod(leading)
        if x.dtype != torch.float32 or not x.is_cpu or inputs != self._inputs or rows % ROWS or not rows:
            raise ValueError(f"cannot multiply {x.dtype} {tuple(x.shape)} by float32 {(self._outputs, self._inputs)}")
        x = (functional.pad(x, (0, -inputs % _UNROLL)) if inputs % _UNROLL else x).contiguous()
        y = x.new_empty(*leading, self._outputs + -self._outputs % PANEL)
        _multiply(
            x.data_ptr(), self._packed.data_ptr(), y.data_ptr(), rows, x.shape[-1], y.shape[-1], self._epilogue, 0
        )
        return y[..., : self._outputs].contiguous() if self._outputs % PANEL else y


def can_stack(architecture: Architecture) -> bool:
    """Whether `BlockStack` supports this architecture. 64 is the widest panel, so every processor gives one answer."""
    width, inner = architecture.hidden_dim, int(architecture.hidden_dim * architecture.mlp_ratio)
    return width % 64 == 0 and inner % 64 == 0 and width % (architecture.num_heads * _LANES) == 0


class BlockStack:
    """The blocks of the base, or those of a control branch with the linear layer that follows each."""

    def __init__(self, blocks: nn.ModuleList, outputs: nn.ModuleList | None = None) -> None:
        layers = []
        for number, block in enumerate(blocks):
            layers += [block.get_submodule(name) for name in ("attn.qkv", "attn.proj", "mlp.0", "mlp.2")]
            layers += [outputs[number]] if outputs else []
        inner, width = layers[2].get_parameter("weight").shape
        self._shape = len(blocks), width, inner, cast(Block, blocks[0]).attn.heads
        self._packed = _pack([(layer.get_parameter("weight"), layer.get_parameter("bias")) for layer in layers])
        self._layer_bytes = self._packed.nbytes // len(blocks)
        self._is_branch, self._ones = bool(outputs), torch.ones(width)

    def run(
        self, z: Tensor, vectors: Tensor, controls: Sequence["_ControlInput"], helper: Executor | None = None
    ) -> Tensor:
        """Runs every layer of this base on `z` (calls, tokens, width), which it overwrites. Returns the future tokens.

        `vectors` has six rows for each block: the shift, 1 + scale and gate of the attention, and those of the MLP. If
        there is a `helper` thread, it runs each base block while this thread runs the control blocks.
        """
        (depth, width, inner, heads), calls = self._shape, len(z)
        _require(z, calls or 1, _TOKENS, width)
        _require(vectors, 6 * depth, width)
        groups = []
        for branch, rows, conditions, own_vectors in controls:
            start, stop, _ = rows.indices(calls)
            _require(conditions, max(1, stop - start), 1, width)
            _require(own_vectors, 6 * depth, width)
            if branch._shape != self._shape or not branch._is_branch or stop <= start:
                raise ValueError("a control branch must have the shape of its base, and at least one call")
            groups.append((branch, start, stop - start, conditions.data_ptr(), own_vectors.data_ptr()))

        # The rest works on raw addresses: one PyTorch operation per block would slow a single call by a tenth.
        after, conditioned, changed = z.new_empty(3, *z.shape)
        scratch_size = calls * _TOKENS * (width + max(3 * width, inner)) + (width + _TOKENS) * _QUERIES
        scratch, row, output_bytes = z.new_empty(2 if helper else 1, scratch_size), 4 * width, 4 * width * (width + 1)
        x, y, inputs, outputs = (tensor.data_ptr() for tensor in (z, after, conditioned, changed))
        own_scratch, base_scratch = scratch[0].data_ptr(), scratch[-1].data_ptr()
        for layer in range(depth):
            first = HISTORY if layer == depth - 1 else 0  # nothing reads the last layer's history tokens
            sizes, kept, vector_offset = (width, inner, heads, first), _TOKENS - first, 6 * layer * row
            base = x, self._weights(layer), vectors.data_ptr() + vector_offset, y, base_scratch, calls, *sizes
            started = helper and helper.submit(_block_keeping_alive, (self, z, after, vectors, scratch), *base)
            for branch, start, count, condition, table in groups:
                _add_conditions(x + start * _TOKENS * row, condition, inputs, count, width)
                result = outputs + start * kept * row
                _block(inputs, branch._weights(layer), table + vector_offset, result, own_scratch, count, *sizes)
            if started:
                started.result()
            else:
                _block(*base)
            for branch, start, count, _, _ in groups:
                weight, offset = branch._weights(layer + 1) - output_bytes, start * kept * row
                _multiply(
                    outputs + offset, weight, y + offset, count * kept, width, width, _GATED, self._ones.data_ptr()
                )
            x, y = y, x
        return (after if depth % 2 else z).view(-1)[: calls * FUTURE * width].view(calls, FUTURE, width)

    def _weights(self, layer: int) -> int:
        return self._packed.data_ptr() + layer * self._layer_bytes


# A control branch, its rows of the batch, their condition vectors (calls, 1, width), and its modulation vectors.
_ControlInput = tuple[BlockStack, slice, Tensor, Tensor]


def _block_keeping_alive(owners: object, *arguments: int) -> None:
    """Runs `_block`, holding the tensors behind its addresses in case the calling thread is interrupted."""
    _block(*arguments)


def _require(tensor: Tensor, *shape: int) -> None:
    if tensor.dtype != torch.float32 or not tensor.is_cpu or tensor.shape != shape or not tensor.is_contiguous():
        raise ValueError(f"expected contiguous float32 {shape}, found {tensor.dtype} {tuple(tensor.shape)}")


def _pack(layers: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """Packs each weight as (panels, inputs + 1, PANEL), padded with zeros. A panel's last row is its bias.

    The weights are contiguous and start on a cache line. NumPy allocates them, because it asks Linux for huge pages.
    """
    shapes = [
        (-(-len(weight) // PANEL), weight.shape[1] + -weight.shape[1] % _UNROLL + 1, PANEL) for weight, _ in layers
    ]
    sizes = [math.prod(shape) for shape in shapes]
    memory = torch.from_numpy(np.empty(sum(sizes) + _LANES, np.float32))
    memory = memory[-memory.data_ptr() % _LINE // 4 :][: sum(sizes)]
    for place, shape, (weight, bias) in zip(memory.split(sizes), shapes, layers, strict=True):
        panels, (outputs, inputs) = place.view(shape), weight.shape
        if outputs % PANEL or inputs % _UNROLL:
            weight = functional.pad(weight, (0, -inputs % _UNROLL, 0, -outputs % PANEL))
        panels[:, :-1] = weight.unflatten(0, (-1, PANEL)).transpose(1, 2)
        panels[:, -1] = functional.pad(bias, (0, -outputs % PANEL)).view(-1, PANEL)
    return memory


@njit(nogil=True, cache=True)
def _add_conditions(x: int, conditions: int, y: int, calls: int, width: int) -> None:
    for row in range(calls * _TOKENS):
        token, result = _floats(x + 4 * row * width, width), _floats(y + 4 * row * width, width)
        condition = _floats(conditions + 4 * (row // _TOKENS) * width, width)
        for column in range(width):
            result[column] = token[column] + condition[column]


@njit(nogil=True, cache=True, error_model="numpy")
def _block(
    x: int, weight: int, vectors: int, y: int, scratch: int, calls: int, width: int, inner: int, heads: int, first: int
) -> None:
    """Applies one block to x (calls, tokens, width), and writes the tokens from `first` on to y."""
    row, kept = 4 * width, _TOKENS - first
    plain, gelu, gated, no_gate = _int64(_PLAIN), _int64(_GELU), _int64(_GATED), _int64(0)
    small = scratch + (width + _TOKENS) * _QUERIES * 4
    large = small + calls * _TOKENS * row

    _normalise(x, vectors, small, calls * _TOKENS, width)
    weight = _multiply(small, weight, large, calls * _TOKENS, width, 3 * width, plain, no_gate)
    for call in range(calls):
        _attend(large + call * _TOKENS * 3 * row, small + call * kept * row, scratch, width, heads, first)
        source = _floats(x + (call * _TOKENS + first) * row, kept * width)
        residual = _floats(y + call * kept * row, kept * width)
        for index in range(kept * width):
            residual[index] = source[index]
    weight = _multiply(small, weight, y, calls * kept, width, width, gated, vectors + 2 * row)

    _normalise(y, vectors + 3 * row, small, calls * kept, width)
    weight = _multiply(small, weight, large, calls * kept, width, inner, gelu, no_gate)
    _multiply(large, weight, y, calls * kept, inner, width, gated, vectors + 5 * row)


@njit(nogil=True, cache=True, error_model="numpy")
def _multiply(x: int, weight: int, y: int, rows: int, inputs: int, outputs: int, epilogue: int, gate: int) -> int:
    """Multiplies x (rows, inputs) by a packed weight, into y (rows, outputs). Returns the weight's end address."""
    panel_bytes = (inputs + 1) * PANEL * 4
    stride = min(_LINE, -(-_UNROLL * _LINE * ROWS // rows))  # so that a panel's tiles together prefetch all of the next
    for column in range(0, outputs, PANEL):
        prefetch_at = weight + panel_bytes
        for row in range(0, rows, ROWS):
            left, result = x + 4 * row * inputs, y + 4 * (row * outputs + column)
            _layer_tile((left, weight, result, inputs, outputs, epilogue, gate + 4 * column, prefetch_at, stride))
            prefetch_at += stride * _PARTS * inputs // _UNROLL
        weight += panel_bytes
    return weight


@njit(nogil=True, cache=True)
def multiply_bf16(x: int, weight: int, bias: int, y: int, rows: int, inputs: int, outputs: int) -> None:
    """A bfloat16 product for AVX-512 that prefetches the weight's next panel while it multiplies the current one.

    oneDNN waits for each panel to come from memory, which for a single call takes as long as the arithmetic. This
    kernel reads oneDNN's packed weight and sums in oneDNN's order, so the two can give the same bits. The arguments are
    the addresses of x (rows, inputs), weight (outputs / BF16_PANEL, inputs / 2, BF16_PANEL, 2), a float32 bias and y.
    """
    panel_bytes, tiles = inputs * BF16_PANEL * _BF16_BYTES, rows // ROWS
    stride = min(_LINE, -(-4 * BF16_PANEL // tiles))  # so that a panel's tiles together prefetch all of the next
    for column in range(0, outputs, BF16_PANEL):
        prefetch_at, own_bias = weight + panel_bytes, bias + 4 * column
        for row in range(0, rows, ROWS):
            left, result = x + row * inputs * _BF16_BYTES, y + (row * outputs + column) * _BF16_BYTES
            _bf16_tile((left, weight, own_bias, result, inputs, outputs, prefetch_at, stride))
            prefetch_at += stride * inputs * _BF16_BYTES // 4
        weight += panel_bytes


@njit(error_model="numpy")
def _normalise(x: int, vectors: int, y: int, rows: int, width: int) -> None:
    for row in range(rows):
        _normalise_row((x + 4 * row * width, vectors, y + 4 * row * width, width))


@njit(error_model="numpy")
def _attend(qkv: int, y: int, scratch: int, width: int, heads: int, first: int) -> None:
    """One call's attention. Scores are laid out as (keys, queries), so that the softmax has a query in each lane."""
    size, row, kept = width // heads, 4 * width, _TOKENS - first
    scores, scale = scratch + 4 * width * _QUERIES, np.float32(size**-0.5)
    source, queries = _floats(qkv, _TOKENS * 3 * width), _floats(scratch, width * _QUERIES)
    queries[:] = 0
    for column in range(width):
        for query in range(kept):
            queries[np.uint64(column * _QUERIES + query)] = (
                source[np.uint64((first + query) * 3 * width + column)] * scale
            )
    for start in range(0, width, size):
        for query in range(0, kept, _LANES):
            for key in range(0, _TOKENS, ROWS):
                keys, part = qkv + (3 * key + 1) * row + 4 * start, scratch + 4 * (start * _QUERIES + query)
                result = scores + 4 * (key * _QUERIES + query)
                _strided_tile((keys, 3 * row, 4, part, 4 * _QUERIES, size, result, 4 * _QUERIES))
            _softmax((scores + 4 * query,))
        for column in range(start, start + size, _LANES):
            for query in range(0, kept, ROWS):
                values, result = qkv + 2 * row + 4 * column, y + query * row + 4 * column
                _strided_tile((scores + 4 * query, 4, 4 * _QUERIES, values, 3 * row, _TOKENS, result, row))


@intrinsic
def _pointer(typing, address):  # type: ignore[no-untyped-def]
    return types.CPointer(types.float32)(types.int64), lambda _, code, __, values: code.inttoptr(
        values[0], _FLOAT.as_pointer()
    )


@njit(inline="always")
def _floats(address: int, count: int) -> np.ndarray:
    return carray(_pointer(address), count)  # type: ignore[call-arg]


# The inner loops below are emitted as LLVM vector instructions, since no compiler keeps so many sums in registers.

_INT, _INT32, _FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
_VECTOR, _INT_VECTOR = ir.VectorType(_FLOAT, _LANES), ir.VectorType(_INT32, _LANES)


class _Code:
    """An LLVM builder, with operations on vectors of `_LANES` float32s. An address is an integer."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self._builder = builder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._builder, name)

    def at(self, address: Any, *offsets: tuple[Any, Any]) -> Any:
        """The address, plus the product of each pair."""
        for pair in offsets:
            address = self.add(address, self.mul(*map(_integer, pair)))
        return address

    def read(self, address: Any, kind: ir.Type = _VECTOR, align: int = 4) -> Any:
        return self.load(self.inttoptr(address, kind.as_pointer()), align=align)

    def write(self, address: Any, value: Any, align: int = 4) -> None:
        self.store(value, self.inttoptr(address, value.type.as_pointer()), align=align)

    def broadcast(self, number: Any) -> Any:
        return self.shuffle_vector(self.insert_element(_constant(0), number, _INT(0)), _constant(0), _INT_VECTOR(None))

    def builtin(self, name: str, result: ir.Type, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(cgutils.get_or_insert_function(self.module, kind, f"llvm.{name}"), arguments)

    def instruction(self, text: str, operands: str, result: ir.Type, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.asm(kind, text, operands, arguments, side_effect=result == ir.VoidType())

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return self.builtin(f"fma.v{_LANES}f32", _VECTOR, a, b, c)

    def prefetch(self, address: Any) -> None:
        """Prefetches for reading, into the L2 cache. It never faults, whatever the address."""
        pointer = self.inttoptr(address, ir.IntType(8).as_pointer())
        self.builtin("prefetch.p0", ir.VoidType(), pointer, _INT32(0), _INT32(2), _INT32(1))

    def maximum(self, a: Any, b: Any) -> Any:
        """The larger of each pair of lanes, or `b` if either is NaN."""
        return self.select(self.fcmp_ordered(">", a, b), a, b)

    def total(self, vector: Any) -> Any:
        """The sum of the lanes, in every lane."""
        for bit in 8, 4, 2, 1:
            partners = _INT_VECTOR([lane ^ bit for lane in range(_LANES)])
            vector = self.fadd(vector, self.shuffle_vector(vector, vector, partners))
        return vector

    def exp(self, x: Any) -> Any:
        """2^n × exp(r), by Taylor's series for |r| ≤ ln(2) / 2. x is clamped to ±60, which keeps denormals away."""
        x = self.maximum(_constant(-60), self.select(self.fcmp_ordered("<", _constant(60), x), _constant(60), x))
        rounder = 1.5 * 2**23 + 127  # adding it leaves n + 127, which is 2^n's exponent field, in the lowest bits
        biased = self.fma(x, _constant(1 / math.log(2)), _constant(rounder))
        n, ln2_high = self.fsub(biased, _constant(rounder)), 355 / 512  # few bits, so that n times it is exact
        r = self.fma(n, _constant(ln2_high - math.log(2)), self.fma(n, _constant(-ln2_high), x))
        series = _constant(1 / math.factorial(7))
        for power in reversed(range(7)):
            series = self.fma(series, r, _constant(1 / math.factorial(power)))
        two_to_n = self.shl(self.bitcast(biased, _INT_VECTOR), _INT_VECTOR([23] * _LANES))
        return self.fmul(series, self.bitcast(two_to_n, _VECTOR))

    def gelu(self, x: Any) -> Any:
        """x/2 × (1 + tanh(u)) is x / (1 + exp(−2u))."""
        slope = -2 * math.sqrt(2 / math.pi)
        exponent = self.fmul(self.fma(self.fmul(x, x), _constant(0.044715 * slope), _constant(slope)), x)
        return self.fdiv(x, self.fadd(self.exp(exponent), _constant(1)))

    def variable(self, value: Any) -> Any:
        return cgutils.alloca_once_value(self._builder, value)

    def loop(self, stop: Any, step: int = 1, start: Any = 0) -> Any:
        return cgutils.for_range_slice(self._builder, _integer(start), _integer(stop), _INT(step))


def _integer(value: Any) -> Any:
    return _INT(value) if isinstance(value, int) else value


def _constant(number: float) -> ir.Constant:
    return _VECTOR([float(np.float32(number))] * _LANES)


def _kernel(emit: Any) -> Any:
    """Makes `emit(code, *integers)` callable from compiled code, with the integers as one tuple."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        emit(_Code(builder), *cgutils.unpack_tuple(builder, values[0]))

    return intrinsic(lambda typing, integers: (types.void(types.UniTuple(types.int64, len(integers))), generate))


def _sums(
    code: _Code,
    x: Any,
    x_row: Any,
    x_step: Any,
    weight: Any,
    weight_step: Any,
    inputs: Any,
    parts: int,
    prefetch_at: Any = (),
) -> dict[tuple[int, int], Any]:
    """The product of `ROWS` rows with `parts` vectors of columns, by (row, part). Strides are in bytes."""
    sums = {cell: code.variable(_constant(0)) for cell in product(range(ROWS), range(parts))}
    with code.loop(inputs, _UNROLL) as (start, _):
        for offset in range(_UNROLL):
            index = code.add(start, _INT(offset))
            if prefetch_at and offset % (_UNROLL // parts) == 0:
                address, stride = prefetch_at
                code.prefetch(code.at(address, (code.udiv(index, _INT(_UNROLL // parts)), stride)))
            columns = [code.read(code.at(weight, (index, weight_step), (part, _LINE))) for part in range(parts)]
            for row in range(ROWS):
                number = code.broadcast(code.read(code.at(x, (row, x_row), (index, x_step)), _FLOAT))
                for part, column in enumerate(columns):
                    code.store(code.fma(number, column, code.load(sums[row, part])), sums[row, part])
    return {cell: code.load(variable) for cell, variable in sums.items()}


@_kernel
def _layer_tile(
    code: _Code, x: Any, weight: Any, y: Any, inputs: Any, outputs: Any, epilogue: Any, gate: Any, *prefetch_at: Any
) -> None:
    sums = _sums(code, x, code.mul(inputs, _INT(4)), 4, weight, 4 * PANEL, inputs, _PARTS, prefetch_at)
    places = {(row, part): code.at(y, (outputs, 4 * row), (part, _LINE)) for row, part in sums}
    for (row, part), value in sums.items():
        sums[row, part] = code.fadd(value, code.read(code.at(weight, (inputs, 4 * PANEL), (part, _LINE))))
    with code.if_else(code.icmp_signed("==", epilogue, _INT(_GATED))) as (gated, ungated):
        with gated:
            for (row, part), place in places.items():
                code.write(place, code.fma(code.read(code.at(gate, (part, _LINE))), sums[row, part], code.read(place)))
        with ungated:
            for cell, place in places.items():
                code.write(place, sums[cell])
    with code.if_then(code.icmp_signed("==", epilogue, _INT(_GELU))), code.loop(ROWS) as (row, _):
        for part in range(_PARTS):
            place = code.at(y, (code.mul(row, outputs), 4), (part, _LINE))
            code.write(place, code.gelu(code.read(place)))


@_kernel
def _bf16_tile(
    code: _Code, x: Any, weight: Any, bias: Any, y: Any, inputs: Any, outputs: Any, prefetch_at: Any, stride: Any
) -> None:
    """One tile of `multiply_bf16`. A word is a pair of bfloat16s, which is loaded as one float32."""
    binding.initialize_native_asmparser()
    parts, zero = range(BF16_PANEL // _LANES), _constant(0)
    cells = list(product(range(ROWS), parts))
    words, run = code.udiv(code.mul(inputs, _INT(_BF16_BYTES)), _INT(4)), _BF16_RUN * _BF16_BYTES // 4
    totals, sums = ({cell: code.variable(zero) for cell in cells} for _ in range(2))
    with code.loop(words, run) as (start, _):
        end = code.add(start, _INT(run))
        with code.loop(code.select(code.icmp_signed("<", end, words), end, words), start=start) as (word, _):
            upcoming = code.inttoptr(code.at(prefetch_at, (word, stride)), _FLOAT.as_pointer())
            code.instruction("prefetcht1 ($0)", "r", ir.VoidType(), upcoming)
            columns = [code.read(code.at(weight, (word, 4 * BF16_PANEL), (part, _LINE))) for part in parts]
            for row in range(ROWS):
                pair = code.broadcast(code.read(code.at(x, (inputs, row * _BF16_BYTES), (word, 4)), _FLOAT, align=2))
                for part, column in enumerate(columns):
                    so_far = code.load(sums[row, part])
                    total = code.instruction("vdpbf16ps $3, $2, $0", "=v,0,v,v", _VECTOR, so_far, column, pair)
                    code.store(total, sums[row, part])
        for cell in cells:
            code.store(code.fadd(code.load(totals[cell]), code.load(sums[cell])), totals[cell])
            code.store(zero, sums[cell])
    for row, part in cells:
        value = code.fadd(code.load(totals[row, part]), code.read(code.at(bias, (part, _LINE))))
        value = code.instruction("vcvtneps2bf16 $1, $0", "=v,v", ir.VectorType(ir.IntType(16), _LANES), value)
        code.write(code.at(y, (outputs, row * _BF16_BYTES), (part, _LANES * _BF16_BYTES)), value, align=2)


@_kernel
def _strided_tile(
    code: _Code, x: Any, x_row: Any, x_step: Any, weight: Any, weight_step: Any, inputs: Any, y: Any, y_row: Any
) -> None:
    for (row, _), value in _sums(code, x, x_row, x_step, weight, weight_step, inputs, 1).items():
        code.write(code.at(y, (row, y_row)), value)


@_kernel
def _softmax(code: _Code, scores: Any) -> None:
    """Softmax over the keys, in place, for one vector of queries."""
    largest, total = code.variable(code.read(scores)), code.variable(_constant(0))
    with code.loop(_TOKENS) as (key, _):
        code.store(code.maximum(code.read(code.at(scores, (key, 4 * _QUERIES))), code.load(largest)), largest)
    with code.loop(_TOKENS) as (key, _):
        place = code.at(scores, (key, 4 * _QUERIES))
        weight = code.exp(code.fsub(code.read(place), code.load(largest)))
        code.write(place, weight)
        code.store(code.fadd(code.load(total), weight), total)
    share = code.fdiv(_constant(1), code.load(total))
    with code.loop(_TOKENS) as (key, _):
        place = code.at(scores, (key, 4 * _QUERIES))
        code.write(place, code.fmul(code.read(place), share))


@_kernel
def _normalise_row(code: _Code, x: Any, vectors: Any, y: Any, width: Any) -> None:
    """Layer norm, with the shift at `vectors` and the scale after it."""
    count, total, squares = (
        code.broadcast(code.sitofp(width, _FLOAT)),
        code.variable(_constant(0)),
        code.variable(_constant(0)),
    )
    with code.loop(width, _LANES) as (column, _):
        code.store(code.fadd(code.load(total), code.read(code.at(x, (column, 4)))), total)
    mean = code.fdiv(code.total(code.load(total)), count)
    with code.loop(width, _LANES) as (column, _):
        centred = code.fsub(code.read(code.at(x, (column, 4))), mean)
        code.store(code.fma(centred, centred, code.load(squares)), squares)
    variance = code.fadd(code.fdiv(code.total(code.load(squares)), count), _constant(NORM_EPS))
    inverse = code.fdiv(_constant(1), code.builtin(f"sqrt.v{_LANES}f32", _VECTOR, variance))
    with code.loop(width, _LANES) as (column, _):
        normal = code.fmul(code.fsub(code.read(code.at(x, (column, 4))), mean), inverse)
        shift, scale = (code.read(code.at(vectors, (width, 4 * vector), (column, 4))) for vector in (0, 1))
        code.write(code.at(y, (column, 4)), code.fma(normal, scale, shift))
