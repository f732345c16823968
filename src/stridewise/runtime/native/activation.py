"""Registers our Python kernels with PyTorch, and puts the core in front of them once it is built.

A kernel is never removed for good, since another thread may be running it.
"""

from __future__ import annotations

import ctypes
import os
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from stridewise.core import notices, torch_api, versions
from stridewise.core.errors import Unsupported, require
from stridewise.runtime import handle, settings
from stridewise.runtime.native import core, routes
from stridewise.runtime.native.build import Build
from stridewise.runtime.native.core import Kind

VARIABLE = "STRIDEWISE_NATIVE"  # 0 never uses the core, and 1 waits for its build
SITES_OP = "stridewise_core::call"
_POLL_SECONDS = 0.5


@dataclass(eq=False)
class Hook:
    op: str  # such as "aten::sum.dim_IntList"
    key: str  # the dispatch key
    kind: Kind
    serve: Callable[..., Any]  # a composite's gets the dispatch keys first
    run_time: Mapping[str, int] = field(default_factory=dict)  # see `routes.note_plan`
    plain_only: bool = False  # whether a route may be filed only for a plain eager call
    _library: torch.library.Library | None = None
    _replaced: object = None  # the first Python kernel, which another thread may still be in
    _handle: int | None = None  # the core's

    def install(self) -> None:
        """With the core, stock's kernel has to be found while nothing of ours hides it."""
        library, device = core.library, "CPU" if self.key == "CPU" else "CUDA"
        if self._library is not None:
            self._replaced = torch_api.kernel_of(self.op, device)
            torch_api.unregister(self._library)
        if library is not None:
            stocks = device if self.op.startswith("aten::") else ""
            bits = sum(1 << position for position in self.run_time.values())
            op = core.op_named(self.op)
            self._handle = library.sw_prepare_hook(op, stocks.encode(), self.kind, bits)
        self._register()
        if library is not None and self._handle:
            names = (device.encode(), self.key.encode())
            library.sw_install_hook(self._handle, *names, self.op == SITES_OP)

    def _register(self) -> None:
        space, _, name = self.op.partition("::")
        serve, first = self.serve, int(self.kind == Kind.COMPOSITE)
        defaults = torch_api.defaults_of(self.op)

        def kernel(*args: Any, **kwargs: Any) -> Any:
            if (library := core.library) is None:
                poll()
                return serve(*args, **kwargs)
            raw = None
            if library.sw_claim(self._handle):
                raw = torch_api.with_defaults(args[first:], kwargs, defaults)
                tensors = [argument for argument in raw if isinstance(argument, Tensor)]
                raw = None if self.plain_only and not torch_api.are_plain(*tensors) else raw
            return routes.recording(lambda: serve(*args, **kwargs), raw, self.run_time)

        torch_api.hide_from_dynamo(kernel)
        self._library = torch.library.Library(space, "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._library.impl(name, kernel, self.key, with_keyset=bool(first), allow_override=True)


_hooks: dict[tuple[str, str], Hook] = {}
_deferred: list[Callable[[], None]] = []
_lock = threading.RLock()
_awaited: Build | None = None
_next_poll = 0.0
_reason: str | None = None  # why the Python executor is in use; None before `start`


def register(op: str, key: str, make: Callable[[], Hook]) -> None:
    """Installs the hook that `make` gives, unless the op has one under this key."""
    with _lock:
        if (op, key) not in _hooks and versions.is_supported():
            hook = _hooks[op, key] = make()
            hook.install()


def with_core(action: Callable[[], None]) -> None:
    """Runs the action now, or else when the core is taken into use, if it ever is."""
    with _lock:
        if core.library is not None:
            action()
        elif _awaited is not None and action not in _deferred:
            _deferred.append(action)


def start() -> None:
    """Takes the core into use, or else starts its build. Only the first call acts."""
    if _reason is None:
        _advance(os.environ.get(VARIABLE, "").strip() == "1" or torch_api.is_repeatable())


def poll() -> None:
    """A run that has to be repeatable waits, since `auto` takes more calls with the core."""
    if _awaited and ((wait := torch_api.is_repeatable()) or time.monotonic() > _next_poll):
        _advance(wait)


def describe() -> str:
    """Which executor is in use, and why. It waits for a build, and tries a failed one again."""
    if core.library is None:
        _advance(wait=True, retry=True)
    return "the native core" if core.library else f"the Python executor, because {_reason}"


def _advance(wait: bool, retry: bool = False) -> None:
    global _awaited, _next_poll, _reason
    with _lock:
        if core.library is not None:
            return
        build, _awaited, _next_poll = _awaited, None, time.monotonic() + _POLL_SECONDS
        try:
            _require_wanted()
            build = build or Build()
            _reason = "the core is being built"
            # A thread's context reaches the core only when it changes.
            if build.is_done(wait, retry) and not settings.any_thread_has_context():
                _adopt(
                    core.opened(build.library, torch_api.SUGGEST_NHWC if torch.version.hip else "")
                )
            else:
                _awaited = build
        except (Unsupported, OSError) as reason:
            _reason = str(reason)
        except Exception as error:
            _reason = str(notices.warn_of(error, "starting the native core", "Python runs plans."))


def _require_wanted() -> None:
    versions.require_supported()
    require(os.environ.get(VARIABLE, "").strip() != "0", f"{VARIABLE}=0 is set")
    # Counting the GPUs could start their driver, which a program may want to fork before.
    for_gpus = torch.version.cuda or torch.version.hip
    require(for_gpus or handle.interpreting(), "this PyTorch is built for the CPU alone")


def _adopt(library: ctypes.CDLL) -> None:
    core.use(library)
    handle.forget_plans()  # they have no copy in the core
    for hook in _hooks.values():
        hook.install()
    while _deferred:
        _deferred.pop()()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
