"""A batch norm with one of MIOpen's fused activations. PyTorch runs the two as separate calls."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.cli.replay.flags import Flags
from stridewise.ops.norm.cases import NormCase

# By `miopenActivationMode_t`: a name, how many of alpha and beta it takes, and its function.
_MODES: dict[int, tuple[str, int, Callable[..., Tensor]]] = {
    1: ("sigmoid", 0, torch.sigmoid),
    2: ("tanh", 2, lambda x, alpha, beta: beta * torch.tanh(alpha * x)),
    3: ("relu", 0, torch.relu),
    4: ("softplus", 0, F.softplus),
    5: ("abs", 0, torch.abs),
    7: ("clipped_relu", 1, lambda x, alpha: x.clamp(0, alpha)),
    8: ("leaky_relu", 1, F.leaky_relu),
    9: ("elu", 1, F.elu),
    10: ("clamp", 2, torch.clamp),
}


@dataclass(frozen=True)
class Activation:
    mode: int
    scalars: tuple[float, ...]

    def __str__(self) -> str:
        scalars = ",".join(f"{scalar:g}" for scalar in self.scalars)
        return _MODES[self.mode][0] + (f"({scalars})" if scalars else "")

    def __call__(self, x: Tensor) -> Tensor:
        return _MODES[self.mode][2](x, *self.scalars)


def with_activation(case: NormCase, flags: Flags) -> NormCase:
    """The batch norm, followed by the activation that the flags name, if they name one."""
    mode = flags.number("activ_mode", 0)
    if mode not in _MODES:
        if mode:
            flags.note(f"--activ_mode {mode} is not supported, so its batch norms run without it")
        return case
    scalars = tuple(map(flags.real, ("activ_alpha", "activ_beta")[: _MODES[mode][1]]))
    return case._replace(activation=Activation(mode, scalars))
