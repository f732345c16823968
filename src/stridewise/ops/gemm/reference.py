"""Seeded problems with their answers, and the miniatures that a spot check runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product
from math import gcd
from typing import Any

import torch
from torch import Tensor

from stridewise.core.family import Answer, Candidate, Trial
from stridewise.core.tensors import random_tensor
from stridewise.core.view import resized
from stridewise.device.arch import Arch
from stridewise.ops.common.miniature import alike
from stridewise.ops.gemm.problem import RESULT, GemmProblem


def _in_pytorch(problem: GemmProblem, left: Tensor, right: Tensor, *added: Any) -> Tensor:
    (bias, residual), (_, _, alpha, activation) = added, problem.epilogue
    if bias is None and residual is None and problem.scale == 1:
        result = torch.bmm(left, right)
    else:
        first, beta = (residual, alpha) if bias is None else (bias, 1)
        first, beta = (left.new_zeros(()), 0) if first is None else (first, beta)
        result = torch.baddbmm(first, left, right, beta=beta, alpha=problem.scale)
    if bias is not None and residual is not None:
        result.add_(residual, alpha=alpha)
    return getattr(torch.nn.functional, activation)(result) if activation else result


def make_trial(problem: GemmProblem, device: torch.device, on_host: bool = False) -> Trial:
    """One factor is scaled so that a sum is near 1, as the bias and the residual are."""
    generator = torch.Generator(device).manual_seed(0)
    scales = (1, problem.sizes[3] ** -0.5, 1, 1, 1)
    pairs = zip(problem.operands, scales, strict=True)
    operands = [view and random_tensor(view, generator, scale) for view, scale in pairs]
    # A product of 16-bit numbers is exact in fp32, even if the user lets matmul use TF32.
    dtype = torch.float64 if on_host or problem.precision == "fp32" else torch.float32
    place = "cpu" if on_host else device
    inputs: list[Any] = [t if t is None else t.to(place, dtype) for t in operands[:RESULT]]
    with torch.autocast(device.type, enabled=False):
        exact = _in_pytorch(problem, *inputs)
    return Trial(operands, [Answer(RESULT, exact, abs(problem.scale))], problem.tf32)


def vendor_call(problem: GemmProblem, trial: Trial) -> Callable[[], object]:
    operands: list[Any] = trial.operands[:RESULT]
    left, right, bias, residual = operands
    if len(left) == 1 and bias is not None and residual is None and not problem.epilogue.activation:
        return lambda: torch.addmm(bias, left[0], right[0], alpha=problem.scale)  # fuses the bias
    return lambda: _in_pytorch(problem, *operands)


def proxies(
    problem: GemmProblem, arch: Arch, candidate: Candidate
) -> Iterator[tuple[GemmProblem, Candidate]]:
    """Three rows of tiles and two columns, ragged where the problem's sizes allow it."""
    (tile, num_splits), (whole_batch, *sizes) = candidate.config, problem.sizes
    num_splits = min(num_splits, 2) if num_splits <= 8 else 9  # past 8, another kernel adds them up
    steps = 3 * num_splits if num_splits > 1 else min(tile.stages + 2, 6)
    wanted = (2 * tile.rows + 1, tile.columns + 1, (steps - 1) * tile.depth + 1)
    bias, residual, _, _ = problem.epilogue
    batches: tuple[int, ...] = (
        max(2, gcd(whole_batch, 8)) if num_splits > 1 else 2,
        min(whole_batch, 2),
    )
    batches += (alike(whole_batch, 2),)  # for a batch that is not outermost in memory
    # Sizes of 1 grow if the kernel allows it. A repack's tile depends on more of a size.
    for (kept, period), batch in product(((0, 8), (1, 8), (8, 64)), dict.fromkeys(batches)):
        pairs = zip(sizes, wanted, strict=True)
        m, n, k = (
            size if size <= kept else least + (size - least) % period for size, least in pairs
        )
        small = problem._replace(
            left=resized(problem.left, (batch, m, k)),
            right=resized(problem.right, (batch, k, n)),
            result=resized(problem.result, (batch, m, n)),
            epilogue=problem.epilogue._replace(
                alpha=0.75,
                bias=bias and resized(bias, (n,)),
                residual=residual and resized(residual, (batch, m, n)),
            ),
            scale=1.25,
        )
        yield small, candidate._replace(config=candidate.config._replace(num_splits=num_splits))
