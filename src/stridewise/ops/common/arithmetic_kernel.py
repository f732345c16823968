"""Arithmetic on tiles: conversions and matrix multiply-accumulate."""

import triton
import triton.language as tl


@triton.jit
def widen(b_x: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    """Converts to fp32. PAIRS says that the card is NVIDIA's and a thread holds neighbouring
    elements: then bf16 takes one instruction an element, where the compiler spends 1.5."""
    if PAIRS and b_x.dtype == tl.bfloat16:
        b_wide = tl.inline_asm_elementwise(
            "{.reg .b32 t; mov.b32 t, $2; shl.b32 $0, t, 16; and.b32 $1, t, 0xffff0000;}",
            "=r,=r,r", [b_x], tl.float32, True, 2,
        )  # fmt: skip
    else:
        b_wide = b_x.to(tl.float32)
    return b_wide


@triton.jit
def round_to_tf32(b_x: tl.tensor) -> tl.tensor:
    """Rounds to nearest. The tensor cores would drop the low 13 bits, biasing sums towards zero."""
    b_bits = (b_x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(b_x == b_x, b_bits.to(tl.float32, bitcast=True), float("nan"))


@triton.jit
def multiply_add(b_a: tl.tensor, b_b: tl.tensor, b_acc: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    if TF32:
        b_acc = tl.dot(round_to_tf32(b_a), round_to_tf32(b_b), b_acc, input_precision="tf32")
    else:
        b_acc = tl.dot(b_a, b_b, b_acc, input_precision="ieee")
    return b_acc
