"""The checks of autocast, checkpoints and plain tensors that PyTorch's dispatcher would make."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TypeVar, cast, overload

import torch
from torch import Tensor

from stridewise.core import torch_api, versions
from stridewise.ops.families import choice_for
from stridewise.runtime import settings
from stridewise.runtime.dispatch import recomputation
from stridewise.runtime.handle import interpreting
from stridewise.runtime.native import memos, sites

_TOO_OLD = not versions.is_supported()

Function = TypeVar("Function", bound=Callable[..., object])


def dispatched(family: str, results: int = 1) -> Callable[[Function], Function]:
    """The core then serves the function's calls, and a checkpoint recomputes them on the side that
    first ran them. A function with several `results` gives a sequence of them."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def wrapper(*args: object, **kwargs: object) -> object:
            if may_enter_core():
                return sites.call(function, choice_for(family), args, kwargs, results)
            if torch.compiler.is_compiling() or _TOO_OLD:
                return function(*args, **kwargs)
            now = snapshot_for(family) if is_eager() else None
            call = functools.partial(function, *args, **kwargs)
            op = f"functional.{function.__name__}"
            result = recomputation.follow(op, (*args, *kwargs.values()), now, call)
            if result is not None:
                return result
            with contextlib.nullcontext() if now is None else settings.passing_on():
                return call()

        return cast("Function", wrapper)

    return decorate


def may_enter_core() -> bool:
    return not (torch.compiler.is_compiling() or _TOO_OLD or torch_api.saved_tensor_hooks(False))


def snapshot_for(family: str) -> settings.Snapshot:
    now = settings.snapshot()
    return now._replace(choices=now.choices | {family: choice_for(family)})


def is_eager(*tensors: Tensor | None) -> bool:
    """Whether the tensors are plain, and nothing traces the call or has sent it to stock."""
    return (
        not torch.compiler.is_compiling() and settings.is_users() and torch_api.are_plain(*tensors)
    )


def may_be_ours(x: Tensor, w: Tensor, *optional: Tensor | None) -> bool:
    """Whether the call is eager, on plain floating-point tensors of a device that we serve."""
    if _TOO_OLD or x is None or w is None or not is_eager(x, w, *optional):
        return False
    on_device = x.is_cuda or (x.is_cpu and interpreting())
    return on_device and w.device == x.device and x.is_floating_point()


@overload
def autocast(
    x: Tensor, w: Tensor, bias: Tensor | None, /
) -> tuple[Tensor, Tensor, Tensor | None]: ...
@overload
def autocast(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, /
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]: ...
def autocast(*tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    """As autocast passes them to a matrix product. The first is present."""
    device = tensors[0].device.type  # type: ignore[union-attr]
    if not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(
        memos.copy_of(t, dtype)
        if t is not None and t.is_floating_point() and t.dtype not in (dtype, torch.float64)
        else t
        for t in tensors
    )
