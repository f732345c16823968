"""The loaded core, and the state of ours that it mirrors. `csrc/core.cpp` has its functions."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import enum
import functools
import os
import threading
from collections.abc import Hashable, Iterator
from ctypes import c_bool, c_char_p, c_int8, c_int64, c_uint64, c_void_p
from pathlib import Path
from typing import TYPE_CHECKING

from stridewise.core.errors import require

if TYPE_CHECKING:  # `stridewise run` imports this module before the program imports PyTorch
    import torch


class Kind(enum.IntEnum):
    """What a hook replaces."""

    BACKEND = 0  # an op below autograd
    COMPOSITE = 1  # an op above autograd
    ALWAYS_ON = 2  # one that stays ours while Stridewise is disabled
    # The next two are backend ops that only the core hooks, behind `csrc/gate.h`.
    IF_STRIDED = 3
    IF_LARGE = 4


class Context(enum.IntEnum):
    """What the calls of one thread follow, besides the settings."""

    USUAL = 0
    EXCLUDED = 1  # the thread is in a module that stays channels-first
    PASSING = 2  # all go straight to stock
    REPLAYING = 3  # a checkpoint's earlier settings apply, which only Python knows


MIN_GATED_ELEMENTS = 1 << 21  # of a call's tensors together; a smaller call is launch-bound

_ENABLED, _BYPASSED, _RETIRED, _FIRST_NUMBER = 1, 2, 4, 8
_FUNCTIONS = {  # the result's type, then the arguments'
    "start": (c_bool, c_char_p),
    "op": (c_void_p, c_char_p, c_char_p),
    "dtype": (c_int64, c_char_p),
    "prepare_hook": (c_void_p, c_void_p, c_char_p, c_int8, c_uint64),
    "install_hook": (c_bool, c_void_p, c_char_p, c_char_p, c_bool),
    "set_state": (None, c_int64),
    "set_context": (None, c_int8),
    "set_gate": (None, c_int64),
    "forget_memos": (None,),
    "abandon_memos": (None,),
    "allocate_with": (None, c_void_p),
    "new_plan": (c_void_p, c_char_p),
    "free_plan": (None, c_void_p),
    "claim": (c_bool, c_void_p),
    "file": (None, c_char_p),
}

library: ctypes.CDLL | None = None  # None while the Python executor is in use
_numbers: dict[Hashable, int] = {}  # one for each distinct set of settings
_settings = 0  # the present number, and whether Stridewise is enabled
_bypasses: list[None] = []
_epoch = 0  # counts the times that all memos were forgotten
state = 0  # what memos in Python are filed under; 0 while there are to be none


def opened(path: Path, watched: str) -> ctypes.CDLL:
    """`watched` names a variable that every call is guarded by, or is empty. The functions are
    quick, and keep the GIL."""
    found = ctypes.PyDLL(str(path))
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(found, f"sw_{name}")
        function.restype, function.argtypes = result, arguments
    require(found.sw_start(watched.encode()), "the core could not define its op")
    found.sw_set_gate(MIN_GATED_ELEMENTS)
    return found


def use(found: ctypes.CDLL) -> None:
    global library
    library = found
    _mirror_state()
    atexit.register(_retire, found)


def _retire(found: ctypes.CDLL) -> None:
    """PyTorch is about to remove the Python kernels, so the hooks pass every call to stock."""
    global library
    library = None
    found.sw_set_state(_RETIRED)


_lock = threading.RLock()


def _mirror_state() -> None:
    global state
    with _lock:
        state = 0 if _bypasses or not _settings & _ENABLED else _epoch << 32 | _settings
        if library is not None:
            library.sw_set_state(_settings | (_BYPASSED if _bypasses else 0))


def set_settings(settings: Hashable, enabled: bool) -> None:
    """Memos are filed under the settings, so they are found again when those return."""
    global _settings
    number = _numbers.setdefault(settings, len(_numbers) + 1)
    _settings = number * _FIRST_NUMBER | (_ENABLED if enabled else 0)
    _mirror_state()


@contextlib.contextmanager
def bypassed() -> Iterator[None]:
    """In this block, the calls of every thread go to Python, and no memo is filed."""
    _bypasses.append(None)
    try:
        _mirror_state()
        yield
    finally:
        _bypasses.pop()
        _mirror_state()


def forget_memos() -> None:
    global _epoch
    _epoch += 1
    _mirror_state()
    if library is not None:
        library.sw_forget_memos()


@functools.cache
def op_named(name: str) -> int:
    """The core's handle of an op such as "aten::sum.dim_IntList"."""
    assert library is not None
    base, _, overload = name.partition(".")
    handle: int = library.sw_op(base.encode(), overload.encode())
    require(handle, f"PyTorch has no op {name}")
    return handle


@functools.cache
def dtype_code(dtype: torch.dtype) -> int:
    assert library is not None
    return int(library.sw_dtype(str(dtype).removeprefix("torch.").encode()))


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    if library is not None:
        library.sw_abandon_memos()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
