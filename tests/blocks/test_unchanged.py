"""`fuse` changes speed and nothing else."""

import copy
import dataclasses
import functools
import gc
import io
import random
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from fuse_helpers import Calling, check, fusions, reasons
from helpers import DEVICE, cli, randn
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import stridewise

FACTOR = 1.0
SEEN = []


class Block(nn.Module):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()
        self.settings = types.SimpleNamespace(gains=[1.0])

    def forward(self, x):
        y = self.act(self.norm(self.conv(x)) + x)
        return y * FACTOR * self.settings.gains[0] + self.offset


def image(side=4, batch=2):
    return randn(batch, 4, side, side)


@pytest.fixture
def model():
    return stridewise.fuse(nn.Sequential(Block(), Block()).to(DEVICE))


def assert_as_unfused(model, x=None):
    """Gives the trace of the fused call."""
    x, twin = image() if x is None else x, copy.deepcopy(model)
    with stridewise.trace() as trace:
        y = model(x)
    torch.testing.assert_close(y, twin(x), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-4)
    return trace


def _add_adapter(model, monkeypatch):
    model[0].conv = Calling(
        lambda self, x: self.base(x) + self.up(self.down(x)),
        base=model[0].conv,
        down=nn.Conv2d(4, 1, 1),
        up=nn.Conv2d(1, 4, 1),
    )


CHANGES = {
    "eval": lambda model, patch: model[1].norm.eval(),
    "child": lambda model, patch: setattr(model[0], "act", nn.Tanh()),
    "like child": lambda model, patch: setattr(model[0], "conv", Block().conv.to(DEVICE)),
    "appended child": lambda model, patch: model.append(nn.Tanh()),
    "adapter": _add_adapter,
    "attribute": lambda model, patch: setattr(model[0].norm, "eps", 0.5),
    "padding mode": lambda model, patch: setattr(model[0].conv, "padding_mode", "reflect"),
    "nested state": lambda model, patch: model[1].settings.gains.insert(0, 3.0),
    "shadowing attribute": lambda model, patch: setattr(model[1], "offset", 2.0),
    "class attribute": lambda model, patch: patch.setattr(Block, "offset", 2.0),
    "class's forward": lambda model, patch: patch.setattr(
        Block, "forward", lambda self, x: F.silu(self.norm(self.conv(x)))
    ),
    "global": lambda model, patch: patch.setitem(globals(), "FACTOR", 2.0),
    "patched function": lambda model, patch: patch.setattr(F, "relu", lambda x, inplace: x.tanh()),
    "no bias": lambda model, patch: setattr(model[0].conv, "bias", None),
    "weights": lambda model, patch: model.load_state_dict(
        nn.Sequential(Block(), Block()).to(DEVICE).state_dict(), assign=True
    ),
    "frozen": lambda model, patch: model.requires_grad_(False),
    "channels-last": lambda model, patch: stridewise.channels_last(model),
}


@pytest.mark.parametrize("changes", [list(CHANGES)[i::6] for i in range(6)], ids=", ".join)
def test_a_later_change_is_honoured(changes):
    for change in changes:
        model = stridewise.fuse(nn.Sequential(Block(), Block()).to(DEVICE))
        model(image())
        with pytest.MonkeyPatch.context() as patch:
            CHANGES[change](model, patch)
            trace = assert_as_unfused(model)
        assert (len(fusions(trace)), reasons(trace)) == (1, []), change


@pytest.mark.parametrize("warm", [False, True])
def test_a_hook_runs_once_on_real_values_and_the_other_blocks_stay_fused(model, warm):
    x, seen = image(), []
    if warm:
        model(x)
    hook = model[0].conv.register_forward_hook(lambda module, args, y: seen.append(y))
    with stridewise.trace() as trace:
        model(x)
    torch.testing.assert_close(seen, [F.conv2d(x, *model[0].conv.parameters(), padding=1)])
    assert reasons(trace) == ["not fused: a Conv2d in it has a hook, or a forward of its own"] * 2
    assert len(fusions(trace)) == 1
    hook.remove()
    assert not reasons(assert_as_unfused(model))


