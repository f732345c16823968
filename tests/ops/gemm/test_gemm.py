"""GEMM: values, layouts, what goes to stock, and `functional.linear`."""

from dataclasses import replace
from math import inf

import pytest
import torch
import torch.nn.functional as F
from contract_helpers import check_stocks_error
from helpers import (
    DEVICE,
    DTYPES,
    H200,
    ON_GPU,
    assert_right,
    described,
    exact,
    handle,
    only_ours,
    poisoned,
    randn,
    sized,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import stridewise
from stridewise import functional
from stridewise.device.arch import TARGETS
from stridewise.ops.gemm.family import family
from stridewise.ops.gemm.operator import GEMM, GemmArgs
from stridewise.runtime.jit.variant import lower
from stridewise.runtime.tuning import trials
from stridewise.runtime.tuning.timing import Stopwatch
from stridewise.runtime.verify.spot_check import find_proxy

pytestmark = pytest.mark.usefixtures("unchecked_when_interpreted")

LAYOUTS = ("plain", "transposed", "sliced", "unaligned", "expanded")


def matrix(*shape, dtype=torch.float32, layout="plain"):
    if layout == "transposed":
        return matrix(*shape[:-2], *shape[:-3:-1], dtype=dtype).mT
    if layout == "expanded":
        return matrix(*shape, dtype=dtype)[:1].expand(shape)
    if layout == "sliced":
        wider = torch.full((*shape[:-1], shape[-1] + 11), torch.nan, dtype=dtype, device=DEVICE)
        return wider[..., 8:-3].copy_(randn(*shape, dtype=dtype))
    return randn(*shape, dtype=dtype, layout="unaligned" if layout == "unaligned" else "first")


def check(function, *tensors, tf32=False):
    expected = function(*map(exact, tensors))
    with only_ours() as trace, poisoned():
        result = function(*tensors)
    assert_right(result, expected, tf32)
    assert (result.dtype, result.stride()) == (tensors[-1].dtype, function(*tensors).stride())
    return trace


def problem_of(a, b, bias=None, residual=None, activation=None):
    problem = described(GEMM, GemmArgs(a, b, bias, residual, beta=0.5)).problem
    return problem._replace(epilogue=problem.epilogue._replace(activation=activation))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("a", ["plain", "transposed"])
@pytest.mark.parametrize("b", ["plain", "transposed"])
def test_every_transposition_is_read_in_place(a, b, dtype):
    m, n, k = sized((136, 72, 80), (1304, 776, 520))
    trace = check(
        torch.mm, matrix(m, k, dtype=dtype, layout=a), matrix(k, n, dtype=dtype, layout=b)
    )
    assert [(call.op, call.copies) for call in trace.calls] == [("mm", 0)]


@settings(max_examples=sized(25, 12), deadline=None, derandomize=True, database=None)
@given(
    st.tuples(*[st.sampled_from([1, 2, 8, 33, 70])] * 3),
    st.integers(1, 3),
    st.tuples(*[st.sampled_from(LAYOUTS)] * 2),
    st.tuples(*[st.booleans()] * 3),
    st.sampled_from(DTYPES),
)
def test_any_sizes_strides_and_broadcast(sizes, batch, layouts, kept, dtype):
    m, n, k = sizes
    added = matrix(*[s if keep else 1 for s, keep in zip((batch, m, n), kept, strict=True)])
    a = matrix(batch, m, k, dtype=dtype, layout=layouts[0])
    b = matrix(batch, k, n, dtype=dtype, layout=layouts[1])
    trace = check(lambda *t: torch.baddbmm(*t, beta=0.5, alpha=-2), added.to(dtype), a, b)
    assert trace.calls[0].copies == 0


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 3, 8])
def test_a_few_rows_each_have_their_own_tiles(rows, dtype):
    n, k = sized((70, 136), (521, 1160))
    x, w = matrix(rows, k, dtype=dtype), matrix(n, k, dtype=dtype)
    best = family.candidates(problem_of(x, w.t()), handle().arch, only_best=True)[0]
    assert best.config.tile.block_m == 1
    check(F.linear, x, w, matrix(1, n, dtype=dtype)[0])
    for layout in ("plain", "transposed"):
        check(torch.addmm, matrix(rows, n, dtype=dtype, layout=layout), x, w.t())


@pytest.mark.parametrize("rows", [2, 8, 72])
def test_overlapping_windows_of_a_signal(rows):
    signal, w = (matrix(*shape, dtype=torch.float16) for shape in ((1, 127 + rows), (64, 128)))
    check(lambda x, w: F.linear(x[0].unfold(0, 128, 1), w), signal, w)
    check(lambda x, w: F.linear(w[:2], x[0].unfold(0, 128, 1)), signal, w)


@pytest.mark.parametrize("shape", [(), (1,), (40,), (24, 1), (24, 40)])
def test_addmm_broadcasts_its_summand(shape):
    check(torch.addmm, torch.randn(shape, device=DEVICE), matrix(24, 16), matrix(16, 40))


