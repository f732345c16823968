"""Values through PyTorch's own ops, against float64."""

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    DEVICE,
    DTYPES,
    ON_GPU,
    assert_right,
    check_convolution,
    exact,
    handle,
    only_ours,
    randn,
    sized,
)
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from stridewise.ops.conv.geometry import Geometry, output_shape

pytestmark = pytest.mark.usefixtures("unchecked_when_interpreted")

LAYOUTS = ["first", "last", "sliced first", "sliced last", "unaligned last", "expanded"]
N, C, S = sized((2, 8, 7), (5, 64, 23))
SAME = ((1, 1), (1, 1), (1, 1), False, (0, 0), 1)

# input, weight, stride, padding, dilation, transposed, output padding, groups
SHAPES = {
    "1-D dilated": ((N, C, 9 * S), (C, C, 7), (1,), (9,), (3,), False, (0,), 1),
    "1-D transposed by 8": ((N, C, S), (C, 16, 16), (8,), (4,), (1,), True, (0,), 1),
    "stem": ((N, 3, 2 * S, 2 * S), (C, 3, 7, 7), (2, 2), (3, 3), (1, 1), False, (0, 0), 1),
    "strided pointwise": ((N, C, S, S), (C, C, 1, 1), (2, 2), (0, 0), (1, 1), False, (0, 0), 1),
    "padding past the filter": (
        (N, C, S, 4),
        (5, C, 1, 2),
        (1, 3),
        (2, 4),
        (1, 1),
        False,
        (0, 0),
        1,
    ),
    "grouped": ((N, 3 * C, S, S), (12, C, 3, 3), (1, 2), (1, 0), (2, 1), False, (0, 0), 3),
    "depthwise times 2": ((N, 3, S, S), (6, 1, 3, 3), (1, 1), (1, 1), (1, 1), False, (0, 0), 3),
    "output padding": ((N, C, S, 5), (C, 6, 3, 2), (2, 3), (1, 0), (1, 2), True, (1, 2), 2),
    "output padding past the stride": ((N, C, S), (C, C, 2), (1,), (0,), (3,), True, (2,), 1),
    "one pixel": ((N, C, 1, 1), (C, C, 3, 3), (1, 1), (1, 1), (1, 1), False, (0, 0), 1),
    "3-D": ((N, C, 3, S, 6), (C, C, 3, 1, 3), (1, 1, 2), (1, 0, 1), (1, 1, 1), False, (0, 0, 0), 1),
    "3-D transposed": (
        (1, C, 3, 4, S),
        (C, 8, 2, 2, 2),
        (2, 2, 2),
        (0, 0, 0),
        (1, 1, 1),
        True,
        (0, 0, 0),
        1,
    ),
}


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("name", SHAPES)
def test_shapes(name, layout):
    dtype = DTYPES[(list(SHAPES).index(name) + (layout == "last")) % 3]
    x_shape, w_shape, *geometry = SHAPES[name]
    x, w = (randn(*shape, dtype=dtype, layout=layout) for shape in (x_shape, w_shape))
    bias = randn(1, output_shape(x_shape, w_shape, Geometry(*geometry))[1], dtype=dtype)[0]
    check_convolution(x, w, bias, geometry, layout)


