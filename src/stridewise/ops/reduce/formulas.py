"""Each reduction as a stage of the engine."""

from __future__ import annotations

from math import inf
from typing import NamedTuple, cast

from stridewise.ops.reduce.arguments import OTHER, VALUE, Options, Scalars, X, Y
from stridewise.ops.reduce.engine.problem import Problem
from stridewise.ops.reduce.engine.program import Program
from stridewise.ops.reduce.engine.stage import Formula, Input, Stage

_FUNCTIONS = "stridewise.ops.reduce.formulas_kernel"


class Rule(NamedTuple):
    kind: str
    before: str = ""
    after: str = ""
    fill: float = 0.0  # the identity of the reduction


# Ops whose output has the input's shape, with the number of stats that their output pass reads.
ELEMENTWISE_OUTPUT = {
    "softmax": 2,
    "log_softmax": 2,
    "softmax_backward": 1,
    "log_softmax_backward": 1,
}

RULES = {
    "sum": Rule("sum"),
    "mean": Rule("sum", after="divide"),
    "amax": Rule("max", fill=-inf),
    "amin": Rule("max", "negate", "negate", inf),
    "max": Rule("argmax", fill=-inf),
    "min": Rule("argmax", "negate", "negate", inf),
    "var": Rule("moments", after="var"),
    "std": Rule("moments", after="std"),
    "logsumexp": Rule("logsumexp", after="log", fill=-inf),
    "softmax": Rule("logsumexp", after="softmax", fill=-inf),
    "log_softmax": Rule("logsumexp", after="log_softmax", fill=-inf),
    "softmax_backward": Rule("sum", "product"),
    "log_softmax_backward": Rule("sum"),
}
VECTOR_NORMS = {
    0.0: Rule("sum", "nonzero"),
    1.0: Rule("sum", "abs"),
    2.0: Rule("sum", "square", "sqrt"),
    inf: Rule("max", "abs"),
    -inf: Rule("max", "negated abs", "negate", inf),
}


def arrange(program: Program, problem: Problem, form: str) -> None:
    program.add(stage_of(problem), form)


def stage_of(problem: Problem) -> Stage:
    op, operands, (order, correction) = problem.op, problem.operands, cast(Options, problem.options)
    rule = RULES.get(op) or VECTOR_NORMS.get(order, Rule("sum", "power", "root"))
    formula = Formula(rule.kind, f"{_FUNCTIONS}:terms", f"{_FUNCTIONS}:finish")
    scalars = Scalars(order, problem.count - correction, rule.before, rule.after)
    inputs = tuple([Input(operands[slot], rule.fill, True) for slot in (X, Y) if operands[slot]])
    stage = Stage(problem.x.shape, problem.reduced, formula, scalars, inputs)
    if op in ELEMENTWISE_OUTPUT:
        reads, carried = 2 if rule.before == "product" else 1, ELEMENTWISE_OUTPUT[op]
        formula = formula._replace(output=f"{_FUNCTIONS}:{op}", reads=reads, carried=carried)
        return stage._replace(formula=formula, outputs=(operands[VALUE],))
    return stage._replace(stats=(operands[VALUE], operands[OTHER]))
