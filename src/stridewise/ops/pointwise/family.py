"""The family of elementwise ops."""

from __future__ import annotations

from stridewise.core.family import Family
from stridewise.ops.pointwise import reference, solver
from stridewise.ops.pointwise.problem import describe

family = Family(
    name="pointwise",
    packages=("pointwise", "common"),
    solvers={"strided": solver},
    describe=describe,
    proxies=reference.proxies,
    make_trial=reference.make_trial,
    vendor_call=reference.vendor_call,
)
