"""Small problems that run on the same kernels as a large one, for the spot check."""

from __future__ import annotations

from collections.abc import Iterator

from stridewise.ops.attention.problem import DMASK, DQ, GRAD, OUT, STATS, AttentionProblem
from stridewise.ops.attention.solver import DECODE
from stridewise.runtime.arch import Arch
from stridewise.runtime.family import Candidate
from stridewise.runtime.view import View, cdiv, dense_strides, make_view, resized


def _mask_of(mask: View, shape: tuple[int, ...]) -> View:
    """Its rows are whole vectors, so that both ways of reading it run."""
    if mask.strides[3] != 1:
        return resized(mask, shape)
    padded = dense_strides((*shape[:3], cdiv(shape[3], 16) * 16), False)
    strides = [new if old else 0 for new, old in zip(padded, mask.strides, strict=True)]
    return make_view(mask.slot, mask.dtype, shape, strides, mask.aligned)


def miniatures(
    problem: AttentionProblem, arch: Arch, candidate: Candidate
) -> Iterator[tuple[AttentionProblem, Candidate]]:
    """Two batches of two groups, with enough tiles to go round the stages, and a ragged one."""
    (tiles, parts), decoding = candidate.config, candidate.solver == DECODE
    interpreted = arch.platform == "interpreter"
    batch, key_heads = (1, 1) if interpreted else (min(n, 2) for n in problem.k.shape[:2])
    heads = key_heads * min(problem.group, 3 if decoding else 2)
    keys = max(tile.keys * (tile.stages if not tile.chunk else 2) for tile in tiles) + 37
    queries = max(tile.queries * (tile.stages if problem.grad else 1) for tile in tiles) + 21
    if decoding:
        queries, keys, parts = problem.queries, keys + 2 * tiles[0].keys, 3
        parts = cdiv(steps := cdiv(keys, tiles[0].keys), cdiv(steps, parts))
    elif parts > 1:
        keys, parts = keys + (problem.keys - keys) % 8, 9
    lengths = (queries if problem.queries > 1 else 1, keys if problem.keys > 1 else 1)
    scores = (batch, heads, *lengths)

    def small(view: View) -> View:
        if view.slot == STATS:
            return resized(view, (2, batch * heads * lengths[0]))
        if view.slot == DMASK:
            shape = [size if kept > 1 else 1 for size, kept in zip(scores, view.shape, strict=True)]
            return resized(view, shape)
        if view in (problem.mask, problem.seed):
            return _mask_of(view, scores) if view is problem.mask else view
        by_query = view is problem.q or view.slot in (OUT, GRAD, DQ)
        leading = scores[:3] if by_query else (batch, key_heads, lengths[1])
        return resized(view, (*leading, view.shape[3]))

    views = [view and small(view) for view in problem.operands]
    config = candidate.config._replace(parts=parts)
    yield problem._make([*views, *problem[len(views) :]]), candidate._replace(config=config)
