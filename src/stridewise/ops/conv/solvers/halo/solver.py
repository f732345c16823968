"""What the halo solver takes."""

from __future__ import annotations

from stridewise.core.errors import require
from stridewise.device.arch import Arch
from stridewise.ops.conv.problem import INPUT_GRAD, ConvProblem
from stridewise.ops.conv.solvers.halo import fprop_dgrad, wgrad
from stridewise.ops.conv.solvers.interface import Choices, Launcher, MayWin

NAME = "halo"

_MAX_STRIDE = 2  # past this, few taps share a pixel


def require_class(problem: ConvProblem, arch: Arch) -> None:
    require(arch.generation == "hopper", "it needs a Hopper GPU")
    require(problem.groups == 1 and not problem.moments, "it takes one group, and no statistics")
    require(problem.precision != "fp32", "the tensor cores cannot read these fp32 operands")
    longest = 1 if problem.direction == INPUT_GRAD else _MAX_STRIDE
    require(max(problem.stride) <= longest, "the stride is too large")
    farthest = max(map(abs, problem.padding + problem.dilation)) * max(problem.w.shape[2:])
    require(farthest < 1 << 16, "the padding or dilation is too large")


def choices(problem: ConvProblem, arch: Arch, may_win: MayWin) -> Choices:
    return (wgrad.choices if problem.is_wgrad else fprop_dgrad.choices)(problem, arch, may_win)


def build(launcher: Launcher) -> None:
    (wgrad if launcher.problem.is_wgrad else fprop_dgrad).build(launcher)
