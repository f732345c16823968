"""What a user calls a model."""

from __future__ import annotations

from torch import nn


def as_module(model: object) -> nn.Module:
    """A diffusers pipeline is no module, but lists its components."""
    if isinstance(model, nn.Module):
        return model
    components = getattr(model, "components", None)
    if not isinstance(components, dict):
        kind = type(model).__name__
        raise TypeError(f"model must be a torch.nn.Module or a diffusers pipeline, not {kind}")
    return nn.ModuleDict(
        {name: part for name, part in components.items() if isinstance(part, nn.Module)}
    )
