"""The private names of Dynamo and Inductor, all in one place."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import config
from torch._inductor.choices import InductorChoices
from torch._inductor.codegen.triton import FixedTritonConfig
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from stridewise.compiler import reductions
from stridewise.compiler.reductions import Reduction
from stridewise.functional._eligibility import choice_for
from stridewise.runtime import handle, identity
from stridewise.runtime.arch import Arch
from stridewise.runtime.notices import warn_once

KNOWN_VERSIONS = ("2.11", "2.12", "2.13", "2.14")  # of the hooks that `_Choices` overrides

_torch: Any = torch
_OPS = {"welford_reduce": "var", "welford_combine": "var", "argmax": "max", "argmin": "max"}


def is_plain(value: Any) -> bool:
    """Whether it stands for an ordinary tensor, whose sizes do not depend on data."""
    if type(value) is not FakeTensor or value.layout != torch.strided:
        return False
    return None not in hints([*value.shape, *value.stride()])


def is_plain_or_number(value: Any) -> bool:
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return value.node.hint is not None
    return is_plain(value)


def hints(sizes: Iterable[Any]) -> tuple[int, ...]:
    """Their values in the call that is being compiled. Asking adds no guard."""
    return tuple([n if isinstance(n, int) else n.node.hint for n in sizes])


def same_sizes(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """In every call that the graph will serve."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in pairs)


def shares_memory(first: Any, second: Any) -> bool:
    return type(second) is FakeTensor and bool(_torch._C._is_alias_of(first, second))


def on_fakes(function: Callable[..., Any], *arguments: Any) -> Any:
    fake = next(t for t in arguments if isinstance(t, FakeTensor))
    with fake.fake_mode:
        return function(*arguments)


def call_of(node: Node) -> tuple[Any, dict[str, Any]]:
    """The operator that a node of Inductor's graph calls, and all its arguments in their order."""
    target: Any = node.target
    wrappers, positional, named = _torch.ops.higher_order, node.args, dict[str, Any](node.kwargs)
    if target in (wrappers.auto_functionalized, wrappers.auto_functionalized_v2):
        target, positional = node.args[0], ()
    names = [a.name for a in getattr(getattr(target, "_schema", None), "arguments", ())]
    for name in names:  # one that is written to
        if (index := named.get(f"_{name}_base_index")) is not None:
            named[name] = named["_all_bases"][index]
    named |= dict(zip(names, positional, strict=False))
    return target, {name: named.get(name) for name in names}


def keep_strides(node: Node) -> None:
    """Has Inductor give a new or changed call of our operators the strides that it has now."""
    node.meta["eager_input_vals"] = torch.fx.map_arg(
        (node.args, node.kwargs), lambda operand: operand.meta["val"]
    )


@contextlib.contextmanager
def on_real_tensors() -> Iterator[None]:
    with unset_fake_temporarily():
        yield


def mentions(graph: Graph, *words: str) -> bool:
    targets = {node.target for node in graph.nodes if node.op == "call_function"}
    names = [f"{getattr(t, '__module__', '')}.{getattr(t, '__name__', '')}" for t in targets]
    return any(word in name for word in words for name in names)


def is_transformed(graph: Graph) -> bool:
    """By `torch.func` or forward-mode differentiation, for which our steps have no rules."""
    active = _torch._C._are_functorch_transforms_active()
    return bool(active) or mentions(graph, "_functorch", "dual")


def settings_of(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """Raises Inductor's own error for one that it does not know."""
    return dict(_torch._TorchCompileInductorWrapper(mode, options, None).config)


def reset() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


def compile_with_our_reductions(
    module: GraphModule,
    inputs: Sequence[Any],
    settings: dict[str, Any],
    rewrite: Callable[[GraphModule], object],
) -> Callable[..., Any]:
    """`rewrite` gets the graph of each pass just before Inductor does."""

    def inner(graph: GraphModule, *arguments: Any, **more: Any) -> Any:
        rewrite(graph)
        with our_reductions():  # again, since a backward pass is compiled later
            return compile_fx_inner(graph, *arguments, **more)

    with our_reductions():
        return compile_fx(module, inputs, inner, settings)  # type: ignore[return-value]


@contextlib.contextmanager
def our_reductions() -> Iterator[None]:
    """In this thread. What is compiled meanwhile gets keys of its own in Inductor's caches."""
    ours = choice_for("reduce").backend in ("auto", "triton")
    if ours and ".".join(torch.__version__.split(".")[:2]) not in KNOWN_VERSIONS:
        warn_once(
            f"torch {torch.__version__} is new to us: Inductor keeps its own reduction configs"
        )
        ours = False
    if not ours or type(V.choices) is not InductorChoices:  # ours already, or another package's
        yield
        return
    version = identity.source_digest(("stridewise.compiler", "stridewise.ops.reduce"), "")
    tag = f"{torch.compiler.config.cache_key_tag}stridewise {version}"
    with V.set_choices_handler(_Choices()), _torch.compiler.config.patch(cache_key_tag=tag):
        yield


def _arch(device: torch.device) -> Arch | None:
    """None also if the program wants Inductor to time its configs."""
    if config.max_autotune or config.coordinate_descent_tuning or config.triton.multi_kernel:
        return None
    return handle.arch_of(device.index or 0) if device.type == "cuda" else None


def _hint(size: Any) -> int:
    """0 if it depends on data."""
    found = sympy.sympify(size).subs(V.graph.sizevars.shape_env.backed_var_to_val)
    return int(found) if found.is_number else 0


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
    if not kept or summed < 2:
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


class _Choices(InductorChoices):
    def reduction_split_factor(
        self, device: torch.device, summed: int, kept: int, inner_reduction: bool
    ) -> int:  # type: ignore[override]
        if not (arch := _arch(device)) or kept < 1 or summed < 2:
            return super().reduction_split_factor(device, summed, kept, inner_reduction)
        return reductions.parts(Reduction(kept, summed, inner_reduction), arch)

    def triton_kernel_kwargs(
        self, kernel_cls: Any, features: Any, groups: Any, kernel_kwargs: dict[str, Any]
    ) -> dict[str, Any]:  # type: ignore[override]
        arch = _arch(V.graph.get_current_device_or_throw())
        persists = "override_persistent_reduction"
        special = (
            kernel_kwargs.get(persists)
            or kernel_kwargs.get("mix_order_reduction")
            or config.triton.cooperative_reductions
            or features.contains_op("scan")
            or set(groups[0]) != {"x", "r0_"}
        )
        if not arch or special or not features.is_reduction():
            return kernel_kwargs
        if not (reduction := _reduction_of(features)):
            return kernel_kwargs
        fixed = sympy.sympify(features.reduction_numel).is_number
        may_persist = (
            fixed and config.triton.persistent_reductions and persists not in kernel_kwargs
        )
        persistent, found = reductions.config(reduction, arch, may_persist)
        return kernel_kwargs | {persists: persistent, "fixed_config": _Config(found)}
