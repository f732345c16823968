"""Watches the Python code that a recording runs, as a profiler would.

It tells the state which names that code has, and stops the recording before any call whose effect
could be neither undone nor repeated: a hook, printing, Python's random numbers, a C extension.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
import types
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from stridewise.blocks import bytecode
from stridewise.blocks.state import State, Unfusable, is_constant, is_library
from stridewise.core import torch_modules

# Modules whose code only leads to a recorded op, or to a switch that the recording checks.
_PASSED = (
    *("torch.nn.functional", "torch.functional", "torch._tensor", "torch.overrides", "torch._ops"),
    *("torch._VF", "torch._jit_internal", "torch.autograd.grad_mode", "torch.amp", "torch._C"),
    *("torch.utils._device", "torch.utils._contextlib"),
    *("stridewise.blocks", "stridewise.core", "stridewise.runtime"),
    "stridewise.eager.first_calls",
    torch_modules.DYNAMO_MUTATION_GUARD,
)
# Those whose code reads no attributes that matter. What it calls is still judged.
_PURE = {
    *("torch", "abc", "contextlib", "enum", "functools", "inspect", "numbers", "operator", "types"),
    *("typing", "keyword", "copyreg"),
}
_COPYING = {"copy", "dataclasses"}  # they read every attribute of what they are given
_FOLLOWED = (
    "torch.nn.modules",
    "torch.nn.utils",
    "torch.nn.parameter",
    "collections",
    "_collections_abc",
)
_IMPORTING = {"_handle_fromlist", "parent"}  # what `import` runs for a module that is loaded

_PURE_BUILTINS = {
    "builtins",
    "math",
    "_operator",
    "itertools",
    "_functools",
    "_abc",
    "_collections",
}
_IMPURE = {"print", "open", "input", "exec", "eval", "id", "globals", "breakpoint"}
_CONTAINERS: tuple[type, ...] = (
    list,
    tuple,
    dict,
    set,
    types.MappingProxyType,
    type({}.items()),
    type({}.keys()),
    type,
)
_SWITCHES = ("set_autocast", "autocast_", "clear_autocast", "_set_grad_enabled", "_log_api_usage")


class Hooked(Unfusable):
    """It holds only for as long as a module `is_intercepted`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(f"a {type(module).__name__} in it has a hook, or a forward of its own")
        self.module = weakref.ref(module)


def is_intercepted(module: nn.Module) -> bool:
    """PyTorch's own hooks that compute a weight, and ours that follows them, can be recorded."""
    own = ("torch.nn.utils.weight_norm", "stridewise.eager.conversion")
    hooks = torch_modules.call_hooks(module)
    return "forward" in vars(module) or any(
        getattr(hook, "__module__", "") not in own for hook in hooks
    )


