"""Gives Inductor our splits and configs for its reductions. These hooks are private to it.

A choice is made for the sizes being compiled, and then serves every size of a dynamic graph. That
is safe because Inductor masks whatever a block or a split does not provably divide, and because
only a reduction of constant length is made persistent.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch._inductor import config
from torch._inductor.choices import InductorChoices
from torch._inductor.codegen.triton import FixedTritonConfig
from torch._inductor.virtualized import V

from stridewise.compiler import failures, reductions
from stridewise.compiler.reductions import Reduction
from stridewise.device.arch import Arch
from stridewise.runtime import handle

_OPS = {"welford_reduce": "var", "welford_combine": "var", "argmax": "max", "argmin": "max"}
_PERSISTS = "override_persistent_reduction"
# A kernel with any other argument is of a special kind, and may need blocks of a certain size.
_ORDINARY = {"features", "tiling_scores", _PERSISTS}
# So may one of which newer versions of Inductor report these.
_DEMANDS = ("strict_reduction_rblock", "get_grid_split")


def arch_of(device: torch.device) -> Arch | None:
    return handle.arch_of(device.index or 0) if device.type == "cuda" else None


def _is_timed() -> bool:
    """Whether the program wants Inductor to time its configs."""
    return bool(
        config.max_autotune or config.coordinate_descent_tuning or config.triton.multi_kernel
    )


def _hint(size: Any) -> int:
    """An int or a sympy expression at the sizes being compiled, or 0 if it depends on data."""
    found = sympy.sympify(size)
    if not found.is_number:
        sizes: Any = V.graph.sizevars
        name = "backed_var_to_val" if hasattr(sizes, "backed_var_to_val") else "var_to_val"
        found = sizes.remove_precomputed_replacements(found).subs(getattr(sizes, name))
    return int(found) if found.is_Integer else 0


def _sums_neighbours(body: Any, index: Any) -> bool | None:
    """Or else False if a load's neighbours in memory are kept, and None if it has none."""
    kept, summed = body.vars
    for inner, along in ((True, summed), (False, kept)):
        if 1 in V.graph.sizevars.stride_hints(index, along, [*kept, *summed]):
            return inner
    return None


def _reduction_of(features: Any) -> Reduction | None:
    kept, summed = _hint(features.numel), _hint(features.reduction_numel)
    nodes = list(features.scheduler_nodes())
    if kept < 1 or summed < 2:
        return None

    def full(accesses: Iterable[Any]) -> set[str]:
        return {a.name for a in accesses if _hint(V.graph.get_numel(a.name)) >= kept * summed}

    written = full(access for node in nodes for access in node.read_writes.writes)
    read = full(access for node in nodes for access in node.read_writes.reads) - written
    reducing = [node for node in nodes if node.is_reduction()]
    inner = {
        _sums_neighbours(node._body, index)
        for node in reducing
        for name in full(node.read_writes.reads)
        for index in node._body.get_all_read_expr(name)
    }
    if not read or len(inner) != 1 or None in inner:
        return None
    kinds = {node.node.get_reduction_type() for node in reducing}
    op = next((_OPS[k] for k in _OPS if k in kinds), "softmax" if written else "sum")
    narrow = min(V.graph.get_dtype(name).itemsize for name in read) <= 2
    return Reduction(kept, summed, True in inner, op, "fp16" if narrow else "fp32", len(read))


class _Config(FixedTritonConfig):
    def __getitem__(self, key: str) -> int:
        """Told that XBLOCK is 1, Inductor drops that dimension, and then fails on some kernels.
        Otherwise it only asks to leave out masks, for which a multiple of the block is safe."""
        return max(self.config[key], 2) if key == "XBLOCK" else self.config[key]


def _split(device: torch.device, summed: Any, kept: Any, inner_reduction: bool) -> int | None:
    arch, reduction = arch_of(device), Reduction(_hint(kept), _hint(summed), inner_reduction)
    if not arch or _is_timed() or reduction.kept < 1 or reduction.reduced < 2:
        return None
    return reductions.num_splits(reduction, arch)


def _is_special(features: Any, groups: Any, kernel_kwargs: dict[str, Any]) -> bool:
    return bool(
        kernel_kwargs.keys() - _ORDINARY
        or kernel_kwargs.get(_PERSISTS)
        or set(groups[0]) != {"x", "r0_"}
        or features.contains_op("scan")
        or any(getattr(features, name)() for name in _DEMANDS if hasattr(features, name))
        or config.triton.cooperative_reductions
        or config.triton.force_cooperative_reductions
        or config.triton.use_block_ptr
        or config.triton.use_tensor_descriptor
    )


def _with_config(
    kernel_cls: Any, features: Any, groups: Any, kernel_kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    arch = arch_of(V.graph.get_current_device_or_throw())
    if not arch or _is_timed() or not features.is_reduction():
        return None
    if _is_special(features, groups, kernel_kwargs) or not (reduction := _reduction_of(features)):
        return None
    fixed = sympy.sympify(features.reduction_numel).is_number
    may_persist = fixed and config.triton.persistent_reductions and _PERSISTS not in kernel_kwargs
    persistent, found = reductions.config(reduction, arch, may_persist)
    return kernel_kwargs | {_PERSISTS: persistent, "fixed_config": _Config(found)}


class Choices(InductorChoices):
    """Each hook takes any arguments, so that a new signature only costs our choice."""

    def reduction_split_factor(self, *arguments: Any, **named: Any) -> int:  # type: ignore[override]
        ours = failures.or_none("reduction configs", lambda: _split(*arguments, **named))
        return ours or super().reduction_split_factor(*arguments, **named)

    def triton_kernel_kwargs(self, *arguments: Any, **named: Any) -> dict[str, Any]:
        ours = failures.or_none("reduction configs", lambda: _with_config(*arguments, **named))
        return ours or super().triton_kernel_kwargs(*arguments, **named)
