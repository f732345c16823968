"""Each rule in a fused block: it fires, on our kernels, and gives stock's values and strides."""

import pytest
import torch
import torch.nn.functional as F
from fuse_helpers import Calling, check, fusions, reasons
from helpers import DEVICE, randn, sized
from torch import nn

import stridewise
from stridewise.fusion import filters

BOTH = pytest.mark.parametrize("training", [False, True])


def conv(ins=8, outs=8, **settings):
    return nn.Conv2d(ins, outs, 3, **{"padding": 1} | settings)


def image(channels=8, side=None):
    side = side or sized(4, 96)
    return randn(2, channels, side, side)


def ours(trace):
    return [call.op for call in trace.calls if call.family != "fuse" and call.backend == "triton"]


def varied(norm):
    for tensor in (*norm.parameters(), *norm.buffers()):
        if tensor.is_floating_point():
            tensor.data.uniform_(0.5, 1.5)
    return norm


@BOTH
@pytest.mark.parametrize(
    "norm", [nn.BatchNorm2d(8), nn.GroupNorm(2, 8), nn.InstanceNorm2d(8, affine=True)], ids=str
)
@pytest.mark.parametrize("activation", [F.relu, F.leaky_relu, F.silu], ids=lambda f: f.__name__)
def test_a_residual_block(norm, activation, training):
    def forward(self, x):
        x = self.first(x)
        y = self.norm(self.second(x))
        y += x
        return self.last(activation(y))

    model = Calling(forward, first=conv(), second=conv(), last=conv(), norm=varied(norm))
    trace = check(model, image(), training=training)
    assert fusions(trace)[0].startswith("1 residual, 1 activation")
    assert len([op for op in ours(trace) if "norm" in op]) == 1 + training


def test_many_frozen_norms_fold_into_their_convolutions():
    layers = [
        m for _ in range(12) for m in (nn.Conv2d(4, 4, 1), varied(nn.BatchNorm2d(4)), nn.ReLU())
    ]
    model = nn.Sequential(*layers)
    trace = check(model, image(4, 2))
    assert fusions(trace) == ["12 batch_norm, 12 activation"]
    assert set(ours(trace)) == {"convolution"}
    x = image(4, 2)
    model[-2].running_mean.data.sub_(5)  # which no version counter shows
    with torch.no_grad():
        torch.testing.assert_close(model(x), stridewise.unfuse(model)(x))


def test_a_frozen_norm_as_detection_models_write_it():
    norm = varied(pytest.importorskip("torchvision").ops.FrozenBatchNorm2d(8))
    trace = check(nn.Sequential(conv(), norm, nn.ReLU()), image())
    assert fusions(trace) == ["1 scale_and_shift, 1 activation"]


@BOTH
def test_padding_and_upsampling(training):
    def forward(self, x):
        x = self.second(F.pad(self.first(x), (2, 0, 1, 1)))
        return self.last(F.interpolate(x, scale_factor=2))

    model = Calling(forward, first=conv(), second=conv(padding=0), last=conv())
    assert fusions(check(model, image(), training=training)) == ["1 padding, 1 upsampling"]


@BOTH
@pytest.mark.usefixtures("large")
def test_a_convolution_reads_a_cat_in_place(training):
    def forward(self, x):
        skip = self.first(x)
        return F.relu(self.last(torch.cat([self.second(skip), skip], 1)) + skip)

    model = Calling(forward, first=conv(), second=conv(8, 16), last=conv(24, 8))
    trace = check(model, image(), training=training)
    assert fusions(trace) == ["1 residual, 1 concatenation, 1 activation"]
    assert "cat" not in ours(trace)


@BOTH
@pytest.mark.parametrize("activation", [F.gelu, F.silu, torch.sigmoid], ids=lambda f: f.__name__)
def test_a_gated_activation(activation, training):
    def forward(self, x):
        x, gate = self.linear(x).chunk(2, -1)
        return x * activation(gate)

    trace = check(
        Calling(forward, linear=nn.Linear(8, 32)), randn(2, sized(3, 8200), 8), training=training
    )
    assert fusions(trace) == ["1 gate"]
    assert any(op.startswith("gated") for op in ours(trace))


def _as_llama(self, x):
    wide = x.float() if x.dtype != torch.float64 else x
    scaled = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return self.weight * scaled.to(x.dtype)


def _by_division(self, x):
    return x / torch.sqrt((x * x).mean(dim=1, keepdim=True) + 1e-5) * self.weight.view(-1, 1, 1)


def _as_wan(self, x):
    return F.silu(F.normalize(x, dim=1) * 8**0.5 * self.weight[:, None, None] + 0.0)


def _with_another_factor(self, x):
    return F.normalize(x, dim=-1) * 3 * self.weight


