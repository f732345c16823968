"""The convolution family, as the runtime sees it."""

from stridewise.ops.conv.ranking import SOLVERS, build, candidates
from stridewise.ops.conv.vendor_cost import leave_to_vendor

NAME = "conv"

__all__ = ["NAME", "SOLVERS", "build", "candidates", "leave_to_vendor"]
