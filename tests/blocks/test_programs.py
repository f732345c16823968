"""Programs that could tell a recording from their own `forward` give what they give unfused."""

import contextlib
import copy
import functools
import io
import itertools
import operator
import pickle
import sys
import threading
import time
import types
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from fuse_helpers import Calling, fusions, reasons
from helpers import DEVICE, randn
from torch import nn

import stridewise
from stridewise.blocks import bytecode, lowering
from stridewise.core.torch_modules import CALL_OVERRIDE

LAST = torch.channels_last
PROGRAMS = []


def program(function):
    """It takes `fuse`, or a function that does nothing."""
    PROGRAMS.append(function)
    return function


def conv(ins=8, size=1):
    return nn.Conv2d(ins, 8, size, device=DEVICE)


def net(forward, **others):
    return Calling(forward, conv=conv(), **others)


def image(side=4, batch=2):
    return randn(batch, 8, side, side)


def gradients(model, y):
    y.sin().sum().backward()
    return [p.grad.contiguous() for p in model.parameters()]


class KeepsAll(nn.Sequential):
    def __getstate__(self):
        return dict(self.__dict__)


class Parent:
    gain = 2.0


@program
def a_result_is_sliced_along_its_first_dimension(fuse):
    model = fuse(net(lambda self, x: ((y := self.conv(x).relu())[:1], y[::2], y[:][-1:])))
    return model(image())


@program
def one_branch_is_the_others_filter_and_the_vendor_convolves_them(fuse):
    def forward(self, x, z):
        return F.conv2d(self.norm(self.conv(x)).relu(), self.norm(self.conv(z)).relu())

    with mock.patch.object(lowering, "_is_wholly_ours", return_value=False):
        model = fuse(net(forward, norm=nn.GroupNorm(2, 8)))
        return gradients(model, model(image(6), image(3)) / 8)


@program
def copies_run_their_own_weights(fuse):
    model = fuse(KeepsAll(conv(), nn.ReLU()))
    model(x := image())
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    twins.append(replica := model._replicate_for_data_parallel())
    replica._modules["0"] = conv()
    model[0].bias.data.add_(1)
    return [twin(x) for twin in twins]


@program
def graphs_and_scripts(fuse):
    traced = torch.fx.symbolic_trace(nn.Sequential(conv(), nn.ReLU()))
    return fuse(nn.Sequential(traced, torch.jit._script.script(nn.ReLU())))(image())


@program
def an_attribute_of_a_parameter(fuse):
    model = fuse(net(lambda self, x: F.conv2d(x, getattr(w := self.conv.weight, "fast", w))))
    model(x := image())
    model.conv.weight.fast = model.conv.weight * 3
    return model(x)


@program
def computed_names(fuse):
    def forward(self, x):
        return F.leaky_relu(self.conv(x) * getattr(self.gains, f"g{1}"), **vars(self.slopes))

    gains, slopes = types.SimpleNamespace(g1=2.0), types.SimpleNamespace(negative_slope=0.1)
    model = fuse(net(forward, gains=gains, slopes=slopes))
    results = [model(x := image())]
    gains.g1 = 5.0
    results.append(model(x))
    slopes.negative_slope = 0.9
    return [*results, model(x)]


@program
def other_ways_to_read_a_setting(fuse):
    def matched(self):
        match self.settings:
            case types.SimpleNamespace(gain=gain):
                return gain

    settings, results, x = types.SimpleNamespace(gain=2.0), [], image()
    cached, getter = functools.cache(lambda: settings.gain), operator.attrgetter("settings.gain")
    counter = itertools.count(1).__next__
    for read in (
        matched,
        lambda self: cached(),
        lambda self: getter(self),
        lambda self: getattr(self, "gain", 2.0),
        lambda self: counter(),
        lambda self: 1 + torch.are_deterministic_algorithms_enabled(),
    ):
        settings.gain = 2.0
        cached.cache_clear()
        model = net(lambda self, x: self.conv(x) * self.read(self), read=read, settings=settings)
        model.spare = None
        fuse(model)(x)
        del model.spare
        settings.gain = model.gain = 4.0
        cached.cache_clear()
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            results.append(model(x))
        finally:
            torch.use_deterministic_algorithms(False)
    return results


