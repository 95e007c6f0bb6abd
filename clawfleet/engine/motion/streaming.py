"""A matrix product for AVX-512 that fetches the weight's next columns while it multiplies the present ones.

oneDNN waits for each panel of a weight to come from memory, which for a lone call takes as long as the arithmetic.
This kernel reads oneDNN's packed weight and sums in oneDNN's order, so the two can give the same bits.
"""

from itertools import product
from typing import Any

from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils, registry
from numba.extending import intrinsic

ROWS, PANEL = 5, 64  # a tile, which fills 20 of the 32 registers. A call has 15 or 20 tokens.
_RUN = 512  # inputs that oneDNN sums before it starts again from zero
_LANES, _LINE = 16, 64  # float32s in a register; bytes in that, and in a cache line
_INT, _WORD = ir.IntType(64), ir.FloatType()  # a word is a float32, or two bfloat16
_VECTOR, _HALVES = ir.VectorType(_WORD, _LANES), ir.VectorType(ir.IntType(16), _LANES)
_FIRST_LANE = ir.VectorType(ir.IntType(32), _LANES)(None)


def compiles_for(feature: str) -> bool:
    return f"+{feature}" in registry.cpu_target.target_context.codegen().magic_tuple()[2].split(",")


@njit(nogil=True, cache=True)
def multiply(x: int, weight: int, bias: int, y: int, rows: int, inputs: int, outputs: int) -> None:
    """Addresses of x (rows, inputs), weight (outputs / PANEL, inputs, PANEL), bias and y, all float32."""
    _tiles(x, weight, bias, y, rows, inputs, outputs, 4)


@njit(nogil=True, cache=True)
def multiply_bfloat16(x: int, weight: int, bias: int, y: int, rows: int, inputs: int, outputs: int) -> None:
    """The weight's inputs are in pairs: (outputs / PANEL, inputs / 2, PANEL, 2). The bias is float32."""
    _tiles(x, weight, bias, y, rows, inputs, outputs, 2)


@njit(inline="always")
def _tiles(x: int, weight: int, bias: int, y: int, rows: int, inputs: int, outputs: int, size: int) -> None:
    panel_bytes, tiles = inputs * PANEL * size, rows // ROWS
    stride = min(_LINE, -(-4 * PANEL // tiles))  # bytes a word, so that a panel's tiles fetch all of the next
    for column in range(0, outputs, PANEL):
        ahead, own_bias = weight + panel_bytes, bias + 4 * column
        for row in range(0, rows, ROWS):
            left, result = x + row * inputs * size, y + (row * outputs + column) * size
            _tile(left, weight, own_bias, result, inputs, outputs, ahead, stride, size)  # type: ignore[call-arg]
            ahead += stride * inputs * size // 4
        weight += panel_bytes


@intrinsic(prefer_literal=True)
def _tile(typing, x, weight, bias, y, inputs, outputs, ahead, stride, size):  # type: ignore[no-untyped-def]
    return types.void(*[types.int64] * 8, size), lambda _, code, __, values: _emit(code, values[:8], size.literal_value)


def _emit(code: Any, values: list[Any], size: int) -> None:
    """One tile's machine code, for numbers of `size` bytes. No compiler keeps so many sums in registers by itself."""
    x, weight, bias, y, inputs, outputs, ahead, stride = values
    parts, zero = range(PANEL // _LANES), _VECTOR(None)
    cells = list(product(range(ROWS), parts))
    binding.initialize_native_asmparser()

    def at(kind: Any, base: Any, *offsets: tuple[Any, Any]) -> Any:
        for pair in offsets:
            base = code.add(base, code.mul(*(_INT(n) if isinstance(n, int) else n for n in pair)))
        return code.inttoptr(base, kind.as_pointer())

    def instruction(text: str, operands: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return code.asm(kind, text, operands, arguments, side_effect=result == ir.VoidType())

    fused = "vfmadd231ps $3, $2, $0" if size == 4 else "vdpbf16ps $3, $2, $0"
    words, run = code.udiv(code.mul(inputs, _INT(size)), _INT(4)), _INT(_RUN * size // 4)
    totals, sums = ({cell: cgutils.alloca_once_value(code, zero) for cell in cells} for _ in range(2))
    with cgutils.for_range_slice(code, _INT(0), words, run) as (start, _):
        end = code.add(start, run)
        end = code.select(code.icmp_signed("<", end, words), end, words)
        with cgutils.for_range_slice(code, start, end, _INT(1)) as (word, _):
            instruction("prefetcht1 ($0)", "r", ir.VoidType(), at(_WORD, ahead, (word, stride)))
            columns = [code.load(at(_VECTOR, weight, (word, 4 * PANEL), (part, _LINE)), align=4) for part in parts]
            for row in range(ROWS):
                one = code.load(at(_WORD, x, (inputs, row * size), (word, 4)), align=2)
                spread = code.shuffle_vector(code.insert_element(zero, one, _INT(0)), zero, _FIRST_LANE)
                for part, column in enumerate(columns):
                    so_far = code.load(sums[row, part])
                    code.store(instruction(fused, "=v,0,v,v", _VECTOR, so_far, column, spread), sums[row, part])
        for cell in cells:
            code.store(code.fadd(code.load(totals[cell]), code.load(sums[cell])), totals[cell])
            code.store(zero, sums[cell])
    for row, part in cells:
        value = code.fadd(code.load(totals[row, part]), code.load(at(_VECTOR, bias, (part, _LINE)), align=4))
        if size == 2:
            value = instruction("vcvtneps2bf16 $1, $0", "=v,v", _HALVES, value)
        code.store(value, at(value.type, y, (outputs, row * size), (part, _LANES * size)), align=2)
