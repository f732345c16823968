"""How PyTorch calls a module, through its private names."""

from __future__ import annotations

import sys
import traceback
import types
from typing import Any

import torch
from torch.autograd import forward_ad

_C: Any = torch._C

# The attribute that a module's `__call__` prefers to its own `_call_impl`. A copy or a pickle of
# the module leaves it out.
CALL_OVERRIDE = "_compiled_call_impl"
MODULE_CALL = torch.nn.Module._call_impl.__code__
_MODULES: Any = torch.nn.modules.module


def call_unfused(module: torch.nn.Module, /, *args: object, **kwargs: object) -> Any:
    """The module's hooks and its `forward`."""
    return module._call_impl(*args, **kwargs)


def module_calls() -> list[dict[str, Any]]:
    """The `self`, `args` and `kwargs` of the innermost and the outermost module that this thread is
    calling; or nothing."""
    stack = traceback.walk_stack(sys._getframe())
    frames = [frame for frame, _ in stack if frame.f_code is MODULE_CALL]
    return [frame.f_locals for frame in frames[:1] + frames[-1:]]


def call_hooks(module: torch.nn.Module) -> list[object]:
    tables = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    return [hook for table in tables if table for hook in table.values()]


def has_global_hooks() -> bool:
    return bool(
        _MODULES._global_forward_hooks
        or _MODULES._global_forward_pre_hooks
        or _MODULES._global_backward_hooks
        or _MODULES._global_backward_pre_hooks
    )


def is_op(function: Any) -> bool:
    """Whether a function mode sees the calls of this builtin."""
    homes = (_C._VariableFunctions, _C._nn, _C._fft, _C._linalg, _C._special)
    return any(getattr(home, function.__name__, None) is function for home in homes)


def default_device() -> torch.device | None:
    """That of `torch.set_default_device` or of a `with torch.device`, if there is one."""
    modes = [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())]
    return next(
        (mode.device for mode in modes[::-1] if type(mode).__name__ == "DeviceContext"), None
    )


def is_calling_plainly() -> bool:
    """Whether no compiler, tracer, transform or function mode but the default device's is watching
    the program's calls."""
    modes = range(_C._len_torch_function_stack())
    return not (
        _C._dynamo.eval_frame.get_eval_frame_callback()
        or forward_ad._current_level >= 0
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or any(type(_C._get_function_stack_at(i)).__name__ != "DeviceContext" for i in modes)
    )


# Once Dynamo has run, it notes each new module, such as a slice of a `ModuleList`, in a dictionary.
DYNAMO_MUTATION_GUARD = "torch._dynamo.mutation_guard"


def is_dynamo_bookkeeping(frame: types.FrameType) -> bool:
    is_dynamo = frame.f_globals.get("__name__") == "torch._dynamo.utils"
    return is_dynamo and type(frame.f_locals.get("self")).__name__ == "ExactWeakKeyDictionary"
