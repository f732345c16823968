"""Which convolutions `auto` takes, and which of them may use TF32.

No model predicts cuDNN: when it loses, it may lose tenfold, and each call that it gets can start
its search. So a timed card takes every convolution outside a few classes where cuDNN was measured
to win, and an untimed one takes the classes that the portable solvers won clearly on an H100.
"""

from __future__ import annotations

from math import prod

from stridewise.core.errors import require
from stridewise.device.arch import Arch
from stridewise.ops.common import vendor_faults
from stridewise.ops.common.costs import require_timings
from stridewise.ops.conv.problem import BIAS_GRAD, FORWARD, INPUT_GRAD, ConvProblem
from stridewise.ops.layout.repack import pixels_inner

_MIN_TF32_CHANNELS, _MIN_TF32_FLOPS = 16, 1 << 25  # the channels are those of each side
_MIN_STRIDED_TF32_CHANNELS = 128  # of a strided channels-first 1x1 layer's input
_THIN, _SLIM, _WHOLE_GROUP = 16, 32, 64  # channels
_SMALL_PLANE, _MAX_TF32_DILATION, _MIN_READS = 64, 16, 4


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
    if not arch.is_timed:
        require_timings(_portable_solvers_win(problem), arch)
    for name, is_in_class in _VENDORS_CLASSES.items():
        require(not is_in_class(problem), f"auto: the vendor is faster on {name}")


def _is_depthwise(problem: ConvProblem) -> bool:
    """A filter over one channel counts, as in a blur."""
    return problem.w.shape[1] == 1 and (problem.groups > 1 or problem.w.shape[0] == 1)


def _has_channels_last_rows(problem: ConvProblem) -> bool:
    """Stock copies a 1-D convolution's operands into channels-first, and slowly."""
    is_last = problem.x.strides[1] == problem.y.strides[1] == 1
    return len(problem.stride) == 1 and is_last and problem.x.shape[1] > 1


def _is_exact(problem: ConvProblem) -> bool:
    """Only the pointer solver has such arithmetic, and without the tensor cores."""
    # cuDNN takes the gradients of a 1-D layer one group at a time.
    by_group = problem.groups > 1 and len(problem.stride) == 1 and problem.direction != FORWARD
    if problem.precision != "fp32" or _is_depthwise(problem) or by_group:
        return False
    # It is also slow on the gradients of these strided layers.
    is_wide_group = problem.groups > 1 and min(problem.filter.shape[:2]) >= _WHOLE_GROUP
    is_first_1x1 = problem.taps == 1 and pixels_inner(problem.x) and problem.groups == 1
    is_slow = is_first_1x1 if problem.is_wgrad else is_wide_group and problem.direction != FORWARD
    return not (is_slow and max(problem.stride) > 1)


def _has_cudnns_groups(problem: ConvProblem) -> bool:
    """Its kernels for these are at their best, but for a strided input gradient."""
    is_last = problem.x.strides[1] == problem.y.strides[1] == 1 and len(problem.stride) == 2
    is_phased = problem.direction == INPUT_GRAD and max(problem.stride) > 1
    is_square = problem.filter.shape[:2] == (_WHOLE_GROUP, _WHOLE_GROUP)
    return problem.groups > 1 and is_square and is_last and not is_phased


def _needs_copies_for_tf32(problem: ConvProblem) -> bool:
    """The tensor cores cannot transpose TF32, and TMA cannot read planes that are not whole
    vectors. Only taps that read each value many times repay the copies."""
    if not (problem.tf32 and problem.is_wgrad):
        return False
    if problem.x.strides[1] == 1:
        return len(problem.stride) > 1 and problem.taps < _MIN_READS * prod(problem.stride)
    is_ragged = prod(problem.y.shape[2:]) % problem.y.vector_width != 0
    return is_ragged and problem.taps == 1 and prod(problem.x.shape[2:]) > _SMALL_PLANE


def _is_widely_spaced_tf32(problem: ConvProblem) -> bool:
    """Few of the values in a tile's halo are read."""
    is_wide = max(problem.stride) > 2 and not _has_channels_last_rows(problem)
    is_sparse = max(problem.dilation) > _MAX_TF32_DILATION and len(problem.stride) > 1
    return problem.tf32 and problem.is_wgrad and (is_wide or is_sparse)


_VENDORS_CLASSES = {
    "fp32 without TF32": _is_exact,
    "channels-last groups of 64 channels": _has_cudnns_groups,
    "a TF32 weight gradient whose copies would be read little": _needs_copies_for_tf32,
    "the TF32 weight gradient of a widely strided or dilated layer": _is_widely_spaced_tf32,
}


def _portable_solvers_win(problem: ConvProblem) -> bool:
    """Whether they gain 1.3 times or more over the problem's class, on an H100."""
    outs, channels = problem.w.shape[0] // problem.groups, problem.w.shape[1]
    if _is_depthwise(problem) or _has_channels_last_rows(problem):
        return True
    if problem.precision != "half":
        return False
    is_first = pixels_inner(problem.x) and pixels_inner(problem.y)
    if problem.groups > 1:
        return is_first or outs % _WHOLE_GROUP != 0 or len(problem.stride) == 1
    if problem.taps == 1:  # cuBLAS can read aligned planes in place
        return is_first and prod(problem.x.shape[2:]) % problem.x.vector_width != 0
    is_slim = min(outs, channels) < _THIN or max(outs, channels) <= _SLIM
    return is_first or is_slim or len(problem.stride) == 1


def with_tf32_allowed(problem: ConvProblem) -> ConvProblem:
    """The fp32 problem as it runs on a card that has TF32, when PyTorch's settings allow it.

    PyTorch's switch only allows TF32. cuDNN then picks whichever kernel it expects to be faster,
    and in whole classes that is an exact one. Programs rely on it: SSIM subtracts two blurred
    images that nearly cancel. So we use TF32 only in the classes where cuDNN nearly always does.
    They come from a survey of cuDNN 9.19 on an H100, which `docs/convolution.md` describes.
    """
    return problem._replace(tf32=_cudnn_uses_tf32(problem))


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
