"""`torch.nn.functional`'s convolutions and norms, with a residual and an activation fused in.

Each gives `activation(op(...) + alpha * residual)`, is differentiable, keeps a channels-last
layout, and works without `stridewise.enable()`.
"""

from stridewise.functional.conv import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from stridewise.functional.norm import batch_norm, group_norm, instance_norm, layer_norm, rms_norm

__all__ = [
    "batch_norm",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "rms_norm",
]