class Ignoring:
    def __enter__(self):
        return self

    def __exit__(self, *error):
        return True


@contextlib.contextmanager
def ignoring():
    try:
        yield
    except RuntimeError:
        return


@program
def an_error_is_suppressed(fuse):
    def forward(self, x, skip):
        y = self.conv(x)
        with self.context():
            return y + skip
        return y

    contexts = (lambda: contextlib.suppress(RuntimeError), Ignoring, ignoring)
    models = [fuse(net(forward, context=context)) for context in contexts]
    return [model(image(), image(side)) for model in models for side in (4, 5)]


@program
def an_unused_heads_hook_is_not_called(fuse):
    def forward(self, x):
        y = (self.norm(self.conv(x)) + x).relu()
        return y.sin(), self.head(y)

    model = fuse(net(forward, norm=nn.BatchNorm2d(8), head=nn.Conv2d(8, 8, 1, bias=False)))
    model.head.weight.register_hook(lambda grad: grad.clamp(-1, 1))
    with mock.patch("stridewise.fusion.gains.norm_sums_pay", return_value=True):
        model(image())[0].sum().backward()
    return model.norm.weight.grad


@program
def a_weak_reference(fuse):
    parent = Parent()
    model = fuse(net(lambda self, x: self.conv(x) * self.up().gain, up=weakref.ref(parent)))
    model(x := image())
    parent.gain = 5.0
    return model(x)


@program
def arguments_that_become_one(fuse):
    model = fuse(net(lambda self, x, k: self.conv(x) if k is x else self.conv(x) + k))
    model(x := image(), image())
    return model(x, x)


@program
def a_number_that_becomes_an_equal_tensor(fuse):
    model = fuse(net(lambda self, x: self.conv(x) * self.gain, gain=2.0))
    model(x := image())
    model.gain = torch.tensor(2.0, requires_grad=True)
    return torch.autograd.grad(model(x).sum(), model.gain)


@program
def a_functions_own_attribute(fuse):
    def forward(self, x):
        forward.calls += 1
        return self.conv(x)

    forward.calls, model = 0, fuse(net(forward))
    return [model(image()) for _ in range(3)], forward.calls


@program
def printing_through_a_partial(fuse):
    log = functools.partial(print, "called")
    model = fuse(net(lambda self, x: self.log() or self.conv(x), log=log))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        return [model(image()) for _ in range(2)], len(printed.getvalue())


@program
def a_product_with_one_is_overwritten(fuse):
    model = fuse(net(lambda self, x: self.conv(x).tanh() * 1.0).to(memory_format=LAST))
    return gradients(model, model(image()).add_(1))


@program
def a_slice_that_was_whole(fuse):
    linear = nn.Linear(8, 8)
    model = fuse(Calling(lambda self, x: self.fc(x).relu()[:, :4].contiguous(), fc=linear))
    return [model(randn(2, length, 8)).view(-1) for length in (3, 6)]


@program
def an_input_is_overwritten_after_its_copy(fuse):
    model = fuse(net(lambda self, x: self.conv(x.contiguous())))
    y = model(x := image().contiguous(memory_format=LAST))
    x.zero_()
    return gradients(model, y)


@program
def a_padded_tensor_is_overwritten_and_the_vendor_convolves_it(fuse):
    def forward(self, x):
        y = self.conv(x)
        return y.add_(self.wide(F.pad(y, (1, 1, 1, 1))))

    model = fuse(net(forward, wide=conv(size=3)).to(memory_format=LAST))
    with mock.patch("stridewise.fusion.gains.is_ours", return_value=False):
        return gradients(model, model(image()))


