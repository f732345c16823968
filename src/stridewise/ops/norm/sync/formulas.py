"""Each pass as a stage of the reduction engine. The slots are those of any norm, and these."""

from __future__ import annotations

from stridewise.ops.norm import arguments as slots
from stridewise.ops.norm.formulas import first_stage, formula, output_pass_only
from stridewise.ops.reduce.engine.problem import Problem
from stridewise.ops.reduce.engine.program import Program
from stridewise.ops.reduce.engine.stage import Input

# The results of SUMS, with the norm's D_WEIGHT and D_BIAS; and that of COUNT.
SUM_DY, SUM_DY_XMU, OWN_COUNT = slots.Y, slots.Y + 1, slots.Y
# Further inputs of GRADIENT: those sums and the count, over all ranks.
ALL_DY, ALL_DY_XMU, ALL_COUNT = range(slots.SLOTS, slots.SLOTS + 3)

# COUNT adds the ranks' counts, which are on the device, for GRADIENT.
STATS, OUTPUT, SUMS, COUNT, GRADIENT = (
    f"sync_{name}" for name in ("stats", "output", "sums", "count", "gradient")
)


def arrange(program: Program, problem: Problem, form: str) -> None:
    operands, stage = problem.operands, first_stage(problem)
    grad = Input(operands[slots.GRAD], 0.0, True)
    if problem.op == STATS:
        stats = operands[slots.SAVED_MEAN : slots.SAVED_RSTD + 1]
        program.add(
            stage._replace(formula=stage.formula._replace(output=None, carried=0), stats=stats),
            form,
        )
    elif problem.op == OUTPUT:
        normalise = formula(None, None, "stored_statistics", "output")
        output_pass_only(
            program, stage._replace(formula=normalise, outputs=(operands[slots.Y],)), form
        )
    elif problem.op == SUMS:
        sums = formula("sum", "rank_terms", "rank_sums", None, sums=2, reads=7)
        stats = operands[SUM_DY : slots.D_BIAS + 1]
        program.add(stage._replace(formula=sums, inputs=(*stage.inputs, grad), stats=stats), form)
    elif problem.op == COUNT:
        total = formula("sum", "terms", None, None)
        program.add(stage._replace(formula=total, stats=(operands[OWN_COUNT],)), form)
    else:
        inputs = (*stage.inputs, grad, *map(Input, operands[ALL_DY:]))
        stage = stage._replace(formula=formula(None, None, None, "synchronised_gradient"))
        output_pass_only(
            program, stage._replace(inputs=inputs, outputs=(operands[slots.DX],)), form
        )
