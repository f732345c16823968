"""Serves a fused module's calls: by a program whose guards pass, by a new one, or as it was."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stridewise.blocks.program import Program
from stridewise.blocks.recording import ambient_state
from stridewise.blocks.state import Unfusable
from stridewise.blocks.watch import Hooked, is_intercepted
from stridewise.core import notices, torch_api, torch_modules
from stridewise.core.torch_modules import CALL_OVERRIDE
from stridewise.runtime import settings
from stridewise.runtime.dispatch import deferral, recomputation, tracing
from stridewise.runtime.handle import interpreting

# Past the first few, a module gets more programs only while those that it has are used again.
_FREE_PROGRAMS, _MAX_PROGRAMS = 8, 64

# The blocks that an ancestor's has taken off their modules, by the identity of those.
resting: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()


class _Refusal(NamedTuple):
    reason: str
    hooked: weakref.ref[nn.Module] | None = None  # if it lasts only as long as that one's hooks

    def holds(self) -> bool:
        return self.hooked is None or (
            (module := self.hooked()) is not None and is_intercepted(module)
        )


class Block:
    def __init__(self, module: nn.Module, fuses: bool = True) -> None:
        self._fuses = fuses  # otherwise its programs only keep their activations channels-last
        self._module = weakref.ref(module)  # so that a model is freed without the garbage collector
        self._programs: dict[object, list[Program]] = {}  # by the switches; the last used is first
        self._refusals: dict[object, _Refusal] = {}
        self._built = self._reused = 0
        self._refused: object = None  # the likeness of a call that nothing can serve
        self._sleepers: list[Block] | None = None  # of descendants; None until they are sought

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is unfused, even if the module's class keeps all its attributes."""
        return type(None), ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if not torch.compiler.is_compiling():
            # A shallow copy, such as a replica of `nn.DataParallel`, holds this block too.
            caller = sys._getframe(1).f_locals.get("self")
            if isinstance(caller, nn.Module) and (
                caller is not module or self._is_refused(caller, args)
            ):
                if self._sleepers is None and caller is module:
                    self._rest_descendants(caller)
                return torch_modules.call_unfused(caller, *args, **kwargs)
        assert module is not None
        return self.call(module, args, kwargs)

    def _rest_descendants(self, module: nn.Module) -> None:
        """Even a refusal costs microseconds on each call. So the descendants that are refused too
        run without their blocks, until this one meets another kind of call."""
        self._sleepers = []
        for each in module.modules():
            block = vars(each).get(CALL_OVERRIDE)
            if not isinstance(block, Block) or block is self or block._module() is not each:
                continue
            if block._refused and not block._programs:
                vars(each)[CALL_OVERRIDE], resting[id(each)] = None, block
                self._sleepers.append(block)

    def _wake_descendants(self) -> None:
        sleepers, self._sleepers = self._sleepers, None
        for block in sleepers or ():
            if (module := block._module()) is not None and resting.pop(id(module), None) is block:
                vars(module)[CALL_OVERRIDE] = vars(module).get(CALL_OVERRIDE) or block

    def _is_refused(self, module: nn.Module, args: tuple[Any, ...]) -> bool:
        """Whether the call is like the last, which nothing could serve. It runs on every call."""
        return (
            self._refused == self._likeness(module, args)
            and not tracing.open_traces
            and not torch_api.saved_tensor_hooks(False)
        )

    def _likeness(self, module: nn.Module, args: tuple[Any, ...]) -> object:
        """A module that has programs may serve the next size, and one with none may not."""
        has_sizes = self._programs and args and type(args[0]) is Tensor
        return module.training, torch.is_grad_enabled(), args[0].shape if has_sizes else None

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or not settings.is_users():
            return torch_modules.call_unfused(module, *args, **kwargs)
        self._wake_descendants()
        serve = functools.partial(self._serve, module, args, kwargs)
        is_hooked = torch_api.saved_tensor_hooks(False)
        # In a reentrant checkpoint both passes need one layout, since dropout follows memory order.
        if torch_api.is_in_function_forward() or (torch_api.is_in_backward() and not is_hooked):
            serve = deferral.waiting()(serve)
        if is_hooked:  # a recomputation must save the same tensors
            op, arguments = f"fused {type(module).__name__}", (*args, *kwargs.values())
            served = recomputation.follow(op, arguments, settings.snapshot(), serve)
        else:
            served = serve()
        if served is not None:
            return served[0]
        try:
            return torch_modules.call_unfused(module, *args, **kwargs)
        except Exception:  # the call was at fault, and not the module
            self._refusals = {
                k: r
                for k, r in self._refusals.items()
                if "raises" not in r.reason and "cannot be recorded" not in r.reason
            }
            raise

    def _serve(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any] | None:
        found = _refusal_here() or self._find(module, args, kwargs)
        if isinstance(found, _Refusal):
            if tracing.open_traces:
                tracing.record(type(module).__name__, "fuse", None, f"not fused: {found.reason}")
            return None
        program, given = found
        if tracing.open_traces:
            tracing.record(type(module).__name__, "fuse", program.summary)
        return (program.run(given),)

    def _find(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Program, list[object]] | _Refusal:
        key = (module.training, ambient_state(), torch_modules.default_device())
        programs = self._programs.get(key, [])
        for program in programs:
            if (given := _matched(program, module, args, kwargs)) is not None:
                self._reused += 1
                if program is not programs[0]:
                    self._programs[key] = [program, *[p for p in programs if p is not program]]
                return program, given
        if (refusal := self._refusals.get(key)) and refusal.holds():
            # Other arguments than the first may decide among several programs.
            is_lasting = not refusal.hooked and (not self._programs or _is_one_tensor(args, kwargs))
            self._refused = self._likeness(module, args) if is_lasting else None
            return refusal
        if refusal := _obstacle(module, [*args, *kwargs.values()]):
            return refusal
        try:
            program = self._build(module, args, kwargs)
            if (given := _matched(program, module, args, kwargs)) is None:
                raise Unfusable("its state differs from thread to thread")
        except Unfusable as reason:
            self._refusals[key] = _Refusal(
                str(reason), reason.module if isinstance(reason, Hooked) else None
            )
            return self._refusals[key]
        self._programs[key], self._refused = [program, *programs], None
        return program, given

    def _build(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program:
        from stridewise.blocks.building import build  # only a first call needs the rules

        if self._built >= min(_FREE_PROGRAMS + self._reused // 2, _MAX_PROGRAMS):
            raise Unfusable("its sizes or its state change too often")
        try:
            program = build(module, args, kwargs, self._fuses)
        except Exception as error:
            raise Unfusable(
                str(notices.warn_of(error, "fusing", "The module runs as it was."))
            ) from None
        self._built += 1
        return program


def _refusal_here() -> _Refusal | None:
    """A program gives stock's layout, and the hooks may keep channels-last. A module may be fusable
    in only one of a reentrant checkpoint's passes, so where those differ it is fused in neither."""
    if not torch_modules.is_calling_plainly():
        return _Refusal("it is being compiled, traced or transformed")
    is_recomputed = torch_api.is_in_backward() and not settings.is_replaying()
    if (is_recomputed or torch_api.is_in_function_forward()) and recomputation.may_keep_layouts():
        return _Refusal("it is in a reentrant checkpoint, with keep_channels_last")
    return None


def _is_one_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return len(args) == 1 and not kwargs and type(args[0]) is Tensor


def _matched(
    program: Program, module: nn.Module, args: object, kwargs: object
) -> list[object] | None:
    with contextlib.suppress(Exception):  # an attribute or an item has gone
        return program.match(module, args, kwargs)
    return None


def _obstacle(module: nn.Module, arguments: list[object]) -> _Refusal | None:
    """What may be gone by the next call."""
    if is_intercepted(module) or torch_modules.has_global_hooks():
        return _Refusal("it has a hook, or a forward of its own")
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    if others := [
        type(each)
        for each in arguments
        if hasattr(each, "__torch_function__") and type(each) not in (Tensor, nn.Parameter)
    ]:
        return _Refusal(f"an argument is a {others[0].__name__}")
    if tensors and not any(t.is_cuda or (t.is_cpu and interpreting()) for t in tensors):
        return _Refusal("its arguments are not on a GPU")
    if tensors and not tensors[0].numel():
        return _Refusal("its input is empty")
    return None
