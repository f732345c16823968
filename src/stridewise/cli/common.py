"""What the commands share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

import typer

if TYPE_CHECKING:
    from stridewise.runtime.handle import Handle


def fail(message: str, status: int = 1) -> NoReturn:
    typer.echo(f"stridewise: {message}", err=True)
    raise typer.Exit(status)


def checked(kind: str, given: Sequence[str] | None, known: Sequence[str]) -> Sequence[str]:
    """The names that were given, or all that are known if none was."""
    for name in given or ():
        if name not in known:
            fail(f"unknown {kind} {name!r}: choose from {', '.join(known)}", 2)
    return given or known


def gpu_handle(purpose: str) -> Handle:
    import torch

    from stridewise.runtime.family import Unsupported
    from stridewise.runtime.handle import handle_for

    if not torch.cuda.is_available():
        fail(f"{purpose} needs a GPU, and PyTorch sees none. `stridewise demo` runs without one.")
    try:
        return handle_for(torch.cuda.current_device())
    except Unsupported as reason:
        fail(str(reason))
