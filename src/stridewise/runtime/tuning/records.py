"""Tuning records, one file each. `docs/backends.md` describes the format."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from stridewise.core.notices import warn_once
from stridewise.runtime import cache_files

FORMAT = 1


class Key(NamedTuple):
    arch: str  # with the count of SMs, as in "sm_90/132"
    family: str
    problem: object  # this and the config are as `identity.plain` gives them
    source: str  # a digest of the family's kernels
    compiler: str


class Record(NamedTuple):
    key: Key
    summary: str  # the problem in words
    solver: str
    config: object  # only ever compared with the solver's own candidates
    microseconds: float
    vendor_microseconds: float | None

    def to_json(self) -> dict[str, object]:
        fields = self._asdict()
        return {"format": FORMAT, **fields.pop("key")._asdict(), **fields}


_TEXTS = ("arch", "family", "source", "compiler", "summary", "solver")
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can hold a lone one, but printing fails


def parse(value: object) -> Record:
    """Raises `ValueError` with what is wrong."""
    if not isinstance(value, dict) or type(value.get("format")) is not int:
        raise ValueError("it is not a tuning record")
    if value["format"] != FORMAT:
        raise ValueError(f"it has format {value['format']}, and this version reads format {FORMAT}")
    kinds = dict.fromkeys(_TEXTS, str) | {"problem": dict, "config": dict}
    for name, kind in kinds.items():
        if not isinstance(value.get(name), kind):
            raise ValueError(f"its {name} is missing or invalid")
        if kind is str and _SURROGATE.search(value[name]):
            raise ValueError(f"its {name} is not valid Unicode")
    ours, theirs = value.get("microseconds", 0), value.get("vendor_microseconds")
    for time in (ours,) if theirs is None else (ours, theirs):
        if type(time) not in (int, float) or not 0 < time < sys.float_info.max:
            raise ValueError("a time in it is not a positive number")
    key = Key._make(value[name] for name in Key._fields)
    return Record(key, value["summary"], value["solver"], value["config"], ours, theirs)  # type: ignore[arg-type]


def tuned_families() -> frozenset[str]:
    """Those with a stored record. Each `enable` asks, so records are read again only if there are
    new ones."""
    store = Store()
    return _families_in(store.folder, frozenset(store.names))


@functools.lru_cache(1)
def _families_in(folder: Path, names: frozenset[str]) -> frozenset[str]:
    """`names` only keys the cache, so that the folder is read again when its files change."""
    return frozenset(Store(folder).families)


class Store:
    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or cache_files.cache_folder() / "tuning"
        # Listed once, so that planning a new size does not wait for the disk.
        self.names = {path.name for path in cache_files.json_files(self.folder)}
        self._own: dict[str, Record] = {}  # this process's records, even if writing them failed

    @functools.cached_property
    def families(self) -> set[str]:
        """Those that have a record."""
        return {record.key.family for record in self.records()} if self.names else set()

    def path_of(self, key: Key) -> Path:
        return self.folder / f"{cache_files.digest(key)}.json"

    def get(self, key: Key, fresh: bool = False) -> Record | None:
        """With `fresh`, also a record that another process has written since this one started."""
        path = self.path_of(key)
        if path.name in self._own:
            return self._own[path.name]
        return self._read(path) if fresh or path.name in self.names else None

    def put(self, record: Record) -> None:
        path = self.path_of(record.key)
        self._own[path.name] = record
        self.families.add(record.key.family)
        self.names.add(path.name)
        cache_files.write_or_warn(path, record.to_json())

    def records(self) -> Iterator[Record]:
        return filter(None, map(self._read, cache_files.json_files(self.folder)))

    def _read(self, path: Path) -> Record | None:
        try:
            record = parse(cache_files.read(path))
            if self.path_of(record.key) != path:
                raise ValueError("its name does not match its contents")
        except FileNotFoundError:
            return None
        except ValueError as error:
            self.distrust(path, str(error))
            return None
        return record

    def distrust(self, path: Path, why: str) -> None:
        warn_once(f"skipping the tuning record {path} and any like it: {why}", "bad record")
