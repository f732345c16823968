"""What a reduction remembers of the terms that it has seen: a tuple of tiles, by its KIND.

    "sum"        a sum for each term
    "max"        the largest, or NaN if any is
    "argmax"     that, and the first index at which it stands
    "logsumexp"  the largest, m, and the sum of exp(x - m)
    "moments"    the count, a pivot p near the mean, and the sums of x - p and of its square

Each position of a tile has a state of its own until `fold` joins them. Terms outside the tensor
must be neutral, except for "moments", which reads the mask.

A pivot is finite just when all the terms are, even where the sums overflow. To that end moments
are those of x / 16 until they are folded, since a step adds up to 16 terms. The scale costs no
instruction: it turns a subtraction into a multiply-add.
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
def begin(first: "Tensors", KIND: tl.constexpr) -> "Tensors":
    """The state before any term, from that of the first. A maximum may see a term twice."""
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
def lift(terms: "Tensors", m_tile: tl.tensor, o_index: tl.tensor, KIND: tl.constexpr) -> "Tensors":
    """The state that has seen just these terms."""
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
def _about(state: "Tensors", b_pivot: tl.tensor) -> "Tensors":
    """The same moments about another pivot."""
    b_count, b_old, b_sum, b_squares = state
    b_shift = tl.where(b_count > 0, b_old - b_pivot, 0.0)
    b_moved = b_sum + b_count * b_shift
    return b_count, b_pivot, b_moved, b_squares + b_shift * (b_sum + b_moved)


@triton.jit
def _unless_overflowed(b_sum: tl.tensor) -> tl.tensor:
    """A sum about a pivot near the mean is only a correction, which can be done without."""
    return tl.where(tl.abs(b_sum) < float("inf"), b_sum, 0.0)


@triton.jit
def _merged(a: "Tensors", b: "Tensors") -> "Tensors":
    """Two sets of moments in one, about a pivot near the mean of both."""
    b_count, b_from = a[0] + b[0], tl.where(a[0] > 0, a[1], b[1])
    b_gap = tl.where(b[0] > 0, b[1] - b_from, 0.0)
    b_pivot = b_from + b_gap * (b[0] / tl.maximum(b_count, 1.0))
    a, b = _about(a, b_pivot), _about(b, b_pivot)
    return b_count, b_pivot, _unless_overflowed(a[2] + b[2]), a[3] + b[3]


@triton.jit
def _pivot(b_half_mean: tl.tensor, b_any: tl.tensor) -> tl.tensor:
    """The mean; or a term, if they are constant and so large that the mean's rounding error would
    overflow when squared. The mean comes halved, since rounding may carry it past fp32's range."""
    b_gap, b_size = tl.abs(b_half_mean - 0.5 * b_any), tl.abs(b_any)
    return tl.where((b_gap < 5e-6 * b_size) & (b_size > 1e15), b_any, 2 * b_half_mean)


@triton.jit
def join(a: "Tensors", b: "Tensors", KIND: tl.constexpr, NEXT_TERM: tl.constexpr) -> "Tensors":
    """Both states in one. NEXT_TERM promises that `b` is one lifted term, later than `a`'s.
    Without it, moments take `b` as `fold` leaves it."""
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
        b_share = tl.exp2(tl.abs(b_gap) * -1.4426950408889634)
        b_sum = tl.where(b_gap > 0, a[1] * b_share + b[1], a[1] + b[1] * b_share)
        state = (tl.maximum(a[0], b[0]), b_sum)  # a NaN stays in the sum
    elif NEXT_TERM:
        b_shift = tl.where(b[0] > 0, b[1] - a[1], 0.0)
        state = (a[0] + b[0], a[1], a[2] + b_shift, a[3] + b_shift * b_shift)
    else:
        state = _merged(a, (b[0], b[1] * (1 / 16), b[2] * (1 / 16), b[3] * (1 / 256)))
    return state


@triton.jit
def open_step(state: "Tensors", KIND: tl.constexpr) -> "Tensors":
    """What a step's terms are joined to. Moments start afresh: squares that are added one by one
    to a far larger sum all round the same way."""
    if KIND == "moments":
        b_nothing = tl.full(state[1].shape, -0.0, tl.float32)  # adding this is no instruction
        state = (state[0], state[1], state[2], b_nothing)
    return state


