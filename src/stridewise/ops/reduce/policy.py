"""When `auto` leaves a reduction to PyTorch."""

from __future__ import annotations

from stridewise.core.errors import Unsupported
from stridewise.core.view import VECTOR_BYTES
from stridewise.device.arch import Arch
from stridewise.ops.reduce.engine.problem import Problem
from stridewise.ops.reduce.engine.stage import traits_of
from stridewise.ops.reduce.engine.tiling import is_shallow
from stridewise.ops.reduce.formulas import VECTOR_NORMS, stage_of

# A smaller reduction is launch-bound, and not worth compiling a kernel for.
MIN_ELEMENTS = 1 << 20
TOO_SMALL = "auto: the tensor is too small to gain"


# On an H100 the other ops win by as little as 3%, which says nothing of another card.
_CLEAR_WINS = ("max", "min", "var", "std", "logsumexp", "softmax")


def require_gain(problem: Problem, arch: Arch, microseconds: float) -> None:
    """`auto` takes only the classes of problem in which our kernels won on an H100."""
    if arch.platform == "interpreter":
        return
    traits = traits_of(stage_of(problem))
    if traits.vector_bytes < VECTOR_BYTES or traits.transposes:
        raise Unsupported(
            "auto: PyTorch is expected to be faster on rows that are not whole vectors"
        )
    if is_shallow(traits) and traits.reduced > 4:
        raise Unsupported("auto: PyTorch is expected to be faster on many short columns")
    if problem.op == "vector_norm" and problem.options.order not in VECTOR_NORMS:
        raise Unsupported("auto: PyTorch is expected to be faster at this order")
    if arch.generation != "hopper" and problem.op not in _CLEAR_WINS:
        raise Unsupported(f"auto: no timings for this on {arch.name}; `stridewise tune` takes them")
