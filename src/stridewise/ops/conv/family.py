"""The convolution family, as the runtime sees it."""

from stridewise.core.torch_api import cudnn_enabled as vendor_is_on
from stridewise.ops.conv.policy import leave_to_vendor, vendor_fault
from stridewise.ops.conv.precompile import likely_next
from stridewise.ops.conv.problem import describe
from stridewise.ops.conv.proxy import proxies
from stridewise.ops.conv.ranking import SOLVERS, build, candidates
from stridewise.ops.conv.reference import make_trial
from stridewise.ops.conv.stock import vendor_call

NAME = "conv"
KERNEL_PACKAGES: tuple[str, ...] = tuple(
    f"stridewise.ops.{package}" for package in ("conv", "gemm", "layout", "reduce", "common")
)

__all__ = [
    "KERNEL_PACKAGES",
    "NAME",
    "SOLVERS",
    "build",
    "candidates",
    "describe",
    "leave_to_vendor",
    "likely_next",
    "make_trial",
    "proxies",
    "vendor_call",
    "vendor_fault",
    "vendor_is_on",
]