def test_a_forward_that_offloading_has_wrapped(model):
    model(image())
    block, calls = model[0], []
    block.forward = lambda x, old=block.forward: calls.append(1) or old(x)
    model(image())
    assert calls == [1]


def test_a_block_that_a_library_has_altered():
    class Altered(Block):
        def forward(self, x):
            y = self.conv(x)
            if type(y) is not torch.Tensor or torch.compiler.is_compiling():
                return y
            return self.act(self.norm(y) - x * 0.5)

    assert fusions(check(Altered(), image()))


def _counts(self, x):
    self.count += 1
    return self.block(x)


def _keeps(self, x):
    SEEN.append(y := self.block(x))
    return y


@functools.cache
def _table(size):
    return torch.ones(size, device=DEVICE)


class _Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: 2 * grad)


def _without_gradients(self, x):
    with torch.no_grad():
        scale = x.abs().max()
    return self.block(x) * scale


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: self.block(x) if x.sum() > -1e9 else x, "it calls Tensor.__bool__"),
        (lambda self, x: self.block(x) if random.random() < 2 else x, "it calls Random.random"),
        (lambda self, x: self.block(x) * _table(4), "results are cached"),
        (lambda self, x: _Doubling.apply(self.block(x)), "torch.autograd.function.apply"),
        (lambda self, x: checkpoint(self.block, x, use_reentrant=False), "it calls torch."),
        (_without_gradients, "it switches autocast or gradients"),
    ],
    ids=["data", "random", "cached", "function", "checkpoint", "no_grad"],
)
def test_what_cannot_be_recorded_runs_as_it_was_and_its_children_are_fused(forward, reason):
    _table.cache_clear()
    model = Calling(forward, block=Block())
    if reason == "results are cached":
        with stridewise.trace() as trace:
            assert stridewise.fuse(model)(image()).shape == image().shape
        assert _table(4).tolist() == [1] * 4
    else:
        trace = check(model, image(), training=True)
    assert reason in reasons(trace)[0]
    assert fusions(trace)


def test_side_effects_happen_once(capsys):
    SEEN.clear()
    counting = Calling(_counts, block=Block(), count=0)
    printing = Calling(lambda self, x: print("called") or self.block(x), block=Block())
    model = stridewise.fuse(nn.Sequential(counting, printing, Calling(_keeps, block=Block())))
    outputs = [model(image()) for _ in range(2)]
    assert (counting.count, capsys.readouterr().out) == (2, "called\n" * 2)
    assert [id(y) for y in SEEN] == [id(y) for y in outputs]
    assert int(counting.block.norm.num_batches_tracked) == 2


