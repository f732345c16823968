"""One padding or upsampling to compute, described without tensors."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.core.view import View

SOURCE, RESULT = range(2)

# What is done along a dimension. Numbers, since Triton 3.6 takes no string inside a tuple.
SAME, CONSTANT, REFLECT, REPLICATE, NEAREST = range(5)


class Map(NamedTuple):
    """Maps an output position along one dimension to the input position that it copies."""

    kind: int = SAME
    before: int = 0  # the padding before the first element
    scale: float = 1.0  # NEAREST copies floor((position + centre) * scale), worked out in fp32
    centre: float = 0.0
    max_copies: int = 1  # the most outputs that NEAREST copies from one input


class Problem(NamedTuple):
    """In the backward pass, the source is the output's gradient and the result is the input's."""

    op: str
    operands: tuple[View, ...]
    maps: tuple[Map, ...]  # for each dimension
    backward: bool = False
    fill: float = 0.0


def simplified(problem: Problem) -> Problem:
    """The same problem with dimensions coalesced, in the order of the result's memory."""
    source, result = problem.operands
    dims = [d for d, n in enumerate(result.shape) if n > 1 or problem.maps[d].kind != SAME]
    merged: list[tuple[Map, list[tuple[int, int]]]] = []  # each operand's size and stride
    for dim in sorted(dims, key=lambda d: -result.strides[d] or -result.span):
        along = problem.maps[dim]
        extents = [(v.shape[dim], v.strides[dim]) for v in (source, result)]
        if merged and along.kind == merged[-1][0].kind == SAME:
            pairs = list(zip(merged[-1][1], extents, strict=True))
            if all(outer == size * stride for (_, outer), (size, stride) in pairs):
                extents = [(count * size, stride) for (count, _), (size, stride) in pairs]
                merged.pop()
        merged.append((along, extents))
    if all(along.kind != SAME for along, _ in merged) or len(merged) == 1:
        merged.insert(0, (Map(), [(1, 0), (1, 0)]))
    if len(merged) == 1:
        merged *= 2

    def rebuilt(view: View) -> View:
        shape, strides = zip(*[extents[view.slot] for _, extents in merged], strict=True)
        return view._replace(shape=shape, strides=strides)

    maps = tuple([along for along, _ in merged])
    return problem._replace(operands=(rebuilt(source), rebuilt(result)), maps=maps)


def describe(problem: Problem) -> str:
    source, result = ("x".join(map(str, view.shape)) for view in problem.operands)
    return f"{problem.op} {problem.operands[0].dtype} {source} to {result}"
