"""What a vendor's kernel gets wrong must not reach a program through us."""

import pytest
import torch
import torch.nn.functional as F
from attention_helpers import step
from helpers import DEVICE, ROOT, assert_right, exact, python, randn, with_gradients

import stridewise
from stridewise.core.errors import refusal
from stridewise.device.arch import TARGETS
from stridewise.ops.attention.family import family
from stridewise.ops.attention.policy import refuse_early
from stridewise.ops.conv.cases import ConvCase
from stridewise.ops.conv.family import family as conv
from stridewise.ops.pool.padded_average import in_channels_first
from tests.ops.attention.test_contract import problems

attend = F.scaled_dot_product_attention


def faulty(library, *sizes, target="sm_90", backward=True, causal=False, **options):
    problem = problems(*sizes, **options)[backward]._replace(library=library, causal=causal)
    return family.vendor_is_faulty(problem, TARGETS[target])


def test_attentions_faults_are_told_from_their_neighbours():
    assert faulty("CUDNN", 100, 704, 64)
    assert not faulty("CUDNN", 704, 768, 64)
    assert not faulty("CUDNN", 704, 704, 64, backward=False)
    assert not faulty("CUDNN", 704, 704, 64, causal=True)
    assert not faulty("FLASH", 704, 704, 64)
    assert faulty("EFFICIENT", 10, 10, 16, heads=65536, key_heads=65536, backward=False)
    assert not faulty("EFFICIENT", 10, 10, 16, heads=65535, key_heads=65535)
    assert faulty("EFFICIENT", 9, 9, 512, target="gfx1151")
    assert not faulty("EFFICIENT", 9, 9, 512, target="gfx1201")
    assert not faulty("MATH", 9, 9, 512, target="gfx1151")


def test_convolutions_faults_are_told_from_their_neighbours():
    def faulty(x, w, target):
        ones, zeros = (1,) * (len(w) - 2), (0,) * (len(w) - 2)
        problem = ConvCase("", "", x, w, ones, zeros, ones, False, zeros, 1).problem("first", "fwd")
        return conv.vendor_is_faulty(problem, TARGETS[target])

    assert faulty((1, 514, 2048, 2048), (1, 514, 3, 3), "sm_80")
    assert not faulty((2, 500, 2048, 2048), (1, 500, 3, 3), "sm_80")
    assert faulty((1, 256, 19, 146, 258), (256, 256, 3, 3, 3), "gfx942")
    assert not faulty((1, 256, 19, 146, 258), (256, 256, 3, 3, 3), "sm_90")


def test_the_quick_refusal_lets_them_through():
    def refused(*shape):
        q = torch.empty(shape, dtype=torch.half, device="meta")
        return refusal(refuse_early, q, q, q, False) is not None

    assert [refused(1, 1, 64, 64), refused(65536, 1, 16, 64), refused(1, 65536, 16, 16)] == [
        False
    ] * 3
    assert refused(65535, 1, 16, 64)
    with torch.no_grad():
        assert refused(1, 1, 64, 64)


def check_under_auto(tensors):
    grad = torch.randn_like(tensors[0])
    unit = torch.finfo(grad.dtype).eps
    wide = [exact(t) if t.is_floating_point() else t for t in tensors]
    with stridewise.enabled(), stridewise.trace() as trace:
        results = step(attend, tensors, grad)
    assert [call.backend for call in trace.calls] == ["triton"] * 2, str(trace)
    for result, answer in zip(results, step(attend, wide, grad), strict=True):
        assert (result - answer).abs().max() <= 4 * max(unit, 1e-6) * answer.abs().max()


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("keys", [64, 704])
def test_a_row_of_very_negative_scores_has_a_finite_gradient(keys, masked):
    q, k, v = (0.1 * randn(1, 1, keys, 64, dtype=torch.bfloat16) for _ in "qkv")
    q[0, 0, 3], k = -16, k + 1
    mask = torch.ones(keys, keys, dtype=torch.bool, device=DEVICE) if masked else None
    with stridewise.enabled():
        results = step(attend, (q, k, v, mask)[: 3 + masked], torch.randn_like(q))
    assert all(result.isfinite().all() for result in results)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((65536, 1, 4, 64), torch.half),
        ((1, 65536, 4, 64), torch.half),
        ((1, 65536, 10, 16), torch.float),
    ],
)
def test_any_number_of_batches_or_heads_trains(shape, dtype):
    check_under_auto([randn(*shape, dtype=dtype) for _ in "qkv"])


@pytest.mark.parametrize("settings", [(2, 2, 1), (3, 1, 1, True, False), (7, 1, 3, False, True, 5)])
def test_the_pooling_guard_keeps_channels_last_from_the_kernel(settings):
    def stock(grad, x, *rest):
        layouts.append(x.is_contiguous())
        return torch.ops.aten.avg_pool2d_backward(grad, x, *rest)

    x, layouts = randn(2, 3, 8, 8, layout="last"), []
    grad = torch.randn_like(F.avg_pool2d(x, *settings))
    options = (*settings[3:], *(False, True, None)[len(settings) - 3 :])
    with stridewise.trace() as trace:
        dx = in_channels_first(stock)(grad, x, *[[n, n] for n in settings[:3]], *options)
    assert [(call.op, call.copies) for call in trace.calls] == [("copy", 2)]
    assert_right(
        dx, with_gradients(lambda x: F.avg_pool2d(x, *settings), [exact(x)], exact(grad))[1]
    )
    assert layouts == [True]
    assert dx.stride() == x.stride()


@pytest.mark.parametrize("shape", [(2, 4, 6), (2, 4, 3, 6), (2, 4, 2, 3, 6)], ids=len)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_segmentation_loss_trains_on_channels_last_scores(shape, reduction):
    def loss(scores):
        return F.cross_entropy(scores, labels, reduction=reduction).sum()

    scores, one = randn(*shape, layout="last"), torch.ones((), device=DEVICE)
    labels = torch.randint(4, (2, *shape[2:]), device=DEVICE)
    with stridewise.enabled(keep_channels_last=True):
        results = with_gradients(loss, [scores], one)
    for result, answer in zip(results, with_gradients(loss, [exact(scores)], one), strict=True):
        assert_right(result, answer)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "route",
    ["stridewise.channels_last(model)", "x = x.to(memory_format=torch.channels_last); keep()"],
)
def test_padded_average_pooling_has_the_right_gradient_in_our_layouts(route):
    program = f"""
import copy, torch, stridewise
from torch import nn
torch.backends.cudnn.allow_tf32 = False
keep = lambda: stridewise.enable(keep_channels_last=True)
model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), nn.AvgPool2d(3, 1, 1)).cuda()
x = torch.randn(2, 4, 6, 6, device="cuda", requires_grad=True)
gradient = lambda model, x: torch.autograd.grad(model(x).sin().sum(), x)[0]
expected = gradient(copy.deepcopy(model).double(), x.double())
{route}
print(bool((gradient(model, x) - expected).abs().max() < 1e-4))
model[1] = nn.Identity()
wide = stridewise.channels_first(copy.deepcopy(model)).double()
expected = gradient(wide, x.double().contiguous())
print(bool((gradient(model, x) - expected).abs().max() < 1e-4))
"""
    result = python("-c", program, cwd=ROOT)
    assert result.stdout.split() == ["True"] * 2, result.stderr
