"""A norm's forward and backward pass as stages of the reduction engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from stridewise.core.errors import require
from stridewise.core.view import View
from stridewise.ops.common.epilogue import kernel_slope
from stridewise.ops.norm import arguments as slots
from stridewise.ops.norm.arguments import FORWARD, Options, Scalars
from stridewise.ops.reduce.engine.problem import Problem
from stridewise.ops.reduce.engine.program import COLUMNS, Program, combine_stage, over_splits
from stridewise.ops.reduce.engine.stage import Formula, Input, Stage, traits_of
from stridewise.ops.reduce.engine.tiling import LOOPED, PERSISTENT, SPLIT


def formula(kind: str | None, *names: str | None, **counts: int) -> Formula:
    terms, finish, output = (n and f"stridewise.ops.norm.formulas_kernel:{n}" for n in names)
    return Formula(kind, terms, finish, output, **counts)


_CENTRED = formula("moments", "terms", "statistics", "output", carried=2)
_UNCENTRED = _CENTRED._replace(kind="sum")
_FROZEN = formula(None, None, "stored_statistics", "output")
_KNOWN = formula(None, None, "known_statistics", "output")
_BACKWARD = {"sums": 2, "reads": 7, "carried": 2}
_WEIGHTED = formula("sum", "weighted_terms", "means", "gradients", **_BACKWARD)
_ONE_WEIGHT = formula("sum", "parameter_terms", "means_and_sums", "gradients", **_BACKWARD)
_PARAMETERS = formula("sum", "parameter_terms", None, None, sums=2, reads=7)
_KNOWN_SUMS = formula(None, None, "means_and_sums", "gradients")
_FROZEN_BACKWARD = formula(None, None, None, "gradients")
_WEIGHTED_PARTIALS = formula("sum", "weighted_partials", "means", None, sums=2, reads=3)
_ONLY_LOOPED = "the statistics are known, so only the looped output pass runs"


def first_stage(problem: Problem) -> Stage:
    """With the inputs that every pass has, and the forward pass's formula."""
    operands, options = problem.operands, cast(Options, problem.options)
    scalars = Scalars(
        eps=options.eps,
        momentum=options.momentum,
        alpha=options.alpha,
        slope=kernel_slope(options.activation, options.slope),
        inv_count=1 / problem.count,
        inv_dof=1 / max(problem.count - 1, 1),
        ACTIVATION=options.activation,
        CENTRED=options.centred,
        FROZEN=options.frozen,
        RESIDUAL=operands[slots.RESIDUAL] is not None,
        FROM_OUTPUT=options.from_output,
    )
    inputs = [Input(view) for view in operands[: slots.GRAD]]
    inputs[slots.X] = Input(problem.x, 0.0, True)
    inputs[slots.WEIGHT] = Input(operands[slots.WEIGHT], 1.0)
    return Stage(problem.x.shape, problem.reduced, _CENTRED, scalars, tuple(inputs))


def arrange(program: Program, problem: Problem, form: str) -> None:
    stage = first_stage(problem)
    if problem.op == FORWARD:
        _forward(program, problem, stage, form)
    else:
        inputs = (*stage.inputs, Input(problem.operands[slots.GRAD], 0.0, True))
        _backward(program, problem, stage._replace(inputs=inputs), form)


def _varying(problem: Problem, *wanted: int) -> tuple[bool, ...]:
    """The dimensions along which any of these operands varies."""
    strides = [view.strides for slot in wanted if (view := problem.operands[slot])]
    return tuple([any(s[dim] for s in strides) for dim in range(len(problem.reduced))])


def _deferred(problem: Problem, channels: tuple[bool, ...]) -> tuple[bool, ...]:
    """A split leaves a group's channels to its final pass, so that a tile can span many groups."""
    rows = all(varies for varies, reduced in zip(channels, problem.reduced, strict=True) if reduced)
    return () if rows else channels


def _forward(program: Program, problem: Problem, stage: Stage, form: str) -> None:
    operands, options = problem.operands, cast(Options, problem.options)
    outputs = tuple([view for view in (operands[slots.Y], operands[slots.X_COPY]) if view])
    stage = stage._replace(stats=operands[slots.SAVED_MEAN : slots.X_COPY], outputs=outputs)
    if known := operands[slots.KNOWN_MEAN :]:
        _with_known_state(program, problem, stage._replace(formula=_KNOWN), form, known)
        return
    if options.frozen:
        output_pass_only(program, stage._replace(formula=_FROZEN, stats=stage.stats[:2]), form)
        return
    stage = stage._replace(formula=_CENTRED if options.centred else _UNCENTRED)
    program.add(stage, form, _deferred(problem, _varying(problem, slots.WEIGHT, slots.BIAS)))


def _with_known_state(
    program: Program, problem: Problem, stage: Stage, form: str, known: Sequence[View | None]
) -> None:
    """Only the output pass runs. Each channel of a group computes and stores the same stats."""
    require(form == LOOPED, _ONLY_LOOPED)
    deferred = _deferred(problem, _varying(problem, slots.WEIGHT, slots.BIAS))
    reduced = program.reduced_first(stage, form, deferred)
    inputs = (*stage.inputs, *map(Input, known))
    program.launch(stage._replace(reduced=reduced, inputs=inputs, state_inputs=2), LOOPED)


