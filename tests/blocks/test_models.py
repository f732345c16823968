"""Small configs of the models that `fuse` serves agree with stock, and are fused whole."""

import pytest
import torch
from fuse_helpers import check, fusions, reasons
from helpers import randn

import stridewise
from stridewise.cli.bench import third_party

pytestmark = pytest.mark.xdist_group("third party")  # importing the libraries takes longest


def library(name):
    try:
        return pytest.importorskip(name)
    except AttributeError as error:  # it uses a name that this PyTorch has removed
        pytest.skip(f"{name} does not support this PyTorch: {error}")


def assert_fused(trace, *rules):
    assert not reasons(trace)
    found = " ".join(fusions(trace))
    assert [rule for rule in rules if rule not in found] == []
    assert any(call.family == "conv" and call.backend == "triton" for call in trace.calls)


def image_vae():
    blocks = {
        "down_block_types": ("DownEncoderBlock2D",) * 2,
        "up_block_types": ("UpDecoderBlock2D",) * 2,
    }
    return library("diffusers").AutoencoderKL(
        **blocks, block_out_channels=(8, 8), norm_num_groups=4, sample_size=8
    )


def wan_vae():
    sizes = {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 1], "num_res_blocks": 1}
    return library("diffusers").AutoencoderKLWan(
        **sizes, temperal_downsample=[True], scale_factor_spatial=2
    )


def hunyuan_vae():
    return library("diffusers").AutoencoderKLHunyuanVideo(
        latent_channels=4,
        down_block_types=("HunyuanVideoDownBlock3D",) * 4,
        up_block_types=("HunyuanVideoUpBlock3D",) * 4,
        block_out_channels=(8,) * 4,
        layers_per_block=1,
        norm_num_groups=2,
    )


def cogvideox_vae():
    return library("diffusers").AutoencoderKLCogVideoX(
        down_block_types=("CogVideoXDownBlock3D",) * 2,
        up_block_types=("CogVideoXUpBlock3D",) * 2,
        block_out_channels=(8, 8),
        latent_channels=4,
        layers_per_block=1,
        norm_num_groups=2,
        temporal_compression_ratio=2,
    )


def decode(vae, z):
    return vae.decode(z).sample


def encode(vae, x):
    return vae.encode(x).latent_dist.mean


VAES = {
    "image": (image_vae, (1, 4, 4, 4), (1, 3, 8, 8), ("upsampling", "residual", "activation")),
    "wan": (wan_vae, (1, 4, 3, 2, 3), (1, 3, 5, 4, 4), ("rms_norm", "padding", "upsampling")),
    "hunyuan": (hunyuan_vae, (1, 4, 2, 1, 1), (1, 3, 5, 8, 8), ("residual", "activation")),
    "cogvideox": (cogvideox_vae, (1, 4, 4, 2, 2), (1, 3, 5, 4, 4), ("residual",)),
}


@pytest.mark.parametrize("name", VAES)
def test_a_decoder(name):
    build, latents, _, rules = VAES[name]
    assert_fused(check(build(), randn(*latents), call=decode), *rules)


@pytest.mark.parametrize("name", VAES)
def test_an_encoder(name):
    build, _, image, _ = VAES[name]
    assert_fused(check(build(), randn(*image), call=encode), "residual", "activation")


def test_tiled_decoding_has_a_program_for_each_shape_and_state_of_the_cache():
    vae = wan_vae()
    vae.enable_tiling(4, 4, 4, 4)
    trace = check(vae, randn(1, 4, 2, 2, 3), call=decode)
    assert_fused(trace, "rms_norm")
    assert [call.op for call in trace.calls].count("WanDecoder3d") == 4


@pytest.mark.parametrize("training", [False, True])
def test_a_diffusion_unet(training):
    unet = library("diffusers").UNet2DConditionModel(
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=2,
        use_linear_projection=True,
    )
    inputs = (randn(1, 4, 4, 4), torch.tensor([3]).to(randn(1).device), randn(1, 2, 8))
    trace = check(unet, *inputs, training=training, call=lambda model, *given: model(*given).sample)
    assert_fused(trace, "gate", "upsampling", "residual", "activation")
    assert len(fusions(trace)) == 1


def test_dynunet():
    nets = library("monai.networks.nets")
    model = nets.DynUNet(3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], (8, 8, 16))
    assert_fused(check(model, randn(1, 1, 8, 8, 8), training=True), "activation", "concatenation")


def test_segresnet():
    model = library("monai.networks.nets").SegResNet(
        blocks_down=(1, 1), blocks_up=(1,), norm=("group", {"num_groups": 2})
    )
    assert_fused(check(model, randn(1, 1, 4, 4, 4), training=True), "activation", "residual")


def torchvisions(name):
    models = library("torchvision").models
    if name == "resnet":
        return models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=3)
    if name == "mobilenet":
        return models.MobileNetV2(3, 0.25, [[1, 16, 1, 1], [2, 16, 2, 2]])
    stages = [models.efficientnet.MBConvConfig(2, 3, 1, 8, 8, 2)]
    return models.EfficientNet(stages, 0.0, 0.0, 3, last_channel=8)


def timms(name):
    timm = library("timm")
    narrow = {"depth_multiplier": 0.1, "channel_multiplier": 0.1}
    if name == "resnet":
        return timm.create_model("resnet10t", num_classes=3, channels=(8, 8, 8, 8), stem_width=8)
    build = {
        "mobilenet": timm.models.mobilenetv3._gen_mobilenet_v3,
        "efficientnet": timm.models.efficientnet._gen_efficientnet,
    }[name]
    return build(
        {"mobilenet": "mobilenetv3_small_100", "efficientnet": "efficientnet_b0"}[name],
        **narrow,
        num_classes=3,
    )


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["resnet", "mobilenet", "efficientnet"])
@pytest.mark.parametrize("build", [torchvisions, timms])
def test_a_classifier(build, name, training):
    # Batch norms over so few values amplify rounding.
    trace = check(
        build(name), randn(4, 3, 16, 16), training=training, tolerance=2e-3 if training else 2e-5
    )
    assert_fused(trace, "activation")
    assert len(fusions(trace)) == 1


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.usefixtures("large")
def test_hifigan(normed):
    library("transformers")
    model = third_party.workloads(small=True)["hifigan"].build()
    if normed:
        model.apply_weight_norm()
    assert_fused(check(model, randn(2, 4, 80), training=normed), "residual", "activation")


def test_a_pipeline_is_fused_and_converted_through_its_components():
    diffusers = library("diffusers")
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = diffusers.UNet2DModel(
        4, block_out_channels=(8,), layers_per_block=1, norm_num_groups=4, **blocks
    )
    pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()).to(randn(1).device)

    def image():
        return torch.tensor(
            pipeline(generator=torch.manual_seed(0), num_inference_steps=2, output_type="np").images
        )

    expected = image()
    assert stridewise.fuse(pipeline) is stridewise.channels_last(pipeline) is pipeline
    assert unet.conv_in.weight.stride(1) == 1
    with stridewise.trace() as trace:
        torch.testing.assert_close(image(), expected, atol=1e-3, rtol=0)
    assert_fused(trace, "residual")
    with stridewise.trace() as trace:
        stridewise.unfuse(pipeline), image()
    assert not trace.calls
