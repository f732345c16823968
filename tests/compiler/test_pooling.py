"""Which pooling and interpolation the compile backend takes from Inductor."""

import functools

import pytest
import torch
import torch.nn.functional as F
from compile_helpers import Rewriting, assert_close, check, results_of
from helpers import exact, randn

import stridewise

pytestmark = pytest.mark.usefixtures("unchecked_when_interpreted")


@pytest.fixture(autouse=True)
def _ours_at_any_size(monkeypatch):
    monkeypatch.setenv("STRIDEWISE_BACKEND", "triton")
    monkeypatch.setattr("stridewise.ops.common.costs._MIN_ELEMENTS", 1)


@pytest.mark.parametrize(
    "resize",
    [
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda x: F.interpolate(x, scale_factor=(1.7, 0.6), mode="bicubic"),
        lambda x: F.interpolate(x.flatten(2), 9, mode="linear", align_corners=True),
    ],
)
def test_an_interpolations_gradient_is_ours(resize):
    def function(x, w):
        return resize(F.conv2d(x, w, padding=1)), resize(x)

    tensors = [randn(2, 8, 6, 5), randn(8, 8, 3, 3) / 8]
    _, calls = check(function, tensors)
    assert [call.backend for call in calls if call.op == "interpolate_backward"] == ["triton"] * 2
    forward = [call.op for call in check(function, tensors, False)[1] if call.family == "resample"]
    assert forward == [call.op for call in calls if call.op == "interpolate"]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("settings", [{"scale_factor": 1.7}, {"size": 9, "align_corners": True}])
def test_so_is_a_cubic_forward_pass(settings, dynamic):
    resize = functools.partial(F.interpolate, mode="bicubic", **settings)
    for layout in ("first", "last"):
        x = randn(2, 3, 5, 6, layout=layout)
        _, calls = check(lambda x: resize(x), [x], False, dynamic=dynamic)
        assert [call.op for call in calls] == ["interpolate"]


POOLINGS = {  # with whether it is ours in inference, and in training
    "stem": (lambda x: F.max_pool2d(x, 3, 2, 1), False, True),
    "wide maximum": (lambda x: F.max_pool2d(x, (5, 3), stride=1, padding=[2, 1]), True, True),
    "rounded up": (lambda x: torch.max_pool2d(x, [2], [], 0, 1, True), False, True),
    "halving": (lambda x: F.avg_pool2d(x, 2), False, False),
    "padded average": (lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), False, True),
    "wide average": (lambda x: F.avg_pool2d(x, 4, 1, 2, divisor_override=3), True, True),
    "global": (lambda x: F.adaptive_avg_pool2d(x, 1), False, False),
    "pyramid": (lambda x: F.adaptive_avg_pool2d(x, (2, 2)), True, True),
    "adaptive maximum": (lambda x: F.adaptive_max_pool2d(x, 2), True, True),
    "volume": (lambda x: F.avg_pool3d(x.unflatten(1, (2, 4)), 3, 1, 1), True, True),
}


@pytest.mark.parametrize("name", POOLINGS)
@pytest.mark.parametrize("training", [False, True])
def test_pooling_is_ours_where_inductors_is_slower(name, training):
    pool, *is_ours = POOLINGS[name]
    tensors = [randn(2, 8, 7, 9), randn(8, 8, 1, 1)]
    _, calls = check(lambda x, w: (pool(F.conv2d(x, w)), pool(x)), tensors, training)
    expected = ["pool"] * 2 + ["pool_backward"] * 2 * training if is_ours[training] else []
    assert [c.op for c in calls if (c.family, c.backend) == ("pool", "triton")] == expected


@pytest.mark.parametrize("name", [name for name in POOLINGS if POOLINGS[name][2]])
@pytest.mark.parametrize("backend", ["triton", "vendor"])
def test_a_pooling_graph_serves_other_sizes_on_either_side(name, backend):
    torch.compiler.reset()
    pool = POOLINGS[name][0]
    compiled = torch.compile(pool, backend=Rewriting(), dynamic=True, fullgraph=True)
    results_of(compiled, [randn(2, 8, 7, 9, layout="last")], True)
    stridewise.backends.prefer("pool", backend)
    x = randn(3, 8, 11, 13, layout="last")
    with stridewise.trace() as trace:
        results = results_of(compiled, [x], True)
    assert_close(results, results_of(pool, [exact(x).contiguous()], True))
    assert ("pool_backward", backend) in {(call.op, call.backend) for call in trace.calls}