def test_dropout_draws_stocks_masks():
    model = nn.Sequential(Block(), nn.Dropout(0.5), Block()).to(DEVICE)
    x, twin = image(), copy.deepcopy(model)
    results = [
        (torch.manual_seed(1), m(x), torch.rand(3, device=DEVICE))[1:]
        for m in (stridewise.fuse(model), twin)
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@dataclasses.dataclass
class Outcome:
    maps: dict
    given: list


def test_arguments_are_updated_and_results_rebuilt():
    def forward(self, x, cache):
        y = self.block(x if cache[0] is None else x + cache[0])
        cache[0], cache[1] = y, cache[1] ^ 1
        return Outcome({"y": y, "rest": (x, [1, "two"])}, cache)

    model = Calling(forward, block=Block()).eval()
    twin, ours, theirs = copy.deepcopy(model), [None, 0], [None, 0]
    stridewise.fuse(model)
    for x in [image() for _ in range(4)]:
        with torch.no_grad(), stridewise.trace() as trace:
            outcome, expected = model(x, ours), twin(x, theirs)
        assert (outcome.given is ours, outcome.maps["rest"][0] is x) == (True, True)
        assert (outcome.maps["y"] is ours[0], outcome.maps["rest"][1]) == (True, [1, "two"])
        torch.testing.assert_close(ours, expected.given)
        assert (len(fusions(trace)), reasons(trace)) == (1, [])


@pytest.fixture
def builds(monkeypatch):
    from stridewise.blocks import building

    built, build = [], building.build
    monkeypatch.setattr(
        building, "build", lambda module, *rest: built.append(type(module)) or build(module, *rest)
    )
    return built


def test_one_program_serves_every_size_if_the_model_reads_none(model, builds):
    for side, batch in ((4, 2), (5, 3), (3, 2)):
        assert_as_unfused(model, image(side, batch))
    assert builds == [nn.Sequential]


def test_a_model_that_reads_ever_new_sizes_is_left_to_its_children(builds):
    model = stridewise.fuse(Calling(lambda self, x: self.block(x) / x.shape[0], block=Block()))
    for batch in range(2, 13):
        trace = assert_as_unfused(model, image(2, batch))
    assert builds == [Calling] * 8 + [Block]
    assert reasons(trace) == ["not fused: its sizes or its state change too often"]


def test_a_faulty_call_raises_stocks_error_and_spoils_nothing(model):
    with pytest.raises(RuntimeError, match="to have 4 channels, but got 3"):
        model(image()[:, :3])
    assert not reasons(assert_as_unfused(model))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        model(image(1, 1))


def test_saving_and_copying_leave_stridewise_out(model):
    names, saved = list(nn.Sequential(Block(), Block()).state_dict()), io.BytesIO()
    model(image())
    torch.save(model, saved)
    assert (list(model.state_dict()), b"stridewise" in saved.getvalue()) == (names, False)
    for twin in (copy.deepcopy(model), stridewise.unfuse(model)):
        assert twin._compiled_call_impl is None


def test_a_model_and_its_replaced_weights_are_freed_at_once():
    model = stridewise.fuse(Block().to(DEVICE))
    with torch.no_grad():
        model(image())
    gc.collect()
    gc.disable()
    try:
        references = [weakref.ref(model), weakref.ref(model.conv.weight)]
        model.conv = None
        assert references[1]() is None
        del model
        assert references[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    def call(model, x):
        return checkpoint(model, x, use_reentrant=reentrant)

    assert len(fusions(check(Block(), image(), training=True, call=call))) == 2


@pytest.mark.parametrize(("layer", "taps"), [(nn.Conv1d, 3), (nn.Conv2d, 3), (nn.Conv2d, 1)])
def test_a_filter_that_is_left_to_stock_gets_a_gradient_with_its_strides(layer, taps, monkeypatch):
    monkeypatch.setattr("stridewise.blocks.lowering._is_wholly_ours", lambda conv, args: False)
    model = nn.Sequential(layer(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), layer(8, 8, taps))
    x = randn(2, 3, *[8] * len(model[0].kernel_size))
    assert fusions(check(model, x, training=True))
    weights = [model[0].weight, model[3].weight]
    gradients = torch.autograd.grad(model(x).sin().sum(), weights)
    assert [g.stride() for g in gradients] == [w.stride() for w in weights]


@pytest.mark.parametrize(("channels", "size"), [(1, 8), (8, 5)])
def test_so_does_a_channels_last_filter_whose_output_has_both_layouts(channels, size, monkeypatch):
    monkeypatch.setattr("stridewise.blocks.lowering._is_wholly_ours", lambda conv, args: False)
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, channels, 3))
    x = randn(2, 8, size, size).to(memory_format=torch.channels_last)
    assert fusions(check(model.to(memory_format=torch.channels_last), x, training=True))
    (gradient,) = torch.autograd.grad(model(x).sin().sum(), model[2].weight)
    assert gradient.is_contiguous(memory_format=torch.channels_last)


def standardised(w):
    return F.batch_norm(w.view(1, 8, -1), None, None, training=True).reshape_as(w)


