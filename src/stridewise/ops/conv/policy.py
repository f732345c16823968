"""The heuristic by which `auto` falls back to the vendor's library for a convolution."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from stridewise.core.errors import require
from stridewise.core.view import cdiv
from stridewise.device.arch import Arch
from stridewise.ops.common import vendor_faults
from stridewise.ops.common.costs import require_timings
from stridewise.ops.conv.common.moments import reading_time
from stridewise.ops.conv.problem import BIAS_GRAD, FORWARD, INPUT_GRAD, ConvProblem, flattened
from stridewise.ops.layout.repack import pixels_inner

# Measured on an H100 with cuDNN 9.19.
_COPY_SLOWDOWN = {2: 1.2, 4: 0.9}  # of the copies around a channels-first call, by item size
# The cost of an element in PyTorch's own copies, such as those around a 1-D channels-last call.
_ROW_COPY_BYTES = 10
# We take a call that is this much slower, because a fallback costs the host ten times as much.
_ALLOWANCE_US = 1.5
# Up to this time a call is launch-bound: our kernel and cuDNN's are at parity on the GPU, but in a
# model cuDNN's call takes the host 60 microseconds or more. A higher limit would take some calls
# that we run a third slower.
_LAUNCH_BOUND_US = 10.0
# We take a call if our time is within this factor of the vendor's. The vendor's rates are those of
# its better cases. For TF32, both predictions rest on fewer timings.
_MARGINS = {"half": 1.02, "tf32": 0.96, "fp32": 0.96}
_CLOSE_CALL = 1.2  # the speed-up that we require where the vendor runs a plain GEMM too
# With channels in whole tiles the model overestimates our time too, and most calls are at parity.
_WHOLE_CHANNELS, _WHOLE_MARGIN = 64, 1.15
# These kinds need a narrower margin: beyond it, our kernels were 8% to 20% slower.
_NARROWER = {"fprop_dgrad_1x1.half": 1.12, "wgrad.half": 1.10}
_CHANNELS_FIRST = 2.2  # cuDNN's channels-first time over its channels-last time
_CLEARLY = 2.0  # the predicted speed-up that we require where our own costs were not fitted

_MIN_TF32_CHANNELS, _MIN_TF32_FLOPS = 16, 1 << 25  # the channels are those of each side

_SLOWER = "auto: the vendor is expected to be faster"


class Rates(NamedTuple):
    """The vendor's launch time in microseconds, and its rates per SM and microsecond."""

    launch: float
    flops: float
    cache_bytes: float
    memory_bytes: float


def kind_of(problem: ConvProblem) -> str:
    kernel = problem.kernel
    if problem.taps == 1 and max(problem.stride) == 1:
        kernel += "_1x1"
    elif problem.direction == INPUT_GRAD and max(problem.stride) > 1:
        kernel += "_phased"
    elif max(problem.dilation) > 1:
        kernel += "_dilated"
    return f"{kernel}.{'tf32' if problem.tf32_allowed else problem.precision}"


def vendor_time(problem: ConvProblem, rates: Rates, num_sms: int) -> float:
    """The vendor's channels-last time: a smooth maximum of the times for arithmetic, for re-reading
    the input from cache, and for memory traffic."""
    outs, channels = problem.filter.shape[:2]
    im2col_bytes = prod(problem.y.shape) // problem.y.shape[1] * problem.taps * channels
    im2col_bytes *= problem.y.item_bytes * cdiv(outs, 256)
    bounds = (
        problem.flops / rates.flops,
        im2col_bytes / rates.cache_bytes,
        problem.nbytes / rates.memory_bytes,
    )
    return float(rates.launch + sum([bound**4 for bound in bounds]) ** 0.25 / num_sms)


