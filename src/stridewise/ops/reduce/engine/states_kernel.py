"""The running state of a reduction: a tuple of tiles, whose meaning depends on KIND.

    "sum"        one accumulator for each term
    "max"        the maximum, or NaN if any term is NaN
    "argmax"     the maximum, and the first index at which it occurs
    "logsumexp"  as in online softmax: the maximum m, and the sum of exp(x - m)
    "moments"    Welford statistics, in shifted form: the count, a shift s near the mean, and the
                 sums of x - s and of its square

Each element of a tile has a state of its own until `reduce_axis` combines them. Terms out of bounds
must be the identity, except for "moments", which reads the mask.

The shift is finite exactly when all the terms are, even where the sums overflow. To that end the
moments are those of x / 16 until `reduce_axis`, since a step adds up to 16 terms. The scale costs
no instruction: it turns a subtraction into a multiply-add.
"""

import triton
import triton.language as tl

from stridewise.ops.common.indexing_kernel import Tensors


@triton.jit
def _larger(b_a: tl.tensor, b_b: tl.tensor) -> tl.tensor:
    return tl.maximum(b_a, b_b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def finite_or_zero(b_top: tl.tensor) -> tl.tensor:
    """What to subtract before `exp`, so that an infinite maximum makes no NaN."""
    return tl.where(tl.abs(b_top) == float("inf"), 0.0, b_top)


@triton.jit
def init_state(first: "Tensors", KIND: tl.constexpr) -> "Tensors":
    """The initial state, built from the first tile's. A maximum may safely see that tile twice."""
    b_zero = tl.zeros(first[1 if KIND == "moments" else 0].shape, tl.float32)
    if KIND == "sum":
        state = (b_zero,)  # type: Tensors
        for _ in tl.static_range(1, len(first)):
            state = state + (b_zero,)
    elif KIND == "logsumexp":
        state = (b_zero - float("inf"), b_zero)
    elif KIND == "moments":
        state = (tl.zeros_like(first[0]), first[1], b_zero, b_zero)
    else:
        state = first
    return state


@triton.jit
def to_state(
    terms: "Tensors", m_tile: tl.tensor, o_index: tl.tensor, KIND: tl.constexpr
) -> "Tensors":
    """The state of a reduction that has seen only these terms."""
    b_zero = tl.zeros(m_tile.shape, tl.float32)
    if KIND == "argmax":
        state = (terms[0], tl.broadcast_to(o_index, m_tile.shape))
    elif KIND == "logsumexp":
        state = (terms[0], b_zero + 1)
    elif KIND == "moments":
        state = (tl.where(m_tile, 1.0, 0.0), terms[0] * (1 / 16), b_zero, b_zero)
    else:
        state = terms
    return state


@triton.jit
def _with_shift(state: "Tensors", b_shift: tl.tensor) -> "Tensors":
    """The same moments about another shift."""
    b_count, b_old, b_sum, b_squares = state
    b_delta = tl.where(b_count > 0, b_old - b_shift, 0.0)
    b_moved = b_sum + b_count * b_delta
    return b_count, b_shift, b_moved, b_squares + b_delta * (b_sum + b_moved)


@triton.jit
def _unless_overflowed(b_sum: tl.tensor) -> tl.tensor:
    """Drops a sum that has overflowed. About a shift near the mean, it is only a correction."""
    return tl.where(tl.abs(b_sum) < float("inf"), b_sum, 0.0)


@triton.jit
def _merged(a: "Tensors", b: "Tensors") -> "Tensors":
    """Merges two sets of moments (the parallel Welford update), about a shift near their mean."""
    b_count, b_from = a[0] + b[0], tl.where(a[0] > 0, a[1], b[1])
    b_gap = tl.where(b[0] > 0, b[1] - b_from, 0.0)
    b_shift = b_from + b_gap * (b[0] / tl.maximum(b_count, 1.0))
    a, b = _with_shift(a, b_shift), _with_shift(b, b_shift)
    return b_count, b_shift, _unless_overflowed(a[2] + b[2]), a[3] + b[3]


@triton.jit
def _choose_shift(b_half_mean: tl.tensor, b_any: tl.tensor) -> tl.tensor:
    """Returns the mean, or one of the terms if they are constant and so large that the square of
    the mean's rounding error would overflow. The mean is passed halved, since rounding may carry it
    past fp32's range."""
    b_gap, b_size = tl.abs(b_half_mean - 0.5 * b_any), tl.abs(b_any)
    return tl.where((b_gap < 5e-6 * b_size) & (b_size > 1e15), b_any, 2 * b_half_mean)


@triton.jit
def combine(a: "Tensors", b: "Tensors", KIND: tl.constexpr, NEXT_TERM: tl.constexpr) -> "Tensors":
    """Combines two states. NEXT_TERM promises that `b` is `to_state` of one term that follows those
    of `a`. Without it, the moments in `b` are unscaled, as `reduce_axis` returns them."""
    if KIND == "sum":
        state = ()  # type: Tensors
        for i in tl.static_range(len(a)):
            state = state + (a[i] + b[i],)
    elif KIND == "max":
        state = (_larger(a[0], b[0]),)
    elif KIND == "argmax":
        m_take = ~(b[0] <= a[0]) & (a[0] == a[0])
        if not NEXT_TERM:
            m_tie = (a[0] == b[0]) | ((a[0] != a[0]) & (b[0] != b[0]))
            m_take = m_take | (m_tie & (b[1] < a[1]))
        state = (tl.where(m_take, b[0], a[0]), tl.where(m_take, b[1], a[1]))
    elif KIND == "logsumexp":
        b_gap = tl.where(a[0] == b[0], 0.0, b[0] - a[0])
        b_scale = tl.exp2(tl.abs(b_gap) * -1.4426950408889634)
        b_sum = tl.where(b_gap > 0, a[1] * b_scale + b[1], a[1] + b[1] * b_scale)
        state = (tl.maximum(a[0], b[0]), b_sum)  # a NaN stays in the sum
    elif NEXT_TERM:
        b_delta = tl.where(b[0] > 0, b[1] - a[1], 0.0)
        state = (a[0] + b[0], a[1], a[2] + b_delta, a[3] + b_delta * b_delta)
    else:
        state = _merged(a, (b[0], b[1] * (1 / 16), b[2] * (1 / 16), b[3] * (1 / 256)))
    return state


@triton.jit
def open_step(state: "Tensors", KIND: tl.constexpr) -> "Tensors":
    """The state that a step accumulates into. The sum of squares restarts at zero, because squares
    that are added one by one to a far larger sum all round the same way."""
    if KIND == "moments":
        b_nothing = tl.full(state[1].shape, -0.0, tl.float32)  # adding -0.0 compiles to nothing
        state = (state[0], state[1], state[2], b_nothing)
    return state


@triton.jit
def close_step(state: "Tensors", step: "Tensors", KIND: tl.constexpr) -> "Tensors":
    """Ends a step. The shift moves to the running mean, so that an outlier costs no precision."""
    if KIND == "moments":
        b_count, b_old, b_sum, b_squares = step
        b_shift = b_old + b_sum * (1 / tl.maximum(b_count, 1.0))
        b_moved = b_sum + b_count * (b_old - b_shift)
        b_squares += (b_old - b_shift) * (b_sum + b_moved)
        step = (b_count, b_shift, b_moved, state[3] + b_squares)
    return step


@triton.jit
def reduce_axis(state: "Tensors", KIND: tl.constexpr, AXIS: tl.constexpr) -> "Tensors":
    """Combines the states along an axis, which stays with size 1."""
    if KIND == "sum":
        result = ()  # type: Tensors
        for i in tl.static_range(len(state)):
            result = result + (tl.sum(state[i], AXIS, keep_dims=True),)
    elif KIND == "moments":
        b_count = tl.sum(state[0], AXIS, keep_dims=True)
        b_scale = 1 / b_count
        b_mean = tl.sum(state[0] * b_scale * state[1] + state[2] * b_scale, AXIS, keep_dims=True)
        b_any = tl.max(tl.where(state[0] > 0, state[1], float("-inf")), AXIS, keep_dims=True)
        b_shift = _choose_shift(0.5 * b_mean, b_any)
        moved = _with_shift(state, b_shift)
        b_sum, b_squares = _sums(moved[2], moved[3], AXIS)
        result = (b_count, b_shift * 16, b_sum * 16, b_squares * 256)
    else:
        b_top = tl.reduce(state[0], AXIS, _larger, keep_dims=True)
        if KIND == "argmax":
            m_top = (state[0] == b_top) | (state[0] != state[0])
            result = (b_top, tl.min(tl.where(m_top, state[1], 0x7FFFFFFF), AXIS, keep_dims=True))
        elif KIND == "logsumexp":
            b_scaled = state[1] * tl.exp(state[0] - finite_or_zero(b_top))
            result = (b_top, tl.sum(b_scaled, AXIS, keep_dims=True))
        else:
            result = (b_top,)
    return result


@triton.jit
def reduce_terms(
    terms: "Tensors",
    m_tile: tl.tensor,
    o_index: tl.tensor,
    count: tl.tensor,
    b_any: tl.tensor,
    KIND: tl.constexpr,
    AXIS: tl.constexpr,
) -> "Tensors":
    """Reduces a tile that holds all `count` terms. `b_any` is any one of them."""
    if KIND == "moments":
        b_shift = _choose_shift(tl.sum(terms[0] * (0.5 / count), AXIS, keep_dims=True), b_any)
        b_delta = tl.where(m_tile, terms[0] - b_shift, 0.0)
        result = (count, b_shift) + _sums(b_delta, b_delta * b_delta, AXIS)
    else:
        result = reduce_axis(to_state(terms, m_tile, o_index, KIND), KIND, AXIS)
    return result


@triton.jit
def _sums(b_first: tl.tensor, b_second: tl.tensor, AXIS: tl.constexpr) -> "Tensors":
    return tl.sum(b_first, AXIS, keep_dims=True), tl.sum(b_second, AXIS, keep_dims=True)


@triton.jit
def mean_and_squares(moments: "Tensors") -> "Tensors":
    """The mean, and the sum of the squared distances from it."""
    b_count, b_shift, b_sum, b_squares = moments
    b_delta = _unless_overflowed(b_sum) * (1 / b_count)
    b_about_mean = b_squares - b_sum * b_delta
    # The shift is within rounding of the mean, so only constant terms leave as little as this.
    b_about_mean = tl.where(b_about_mean < 1e-5 * b_squares, 0.0, b_about_mean)
    # Squares that overflowed may have become NaN. Only the shift shows whether a term was NaN.
    b_overflowed = b_shift * 0.0 + float("inf")
    return b_shift + b_delta, tl.where(tl.abs(b_squares) < float("inf"), b_about_mean, b_overflowed)