@pytest.mark.parametrize("is_ours", [False, True])
@pytest.mark.parametrize(
    "filter_of",
    [
        lambda w, mask: standardised(w),
        lambda w, mask: standardised(w * mask),
        lambda w, mask: w.transpose(0, 1).flip(2, 3),
    ],
    ids=["standardised", "pruned", "flipped"],
)
def test_a_computed_filters_parameter_gets_stocks_gradient(filter_of, is_ours, monkeypatch):
    monkeypatch.setattr("stridewise.blocks.lowering._is_wholly_ours", lambda conv, args: is_ours)

    def forward(self, x):
        return F.silu(self.norm(F.conv2d(x, filter_of(self.conv.weight, self.mask))))

    def gradient():
        return torch.autograd.grad(model(x).sin().sum(), model.conv.weight)

    model = Calling(forward, conv=nn.Conv2d(8, 8, 3), norm=nn.GroupNorm(2, 8))
    model.register_buffer("mask", (randn(8, 8, 3, 3) > -1).float())
    x = randn(2, 8, 7, 7)
    expected = gradient()
    stridewise.fuse(model)
    with stridewise.trace() as trace:
        torch.testing.assert_close(gradient(), expected, rtol=1e-3, atol=1e-3, check_stride=True)
    assert fusions(trace)


def test_a_recomputation_follows_a_forward_pass_that_was_not_fused(model):
    x = image().requires_grad_()
    expected = torch.autograd.grad(copy.deepcopy(model)(x).sin().sum(), x)
    with FlopCounterMode(display=False):
        y = checkpoint(model, x, use_reentrant=False)
    torch.testing.assert_close(
        torch.autograd.grad(y.sin().sum(), x), expected, rtol=1e-3, atol=1e-4
    )


def test_gradients_have_their_tensors_strides_and_can_be_differentiated(model):
    def penalty_gradients(model):
        leaves = [x.detach().requires_grad_(), *model.parameters()]
        first = torch.autograd.grad(model(leaves[0]).sin().sum(), leaves, create_graph=True)
        assert [g.stride() for g in first] == [t.stride() for t in leaves]
        return torch.autograd.grad(first[0].square().sum(), leaves[1])

    x, twin = image(), copy.deepcopy(model)
    torch.testing.assert_close(
        penalty_gradients(model), penalty_gradients(twin), rtol=1e-3, atol=1e-3
    )


def test_compilers_and_transforms_see_the_model_as_it_was(model):
    x = image()
    expected = copy.deepcopy(model.eval())(x)
    model(x)
    results = [
        torch.compile(model, backend="eager", fullgraph=True)(x),
        torch.fx.symbolic_trace(model)(x),
        torch.func.vmap(model)(x[None])[0],
        torch.export.export(model, (x,)).module()(x),
        torch.func.functional_call(model, dict(model.state_dict()), x),
    ]
    torch.testing.assert_close(results, [expected] * len(results), rtol=1e-4, atol=1e-4)


def test_a_forward_that_slices_its_layers_is_fused_after_the_compiler_has_run():
    torch.compile(torch.sin, backend="eager")(image())
    model = Calling(lambda self, x: self.blocks[1:](x), blocks=nn.Sequential(Block(), Block()))
    trace = check(model, image())
    assert (len(fusions(trace)), reasons(trace)) == (1, [])


def test_what_is_no_model_is_refused():
    with pytest.raises(TypeError, match="Module or a diffusers pipeline, not list"):
        stridewise.fuse([Block()])


PROGRAM = """
import torch
from torch import nn
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.GroupNorm(2, 4), nn.SiLU()).to(device)
x = torch.randn(1, 4, 5, 5, device=device)
class Scaled(nn.Identity):
    def __call__(self, x):
        return 2 * super().__call__(x)
assert torch.equal(Scaled()(x), 2 * x)
print(torch.allclose(model(x), model.forward(x), atol=1e-2), model(x).view(-1).shape)
"""


def test_run_fuses_a_programs_models(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    done = cli("run", "--fuse", "--report", "--backend", "triton", tmp_path / "program.py")
    assert done.stdout == "True torch.Size([36])\n", done.stderr
    assert "Sequential" in done.stderr
    assert "1 activation" in done.stderr
