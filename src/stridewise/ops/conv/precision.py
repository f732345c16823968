"""Which fp32 convolutions use TF32.

PyTorch's switch only allows TF32. cuDNN then picks whichever kernel it expects to be faster, and in
whole classes that is an exact one. Programs rely on it: SSIM subtracts two blurred images that
nearly cancel. So we use TF32 only in the classes where cuDNN nearly always does. They come from a
survey of cuDNN 9.19 on an H100, which `docs/convolution.md` describes.
"""

from __future__ import annotations

from stridewise.ops.conv.problem import INPUT_GRAD, ConvProblem
from stridewise.ops.layout.repack import pixels_inner

_MIN_CHANNELS = 16  # on each side
_MIN_FLOPS = 1 << 25


def with_tf32_allowed(problem: ConvProblem) -> ConvProblem:
    """The fp32 problem as it runs on a card that has TF32, when PyTorch's settings allow it."""
    return problem._replace(tf32=_cudnn_uses_tf32(problem), tf32_allowed=True)


def _cudnn_uses_tf32(problem: ConvProblem) -> bool:
    if problem.groups > 1 or min(problem.w.shape[:2]) < _MIN_CHANNELS or problem.flops < _MIN_FLOPS:
        return False
    if max(problem.stride) == 1:
        return True
    if problem.taps == 1:
        return not pixels_inner(problem.x)
    return not (problem.direction == INPUT_GRAD and len(problem.stride) == 3 and problem.taps > 27)
