"""From a module's call to its program: record, rewrite, compare, lower and write."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

from stridewise.blocks import calls, comparison, lowering
from stridewise.blocks.program import Ending, Program, guard_lines, written
from stridewise.blocks.recording import Recorder, ambient_state
from stridewise.blocks.source import Source
from stridewise.blocks.state import State, Unfusable
from stridewise.blocks.watch import Watch
from stridewise.core import notices, torch_modules
from stridewise.fusion import filters, reading, rules, steps
from stridewise.fusion.nodes import value
from stridewise.runtime import isolation, settings
from stridewise.runtime.dispatch.tracing import LAYOUTS_ALONE


@functools.cache
def _worker(process: int) -> ThreadPoolExecutor:
    """One thread, since a recording changes state for a moment. It must also last: where there is
    no GPU, fake tensors leave PyTorch a pointer into the thread that first made them.
    `process` only keys the cache, so that a forked child gets a thread of its own."""
    return ThreadPoolExecutor(1, "stridewise-fuse")


def build(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], fuses: bool) -> Program:
    """Raises `Unfusable`. It works on a thread of its own, which has none of this one's modes,
    hooks and profilers."""
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    ambient = (ambient_state(), torch_modules.default_device(), device)

    def work() -> Program | Unfusable:
        try:
            with _as_in(*ambient), settings.passing_on(), isolation.relaxed_capture():
                return _build(module, args, kwargs, fuses)
        except Unfusable as reason:
            return reason.with_traceback(None)  # which would keep the arguments alive

    built = _worker(os.getpid()).submit(work).result()
    if isinstance(built, Unfusable):
        raise built
    return built


@contextlib.contextmanager
def _as_in(
    ambient: tuple[Any, ...], default: torch.device | None, device: int | None
) -> Iterator[None]:
    records, infers, on_cuda, on_cpu, _ = ambient
    with contextlib.ExitStack() as stack:
        if device is not None:
            stack.enter_context(torch.cuda.device(device))
        if default is not None:
            stack.enter_context(default)
        stack.enter_context(torch.inference_mode(infers))
        stack.enter_context(torch.set_grad_enabled(records))
        for kind, dtype in (("cuda", on_cuda), ("cpu", on_cpu)):
            if dtype:
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
        stack.callback(gc.enable if gc.isenabled() else gc.disable)
        gc.disable()  # the watch would take a finaliser for the module's code
        yield


def _recorded(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], state: State
) -> tuple[Recorder, Ending]:
    watch = Watch(state)
    recorder = Recorder(state, watch)
    try:
        with recorder:
            sys.setprofile(watch)
            try:
                result = torch_modules.call_unfused(module, *args, **kwargs)
            finally:
                sys.setprofile(None)
    except Exception as error:
        notices.raise_if_interruption(error)
        raise watch.failure or Unfusable(f"it raises {type(error).__name__}") from None
    finally:
        changes = state.roll_back()
    if watch.failure:
        raise watch.failure
    if any(map(vars, recorder.results)):
        raise Unfusable("it sets an attribute of a tensor")
    return recorder, Ending(state, recorder, result, changes)


def _require_none_kept(recorder: Recorder) -> None:
    results = [weakref.ref(tensor) for tensor in recorder.results]
    recorder.results.clear()
    if any(result() is not None for result in results):
        gc.collect()
    if any(result() is not None for result in results):
        raise Unfusable("it keeps a tensor somewhere")


def _build(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], fuses: bool
) -> Program:
    state = State(source := Source())
    state.add_root(args, "args", True)
    state.add_root(kwargs, "kwargs", True)
    argument_lines = len(state.lines)
    state.add_root(module, "module", False)
    recorder, ending = _recorded(module, args, kwargs, state)
    _require_none_kept(recorder)
    graph = recorder.graph
    graph.output(tuple(ending.outputs))
    comparison.remember(graph)
    reading.find_steps(graph, is_compiled=False)
    fired = rules.fuse(graph, lowering.rules_that_lose(graph)) if fuses else Counter[str]()
    if not (fired or any(node.target is steps.convolution for node in graph.nodes)):
        raise Unfusable("nothing in it can be fused")
    comparison.require_same(graph)
    # A filter is split where the pieces of a `cat` meet, and only an image's channels are guarded.
    splits = graph.find_nodes(op="call_function", target=filters.input_channels)
    recorder.needs_its_sizes |= any(value(node).dim() == 3 for node in splits)
    buffers = {id(t) for t in module.buffers() if not t.requires_grad}
    parameters = {
        node
        for node, t in recorder.inputs.items()
        if isinstance(t, nn.Parameter) or id(t) in buffers
    }
    is_one_step = sum(node.target in steps.ALL for node in graph.nodes) == 1
    fired += lowering.lower(graph, parameters)
    if not lowering.gains_time(graph, is_one_step and not fired):
        raise Unfusable("fusing it would save less time than its guards take")
    recorder.needs_its_sizes |= any(node.target is calls.with_strides for node in graph.nodes)
    summary = ", ".join([f"{count} {rule}" for rule, count in fired.items()]) or LAYOUTS_ALONE
    return written(graph, source, guard_lines(state, recorder, argument_lines), ending, summary)
