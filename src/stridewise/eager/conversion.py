"""Puts a model's convolution weights into channels-last, and back.

A model that version 0.1.0 pickled names `_after_loading` and `_before_forward`, so both stay here.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils import parametrize

from stridewise.core.view import dense_strides
from stridewise.eager import exclusion, guards, local_hooks, optimizer_state
from stridewise.eager.models import as_module

Model = TypeVar("Model")
Exclusion = nn.Module | type[nn.Module] | str

_MARK = "_keeps_channels_last"  # on a converted module, and all that a pickle of it has of ours
_STORED_MARK = "_stridewise_channels_last"  # the mark in a pickle of version 0.1.0
_PATCH_CHANNELS = 16  # a patch embedding has no more


def channels_last(
    model: Model,
    optimizer: torch.optim.Optimizer | None = None,
    exclude: Iterable[Exclusion] | Exclusion = (),
) -> Model:
    """Convert the weights of a model's 1-D, 2-D and 3-D convolutions in place, and return it.

    Use it with `enable(keep_channels_last=True)`. Each Parameter stays the object that it was, and
    its gradient is converted with it. If anything fails, nothing is changed.

    Args:
        model: a module or a diffusers pipeline. Its other parameters, and its patch embeddings,
            are left alone.
        optimizer: its state is converted at once. Any other's follows before its next step.
        exclude: modules, module types or submodule names that are to stay channels-first: their
            weights, inputs and outputs.
    """
    root = _checked(model, optimizer)
    install()
    excluded = _excluded(root, exclude)
    inside = {module for outer in excluded for module in outer.modules()}
    convolutions = [m for m in root.modules() if isinstance(m, _ConvNd)]
    wanted = [m for m in convolutions if m not in inside and not _embeds_patches(m)]
    undone = [m for m in convolutions if m in inside]
    _convert(optimizer, wanted, undone)
    for module in root.modules():
        exclusion.mark(module, module in excluded)
    return model


def channels_first(model: Model, optimizer: torch.optim.Optimizer | None = None) -> Model:
    """Undo `channels_last`, as saving with safetensors needs."""
    root = _checked(model, optimizer)
    _convert(optimizer, [], [m for m in root.modules() if isinstance(m, _ConvNd)])
    for module in root.modules():
        exclusion.mark(module, False)
    return model


def install() -> None:
    """What converted weights need for the rest of the process, even while we are disabled."""
    guards.install()
    optimizer_state.install()
    _restore_hooks_on_unpickling()


@functools.cache
def _restore_hooks_on_unpickling() -> None:
    restore = _ConvNd.__setstate__

    @functools.wraps(restore)
    def restore_with_hooks(self: _ConvNd, state: dict[str, object]) -> None:
        restore(self, state)
        if _MARK in state or _STORED_MARK in state:
            _forget(self)
            _remember(self)

    _ConvNd.__setstate__ = restore_with_hooks  # type: ignore[method-assign]


def _checked(model: object, optimizer: object) -> nn.Module:
    root = as_module(model)
    if optimizer is not None and not hasattr(optimizer, "state"):
        raise TypeError(f"optimizer must be an optimizer, not {type(optimizer).__name__}")
    if any(isinstance(module, torch.jit.ScriptModule) for module in root.modules()):
        raise TypeError("a TorchScript module cannot be converted: convert it before scripting it")
    return root


def _excluded(model: nn.Module, exclude: Iterable[Exclusion] | Exclusion) -> set[nn.Module]:
    named = dict(model.named_modules(remove_duplicate=False))
    found: set[nn.Module] = set()
    for entry in [exclude] if isinstance(exclude, (str, type, nn.Module)) else exclude:
        if isinstance(entry, type):
            found.update([module for module in named.values() if isinstance(module, entry)])
        elif not isinstance(entry, (str, nn.Module)):
            raise TypeError(f"cannot exclude {entry!r}: give a module, a module type or a name")
        elif (module := named.get(entry) if isinstance(entry, str) else entry) in named.values():
            assert module is not None
            found.add(module)
        else:
            what = repr(entry) if isinstance(entry, str) else f"this {type(entry).__name__}"
            raise ValueError(f"cannot exclude {what}: the model has no such submodule")
    return {called for module in found for called in _callable(module)}


def _callable(module: nn.Module) -> Iterator[nn.Module]:
    """The module; or for a container, which is never called, what it holds."""
    if isinstance(module, (nn.ModuleList, nn.ModuleDict)):
        for child in module.children():
            yield from _callable(child)
    else:
        yield module


def _embeds_patches(module: _ConvNd) -> bool:
    """It is one matrix product in the layout of its input, which another order would only slow."""
    tiles = module.stride == module.kernel_size and max(module.stride) > 1
    plain = module.groups == 1 and not module.transposed
    unpadded = module.padding == "valid" or not any(module.padding)
    return tiles and plain and unpadded and module.in_channels <= _PATCH_CHANNELS


def _laid_out(tensor: Tensor, last: bool) -> Tensor:
    """Dimensions of size 1 too get the strides by which PyTorch knows the layout."""
    strides = dense_strides(tensor.shape, last)
    if tensor.stride() == strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _data_of(tensor: Tensor, last: bool) -> Tensor:
    with torch.inference_mode(tensor.is_inference()):
        return _laid_out(tensor.data, last)


def _stored_weight(module: nn.Module) -> Tensor | None:
    """None if the weight is computed on each call, as by weight norm."""
    return module._parameters.get("weight")


def _weights(module: _ConvNd) -> Iterator[Tensor]:
    """Its weight, and the parameters of that shape from which one is computed."""
    for parameter in module.parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise ValueError("a lazy convolution has no weight yet: run the model once first")
        if parameter.shape[2:] == module.kernel_size:
            yield parameter


def _with_weight(weight: Tensor, optimizer: torch.optim.Optimizer | None) -> Iterator[Tensor]:
    state = optimizer.state.get(weight, {}) if optimizer is not None else {}
    yield weight
    if weight.grad is not None:
        yield weight.grad
    yield from (value for value in state.values() if optimizer_state.is_elementwise(value, weight))


def _convert(
    optimizer: torch.optim.Optimizer | None, last: list[_ConvNd], first: list[_ConvNd]
) -> None:
    """Makes every copy before it changes anything. A weight in both lists is channels-first."""
    layouts = dict.fromkeys(last, True) | dict.fromkeys(first, False)
    weights = {w: layout for module, layout in layouts.items() for w in _weights(module)}
    changes: list[tuple[Tensor, Tensor]] = []
    copies: dict[object, Tensor] = {}  # so that tensors that share their memory go on doing so
    for weight, layout in weights.items():
        for tensor in _with_weight(weight, optimizer):
            if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
                raise TypeError(
                    f"a weight or its gradient is a {type(tensor).__name__} "
                    f"({tensor.layout}): convert the model before sharding or quantising it"
                )
            key = (tensor.data_ptr() or id(tensor), tensor.device, tensor.shape, tensor.stride())
            if key not in copies:
                copies[key] = _data_of(tensor, layout)
            changes.append((tensor, copies[key]))
    for tensor, data in changes:
        tensor.data = data
    optimizer_state.layouts_changed()
    for module, layout in layouts.items():
        _forget(module)
        if layout and all(weights[weight] for weight in _weights(module)):
            _remember(module)


class _ChannelsLast(nn.Module):
    """The last step of a parametrized weight."""

    def forward(self, weight: Tensor) -> Tensor:
        return _laid_out(weight, True)

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight


def _before_forward(module: Any, inputs: object) -> None:
    """Follows the hook of `torch.nn.utils.weight_norm` and its like."""
    if _stored_weight(module) is None:
        module.weight = _laid_out(module.weight, True)
    else:  # that hook has been removed, and has left a new weight
        _after_loading(module, None)


def _after_loading(module: Any, keys: object) -> None:
    """`load_state_dict(assign=True)` brings the checkpoint's layout."""
    for weight in _weights(module):
        if weight.stride() != dense_strides(weight.shape, True):
            weight.data = _data_of(weight, True)
            optimizer_state.layouts_changed()


def _remember(module: Any) -> None:
    module.register_load_state_dict_post_hook(_after_loading)
    local_hooks.keep_local(module._load_state_dict_post_hooks, _after_loading)
    if parametrize.is_parametrized(module, "weight"):
        module.parametrizations.weight.append(_ChannelsLast())  # PyTorch refuses to pickle these
    elif _stored_weight(module) is None and module._forward_pre_hooks:
        module.register_forward_pre_hook(_before_forward)
        local_hooks.keep_local(module._forward_pre_hooks, _before_forward)
    setattr(module, _MARK, True)


def _forget(module: Any) -> None:
    for mark in (_MARK, _STORED_MARK):
        module.__dict__.pop(mark, None)
    local_hooks.remove(module._load_state_dict_post_hooks, _after_loading)
    local_hooks.remove(module._forward_pre_hooks, _before_forward)
    steps = module.parametrizations.weight if parametrize.is_parametrized(module, "weight") else []
    for index in reversed(range(len(steps))):
        if isinstance(steps[index], _ChannelsLast):
            del steps[index]


# Unpickling a model that names this module imports it, and runs nothing else of ours.
install()
