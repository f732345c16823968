"""Recurrent layers on our kernels, against PyTorch's own in float64."""

import copy

import pytest
import torch
from helpers import DEVICE, DTYPES, ON_GPU, handle, poisoned, randn, sized
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import stridewise
from stridewise.core.errors import refusal
from stridewise.core.recipe import COOPERATIVE
from stridewise.device.arch import TARGETS
from stridewise.eager import switch
from stridewise.ops.rnn import layers, policy
from stridewise.ops.rnn.cases import BENCHMARK, RnnCase
from stridewise.ops.rnn.family import family
from stridewise.runtime.settings import Choice, Settings, choices
from stridewise.runtime.verify.tolerance import poison, trial_error

pytestmark = pytest.mark.filterwarnings("ignore:RNN module weights", "ignore:LSTM with projections")

CELLS = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "rnn_tanh": nn.RNN,
    "rnn_relu": lambda *sizes, **options: nn.RNN(*sizes, nonlinearity="relu", **options),
}
HAS_PERSISTENT = ON_GPU and handle().arch.generation == "hopper"
SOLVERS = ["stepwise", "persistent"][: 1 + HAS_PERSISTENT]


def use(solver):
    """The GEMMs have solvers of their own."""
    switch.switch_to(Settings("triton"))
    choices["rnn"] = Choice("triton", solver=solver)


def first_state(layer, batch, dtype):
    count = layer.num_layers * (1 + layer.bidirectional)
    h = randn(count, batch, layer.proj_size or layer.hidden_size, dtype=dtype)
    return (h, randn(count, batch, layer.hidden_size, dtype=dtype)) if layer.mode == "LSTM" else h


def results_of(layer, x, state=None, lengths=None):
    """The output and the last state, and then every gradient."""
    dtype = layer.weight_hh_l0.dtype
    x, state = tree_map(
        lambda t: t if t is None else t.detach().to(dtype).requires_grad_(), (x, state)
    )
    packed = lengths and pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False)
    y, last = layer(packed or x, state)
    outputs = [y.data if lengths else y, *tree_leaves(last)]
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(t.shape, generator=generator).bfloat16().to(DEVICE) for t in outputs]
    leaves = [
        t
        for t in (x, *tree_leaves(state), *layer.parameters())
        if t is not None and t.requires_grad
    ]
    gradients = torch.autograd.grad(
        outputs, leaves, [s.to(t.dtype) for s, t in zip(seeds, outputs, strict=True)]
    )
    return [t.detach() for t in (*outputs, *gradients)]


def errors_of(results, answers):
    return [
        float((t - a).norm() / a.norm().clamp(min=1e-3))
        for t, a in zip(results, answers, strict=True)
    ]


def check(layer, x, state=None, lengths=None, solver=None):
    with torch.backends.cudnn.flags(enabled=False):
        answers = results_of(copy.deepcopy(layer).double(), x, state, lengths)
    with switch.restoring(), stridewise.trace() as trace, poisoned(False):
        use(solver)
        results = results_of(layer, x, state, lengths)
    calls = [call for call in trace.calls if call.family == "rnn"]
    assert [call.backend for call in calls] == ["triton"] * 2 * layer.num_layers, trace
    assert solver is None or {
        call.solver.replace("hopper", "").replace("pointer", "").strip("+") for call in calls
    } == {solver}
    assert {t.dtype for t in results} == {x.dtype}
    assert [t.shape for t in results] == [t.shape for t in answers]
    # A rounding may put a ReLU's input on its other side.
    allowed = 1e-5 if x.dtype == torch.float32 else torch.finfo(x.dtype).eps * 4
    assert max(errors_of(results, answers)) < (
        allowed**0.5 if layer.mode == "RNN_RELU" and x.itemsize == 2 else allowed
    )
    return results


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("cell", CELLS)
def test_each_cell_in_both_directions(cell, dtype, solver):
    hidden, batch = sized(36, 200), sized(3, 19)
    layer = CELLS[cell](8, hidden, 2, bidirectional=True).to(DEVICE, dtype)
    x = randn(sized(3, 40), batch, 8, dtype=dtype)
    check(layer, x, first_state(layer, batch, dtype), solver=solver)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("cell", "options"),
    [("lstm", {}), ("gru", {"bias": False}), ("rnn_tanh", {}), ("lstm", {"proj_size": 5})],
    ids=str,
)
def test_a_packed_sequence(cell, options, solver):
    layer = CELLS[cell](8, sized(8, 200), bidirectional=True, batch_first=True, **options).to(
        DEVICE
    )
    lengths = [2, 5, 1, 5, 3] * sized(1, 4)
    x = randn(len(lengths), 5, 8)
    check(layer, x, first_state(layer, len(lengths), x.dtype), lengths, solver)


