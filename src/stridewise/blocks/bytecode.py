"""What a function's bytecode tells of the state that it reads and writes."""

from __future__ import annotations

import dis
import functools
import sys
import types

# Among the names that code may store to, these stand for any item or attribute, and for `+=`.
ANYTHING, IN_PLACE = "[]", "+="
MUTATORS = {
    *("setattr", "delattr", "setitem", "delitem", "iadd", "ior", "iconcat", "move_to_end"),
    *("update", "setdefault", "popitem", "pop", "clear", "append", "extend", "insert", "remove"),
    *("sort", "reverse", "add", "discard", "difference_update", "intersection_update"),
}
_STORES = ("STORE_", "DELETE_")
_BEFORE_MATCH = ("PUSH_EXC_INFO", "DUP_TOP", "LOAD_", "BUILD_TUPLE", "EXTENDED_ARG")
_MATCHES = ("POP_TOP", "CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH")  # the first, of a bare `except`


@functools.lru_cache(4096)
def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def names_in(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The attributes and globals that it may use, and the modules that it imports."""
    texts = [text for text in code.co_consts if isinstance(text, str)]
    words = [word for text in texts for word in text.split(".") if word.isidentifier()]
    imports = [each.argval for each in _instructions(code) if each.opname == "IMPORT_NAME"]
    return [*code.co_names, code.co_name, *words], imports


@functools.lru_cache(4096)
def reads_any_attribute(code: types.CodeType) -> bool:
    matches = any(each.opname == "MATCH_CLASS" for each in _instructions(code))
    return matches or "__dict__" in code.co_names


@functools.lru_cache(4096)
def stores_in(code: types.CodeType) -> set[str]:
    """The names of the attributes and globals that it may assign."""
    stores = {ANYTHING for name in code.co_names if name.strip("_") in MUTATORS}
    for each in _instructions(code):
        name, sign = each.opname, each.argrepr if each.opname == "BINARY_OP" else ""
        if name.startswith(_STORES) and name.endswith(("ATTR", "GLOBAL")):
            stores.add(each.argval)
        elif name.startswith(_STORES) and name.endswith(("SUBSCR", "SLICE")):
            stores.add(ANYTHING)
        elif name.startswith("INPLACE_") or sign.endswith("="):
            stores.add(ANYTHING if name == "INPLACE_OR" or sign == "|=" else IN_PLACE)
    return stores


@functools.lru_cache(4096)
def names_a_literal(code: types.CodeType, offset: int) -> bool:
    """Whether the second argument of the call at this offset is a literal, as in most `getattr`."""
    *before, call = [each for each in _instructions(code) if each.offset <= offset]
    if call.opname not in ("CALL", "CALL_FUNCTION", "PRECALL") or call.argval not in (2, 3):
        return False
    if before[-1].opname == "PRECALL":
        call = before.pop()
    name, *default = before[1 - call.argval :]
    is_simple = all(each.opname in ("LOAD_CONST", "LOAD_FAST") for each in default)
    is_straight = not any(each.is_jump_target for each in (*default, call))
    return name.opname == "LOAD_CONST" and is_simple and is_straight


def _handlers(code: types.CodeType, offset: int) -> list[int]:
    """Where an exception from this offset may go."""
    if sys.version_info < (3, 11):
        blocks = [each for each in _instructions(code) if each.opname == "SETUP_FINALLY"]
        return [each.argval for each in blocks if each.offset < offset < each.argval]
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined, unused-ignore]
    targets = [entry.target for entry in entries if entry.start <= offset < entry.end]
    return [each for target in targets for each in (target, *_handlers(code, target))]


@functools.lru_cache(16384)
def catches(code: types.CodeType, offset: int) -> bool:
    """Whether an `except` clause covers this offset. A `with` or a `finally` does not count."""
    for target in _handlers(code, offset):
        names = [each.opname for each in _instructions(code) if each.offset >= target]
        if next(name for name in names if not name.startswith(_BEFORE_MATCH)) in _MATCHES:
            return True
    return False
