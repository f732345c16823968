"""The oldest PyTorch that we run on."""

from __future__ import annotations

import torch

from stridewise.core.errors import require

OLDEST_TORCH = (2, 9)


def is_supported() -> bool:
    # Only two numbers are compared, since a source build's "2.9.0a0" sorts before "2.9".
    return tuple(map(int, torch.__version__.split(".")[:2])) >= OLDEST_TORCH


def require_supported() -> None:
    oldest = ".".join(map(str, OLDEST_TORCH))
    require(
        is_supported(), f"torch {torch.__version__} is too old, and {oldest} or newer is needed"
    )