@pytest.mark.usefixtures("unchecked_when_interpreted")
@settings(max_examples=sized(12, 8), deadline=None, derandomize=True, database=None)
@given(st.data())
def test_any_layer(data):
    def draw(*values):
        return data.draw(st.sampled_from(values))

    cell, dtype, hidden = draw(*CELLS), draw(*DTYPES), draw(1, 2, 7, 16, 33, sized(40, 300))
    steps, batch, inputs = draw(1, 2, 5), draw(1, 2, 17), draw(1, 3, 24)
    options = {name: draw(False, True) for name in ("bias", "batch_first", "bidirectional")}
    options |= {"proj_size": draw(0, hidden // 2)} if cell == "lstm" else {}
    torch.manual_seed(0)
    layer = CELLS[cell](inputs, hidden, draw(1, 2), **options).to(DEVICE, dtype)
    shape = (batch, steps) if layer.batch_first else (steps, batch)
    x = randn(*shape, inputs, dtype=dtype, layout=draw("first", "last", "sliced", "unaligned"))
    lengths = draw(None, [steps - i % steps for i in range(batch)])
    check(layer, x, draw(None, first_state(layer, batch, dtype)), lengths)


def test_weights_that_are_not_flattened_and_a_frozen_one():
    layer = nn.GRU(6, 8).to(DEVICE)
    layer.weight_hh_l0.data = randn(8, 24).t() / 3
    layer.weight_ih_l0.data = randn(24, 6, layout="unaligned")
    layer.bias_ih_l0.requires_grad_(False)
    check(layer, randn(3, 2, 6))


@pytest.mark.parametrize("batch_first", [False, True])
def test_strides_are_stocks_and_the_output_may_be_overwritten(batch_first):
    layer, x = nn.LSTM(4, 8, batch_first=batch_first).to(DEVICE), randn(3, 2, 4)
    stock = tree_leaves(layer(x))
    with stridewise.enabled(backend="triton"):
        ours, unbatched = tree_leaves(layer(x)), layer(x[0] if batch_first else x[:, 0])[0]
        ours[0].relu_().sum().backward()
    assert [t.stride() for t in ours] == [t.stride() for t in stock]
    torch.testing.assert_close(unbatched, stock[0][0] if batch_first else stock[0][:, 0])
    (expected,) = torch.autograd.grad(stock[0].relu().sum(), layer.weight_hh_l0)
    torch.testing.assert_close(layer.weight_hh_l0.grad, expected)


def test_dropout_falls_between_layers_and_a_checkpoint_repeats_it():
    layer, x = nn.GRU(4, 8, 2, dropout=0.5).to(DEVICE), randn(3, 2, 4).requires_grad_()
    halves = [nn.GRU(n, 8).to(DEVICE) for n in (4, 8)]
    for half, weights in zip(halves, layer.all_weights, strict=True):
        half.load_state_dict(dict(zip(half.state_dict(), weights, strict=True)))
    torch.manual_seed(1)
    expected = halves[1](torch.dropout(halves[0](x)[0], 0.5, True))[0]
    with stridewise.enabled(backend="triton"):
        torch.manual_seed(1)
        y = checkpoint(layer, x, use_reentrant=False)[0]
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*[torch.autograd.grad(t.sum(), x) for t in (y, expected)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(dtype):
    layer, x = nn.LSTM(8, 16).to(DEVICE), randn(4, 2, 8)
    answers = results_of(copy.deepcopy(layer).double(), x)
    with torch.autocast(DEVICE, dtype):
        expected = layer(x)[0].dtype if ON_GPU else dtype
        with stridewise.enabled(backend="triton"), stridewise.trace() as trace:
            results = results_of(layer, x)
    assert [c.backend for c in trace.calls if c.family == "rnn"] == ["triton"] * 2
    assert [t.dtype for t in results] == [expected] * 3 + [torch.float32] * 5
    assert max(errors_of(results, answers)) < 4 * torch.finfo(expected).eps


def test_with_the_vendors_library_off_it_has_a_second_derivative():
    layer, x = nn.LSTM(3, 4, bidirectional=True).to(DEVICE), randn(3, 2, 3).requires_grad_()

    def penalty_gradient():
        (slope,) = torch.autograd.grad(layer(x)[0].sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), layer.weight_hh_l0_reverse)

    with torch.backends.cudnn.flags(enabled=False, allow_tf32=False):
        stock = penalty_gradient()
        with stridewise.enabled(), stridewise.trace() as trace:
            torch.testing.assert_close(penalty_gradient(), stock)
    assert (trace.calls[0].op, trace.calls[0].backend) == ("lstm", "triton")


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_nan_stays_in_its_sample_and_after_its_step(solver):
    layer, x = nn.LSTM(8, sized(8, 200)).to(DEVICE), randn(4, 3, 8)
    x[2, 1, 0] = torch.nan
    with switch.restoring(), torch.no_grad():
        use(solver)
        y = layer(x)[0]
    spoilt = torch.zeros(4, 3, 1, dtype=torch.bool, device=DEVICE)
    spoilt[2:, 1] = True
    assert torch.equal(y.isnan(), spoilt.expand_as(y))


def test_wrong_arguments_raise_stocks_errors():
    layer, x = nn.GRU(4, 8).to(DEVICE), randn(3, 2, 4)
    with stridewise.enabled(backend="triton"):
        with pytest.raises(RuntimeError, match="sequence length"):
            layer(x[:0])
        with pytest.raises(RuntimeError, match="type"):
            layer(x, randn(1, 2, 8, dtype=torch.float64))
        assert layer(x[:, :0])[0].shape == (3, 0, 8)


@pytest.mark.parametrize("target", TARGETS)
def test_blocks_wait_only_in_a_cooperative_launch_that_fits_a_card_on_which_it_has_run(target):
    arch = TARGETS[target]
    for case in [
        *BENCHMARK,
        RnnCase("", "lstm", (3, 5000, 8), 640),
        RnnCase("", "gru", (3, 2, 8), 8192),
    ]:
        for problem in [
            t.problem for t in case.tasks("first", "train", "fp16", arch) if t.family is family
        ]:
            ranked = family.candidates(problem, arch)
            assert "stepwise" in {candidate.solver for candidate in ranked}
            assert arch.platform == "cuda" or family.gains(problem, arch, ranked[0].microseconds)
            for candidate in [c for c in ranked if c.solver == "persistent"]:
                launch = family.build(problem, arch, candidate).launches[-1]
                waits = launch.arguments["p_exchange"] is not None
                assert target == "sm_90"
                assert (COOPERATIVE in launch.options) == waits
                assert launch.grid <= arch.num_sms or not waits


@pytest.mark.parametrize(
    ("dtype", "steps", "state", "trains", "reason"),
    [
        (torch.float32, 200, (2, 4, 512), True, None),
        (torch.float32, 8, (2, 4, 512), True, "too short"),
        (torch.float16, 50, (1, 32, 512), False, "too short"),
        (torch.float32, 200, (2, 128, 128), False, None),
        (torch.float32, 200, (2, 128, 128), True, "small state"),
        (torch.float32, 200, (2, 8, 64), False, "small state"),
    ],
)
def test_auto_leaves_to_cudnn_what_it_runs_as_fast(dtype, steps, state, trains, reason):
    found = refusal(policy.require_worthwhile, "lstm", dtype, steps, torch.Size(state), trains)
    assert found is None if reason is None else reason in str(found)


def test_a_new_length_or_batch_runs_on_the_same_kernel():
    layer = nn.GRU(8, 8).to(DEVICE)
    with stridewise.enabled(backend="triton"), torch.no_grad():
        layer(randn(3, 2, 8))
        before = {variant for variant in handle().kernels if ".rnn." in variant.kernel}
        layer(randn(7, 3, 8))
    assert before == {variant for variant in handle().kernels if ".rnn." in variant.kernel} != set()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        RnnCase("local", "lstm", (9, 300, 8), 48, own_dtype="fp32"),
        RnnCase("rounds", "lstm", (9, 150, 8), 1000, own_dtype="bf16"),
        RnnCase(
            "packed",
            "gru",
            (5, 40, 8),
            300,
            1,
            True,
            batch_sizes=(40, 33, 9, 8, 1),
            own_dtype="fp16",
        ),
    ],
    ids=lambda case: case.name,
)
def test_the_likeliest_tiles_of_both_solvers(case):
    card = handle()
    for problem in [
        t.problem for t in case.tasks("first", "train", arch=card.arch) if t.family is family
    ]:
        trial, ranked = (
            family.make_trial(problem, card.device),
            family.candidates(problem, card.arch),
        )
        for candidate in [
            c for name in SOLVERS for c in [c for c in ranked if c.solver == name][:2]
        ]:
            results = [poison(result) for result in trial.results]
            card.bind(candidate, family.build(problem, card.arch, candidate)).run(trial.addresses)
            assert trial_error(trial, results) <= 1, candidate


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "tf32"), [*[(d, False) for d in DTYPES], (torch.float32, True)], ids=str
)
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_after_2000_steps_the_error_is_at_most_twice_stocks(cell, dtype, tf32):
    torch.backends.cudnn.allow_tf32 = tf32
    layer, x = CELLS[cell](256, 256).to(DEVICE, dtype), randn(2000, 4, 256, dtype=dtype)
    answers = results_of(copy.deepcopy(layer).double(), x)
    stock = errors_of(results_of(layer, x), answers)
    with stridewise.enabled(backend="triton"):
        ours = errors_of(results_of(layer, x), answers)
    assert all(error <= 2 * theirs for error, theirs in zip(ours, stock, strict=True)), (
        ours,
        stock,
    )


