"""Builds the core against the installed PyTorch, into the cache.

The compiler runs detached, so that even a short program leaves the core behind for the next one.
It holds a lock for as long as it runs, by which the ranks of a job share one build.
"""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import torch

from stridewise.core import notices, torch_api
from stridewise.core.errors import Unsupported, require
from stridewise.runtime import cache_files

SOURCES = Path(__file__).with_name("csrc")
_RETRY_SECONDS = 3600  # a build may have failed for want of memory or of disk space

# Takes the draft, the library and the log, and then the compiler's command. Its standard input is
# the lock, which the compiler does not inherit: a caching wrapper would leave it with its server.
_SCRIPT = """
draft=$1 library=$2 log=$3; shift 3
exec 9<&0
(
    "$@" -o "$draft" 9<&- > "$draft.log" 2>&1 && mv "$draft" "$library" || mv "$draft.log" "$log"
    rm -f "$draft" "$draft.log"
) < /dev/null &
"""


def flags() -> list[str]:
    """Those that a linter needs too."""
    headers = Path(torch.__file__).with_name("include")
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch_api.uses_cxx11_abi())}"
    # With these, PyTorch's headers include only the ops that they call. Not every build has them.
    lean = ["-DAT_PER_OPERATOR_HEADERS"] * (headers / "ATen" / "ops" / "empty.h").exists()
    return ["-std=c++20", abi, *lean, "-isystem", str(headers)]


def _command() -> list[str]:
    require(sys.platform == "linux", "the core is built only on Linux")
    chosen = shlex.split(os.environ.get("CXX", ""))
    names = chosen[:1] or ["g++", "clang++", "c++"]
    compiler = next(filter(None, map(shutil.which, names)), "")
    require(compiler, f"no C++ compiler is found: looked for {', '.join(names)}")
    options = ["-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden"]
    libraries = [f"-L{Path(torch.__file__).with_name('lib')}", "-lc10", "-ltorch_cpu"]
    return [compiler, *chosen[1:], *flags(), *options, str(SOURCES / "core.cpp"), *libraries]


@functools.cache
def _name() -> str:
    sources = [path.read_text("utf-8") for path in sorted(SOURCES.iterdir())]
    system = (platform.machine(), os.confstr("CS_GNU_LIBC_VERSION") if os.name == "posix" else "")
    return cache_files.digest([sources, torch.__version__, torch.version.git_version, system])


class Build:
    """Its methods raise `Unsupported` if there will be no library, and `OSError`."""

    def __init__(self) -> None:
        self.library = cache_files.cache_folder().absolute() / "core" / f"{_name()}.so"
        self._has_started = False

    def is_done(self, wait: bool = False, retry: bool = False) -> bool:
        """Starts the build if nobody has. `retry` disregards an earlier failure."""
        if self._exists():
            return True
        command = _command()
        log = self.library.with_suffix(f".{cache_files.digest(command)}.log")
        if wait and not log.exists():
            notices.tell_once("building the native core. It is cached for later runs.")
        with self._locked(wait) as lock:
            if lock is None:
                return False
            if self._exists():
                return True
            failed = log.exists() and time.time() - log.stat().st_mtime < _RETRY_SECONDS
            if self._has_started or (failed and not retry):
                raise Unsupported(
                    f"the compiler failed: see {log}" if failed else "the build was interrupted"
                )
            log.unlink(missing_ok=True)
            draft = self.library.with_suffix(f".{uuid.uuid4().hex}.tmp")
            subprocess.run(
                ["/bin/sh", "-c", _SCRIPT, "build", draft, self.library, log, *command],
                stdin=lock,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            self._has_started = True
        return wait and self.is_done(wait)

    def _exists(self) -> bool:
        """A library that is cut short would crash the process that loads it."""
        return self.library.exists() and cache_files.is_whole_elf(self.library.read_bytes())

    @contextlib.contextmanager
    def _locked(self, wait: bool) -> Iterator[IO[str] | None]:
        """Gives None while a compiler runs."""
        import fcntl

        self.library.parent.mkdir(parents=True, exist_ok=True)
        with self.library.with_suffix(".lock").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                is_ours = True
            except BlockingIOError:
                is_ours = False
            yield file if is_ours else None
