"""Turns a stage and its tile into a launch."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress

from stridewise.core.recipe import Const, Function, Recipe
from stridewise.core.view import View, cdiv
from stridewise.device.arch import Arch
from stridewise.ops.common.walks import Addressing, Walk, divisor
from stridewise.ops.reduce.engine.arguments import Operand, Schedule
from stridewise.ops.reduce.engine.stage import Stage, Traits, traits_of, varies_along
from stridewise.ops.reduce.engine.tiling import Tile, blocks_of, heavy_blocks, waves_per_eu

_LOOPED = "stridewise.ops.reduce.engine.engine_kernel:stridewise_reduce_looped"
_PERSISTENT = "stridewise.ops.reduce.engine.engine_kernel:stridewise_reduce_persistent"
_NOTHING = Const(0)


def add_stage(recipe: Recipe, arch: Arch, stage: Stage, tile: Tile) -> None:
    traits, formula = traits_of(stage), stage.formula

    def written(views: Sequence[View | None], varies: str) -> tuple[Operand, ...]:
        return tuple([_operand(stage, tile, view, 0, varies) for view in views])

    def read(view: View | None, fill: float, masked: bool) -> Operand:
        return _operand(stage, tile, view, fill, varies_along(stage, view, masked))

    block = {"BLOCK_KEPT": Const(tile.kept), "BLOCK_REDUCED": Const(tile.reduced)}
    pipeline = {"NUM_STAGES": Const(tile.num_stages), "INNER": traits.inner}
    own: dict[str, object]
    if tile.unroll:
        own = {"scalars": stage.scalars, "steps": _steps(stage, traits, tile), **block}
        own |= {"UNROLL": Const(tile.unroll), **pipeline, "STATE_INPUTS": Const(stage.state_inputs)}
    else:
        own = {"column_sums": written(stage.column_sums, "reduced"), "scalars": stage.scalars}
        own |= {"count": float(traits.reduced), "kept_tiles": cdiv(traits.kept, tile.kept)}
        own |= {"split_stride": traits.reduced, **block, **pipeline}
    paths = {"TERMS": formula.terms, "FINISH": formula.finish, "OUTPUT": formula.output}
    capped = formula.kind and not (stage.final_pass or stage.stores_terms)
    recipe.launch(
        _LOOPED if tile.unroll else _PERSISTENT,
        blocks_of(stage, tile),
        _options(arch, tile, traits.loads if capped else 0),
        inputs=tuple([read(each.view, each.fill, each.masked) for each in stage.inputs]),
        stats=written(stage.stats, "kept"),
        outputs=written(stage.outputs, "both"),
        **own,
        KIND=formula.kind,
        **{name: Const(path and Function(path)) for name, path in paths.items()},
    )


def _steps(stage: Stage, traits: Traits, tile: Tile) -> Schedule:
    step, sums = tile.reduced * tile.unroll, bool(stage.formula.kind)
    total = cdiv(traits.reduced + traits.align_down, step)
    max_steps = cdiv(total, tile.num_splits)
    # Splits that reduce take interleaved steps, so that they all reach the tensor's end together.
    apart = (1, tile.num_splits) if sums else (max_steps, 1)
    return Schedule(
        divisor(cdiv(traits.kept, tile.kept)),
        total,
        traits.reduced // step,
        cdiv(traits.reduced, tile.reduced),
        max_steps,
        *apart,
        traits.kept if sums and tile.num_splits > 1 else 0,
    )


def _options(arch: Arch, tile: Tile, loads: int) -> dict[str, int]:
    options = {"num_warps": tile.num_warps, "num_stages": 1}
    if arch.platform == "hip":
        options["waves_per_eu"] = waves_per_eu(tile)
    elif tile.num_warps <= 8 and 0 < tile.unroll * loads <= 8:
        options["maxnreg"] = 256 // heavy_blocks(arch) // 8 * 8  # enough for the loop
    return options


def _operand(stage: Stage, tile: Tile, view: View | None, fill: float, varies: str) -> Operand:
    """`varies` is a result of `varies_along`."""
    if view is None:
        return Operand(_NOTHING, _NOTHING, _NOTHING, Const(fill), False, False)
    # Each alignment hint compiles another kernel, so only operands that gain from it get one.
    vectors = varies != "kept" and not stage.final_pass
    if not vectors:
        view = view._replace(aligned=False)
    align_down = traits_of(stage).align_down if varies == "both" and tile.unroll else 0
    addressing = Addressing(view, promises=vectors and not align_down)

    def walk(picked: Sequence[bool], block: int) -> Walk:
        sizes, strides = compress(view.shape, picked), compress(view.strides, picked)
        return addressing.walk(tuple(sizes), tuple(strides), block)

    kept = _NOTHING if varies == "reduced" else walk([not r for r in stage.reduced], tile.kept)
    reduced = _NOTHING if varies == "kept" else walk(stage.reduced, tile.reduced)
    along = (varies != "reduced", varies != "kept")
    return Operand(view, kept, reduced, Const(fill), *along, Const(align_down))
