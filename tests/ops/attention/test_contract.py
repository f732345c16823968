"""What attention promises beside its values."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from attention_helpers import assert_near, qkv, seeded, some_mask, step
from contract_helpers import check_stocks_error
from helpers import (
    DEVICE,
    H200,
    MAIN_TARGETS,
    both_passes,
    described,
    exact,
    handle,
    only_ours,
    randn,
    sized,
)
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import stridewise
from stridewise import functional
from stridewise.core.errors import Unsupported, refusal
from stridewise.device.arch import TARGETS
from stridewise.ops.attention.family import family
from stridewise.ops.attention.operator import ATTENTION, ATTENTION_BACKWARD
from stridewise.ops.attention.policy import refuse_early
from stridewise.ops.attention.signature import AttentionArgs, Options
from stridewise.runtime.settings import passing_on
from stridewise.runtime.tuning import trials, tuner
from stridewise.runtime.verify.spot_check import WrongResult, find_proxy, require_checked, run_check

pytestmark = [
    pytest.mark.usefixtures("unchecked_when_interpreted"),
]

attend = F.scaled_dot_product_attention


def problems(
    queries, keys, head_dim, heads=8, key_heads=8, mask=None, dropout=0.0, dtype=torch.half
):
    """The forward and backward problems, on meta tensors."""
    shapes = [(2, heads, queries, head_dim), *[(2, key_heads, keys, head_dim)] * 2]
    q, k, v = (torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)
    args = AttentionArgs(q, k, v, mask, Options(dropout, grouped=True))
    wanted = (True, True, True, mask is not None and mask.is_floating_point())
    tasks = both_passes(ATTENTION, ATTENTION_BACKWARD, args, wanted)
    return [task.problem._replace(library="FLASH") for task in tasks]


def default_kernels(problem, arch):
    return trials.variants_of(family, problem, arch, family.candidates(problem, arch, True))


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("head_dim", [20, 64, 512])
def test_a_new_length_compiles_nothing(head_dim, target):
    def kernels(queries, keys):
        mask = torch.empty(2, 1, queries, keys, dtype=torch.bool, device="meta")
        both = [*problems(queries, keys, head_dim), *problems(queries, keys, head_dim, 8, 2, mask)]
        return [default_kernels(problem, TARGETS[target]) for problem in both]

    first = kernels(128, 128)
    for lengths in ((9, 1), (77, 4096), (1000, 77), (4097, 4097)):
        assert kernels(*lengths) == first
    assert kernels(1, 5)[::2] == kernels(1, 8191)[::2] == kernels(8, 64)[::2]


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_workspace_is_linear_in_the_length(target):
    def workspace(length):
        arch, both = TARGETS[target], problems(length, length, 512)
        recipes = [family.build(p, arch, family.candidates(p, arch, True)[0]) for p in both]
        return [sum(recipe.scratch.values()) for recipe in recipes]

    assert workspace(40_960) == [10 * nbytes for nbytes in workspace(4_096)] == [0, 192 * 40_960]


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 512])
def test_memory_grows_linearly(head_dim):
    """Each result is as large as its operand. Where stock would take its math backend, as for these
    wide grouped heads, copies of the operands and the output are saved too."""
    for length in (64, 4_000, 40_000):
        tensors = qkv(1, 2, length, length, head_dim, torch.bfloat16, 1)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with only_ours():
            step(attend, tensors, tensors[0], enable_gqa=True)
        extra = torch.cuda.max_memory_allocated() - before
        assert extra <= (4.25 if head_dim == 64 else 6.25) * tensors[0].nbytes or length == 64


@pytest.mark.parametrize(
    ("queries", "mask_shape", "dropout"),
    [(500, None, 0), (500, (1, 8, 500, 900), 0.1), (2, None, 0)],
)
def test_the_spot_check_passes(queries, mask_shape, dropout, new_process):
    mask, card = mask_shape and torch.empty(mask_shape, device="meta"), handle()
    for problem in problems(queries, 900, 40, 8, 4, mask, dropout):
        best = family.candidates(problem, card.arch, True)[0]
        card.load(variants := default_kernels(problem, card.arch))
        require_checked(card, family, problem, best, variants)
        assert card.checked.issuperset(variants)


@pytest.mark.parametrize("keys", [3, 900])
@pytest.mark.parametrize("broken", ["one split", "several"])
def test_the_spot_check_of_decoding_runs_one_split_and_several(monkeypatch, keys, broken):
    def build(problem, arch, candidate, right=family.build):
        wrong = (candidate.config.num_splits == 1) == (broken == "one split")
        return right(problem._replace(scale=problem.scale * (1 + wrong)), arch, candidate)

    problem, card = problems(1, keys, 16, 2, 2)[0], handle()
    card.load(variants := default_kernels(problem, card.arch))
    monkeypatch.setattr(family, "build", build)
    best = family.candidates(problem, card.arch, True)[0]
    with pytest.raises(WrongResult, match="its error is"):
        run_check(card, family, problem, best, variants)


ORDERS = list(itertools.permutations(range(4)))


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.tuples(*[st.sampled_from(n) for n in ([1, 2, 512], [1, 4, 7], [1, 49, 4096], [1, 49, 999])]),
    st.sampled_from([1, 20, 64, 512]),
    st.tuples(*[st.sampled_from([*ORDERS[::5], (0, 2, 1, 3), (2, 0, 1, 3)])] * 2),
    st.one_of(st.none(), st.tuples(*[st.booleans()] * 5)),
    st.sampled_from(list(TARGETS.values())),
)
def test_any_layout_is_checked_on_a_small_problem_with_many_tiles(
    sizes, head_dim, orders, kept, arch
):
    batch, heads, *lengths = sizes
    q, k = (
        torch.empty_permuted((batch, heads, n, head_dim), order, dtype=torch.half, device="meta")
        for n, order in zip(lengths, orders, strict=True)
    )
    shape = kept and [size if keep else 1 for size, keep in zip(sizes, kept, strict=False)]
    mask = kept and torch.empty(shape, dtype=torch.half if kept[4] else torch.bool, device="meta")
    args, wanted = AttentionArgs(q, k, k, mask), (True, True, True, kept and kept[4])
    for _, problem, *_ in both_passes(ATTENTION, ATTENTION_BACKWARD, args, wanted, q):
        try:
            best, variants = family.candidates(problem, arch)[0], default_kernels(problem, arch)
        except Unsupported:  # a stride past 32 bits
            reject()  # Hypothesis fails the test if that happens too often
        small = find_proxy(arch, family, problem, best, variants)[0]
        assert small is not problem
        assert small.rows * small.keys < 2e6
        assert min(small.queries, small.keys, small.group, *small.k.shape[:2]) > 1


def test_the_spot_check_of_a_single_query_and_key_passes(new_process):
    one, card = torch.empty(1, 1, 1, 8, device="meta"), handle()
    problem = described(ATTENTION, AttentionArgs(one, one, one)).problem
    card.load(variants := default_kernels(problem, card.arch))
    require_checked(card, family, problem, family.candidates(problem, card.arch)[0], variants)
    assert card.checked.issuperset(variants)


def test_a_new_batch_size_compiles_nothing_if_the_sequence_comes_first():
    def kernels(batch, *heads):
        q = torch.empty(100, batch, *heads, 64, dtype=torch.half, device="meta").movedim(0, -2)
        call = described(ATTENTION, AttentionArgs(q, q, q))
        return default_kernels(call.problem, TARGETS["sm_90"])

    assert kernels(2) == kernels(24)
    assert kernels(2, 8) == kernels(5, 8)


def test_what_stock_does_not_save_may_be_overwritten():
    x = randn(1, 1, 2, 9, 16).requires_grad_()  # at this rank stock has no fused kernel
    with torch.inference_mode():
        cached = some_mask(9, 9)

    def gradient(mask):
        q = x.clone()
        out = attend(q, x, x, mask)
        out += 1
        q += out
        if mask is not cached:
            mask.zero_()
        return torch.autograd.grad(out.square().sum(), x)[0]

    for make in (lambda: cached, cached.clone, cached.float):
        with only_ours():
            result = gradient(make())
        assert_near(result, gradient(make()))


def test_tuning_leaves_the_programs_random_numbers_and_checkpoints_alone(new_process, monkeypatch):
    @passing_on()
    def race(card, family, problem, *rest):  # the interpreter does not time the vendor by itself
        family.vendor_call(problem, family.make_trial(problem, card.device))()
        return [], None

    def gradient(tune):
        new_process()
        with seeded(0), only_ours(tune=tune):
            out = checkpoint(lambda x: attend(x, x, x, dropout_p=0.5), x, use_reentrant=False)
            return torch.autograd.grad(out.square().sum(), x)[0]

    x = randn(1, 1, 9, 16).requires_grad_()
    monkeypatch.setattr(tuner, "_race", race)
    assert torch.equal(gradient(tune=True), gradient(tune=False))


def test_auto_takes_what_stock_does_badly():
    def taken(*sizes, fused=True, target="sm_90", backward=False, **options):
        problem = problems(*sizes, **options)[backward]
        problem = problem._replace(library="FLASH" if fused else "MATH")
        return family.gains(problem, TARGETS[target], 1.0)

    assert taken(4096, 4096, 512)
    assert not taken(4096, 4096, 128)
    assert not taken(64, 64, 512)
    assert taken(1, 100, 64)  # mostly host time
    assert not taken(1, 100, 64, backward=True)  # stock's can be differentiated again
    assert not taken(1, 100, 64, dropout=0.1)
    assert not taken(1, 1 << 16, 64)
    assert not taken(1, 100, 64, target="gfx942")
    assert not taken(64, 8192, 512)
    assert not taken(4096, 4096, 512, dtype=torch.float32)
    assert taken(8192, 8192, 512, fused=False, dtype=torch.float32)
    assert taken(4096, 4096, 128, fused=False, target="gfx1100")
    assert taken(4096, 4096, 64, fused=False, target="gfx942", dtype=torch.float32)
    assert not taken(4096, 4096, 128, target="gfx1100")
    assert taken(64, 64, 512, target="gfx1151")  # where the vendor's kernel has been wrong
    assert not taken(64, 64, 512, target="gfx942")


def test_an_h200_takes_short_calls():
    def taken(*sizes, backward=False, **options):
        problem = problems(*sizes, **options)[backward]._replace(library="FLASH")
        return family.gains(problem, H200, 1.0)

    assert taken(197, 197, 64)
    assert taken(1024, 77, 64, backward=True)
    assert not taken(8192, 8192, 64)
    assert not taken(197, 197, 256)
    assert taken(197, 197, 128)
    assert not taken(1024, 1024, 128)
    assert taken(1024, 1024, 128, mask=torch.empty(1024, 1024, dtype=torch.bool, device="meta"))
    assert not taken(197, 197, 64, dropout=0.1)
    assert not taken(197, 197, 64, dtype=torch.float32)
    q = torch.empty(8, 12, 197, 64, dtype=torch.half, device="meta")
    assert refusal(refuse_early, q, q, q, False, H200.profile.max_short_attention_volume) is None


def test_the_quick_refusal_lets_through_what_auto_may_take():
    def refused(*shape, dtype=torch.half, masked_groups=False):
        q = torch.empty(shape, dtype=dtype, device="meta")
        return refusal(refuse_early, q, q, q, masked_groups) is not None

    assert refused(1, 8, 4096, 128)
    assert refused(1, 1, 63, 512)
    assert not refused(1, 8, 1, 64)
    assert not refused(1, 1, 4096, 512)
    assert not refused(8, 4096, 128)
    assert not refused(1, 8, 4096, 128, masked_groups=True)
    assert not refused(1, 8, 8192, 128, dtype=torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("head_dim", [32, 512])
def test_strides_are_stocks(head_dim, masked, dtype):
    x = randn(2, 16, 2, head_dim, dtype=dtype).transpose(1, 2)
    mask = some_mask(16, 16) if masked else None
    for q in (x, x.contiguous(), *sized((), (x[0], x[:, :, :1]))):
        mask = mask if q.shape[-2] > 1 else None
        with only_ours():
            out = attend(q, q, q, mask)
        stock = attend(q, q, q, mask)
        assert out.squeeze().stride() == stock.squeeze().stride()


@pytest.mark.filterwarnings("ignore:.*(nested|jit|trace|Converting a tensor)")
def test_a_quickly_refused_call_is_stocks_also_when_traced_or_nested(monkeypatch, new_process):
    monkeypatch.setattr(handle(), "arch", TARGETS["sm_90"])
    x = randn(1, 2, 9, 16)
    nested = torch.nested.nested_tensor([x[0], x[0, :, :5]])
    expected = attend(x, x, x), attend(nested, nested, nested)[1]
    with stridewise.enabled():
        with stridewise.trace() as trace:
            results = attend(x, x, x), attend(nested, nested, nested)[1]
        if hasattr(torch.jit, "trace"):
            graph = torch.jit.trace(lambda x: attend(x, x, x), x, check_trace=False).graph
            kinds = [node.kind() for node in graph.nodes() if "aten" in node.kind()]
            assert kinds == ["aten::scaled_dot_product_attention"]
    assert trace.calls[0].reason == "auto: the problem is too small to gain"
    torch.testing.assert_close(results, expected)


def test_an_explicit_choice_of_backends_is_respected():
    tensors = qkv(1, 1, 9, 9, 16)
    every = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]
    every += [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    with stridewise.enabled(backend="triton"), stridewise.trace() as trace:
        for chosen in (SDPBackend.MATH, every):
            with sdpa_kernel(chosen):
                attend(*tensors)
        attend(*tensors)
    backends = [call.backend for call in trace.calls if call.family == "attention"]
    assert backends == ["vendor", "triton", "triton"]
    assert "sdpa_kernel" in trace.calls[0].reason


def test_under_each_order_of_the_backends_the_output_has_stocks_strides():
    q = randn(2, 9, 2, 16, dtype=torch.bfloat16).transpose(1, 2)
    every = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]
    every += [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    for order in (every, every[::-1], every):
        with sdpa_kernel(order, set_priority=True):
            expected = attend(q, q, q)
            with stridewise.enabled(backend="triton"):
                results = [attend(q, q, q) for _ in range(2)]
                with stridewise.trace() as trace:
                    attend(q, q, q)
        assert trace.calls[0].backend == "triton"
        for result in results:
            torch.testing.assert_close(result, expected, atol=2e-2, rtol=2e-2, check_stride=True)


def test_a_call_that_goes_to_stock_keeps_stocks_dropout():
    tensors = qkv(1, 1, 9, 9, 520)
    with seeded(0), stridewise.enabled(backend="triton"), stridewise.trace() as trace:
        out = attend(*tensors, dropout_p=0.5)
    assert trace.calls[0].reason == "the head size is over 512"
    with seeded(0):
        torch.testing.assert_close(out, attend(*tensors, dropout_p=0.5))


def test_double_backward_with_one_tensor_as_all_three():
    x, mask = randn(1, 2, 9, 16), some_mask(9, 9)

    def penalty(x):
        x = x.detach().requires_grad_()
        (grad,) = torch.autograd.grad(attend(x, x, x, mask).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)[0]

    with stridewise.enabled(backend="triton"), stridewise.trace() as trace:
        result = penalty(x)
    assert trace.calls[0].backend == "triton"
    with sdpa_kernel(SDPBackend.MATH):
        assert_near(result, penalty(exact(x)))


def test_autocast_transforms_and_the_functional_call():
    tensors = qkv(1, 2, 9, 9, 16)
    stridewise.backends.prefer("attention", "triton")
    with torch.autocast(DEVICE, torch.bfloat16), stridewise.trace() as trace:
        results = [functional.scaled_dot_product_attention(*tensors)]
        with stridewise.enabled():
            results.append(attend(*tensors))
    assert [call.backend for call in trace.calls] == ["triton"] * 2
    assert torch.equal(*results)
    assert results[0].dtype == torch.bfloat16
    assert_near(results[0], attend(*[exact(t.bfloat16()) for t in tensors]))
    gradient = torch.func.grad(lambda q: attend(q, *tensors[1:]).square().sum())
    with stridewise.enabled():
        ours = gradient(tensors[0])
    torch.testing.assert_close(ours, gradient(tensors[0]))


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_its_own_dropout():
    tensors, graph = qkv(1, 2, 64, 64, 32, torch.half), torch.cuda.CUDAGraph()
    with only_ours():
        attend(*tensors, dropout_p=0.5)
        with torch.cuda.graph(graph):
            out = attend(*tensors, dropout_p=0.5)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert out.isfinite().all()
    assert not torch.equal(first, out)


@pytest.mark.parametrize(
    "change",
    [
        lambda q, k, v: attend(q, k[..., :8], v),
        lambda q, k, v: attend(q, k.half(), v),
        lambda q, k, v: attend(q, k[:, :2], v[:, :2]),
        lambda q, k, v: attend(q, k[:, :3], v[:, :3], enable_gqa=True),
        lambda q, k, v: attend(q, k, v, some_mask(9, 8)),
        lambda q, k, v: attend(q, k, v, randn(9, 9).half()),
        lambda q, k, v: attend(q[0, 0, 0], k[0, 0, 0], v[0, 0, 0]),
    ],
)
def test_invalid_arguments_raise_stocks_error(change):
    tensors, errors = qkv(1, 4, 9, 9, 16), (RuntimeError, IndexError)
    check_stocks_error(lambda: change(*tensors), errors, backend="triton")
