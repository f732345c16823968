"""Turns a stage and its tile into a launch."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress

from stridewise.core.recipe import Const, Function, Recipe
from stridewise.core.view import View, cdiv
from stridewise.device.arch import Arch
from stridewise.ops.common.walks import Addressing, Walk, divisor
from stridewise.ops.reduce.engine.arguments import Operand, Steps
from stridewise.ops.reduce.engine.stage import Outline, Stage, along, outline
from stridewise.ops.reduce.engine.tiling import Tile, blocks_of, heavy_blocks, waves_per_eu

_KERNELS = "stridewise.ops.reduce.engine.engine_kernel"
_NOTHING = Const(0)


def add_stage(recipe: Recipe, arch: Arch, stage: Stage, tile: Tile) -> None:
    facts, formula = outline(stage), stage.formula

    def written(views: Sequence[View | None], varies: str) -> tuple[Operand, ...]:
        return tuple([_operand(stage, tile, view, 0, varies) for view in views])

    inputs = [
        _operand(stage, tile, view, fill, along(stage, view, masked))
        for view, fill, masked in stage.inputs
    ]
    common = {
        "inputs": tuple(inputs),
        "stats": written(stage.stats, "kept"),
        "outputs": written(stage.outputs, "both"),
    }
    functions = {
        name: Const(path and Function(path))
        for name, path in zip(("TERMS", "FINISH", "EMIT"), formula[1:4], strict=True)
    }
    capped = formula.kind and not (stage.minor or stage.stores_terms)
    grid, options = blocks_of(stage, tile), _options(arch, tile, facts.loads if capped else 0)
    if not tile.unroll:
        recipe.launch(
            f"{_KERNELS}:stridewise_reduce_persistent",
            grid,
            options,
            **common,
            crossed=written(stage.crossed, "summed"),
            numbers=stage.numbers,
            count=float(facts.summed),
            kept_tiles=cdiv(facts.kept, tile.kept),
            split_stride=facts.summed,
            BK=Const(tile.kept),
            BR=Const(tile.summed),
            STAGES=Const(tile.stages),
            INNER=facts.inner,
            KIND=formula.kind,
            **functions,
        )
        return
    recipe.launch(
        f"{_KERNELS}:stridewise_reduce_looped",
        grid,
        options,
        **common,
        numbers=stage.numbers,
        steps=_steps(stage, facts, tile),
        BK=Const(tile.kept),
        BR=Const(tile.summed),
        UNROLL=Const(tile.unroll),
        STAGES=Const(tile.stages),
        INNER=facts.inner,
        GIVEN=Const(stage.given),
        KIND=formula.kind,
        **functions,
    )


def _steps(stage: Stage, facts: Outline, tile: Tile) -> Steps:
    step, sums = tile.summed * tile.unroll, bool(stage.formula.kind)
    total = cdiv(facts.summed + facts.skew, step)
    most = cdiv(total, tile.num_splits)
    # Parts that sum take turns, so that they all end together, at the tensor's end.
    apart = (1, tile.num_splits) if sums else (most, 1)
    return Steps(
        divisor(cdiv(facts.kept, tile.kept)),
        total,
        facts.summed // step,
        cdiv(facts.summed, tile.summed),
        most,
        *apart,
        facts.kept if sums and tile.num_splits > 1 else 0,
    )


def _options(arch: Arch, tile: Tile, loads: int) -> dict[str, int]:
    options = {"num_warps": tile.warps, "num_stages": 1}
    if arch.platform == "hip":
        options["waves_per_eu"] = waves_per_eu(tile)
    elif tile.warps <= 8 and 0 < tile.unroll * loads <= 8:
        options["maxnreg"] = 256 // heavy_blocks(arch) // 8 * 8  # the loop needs fewer
    return options


def _operand(stage: Stage, tile: Tile, view: View | None, fill: float, varies: str) -> Operand:
    """`varies` is as `along` gives it."""
    if view is None:
        return Operand(_NOTHING, _NOTHING, _NOTHING, Const(fill), False, False)
    # Each promise of alignment makes another kernel, so only operands that gain from one give it.
    vectors = varies != "kept" and not stage.minor
    if not vectors:
        view = view._replace(aligned=False)
    skew = outline(stage).skew if varies == "both" and tile.unroll else 0
    addressing = Addressing(view, promises=vectors and not skew)

    def walk(picked: Sequence[bool], block: int) -> Walk:
        return addressing.walk(
            tuple(compress(view.shape, picked)), tuple(compress(view.strides, picked)), block
        )

    return Operand(
        view,
        _NOTHING
        if varies == "summed"
        else walk([not summed for summed in stage.summed], tile.kept),
        _NOTHING if varies == "kept" else walk(stage.summed, tile.summed),
        Const(fill),
        varies != "summed",
        varies != "kept",
        Const(skew),
    )
