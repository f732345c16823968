"""Applies the options of `run`, `tune` and `warm` in each process of a program."""

from __future__ import annotations

import functools
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import stridewise
from stridewise.core import notices
from stridewise.runtime.jit.pool import RUN_VARIABLE
from stridewise.runtime.settings import BACKENDS

_BOOTSTRAP = str(Path(__file__).with_name("bootstrap"))


class Options(NamedTuple):
    backend: str | None = None
    channels_last: bool = False
    fuse: bool = False
    compile: bool = False
    wait: bool = False
    report: bool = False
    report_file: str | None = None
    budget: float | None = None  # seconds of tuning for each problem; None does not tune
    is_first: bool = True  # whether no ancestor of this process has imported PyTorch


def pass_on(options: Options) -> None:
    """Gives the options to this process, and to every Python that it starts."""
    os.environ[RUN_VARIABLE] = json.dumps(options._asdict())
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([_BOOTSTRAP, *paths]))


@functools.cache  # it is called twice under `warm`, and when one `run` starts another
def switch_on() -> None:
    """Applies the options as PyTorch's import ends. A failure here must not fail that import."""
    if not os.environ.get(RUN_VARIABLE):
        return
    with notices.dispensable("switching on"):
        options = Options(**json.loads(os.environ[RUN_VARIABLE]))
        os.environ[RUN_VARIABLE] = json.dumps(options._replace(is_first=False)._asdict())
        _enable(options)
        if options.is_first:
            _tell_if_idle()
        if options.fuse or options.channels_last:
            from stridewise.blocks.switch import fuse_every_model

            fuse_every_model(options.fuse)
        if options.compile:
            _compile_with_our_backend()
        if options.report:
            from stridewise.cli.report import report_at_the_end

            report_at_the_end(options.report_file, options.is_first)


def _enable(options: Options) -> None:
    backend, tune = options.backend, options.budget is not None
    if backend is not None and backend not in BACKENDS:  # a library's name suits only some families
        os.environ["STRIDEWISE_BACKEND"], backend = backend, None
    keep = options.channels_last
    stridewise.enable(backend=backend, keep_channels_last=keep, tune=tune, wait=options.wait)
    if options.budget is not None:
        from stridewise.runtime.tuning import tuner

        tuner.budget_seconds = options.budget


def _tell_if_idle() -> None:
    """Says so if there is no GPU. One that we cannot use is reported at its first call."""
    import torch

    from stridewise.runtime.handle import interpreting

    if not interpreting() and not torch.cuda.device_count():
        has_driver = torch.version.cuda or torch.version.hip
        why = "no GPU is visible" if has_driver else "this PyTorch is built for the CPU alone"
        notices.tell(f"{why}, so the program runs on PyTorch's own kernels.")


def _compile_with_our_backend() -> None:
    import torch

    original = torch.compile

    @functools.wraps(original)
    def compile(*args: Any, backend: Any = None, **kwargs: Any) -> Any:
        if backend is None or backend == "inductor":
            from stridewise.compiler.backend import compile_graph as backend
        return original(*args, backend=backend, **kwargs)

    torch.compile = compile
