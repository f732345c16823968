"""The whole models that are measured, with random weights."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from stridewise.cli.bench.step import Workload, random_input

LATENT_CHANNELS = 4


def _normed_conv(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)]


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(*_normed_conv(inputs, outputs), *_normed_conv(outputs, outputs))
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.branch(x)  # type: ignore[no-any-return]


class _Attention(nn.Module):
    """One head, as wide as the channels, over all pixels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, width)
        self.projections = nn.ModuleList(nn.Linear(width, width) for _ in "qkv")
        self.merge = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).flatten(2).mT.unsqueeze(1)
        mixed = scaled_dot_product_attention(*[project(tokens) for project in self.projections])
        return x + self.merge(mixed).squeeze(1).mT.reshape(x.shape)  # type: ignore[no-any-return]


def vae_decoder(widths: Sequence[int] = (512, 512, 256, 128), blocks: int = 3) -> nn.Sequential:
    """Stable Diffusion's. Each width after the first doubles the image's sides."""
    width = widths[0]
    model = nn.Sequential(nn.Conv2d(LATENT_CHANNELS, width, 3, padding=1))
    model.extend([_Residual(width, width), _Attention(width), _Residual(width, width)])
    for level, wanted in enumerate(widths):
        if level:
            model.extend([nn.Upsample(scale_factor=2.0), nn.Conv2d(width, width, 3, padding=1)])
        model.extend(_Residual(wanted if i else width, wanted) for i in range(blocks))
        width = wanted
    return model.extend(_normed_conv(width, 3))


def _two_convolutions(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    layers: list[nn.Module] = []
    for conv in (nn.Conv3d(inputs, outputs, 3, stride, 1), nn.Conv3d(outputs, outputs, 3, 1, 1)):
        layers += [conv, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU(inplace=True)]
    return nn.Sequential(*layers)


class _Level(nn.Module):
    """One resolution of a U-Net, with all the coarser ones inside it."""

    def __init__(self, inputs: int, widths: Sequence[int], stride: int) -> None:
        super().__init__()
        width, *coarser = widths
        self.encode, self.below = _two_convolutions(inputs, width, stride), None
        if coarser:
            enlarge = nn.ConvTranspose3d(coarser[0], width, 2, 2)
            self.below = nn.Sequential(_Level(width, coarser, 2), enlarge)
            self.decode = _two_convolutions(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.encode(x)
        return x if self.below is None else self.decode(torch.cat([self.below(x), x], 1))  # type: ignore[no-any-return]


def unet3d(widths: Sequence[int] = (32, 64, 128, 256, 320)) -> nn.Sequential:
    """In the style of nnU-Net, from one channel to four classes."""
    return nn.Sequential(_Level(1, widths, 1), nn.Conv3d(widths[0], 4, 1))


class _TokenDecoder(nn.Module):
    """A small transformer that takes its input one token at a time, with a cache of the others."""

    def __init__(self, width: int = 512, layers: int = 6, heads: int = 8) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_DecoderLayer(width, heads) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 32000, bias=False))

    def forward(self, tokens: Tensor) -> Tensor:
        caches: list[list[Tensor]] = [[] for _ in self.layers]
        logits = []
        for x in tokens.split(1, 1):
            for layer, cache in zip(self.layers, caches, strict=True):
                x = layer(x, cache)
            logits.append(self.head(x))
        return torch.cat(logits, 1)


class _DecoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.merge = heads, nn.Linear(width, width)
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, cache: list[Tensor]) -> Tensor:
        q, *new = self.project(x).view(len(x), 3, self.heads, 1, -1).unbind(1)
        cache[:] = [torch.cat(pair, 2) for pair in zip(cache, new, strict=True)] if cache else new
        x = x + self.merge(scaled_dot_product_attention(q, cache[0], cache[1]).reshape(x.shape))
        return x + self.feed(x)  # type: ignore[no-any-return]


def _classifier(name: str, batch: int = 128, trains: bool = True) -> Workload:
    def build() -> nn.Module:
        import torchvision

        model: nn.Module = torchvision.models.get_model(name)
        for layer in model.modules():
            if isinstance(layer, nn.Linear) and not layer.weight.any():
                layer.reset_parameters()  # a head of zeros leaves nothing to compare
        return model

    return Workload(build, random_input(batch, 3, 224, 224), trains, "torchvision")


WORKLOADS = {
    "vae_decoder": Workload(vae_decoder, random_input(1, LATENT_CHANNELS, 128, 128), False),
    "unet3d": Workload(unet3d, random_input(2, 1, 128, 128, 128), True),
    **{n: _classifier(n) for n in ("resnet50", "efficientnet_b0", "convnext_tiny", "vit_b_16")},
}
HOST_BOUND = {
    "resnet18_batch1": _classifier("resnet18", 1, trains=False),
    "token_decoder": Workload(_TokenDecoder, random_input(1, 32, 512), False),
}
