"""The oldest PyTorch that we run on."""

from __future__ import annotations

import torch

OLDEST_TORCH = (2, 9)


def unsupported_reason() -> str | None:
    """Why we cannot run on the PyTorch that is installed, if we cannot."""
    # Only two numbers are compared, since a source build's "2.9.0a0" sorts before "2.9".
    if tuple(map(int, torch.__version__.split(".")[:2])) >= OLDEST_TORCH:
        return None
    oldest = ".".join(map(str, OLDEST_TORCH))
    return f"torch {torch.__version__} is too old, and {oldest} or newer is needed"