@triton.jit
def close_step(state: "Tensors", step: "Tensors", KIND: tl.constexpr) -> "Tensors":
    """Also moves a pivot to the mean so far, so that one that was an outlier costs no precision."""
    if KIND == "moments":
        b_count, b_old, b_sum, b_squares = step
        b_pivot = b_old + b_sum * (1 / tl.maximum(b_count, 1.0))
        b_moved = b_sum + b_count * (b_old - b_pivot)
        b_squares += (b_old - b_pivot) * (b_sum + b_moved)
        step = (b_count, b_pivot, b_moved, state[3] + b_squares)
    return step


@triton.jit
def fold(state: "Tensors", KIND: tl.constexpr, AXIS: tl.constexpr) -> "Tensors":
    """Joins the states along an axis, which keeps a side of 1."""
    if KIND == "sum":
        folded = ()  # type: Tensors
        for i in tl.static_range(len(state)):
            folded = folded + (tl.sum(state[i], AXIS, keep_dims=True),)
    elif KIND == "moments":
        b_count = tl.sum(state[0], AXIS, keep_dims=True)
        b_share = 1 / b_count
        b_mean = tl.sum(state[0] * b_share * state[1] + state[2] * b_share, AXIS, keep_dims=True)
        b_any = tl.max(tl.where(state[0] > 0, state[1], float("-inf")), AXIS, keep_dims=True)
        b_pivot = _pivot(0.5 * b_mean, b_any)
        moved = _about(state, b_pivot)
        b_sum, b_squares = _sums(moved[2], moved[3], AXIS)
        folded = (b_count, b_pivot * 16, b_sum * 16, b_squares * 256)
    else:
        b_top = tl.reduce(state[0], AXIS, _larger, keep_dims=True)
        if KIND == "argmax":
            m_top = (state[0] == b_top) | (state[0] != state[0])
            folded = (b_top, tl.min(tl.where(m_top, state[1], 0x7FFFFFFF), AXIS, keep_dims=True))
        elif KIND == "logsumexp":
            b_shares = state[1] * tl.exp(state[0] - finite_or_zero(b_top))
            folded = (b_top, tl.sum(b_shares, AXIS, keep_dims=True))
        else:
            folded = (b_top,)
    return folded


@triton.jit
def fold_terms(
    terms: "Tensors",
    m_tile: tl.tensor,
    o_index: tl.tensor,
    count: tl.tensor,
    b_any: tl.tensor,
    KIND: tl.constexpr,
    AXIS: tl.constexpr,
) -> "Tensors":
    """As `fold` of `lift`, for a tile that holds all `count` terms. `b_any` is one of them."""
    if KIND == "moments":
        b_pivot = _pivot(tl.sum(terms[0] * (0.5 / count), AXIS, keep_dims=True), b_any)
        b_shift = tl.where(m_tile, terms[0] - b_pivot, 0.0)
        folded = (count, b_pivot) + _sums(b_shift, b_shift * b_shift, AXIS)
    else:
        folded = fold(lift(terms, m_tile, o_index, KIND), KIND, AXIS)
    return folded


@triton.jit
def _sums(b_first: tl.tensor, b_second: tl.tensor, AXIS: tl.constexpr) -> "Tensors":
    return tl.sum(b_first, AXIS, keep_dims=True), tl.sum(b_second, AXIS, keep_dims=True)


@triton.jit
def mean_and_squares(moments: "Tensors") -> "Tensors":
    """The mean, and the sum of the squared distances from it."""
    b_count, b_pivot, b_sum, b_squares = moments
    b_shift = _unless_overflowed(b_sum) * (1 / b_count)
    b_about_mean = b_squares - b_sum * b_shift
    # The pivot is within rounding of the mean, so only constant terms leave as little as this.
    b_about_mean = tl.where(b_about_mean < 1e-5 * b_squares, 0.0, b_about_mean)
    # Squares that overflowed may since have become NaN. Only the pivot tells of a term that was.
    b_overflowed = b_pivot * 0.0 + float("inf")
    return b_pivot + b_shift, tl.where(tl.abs(b_squares) < float("inf"), b_about_mean, b_overflowed)