def _is_programs(frame: types.FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    return not (is_library(module) or module.startswith("stridewise."))


def is_under_except() -> bool:
    """Whether the program's own code would catch an error here, such as a lack of memory."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        if _is_programs(frame) and bytecode.catches(frame.f_code, frame.f_lasti):
            return True
        frame = frame.f_back
    return False


def _imported(names: list[str], importer: str) -> list[dict[str, object]]:
    parts = importer.split(".")
    full = [
        ".".join([*parts[:i], name]).strip(".") for name in names for i in range(len(parts) + 1)
    ]
    return [vars(sys.modules[name]) for name in full if sys.modules.get(name)]


class Watch:
    def __init__(self, state: State) -> None:
        self._state, self._seen = state, set[types.CodeType]()
        self.is_paused = False
        self.catching: set[int] = set()  # the ids of open contexts that may swallow an error
        self.failure: Unfusable | None = None
        # The outermost frame of a call that is taken as a constant.
        self.unwatched: types.FrameType | None = None

    def __call__(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self.is_paused:
            return
        if self.unwatched is not None:
            if event == "return" and frame is self.unwatched:
                self.unwatched = None
            return
        if event in ("call", "return"):
            self._follow_contexts(frame, event)
        try:
            if event == "call":
                self._enter(frame, frame.f_globals.get("__name__", ""))
            elif event == "c_call":
                self._call_builtin(frame, argument)
        except Unfusable as failure:
            self.failure = failure
            raise

    def _follow_contexts(self, frame: types.FrameType, event: str) -> None:
        """`suppress`, the program's own classes, and its generators that yield inside a `try`."""
        code = frame.f_code
        if code.co_flags & inspect.CO_GENERATOR and _is_programs(frame):
            self.catching.discard(id(frame))
            if event == "return" and bytecode.catches(code, frame.f_lasti):
                self.catching.add(id(frame))
        elif event == "call" and code.co_name in ("__enter__", "__exit__") and code.co_argcount:
            context = frame.f_locals[code.co_varnames[0]]
            if code.co_name == "__exit__":
                self.catching.discard(id(context))
            elif _is_programs(frame) or isinstance(context, contextlib.suppress):
                self.catching.add(id(context))

    def _enter(self, frame: types.FrameType, module: str) -> None:
        code = frame.f_code
        if code is torch_modules.MODULE_CALL:
            self._require_recordable(frame.f_locals["self"])
        if module.startswith(_PASSED):
            return
        if code is not torch_modules.MODULE_CALL:  # without hooks it assigns nothing
            self._state.stores |= bytecode.stores_in(code)
        if module in _PURE:
            return
        is_query = code.co_name.lstrip("_").startswith("is_") and "distributed" not in module
        is_harmless = is_query or torch_modules.is_dynamo_bookkeeping(frame)
        if code in self._state.cached or (is_harmless and module.startswith("torch.")):
            self.unwatched = frame
        elif module.startswith("importlib.") and code.co_name in _IMPORTING:
            return
        elif module in _COPYING:
            self._follow_locals(frame, True)
        elif module.startswith(_FOLLOWED) or not (
            is_library(module) or module.startswith(("triton", "stridewise.functional"))
        ):
            if code not in self._seen:
                self._seen.add(code)
                names, imports = bytecode.names_in(code)
                self._state.add_code(names, [frame.f_globals, *_imported(imports, module)])
            if bytecode.reads_any_attribute(code) and not is_library(module):
                self._follow_locals(frame, True)
        else:
            raise Unfusable(f"it calls {module}.{code.co_name}")

    @staticmethod
    def _require_recordable(module: nn.Module) -> None:
        if is_intercepted(module):
            raise Hooked(module)
        if isinstance(module, nn.RNNBase | torch.jit.ScriptModule):
            raise Unfusable(f"it calls a {type(module).__name__}")

    def _follow_locals(self, frame: types.FrameType, wholly: bool) -> None:
        values = list(frame.f_locals.values())
        self._state.add_names([value for value in values if isinstance(value, str)])
        if wholly:
            names = frame.f_code.co_names
            values += [frame.f_globals[name] for name in names if name in frame.f_globals]
            self._state.add_every_attribute(values, names)

    def _call_builtin(self, frame: types.FrameType, function: Any) -> None:
        caller, name = frame.f_globals.get("__name__", ""), function.__name__
        if caller.startswith(_PASSED) or (caller != "torch" and caller in _PURE | _COPYING):
            return
        owner = function.__self__
        module = (
            owner.__name__ if isinstance(owner, types.ModuleType) else function.__module__ or ""
        )
        if name in bytecode.MUTATORS and not isinstance(owner, Tensor):
            self._state.stores.add(bytecode.ANYTHING)
        reflects = module == "builtins" and name in ("getattr", "hasattr", "vars", "setattr")
        if reflects and not bytecode.names_a_literal(frame.f_code, frame.f_lasti):
            self._follow_locals(frame, not is_library(caller))
        if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            raise Unfusable(f"it calls torch.autograd.function.{name}")
        if "has_torch_function" in name:
            if caller == "torch":
                return
            raise Unfusable("it asks whether it is being traced")
        if module.startswith("torch"):
            is_query = name.lstrip("_").startswith(("is_", "get_", "cuda_getDevice"))
            if name.lstrip("_").startswith("get_") and "autocast" not in name:
                self._state.add_query(function)
            is_pure = is_query or name.startswith(_SWITCHES) or torch_modules.is_op(function)
        elif module:
            is_pure = module in _PURE_BUILTINS and name not in _IMPURE
        else:
            is_pure = isinstance(owner, (Tensor, *_CONTAINERS)) or (
                owner is not None and is_constant(owner)
            )
            is_pure |= name in ("__setattr__", "__getattribute__", "__reduce_ex__")
        if not is_pure:
            raise Unfusable(f"it calls {module or type(owner).__name__}.{name}")
