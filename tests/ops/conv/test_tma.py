"""TMA stores whole 16-byte vectors, so it must never be given a row that ends within one."""

import itertools

import pytest
import torch
from conv_helpers import case
from helpers import assert_right, described, exact, handle, only_ours, poisoned, randn

from stridewise.device.arch import TARGETS
from stridewise.eager import switch
from stridewise.ops.common.case import LAYOUTS
from stridewise.ops.conv.family import family as conv
from stridewise.ops.gemm.family import family as gemm
from stridewise.ops.gemm.operator import GEMM, GemmArgs
from stridewise.runtime.settings import Settings

H100 = TARGETS["sm_90"]


def stored_rows(family, problem):
    """The lengths of the rows that any candidate has TMA store outside its own workspace."""
    recipes = [family.build(problem, H100, c) for c in family.candidates(problem, H100)]
    return {
        stored.sizes[0]
        for recipe in recipes
        for launch in recipe.launches
        if (stored := launch.arguments.get("t_result")) and stored.slot not in recipe.scratch
    }


@pytest.mark.parametrize("columns", [5, 64, 100, 104, 50257])
def test_a_product_of_one_row(columns):
    left, right = (
        torch.empty(*s, dtype=torch.half, device="meta") for s in ((1, 64), (64, columns))
    )
    problem = described(GEMM, GemmArgs(left, right)).problem
    assert stored_rows(gemm, problem) == ({columns} if columns % 8 == 0 else set())


@pytest.mark.gpu
def test_nothing_is_written_past_such_a_row():
    if handle().arch.generation != "hopper":
        pytest.skip("needs TMA")
    left, right = randn(1, 64, dtype=torch.half), randn(100, 64, dtype=torch.half).t()
    with only_ours() as trace, poisoned():
        switch.switch_to(Settings("triton", solver="hopper"))
        result = left @ right
    assert [call.solver for call in trace.calls] == ["hopper"]
    assert_right(result, exact(left) @ exact(right))


def test_convolutions_with_one_channel_or_one_pixel():
    found = set()
    for batch, inputs, outputs, length, layout, which in itertools.product(
        (1, 5), (1, 3, 64), (1, 3, 64), (1, 9, 16), LAYOUTS, ("fwd", "dgrad")
    ):
        problem = case((batch, inputs, length), (outputs, inputs, 1)).problem(layout, which)
        found |= stored_rows(conv, problem)
    assert {length % 8 for length in found} == {0}
