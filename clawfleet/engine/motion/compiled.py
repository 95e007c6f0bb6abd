"""Float32 kernels for AVX2 and AVX-512, compiled by Numba: a linear layer, and a whole stack of transformer blocks.

Every output of a product is one chain of fused multiply-adds, in the order of its inputs. So its bits do not depend
on the other rows, on the shape of a tile, or on the version of PyTorch.

A weight is stored as panels of `PANEL` output columns. While one panel is multiplied, the next is prefetched, so that
even a lone call does not wait for memory. The compiled functions take addresses and trust them; `Linear` and `Stack`
check every shape. Numba's cache notices changes to one file only, so all that it compiles is in this one.
"""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from itertools import product
from typing import Any, cast

import numpy as np
import torch
from llvmlite import ir
from numba import carray, njit, types
from numba.core import cgutils, registry
from numba.extending import intrinsic
from torch import Tensor, nn
from torch.nn import functional

from clawfleet.engine.motion.manifest import FUTURE, HISTORY, Architecture
from clawfleet.engine.motion.network import NORM_EPS, Block


def compiles_for(feature: str) -> bool:
    return f"+{feature}" in registry.cpu_target.target_context.codegen().magic_tuple()[2].split(",")


_LANES, _LINE = 16, 64  # float32s in a vector, which is two registers of AVX2; bytes in that, and in a cache line
# A tile's sums fill 10 of AVX2's 16 registers, or 20 of AVX-512's 32. A call has 15 or 20 tokens.
ROWS, PANEL = 5, 64 if compiles_for("avx512f") else 16
_PARTS = PANEL // _LANES
_UNROLL = 4  # inputs for each turn of a tile's loop
_TOKENS = HISTORY + FUTURE
_QUERIES = -(-_TOKENS // _LANES) * _LANES  # the tokens, padded to whole vectors
_PLAIN, _GELU, _GATED = range(3)  # what a tile does with its sums: y = s, y = gelu(s), or y += gate × s
_int64: Any = np.int64  # Numba would compile a function again for each constant that it is given as a plain int


class CompiledLinear:
    """A linear layer of any shape, perhaps followed by tanh-GELU, for a multiple of `ROWS` rows."""

    def __init__(self, weight: Tensor, bias: Tensor, gelu: bool = False) -> None:
        self._outputs, self._inputs = weight.shape
        self._packed = _pack([(weight, bias)])
        self._finish = _GELU if gelu else _PLAIN

    def __call__(self, x: Tensor) -> Tensor:
        *leading, inputs = x.shape
        rows = math.prod(leading)
        if x.dtype != torch.float32 or not x.is_cpu or inputs != self._inputs or rows % ROWS or not rows:
            raise ValueError(f"cannot multiply {x.dtype} {tuple(x.shape)} by float32 {(self._outputs, self._inputs)}")
        x = (functional.pad(x, (0, -inputs % _UNROLL)) if inputs % _UNROLL else x).contiguous()
        y = x.new_empty(*leading, self._outputs + -self._outputs % PANEL)
        _multiply(x.data_ptr(), self._packed.data_ptr(), y.data_ptr(), rows, x.shape[-1], y.shape[-1], self._finish, 0)
        return y[..., : self._outputs].contiguous() if self._outputs % PANEL else y


def can_stack(architecture: Architecture) -> bool:
    """Whether `Stack` takes its blocks. The answer is the same on every processor: 64 is the widest panel."""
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

    def run(self, z: Tensor, vectors: Tensor, controls: Sequence["Control"], spare: Executor | None = None) -> Tensor:
        """The future tokens after every layer of this base. It overwrites `z`, which is (calls, tokens, width).

        `vectors` has six rows for each block: the shift, 1 + scale and gate of the attention, and those of the MLP.
        A `spare` thread runs each of the base's blocks while this one runs the control blocks.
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

        # From here on there are only addresses: a PyTorch operation for each block would cost a lone call a tenth.
        after, conditioned, changed = z.new_empty(3, *z.shape)
        room = calls * _TOKENS * (width + max(3 * width, inner)) + (width + _TOKENS) * _QUERIES
        scratch, row, output_bytes = z.new_empty(2 if spare else 1, room), 4 * width, 4 * width * (width + 1)
        x, y, inputs, outputs = (tensor.data_ptr() for tensor in (z, after, conditioned, changed))
        own_scratch, base_scratch = scratch[0].data_ptr(), scratch[-1].data_ptr()
        for layer in range(depth):
            first = HISTORY if layer == depth - 1 else 0  # nothing reads the last layer's history tokens
            sizes, kept, six = (width, inner, heads, first), _TOKENS - first, 6 * layer * row
            base = x, self._weights(layer), vectors.data_ptr() + six, y, base_scratch, calls, *sizes
            started = spare and spare.submit(_block_holding, (self, z, after, vectors, scratch), *base)
            for branch, start, count, condition, table in groups:
                _add_conditions(x + start * _TOKENS * row, condition, inputs, count, width)
                result = outputs + start * kept * row
                _block(inputs, branch._weights(layer), table + six, result, own_scratch, count, *sizes)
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


# A branch, its rows of the batch, their condition vectors (calls, 1, width), and its vectors.
Control = tuple[BlockStack, slice, Tensor, Tensor]


def _block_holding(owners: object, *arguments: int) -> None:
    """Keeps the owners of the addresses alive, even if the thread that asked for the block is interrupted."""
    _block(*arguments)


def _require(tensor: Tensor, *shape: int) -> None:
    if tensor.dtype != torch.float32 or not tensor.is_cpu or tensor.shape != shape or not tensor.is_contiguous():
        raise ValueError(f"expected contiguous float32 {shape}, found {tensor.dtype} {tuple(tensor.shape)}")


def _pack(layers: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """Each weight as (panels, inputs + 1, PANEL), padded with zeros. A panel's last row is its bias.

    They lie end to end from the start of a cache line, in an array of NumPy's, which asks Linux for huge pages.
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
    """x (calls, tokens, width) through one block, into y, which has the tokens from `first` on."""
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
def _multiply(x: int, weight: int, y: int, rows: int, inputs: int, outputs: int, finish: int, gate: int) -> int:
    """x (rows, inputs) by a packed weight, into y (rows, outputs). Returns the address at which the weight ends."""
    panel_bytes = (inputs + 1) * PANEL * 4
    stride = min(_LINE, -(-_UNROLL * _LINE * ROWS // rows))  # so that a panel's tiles together prefetch all of the next
    for column in range(0, outputs, PANEL):
        ahead = weight + panel_bytes
        for row in range(0, rows, ROWS):
            left, result = x + 4 * row * inputs, y + 4 * (row * outputs + column)
            _layer_tile((left, weight, result, inputs, outputs, finish, gate + 4 * column, ahead, stride))
            ahead += stride * _PARTS * inputs // _UNROLL
        weight += panel_bytes
    return weight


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


# The rest is written as LLVM's vector instructions. No compiler keeps so many sums in registers by itself.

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
            address = self.add(address, self.mul(*(_INT(n) if isinstance(n, int) else n for n in pair)))
        return address

    def read(self, address: Any, kind: ir.Type = _VECTOR) -> Any:
        return self.load(self.inttoptr(address, kind.as_pointer()), align=4)

    def write(self, address: Any, value: Any) -> None:
        self.store(value, self.inttoptr(address, value.type.as_pointer()), align=4)

    def spread(self, number: Any) -> Any:
        return self.shuffle_vector(self.insert_element(_all(0), number, _INT(0)), _all(0), _INT_VECTOR(None))

    def builtin(self, name: str, result: ir.Type, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(cgutils.get_or_insert_function(self.module, kind, f"llvm.{name}"), arguments)

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return self.builtin(f"fma.v{_LANES}f32", _VECTOR, a, b, c)

    def prefetch(self, address: Any) -> None:
        """For reading, into the second-level cache. It never faults, whatever the address."""
        pointer = self.inttoptr(address, ir.IntType(8).as_pointer())
        self.builtin("prefetch.p0", ir.VoidType(), pointer, _INT32(0), _INT32(2), _INT32(1))

    def larger(self, a: Any, b: Any) -> Any:
        """`b` if either is NaN."""
        return self.select(self.fcmp_ordered(">", a, b), a, b)

    def total(self, vector: Any) -> Any:
        """The sum of the lanes, in every lane."""
        for bit in 8, 4, 2, 1:
            partners = _INT_VECTOR([lane ^ bit for lane in range(_LANES)])
            vector = self.fadd(vector, self.shuffle_vector(vector, vector, partners))
        return vector

    def exp(self, x: Any) -> Any:
        """2^n × exp(r), by Taylor's series for |r| ≤ ln(2) / 2. x is clamped to ±60, which keeps denormals away."""
        x = self.larger(_all(-60), self.select(self.fcmp_ordered("<", _all(60), x), _all(60), x))
        rounder = 1.5 * 2**23 + 127  # adding it leaves n + 127, which is 2^n's exponent field, in the lowest bits
        biased = self.fma(x, _all(1 / math.log(2)), _all(rounder))
        n, ln2_high = self.fsub(biased, _all(rounder)), 355 / 512  # few bits, so that n times it is exact
        r = self.fma(n, _all(ln2_high - math.log(2)), self.fma(n, _all(-ln2_high), x))
        series = _all(1 / math.factorial(7))
        for power in reversed(range(7)):
            series = self.fma(series, r, _all(1 / math.factorial(power)))
        two_to_n = self.shl(self.bitcast(biased, _INT_VECTOR), _INT_VECTOR([23] * _LANES))
        return self.fmul(series, self.bitcast(two_to_n, _VECTOR))

    def gelu(self, x: Any) -> Any:
        """x/2 × (1 + tanh(u)) is x / (1 + exp(−2u))."""
        slope = -2 * math.sqrt(2 / math.pi)
        exponent = self.fmul(self.fma(self.fmul(x, x), _all(0.044715 * slope), _all(slope)), x)
        return self.fdiv(x, self.fadd(self.exp(exponent), _all(1)))

    def variable(self, value: Any) -> Any:
        return cgutils.alloca_once_value(self._builder, value)

    def loop(self, stop: Any, step: int = 1) -> Any:
        stop = _INT(stop) if isinstance(stop, int) else stop
        return cgutils.for_range_slice(self._builder, _INT(0), stop, _INT(step))


def _all(number: float) -> ir.Constant:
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
    ahead: Any = (),
) -> dict[tuple[int, int], Any]:
    """The product of `ROWS` rows with `parts` vectors of columns, by (row, part). Strides are in bytes."""
    sums = {cell: code.variable(_all(0)) for cell in product(range(ROWS), range(parts))}
    with code.loop(inputs, _UNROLL) as (start, _):
        for offset in range(_UNROLL):
            index = code.add(start, _INT(offset))
            if ahead and offset % (_UNROLL // parts) == 0:
                address, stride = ahead
                code.prefetch(code.at(address, (code.udiv(index, _INT(_UNROLL // parts)), stride)))
            columns = [code.read(code.at(weight, (index, weight_step), (part, _LINE))) for part in range(parts)]
            for row in range(ROWS):
                number = code.spread(code.read(code.at(x, (row, x_row), (index, x_step)), _FLOAT))
                for part, column in enumerate(columns):
                    code.store(code.fma(number, column, code.load(sums[row, part])), sums[row, part])
    return {cell: code.load(variable) for cell, variable in sums.items()}


@_kernel
def _layer_tile(
    code: _Code, x: Any, weight: Any, y: Any, inputs: Any, outputs: Any, finish: Any, gate: Any, *ahead: Any
) -> None:
    sums = _sums(code, x, code.mul(inputs, _INT(4)), 4, weight, 4 * PANEL, inputs, _PARTS, ahead)
    places = {(row, part): code.at(y, (outputs, 4 * row), (part, _LINE)) for row, part in sums}
    for (row, part), value in sums.items():
        sums[row, part] = code.fadd(value, code.read(code.at(weight, (inputs, 4 * PANEL), (part, _LINE))))
    with code.if_else(code.icmp_signed("==", finish, _INT(_GATED))) as (gated, ungated):
        with gated:
            for (row, part), place in places.items():
                code.write(place, code.fma(code.read(code.at(gate, (part, _LINE))), sums[row, part], code.read(place)))
        with ungated:
            for cell, place in places.items():
                code.write(place, sums[cell])
    with code.if_then(code.icmp_signed("==", finish, _INT(_GELU))), code.loop(ROWS) as (row, _):
        for part in range(_PARTS):
            place = code.at(y, (code.mul(row, outputs), 4), (part, _LINE))
            code.write(place, code.gelu(code.read(place)))


@_kernel
def _strided_tile(
    code: _Code, x: Any, x_row: Any, x_step: Any, weight: Any, weight_step: Any, inputs: Any, y: Any, y_row: Any
) -> None:
    for (row, _), value in _sums(code, x, x_row, x_step, weight, weight_step, inputs, 1).items():
        code.write(code.at(y, (row, y_row)), value)


@_kernel
def _softmax(code: _Code, scores: Any) -> None:
    """In place, over the keys, for one vector of queries."""
    largest, total = code.variable(code.read(scores)), code.variable(_all(0))
    with code.loop(_TOKENS) as (key, _):
        code.store(code.larger(code.read(code.at(scores, (key, 4 * _QUERIES))), code.load(largest)), largest)
    with code.loop(_TOKENS) as (key, _):
        place = code.at(scores, (key, 4 * _QUERIES))
        weight = code.exp(code.fsub(code.read(place), code.load(largest)))
        code.write(place, weight)
        code.store(code.fadd(code.load(total), weight), total)
    share = code.fdiv(_all(1), code.load(total))
    with code.loop(_TOKENS) as (key, _):
        place = code.at(scores, (key, 4 * _QUERIES))
        code.write(place, code.fmul(code.read(place), share))


@_kernel
def _normalise_row(code: _Code, x: Any, vectors: Any, y: Any, width: Any) -> None:
    """Layer norm, with the shift at `vectors` and the scale after it."""
    count, total, squares = code.spread(code.sitofp(width, _FLOAT)), code.variable(_all(0)), code.variable(_all(0))
    with code.loop(width, _LANES) as (column, _):
        code.store(code.fadd(code.load(total), code.read(code.at(x, (column, 4)))), total)
    mean = code.fdiv(code.total(code.load(total)), count)
    with code.loop(width, _LANES) as (column, _):
        centred = code.fsub(code.read(code.at(x, (column, 4))), mean)
        code.store(code.fma(centred, centred, code.load(squares)), squares)
    variance = code.fadd(code.fdiv(code.total(code.load(squares)), count), _all(NORM_EPS))
    inverse = code.fdiv(_all(1), code.builtin(f"sqrt.v{_LANES}f32", _VECTOR, variance))
    with code.loop(width, _LANES) as (column, _):
        normal = code.fmul(code.fsub(code.read(code.at(x, (column, 4))), mean), inverse)
        shift, scale = (code.read(code.at(vectors, (width, 4 * vector), (column, 4))) for vector in (0, 1))
        code.write(code.at(y, (column, 4)), code.fma(normal, scale, shift))
