"""Turns a solution's launches into one CUDA graph, once they recur with the same addresses.

In a loop, PyTorch's allocator hands out the same addresses step after step. A graph runs the very
same kernels on the very same arguments, and costs the host what one launch does.

Graphs are used only on the default stream, since a program can never capture that stream.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from ctypes import byref, c_uint64, c_void_p
from typing import cast

from stridewise.runtime.isolation import relaxed_capture
from stridewise.runtime.jit.triton_api import BoundKernel, Scalars
from stridewise.runtime.launch.cuda_driver import DriverKernel, check, driver

_SIGHTINGS = 3  # launches with the same addresses before a graph is made
_MAX_GRAPHS = 512  # each holds 117 KB of an H100's memory, outside PyTorch's allocator
# On average, at most one graph is made in this many calls. Making one takes up to 120
# microseconds, so that adds at worst 8 to each call.
_CALLS_A_GRAPH = 16
_MAX_SIGHTED = 8192

_discarded: list[c_void_p] = []


class Graph:
    """An instantiated CUDA graph. `launch()` returns the driver's status."""

    used = 0  # the call count at its last replay

    def __init__(
        self, launches: Sequence[BoundKernel], addresses: Sequence[int], scalars: Scalars
    ) -> None:
        cuda, graph, last, self._ready = driver(), c_void_p(), c_void_p(), c_void_p()
        with relaxed_capture():
            while _discarded:
                cuda.cuGraphExecDestroy(_discarded.pop())
            check(cuda.cuGraphCreate(byref(graph), 0), "making a graph")
            try:
                for bound in launches:
                    submit = functools.partial(
                        cast("DriverKernel", bound.kernel).add_node, graph, last
                    )
                    cast("Callable[..., None]", bound.launch)(addresses, scalars, 0, submit)
                status = cuda.cuGraphInstantiateWithFlags(byref(self._ready), graph, c_uint64(0))
                check(status or cuda.cuGraphUpload(self._ready, None), "making a graph")
            finally:
                cuda.cuGraphDestroy(graph)
        self.launch = functools.partial(cuda.cuGraphLaunch, self._ready, None)

    def __del__(self, discard: Callable[[c_void_p], None] = _discarded.append) -> None:
        if self._ready:  # destroyed later: `__del__` may run when the driver must not be called
            discard(self._ready)


class Replays:
    """The cache of graphs. When it is full, a new graph evicts only one that has been idle since
    the newcomer was first seen. So a new loop soon has its graphs, and a loop with too many keeps
    its first ones."""

    def __init__(self) -> None:
        self.graphs: dict[Hashable, Graph] = {}
        self._sightings: dict[Hashable, list[int]] = {}  # the call counts at recent launches
        self._calls = 0
        # A rate limit: each attempt at a graph adds a debt of `_CALLS_A_GRAPH` calls, and this is
        # the call count at which the debt will be paid off.
        self._paid_off = 0.0
        self._lock = threading.Lock()

    def replay(self, key: Hashable) -> bool:
        """Launches the key's graph if there is one, and returns whether it did."""
        self._calls += 1
        graph = self.graphs.get(key)
        if graph is None or graph.launch():
            return False
        graph.used = self._calls
        return True

    def note(
        self,
        key: Hashable,
        launches: Sequence[BoundKernel],
        addresses: Sequence[int],
        scalars: Scalars,
    ) -> None:
        """Counts a run of separate launches, and makes their graph once they recur enough."""
        if len(self._sightings) > _MAX_SIGHTED:
            self._sightings = {}
        seen = self._sightings.setdefault(key, [])
        seen.append(self._calls)
        if len(seen) < _SIGHTINGS:
            return
        del seen[:-_SIGHTINGS]
        with self._lock:
            if key in self.graphs or not (self._may_try() and self._make_room(seen[0])):
                return
            try:
                self.graphs[key] = graph = Graph(launches, addresses, scalars)
                graph.used = self._calls
            except Exception:  # such as no memory: stop making graphs, which are optional
                self._paid_off = math.inf

    def _may_try(self) -> bool:
        if self._paid_off >= self._calls + _MAX_GRAPHS * _CALLS_A_GRAPH:
            return False
        self._paid_off = max(self._paid_off, self._calls) + _CALLS_A_GRAPH
        return True

    def _make_room(self, since: int) -> bool:
        if len(self.graphs) >= _MAX_GRAPHS:
            oldest, graph = min(self.graphs.items(), key=lambda item: item[1].used)
            if graph.used >= since:
                return False
            del self.graphs[oldest]
        return True


replays = Replays()
