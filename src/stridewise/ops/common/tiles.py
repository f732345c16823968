"""Reads the tiles that a family's kernels may be compiled with.

A family's `configs.json` has a table for each name in `TABLE_SEARCH_ORDER`. A table maps a key to
a list of rows, and a row has the fields of one tile, with its `cost` if it was timed.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar, cast

from stridewise.device.arch import TABLE_SEARCH_ORDER, Arch
from stridewise.device.profile import Table
from stridewise.ops.common.costs import Cost

_Tile = TypeVar("_Tile")

ANY = "any"  # in a key, in place of a precision


@dataclass(frozen=True, eq=False)
class Tiles(Generic[_Tile]):
    """One kernel's tiles. Hashed by identity, so that caches can key on it cheaply."""

    entries: tuple[tuple[_Tile, Cost], ...]

    def __iter__(self) -> Iterator[tuple[_Tile, Cost]]:
        return iter(self.entries)


@functools.cache
def tables_of(family: str) -> dict[str, Table]:
    return dict(json.loads((Path(__file__).parents[1] / family / "configs.json").read_bytes()))


def search_order(family: str, arch: Arch) -> list[Table]:
    shared = [tables_of(family).get(name, {}) for name in TABLE_SEARCH_ORDER[arch.generation]]
    return [arch.profile.tiles.get(family, {}), *shared]


def load_tiles(
    family: str, arch: Arch, key: str, make: Callable[..., _Tile], estimate: Callable[[_Tile], Cost]
) -> Tiles[_Tile]:
    """The tiles of the first table that has the key. `estimate` prices those with no cost."""
    entries = []
    for row in next((table[key] for table in search_order(family, arch) if key in table), []):
        tile = make(**{name: value for name, value in row.items() if name != "cost"})
        cost = Cost(**cast("dict[str, float]", row["cost"])) if "cost" in row else estimate(tile)
        entries.append((tile, cost))
    return Tiles(tuple(entries))
