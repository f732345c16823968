"""The Python state that a `forward` can read: what its recording depends on, and may change.

Starting from the module, its arguments and the globals of the code that runs, this follows every
item of a container, and those attributes of an object that the code names. Each value gets a line
of a guard function, which finds it again by the same path and checks it. So a replaced child of the
same kind passes, and the guards keep no module or tensor alive.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import numbers
import operator
import re
import sys
import types
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stridewise.blocks.bytecode import ANYTHING, IN_PLACE
from stridewise.blocks.source import Source
from stridewise.core.torch_modules import CALL_OVERRIDE

MISSING = object()

_MAX_VALUES = 200_000
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # CPython's flags of a class
_SINGLETONS = (
    type(None),
    bool,
    type(...),
    enum.Enum,
    torch.dtype,
    torch.layout,
    torch.memory_format,
)
_VALUES = (numbers.Number, str, bytes, range, frozenset, slice, torch.device, re.Pattern)
_PURE = ("torch", "math", "_operator")
_RECORDS = {"SimpleNamespace", "Namespace", "_local", "UserDict", "UserList", "ChainMap"}


class Unfusable(BaseException):
    """Ends a recording, and says why. The program's `except Exception` does not catch it."""


def is_constant(value: object) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(is_constant, value))  # type: ignore[call-overload]
    return isinstance(value, _SINGLETONS + _VALUES)


def is_library(module: str | None) -> bool:
    """Whether it is Python's or PyTorch's own."""
    top = (module or "").partition(".")[0]
    return top == "torch" or top in sys.stdlib_module_names


def _is_same(value: object, constant: object) -> bool:
    return type(value) is type(constant) and value == constant


@dataclass
class _Holder:
    """A container, or the attributes of an object, as it was before `forward` could change it."""

    held: Any  # a list, a set, a dictionary, a class's mapping or a cell
    before: Any
    variable: str
    is_argument: bool
    owner: object = None  # whose attributes they are
    # The attributes that are constant or empty. Most are, and one comparison checks them all.
    plain: dict[str, object] = field(default_factory=dict)


class Change(NamedTuple):
    holder: _Holder
    key: object
    old: object
    new: object


