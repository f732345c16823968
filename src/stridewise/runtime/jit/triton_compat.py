"""What differs in compiling between the versions of Triton that we support."""

import inspect
from typing import Any

import triton
from triton.compiler import code_generator
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.language import core

from stridewise.runtime.jit.variant import Path


def _first_of(owner: Any, *names: str) -> Any:
    return next(getattr(owner, name) for name in names if hasattr(owner, name))


# The newest name comes first, since an old one may stay only to raise an error.
barrier = _first_of(gl, "barrier", "thread_barrier")
reinterpret = _first_of(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")
tma_load = _first_of(tma, "async_load", "async_copy_global_to_shared")
tma_store = _first_of(tma, "async_store", "async_copy_shared_to_global")


@builtin
def _kernel_warps(_semantic: Any = None) -> Any:
    """Stands in for `gl.num_warps`. It is right only in the default partition, its one caller."""
    return gl.constexpr(_semantic.builder.options.num_warps)


@gluon.jit
def _first_worker(FIRST: gl.constexpr, first: "Any", LAST: gl.constexpr, last: "Any") -> None:
    FIRST(*first)


@gluon.jit
def _last_worker(FIRST: gl.constexpr, first: "Any", LAST: gl.constexpr, last: "Any") -> None:
    LAST(*last)


@builtin
def _specialize_by_position(
    partitions: Any, warps: Any, registers: Any, _semantic: Any = None, _generator: Any = None
) -> Any:
    """Triton 3.5 gives the same arguments to every worker. There are one or two."""
    (default, default_arguments), *workers = partitions
    (first, first_arguments), (last, last_arguments) = workers[0], workers[-1]
    both = [gl.constexpr(first), first_arguments, gl.constexpr(last), last_arguments]
    return gl.warp_specialize(
        default_arguments,
        default,
        first_arguments if len(workers) == 1 else gl.tuple(both),
        [first] if len(workers) == 1 else [_first_worker, _last_worker],
        warps,
        registers,
        _semantic=_semantic,
        _generator=_generator,
    )


num_warps = getattr(gl, "num_warps", _kernel_warps)
warp_specialize = (
    _specialize_by_position
    if "default_partition" in inspect.signature(gl.warp_specialize).parameters
    else gl.warp_specialize
)


class _ConstantType(str):
    """The type "constexpr" in a signature, which knows its value."""

    value: object

    def __repr__(self) -> str:
        return "known constexpr"  # keeps binaries compiled without the repair out of cache hits


def _parse_type(name: Any, constant: Any) -> Any:
    if type(name) is _ConstantType:
        return core.constexpr_type(name.value)
    if isinstance(name, tuple):
        items = [_parse_type(item, constant) for item in name]
        return core.tuple_type(items, getattr(name, "_fields", None))
    return _tritons_parse_type(name, constant)


# Triton 3.5 gives all the constants in a tuple the type of one, and in a loop or a branch it
# rebuilds a tuple from its type. The repair changes how our own signatures are read, and no
# others. A bug offers no feature to test for, so here the version decides.
_MISTYPES_CONSTANTS = triton.__version__.startswith("3.5.")
_tritons_parse_type = code_generator.str_to_ty
if _MISTYPES_CONSTANTS:
    code_generator.str_to_ty = _parse_type


def _retyped(value: Any) -> Any:
    if isinstance(value, core.tuple):
        value.type = core.tuple_type([_retyped(v).type for v in value.values], value.type.fields)
    return value


def _deserialize(self: Any, function: Any) -> Any:
    arguments = _tritons_deserialize(self, function)
    for argument in arguments:
        _retyped(argument)
    return arguments


# Triton 3.5 and 3.6 fill in a nested tuple's constants after they have typed the tuple around it,
# so that in a loop those constants read as None. Retyping changes nothing where the type is right.
_tritons_deserialize = code_generator.ASTFunction.deserialize
if triton.__version__.startswith(("3.5.", "3.6.")):
    code_generator.ASTFunction.deserialize = _deserialize


def with_constant_types(types: Any, constants: dict[Path, object], path: Path = ()) -> Any:
    """The types of a signature, in a form from which every version reads each constant's value."""
    if not _MISTYPES_CONSTANTS:
        return types
    if isinstance(types, tuple):
        items = [with_constant_types(t, constants, (*path, i)) for i, t in enumerate(types)]
        return tuple.__new__(type(types), items)
    if path not in constants:
        return types
    known = _ConstantType(types)
    known.value = constants[path]
    return known
