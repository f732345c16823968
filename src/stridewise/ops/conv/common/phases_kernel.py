"""The taps and offsets of one phase of fprop or dgrad. `geometry.py` explains the terms."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.common.indexing_kernel import divide

if TYPE_CHECKING:
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.conv.common.geometry import Axis, Phasing


@triton.jit
def resolve_phase(
    axes: "tuple[Axis, ...]", phasings: "tuple[Phasing, ...]", i_phase: tl.tensor
) -> "tuple[Tensors, Tensors, Tensors, Tensors, Tensors]":
    """For each axis: the origin, the count of taps, the first tap, their period and the phase."""
    origins, counts, firsts, periods, phases = (), (), (), (), ()
    for i in tl.static_range(len(axes)):
        if phasings is None:
            origins = origins + (axes[i].origin,)
            counts = counts + (axes[i].taps,)
            firsts = firsts + (0,)
            periods = periods + (1,)
            phases = phases + (0,)
        else:
            i_phase, i_own = divide(i_phase, phasings[i].phases)
            i_gap, i_first = divide(i_own, phasings[i].period)
            landing = i_first * phasings[i].dilation + i_gap + phasings[i].shift
            i_whole, i_rest = divide(landing, phasings[i].phases)
            count = axes[i].taps + (i_first < phasings[i].longer).to(tl.int32)
            origins = origins + (axes[i].origin - i_whole,)
            counts = counts + (tl.where(i_gap == 0, count, 0),)
            firsts = firsts + (i_first,)
            periods = periods + (phasings[i].period.value,)
            phases = phases + (i_rest,)
    return origins, counts, firsts, periods, phases
