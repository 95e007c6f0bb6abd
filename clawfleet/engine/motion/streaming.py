"""A bfloat16 matrix product for AVX-512 that fetches the weight's next columns while it multiplies the present ones.

oneDNN waits for each panel of a weight to come from memory, which for a lone call takes as long as the arithmetic.
This kernel reads oneDNN's packed weight and sums in oneDNN's order, so the two can give the same bits.
"""

from itertools import product
from typing import Any

from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

ROWS, PANEL = 5, 64  # a tile, which fills 20 of the 32 registers. A call has 15 or 20 tokens.
_RUN = 512  # inputs that oneDNN sums before it starts again from zero
_SIZE = 2  # bytes in a bfloat16
_LANES, _LINE = 16, 64  # float32s in a register; bytes in that, and in a cache line
_INT, _WORD = ir.IntType(64), ir.FloatType()  # a word is two bfloat16
_VECTOR, _HALVES = ir.VectorType(_WORD, _LANES), ir.VectorType(ir.IntType(16), _LANES)
_FIRST_LANE = ir.VectorType(ir.IntType(32), _LANES)(None)


@njit(nogil=True, cache=True)
def multiply(x: int, weight: int, bias: int, y: int, rows: int, inputs: int, outputs: int) -> None:
    """Addresses of x (rows, inputs), weight (outputs / PANEL, inputs / 2, PANEL, 2), y, and a float32 bias."""
    panel_bytes, tiles = inputs * PANEL * _SIZE, rows // ROWS
    stride = min(_LINE, -(-4 * PANEL // tiles))  # bytes a word, so that a panel's tiles fetch all of the next
    for column in range(0, outputs, PANEL):
        ahead, own_bias = weight + panel_bytes, bias + 4 * column
        for row in range(0, rows, ROWS):
            left, result = x + row * inputs * _SIZE, y + (row * outputs + column) * _SIZE
            _tile(left, weight, own_bias, result, inputs, outputs, ahead, stride)  # type: ignore[call-arg]
            ahead += stride * inputs * _SIZE // 4
        weight += panel_bytes


@intrinsic
def _tile(typing, x, weight, bias, y, inputs, outputs, ahead, stride):  # type: ignore[no-untyped-def]
    return types.void(*[types.int64] * 8), lambda _, code, __, values: _emit(code, values)


def _emit(code: Any, values: list[Any]) -> None:
    """One tile's machine code. No compiler keeps so many sums in registers by itself."""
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

    fused = "vdpbf16ps $3, $2, $0"
    words, run = code.udiv(code.mul(inputs, _INT(_SIZE)), _INT(4)), _INT(_RUN * _SIZE // 4)
    totals, sums = ({cell: cgutils.alloca_once_value(code, zero) for cell in cells} for _ in range(2))
    with cgutils.for_range_slice(code, _INT(0), words, run) as (start, _):
        end = code.add(start, run)
        end = code.select(code.icmp_signed("<", end, words), end, words)
        with cgutils.for_range_slice(code, start, end, _INT(1)) as (word, _):
            instruction("prefetcht1 ($0)", "r", ir.VoidType(), at(_WORD, ahead, (word, stride)))
            columns = [code.load(at(_VECTOR, weight, (word, 4 * PANEL), (part, _LINE)), align=4) for part in parts]
            for row in range(ROWS):
                one = code.load(at(_WORD, x, (inputs, row * _SIZE), (word, 4)), align=2)
                spread = code.shuffle_vector(code.insert_element(zero, one, _INT(0)), zero, _FIRST_LANE)
                for part, column in enumerate(columns):
                    so_far = code.load(sums[row, part])
                    code.store(instruction(fused, "=v,0,v,v", _VECTOR, so_far, column, spread), sums[row, part])
        for cell in cells:
            code.store(code.fadd(code.load(totals[cell]), code.load(sums[cell])), totals[cell])
            code.store(zero, sums[cell])
    for row, part in cells:
        value = code.fadd(code.load(totals[row, part]), code.load(at(_VECTOR, bias, (part, _LINE)), align=4))
        value = instruction("vcvtneps2bf16 $1, $0", "=v,v", _HALVES, value)
        code.store(value, at(value.type, y, (outputs, row * _SIZE), (part, _LANES * _SIZE)), align=2)