def output_pass_only(program: Program, stage: Stage, form: str) -> None:
    if form == COLUMNS and not any(stage.stats):
        stage = stage._replace(reduced=program.reduced_first(stage, form, ()))
    else:
        require(form == LOOPED, _ONLY_LOOPED)
    program.launch(stage, LOOPED)


def _backward(program: Program, problem: Problem, stage: Stage, form: str) -> None:
    operands, options = problem.operands, cast(Options, problem.options)
    outputs, sums = operands[slots.DX : slots.D_WEIGHT], operands[slots.D_WEIGHT : slots.D_BIAS + 1]
    channels = _varying(problem, slots.WEIGHT, slots.BIAS, slots.D_WEIGHT, slots.D_BIAS)
    others = tuple([not varies for varies in channels])
    parameters = stage._replace(reduced=others, formula=_PARAMETERS, stats=sums)
    stage = stage._replace(formula=_WEIGHTED, outputs=outputs)
    if known := operands[slots.KNOWN_MEAN :]:
        stage = stage._replace(stats=(None, None, *sums))
        _with_known_state(program, problem, stage._replace(formula=_KNOWN_SUMS), form, known)
    elif not any(outputs):
        program.add(parameters, form)
    elif options.frozen and not any(sums):
        output_pass_only(program, stage._replace(formula=_FROZEN_BACKWARD), form)
    elif not any(sums):
        program.add(stage, form, _deferred(problem, channels))
    elif others == stage.reduced:  # batch norm
        stage = stage._replace(formula=_ONE_WEIGHT, stats=(None, None, *sums))
        if form == SPLIT and all(outputs) and (options.activation, options.alpha) == ("relu", 1):
            _through_residual(program, stage)
        else:
            program.add(stage, form)
    elif channels == stage.reduced and form == PERSISTENT:  # layer norm, in one pass
        _with_column_sums(program, stage, parameters)
    elif form in (SPLIT, COLUMNS) and _deferred(problem, channels):  # group and instance norm
        _by_channel(program, stage, parameters, form, channels)
    else:
        program.add(stage, form)
        _add_cheapest(program, parameters)


def _through_residual(program: Program, stage: Stage) -> None:
    """The first pass stores the residual's gradient, which equals that of the activation's input.
    The second pass reads that one tensor, in place of the residual and the output's gradient."""
    dx, passed = stage.outputs
    planes, num_splits = program.partial(stage, passed)
    stage = program.with_stats_stored(stage)
    program.launch(combine_stage(stage, stage.reduced, planes, num_splits), LOOPED)
    inputs = list(stage.inputs)
    inputs[slots.BIAS] = inputs[slots.RESIDUAL] = Input(None)
    inputs[slots.GRAD] = Input(passed, 0.0, True)
    scalars = cast(Scalars, stage.scalars)._replace(
        ACTIVATION=None, RESIDUAL=False, FROM_OUTPUT=False
    )
    stage = stage._replace(scalars=scalars, inputs=tuple(inputs), outputs=(dx,))
    program.output_pass(stage, stage.reduced)


def _add_cheapest(program: Program, stage: Stage) -> None:
    """Adds the stage as one launch, or as a split if one launch would leave most SMs idle."""
    traits = traits_of(stage)
    tile = program.tile_for(stage, SPLIT)
    program.add(stage, SPLIT if tile.num_splits > 1 and traits.reduced > 1 else LOOPED)


def _with_column_sums(program: Program, stage: Stage, parameters: Stage) -> None:
    tile = program.tile_for(stage._replace(column_sums=parameters.stats), PERSISTENT)
    planes = [
        wanted and program.workspace(stage.shape, stage.reduced, tile.num_splits)
        for wanted in parameters.stats
    ]
    program.launch(stage._replace(column_sums=tuple(planes)), PERSISTENT, tile)
    _add_parameters(program, parameters, parameters.reduced, planes, tile.num_splits)


def _by_channel(
    program: Program, stage: Stage, parameters: Stage, form: str, channels: tuple[bool, ...]
) -> None:
    """One pass computes per-channel sums. The parameter gradients and group sums come from them."""
    dropped = program.reduced_first(stage, form, channels)
    planes, num_splits = program.partial(parameters._replace(reduced=dropped))
    _add_parameters(program, parameters, dropped, planes, num_splits)
    stage = program.with_stats_stored(stage)
    combined = combine_stage(stage._replace(inputs=()), dropped, planes, num_splits)
    weight = Input(over_splits(stage.inputs[slots.WEIGHT].view, dropped, num_splits, False), 1.0)
    inputs = (*combined.inputs, weight)
    program.launch(
        combined._replace(formula=_WEIGHTED_PARTIALS, inputs=inputs, state_inputs=0), LOOPED
    )
    program.output_pass(stage, dropped)


def _add_parameters(
    program: Program,
    stage: Stage,
    dropped: tuple[bool, ...],
    planes: Sequence[View | None],
    num_splits: int,
) -> None:
    pairs = [pair for pair in zip(planes, stage.stats, strict=True) if pair[0] and pair[1]]
    formula = stage.formula._replace(sums=len(pairs))
    stage = stage._replace(formula=formula, inputs=(), stats=tuple([total for _, total in pairs]))
    program.launch(
        combine_stage(stage, dropped, [plane for plane, _ in pairs if plane], num_splits), LOOPED
    )
