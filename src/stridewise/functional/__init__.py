"""`torch.nn.functional`'s convolutions, with a residual and an activation fused in.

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

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"]
