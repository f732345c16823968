"""An input gradient that starts a batch norm's backward pass, and the norm's pass that ends it."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_right, exact, poisoned, randn, sized

from stridewise.ops.common.layouts import CHANNELS_LAST
from stridewise.ops.conv.geometry import Geometry
from stridewise.ops.conv.into_norm import INTO_NORM, IntoNormArgs
from stridewise.ops.norm.operator import NORM_BACKWARD
from stridewise.ops.norm.signature import Norm, NormGradArgs
from stridewise.runtime.dispatch import dispatcher
from stridewise.runtime.settings import Choice


@pytest.mark.parametrize(
    ("dtype", "taps", "slope"),
    [(torch.float32, 3, 0.0), (torch.float32, 1, 0.25), (torch.float16, 1, 0.0)],
)
def test_both_passes_give_autograds_gradients(dtype, taps, slope):
    """`dispatcher.attempt` raises unless our kernels run, and pass their spot checks."""
    shape = sized((2, 16, 5, 7), (9, 136, 27, 29))
    x, residual, addend = (randn(*shape, dtype=dtype, layout="last") for _ in range(3))
    w, weight = randn(8, shape[1], taps, taps, dtype=dtype, layout="last") / 4, randn(shape[1])
    leaves = [exact(t).requires_grad_() for t in (x, weight, weight * 0, residual)]
    y = F.leaky_relu(F.batch_norm(leaves[0], None, None, *leaves[1:3], True) + leaves[3], slope)
    result = F.conv2d(y, exact(w))
    grad = randn(*result.shape, dtype=dtype, layout="last")
    answers = torch.autograd.grad([result, y], leaves, [exact(grad), exact(addend)])

    variance, mean = torch.var_mean(x.float(), (0, 2, 3), correction=0)
    rstd, output = (variance + 1e-5).rsqrt(), torch.empty_like(x).copy_(y.detach())
    geometry = Geometry((1, 1), (0, 0), (1, 1), False, (0, 0), 1)
    args = IntoNormArgs(grad, output, w, geometry, addend, x, mean, rstd, slope)
    with poisoned():
        masked, sums = dispatcher.attempt(INTO_NORM, "", args, Choice("triton"))
        given = (x, masked, weight, Norm(CHANNELS_LAST), mean, rstd, (True, True, True, False))
        rest = NormGradArgs(*given, known_sums=sums)
        results = [*dispatcher.attempt(NORM_BACKWARD, "", rest, Choice("triton"))[:3], masked]
    for ours, answer in zip(results, answers, strict=True):
        if dtype == torch.float32:
            assert_right(ours, answer)
        assert (ours - answer).norm() <= 1e-3 * answer.norm()
