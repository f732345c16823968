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
_MOST_KNOWN = 4096
# Making one takes 120 microseconds on an H100's host, and a replay saves 10 or more.
_REPLAYS_A_GRAPH = 16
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
    """Past the first `_MOST_KNOWN` graphs, each has to be paid for by replays."""

    def __init__(self) -> None:
        self.graphs: dict[Hashable, Graph] = {}
        self._sightings: dict[Hashable, int] = {}
        self._credit: float = _MOST_KNOWN * _REPLAYS_A_GRAPH
        self._lock = threading.Lock()

    def replay(self, key: Hashable) -> bool:
        """Whether it has started the launches that the key stands for."""
        graph = self.graphs.get(key)
        if graph is None or graph.launch():
            return False
        self._credit += 1
        return True

    def note(self, key: Hashable, launches: Launches, addresses: Sequence[int]) -> None:
        """These have just been launched one by one."""
        if len(self._sightings) >= 2 * _MOST_KNOWN:
            self._sightings.clear()
        self._sightings[key] = count = self._sightings.get(key, 0) + 1
        if count < _SIGHTINGS or self._credit < _REPLAYS_A_GRAPH:
            return
        with self._lock:
            if len(self.graphs) >= _MOST_KNOWN:
                self.graphs.clear()
            self._credit -= _REPLAYS_A_GRAPH
            try:
                self.graphs[key] = Graph(launches, addresses)
            except RuntimeError:  # for want of memory, say; single launches do just as well
                self._credit = float("-inf")


replays = Replays()
