"""The device side of strips.

A place is where a tile's strips lie: their positions along the two axes across, their sample, their
first result and first source row, and their mask.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.common.arithmetic_kernel import multiply_add, widen
from stridewise.ops.common.epilogue_kernel import activate, add_bias, add_residual, load_scale
from stridewise.ops.common.indexing_kernel import along_rows, digits, within

if TYPE_CHECKING:
    from stridewise.ops.common.epilogue import Fused
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.conv.common.geometry import Axis, Phasing
    from stridewise.ops.conv.common.strips.arguments import Frame, Strides, Strip


@triton.jit
def locate(frame: "Frame", strip: "Strip", o_run: tl.tensor, o_lane: tl.tensor) -> "Tensors":
    o_first, o_residue, o_strip, o_second, o_sample = digits(o_run, frame.order)
    o_start = o_strip * (strip.LENGTH * strip.spacing) + o_residue
    o_row = o_strip * (strip.LENGTH * strip.STEP // strip.PHASES * strip.spacing)
    o_row += o_residue + strip.origin
    if frame.VEC > 1:
        o_first = o_first * frame.VEC + o_lane % frame.VEC
    return o_first, o_second, o_sample, o_start, o_row, o_run < frame.runs


@triton.jit
def zeros(COUNT: tl.constexpr, b_zero: tl.tensor) -> "Tensors":
    tiles = ()
    for _ in tl.static_range(COUNT):
        tiles = tiles + (b_zero,)
    return tiles


@triton.jit
def load_rows(
    p_source,
    source: "Strides",
    axes: "tuple[Axis, ...]",
    strip: "Strip",
    place: "Tensors",
    moves: "Tensors",  # from a strip's position to the tap's, along each axis across
    o_channel: tl.tensor,
    m_channel: tl.tensor,
) -> "Tensors":
    """The source rows under each strip. What falls in the padding reads as zero."""
    o_first, o_second = place[0] * axes[0].step, place[1] * axes[1].step
    o_strip = o_first * source.first + o_second * source.second
    o_strip = o_strip + place[2] * source.sample + place[4] * source.along
    o_tap = moves[0] * source.first + moves[1] * source.second + o_channel * source.channel
    m_strip = within(o_first + moves[0], axes[0].size) & within(o_second + moves[1], axes[1].size)
    m_strip = m_strip & place[5] & m_channel
    p_strip = p_source + (o_strip + o_tap)
    rows = ()
    for j in tl.static_range(strip.ROWS):
        m_row = m_strip & within(place[4] + j * strip.spacing, strip.size)
        rows = rows + (tl.load(p_strip + j * strip.spacing * source.along, m_row, 0.0),)
    return rows


@triton.jit
def widened(tiles: "Tensors", PAIRS: tl.constexpr) -> "Tensors":
    wide = ()
    for i in tl.static_range(len(tiles)):
        wide = wide + (widen(tiles[i], PAIRS),)
    return wide


@triton.jit
def accumulate(
    sums: "Tensors",
    rows: "Tensors",
    factors: "Tensors",
    strip: "Strip",
    SUMS_ARE_TAPS: tl.constexpr,  # the factors are then y's rows; otherwise they are the taps
    PRODUCT: tl.constexpr,  # "elements", "rows by factors" or "factors by rows"
    TF32: tl.constexpr,
) -> "Tensors":
    """Adds to each sum every factor times the row that joins the two."""
    SUM: tl.constexpr = strip.REACH if SUMS_ARE_TAPS else strip.STEP
    FACTOR: tl.constexpr = strip.STEP if SUMS_ARE_TAPS else strip.REACH
    for i in tl.static_range(len(factors)):
        updated = ()
        for n in tl.static_range(len(sums)):
            b_sum = sums[n]
            if (n * SUM + i * FACTOR + strip.SHIFT) % strip.PHASES == 0:
                b_row = rows[(n * SUM + i * FACTOR + strip.SHIFT) // strip.PHASES]
                if PRODUCT == "elements":
                    b_sum = tl.fma(b_row, factors[i], b_sum)
                elif PRODUCT == "rows by factors":
                    b_sum = multiply_add(b_row, factors[i], b_sum, TF32)
                else:
                    b_sum = multiply_add(factors[i], b_row, b_sum, TF32)
            updated = updated + (b_sum,)
        sums = updated
    return sums


@triton.jit
def locate_results(
    target: "Strides",
    phasings: "tuple[Phasing, ...]",
    phases: "Tensors",
    place: "Tensors",
    o_channel: tl.tensor,
    m_channel: tl.tensor,
) -> "Tensors":
    """The offsets and mask of each strip's first result."""
    o_first, o_second, m_strip = place[0], place[1], place[5]
    if phasings is not None:
        o_first = o_first * phasings[0].phases.value + phases[0]
        o_second = o_second * phasings[1].phases.value + phases[1]
        m_strip = m_strip & (o_first < phasings[0].size) & (o_second < phasings[1].size)
    o_strip = o_first * target.first + o_second * target.second
    o_strip = o_strip + place[2] * target.sample + place[3] * target.along
    return o_strip + o_channel * target.channel, m_strip & m_channel


@triton.jit
def load_results(
    p_y,
    y: "Strides",
    frame: "Frame",
    strip: "Strip",
    place: "Tensors",
    o_channel: tl.tensor,
    m_channel: tl.tensor,
) -> "Tensors":
    """The output's gradient along each strip."""
    o_strip, m_strip = locate_results(y, None, place, place, o_channel, m_channel)
    FLAT: tl.constexpr = frame.SCALAR_ROWS and place[0].shape[0] == 1
    p_strip = p_y + along_rows(o_strip, FLAT)
    grads = ()
    for i in tl.static_range(strip.LENGTH):
        m_row = m_strip & (place[3] + i * strip.spacing < frame.result_size)
        b_row = tl.load(p_strip + i * strip.spacing * y.along, along_rows(m_row, FLAT), 0.0)
        grads = grads + (tl.reshape(b_row, o_strip.shape) if FLAT else b_row,)
    return grads


@triton.jit
def store_results(
    p_result,
    p_bias,
    p_residual,  # with the result's strides
    result: "Strides",
    frame: "Frame",
    strip: "Strip",
    phasings: "tuple[Phasing, ...]",
    phases: "Tensors",
    fused: "Fused",
    place: "Tensors",
    o_channel: tl.tensor,
    m_channel: tl.tensor,
    sums: "Tensors",
) -> None:
    o_strip, m_strip = locate_results(result, phasings, phases, place, o_channel, m_channel)
    if p_bias is not None:
        p_own = p_bias + o_channel * fused.bias_stride
        b_bias = tl.load(p_own, m_channel).to(tl.float32)
        b_scale = load_scale(p_own, m_channel) if fused.SCALED else None
    FLAT: tl.constexpr = frame.SCALAR_ROWS and place[0].shape[0] == 1
    p_strip = p_result + along_rows(o_strip, FLAT)
    for i in tl.static_range(len(sums)):
        o_row = i * strip.spacing * result.along
        m_row = m_strip & (place[3] + i * strip.spacing < frame.result_size)
        b_sum = sums[i]
        if p_bias is not None:
            b_sum = add_bias(b_sum, b_bias, b_scale)
        if p_residual is not None:
            b_sum = add_residual(b_sum, tl.load(p_residual + o_strip + o_row, m_row), fused.alpha)
        b_sum = activate(b_sum, fused.ACTIVATION, fused.slope)
        b_result = along_rows(b_sum.to(p_result.dtype.element_ty), FLAT)
        tl.store(p_strip + o_row, b_result, along_rows(m_row, FLAT))
