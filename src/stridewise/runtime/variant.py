"""Splits a launch into what is compiled (a `Variant`) and what is passed at run time."""

from __future__ import annotations

from typing import Any, NamedTuple

from stridewise.runtime.recipe import Const, Int, Launch, TensorMap
from stridewise.runtime.view import ITEM_BYTES, VECTOR_BYTES, View

Path = tuple[int, ...]  # an argument's position, then its position within each tuple


class Variant(NamedTuple):
    """One compiled form of a kernel. Hashable and picklable."""

    kernel: str
    names: tuple[str, ...]
    types: tuple[Any, ...]  # Triton's type names, nested as the arguments are
    constants: tuple[tuple[Path, Any], ...]
    hints: tuple[tuple[Path, str, int], ...]
    options: tuple[tuple[str, int], ...]


class Lowered(NamedTuple):
    variant: Variant
    grid: int
    values: list[tuple[str, Any]]  # (type, number or View or TensorMap), flattened


def lower(launch: Launch, platform: str) -> Lowered:
    constants: list[tuple[Path, Any]] = []
    hints: list[tuple[Path, str, int]] = []
    values: list[tuple[str, Any]] = []

    def visit(items: Any, names: Any, parent: Path) -> list[Any]:
        types: list[Any] = []
        for index, item in enumerate(items):
            kind = type(item)
            if item is None or kind is Const or (names and names[index].isupper()):
                constants.append(((*parent, index), item.value if kind is Const else item))
                types.append("constexpr")
                continue
            if kind is int:
                name = "i32" if -(1 << 31) <= item < 1 << 31 else "i64"
            elif kind is Int:
                item, name, multiple = item
                if multiple > 1:
                    hints.append(((*parent, index), "tt.divisibility", multiple))
            elif kind is float:
                name = "fp32"
            elif kind is View:
                name = "*" + item.dtype
                if item.aligned:
                    hints.append(((*parent, index), "tt.divisibility", VECTOR_BYTES))
                if platform == "hip" and item.span * item.item_bytes < 1 << 31:
                    hints.append(((*parent, index), "tt.pointer_range", 32))  # buffer loads
            elif kind is TensorMap:
                name = _descriptor_type(item)
            else:
                inner = visit(item, getattr(kind, "_fields", None), (*parent, index))
                types.append(tuple.__new__(kind, inner))
                continue
            types.append(name)
            values.append((name, item))
        return types

    names = tuple(launch.arguments)
    types = tuple(visit(launch.arguments.values(), names, ()))
    options = tuple(launch.options.items())
    variant = Variant(launch.kernel, names, types, tuple(constants), tuple(hints), options)
    return Lowered(variant, launch.grid, values)


def nest(variant: Variant, values: list[Any], constant: Any = lambda value: value) -> list[Any]:
    """Put flattened run-time values, and the constants, back into the kernel's argument list."""
    constants, remaining = dict(variant.constants), iter(values)

    def visit(kind: Any, path: Path) -> Any:
        if isinstance(kind, tuple):
            return tuple.__new__(type(kind), [visit(k, (*path, i)) for i, k in enumerate(kind)])
        return constant(constants[path]) if kind == "constexpr" else next(remaining)

    return list(visit(variant.types, ()))


def _descriptor_type(tensor_map: TensorMap) -> str:
    rank, bits = len(tensor_map.sizes), 8 * ITEM_BYTES[tensor_map.dtype]
    block = [1] * (rank - 2) + [tensor_map.rows, tensor_map.columns]
    layout = f"NVMMASharedLayout({tensor_map.swizzle_bytes}, {bits}, {rank})"
    return f"tensordesc<{tensor_map.dtype}{block},{layout}>"