def _pytorchs_copies(problem: ConvProblem) -> int:
    """The cost in bytes of making sliced or mixed activations dense and alike, for the vendor."""
    x, y = problem.x, problem.y
    mixed = pixels_inner(x) != pixels_inner(y) and min(x.shape[1], y.shape[1]) > 1
    copied = [v for v in (x, y) if v.span > prod(v.shape) or (mixed and pixels_inner(v))]
    return _ROW_COPY_BYTES * sum([prod(view.shape) for view in copied])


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
    microseconds -= _pytorchs_copies(problem) / arch.dram_bytes_per_us
    if problem.moments:
        microseconds -= reading_time(problem, arch)
    x, y, flat = problem.x, problem.y, flattened(problem)
    if flat is not problem:  # the vendor runs this as a plain GEMM only for channels-last dgrad
        if problem.direction != INPUT_GRAD or pixels_inner(x):
            return
        require_gain(flat, arch, microseconds * _CLOSE_CALL)
        return
    if bound := _time_to_beat(problem, arch):
        require_timings(arch.is_timed or microseconds <= bound, arch)
        require(microseconds <= bound, _SLOWER)
        return
    require(problem.groups == 1, "auto: the vendor is expected to be faster on wide groups")
    row_copies = len(problem.stride) == 1 and x.strides[1] == y.strides[1] == 1
    rates = arch.profile.cudnn_dense_rates.get(kind_of(problem))
    if rates is None:  # on an untimed card, take only what the portable solver won severalfold
        whole = not any(n % 8 for n in problem.w.shape[:2])
        require_timings(row_copies and whole and problem.precision == "half", arch)
        return
    if microseconds <= _LAUNCH_BOUND_US and problem.precision == "half":
        return
    vendor_us = vendor_time(problem, Rates(**rates), arch.num_sms)
    rate, copy_us = arch.dram_bytes_per_us, arch.profile.cudnn_transpose_launch_us
    if row_copies:
        vendor_us += _ROW_COPY_BYTES * (x.nbytes + y.nbytes) / x.item_bytes / rate
    elif problem.taps > 1 or max(problem.stride) > 1 or prod(x.shape[2:]) % x.vector_width:
        copied = [view.nbytes for view in (x, problem.w, y) if pixels_inner(view)]
        vendor_us += copy_us * len(copied) + _COPY_SLOWDOWN[x.item_bytes] * 2 * sum(copied) / rate
    if problem.epilogue.bias or problem.epilogue.residual or problem.epilogue.activation:
        vendor_us += copy_us + 2 * problem.result.nbytes / rate
    require(microseconds <= _margin(problem) * vendor_us + _ALLOWANCE_US, _SLOWER)


def _margin(problem: ConvProblem) -> float:
    whole = not any(n % _WHOLE_CHANNELS for n in problem.w.shape[:2])
    last = problem.x.strides[1] == problem.y.strides[1] == 1
    if whole and last and problem.precision == "half":
        return _NARROWER.get(kind_of(problem), _WHOLE_MARGIN)
    return _MARGINS[problem.precision]


def _time_to_beat(problem: ConvProblem, arch: Arch) -> float | None:
    """For a depthwise, narrow-group or few-channel convolution, about the least that cuDNN takes
    for anything in its class. Its times vary tenfold between similar ones, so no model fits."""
    fewest, most = sorted(problem.filter.shape[:2])
    profile, depthwise = arch.profile, problem.groups > 1 and fewest == 1
    streaming = problem.nbytes / profile.gemm_dram_bytes_per_sm_us
    if depthwise:
        time = _depthwise(problem, streaming, profile.cudnn_depthwise_flops_per_sm_us)
    elif problem.groups > 1 and most <= 64:
        favoured = most in (4, 8, 16, 32) and not pixels_inner(problem.x)
        time = 2 * streaming * (1 if favoured else _CHANNELS_FIRST)
    elif problem.groups == 1 and fewest <= 4 and (problem.taps > 1 or _is_padded(problem)):
        time = _thin(problem, streaming, profile.cudnn_thin_flops_per_sm_us)
    else:
        return None
    fitted = arch.is_timed and (depthwise or problem.precision == "half")
    return (profile.cudnn_specialist_launch_us + time / arch.num_sms) / (1 if fitted else _CLEARLY)


def _is_padded(problem: ConvProblem) -> bool:
    """Whether cuDNN pads the channels for a 1x1 filter. It does so for the gradients; cuBLAS takes
    them instead if the few channels are not the innermost dimension."""
    last = problem.x.strides[1] == problem.y.strides[1] == 1
    return last and problem.precision == "half" and problem.direction != FORWARD


def _depthwise(problem: ConvProblem, streaming: float, flop_rate: float) -> float:
    """cuDNN has good kernels for channels-last 2-D filters up to 7x7, and for nothing else."""
    time = max(1.3 * streaming, problem.flops / flop_rate)
    if pixels_inner(problem.x):
        return _CHANNELS_FIRST * time
    if len(problem.stride) != 2 or problem.taps > 49 or problem.x.shape[1] != problem.y.shape[1]:
        return 3 * time
    if problem.is_wgrad and max(problem.stride) > 1:
        return 3 * time
    if problem.direction == INPUT_GRAD:
        return 1.4 * time
    if problem.is_wgrad and problem.precision == "half":
        return time * (1.15 if problem.taps <= 9 else 1.35)
    return 0.9 * streaming if problem.taps <= 9 and problem.precision != "half" else time


def _thin(problem: ConvProblem, streaming: float, flop_rate: float) -> float:
    """cuDNN pads each side's channels to a vector, and transposes a wide channels-first operand."""
    padded = problem.flops * prod([max(1, 8 / channels) for channels in problem.w.shape[:2]])
    time = max(3.2 * streaming, padded / flop_rate)
    overlaps = problem.stride[-1] < problem.w.shape[-1]
    time *= 2 if problem.direction == INPUT_GRAD and problem.x.shape[1] <= 4 and overlaps else 1
    return time + 2 * streaming * (problem.x.shape[1] > 8 and pixels_inner(problem.x))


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
        return not pixels_inner(problem.x)
    return not (problem.direction == INPUT_GRAD and len(problem.stride) == 3 and problem.taps > 27)