def test_beta_of_zero_hides_nan():
    added = torch.full((24, 40), torch.nan, device=DEVICE)
    check(lambda *t: torch.addmm(*t, beta=0), added, matrix(24, 16), matrix(16, 40))


def test_nan_and_infinity_reach_only_their_own_row():
    a, b = matrix(70, 70), matrix(70, 9).abs()
    a[3, 69], a[5, 0] = torch.nan, torch.inf
    with only_ours():
        result = a @ b
    torch.testing.assert_close(result, a @ b, equal_nan=True, atol=1e-4, rtol=1e-4)


def test_linear_and_matmul_train():
    x, w, bias, other = matrix(3, 20, 24), matrix(40, 24), matrix(1, 40)[0], matrix(2, 1, 40, 9)

    def gradients(*tensors):
        leaves = [t.detach().requires_grad_() for t in tensors]
        return torch.autograd.grad((F.linear(*leaves[:3]) @ leaves[3]).square().sum(), leaves)

    with only_ours() as trace:
        results = gradients(x, w, bias, other)
    assert {call.op for call in trace.calls} == {"addmm", "mm", "bmm", "sum"}
    for result, answer in zip(results, gradients(*map(exact, (x, w, bias, other))), strict=True):
        assert_right(result, answer)


@pytest.mark.parametrize("odd", [0, 1])
def test_each_candidate_with_an_epilogue_is_right(odd):
    """The candidates include split-K, and on Hopper padded copies of unaligned operands."""
    (m, n, k), card = sized((24, 72, 512), (264, 392, 2048)), handle()
    n, k, dtype = n + odd, k + odd, torch.bfloat16
    operands = matrix(2, m, k, dtype=dtype), matrix(2, k, n, dtype=dtype, layout="transposed")
    problem = problem_of(*operands, operands[0].new_ones(n), matrix(m, n, dtype=dtype), "gelu")
    ranked = family.candidates(problem, card.arch._replace(num_sms=16))
    chosen = list({(c.solver, c.config.tile, c.config.num_splits > 1): c for c in ranked}.values())
    assert {c.config.num_splits > 1 for c in chosen} == {False, True}
    card.load(trials.variants_of(family, problem, card.arch, chosen))
    trial, stopwatch = family.make_trial(problem, card.device), Stopwatch(card.device, 1)
    outcomes = list(trials.measure(card, family, problem, trial, chosen, stopwatch, 1))
    assert [outcome for outcome in outcomes if outcome.failure] == []


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.tuples(*[st.sampled_from([1, 3, 8, 100, 768, 4099, 50257])] * 3),
    st.sampled_from([1, 3, 8]),
    st.tuples(*[st.booleans()] * 3),
    st.sampled_from(list(TARGETS.values())),
)
def test_any_product_is_checked_on_a_small_one(sizes, batch, flags, arch):
    (m, n, k), (*flips, biased) = sizes, flags
    a, b = (
        torch.empty_permuted(shape, (0, 1 + flip, 2 - flip), dtype=torch.half, device="meta")
        for shape, flip in zip(((batch, m, k), (batch, k, n)), flips, strict=True)
    )
    problem = problem_of(a, b, a.new_empty(n) if biased else None)
    best = family.candidates(problem, arch, only_best=True)[0]
    launches = family.build(problem, arch, best).launches
    variants = [lower(launch, arch.platform).variant for launch in launches]
    assert find_proxy(arch, family, problem, best, variants)[0].flops < 3e9


def test_auto_takes_only_what_cublas_gives_up_on_or_is_slow_to_start():
    def taken(m, n, k, dtype=torch.bfloat16, arch=TARGETS["sm_90"]):
        a, b = (torch.empty(s, dtype=dtype, device="meta") for s in ((m, k), (n, k)))
        problem = problem_of(a, b.t())
        time = family.candidates(problem, arch, only_best=True)[0].microseconds
        return family.gains(problem, arch, time)

    assert taken(4096, 50257, 768)
    assert taken(4096, 768, 50257)
    assert taken(4096, 50260, 768)
    assert not taken(4096, 50304, 768)
    assert not taken(4095, 4096, 4096)  # its rows still start on whole vectors
    assert not taken(1, 50257, 768)
    assert taken(1, 2048, 512)  # mostly host time
    assert taken(4, 512, 512, torch.float32, TARGETS["sm_80"])
    assert not taken(9, 512, 512, arch=TARGETS["sm_80"])
    assert not taken(3, 3, 8)
    assert not taken(4096, 50257, 768, torch.float32)
    assert not taken(4096, 50257, 768, arch=TARGETS["gfx942"])


@pytest.mark.parametrize("card", [TARGETS["sm_90"], H200], ids=["H100", "H200"])
def test_a_timed_card_takes_short_products_and_unaligned_windows(card):
    def taken(batch, m, n, k, arch=card):
        a, b = (torch.empty(batch, r, k, dtype=torch.half, device="meta") for r in (m, n))
        problem = problem_of(a, b.mT)
        time = family.candidates(problem, arch, only_best=True)[0].microseconds
        return family.gains(problem, arch, time)

    assert taken(1, 128, 768, 768)
    assert taken(3072, 49, 49, 32)
    assert not taken(3072, 49, 49, 32, TARGETS["sm_80"])
    assert not taken(1, 8192, 8192, 8192)
    assert not taken(1, 1001, 1001, 1001)  # cuBLAS was not timed on such products