@BOTH
@pytest.mark.parametrize("forward", [_as_llama, _by_division, _as_wan, _with_another_factor])
def test_an_rms_norm_written_out(forward, training):
    model = Calling(forward, weight=nn.Parameter(torch.rand(8) + 0.5))
    trace = check(model, image(side=8), training=training)
    assert fusions(trace)[0].startswith("1 rms_norm")
    assert ours(trace) == ["rms_norm", "rms_norm_backward"][: 1 + training]


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: F.normalize(x, dim=1, eps=10.0) * self.weight,
        lambda self, x: F.normalize(x, p=1, dim=-1) * self.weight,
        lambda self, x: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6),
        lambda self, x: x * torch.rsqrt(x.pow(2).mean((-1, -2), keepdim=True) + 1e-6),
        lambda self, x: x.exp() * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
    ],
)
def test_what_is_no_rms_norm(forward):
    trace = check(Calling(forward, weight=nn.Parameter(torch.rand(8))), image(side=8))
    assert reasons(trace) == ["not fused: nothing in it can be fused"]


def test_a_linear_layer_with_a_residual_and_an_activation():
    model = Calling(lambda self, x: F.gelu(self.linear(x) + x), linear=nn.Linear(16, 16))
    trace = check(model, randn(2, 3, 16))
    assert (fusions(trace), ours(trace)) == (["1 residual, 1 activation"], ["linear"])


def test_a_swish_written_out_joins_its_norm():
    def forward(self, x):
        y = self.norm(x)
        return self.conv(y * torch.sigmoid(y))

    trace = check(Calling(forward, norm=nn.GroupNorm(2, 8), conv=conv()), image(), training=True)
    assert fusions(trace) == ["1 swish, 1 activation"]


def test_a_norm_takes_its_statistics_from_the_convolution(monkeypatch):
    monkeypatch.setattr("stridewise.fusion.gains.moments_pay", lambda *_: True)
    model = nn.Sequential(conv(), varied(nn.BatchNorm2d(8)), conv(), nn.GroupNorm(2, 8), conv())
    assert fusions(check(model, image(), training=True)) == ["2 statistics"]


@BOTH
@pytest.mark.parametrize(
    "between",
    [
        lambda x: F.pad(x, (1,) * 6, mode="replicate"),
        lambda x: F.interpolate(x, scale_factor=(1, 3, 1)),
        lambda x: F.interpolate(x, scale_factor=2, mode="trilinear"),
        lambda x: F.avg_pool3d(x, 2),
        lambda x: torch.cat([x[:, :, :1], x[:, :, :1], x], 2),
    ],
)
def test_maps_stay_channels_last_between_convolutions(between, training):
    children = {"first": nn.Conv3d(8, 8, 1), "last": nn.Conv3d(8, 8, 1)}
    model = Calling(lambda self, x: self.last(between(self.first(x))), **children)
    side = sized(2, 32)
    trace = check(model, randn(1, 8, side, side, side), training=training)
    assert not any(call.copies for call in trace.calls[2:-1] if not training)
    assert len({op.removesuffix("_backward") for op in ours(trace)}) == 2


@pytest.mark.parametrize("layout", ["first", "last"])
def test_views_work_within_a_block_and_after_it(layout):
    def forward(self, x):
        y = self.norm(self.conv(x))
        if y.dtype == torch.float64:  # cuDNN has no channels-last for the reference
            y = y.contiguous(memory_format=torch.channels_last) if layout == "last" else y
        rows = y.view(2, -1) if layout == "first" else y.permute(0, 2, 3, 1).view(-1, 8)
        rows[0] = 0  # which `y` must show
        return y, rows.sum(1)

    x = randn(2, 8, 4, 4, layout=layout)
    assert fusions(
        check(
            Calling(forward, conv=conv(), norm=nn.BatchNorm2d(8, affine=False)), x, training=False
        )
    )


def test_a_program_may_overwrite_what_stock_does_not_save():
    def forward(self, x):
        padded = self.first(x)
        y = F.leaky_relu(self.second(F.pad(padded, (1, 1, 1, 1))))
        padded *= 2
        y += 1
        return self.last(y + padded)

    model = Calling(forward, first=conv(), second=conv(padding=0), last=conv())
    assert "padding" in fusions(check(model, image(), training=True))[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_is_as_close_to_fp32_as_stock(dtype):
    model = nn.Sequential(
        conv(), nn.GroupNorm(2, 8), nn.ReLU(), conv(), nn.BatchNorm2d(8), nn.SiLU()
    )

    def call(model, x):
        with torch.autocast(DEVICE, dtype, enabled=x.dtype == torch.float32):
            return model(x)

    assert "2 activation" in fusions(check(model, image(side=8), training=True, call=call))[0]


def _under_autocast(model, x):
    with torch.autocast(DEVICE, torch.bfloat16, enabled=x.dtype == torch.float32):
        return model(x)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    "layer",
    [
        conv(),
        conv(groups=8),
        conv(groups=2, stride=2),
        conv(outs=3, bias=False),
        nn.Conv2d(8, 24, 1),
        nn.ConvTranspose2d(8, 8, 4, 2, 1),
    ],
    ids=str,
)
def test_a_convolution_casts_autocasts_parameters_in_its_own_plan(layer, layout):
    model = nn.Sequential(layer, nn.ReLU()).to(memory_format=layout)
    trace = check(model, image(side=sized(6, 96)), training=True, call=_under_autocast)
    assert {"convolution", "convolution_backward"} <= set(ours(trace))
    for _ in range(2):  # the second call follows the core's memo
        model.zero_grad()
        _under_autocast(model, image(side=sized(6, 96))).float().sin().sum().backward()
        grad = layer.weight.grad
        assert grad.stride() == layer.weight.stride()
        assert not torch.equal(grad, grad.bfloat16().float())  # it never had 16 bits


