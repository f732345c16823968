"""When `auto` leaves a reduction to PyTorch."""

from __future__ import annotations

from typing import cast

from stridewise.core.errors import require
from stridewise.core.view import VECTOR_BYTES
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import require_timings
from stridewise.ops.reduce.arguments import Options
from stridewise.ops.reduce.engine.problem import Problem
from stridewise.ops.reduce.engine.stage import traits_of
from stridewise.ops.reduce.engine.tiling import is_shallow
from stridewise.ops.reduce.formulas import VECTOR_NORMS, stage_of

# A smaller reduction is launch-bound, and not worth compiling a kernel for.
MIN_ELEMENTS = 1 << 20
TOO_SMALL = "auto: the tensor is too small to gain"
_SLOWER = "auto: PyTorch is expected to be faster"

# On an H100 the other ops win by as little as 3%, which says nothing of another card.
_CLEAR_WINS = ("max", "min", "var", "std", "logsumexp", "softmax")


def require_gain(problem: Problem, arch: Arch, microseconds: float) -> None:
    """`auto` takes only the classes of problem in which our kernels won on an H100."""
    if arch.platform == "interpreter":
        return
    traits = traits_of(stage_of(problem))
    vectors = traits.vector_bytes >= VECTOR_BYTES and not traits.transposes
    require(vectors, f"{_SLOWER} on rows that are not whole vectors")
    short = is_shallow(traits) and traits.reduced > 4 and "softmax" not in problem.op
    require(not short, f"{_SLOWER} on many short columns")
    usual_order = (
        problem.op != "vector_norm" or cast(Options, problem.options).order in VECTOR_NORMS
    )
    require(usual_order, f"{_SLOWER} at this order")
    require_timings(arch.is_timed or problem.op in _CLEAR_WINS, arch)