@program
def sequences_with_other_channels(fuse):
    def forward(self, a, b):
        return self.conv(torch.cat([a, b], 1))

    def normalised(self, x):
        return self.conv(F.instance_norm(x).square()[:, :2])

    joining = fuse(Calling(forward, conv=nn.Conv1d(24, 8, 1)))
    norm = fuse(Calling(normalised, conv=nn.Conv1d(2, 8, 1)))
    a, b = randn(2, 8, 4), randn(2, 16, 4)
    with torch.no_grad():
        return joining(a, b), joining(b, a), norm(a), norm(b)


@program
def an_error_is_caught(fuse):
    def forward(self, x, skip):
        y = self.conv(x)
        try:
            return y + skip
        except RuntimeError:
            return y + F.interpolate(skip, y.shape[2:])

    model = fuse(net(forward))
    return model(image(), image()), model(image(), image(5))


@program
def a_cache_outlives_a_faulty_call(fuse):
    def forward(self, x, cache):
        cache[0] = self.conv(x) + cache[0]

    model, cache = fuse(net(forward)), [image()]
    with torch.no_grad():
        model(image(), cache)
        with pytest.raises(RuntimeError, match="must match"):
            model(image(5), cache)
    return cache


@program
def the_gradient_of_a_returned_map(fuse):
    model = fuse(net(lambda self, x: (y := self.conv(x).relu(), self.head(y)), head=conv()))
    y, z = model(image())
    return torch.autograd.grad(z.sum(), y)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_a_program_gives_the_same(function):
    results = []
    for fuse in (lambda model: model, stridewise.fuse):
        torch.manual_seed(0)
        with stridewise.trace() as trace, torch.backends.cudnn.flags(True, allow_tf32=False):
            results.append(function(fuse))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3, check_stride=True)
    assert fusions(trace) or reasons(trace)


def test_another_threads_writes_are_not_undone():
    shared, count, stop = {"gain": 2.0, "served": 0}, [0], threading.Event()

    def serve():
        while not stop.is_set():
            shared["served"] += 1
            count[0] += 1
            time.sleep(1e-3)

    model = stridewise.fuse(net(lambda self, x: self.conv(x) * shared["gain"]))
    (thread := threading.Thread(target=serve)).start()
    model(image())
    stop.set()
    thread.join()
    assert shared["served"] == count[0]


@pytest.mark.usefixtures("large")
def test_an_empty_batch_does_not_end_fusing():
    model = stridewise.fuse(nn.Sequential(conv(), nn.ReLU()))
    with stridewise.trace() as trace:
        model(image(batch=0))
        model(image())
    assert (reasons(trace), fusions(trace)) == (["not fused: its input is empty"], ["1 activation"])


def test_only_an_except_clause_catches():
    def note():
        frame = sys._getframe(1)
        found.append(bytecode.catches(frame.f_code, frame.f_lasti))

    found = []
    with contextlib.nullcontext():
        note()
    try:
        note()
    finally:
        note()
    try:
        with contextlib.nullcontext():
            note()
    except (KeyError, torch.OutOfMemoryError):
        raise
    assert found == [False, False, False, True]


def test_refused_children_of_a_refused_module_run_without_their_blocks_until_its_mode_changes():
    def forward(self, x):
        return self.child(x) if x.sum() > -1e9 else x

    model, x = Calling(forward), randn(2, 8)
    model.child = Calling(lambda self, x: x + 1)
    stridewise.fuse(model)
    block = vars(model.child)[CALL_OVERRIDE]
    for _ in range(3):
        assert torch.equal(model(x), x + 1)
    assert vars(model.child)[CALL_OVERRIDE] is None
    model.eval()(x)
    assert vars(model.child)[CALL_OVERRIDE] is block
    model(x), model(x)
    stridewise.unfuse(model.child)
    model.train()(x)
    assert vars(model.child)[CALL_OVERRIDE] is None


GONE = weakref.proxy(nn.ReLU())


def test_an_error_of_the_recordings_own_watch_never_reaches_the_program():
    def forward(m, x):
        return GONE(x) if m.logs else m.conv(x).relu()

    model, x = Calling(forward, conv=nn.Conv2d(4, 4, 1), logs=False), randn(1, 4, 3, 3)
    expected = model(x)
    torch.testing.assert_close(stridewise.fuse(model)(x), expected)
