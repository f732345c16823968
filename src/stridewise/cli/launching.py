"""Runs a program as `python` would, and calls back once it has imported PyTorch.

Importing PyTorch any sooner would hide from it the variables that the program sets first.
"""

from __future__ import annotations

import importlib.util
import io
import os
import runpy
import sys
import types
import zipfile
from collections.abc import Callable
from importlib.machinery import ModuleSpec

_earlier_mains: list[types.ModuleType] = []  # ours is still running


class _AfterTorch:
    """A finder that lets the others find `torch`, and adds a step to its loading."""

    def __init__(self, action: Callable[[], object]) -> None:
        self._action, self._finding = action, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None:
            loader = spec.loader
            assert loader is not None
            load = loader.exec_module

            def exec_module(module: types.ModuleType) -> None:
                del loader.exec_module
                load(module)
                sys.meta_path.remove(self)
                self._action()

            loader.exec_module = exec_module  # type: ignore[method-assign]  # for this load only
        return spec


def after_torch(action: Callable[[], object]) -> None:
    if "torch" in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _AfterTorch(action))


def run_as_main(target: str, arguments: list[str], is_module: bool) -> None:
    """The program stays `__main__` to the end, for its threads and its exit handlers."""
    main = types.ModuleType("__main__")
    _earlier_mains.append(sys.modules.pop("__main__"))
    sys.modules["__main__"], sys.argv = main, [target, *arguments]
    path = os.path.abspath(target)
    if is_module or os.path.isdir(path) or zipfile.is_zipfile(path):
        sys.path[0] = os.getcwd() if is_module else path
        # What `python -m` itself calls. The public functions put `__main__` back afterwards.
        runpy._run_module_as_main(target if is_module else "__main__", is_module)  # type: ignore[attr-defined]
        return
    sys.path[0], main.__file__ = os.path.dirname(os.path.realpath(path)), path
    with io.open_code(path) as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, main.__dict__)
