"""`torch.nn.functional`'s convolutions, linear layer, norms and attention on our kernels.

All but attention give `activation(op(...) + alpha * residual)`. Each is differentiable, keeps a
channels-last layout, and works without `stridewise.enable()`.
"""

from stridewise.functional._attention import scaled_dot_product_attention
from stridewise.functional._conv import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from stridewise.functional._dense import linear
from stridewise.functional._norm import batch_norm, group_norm, instance_norm, layer_norm, rms_norm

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
    "linear",
    "rms_norm",
    "scaled_dot_product_attention",
]