@pytest.mark.parametrize("operand", ["x", "w", "grad"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_mixed_layouts(layout, operand):
    layouts = {"x": "last", "w": "last", "grad": "last", operand: layout}
    x = randn(N, C, S, S, dtype=torch.bfloat16, layout=layouts["x"])
    w = randn(C, C, 3, 3, dtype=torch.bfloat16, layout=layouts["w"])
    _, trace = check_convolution(x, w, None, SAME, layouts["grad"])
    if "first" not in layout:  # an aligned copy can pay, since the fastest loads need one
        assert max(call.copies for call in trace.calls) <= (ON_GPU and "unaligned" in layout)


@st.composite
def convolutions(draw):
    rank, groups, transposed = (
        draw(st.integers(1, 3)),
        draw(st.sampled_from([1, 1, 2])),
        draw(st.booleans()),
    )

    def each(*values):
        return tuple(draw(st.sampled_from(values)) for _ in range(rank))

    inputs, outputs = (draw(st.sampled_from([1, 3, 8, 24])) for _ in range(2))
    x = (draw(st.integers(1, 3)), groups * inputs, *each(1, 2, 5, 8))
    w = ((groups * inputs, outputs) if transposed else (groups * outputs, inputs)) + each(1, 2, 3)
    extra = each(0, 1) if transposed else each(0)
    geometry = (each(1, 2, 3), each(0, 1, 2), each(1, 2), transposed, extra, groups)
    try:
        output_shape(x, w, Geometry(*geometry))
    except ValueError:
        assume(False)
    return x, w, geometry


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(
    max_examples=sized(15, 6),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(convolutions(), st.lists(st.sampled_from(LAYOUTS), min_size=3, max_size=3))
def test_any_convolution(dtype, convolution, layouts):
    x_shape, w_shape, geometry = convolution
    torch.manual_seed(0)
    x, w = (
        randn(*x_shape, dtype=dtype, layout=layouts[0]),
        randn(*w_shape, dtype=dtype, layout=layouts[1]),
    )
    check_convolution(x, w, None, geometry, layouts[2])


def test_strided_bias_and_the_gradient_of_a_sum():
    x, w, bias = randn(N, C, S, S, layout="last"), randn(C, C, 3, 3), randn(C, 3)[:, 1]
    tensors = [t.requires_grad_() for t in (x, w, bias)]
    doubles = [exact(t).requires_grad_() for t in tensors]
    with only_ours():
        y = F.conv2d(*tensors)
        gradients = torch.autograd.grad(y.sum(), tensors)  # the gradient has every stride 0
    expected = F.conv2d(*doubles)
    for result, answer in zip(
        (y, *gradients), (expected, *torch.autograd.grad(expected.sum(), doubles)), strict=True
    ):
        assert_right(result, answer)


def test_long_bias_gradient():
    x, w = randn(3, 1, sized(3000, 900_000)), randn(5, 1, 1)
    for layout in ("first", "last"):
        check_convolution(x, w, None, ((1,), (0,), (1,), False, (0,), 1), layout)


def test_empty_batch():
    conv = torch.nn.Conv2d(4, 6, 3).to(DEVICE)
    x = torch.empty(0, 4, 8, 8, device=DEVICE, requires_grad=True)
    with only_ours():
        y = conv(x)
        y.backward(torch.empty_like(y))
    assert y.shape == (0, 6, 6, 6)
    assert x.grad.shape == x.shape
    assert not conv.weight.grad.any()
    assert not conv.bias.grad.any()


@pytest.mark.parametrize(("channels", "side"), [(1, 3), (C, 2 * S)])
def test_fp16_weight_gradient_overflows_to_infinity(channels, side):
    """Loss scaling relies on it."""
    x = randn(5, channels, side, side, dtype=torch.float16, layout="last").fill_(100)
    w = randn(8, channels, 1, 1, dtype=torch.float16).requires_grad_()
    with only_ours():
        y = F.conv2d(x, w)
        y.backward(torch.full_like(y, 100))
    assert torch.isposinf(w.grad).all()


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_nan_and_infinity_reach_just_their_own_outputs(value, dtype, precision):
    torch.backends.cudnn.conv.fp32_precision = precision
    x, w = (
        randn(N, C, S, S, dtype=dtype, layout="last"),
        randn(C, C, 3, 3, dtype=dtype, layout="last"),
    )
    x[1, 3, 0, S - 1] = value
    with only_ours():
        y = F.conv2d(x, w, padding=1).cpu()
    expected = F.conv2d(exact(x).cpu(), exact(w).cpu(), padding=1)
    for test in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(test(y), test(expected))


def test_nan_that_no_output_reads_stays_out_of_the_weight_gradient():
    x = randn(N, C, 2 * S + 2, 2 * S + 2, dtype=torch.bfloat16, layout="last")
    x[:, :, -1] = x[:, :, :, -1] = float("nan")
    w = randn(C, C, 3, 3, dtype=torch.bfloat16, layout="last").requires_grad_()
    with only_ours():
        y = F.conv2d(x, w, stride=2)
        y.backward(torch.ones_like(y))
    assert w.grad.isfinite().all()


def test_same_call_gives_the_same_bits():
    x, w = randn(N, C, 3 * S, S, layout="last"), randn(C, C, 3, 3, layout="last")
    runs = []
    for _ in range(2):
        torch.manual_seed(1)
        runs.append(check_convolution(x, w, None, SAME, "last")[0])
    assert all(map(torch.equal, *runs))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["first", "last"])
def test_tf32_operands_are_rounded_to_nearest(layout):
    if not handle().arch.has_tf32:
        pytest.skip("this card has no TF32")
    just_under = 1 + 2**-10 - 2**-13  # truncation would make it 1
    x = randn(32, 64, 32, 32, layout=layout).fill_(just_under).requires_grad_()
    w = randn(64, 64, 3, 3, layout=layout).fill_(just_under).requires_grad_()
    for precision, operand in (("tf32", 1 + 2**-10), ("ieee", just_under)):
        torch.backends.cudnn.conv.fp32_precision = precision
        with only_ours():
            y = F.conv2d(x, w)
            dx, dw = torch.autograd.grad(y, (x, w), torch.full_like(y, just_under))
        for value, terms in (
            (y[0, 0, 0, 0], 576),
            (dx[0, 0, 5, 5], 576),
            (dw[0, 0, 0, 0], 32 * 900),
        ):
            assert value.item() / terms == pytest.approx(operand**2, rel=1e-4)
