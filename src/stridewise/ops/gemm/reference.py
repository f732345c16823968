"""Seeded inputs with their reference results, and the proxy problems that a spot check runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product
from math import gcd
from typing import cast

import torch
from torch import Tensor

from stridewise.core.family import Answer, Candidate, Trial
from stridewise.core.tensors import random_tensor
from stridewise.core.view import alike, resized
from stridewise.device.arch import Arch
from stridewise.ops.common.activations import finish
from stridewise.ops.gemm.configs import Config
from stridewise.ops.gemm.problem import RESULT, GemmProblem

_Inputs = tuple[Tensor, Tensor, Tensor | None, Tensor | None]


def _in_pytorch(
    problem: GemmProblem, a: Tensor, b: Tensor, bias: Tensor | None, residual: Tensor | None
) -> Tensor:
    epilogue, scale, alpha = problem.epilogue, float(problem.scale), float(problem.epilogue.alpha)
    if bias is not None:
        result = torch.baddbmm(bias, a, b, alpha=scale)
    elif residual is not None:
        result, residual = torch.baddbmm(residual, a, b, beta=alpha, alpha=scale), None
    elif scale != 1:
        result = torch.baddbmm(a.new_zeros(()), a, b, beta=0, alpha=scale)
    else:
        result = torch.bmm(a, b)
    return finish(result, residual, alpha, epilogue.activation, epilogue.slope)


def make_trial(problem: GemmProblem, device: torch.device, on_host: bool = False) -> Trial:
    """B is scaled so that A @ B has a magnitude near 1, as the bias and the residual do."""
    generator = torch.Generator(device).manual_seed(0)
    scales = (1, problem.a.shape[2] ** -0.5, 1, 1, 1)
    pairs = zip(problem.operands, scales, strict=True)
    operands = [view and random_tensor(view, generator, scale) for view, scale in pairs]
    # A product of 16-bit numbers is exact in fp32, even if the user lets matmul use TF32.
    dtype = torch.float64 if on_host or problem.precision == "fp32" else torch.float32
    place = "cpu" if on_host else device
    inputs = [t if t is None else t.to(place, dtype) for t in operands[:RESULT]]
    with torch.autocast(device.type, enabled=False):
        exact = _in_pytorch(problem, *cast(_Inputs, inputs))
    return Trial(operands, [Answer(RESULT, exact, abs(float(problem.scale)))], problem.tf32)


def vendor_call(problem: GemmProblem, trial: Trial) -> Callable[[], object]:
    a, b, bias, residual = cast(_Inputs, trial.operands[:RESULT])
    if len(a) == 1 and bias is not None and residual is None and not problem.epilogue.activation:
        return lambda: torch.addmm(bias, a[0], b[0], alpha=float(problem.scale))  # fuses the bias
    return lambda: _in_pytorch(problem, a, b, bias, residual)


def proxies(
    problem: GemmProblem, arch: Arch, candidate: Candidate
) -> Iterator[tuple[GemmProblem, Candidate]]:
    """Three rows of tiles and two columns, ragged where the problem's sizes allow it."""
    config = cast(Config, candidate.config)
    tile, (whole_batch, *sizes) = config.tile, problem.sizes
    # Past 8 splits, the reduction runs on another kernel.
    num_splits = min(config.num_splits, 2) if config.num_splits <= 8 else 9
    steps = 3 * num_splits if num_splits > 1 else min(tile.num_stages + 2, 6)
    wanted = (2 * tile.block_m + 1, tile.block_n + 1, (steps - 1) * tile.block_k + 1)
    bias, residual = problem.epilogue.bias, problem.epilogue.residual
    first = max(2, gcd(whole_batch, 8)) if num_splits > 1 else 2
    # The last serves a batch that is not outermost in memory.
    batches = dict.fromkeys((first, min(whole_batch, 2), alike(whole_batch, 2)))
    # First let sizes of 1 grow, then keep them. Last, keep sizes up to 8 and the others modulo 64,
    # because a repack's tile depends on more than a size's alignment.
    for (max_kept, period), batch in product(((0, 8), (1, 8), (8, 64)), batches):
        pairs = zip(sizes, wanted, strict=True)
        m, n, k = (s if s <= max_kept else least + (s - least) % period for s, least in pairs)
        epilogue = problem.epilogue._replace(
            alpha=0.75, slope=0.2, bias=bias and resized(bias, (n,))
        )
        epilogue = epilogue._replace(residual=residual and resized(residual, (batch, m, n)))
        a, b = resized(problem.a, (batch, m, k)), resized(problem.b, (batch, k, n))
        result = resized(problem.result, (batch, m, n))
        proxy = problem._replace(a=a, b=b, result=result, epilogue=epilogue, scale=1.25)
        yield proxy, candidate._replace(config=Config(tile, num_splits))
