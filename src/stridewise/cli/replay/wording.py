"""A command's problem, as JSON and in words."""

from __future__ import annotations

from stridewise.cli.replay.commands import Command
from stridewise.ops.norm.cases import NormCase

# These fields of a case describe the benchmark, and not the problem.
_TRAITS = ("family", "name", "layouts", "passes", "own_dtype")
_MAX_LISTED = 8  # of the lengths of sequences


def in_pytorchs_terms(command: Command) -> dict[str, object]:
    case, layout, passes, dtype = command
    found: dict[str, object]
    fields = {key: value for key, value in case._asdict().items() if key not in _TRAITS}
    if isinstance(case, NormCase):
        found = {"op": case.op, "input": case.input}
        if case.activation:
            found["activation"] = str(case.activation)
        elif case.groups:
            found["groups"] = case.groups
        found["affine"] = case.parameters != "none"
    else:
        found = {"op": case.family, **fields}
    return found | {"dtype": dtype, "layout": layout, "passes": passes}


def summary(command: Command) -> str:
    """In a line, with no setting that does nothing."""
    terms = in_pytorchs_terms(command)
    words = [str(terms.pop(key)) for key in ("op", "dtype", "layout")] + ["+".join(command.passes)]
    del terms["passes"]
    for key, value in terms.items():
        values = value if isinstance(value, tuple) else (value,)
        plain = (
            0
            if "pad" in key or key in ("transposed", "affine", "bidirectional", "bias", "blank")
            else 1
        )
        if len(values) > _MAX_LISTED:
            words.append(f"{key} {max(values)} to {min(values)}")
        elif key in ("input", "weight", "dim", "size") or set(values) - {plain}:
            words.append(key if value is True else f"{key} {'x'.join(map(str, values))}")
    return " ".join(words)
