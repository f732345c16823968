"""The classes of call that a vendor's library gets wrong, or cannot run. `auto` takes them all.

Each row of `vendor_faults.json` has the traits that a call must have: a list of values, a
minimum, or a prefix.
"""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import TypedDict

Trait = str | int | bool
_Condition = list[Trait] | dict[str, Trait]


class _Row(TypedDict):
    family: str
    when: dict[str, _Condition]


@functools.cache
def _table() -> list[_Row]:
    rows: list[_Row] = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    return rows


def _holds(condition: _Condition, trait: Trait) -> bool:
    if isinstance(condition, list):
        return trait in condition
    if "min" in condition:
        return int(trait) >= int(condition["min"])
    return str(trait).startswith(str(condition["prefix"]))


def any_applies(family: str, **traits: Trait) -> bool:
    """Whether a call with these traits meets a fault. A trait that is not given may have any value,
    so a few traits are enough to rule the faults out."""
    return any(
        all(_holds(row["when"][name], traits[name]) for name in row["when"] if name in traits)
        for row in _table()
        if row["family"] == family
    )
