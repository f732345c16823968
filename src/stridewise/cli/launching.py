"""Runs a program as `python` or the shell would."""

from __future__ import annotations

import builtins
import io
import os
import runpy
import shutil
import signal
import subprocess
import sys
import types
import zipfile

_earlier_mains: list[types.ModuleType] = []  # kept alive, since our own `__main__` still runs


def command_for(target: str) -> str | None:
    """The executable that the target names, unless it is a script for this process to run."""
    if not os.path.exists(target):
        return shutil.which(target)
    if not os.path.isfile(target) or target.endswith(".py") or not os.access(target, os.X_OK):
        return None
    with open(target, "rb") as file:
        line = file.readline(256)
    is_foreign = line.startswith((b"#!", b"\x7fELF", b"MZ")) and b"python" not in line
    return os.path.abspath(target) if is_foreign else None


def launch(target: str, arguments: list[str], is_module: bool) -> None:
    if is_module or (command := command_for(target)) is None:
        _run_as_main(target, arguments, is_module)
    elif sys.platform == "win32":  # there, `exec` does not keep the process
        sys.exit(subprocess.call([command, *arguments]))
    else:
        # Python ignores these signals, and a shell does not.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execv(command, [target, *arguments])
        except OSError as error:
            sys.exit(f"cannot run {command!r}: {error.strerror}")


def _run_as_main(target: str, arguments: list[str], is_module: bool) -> None:
    """The program stays `__main__` to the end, for its threads and its exit handlers."""
    main = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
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
