"""The list of families, and the process's choice of backend for each."""

import importlib
from typing import Any

from stridewise.core.family import Family
from stridewise.ops.attention import vendors as attention
from stridewise.ops.conv import vendors as conv
from stridewise.ops.gemm import vendors as gemm
from stridewise.runtime.dispatch.selection import Selection

selection = Selection(
    {
        "conv": conv.LIBRARIES,
        "gemm": gemm.LIBRARIES,
        "attention": attention.LIBRARIES,
        "norm": {},
        "reduce": {},
        "layout": {},
    }
)


def family_named(name: str) -> Family[Any]:
    return importlib.import_module(f"stridewise.ops.{name}.family").family  # type: ignore[no-any-return]
