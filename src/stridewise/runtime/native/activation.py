"""Registers our Python kernels with PyTorch, and puts the core in front of them once it is built.

A kernel is never removed for good, since another thread may be running it.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from stridewise.core import notices, torch_api, torch_switches, versions
from stridewise.core.errors import Unsupported, require
from stridewise.runtime import handle, settings
from stridewise.runtime.native import core, memos, python_memos
from stridewise.runtime.native.build import Build
from stridewise.runtime.native.core import Kind

VARIABLE = "STRIDEWISE_NATIVE"  # 0 never uses the core, and 1 waits for its build
SITES_OP = "stridewise_core::call"
_POLL_SECONDS = 0.5
# Only the core may call a gated op's Python kernel, which could not pass on a call such as `x * 2`.
# So that kernel is registered under a key that no tensor has.
_HIDDEN_KEY = "PrivateUse3"


@dataclass(eq=False)
class Hook:
    op: str  # such as "aten::sum.dim_IntList"
    key: str  # the dispatch key
    kind: Kind
    serve: Callable[..., Any]  # a composite's gets the dispatch keys first
    run_time: Mapping[str, int] = field(default_factory=dict)  # see `memos.note_plan`
    plain_only: bool = False  # whether a memo may be filed only for a plain eager call
    switches: Callable[[], Hashable] = torch_switches.switches  # that guard a memo in Python
    _registration: torch.library.Library | None = None
    _replaced: object = None  # the first Python kernel, which may be the one that is running
    _handle: int | None = None  # the core's

    @property
    def is_gated(self) -> bool:
        return self.kind >= Kind.IF_STRIDED

    def install(self) -> None:
        library, device, has_stock = core.library, _device_of(self.key), "aten::" in self.op
        if self._registration is not None and has_stock:  # the core has to see stock's kernel
            self._replaced = torch_api.kernel_of(self.op, device)
            torch_api.unregister(self._registration)
            self._registration = None
        if library is not None:
            mask = sum(1 << position for position in self.run_time.values())
            op, stocks = core.op_named(self.op), device.encode() * has_stock
            self._handle = library.sw_prepare_hook(op, stocks, self.kind, mask)
        if self._registration is None:
            self._register(_HIDDEN_KEY if self.is_gated else self.key)
        if library is not None:
            names = (
                (_HIDDEN_KEY if self.is_gated else device).encode(),
                self.key.encode(),
                self.op == SITES_OP,
            )
            done = self._handle and library.sw_install_hook(self._handle, *names)
            require(done, f"the core could not hook {self.op}")

    def _register(self, key: str) -> None:
        space, _, name = self.op.partition("::")
        serve, first = self.serve, int(self.kind == Kind.COMPOSITE)
        defaults = torch_api.defaults_of(self.op)
        in_python = python_memos.kernel_for(serve, bool(first), self.switches)

        def kernel(*args: Any, **kwargs: Any) -> Any:
            if (library := core.library) is None:
                if _awaited is not None:
                    poll()
                return in_python(args, kwargs)
            raw = None
            if library.sw_claim(self._handle):
                raw = torch_api.with_defaults(args[first:], kwargs, defaults)
                tensors = [argument for argument in raw if isinstance(argument, Tensor)]
                raw = None if self.plain_only and not torch_api.are_plain(*tensors) else raw
            return memos.recording(lambda: serve(*args, **kwargs), raw, self.run_time)

        torch_api.hide_from_dynamo(kernel)
        self._registration = torch.library.Library(space, "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._registration.impl(name, kernel, key, with_keyset=bool(first), allow_override=True)


def _device_of(key: str) -> str:
    return "CPU" if key == "CPU" else "CUDA"


_hooks: dict[tuple[str, str], Hook] = {}
# What to install with the core, and which kernel served the op when that was decided.
_later: dict[tuple[str, str], tuple[Hook, str]] = {}
_callers: set[threading.Thread] = set()  # of our Python kernels, while the core is awaited
_lock = threading.RLock()
_awaited: Build | None = None
_next_poll = 0.0
_reason: str | None = None  # why the Python executor is in use; None before `start`


def register(op: str, key: str, make: Callable[[], Hook], needs_core: bool = False) -> None:
    """Installs the hook that `make` gives, unless the op has one under this key. One that
    `needs_core` waits for it."""
    with _lock:
        waits = needs_core and core.library is None
        if (op, key) in _hooks or (waits and (op, key) in _later) or not versions.is_supported():
            return
        hook = make()
        if not waits:
            _hooks[op, key] = hook
            with notices.dispensable("hooking an op in the native core"):
                hook.install()
        if core.library is None:
            _later[op, key] = (hook, torch_api.origin_of_kernel(op, _device_of(key)))


def hooked_ops() -> dict[str, bool]:
    """The ops whose calls may not reach Python, each with whether its hook is installed."""
    with _lock:
        gated = {op: True for (op, _), hook in _hooks.items() if hook.is_gated}
        waiting = {op: False for op, key in _later if (op, key) not in _hooks}
    return {op.partition(".")[0]: is_installed for op, is_installed in (waiting | gated).items()}


def start() -> None:
    """Takes the core into use, or else starts its build. Only the first call acts."""
    if _reason is None:
        _advance(os.environ.get(VARIABLE, "").strip() == "1" or torch_switches.is_repeatable())


def poll() -> None:
    """A run that has to be repeatable waits, since `auto` takes more calls with the core."""
    if _awaited is None or torch_api.is_in_backward():
        return
    _callers.add(threading.current_thread())
    if (wait := torch_switches.is_repeatable()) or time.monotonic() > _next_poll:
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
            _reason = "the core is being built, or other threads are calling our ops"
            if build.is_done(wait, retry) and _is_quiet():
                _adopt(_opened(build, retry))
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


def _is_quiet() -> bool:
    """PyTorch reads its table of kernels with no lock, so no other thread may be calling our ops.
    And a thread's context reaches the core only when it changes."""
    _callers.difference_update([thread for thread in tuple(_callers) if not thread.is_alive()])
    return _callers <= {threading.current_thread()} and not settings.any_thread_has_context()


def _opened(build: Build, retry: bool) -> ctypes.CDLL:
    """A library may not load because another machine's compiler has built it."""
    watched = torch_switches.SUGGEST_NHWC if torch.version.hip else ""
    if retry:
        with contextlib.suppress(OSError):
            return core.opened(build.library, watched)
        build.library.unlink()
        Build().is_done(wait=True, retry=True)
    return core.opened(build.library, watched)


def _adopt(library: ctypes.CDLL) -> None:
    core.use(library)
    handle.change_executor()
    for (op, key), (hook, origin) in _later.items():
        if hook.is_gated and threading.active_count() > 1:  # any of them may be calling such an op
            continue
        if origin == torch_api.origin_of_kernel(op, _device_of(key)):  # else another package has it
            _hooks[op, key] = hook
            hook.install()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
