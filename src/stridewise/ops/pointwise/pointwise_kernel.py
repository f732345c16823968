"""result[i, j] = op(first[i, j], second[i, j]), for any strides.

Arithmetic is stock's, bit for bit: the inputs are rounded to their common dtype, one IEEE operation
is done in fp32, and the outcome is rounded to the common dtype and then to the result's.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.common.epilogue_kernel import activate, activation_backward
from stridewise.ops.common.indexing_kernel import divide, line, walk

if TYPE_CHECKING:
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.common.walks import Divisor
    from stridewise.ops.pointwise.solver import Operand


@triton.jit
def _locate(
    operand: "Operand",
    i_inner: tl.tensor,
    i_outer: tl.tensor,
    INNER: tl.constexpr,
    OUTER: tl.constexpr,
) -> "Tensors":
    """Along an axis on which the operand does not change, its tile has one element. Neighbouring
    threads take neighbouring rows, so the rows are the operand's closest axis in memory."""
    o_tile, m_tile = tl.zeros((1, 1), tl.int32), tl.full((1, 1), 1, tl.int1)
    if operand.ALONG_INNER:
        o_tile, m_tile = walk(operand.inner, i_inner, line(INNER, operand.TRANSPOSED))
    if operand.ALONG_OUTER:
        o_outer, m_outer = walk(operand.outer, i_outer, line(OUTER, not operand.TRANSPOSED))
        o_tile, m_tile = o_tile + o_outer, m_tile & m_outer
    return o_tile, m_tile


@triton.jit
def _load(
    p_operand,
    operand: "Operand",
    i_inner: tl.tensor,
    i_outer: tl.tensor,
    INNER: tl.constexpr,
    OUTER: tl.constexpr,
) -> tl.tensor:
    o_tile, m_tile = _locate(operand, i_inner, i_outer, INNER, OUTER)
    b_tile = tl.load(p_operand + o_tile, m_tile)
    return tl.trans(b_tile) if operand.TRANSPOSED else b_tile


@triton.jit
def _rounded(b_x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The value that `b_x` has in a dtype, as fp32."""
    b_x = b_x.to(tl.float32)
    if DTYPE == "fp16":
        b_x = b_x.to(tl.float16).to(tl.float32)
    elif DTYPE == "bf16":
        b_x = b_x.to(tl.bfloat16).to(tl.float32)
    return b_x


@triton.jit
def stridewise_pointwise(
    p_result,
    p_first,
    p_second,
    operands: "tuple[Operand, ...]",  # in the same order
    inner_tiles: "Divisor",
    slope: float,
    OP: tl.constexpr,
    GATED: tl.constexpr,
    ROUNDINGS: tl.constexpr,  # a bit for each operand that is not already in the common dtype
    COMMON: tl.constexpr,
    PTX: tl.constexpr,  # whether the card is NVIDIA's
    INNER: tl.constexpr,
    OUTER: tl.constexpr,
) -> None:
    i_outer, i_inner = divide(tl.program_id(0), inner_tiles)
    b_x = _load(p_first, operands[1], i_inner, i_outer, INNER, OUTER)
    if OP != "copy" or ROUNDINGS:
        b_x = _rounded(b_x, COMMON if ROUNDINGS & 2 else "fp32")
    if p_second is not None:
        b_y = _load(p_second, operands[2], i_inner, i_outer, INNER, OUTER)
        b_x, b_y = tl.broadcast(b_x, _rounded(b_y, COMMON if ROUNDINGS & 4 else "fp32"))
    if OP == "neg":
        b_x = b_x * -1.0  # Triton's own negation subtracts from 0, which loses the sign of zero
    elif OP == "add":
        b_x = b_x + b_y
    elif OP == "sub":
        b_x = b_x - b_y
    elif OP == "mul":
        b_x = b_x * b_y
    elif OP == "div" and PTX:  # in Triton 3.5, `div_rn` flushes subnormals to zero
        b_x = tl.inline_asm_elementwise(
            "div.rn.f32 $0, $1, $2;", "=f,f,f", [b_x, b_y], tl.float32, True, 1
        )
    elif OP == "div":
        b_x = tl.div_rn(b_x, b_y)
    elif GATED:
        b_x = activate(b_x, OP, slope) * b_y
    elif p_second is not None:
        b_x = activation_backward(b_y, b_x, OP, slope)
    elif OP != "copy":
        b_x = activate(b_x, OP, slope)
    if ROUNDINGS & 1:
        b_x = _rounded(b_x, COMMON)
    o_result, m_result = _locate(operands[0], i_inner, i_outer, INNER, OUTER)
    tl.store(p_result + o_result, b_x.to(p_result.dtype.element_ty), m_result)
