"""A command's problem, as JSON and in words."""

from __future__ import annotations

from typing import Any

from stridewise.tools.cases import ConvCase
from stridewise.tools.matrix_cases import GemmCase
from stridewise.tools.miopen.activations import ActivatedBatchNorm
from stridewise.tools.miopen.commands import Command


def in_pytorchs_terms(command: Command) -> dict[str, Any]:
    case, layout, passes, dtype = command
    found: dict[str, Any]
    if isinstance(case, ConvCase):
        found = {"op": "conv", **dict(zip(case._fields[2:], case[2:], strict=True))}
    elif isinstance(case, GemmCase):
        found = {"op": "gemm", **dict(zip(case._fields[1:], case[1:], strict=True))}
    else:
        found = {"op": case.op, "input": case.input}
        if isinstance(case, ActivatedBatchNorm):
            found["activation"] = str(case.setting)
        elif case.setting or case.family == "reduce":
            found["dim" if case.family == "reduce" else "groups"] = case.setting
        if case.family == "norm":
            found["affine"] = case.parameters != "none"
    return found | {"dtype": dtype, "layout": layout, "passes": passes}


def summary(command: Command) -> str:
    """In a line, with no setting that does nothing."""
    terms = in_pytorchs_terms(command)
    words = [terms.pop(key) for key in ("op", "dtype", "layout")] + ["+".join(terms.pop("passes"))]
    for key, value in terms.items():
        values = value if isinstance(value, tuple) else (value,)
        plain = 0 if "padding" in key or key in ("transposed", "affine") else 1
        if key in ("input", "weight", "dim") or set(values) != {plain}:
            words.append(key if value is True else f"{key} {'x'.join(map(str, values))}")
    return " ".join(words)
