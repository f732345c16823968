"""Models of other libraries, built from their configs with random weights."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from stridewise.cli.bench.step import Workload, random_input


class _Calling(nn.Module):
    """Takes a tensor to a tensor."""

    def __init__(self, model: nn.Module, call: Callable[[Any, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self._call = model, call

    def forward(self, x: Tensor) -> Tensor:
        return self._call(self.model, x)


def _image_vae(small: bool) -> nn.Module:
    """SDXL's, there and back."""
    from diffusers import AutoencoderKL

    widths = (16, 16) if small else (128, 256, 512, 512)
    model = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
        block_out_channels=widths,
        layers_per_block=1 if small else 2,
        norm_num_groups=4 if small else 32,
    )
    return _Calling(model, lambda vae, x: vae(x).sample)


def _video_decoder(small: bool) -> nn.Module:
    from diffusers import AutoencoderKLWan

    tiny = {"base_dim": 8, "dim_mult": [1, 1], "num_res_blocks": 1, "temperal_downsample": [True]}
    return _Calling(AutoencoderKLWan(**tiny if small else {}), lambda vae, z: vae.decode(z).sample)


def _dynunet(small: bool) -> nn.Module:
    from monai.networks.nets import DynUNet

    filters = (8, 8, 16) if small else (32, 64, 128, 256, 320)
    halvings = [2] * (len(filters) - 1)
    return DynUNet(3, 1, 4, [3] * len(filters), [1, *halvings], halvings, filters)  # type: ignore[no-any-return]


def _whisper_encoder(small: bool) -> nn.Module:
    """Of large-v3."""
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    width, layers, positions = (64, 1, 20) if small else (1280, 32, 1500)
    config = WhisperConfig(
        num_mel_bins=128,
        d_model=width,
        encoder_layers=layers,
        encoder_attention_heads=width // 64,
        encoder_ffn_dim=4 * width,
        max_source_positions=positions,
        attn_implementation="sdpa",
    )
    return _Calling(WhisperEncoder(config), lambda encoder, x: encoder(x).last_hidden_state)


def _hifigan(small: bool) -> nn.Module:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    tiny = {"upsample_initial_channel": 32, "upsample_rates": [4, 4], "resblock_kernel_sizes": [3]}
    tiny |= {"upsample_kernel_sizes": [8, 8], "resblock_dilation_sizes": [[1, 3]]}
    model = SpeechT5HifiGan(SpeechT5HifiGanConfig(**tiny if small else {}))
    for layer in model.modules():
        if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d):
            layer.reset_parameters()  # the library's own are so small that only biases come out
    return model  # type: ignore[no-any-return]


def _timm(name: str) -> nn.Module:
    import timm

    return timm.create_model(name)  # type: ignore[no-any-return]


def workloads(small: bool = False) -> dict[str, Workload]:
    """The `small` ones suit Triton's interpreter."""
    found = {}
    for name, build, package, shape, tiny, trains in (
        ("sdxl_vae", _image_vae, "diffusers", (1, 3, 1024, 1024), (1, 3, 8, 8), False),
        ("wan_decoder", _video_decoder, "diffusers", (1, 16, 5, 60, 104), (1, 16, 2, 3, 4), False),
        ("dynunet", _dynunet, "monai", (2, 1, 128, 128, 128), (1, 1, 8, 8, 8), True),
        ("whisper_encoder", _whisper_encoder, "transformers", (8, 128, 3000), (1, 128, 40), False),
        ("hifigan", _hifigan, "transformers", (8, 500, 80), (1, 6, 80), False),
    ):
        sized = functools.partial(build, small)
        found[name] = Workload(sized, random_input(*tiny if small else shape), trains, package)
    for name, like in (
        ("tf_efficientnetv2_s", "test_efficientnet"),
        ("regnety_032", "test_byobnet"),
        ("convnextv2_tiny", "test_convnext2"),
    ):
        images = random_input(2, 3, 64, 64) if small else random_input(64, 3, 224, 224)
        found[name] = Workload(
            functools.partial(_timm, like if small else name), images, True, "timm"
        )
    return found
