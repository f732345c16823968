"""The Hopper solver's tiles of three boxes, and its groups. The interpreter cannot run them."""

import pytest
from conv_helpers import best_of_each, case, check, with_epilogue
from helpers import handle

from stridewise.device.arch import TARGETS
from stridewise.ops.common.case import LAYOUTS
from stridewise.ops.conv.cases import PASSES
from stridewise.ops.conv.family import family

H100 = TARGETS["sm_90"]
# Each gives a block several tiles, the last of which lacks a box.
CASES = {
    "ragged": case((37, 72, 29, 41), (136, 72, 3, 3), 1, 1),
    "pointwise": case((43, 64, 32, 40), (136, 64, 1, 1)),
    "strided": case((37, 72, 30, 42), (136, 72, 4, 4), 2, 1),
}
GROUPED = case((5, 384, 19, 21), (192, 128, 3, 3), 2, 1)._replace(groups=3)


@pytest.fixture
def _on_hopper():
    if handle().arch.generation != "hopper":
        pytest.skip("needs TMA")


def hoppers(problem, key):
    found = best_of_each(problem, lambda c: (c.solver, key(c.config)))
    return [candidate for candidate in found if candidate.solver == "hopper"]


@pytest.mark.gpu
@pytest.mark.usefixtures("_on_hopper")
@pytest.mark.parametrize(
    ("name", "layout", "which", "dtype", "fused"),
    [
        ("ragged", "last", "fwd", "bf16", True),
        ("ragged", "last", "fwd", "fp32", False),
        ("pointwise", "first", "fwd", "fp16", True),
        ("strided", "last", "dgrad", "bf16", False),
    ],
)
def test_a_tile_of_three_boxes(name, layout, which, dtype, fused):
    problem = CASES[name].problem(layout, which, dtype)
    problem = with_epilogue(problem, "relu", True) if fused else problem
    found = hoppers(problem, lambda config: (config.tile, config.route))
    check(problem, [candidate for candidate in found if candidate.config.tile.block_m == 192])


@pytest.mark.gpu
@pytest.mark.usefixtures("_on_hopper")
@pytest.mark.parametrize("which", PASSES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_groups_of_whole_tiles(layout, which):
    problem = GROUPED.problem(layout, which)
    problem = with_epilogue(problem, "relu") if (which, layout) == ("fwd", "last") else problem
    check(problem, hoppers(problem, lambda config: config.tile.block_n))


def test_three_boxes_fill_the_card_where_larger_tiles_would_not():
    problem = case((2, 1280, 38, 26), (1280, 1280, 3, 3), 1, 1).problem("last", "fwd")
    (best,) = family.candidates(problem, H100, only_best=True)
    assert (best.solver, best.config.tile.block_m) == ("hopper", 192)


@pytest.mark.parametrize("which", PASSES)
def test_no_tile_straddles_two_groups(which):
    problem = GROUPED.problem("last", which)
    tiles = {c.config.tile for c in family.candidates(problem, H100) if c.solver == "hopper"}
    assert {problem.filter.shape[0] % tile.block_n for tile in tiles} == {0}
