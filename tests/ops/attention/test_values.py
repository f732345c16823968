"""Attention and its gradients against the math backend in float64."""

import pytest
import torch
import torch.nn.functional as F
from attention_helpers import assert_near, check, qkv, seeded, some_mask, step
from helpers import DEVICE, DTYPES, any_view, exact, only_ours, randn, sized
from hypothesis import given, settings
from hypothesis import strategies as st

from stridewise.runtime.dispatch import planner

pytestmark = [
    pytest.mark.usefixtures("unchecked_when_interpreted"),
]

LONG, SHORT = sized((150, 70), (1100, 333))
HALF = torch.float16


@pytest.mark.parametrize("dtype", DTYPES)
def test_plain(dtype):
    check(*qkv(2, 2, SHORT, LONG, 64, dtype))


@pytest.mark.parametrize("lengths", [(LONG, LONG), (SHORT, LONG), (LONG, SHORT), (3, LONG)])
def test_causal_starts_at_the_top_left(lengths):
    check(*qkv(1, 2, *lengths, 32, HALF), is_causal=True)


@pytest.mark.parametrize(
    ("head_dim", "value_dim"),
    [(1, 3), (20, 20), (72, 72), (80, 40), (128, 128), (192, 128), (384, 384), (512, 512)],
)
def test_head_sizes(head_dim, value_dim):
    """Vendors' kernels have corrupted images at 384 and 512."""
    check(*qkv(1, 1, SHORT, SHORT + 3, head_dim, torch.bfloat16, value_dim=value_dim))


@pytest.mark.gpu
@pytest.mark.parametrize("boolean", [False, True])
@pytest.mark.parametrize("head_dim", [128, 256, 384, 512])
def test_a_mask_fits_in_shared_memory_beside_wide_heads(head_dim, boolean):
    """A kernel that does not fit is set aside with a warning, which fails a test."""
    mask = some_mask(512, 512) if boolean else randn(512, 512, dtype=HALF)
    check(*qkv(1, 2, 512, 512, head_dim, HALF), mask)


