"""Compiles kernels into Triton's disk cache in other processes.

Threads would spend two fifths of their time waiting for the GIL. The workers are plain
subprocesses of this module, so they never import the user's program, or PyTorch.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence

from stridewise.core.notices import dispensable
from stridewise.device.arch import Arch
from stridewise.runtime.jit.triton_api import KernelError, compile_variant
from stridewise.runtime.jit.variant import Variant

_MAX_IN_BACKGROUND = 8
_running: list[subprocess.Popen[bytes]] = []
_requested: set[tuple[Variant, str]] = set()


def _cores() -> int:
    """This process's share of the cores, since `torchrun` may have started several."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, (count or 1) // max(1, int(ranks) if ranks.isdecimal() else 1))


def _start(variants: Sequence[Variant], arch: Arch, output: int) -> subprocess.Popen[bytes] | None:
    if getattr(sys, "frozen", False):
        return None
    # Python's imports ignore an entry that is not a string, such as a `Path`.
    folders = [folder for folder in sys.path if folder and isinstance(folder, str)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(folders)}
    with dispensable("starting a compile worker"), tempfile.TemporaryFile() as job:
        pickle.dump((variants, arch), job)
        job.seek(0)
        command = [sys.executable, "-m", __name__]
        return subprocess.Popen(
            command, stdin=job, stdout=output, stderr=subprocess.DEVNULL, env=environment
        )
    return None


def room_in_background() -> int:
    _running[:] = [worker for worker in _running if worker.poll() is None]
    return min(_cores() // 2 - 1, _MAX_IN_BACKGROUND) - len(_running)


def compile_in_background(variants: Iterable[Variant], arch: Arch) -> None:
    """Precompiles kernels that may be needed soon, on spare cores. Nothing waits for them."""
    _in_background(variants, arch, min(room_in_background(), 2))


def compile_soon(variants: Iterable[Variant], arch: Arch) -> None:
    """Precompiles kernels that will be needed, however many workers are already running."""
    _in_background(variants, arch, min(_cores() // 2, _MAX_IN_BACKGROUND))


def _in_background(variants: Iterable[Variant], arch: Arch, most: int) -> None:
    new = [v for v in dict.fromkeys(variants) if (v, arch.name) not in _requested]
    count = min(most, len(new))
    for share in (new[i::count] for i in range(count)):
        if worker := _start(share, arch, subprocess.DEVNULL):
            _running.append(worker)
            _requested.update((variant, arch.name) for variant in share)


def compile_on_every_core(variants: Iterable[Variant], arch: Arch) -> Iterator[None]:
    """Yields as each is done. A failure is left for whoever loads that kernel to report."""
    wanted = list(dict.fromkeys(variants))
    count = min(_cores(), len(wanted))
    started = [_start(wanted[i::count], arch, subprocess.PIPE) for i in range(count)]
    workers = [worker for worker in started if worker]
    try:
        busy = [worker.stdout for worker in workers if worker.stdout]
        while busy:
            for output in list(busy):
                if output.readline():
                    yield
                else:
                    busy.remove(output)
    finally:
        _stop(workers)


def compiles(variant: Variant, arch: Arch) -> bool:
    """Whether it compiles. A subprocess tries, since LLVM aborts on an unknown architecture."""
    worker = _start([variant], arch, subprocess.DEVNULL)
    return worker is None or worker.wait() == 0


def _stop(workers: list[subprocess.Popen[bytes]]) -> None:
    for worker in workers:
        worker.kill()  # Triton renames a cache entry into place, so none is left half written
        worker.communicate()


def _work() -> int:
    """The exit status says whether any kernel compiled."""
    variants, arch = pickle.load(sys.stdin.buffer)
    status = 1
    for variant in variants:
        with contextlib.suppress(KernelError), contextlib.redirect_stdout(sys.stderr):
            compile_variant(variant, arch)
            status = 0
        print(flush=True)
    return status


atexit.register(_stop, _running)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
if __name__ == "__main__":
    sys.exit(_work())
