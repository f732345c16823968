"""The device side of `nan_fixup.py`. It rarely has work, so it is simple rather than fast."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.common.epilogue_kernel import activate, add_residual, load_and_add_bias

if TYPE_CHECKING:
    from stridewise.ops.common.epilogue import Fused
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.conv.common.nan_fixup import Reach


@triton.jit
def flag_any_nan(p_flag, sums: "Tensors") -> None:
    b_all = sums[0]
    for i in tl.static_range(1, len(sums)):
        b_all += sums[i]
    total = tl.sum(tl.sum(b_all, 0), 0)
    tl.store(p_flag, 1, total != total)


@triton.jit
def _reached(axis: "Reach", o_at: tl.tensor, i_tap: tl.tensor) -> "Tensors":
    """The source's offsets and mask along one axis."""
    o_landing = o_at * axis.step + axis.origin + i_tap * axis.reach
    o_source = o_landing // axis.phases
    m_source = (o_landing >= 0) & (o_source * axis.phases == o_landing) & (o_source < axis.size)
    return o_source * axis.stride, m_source


@triton.jit
def stridewise_conv_nan_fixup(
    p_flag,
    p_source,
    p_filter,
    p_result,
    p_bias,
    p_residual,  # with the result's strides
    axes: "tuple[Reach, ...]",
    sizes: "Tensors",  # the results, the groups, and a group's result and source channels
    source: "Tensors",  # the strides of sample and channel
    weights: "Tensors",  # of group, result channel and source channel
    result: "Tensors",
    fused: "Fused",
    forced_period: int,
    BLOCK: tl.constexpr,
) -> None:
    count = tl.where((tl.load(p_flag) != 0) | (forced_period != 0), sizes[0], 0)
    for i_block in range(tl.program_id(0), tl.cdiv(count, BLOCK), tl.num_programs(0)):
        o_flat = tl.cast(i_block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        o_rest, o_result, at = o_flat, tl.zeros_like(o_flat), ()
        for i in tl.static_range(3):
            at = at + (o_rest % axes[i].result_size,)
            o_rest //= axes[i].result_size
            o_result += at[i] * axes[i].result_stride
        o_sample, o_out = o_rest // (sizes[1] * sizes[2]), o_rest % (sizes[1] * sizes[2])
        o_group = o_out // sizes[2]
        o_result += o_sample * result[0] + o_out * result[1]
        b_old = tl.load(p_result + o_result, o_flat < count, 0.0).to(tl.float32)
        m_forced = (
            (forced_period != 0) & (o_flat % tl.maximum(forced_period, 1) == 0) & (o_flat < count)
        )
        m_wanted = (b_old != b_old) | m_forced
        if tl.max(m_wanted.to(tl.int32), 0) > 0:
            p_own = p_source + (o_sample * source[0] + o_group * sizes[3] * source[1])
            p_taps = p_filter + (o_group * weights[0] + o_out % sizes[2] * weights[1])
            b_sum = tl.zeros((BLOCK,), tl.float32)
            for k in range(axes[2].taps):
                o_k, m_k = _reached(axes[2], at[2], k)
                for j in range(axes[1].taps):
                    o_j, m_j = _reached(axes[1], at[1], j)
                    for i_tap in range(axes[0].taps):
                        o_i, m_i = _reached(axes[0], at[0], i_tap)
                        m_term = m_wanted & m_k & m_j & m_i
                        o_tap = k * axes[2].tap_stride + j * axes[1].tap_stride
                        o_tap += i_tap * axes[0].tap_stride
                        for c in range(sizes[3]):
                            b_x = tl.load(p_own + (o_k + o_j + o_i + c * source[1]), m_term, 0.0)
                            b_w = tl.load(p_taps + (o_tap + c * weights[2]), m_term, 0.0)
                            b_sum += b_x.to(tl.float32) * b_w.to(tl.float32)
            if p_bias is not None:
                p_own_bias = p_bias + o_out * fused.bias_stride
                b_sum = load_and_add_bias(b_sum, p_own_bias, m_wanted, fused)
            if p_residual is not None:
                b_sum = add_residual(b_sum, tl.load(p_residual + o_result, m_wanted), fused.alpha)
            b_sum = activate(b_sum, fused.ACTIVATION, fused.slope)
            tl.store(p_result + o_result, b_sum.to(p_result.dtype.element_ty), m_wanted)
