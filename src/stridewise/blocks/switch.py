"""`fuse` and `unfuse`."""

from __future__ import annotations

import functools
from typing import TypeVar

import torch
from torch import nn

from stridewise.blocks.block import Block, resting
from stridewise.core import versions
from stridewise.core.torch_modules import CALL_OVERRIDE
from stridewise.eager import first_calls, guards
from stridewise.eager.models import as_module
from stridewise.runtime.native import activation

Model = TypeVar("Model")


def fuse(model: Model) -> Model:
    """Make a model, or each model of a diffusers pipeline, run with fused kernels, and return it.

    The first call of each kind records what the model's `forward` does. A module that cannot be
    recorded runs as it was, and its children are tried. `stridewise.trace()` says why.
    """
    modules = as_module(model).modules()
    if versions.is_supported():
        _install()
        for module in modules:
            _attach(module)
    return model


def unfuse(model: Model) -> Model:
    """Undo `fuse`, and return the model."""
    for module in as_module(model).modules():
        _detach(module)
    return model


def fuse_every_model(fuses: bool = True) -> None:
    """From now on, each module is fused when it is first called. If `fuses` is false, no rule is
    applied, and the module only keeps its activations in channels-last.

    The weights are never converted. In a program that does not expect that, a `view` could raise,
    and a write through `weight.flatten()` would be lost.
    """
    if versions.is_supported():
        _install()
        first_calls.add(functools.partial(_attach, fuses=fuses))


def _attach(module: nn.Module, fuses: bool = True) -> None:
    """A module that has been compiled stays so. PyTorch's own layers are one call each."""
    if isinstance(vars(module).get(CALL_OVERRIDE), Block | None):
        vars(module)[CALL_OVERRIDE] = None if _is_layer(module) else Block(module, fuses)


def _is_layer(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule | nn.Sequential):
        return isinstance(module, torch.jit.ScriptModule)
    return (getattr(type(module).forward, "__module__", None) or "").startswith("torch.")


def _detach(module: nn.Module) -> None:
    resting.pop(id(module), None)
    if isinstance(vars(module).get(CALL_OVERRIDE), Block | None):
        vars(module)[CALL_OVERRIDE] = None  # which `fuse_every_model` respects too


@functools.cache
def _install() -> None:
    activation.start()
    guards.install()
