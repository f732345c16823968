"""The decoder of Stable Diffusion's autoencoder, with random weights."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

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
    """Each width after the first doubles the image's sides."""
    width = widths[0]
    model = nn.Sequential(nn.Conv2d(LATENT_CHANNELS, width, 3, padding=1))
    model.extend([_Residual(width, width), _Attention(width), _Residual(width, width)])
    for level, wanted in enumerate(widths):
        if level:
            model.extend([nn.Upsample(scale_factor=2.0), nn.Conv2d(width, width, 3, padding=1)])
        model.extend(_Residual(wanted if i else width, wanted) for i in range(blocks))
        width = wanted
    return model.extend(_normed_conv(width, 3))