@pytest.mark.parametrize(("key_heads", "head_dim"), [(1, 32), (2, 32), (2, 512)])
def test_grouped_queries(key_heads, head_dim):
    tensors = qkv(1, 4, SHORT, SHORT, head_dim, HALF, key_heads)
    check(*tensors, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize("scale", [0.0, -0.3, 2.0])
def test_any_scale(scale):
    check(*qkv(1, 1, SHORT, SHORT, 16), some_mask(SHORT, SHORT), scale=scale)


@pytest.mark.parametrize("keys", [sized(144, 1024), LONG + 1])
@pytest.mark.parametrize("kept", ["bhqk", "qk", "b11k", "1h1k", "b1q1"])
@pytest.mark.parametrize("boolean", [True, False])
def test_masks_broadcast_and_an_additive_one_has_a_gradient(boolean, kept, keys):
    shape = [{"b": 2, "h": 2, "q": SHORT, "k": keys, "1": 1}[letter] for letter in kept]
    mask = some_mask(*shape) if boolean else randn(*shape)
    check(*qkv(2, 2, SHORT, keys, 16), mask)


def test_a_window_bias_sums_its_gradient_over_a_large_batch():
    check(*qkv(sized(40, 600), 1, 9, 9, 16), randn(1, 1, 9, 9))


def test_strided_operands_and_gradient():
    packed = randn(2, SHORT, 3, 2, 32, dtype=HALF)
    q, k, v = packed.permute(2, 0, 3, 1, 4)
    mask = some_mask(SHORT, 2 * SHORT)[:, ::2].t()
    check(q, k, v, mask, grad=randn(1, 1, 1, 1, dtype=HALF).expand(q.shape))


def test_operands_that_are_read_element_by_element():
    q, k, v = qkv(2, 2, SHORT, SHORT, 32, HALF)
    check(q, k.mT.contiguous().mT, randn(*v.shape, dtype=HALF, layout="unaligned"))


@pytest.mark.parametrize(
    ("leading", "key_leading"), [((), ()), ((3,), (3,)), ((2, 2), (1, 1)), ((2, 2, 1), (2, 2, 1))]
)
def test_other_ranks_and_broadcast_keys(leading, key_leading):
    keys = [randn(*key_leading, 11, 16) for _ in "kv"]
    check(randn(*leading, 20, 16), *keys, randn(*leading[-1:], 20, 11))


@settings(max_examples=sized(20, 8), derandomize=True, deadline=None, database=None)
@given(st.data())
def test_any_attention(data):
    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(0)
    batch, key_heads, group, dtype = one_of(1, 2), one_of(1, 2), one_of(1, 3), one_of(*DTYPES)
    queries, keys, head_dim = one_of(19, 1, 5, 70), one_of(33, 2, 7, 130), one_of(16, 5, 40)
    q, grad = (any_view(data, (batch, key_heads * group, queries, head_dim), dtype) for _ in "qg")
    k, v = (any_view(data, (batch, key_heads, keys, head_dim), dtype) for _ in "kv")
    masking = one_of("additive", "boolean", "causal", None)
    mask = any_view(data, (one_of(batch, 1), 1, one_of(queries, 1), keys), dtype)
    masks = {"additive": [mask], "boolean": [mask < 0.5]}.get(masking, [])
    check(q, k, v, *masks, grad=grad, is_causal=masking == "causal", enable_gqa=group > 1)


@pytest.mark.parametrize(("queries", "head_dim"), [(1, 128), (5, 80), (1, 512)])
def test_decoding_splits_the_keys(queries, head_dim):
    keys = sized(200, 5000)
    mask = some_mask(1, 7, queries, keys)
    mask[:, :, :, :130] = mask[:, 3] = False  # whole splits are hidden, and so is one head
    _, trace = check(*qkv(1, 7, queries, keys, head_dim, HALF, 1), mask, enable_gqa=True)
    assert trace.calls[0].solver == "decode"


@pytest.mark.parametrize(("queries", "head_dim"), [(1, 64), (5, 80), (8, 512)])
def test_decoding_from_a_short_cache_is_one_launch_with_no_workspace(
    monkeypatch, queries, head_dim
):
    plans, solve = [], planner.solve
    monkeypatch.setattr(planner, "solve", lambda *a: plans.append(solve(*a)) or plans[-1])
    mask = some_mask(2, 6, queries, 29)
    mask[:, 3] = False
    check(*qkv(2, 6, queries, 29, head_dim, HALF, 2), mask, enable_gqa=True)
    decoding = {
        (len(p.launches), p.workspace_bytes) for p in plans if p.candidate.solver == "decode"
    }
    assert decoding == {(1, 0)}


@pytest.mark.parametrize("queries", [8, 20])
def test_a_row_that_sees_no_key_is_zero(queries):
    mask = torch.zeros(1, 1, queries, 8, dtype=torch.bool, device=DEVICE)
    mask[..., :4, :4] = True
    tensors = qkv(1, 1, queries, 8, 8)
    for hiding in (
        mask,
        torch.zeros_like(mask, dtype=torch.float32).masked_fill(~mask, -torch.inf),
    ):
        (out, dq, *_), _ = check(*tensors, hiding)
        assert not out[..., 4:, :].any()
        assert not dq[..., 4:, :].any()


@pytest.mark.parametrize("queries", [2, 20])
@pytest.mark.parametrize("low", [-1e9, torch.finfo(torch.float32).min])
def test_a_row_of_very_negative_scores_is_an_average(low, queries):
    """In fp32 the mask swallows the scores, in the math backend as here."""
    mask = torch.zeros(queries, LONG, device=DEVICE)
    mask[:, :SHORT], mask[1] = low, low
    q, k, v = qkv(1, 1, queries, LONG, 16)
    (out, *_), _ = check(q, k, v, mask, reference=lambda t: t)
    assert_near(out[:, :, 1], exact(v).mean(2))


@pytest.mark.parametrize("sign", [1, -1])
def test_huge_products_pick_one_key(sign):
    q, k, v = qkv(1, 1, 20, LONG, 16, torch.bfloat16)
    q, k = sign * 1e15 * q.abs(), 1e15 * k.abs()
    with only_ours():
        out = F.scaled_dot_product_attention(q, k, v)
    assert torch.equal(out[0, 0], v[0, 0][(exact(q) @ exact(k).mT).argmax(-1)[0, 0]])


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize("queries", [4, 20])
def test_nan_stays_in_its_row(queries):
    q, k, v = qkv(1, 1, queries, LONG, 16)
    q[0, 0, 2, 5] = torch.nan
    with only_ours():
        out = F.scaled_dot_product_attention(q, k, v)
    assert out.isnan().all(-1).nonzero().tolist() == out.isnan().any(-1).nonzero().tolist()
    assert out.isnan().any(-1).nonzero().tolist() == [[0, 0, 2]]


@pytest.mark.parametrize("queries", [4, SHORT])
def test_dropout_follows_the_seed_in_both_passes(queries):
    q, k, v = qkv(2, 2, queries, 96, 16)
    mask, grad = randn(queries, 96), randn(*q.shape)
    identity = torch.eye(96, device=DEVICE).expand(2, 2, -1, -1)

    def weights(seed):
        with seeded(seed), only_ours():
            return F.scaled_dot_product_attention(q, k, identity, mask, dropout_p=0.25)

    kept = weights(1) != 0
    assert torch.equal(weights(1), weights(1))
    tolerance = 4 * (0.25 / kept[0, 0].numel()) ** 0.5
    assert float(kept.float().mean()) == pytest.approx(0.75, abs=tolerance)
    neighbours = [weights(2) != 0, *[kept.roll(1, dim) for dim in range(4)]]
    for other in neighbours:  # independent draws agree 0.75² + 0.25² of the time
        assert float((kept == other).float().mean()) == pytest.approx(0.625, abs=tolerance)

    def explicit(q, k, v, mask):
        return ((q @ k.mT / 4 + mask).softmax(-1) * kept / 0.75) @ v

    with seeded(1), only_ours():
        results = step(F.scaled_dot_product_attention, (q, k, v, mask), grad, dropout_p=0.25)
    for pair in zip(results, step(explicit, map(exact, (q, k, v, mask)), grad), strict=True):
        assert_near(*pair)