@pytest.mark.gpu
def test_layers_that_each_fill_the_card_run_on_several_streams_at_once():
    layer, x = nn.LSTM(64, 1024).to(DEVICE, torch.half), randn(300, 16, 64, dtype=torch.half)
    big, streams, results = (
        randn(8192, 8192, dtype=torch.half),
        [torch.cuda.Stream() for _ in range(4)],
        [],
    )
    with stridewise.enabled(backend="triton"), torch.no_grad():
        expected = layer(x)[0]
        torch.cuda.synchronize()
        for stream in streams * 5:
            with torch.cuda.stream(stream):
                torch.mm(big, big)
                results.append(layer(x)[0])
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in results)


@pytest.mark.gpu
@pytest.mark.parametrize("solver", SOLVERS)
def test_a_graph_replays_both_passes_of_a_packed_sequence(solver):
    layer, rows = nn.LSTM(8, 200, bidirectional=True).to(DEVICE), randn(9, 8).requires_grad_()

    def step():
        y = layer(PackedSequence(rows, torch.tensor([4, 3, 2])))[0].data
        return y, *torch.autograd.grad(y.sin().sum(), [rows, layer.weight_hh_l0])

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with switch.restoring(), torch.cuda.stream(stream):
        use(solver)
        step()
        with torch.cuda.graph(graph, stream=stream):
            results = step()
        rows.data.normal_()
        graph.replay()
        assert all(map(torch.equal, results, step()))


