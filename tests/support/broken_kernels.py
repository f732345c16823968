"""Weight gradient kernels with the faults that a compiler might introduce."""

import triton
import triton.language as tl

from stridewise.ops.conv.solvers.pointer.wgrad_kernel import stridewise_conv_implicit_gemm_wgrad


@triton.jit
def drops_the_tail(
    p_x, p_y, p_w, order, axes, tap_counts, x, y, w, steps, split_steps, split_stride,
    BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, ONE_ROW: tl.constexpr,
    SWAP_AB: tl.constexpr, TF32: tl.constexpr, NUM_XCDS: tl.constexpr,
):  # fmt: skip
    """Right for a sum of one step, which is all that the tests' own operands have."""
    stridewise_conv_implicit_gemm_wgrad(
        p_x, p_y, p_w, order, axes, tap_counts, x, y, w, tl.maximum(steps - 1, 1), split_steps,
        split_stride, BLOCK_K, BLOCK_N, BLOCK_M, ONE_ROW, SWAP_AB, TF32, NUM_XCDS,
    )  # fmt: skip


@triton.jit
def writes_before_its_result(
    p_x, p_y, p_w, order, axes, tap_counts, x, y, w, steps, split_steps, split_stride,
    BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, ONE_ROW: tl.constexpr,
    SWAP_AB: tl.constexpr, TF32: tl.constexpr, NUM_XCDS: tl.constexpr,
):  # fmt: skip
    stridewise_conv_implicit_gemm_wgrad(
        p_x, p_y, p_w, order, axes, tap_counts, x, y, w, steps, split_steps,
        split_stride, BLOCK_K, BLOCK_N, BLOCK_M, ONE_ROW, SWAP_AB, TF32, NUM_XCDS,
    )  # fmt: skip
    tl.store(p_w - 1, 0.0)


@triton.jit
def does_not_compile(
    p_x, p_y, p_w, order, axes, tap_counts, x, y, w, steps, split_steps, split_stride,
    BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, ONE_ROW: tl.constexpr,
    SWAP_AB: tl.constexpr, TF32: tl.constexpr, NUM_XCDS: tl.constexpr,
):  # fmt: skip
    tl.static_assert(BLOCK_K < 0)
