"""Switches Stridewise on in a child of `stridewise run`, if that ever imports PyTorch."""

import os
import sys


def _switch_on() -> None:
    """This may be a Python that lacks Stridewise, or is too old for it."""
    try:
        from stridewise.cli.program import switch_on
    except Exception as error:
        if sys.stderr is not None:
            sys.stderr.write(f"stridewise: it is off in {sys.executable}: {error}\n")
    else:
        switch_on()


def _start() -> None:
    """Installs the import hook, and then gives way to the `sitecustomize` that this one shadows."""
    after_import = __import__("stridewise_import_hook").after_import
    after_import("torch", _switch_on)
    here, this = os.path.dirname(os.path.abspath(__file__)), sys.modules.pop(__name__)
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _start()
