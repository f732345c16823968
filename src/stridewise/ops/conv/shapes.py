"""The shape of a convolution's output, and which arguments are valid."""

from __future__ import annotations

from collections.abc import Sequence

Ints = Sequence[int]


def output_shape(
    x: Ints,
    w: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    padding_after: Ints | None = None,
) -> tuple[int, ...]:
    """Raises `ValueError` for arguments that make no convolution."""
    rank = len(w) - 2
    if not 1 <= rank <= 3 or len(x) != len(w):
        raise ValueError("input and weight must both have 3, 4 or 5 dimensions")
    after = padding if padding_after is None else padding_after
    if any(len(values) != rank for values in (stride, padding, after, dilation, output_padding)):
        raise ValueError("a setting has the wrong number of values")
    if min(*stride, *dilation, groups) < 1 or min(*padding, *after, *output_padding) < 0:
        raise ValueError("a setting is out of range")
    if 0 in w or 0 in x[1:]:
        raise ValueError("a dimension other than the batch is empty")
    if w[0] % groups or x[1] != (w[0] if transposed else w[1] * groups):
        raise ValueError("the channels of input and weight do not match")
    sizes = []
    totals = map(sum, zip(padding, after, strict=True))
    for n, taps, s, p, d, extra in zip(
        x[2:], w[2:], stride, totals, dilation, output_padding, strict=True
    ):
        window = d * (taps - 1) + 1
        if transposed and extra >= max(s, d):
            raise ValueError("the output padding is too large")
        sizes.append((n - 1) * s - p + window + extra if transposed else (n + p - window) // s + 1)
    if any(n < 1 for n in sizes):  # `min` would tie a compiled graph to the order of its sizes
        raise ValueError("the output would be empty")
    return (x[0], w[1] * groups if transposed else w[0], *sizes)
