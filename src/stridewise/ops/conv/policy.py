"""Which convolutions `auto` takes, and which of them may use TF32.

No model predicts cuDNN: when it loses, it may lose tenfold, and each call that it gets can start
its search. So a timed card takes every convolution outside a few classes where cuDNN was measured
to win, and an untimed one takes the classes that the portable solvers won clearly on an H100.
"""

from __future__ import annotations

from math import prod

from stridewise.device.arch import Arch
from stridewise.ops.common import vendor_faults
from stridewise.ops.common.costs import require_timings
from stridewise.ops.conv.problem import BIAS_GRAD, INPUT_GRAD, ConvProblem
from stridewise.ops.layout.repack import pixels_inner

_MIN_TF32_CHANNELS, _MIN_TF32_FLOPS = 16, 1 << 25  # the channels are those of each side
_MIN_STRIDED_TF32_CHANNELS = 128  # of a strided channels-first 1x1 layer's input


def vendor_is_faulty(problem: ConvProblem, arch: Arch) -> bool:
    if problem.direction == BIAS_GRAD:
        return False
    return vendor_faults.any_applies(
        "conv",
        platform=arch.platform,
        rank=len(problem.stride),
        out_channels=problem.y.shape[1],
        sample_elements=prod(problem.x.shape[1:]),
        im2col_elements=prod(problem.w.shape[1:]) * prod(problem.y.shape[2:]),
    )


def require_gain(problem: ConvProblem, arch: Arch, microseconds: float) -> None:
    if problem.direction == BIAS_GRAD or arch.platform != "cuda":
        return  # any call that MIOpen gets can start its search
    require_timings(arch.is_timed, arch)


def with_tf32_allowed(problem: ConvProblem) -> ConvProblem:
    """The fp32 problem as it runs on a card that has TF32, when PyTorch's settings allow it.

    PyTorch's switch only allows TF32. cuDNN then picks whichever kernel it expects to be faster,
    and in whole classes that is an exact one. Programs rely on it: SSIM subtracts two blurred
    images that nearly cancel. So we use TF32 only in the classes where cuDNN nearly always does.
    They come from a survey of cuDNN 9.19 on an H100, which `docs/convolution.md` describes.
    """
    return problem._replace(tf32=_cudnn_uses_tf32(problem), tf32_allowed=True)


def _cudnn_uses_tf32(problem: ConvProblem) -> bool:
    if problem.groups > 1 or min(problem.w.shape[:2]) < _MIN_TF32_CHANNELS:
        return False
    if problem.flops < _MIN_TF32_FLOPS:
        return False
    if max(problem.stride) == 1:
        return True
    if problem.taps == 1:
        return not pixels_inner(problem.x) or problem.w.shape[1] >= _MIN_STRIDED_TF32_CHANNELS
    return not (problem.direction == INPUT_GRAD and len(problem.stride) == 3 and problem.taps > 27)
