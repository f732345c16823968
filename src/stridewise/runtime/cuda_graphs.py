"""Turns a plan's launches into one CUDA graph, once they keep coming back with the same addresses.

In a loop, PyTorch's allocator hands out the same addresses step after step. A graph runs the very
same kernels on the very same arguments, and costs the host what one launch does.

Only the default stream is served, since the program can never be capturing that one.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import Any

from stridewise.runtime.cuda_driver import DriverKernel, check, driver

Launches = Sequence[tuple[DriverKernel, Any]]  # each with the launcher that it has bound

_SIGHTINGS = 3  # before a graph is made
_MOST_GRAPHS = 512  # each holds 117 KB of an H100's memory, outside PyTorch's allocator
# Making one takes up to 120 microseconds, so at worst that adds 8 to each call that has none.
_NOTES_A_SWEEP = 16 * _MOST_GRAPHS
_RELAXED = 2  # of CUstreamCaptureMode

_discarded: list[c_void_p] = []


@contextlib.contextmanager
def _beside_any_capture() -> Iterator[None]:
    """Otherwise the driver's allocations would ruin a capture on another thread."""
    mode = c_int(_RELAXED)
    driver().cuThreadExchangeStreamCaptureMode(byref(mode))
    try:
        yield
    finally:
        driver().cuThreadExchangeStreamCaptureMode(byref(mode))


class Graph:
    """`launch()` gives the driver's status."""

    used = False  # since the last sweep

    def __init__(self, launches: Launches, addresses: Sequence[int]) -> None:
        cuda, graph, last, self._ready = driver(), c_void_p(), c_void_p(), c_void_p()
        with _beside_any_capture():
            while _discarded:
                cuda.cuGraphExecDestroy(_discarded.pop())
            check(cuda.cuGraphCreate(byref(graph), 0), "making a graph")
            try:
                for kernel, launch in launches:
                    launch(addresses, 0, functools.partial(kernel.add_node, graph, last))
                status = cuda.cuGraphInstantiateWithFlags(byref(self._ready), graph, c_uint64(0))
                check(status or cuda.cuGraphUpload(self._ready, None), "making a graph")
            finally:
                cuda.cuGraphDestroy(graph)
        self.launch = functools.partial(cuda.cuGraphLaunch, self._ready, None)

    def __del__(self, discard: Callable[[c_void_p], None] = _discarded.append) -> None:
        if self._ready:  # this may run at any time, also when the driver must not be called
            discard(self._ready)


class Replays:
    """Now and then it forgets the graphs that are out of use, which makes room for others."""

    def __init__(self) -> None:
        self.graphs: dict[Hashable, Graph] = {}
        self._sightings: dict[Hashable, int] = {}
        self._notes, self._room = 0, _MOST_GRAPHS
        self._lock = threading.Lock()

    def replay(self, key: Hashable) -> bool:
        """Whether it has started the launches that the key stands for."""
        graph = self.graphs.get(key)
        if graph is None or graph.launch():
            return False
        graph.used = True
        return True

    def note(self, key: Hashable, launches: Launches, addresses: Sequence[int]) -> None:
        """These have just been launched one by one."""
        self._notes += 1
        if self._notes > _NOTES_A_SWEEP:
            self._sweep()
        self._sightings[key] = count = self._sightings.get(key, 0) + 1
        if count < _SIGHTINGS or key in self.graphs or len(self.graphs) >= self._room:
            return
        with self._lock:
            try:
                self.graphs[key] = Graph(launches, addresses)
            except RuntimeError:  # for want of memory, say; single launches do just as well
                self._room = 0

    def _sweep(self) -> None:
        with self._lock:
            self._notes, self._sightings = 0, {}
            self.graphs = {key: graph for key, graph in self.graphs.items() if graph.used}
            for graph in self.graphs.values():
                graph.used = False


replays = Replays()
