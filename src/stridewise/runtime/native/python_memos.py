"""Memos for a program that has no core. They spare a repeated call all but its guards and launches.

Such a memo has one step, which is a plan or stock's kernel. As in `memos.py`, tensors are followed
by identity, so a call that does any more is served in full each time. The guards are chosen so that
most of their work is done in C.
"""

from __future__ import annotations

import functools
import marshal
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any, NamedTuple

from torch import Tensor

from stridewise.core import torch_api
from stridewise.core.cache import Cache
from stridewise.core.view import VECTOR_BYTES
from stridewise.runtime import settings
from stridewise.runtime.launch.plan import Arguments, NoWorkspace
from stridewise.runtime.native import core, memos

_MAX_ALIKE = 8  # memos under one key, which only their checks tell apart


class _Memo(NamedTuple):
    check: Callable[..., bool]  # whether tensors are like those that it was made for
    step: Callable[[Arguments], Any] | None = None  # None if the call has to be served in full
    given: Sequence[object] = ()  # the step's arguments, without the tensors
    sources: Sequence[tuple[int, int]] = ()  # each tensor's position there, and among the call's
    # Which of the step's results the call returns: all as they are, one, or several.
    returned: int | Sequence[int] | None = None


_table: Cache[tuple[_Memo, ...]] = Cache()


@functools.lru_cache(1024)
def _masks(kinds: tuple[type, ...]) -> tuple[list[bool], list[bool]]:
    """Of the tensors, and of the other arguments."""
    tensors = [issubclass(kind, Tensor) for kind in kinds]
    return tensors, [not is_tensor for is_tensor in tensors]


def kernel_for(
    serve: Callable[..., Any], is_composite: bool, switches: Callable[[], Hashable]
) -> Callable[[Arguments, dict[str, Any]], Any]:
    """Puts memos in front of a hook's Python kernel. A composite's gets the dispatch keys first."""

    def in_full(args: Arguments, kwargs: dict[str, Any]) -> Any:
        """Its steps are dropped, so that a hook further out does not take them for its own."""
        result, _ = memos.with_steps(lambda: serve(*args, **kwargs))
        return result

    def kernel(args: Arguments, kwargs: dict[str, Any]) -> Any:
        state, raw, key = core.state, args, None
        if is_composite:
            raw = args[1:]
            if not torch_api.is_plain_call(args[0]) or torch_api.may_be_checkpointed():
                return in_full(args, kwargs)
        if state and not (torch_api.has_torch_function(raw) or settings.any_thread_has_context()):
            of_tensors, of_others = _masks(kinds := tuple(map(type, raw)))
            tensors = [*compress(raw, of_tensors)]
            try:
                # As bytes, 0.0 differs from -0.0. Version 2 does not depend on reference counts.
                others = marshal.dumps((kwargs, *compress(raw, of_others)), 2)
                offsets = [(tensor.data_ptr() or 1) % VECTOR_BYTES for tensor in tensors]
                key = (serve, state, switches(), kinds, others, tensors[0].shape, *offsets)
                key += (tensors[1].shape,) if len(tensors) > 1 else ()
            except (RuntimeError, ValueError):  # such as a tensor with no memory, or a dtype
                key = None
        if key is None:
            return in_full(args, kwargs)
        for check, step, constants, sources, returned in (alike := _table.get(key) or ()):
            if not check(*tensors):
                continue
            if step is None:
                return in_full(args, kwargs)
            given = [*constants]
            for place, source in sources:
                given[place] = tensors[source]
            try:
                results = step(given)
            except NoWorkspace:
                return in_full(args, kwargs)
            if returned is None:
                return results
            if isinstance(returned, int):
                return results[returned]
            return tuple([results[i] for i in returned])
        result, steps = memos.with_steps(lambda: serve(*args, **kwargs))
        # The next call may have two tensors where this one has the same twice.
        is_usual = len(set(map(id, tensors))) == len(tensors) and torch_api.are_plain(*tensors)
        if is_usual and (core.state, switches()) == key[1:3]:
            _table.put(key, (_memo_of(steps, tensors, result), *alike[: _MAX_ALIKE - 1]))
        return result

    return kernel


def _memo_of(steps: Sequence[memos.Step | None], tensors: list[Tensor], result: object) -> _Memo:
    stepless = _Memo(torch_api.check_for(tensors))
    if len(steps) != 1 or (step := steps[0]) is None:
        return stepless
    own = {id(tensor): i for i, tensor in enumerate(tensors)}
    try:
        sources = [(i, own[id(t)]) for i, t in enumerate(step.given) if isinstance(t, Tensor)]
        returned: int | list[int] | None = None
        if result is not step.results:
            each = step.results if isinstance(step.results, (list, tuple)) else ()
            places = {id(value): i for i, value in enumerate(each)}
            if isinstance(result, (list, tuple)):
                returned = [places[id(value)] for value in result]
            else:
                returned = places[id(result)]
    except KeyError:
        return stepless
    given = [None if isinstance(value, Tensor) else value for value in step.given]
    return _Memo(stepless.check, step.function, given, sources, returned)
