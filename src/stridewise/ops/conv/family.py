"""The convolution family, as the runtime sees it."""

from stridewise.ops.conv.miniature import miniatures
from stridewise.ops.conv.outlook import likely_next
from stridewise.ops.conv.problem import describe
from stridewise.ops.conv.ranking import SOLVERS, build, candidates
from stridewise.ops.conv.reference import make_trial
from stridewise.ops.conv.stock import vendor_call
from stridewise.ops.conv.vendor_cost import leave_to_vendor, vendor_fault
from stridewise.runtime.torch_api import cudnn_enabled as vendor_is_on

NAME = "conv"
KERNEL_PACKAGES: tuple[str, ...] = tuple(
    f"stridewise.ops.{package}" for package in ("conv", "gemm", "layout", "reduce", "shared")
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
    "miniatures",
    "vendor_call",
    "vendor_fault",
    "vendor_is_on",
]
