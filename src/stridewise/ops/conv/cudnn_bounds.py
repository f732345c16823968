"""The cuDNN time that `auto` must beat, for depthwise, narrow-group and few-channel convolutions.

cuDNN's times for these vary tenfold between similar problems, so no model is fitted to them. Our
time is compared with about the least that cuDNN 9.19 took on an H100 for anything in the class.
"""

from __future__ import annotations

from math import prod

from stridewise.device.arch import Arch
from stridewise.ops.conv.problem import FORWARD, INPUT_GRAD, ConvProblem
from stridewise.ops.layout.repack import pixels_inner

_CHANNELS_FIRST = 2.2  # cuDNN's channels-first time over its channels-last time
_CLEARLY = 2.0  # the predicted speed-up that we require where our own costs were not fitted


def time_to_beat(problem: ConvProblem, arch: Arch) -> float | None:
    """The bound in microseconds, or None for a problem in none of these classes."""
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