def test_a_second_derivative_reaches_a_weight_through_its_16_bit_copy():
    torch.manual_seed(0)
    norms = {"one": nn.BatchNorm2d(8), "two": nn.BatchNorm2d(8)}
    first, second = conv(bias=False), conv(bias=False)

    def forward(self, x):
        y = F.relu(self.one(self.first(x)) + self.skip(x))
        return self.two(self.second(y)) + y

    model, x = Calling(forward, first=first, second=second, skip=conv(), **norms), image()

    def penalty_gradients():
        y = _under_autocast(model, x.requires_grad_())
        (slope,) = torch.autograd.grad(y.float().sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (first.weight, second.weight))

    stock = penalty_gradients()
    stridewise.fuse(model)
    for result, theirs in zip(penalty_gradients(), stock, strict=True):
        assert result.dtype == torch.float32
        assert (result - theirs).norm() < 0.1 * theirs.norm()


def test_a_block_whose_fused_step_differs_is_left_alone(monkeypatch):
    over_copies = filters.over_copies
    monkeypatch.setattr(filters, "over_copies", lambda w, *rest: over_copies(w.flip(2), *rest))
    trace = check(nn.Sequential(nn.Upsample(scale_factor=2), conv()), image())
    assert reasons(trace) == [
        "not fused: its fused convolution differs from its own interpolate, conv2d"
    ]


def _two_residual_blocks(self, x):
    for norm, conv in ((self.first_norm, self.first), (self.norm, self.second)):
        x = self.activation(norm(conv(x)) + x)
    return x


@pytest.mark.parametrize("takes_sums", [False, True])
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.LeakyReLU(0.2)], ids=str)
def test_an_input_gradient_starts_the_backward_pass_of_the_norm_before_it(
    activation, takes_sums, monkeypatch
):
    monkeypatch.setattr("stridewise.fusion.gains.norm_sums_pay", lambda *_: takes_sums)
    norms = {name: varied(nn.BatchNorm2d(8)) for name in ("first_norm", "norm")}
    blocks = Calling(
        _two_residual_blocks,
        first=conv(bias=False),
        second=conv(bias=False),
        activation=activation,
        **norms,
    )
    model = nn.Sequential(blocks, nn.Conv2d(8, 8, 3, bias=False))
    trace = check(model, image(side=sized(5, 96)), training=True)
    assert ("2 norm_sums" if takes_sums else "1 accumulation") in fusions(trace)[0]
    assert not [call for call in trace.calls if call.reason and call.family in ("conv", "norm")]

    def penalty_gradient():
        (first,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), blocks.second.weight)

    x = image().requires_grad_()
    fused = penalty_gradient()
    stridewise.unfuse(model)
    torch.testing.assert_close(fused, penalty_gradient(), rtol=1e-3, atol=1e-3)


def test_a_norm_writes_its_result_beside_the_cached_frames():
    def forward(self, x, frames):
        y = F.silu(F.normalize(self.first(x), dim=1) * self.weight)
        return self.last(torch.cat([frames, y], 2)), y[:, :, -2:].clone()

    weight = nn.Parameter(torch.rand(8, 1, 1, 1))
    model = Calling(forward, first=nn.Conv3d(8, 8, 1), last=nn.Conv3d(8, 8, 3), weight=weight)
    trace = check(model, randn(2, 8, 3, 4, 4), randn(2, 8, 2, 4, 4))
    assert "1 cached_frames" in fusions(trace)[0]
    assert [op for op in ours(trace) if op in ("cat", "rms_norm")] == ["rms_norm"]


@pytest.mark.parametrize("mean", [nn.AdaptiveAvgPool2d(1), lambda x: x.mean((-1, 2), True)])
def test_squeeze_and_excitation(mean):
    def forward(self, x):
        y = self.first(x)
        return self.last(y * self.gate(self.mean(y)).sigmoid())

    model = Calling(forward, first=conv(), gate=nn.Conv2d(8, 8, 1), last=conv(), mean=mean)
    assert fusions(check(model, image(), training=True))