class State:
    def __init__(self, source: Source) -> None:
        self.source, self.lines = source, list[str]()
        self.variables: dict[int, str] = {}  # by the id of a value that is no constant
        self.tensors: dict[int, tuple[Tensor, bool]] = {}  # and whether each is among the arguments
        self.cached: set[types.CodeType] = set()  # of functions whose results are remembered
        self.stores: set[str] = set()  # what the code may assign, as `stores_in` gives it
        self._queries: set[Callable[[], object]] = set()
        self._caches: list[Any] = []
        self._kept: list[object] = []  # so that no id is used again
        self._holders: list[_Holder] = []
        self._objects: dict[int, _Holder] = {}
        self._whole: set[int] = set()
        self._names: set[str] = set()
        self._waiting: dict[str, list[_Holder]] = defaultdict(list)  # attributes not yet named
        self._globals: dict[tuple[int, str], tuple[dict[str, object], object]] = {}
        self._is_strict = True

    def add_root(self, value: object, variable: str, is_argument: bool) -> None:
        self._visit(value, variable, is_argument)

    def add_code(self, names: Iterable[str], namespaces: list[dict[str, object]]) -> None:
        """Before code runs that has these names, and these globals and imported modules."""
        names, seen = list(names), set[int]()
        self.add_names(names)
        while namespaces:
            if id(namespace := namespaces.pop()) in seen:
                continue
            seen.add(id(namespace))
            for name in names:
                value = namespace.get(name, MISSING)
                if isinstance(value, types.ModuleType):
                    self._require_no_hidden_state(value)
                    namespaces.append(vars(value))
                if (id(namespace), name) not in self._globals and not name.startswith("__"):
                    self._globals[id(namespace), name] = namespace, value
                    self._add_global(namespace, name, value)

    def _add_global(self, namespace: dict[str, object], name: str, value: object) -> None:
        if value is MISSING:
            return
        place = f"{self.source.constant(namespace)}[{name!r}]"
        is_mutable = isinstance(value, list | dict | set)
        if isinstance(value, types.ModuleType) or (namespace is vars(sys) and is_mutable):
            self._check(f"{place} is {self.source.constant(value)}")
        else:
            self._visit(value, place, False)

    @staticmethod
    def _require_no_hidden_state(module: types.ModuleType) -> None:
        if module.__name__ == "numpy.random":
            raise Unfusable("it may draw NumPy's random numbers")

    def add_names(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._names and name != CALL_OVERRIDE:
                self._names.add(name)
                for holder in self._waiting.pop(name, ()):
                    self._visit_attribute(holder, name)

    def add_query(self, query: Callable[[], object]) -> None:
        """A getter of one of PyTorch's settings. One that takes arguments is no such thing."""
        if query not in self._queries:
            self._queries.add(query)
            with contextlib.suppress(TypeError, RuntimeError):
                if is_constant(answer := query()):
                    self._visit(answer, f"{self.source.constant(query)}()", False)

    def add_every_attribute(self, owners: Iterable[object], names: Collection[str]) -> None:
        """For code that computes the names that it reads: of these objects, and of all that the
        code's own names and any subscripts lead to from them."""
        pending, seen = list(owners), set[int]()
        while pending:
            if id(owner := pending.pop()) in seen or id(owner) not in self.variables:
                continue
            seen.add(id(owner))
            self._add_wholly(owner)
            if isinstance(owner, list | tuple | dict):
                pending += dict.values(owner) if isinstance(owner, dict) else owner
            if holder := self._objects.get(id(owner)):
                children = dict(owner.named_children()) if isinstance(owner, nn.Module) else {}
                pending += [v for k, v in (children | holder.before).items() if k in names]

    def _add_wholly(self, owner: object) -> None:
        if (holder := self._objects.get(id(owner))) and id(owner) not in self._whole:
            self._whole.add(id(owner))
            self._is_strict = False  # most of them are never read
            for name in holder.before.keys() - self._names - {CALL_OVERRIDE}:
                self._visit_attribute(holder, name)
            self._is_strict = True

    def _visit_attribute(self, holder: _Holder, name: str) -> None:
        value = holder.before[name]
        if type(value) in (dict, OrderedDict, list, set) and not (value or holder.is_argument):
            holder.plain[name] = empty = {} if isinstance(value, dict) else type(value)()
            self._holders.append(_Holder(value, empty, "", False))
        elif is_constant(value):
            holder.plain[name] = value
        else:
            self._visit(value, f"{holder.variable}[{name!r}]", holder.is_argument)

    def _check(self, condition: str) -> None:
        self.lines.append(f"if not ({condition}): return None")

    def _bind(self, place: str) -> str:
        self.lines.append(f"{(variable := self.source.variable())} = {place}")
        return variable

    def _visit(self, value: Any, place: str, is_argument: bool) -> None:
        """`place` is an expression that gives the value."""
        name = self.source.constant
        if isinstance(value, _SINGLETONS):
            return self._check(f"{place} is {name(value)}")
        if type(value) is str:
            return self._check(f"{place} == {value!r}")
        if is_constant(value):
            return self._check(
                f"{place} is {name(value)} or {name(_is_same)}({place}, {name(value)})"
            )
        if id(value) in self.variables:
            return self._check(f"{place} is {self.variables[id(value)]}")
        if len(self._kept) > _MAX_VALUES:
            raise Unfusable("it can reach too much state")
        self._kept.append(value)
        variable = self.variables[id(value)] = self._bind(place)
        if isinstance(value, type):
            self._check(f"{variable} is {name(value)}")
            return self._visit_class(value)
        if type(value) is not dict:  # whatever passes the checks of its items will do
            self._check(f"type({variable}) is {name(type(value))}")
        if isinstance(value, Tensor):
            self.tensors[id(value)] = value, is_argument
            self._add_attributes(value, vars(value), f"{variable}.__dict__", is_argument)
        elif isinstance(value, weakref.ref):
            self._visit(value(), f"{variable}()", False)
        elif not self._visit_function(value, variable):
            self._visit_object(value, variable, is_argument)
        return None

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            is_open = base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
            is_followed = base.__module__.startswith("torch.nn") or not is_library(base.__module__)
            if base.__name__ == "FakeTensor":
                raise Unfusable("it asks whether it is being traced") from None
            if is_open and is_followed and id(base) not in self._objects:
                self._add_attributes(base, vars(base), self.source.constant(vars(base)), False)

    def _visit_function(self, value: Any, variable: str) -> bool:
        """Says whether it is one."""
        parts: tuple[str, ...] = ()
        if isinstance(value, types.FunctionType):
            self._check(f"{variable}.__code__ is {self.source.constant(value.__code__)}")
            if not is_library(value.__globals__.get("__name__")) or value.__closure__:
                parts = ("__defaults__", "__kwdefaults__")
                self._add_attributes(value, vars(value), f"{variable}.__dict__", False)
                for i, cell in enumerate(value.__closure__ or ()):
                    self._visit_cell(cell, f"{variable}.__closure__[{i}].cell_contents")
        elif isinstance(value, types.MethodType):
            parts = ("__func__", "__self__")
        elif isinstance(value, staticmethod | classmethod):
            parts = ("__func__",)
        elif isinstance(value, property):
            parts = ("fget",)
        elif isinstance(value, functools.partial):
            parts = ("func", "args", "keywords")
            is_unseen = isinstance(value.func, types.BuiltinFunctionType)  # by the watch
            if (
                self._is_strict
                and is_unseen
                and not (value.func.__module__ or "").startswith(_PURE)
            ):
                raise Unfusable(f"it can call {value.func.__name__} through a partial")
        elif isinstance(value, types.MethodWrapperType) or (
            isinstance(value, types.BuiltinMethodType)
            and isinstance(value.__self__, list | dict | set)
        ):
            parts = ("__self__", "__name__")
        elif hasattr(type(value), "cache_info"):
            self.cached.add(getattr(value.__wrapped__, "__code__", None))  # type: ignore[arg-type]
            self._caches.append(value)
            self._check(f"{variable} is {self.source.constant(value)}")
        else:
            return False
        for part in parts:
            self._visit(getattr(value, part), f"{variable}.{part}", False)
        return True

    def _visit_cell(self, cell: types.CellType, place: str) -> None:
        with contextlib.suppress(ValueError):  # it is empty
            self._holders.append(_Holder(cell, cell.cell_contents, "", False))
            self._visit(cell.cell_contents, place, False)

    def _visit_object(self, value: Any, variable: str, is_argument: bool) -> None:
        kind, is_container = type(value), isinstance(value, list | tuple | dict | set)
        if isinstance(value, defaultdict):  # reading it may add an item
            self.stores.add(ANYTHING)
        elif isinstance(value, operator.attrgetter | operator.methodcaller):
            self.add_names(re.findall(r"\w+", repr(value)))
        if is_container:
            self._visit_items(value, variable, is_argument)
        is_record = kind.__name__ in _RECORDS or kind.__module__.startswith("torch.nn")
        attributes = getattr(value, "__dict__", None) if kind.__dictoffset__ or is_record else None
        if isinstance(value, types.ModuleType):
            self._require_no_hidden_state(value)
            is_record = not is_library(value.__name__)
        if isinstance(attributes, dict) and (is_record or not is_library(kind.__module__)):
            self._visit_class(kind)
            self._add_attributes(value, attributes, self._bind(f"{variable}.__dict__"), is_argument)
        elif not is_container:  # the watch refuses to run its methods, unless they are pure
            is_known = isinstance(value, torch.Generator) or hasattr(kind, "__get__")
            is_known |= kind is object or (callable(value) and kind not in weakref.ProxyTypes)
            if self._is_strict and attributes is None and not is_known:
                raise Unfusable(f"it can read a {kind.__name__}, whose state cannot be guarded")
            self._check(f"{variable} is {self.source.constant(value)}")

    def _visit_items(self, value: Any, variable: str, is_argument: bool) -> None:
        name = self.source.constant
        before = dict.copy(value) if isinstance(value, dict) else list(value)
        if not isinstance(value, tuple):
            self._holders.append(_Holder(value, before, variable, is_argument))
        if not before:
            self._check(f"not len({variable})")
        elif isinstance(value, set):
            self._check(f"{variable} == {name(set(before))}")
        elif isinstance(before, dict):
            self._check(f"[*{variable}] == {name([*value])}")
            item = "{}[{}]" if type(value) in (dict, OrderedDict) else "dict.get({}, {})"
            for key, held in before.items():
                self._visit(held, item.format(variable, name(key)), is_argument)
        else:
            self._check(f"len({variable}) == {len(before)}")
            for i, held in enumerate(before):
                self._visit(held, f"{variable}[{i}]", is_argument)

    def _add_attributes(
        self, owner: object, held: Mapping[str, object], variable: str, is_argument: bool
    ) -> None:
        holder = self._objects[id(owner)] = _Holder(held, dict(held), variable, is_argument, owner)
        self._holders.append(holder)
        for name in holder.before:
            if name in self._names:
                self._visit_attribute(holder, name)
            else:
                self._waiting[name].append(holder)

    def closing_lines(self) -> list[str]:
        """The checks that no two tensors have become one, of plain attributes, and that none has
        appeared which the code would find."""
        names = self.source.constant(frozenset(self._names))
        tensors = ", ".join([self.variables[key] for key in self.tensors])
        lines = [f"if len({{*map(id, [{tensors}])}}) != {len(self.tensors)}: return None"]
        for cache in self._caches:
            if misses := cache.cache_info().misses:  # clearing a cache resets them
                now = f"{self.source.constant(cache)}.cache_info().misses"
                lines.append(f"if {now} < {misses}: return None")
        for key, holder in self._objects.items():
            held, count = holder.variable, len(holder.before)
            if holder.plain:
                getter = operator.itemgetter(*holder.plain)
                read, plain = map(self.source.constant, (getter, getter(holder.plain)))
                lines.append(f"if {read}({held}) != {plain}: return None")
            for name, plain_ in holder.plain.items():
                if type(plain_) in (int, float):  # a tensor may equal it
                    kind = type(plain_).__name__
                    lines.append(f"if type({held}[{name!r}]) is not {kind}: return None")
            if key in self._whole:
                lines.append(f"if len({held}) != {count}: return None")
            elif not count:
                lines.append(f"if {held} and {names} & {held}.keys(): return None")
            else:
                present = len(self._names & holder.before.keys())
                differ = f"len({names} & {held}.keys()) != {present}"
                last = self.source.constant(next(reversed([*holder.before])))
                has_changed = f"len({held}) != {count} or next(reversed({held})) != {last}"
                lines.append(f"if ({has_changed}) and {differ}: return None")
        return lines

    def roll_back(self) -> list[Change]:
        """Undoes what `forward` has changed, and lists that. What its code cannot have changed is
        another thread's work, and stays."""
        changes = [change for each in self._holders for change in _rolled_back(each, self.stores)]
        for (_, name), (namespace, old) in self._globals.items():
            new = namespace.get(name, MISSING)
            is_ours = name in self.stores or ANYTHING in self.stores
            if is_ours and new is not old and not isinstance(new, types.ModuleType):
                changes.append(Change(_Holder(namespace, None, "", False), name, old, new))
                _put(namespace, name, old)
        return changes


def _put(held: Any, key: object, value: object) -> None:
    base = OrderedDict if isinstance(held, OrderedDict) else dict
    base.__delitem__(held, key) if value is MISSING else base.__setitem__(held, key, value)


def _rolled_back(holder: _Holder, stores: set[str]) -> list[Change]:
    """A change that is no mere assignment has the key `MISSING`."""
    held, before = holder.held, holder.before
    if isinstance(held, types.CellType):
        now, held.cell_contents = held.cell_contents, before
        return [Change(holder, MISSING, before, now)] * (now is not before)
    if isinstance(held, set | list) and stores.isdisjoint((ANYTHING, IN_PLACE)):
        return []
    if isinstance(held, set):
        is_changed = held != set(before)
        held.intersection_update(before)
        held.update(before)
        return [Change(holder, MISSING, None, None)] * is_changed
    if isinstance(held, list):
        pairs = enumerate(zip(before, held, strict=False))
        changes = [Change(holder, i, old, new) for i, (old, new) in pairs if old is not new]
        changes += [Change(holder, MISSING, None, None)] * (len(held) != len(before))
        if changes:
            held[:] = before
        return changes
    now = dict.copy(held) if isinstance(held, dict) else dict(held)
    pairs_ = [(key, before.get(key, MISSING), now.get(key, MISSING)) for key in before | now]
    changes = [Change(holder, *each) for each in pairs_ if each[1] is not each[2]]
    if ANYTHING not in stores:
        changes = [change for change in changes if change.key in stores]
    for _, key, old, _ in changes:
        if not isinstance(holder.owner, type):
            _put(held, key, old)
        elif old is MISSING:
            delattr(holder.owner, key)  # type: ignore[arg-type]
        else:
            setattr(holder.owner, key, old)  # type: ignore[arg-type]
    return changes
