"""Whatever runs on stock runs with us, with stock's values and strides."""

import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from attention_helpers import seeded
from helpers import ON_GPU, assert_right, only_ours, randn, sized
from pairings import (
    GRAD_MODES,
    MODES,
    OPS,
    SAVING,
    SIDES,
    SUBCLASSES,
    Program,
    Tagged,
    Wrapper,
    attend,
    homemade_checkpoint,
    operands,
    run,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import stridewise
from stridewise import functional
from stridewise.ops.attention import operator as attention
from stridewise.runtime.native import core

pytestmark = [
    pytest.mark.usefixtures("unchecked_when_interpreted"),
]

FP32, BF16 = torch.float32, torch.bfloat16
# On a GPU, stock adds these gradients atomically, so in 16 bits two of its runs differ.
ATOMIC = ("reflection pad", "replication pad", "bilinear", "grid_sample", "adaptive_avg_pool3d")
FEATURES = {
    "grad_mode": list(GRAD_MODES)[1:],
    "autocast": [True],
    "saving": list(SAVING)[1:],
    "modes": [(a, b) for a in MODES for b in MODES if None in (a, b) or a == b][1:],
    "subclass": list(SUBCLASSES)[1:],
    "overwrite": [0, 0, 1, 2, 3, "result"],
    "twice": [True],
    "sides": [(a, b) for a in SIDES for b in SIDES if (a, b) != ("off", "off")],
}


def draw(op, dice):
    """Two or three features at a time. What is saved is where the sides differ, so `saving` and
    `sides` come up most."""
    names = dice.choices([*FEATURES, "saving", "sides"], k=3)
    return Program(
        op,
        dice.choice(["first", "last", "last", "sliced last"]),
        dice.choice([(FP32, FP32), (FP32, FP32), (BF16, BF16), (BF16, FP32)]),
        **{"sides": (dice.choice(["on", "kept"]),) * 2}
        | {name: dice.choice(FEATURES[name]) for name in names},
    )


def plain(tensor):
    return (tensor.inner if isinstance(tensor, Wrapper) else tensor).as_subclass(torch.Tensor)


def traits_of(tensor):
    return type(tensor), tensor.dtype, tensor.shape, tensor.requires_grad


def compare(program):
    """The calls that were ours, or None if the program does not run on stock."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?!stridewise)")
        tensors = operands(program)
        try:
            expected = run(program._replace(sides=("off", "off")), tensors)
        except (RuntimeError, AssertionError, TypeError):
            return None
        with stridewise.trace() as trace:
            results = run(program, tensors)
        if core.library and program.saving in ("plain", "reentrant"):
            # With no trace, two runs file memos and the third follows them
            run(program, tensors), run(program, tensors)
            for again, result in zip(run(program, tensors), results, strict=True):
                assert traits_of(again) == traits_of(result), program
                assert plain(again).stride() == plain(result).stride(), program
                assert ON_GPU or torch.equal(plain(again), plain(result)), program
                if program.op not in ATOMIC or BF16 not in program.dtypes:
                    torch.testing.assert_close(plain(again), plain(result))
    assert len(results) == len(expected), program
    tolerance = 4e-2 if program.autocast or BF16 in program.dtypes else 1e-4
    for result, answer in zip(results, expected, strict=True):
        assert traits_of(result) == traits_of(answer), program
        result, answer = plain(result).detach().double(), plain(answer).detach().double()
        allowed = tolerance * (answer.abs().max() + 1) * (4 if program.twice else 1)
        assert (result - answer).abs().max() <= allowed, program
    if program.layout == "first" or program.sides[0] != "kept":
        strides = [plain(t[0]).squeeze().stride() for t in (results, expected)]
        assert strides[0] == strides[1], program
    return sum(call.backend == "triton" for call in trace.calls)


@pytest.mark.parametrize("op", OPS)
def test_any_pairing_of_features(op):
    dice = random.Random(op)
    above_autograd = "norm" in op or "attention" in op
    programs = [draw(op, dice) for _ in range(sized(30 if above_autograd else 8, 80))]
    taken = [count for count in map(compare, programs) if count is not None]
    assert len(taken) >= len(programs) / 4
    assert sum(map(bool, taken)) >= len(taken) / 2


NORMS = [op for op in OPS if op.endswith(("_norm", "1-D")) and op != "vector_norm"]
KEPT = [*NORMS, "conv1d", "softmax", "reflection pad", "attention", "math attention"]
KEPT += ["bilinear", "cross_entropy"]


@pytest.mark.parametrize("op", KEPT)
def test_a_checkpoint_is_recomputed_on_its_forward_passs_side(op):
    program = Program(op, "last", saving="non-reentrant")
    for sides in (("kept", "off"), ("off", "kept"), ("on", "kept")):
        assert compare(program._replace(sides=sides))
    for modes in (("flops", None), (None, "flops")):
        assert compare(program._replace(sides=("kept", "kept"), modes=modes))


@pytest.mark.parametrize("side", ["on", "kept"])
@pytest.mark.parametrize("op", ["instance_norm", "rms_norm", "math attention"])
def test_an_input_of_which_stock_saves_a_copy_may_be_overwritten(op, side):
    program = Program(op, "last", (BF16, BF16), overwrite=0, sides=(side, side))
    assert compare(program) >= 2
    assert compare(program._replace(twice=True))


def test_a_recomputation_that_our_node_starts_still_sees_torch_function():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {}) * (2 if function is torch.sin else 1)

    def block(x):
        with Doubling():
            x = torch.sin(x)
        return F.instance_norm(x)

    x, grad = randn(2, 4, 3, 8, layout="last").requires_grad_(), randn(2, 4, 3, 8)
    (expected,) = torch.autograd.grad(block(x), x, grad)
    with only_ours():
        (result,) = torch.autograd.grad(checkpoint(block, x, use_reentrant=False), x, grad)
    assert_right(result, expected.double())


def test_two_checkpoints_that_wait_together_keep_their_own_sides():
    x = randn(2, 4, 3, 8, layout="last").requires_grad_()

    def forward():
        return checkpoint(F.instance_norm, x, use_reentrant=False).sin().sum()

    (expected,) = torch.autograd.grad(2 * forward(), x)
    with only_ours():
        ours = forward()
    assert_right(torch.autograd.grad(ours + forward(), x)[0], expected.double())


CHECKPOINTS = {
    "reentrant": lambda *a: checkpoint(*a, use_reentrant=True),
    "non-reentrant": lambda *a: checkpoint(*a, use_reentrant=False),
    "nested": lambda f, x: checkpoint(
        lambda x: checkpoint(f, x, use_reentrant=False).clone(), x, use_reentrant=True
    ),
}
AROUND = {
    **SIDES,
    "flops": lambda: FlopCounterMode(display=False),
    "math": lambda: sdpa_kernel(SDPBackend.MATH),
}


@pytest.mark.parametrize("function", [attend, functional.scaled_dot_product_attention])
@pytest.mark.parametrize("saving", CHECKPOINTS)
@pytest.mark.parametrize(
    "passes", [("on", "off"), ("off", "on"), ("on", "flops"), ("flops", "on"), ("on", "math")]
)
def test_a_checkpoint_recomputes_the_same_dropout(passes, saving, function):
    stridewise.backends.prefer("attention", "triton")

    def gradient(wrap):
        x = source.clone().requires_grad_()
        with seeded(0):
            with AROUND[passes[0]]():
                y = wrap(lambda x: function(x, x, x, dropout_p=0.5), x)
            with AROUND[passes[1]]():
                y.square().sum().backward()
        return x.grad

    source = randn(1, 2, 8, 16)
    expected = gradient(lambda function, x: function(x))
    torch.testing.assert_close(gradient(CHECKPOINTS[saving]), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("saving", [*CHECKPOINTS, "twice nested"])
@pytest.mark.parametrize("op", ["instance_norm", "softmax", "replication pad", "conv1d"])
def test_a_dropout_after_a_kept_layout_is_recomputed_alike(op, saving):
    """Dropout lays its mask in memory order."""

    def gradient(wrap, passes):
        x = source.detach().requires_grad_()
        with seeded(0):
            with AROUND[passes[0]]():
                y = wrap(lambda x: F.dropout(OPS[op][0](x, *others)), x)
            with AROUND[passes[1]]():
                y.sin().sum().backward()
        return x.grad

    source, *others = operands(Program(op, "last"))
    for passes in (("kept", "off"), ("off", "kept"), ("kept", "flops"), ("kept", "kept")):
        expected = gradient(lambda function, x: function(x), passes)
        result = gradient(CHECKPOINTS.get(saving, SAVING["nested"]), passes)
        torch.testing.assert_close(result, expected, atol=1e-3, rtol=1e-3)


def test_auto_draws_stocks_dropout():
    q = randn(1, 2, *sized((8, 16), (1024, 512)), dtype=BF16)
    with seeded(0):
        expected = attend(q, q, q, dropout_p=0.3)
    with seeded(0), stridewise.enabled():
        assert torch.equal(attend(q, q, q, dropout_p=0.3), expected)


FUNCTIONAL = {
    "group_norm": lambda x, w: functional.group_norm(x, 2, w[:, 0, 0, 0], activation="silu"),
    "conv2d": lambda x, w: functional.conv2d(x, w, activation="relu"),
    "linear": lambda x, w: functional.linear(x, w.view(2, 8), activation="relu"),
    "attention": lambda x, w: functional.scaled_dot_product_attention(x, x * w.sum(), x),
}


@pytest.mark.parametrize("wrap", [CHECKPOINTS["non-reentrant"], homemade_checkpoint])
@pytest.mark.parametrize("name", FUNCTIONAL)
def test_a_fused_call_under_a_mode_that_covers_one_pass(name, wrap):
    stridewise.backends.prefer("attention", "triton")
    stridewise.backends.prefer("gemm", "triton")
    tensors = [randn(2, 4, 3, 8).requires_grad_(), randn(4, 4, 1, 1).requires_grad_()]
    expected = torch.autograd.grad(FUNCTIONAL[name](*tensors).sin().sum(), tensors)
    for first, second in (("flops", "off"), ("off", "flops")):
        with AROUND[first]():
            loss = wrap(FUNCTIONAL[name], *tensors).sin().sum()
        with AROUND[second]():
            results = torch.autograd.grad(loss, tensors)
        torch.testing.assert_close(results, expected, atol=1e-3, rtol=1e-3)
    with GRAD_MODES["grad in inference"]():
        assert not FUNCTIONAL[name](tensors[0] * 1, tensors[1]).requires_grad


@pytest.mark.parametrize("side", ["on", "kept"])
@pytest.mark.parametrize("op", [*NORMS, "attention", "conv2d", "reflection pad"])
def test_a_subclass_keeps_both_passes_on_our_kernels(op, side):
    program = Program(op, "last", subclass="tagged", sides=(side, side))
    with stridewise.trace() as trace:
        assert type(run(program, operands(program))[0]) is Tagged
    assert any("backward" in call.op for call in trace.calls)
    assert {call.backend for call in trace.calls} == {"triton"}, str(trace)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("op", [*KEPT, "nearest", "constant pad"])
def test_compiled_autograd(op):
    def gradients(side):
        torch.compiler.reset()
        layout = "first" if op == "attention" else "last"
        leaves = [t.requires_grad_() for t in operands(Program(op, layout))]
        with SIDES[side]():
            OPS[op][0](*leaves)  # with no trace, the next call gets the core's own node
            loss = OPS[op][0](*leaves).sin().sum()
            with torch._dynamo.compiled_autograd._enable(compiler):
                loss.backward()
        return [leaf.grad for leaf in leaves]

    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    try:
        expected = gradients("off")
    except torch._dynamo.exc.TorchRuntimeError:
        pytest.skip("this PyTorch cannot compile that backward pass")
    with stridewise.trace() as trace:
        results = gradients("kept")
    assert trace.calls[0].backend == "triton"
    torch.testing.assert_close(results, expected, atol=1e-4, rtol=1e-4)
    if core.library:
        torch.testing.assert_close(gradients("kept"), expected, atol=1e-4, rtol=1e-4)


def test_a_double_backward_through_dropout_uses_the_forward_passs_mask():
    q, k, v = (randn(1, heads, 8, 16).requires_grad_() for heads in (4, 2, 2))
    with only_ours():
        loss = attend(q, k, v, dropout_p=0.5, enable_gqa=True).square().sum()
        expected = torch.autograd.grad(loss, (q, k, v), retain_graph=True)
    results = torch.autograd.grad(loss, (q, k, v), create_graph=True)
    torch.testing.assert_close(results, expected, atol=1e-4, rtol=1e-4)
    (second,) = torch.autograd.grad(results[0].square().sum(), k)
    assert second.abs().sum() > 0


def _after_a_frozen_call(q, w):
    return (attend(*[attend(q, q, q, dropout_p=0.5)] * 3) @ w).sin()


def _after_a_call_with_no_gradient(q, w):
    with torch.no_grad():
        target = attend(q, q, q)
    return attend(q @ w, q, q, dropout_p=0.5) - target


def _beside_a_restricted_call(q, w):
    h = attend(q @ w, q, q)
    with sdpa_kernel(SDPBackend.MATH):
        return attend(h, q, q)


@pytest.mark.parametrize(
    ("block", "wrap"),
    [
        (_after_a_frozen_call, CHECKPOINTS["non-reentrant"]),
        (_after_a_call_with_no_gradient, CHECKPOINTS["non-reentrant"]),
        (_beside_a_restricted_call, homemade_checkpoint),
    ],
)
def test_like_calls_on_different_sides_are_told_apart(block, wrap):
    def gradient(wrap):
        with seeded(0):
            return torch.autograd.grad(wrap(block, q, w).square().sum(), w)

    q, w = randn(1, 1, 8, 16), (randn(16, 16) / 4).requires_grad_()
    expected = gradient(lambda block, *tensors: block(*tensors))
    with stridewise.enabled(), stridewise.trace() as trace:
        torch.testing.assert_close(gradient(wrap), expected, atol=1e-3, rtol=1e-3)
    assert ON_GPU or {"triton", "vendor"} == {c.backend for c in trace.calls if "atten" in c.op}


@pytest.mark.parametrize("trouble", ["grad turned on", "the seed used again", "no backward plan"])
def test_a_reentrant_checkpoint_keeps_our_dropout_mask(trouble, monkeypatch, new_process):
    def block(x):
        with torch.set_grad_enabled(torch.is_grad_enabled() or trouble == "grad turned on"):
            return attend(x, x, x, dropout_p=0.5)

    def refuse(*arguments):
        raise torch.OutOfMemoryError

    x = randn(1, 1, 8, 16).requires_grad_()
    with stridewise.enabled(backend="triton"):
        with seeded(0):
            loss = checkpoint(block, x, use_reentrant=True).square().sum()
        if trouble == "the seed used again":
            with seeded(0), stridewise.enabled(backend="vendor"):
                block(x)
        with monkeypatch.context() as patch:
            if trouble == "no backward plan":
                patch.setattr(attention, "_backward", refuse)
            loss.backward()
        with seeded(0), only_ours():
            (expected,) = torch.autograd.grad(block(x).square().sum(), x)
    torch.testing.assert_close(x.grad, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("op", ["instance_norm", "rms_norm", "group_norm 1-D", "math attention"])
def test_a_jacobian_by_vmap(op):
    def rows(side):
        x, *others = (t.requires_grad_() for t in operands(Program(op, "last")))
        with SIDES[side]():
            y = OPS[op][0](x, *others)
            grads = torch.stack([y.detach().cos(), y.detach().sin()])
            return torch.vmap(lambda g: torch.autograd.grad(y, (x, *others), g, True))(grads)

    torch.testing.assert_close(rows("kept"), rows("off"), atol=1e-4, rtol=1e-4)