def test_with_the_vendors_library_off_a_frozen_layers_input_may_be_overwritten():
    layer = nn.LSTM(4, 4, device=DEVICE).requires_grad_(False)
    x = randn(2, 2, 4).requires_grad_()
    [expected] = torch.autograd.grad((x + layer(x)[0]).sum(), x)
    with (
        stridewise.enabled(backend="triton"),
        torch.backends.cudnn.flags(enabled=False, allow_tf32=False),
    ):
        z = x * 1
        with stridewise.trace() as trace:
            z += layer(z)[0]
        z.sum().backward()
    assert [(call.op, call.copies) for call in trace.calls] == [("copy", 1), ("lstm", 0)]
    assert trace.calls[1].backend == "triton"
    torch.testing.assert_close(x.grad, expected, atol=1e-4, rtol=1e-4)


def test_a_nan_in_one_directions_projected_state_stays_in_that_direction():
    layer = nn.LSTM(4, 4, proj_size=2, bidirectional=True, device=DEVICE)
    h = randn(2, 2, 2)
    h[0, 1, 0] = torch.nan
    with stridewise.enabled(backend="triton"), stridewise.trace() as trace:
        y, _ = layer(randn(3, 2, 4), (h, randn(2, 2, 4)))
    assert {call.backend for call in trace.calls if call.family == "rnn"} == {"triton"}
    assert y.isnan().tolist() == [[[False] * 4, [True, True, False, False]]] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("given", DTYPES)
def test_under_autocast_the_output_has_stocks_dtype_whatever_the_inputs(given):
    layer, x = nn.GRU(4, 4, device=DEVICE), randn(3, 2, 4, dtype=given)
    with torch.autocast(DEVICE, torch.bfloat16):
        expected = layer(x)[0]
        with stridewise.enabled(backend="triton"):
            torch.testing.assert_close(layer(x)[0], expected, atol=2e-2, rtol=2e-2)


def test_a_copy_of_the_weights_is_traced_and_keeps_the_gradient_right(monkeypatch):
    monkeypatch.setattr(layers, "_may_be_overwritten_unseen", lambda *_: True)
    layer, x = nn.GRU(4, 8).to(DEVICE), randn(3, 2, 4).requires_grad_()
    (expected,) = torch.autograd.grad(layer(x)[0].sum(), x)
    with stridewise.enabled(backend="triton"), stridewise.trace() as trace:
        y = layer(x)[0]
    layer.weight_hh_l0.data.add_(1)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], expected, atol=1e-4, rtol=1e-4)
    assert [(call.op, call.copies) for call in trace.calls] == [("copy", 4), ("gru", 0)]