@pytest.mark.parametrize(
    ("vendor_us", "ours_us", "is_taken"),
    [(10, 11.4, True), (10, 11.6, False), (50, 45, False), (50, 39, True)],
)
def test_only_a_short_product_may_lose_device_time(vendor_us, ours_us, is_taken):
    flat = {"launch": vendor_us, "flops": inf, "memory_bytes": inf, "terms": inf}
    arch = TARGETS["sm_90"]
    arch = arch._replace(profile=replace(arch.profile, cublas_rates={"aligned": flat}))
    a, b = (torch.empty(s, dtype=torch.half, device="meta") for s in ((256, 512), (512, 768)))
    assert family.gains(problem_of(a, b), arch, ours_us) == is_taken
    assert not family.gains(problem_of(a.float(), b.float()), arch, ours_us)
    assert not family.gains(problem_of(a, b), TARGETS["sm_80"], ours_us)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["plain", "transposed"])
def test_tf32_follows_pytorchs_switch(layout):
    a, b = matrix(520, 264), matrix(264, 392, layout=layout)
    check(torch.mm, a, b)
    torch.backends.cuda.matmul.allow_tf32 = True
    check(torch.mm, a, b, tf32=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.mm(matrix(3, 4), matrix(5, 3)),
        lambda: torch.mm(matrix(2, 3, 4), matrix(2, 4, 3)),
        lambda: torch.mm(matrix(1, 4)[0], matrix(4, 3)),
        lambda: torch.mm(matrix(3, 4), matrix(4, 3).half()),
        lambda: torch.bmm(matrix(2, 3, 4), matrix(1, 4, 3)),
        lambda: torch.addmm(matrix(2, 3), matrix(3, 4), matrix(4, 3)),
        pytest.param(
            lambda: torch.addmm(matrix(2, 3), matrix(3, 4), matrix(4, 3), beta=0),
            marks=pytest.mark.skipif(ON_GPU, reason="there stock never looks at the summand"),
        ),
        lambda: torch.addmm(matrix(1, 3, 3), matrix(3, 4), matrix(4, 3)),
        lambda: torch.addmm(matrix(3, 3), matrix(3, 4), matrix(4, 3), alpha=1j),
    ],
)
def test_invalid_arguments_raise_stocks_error(call):
    check_stocks_error(call, backend="triton")


def test_what_is_not_ours_goes_to_stock_with_a_reason():
    x = matrix(4, 4)
    with stridewise.enabled(backend="triton"), stridewise.trace() as trace:
        results = x.double() @ x.double(), x[:, :0] @ x[:0], torch.addmm(x, x, x, alpha=0)
    assert [call.reason.split()[0] for call in trace.calls] == ["torch.float64", "an", "alpha"]
    torch.testing.assert_close(results, (x.double() @ x.double(), x * 0, x))


@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu", "silu", "gelu"])
@pytest.mark.parametrize("layout", ["plain", "transposed"])
def test_functional_linear_fuses_its_epilogue(layout, activation):
    tensors = matrix(3, 20, 24, layout=layout), matrix(40, 24), matrix(1, 40)[0], matrix(20, 40)

    def ours(x, w, bias, residual):
        return functional.linear(x, w, bias, residual=residual, alpha=0.5, activation=activation)

    def theirs(x, w, bias, residual):
        y = F.linear(x, w, bias) + 0.5 * residual
        return getattr(F, activation)(y) if activation else y

    def step(function, tensors):
        leaves = [t.detach().requires_grad_() for t in tensors]
        y = function(*leaves)
        return y, *torch.autograd.grad(y.square().sum(), leaves)

    stridewise.backends.prefer("gemm", "triton")
    with stridewise.trace() as trace:
        results = ours(*tensors), *step(ours, tensors)
    products = [(call.op, call.backend) for call in trace.calls if call.family == "gemm"]
    assert products == [("linear", "triton")] * 2 + [("linear_backward", "triton")] * 2
    assert sum(call.copies for call in trace.calls) == (layout == "transposed")
    answers = step(theirs, map(exact, tensors))
    for result, answer in zip(results, (answers[0], *answers), strict=True):
        assert_right(result, answer)


def test_functional_linear_under_autocast_twice_differentiated_and_modified_in_place():
    x, w = matrix(2, 5, 8).requires_grad_(), matrix(6, 8).requires_grad_()
    stridewise.backends.prefer("gemm", "triton")

    def penalty(linear):
        (grad,) = torch.autograd.grad(linear(x, w).tanh_().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), w)[0]

    torch.testing.assert_close(penalty(functional.linear), penalty(F.linear), atol=1e-4, rtol=1e-4)
    with torch.autocast(DEVICE, torch.bfloat16):
        torch.testing.assert_close(functional.linear(x, w), F.linear(x, w))
    torch.testing.assert_close(functional.linear(x[0, 0], w), F.linear(x[0, 0], w))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        functional.linear(x, w.t())
