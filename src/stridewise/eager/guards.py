"""Keeps the layouts that we make out of the kernels of PyTorch's that get them wrong, or raise.

A converted model has those layouts while Stridewise is disabled too, so a guard has no switch. Each
is the `adapt_stock` of an op that we also replace.
"""

from stridewise.ops.pool.aten import AVG_POOL2D_BACKWARD
from stridewise.ops.reduce.nll.aten import NLL_LOSS2D_BACKWARD
from stridewise.runtime.dispatch.hooks import install_entry


def install() -> None:
    install_entry(AVG_POOL2D_BACKWARD)
    install_entry(NLL_LOSS2D_BACKWARD)
