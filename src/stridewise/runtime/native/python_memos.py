"""Memos for a program that has no core. They spare a repeated call all but its guards and launches.

Such a memo has one step, which is a plan or stock's kernel. As in `memos.py`, tensors are followed
by identity, so a call that does any more is served in full each time.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from stridewise.core import torch_api
from stridewise.core.cache import Cache
from stridewise.runtime import settings
from stridewise.runtime.launch.plan import Arguments, NoWorkspace, guards_of
from stridewise.runtime.native import core, memos


class _Memo(NamedTuple):
    step: Callable[[Arguments], Any] | None  # None if the call has to be served in full
    given: Sequence[object] = ()  # the step's arguments, without the tensors
    tensors: Sequence[tuple[int, int]] = ()  # each one's position there, and among the call's
    # Which of the step's results the call returns: all as they are, one, or several.
    returned: int | Sequence[int] | None = None


_IN_FULL = _Memo(None)
_table: Cache[_Memo] = Cache()


def kernel_for(serve: Callable[..., Any], is_composite: bool) -> Callable[..., Any]:
    """Puts memos in front of a hook's Python kernel. A composite's gets the dispatch keys first."""

    def kernel(args: Arguments, kwargs: Mapping[str, object]) -> Any:
        memo: _Memo | None = _IN_FULL
        state, keys = core.state, None
        if is_composite:
            is_plain = torch_api.is_plain_call(keys := args[0])
            state *= is_plain and not torch_api.may_be_checkpointed()
        if state and not (torch_api.has_torch_function(args) or settings.any_thread_has_context()):
            try:
                each = guards_of(args[1:] if is_composite else args)
                each += guards_of([*kwargs, *kwargs.values()]) if kwargs else ()  # none is a tensor
                guards = (serve, state, keys and keys.raw_repr(), torch_api.switches(), *each)
                memo = _table.get(guards)
            except (RuntimeError, TypeError):  # such as a tensor with no strides
                pass
        if memo is None:
            result, steps = memos.stepping(lambda: serve(*args, **kwargs))
            if state == core.state and guards[3] == torch_api.switches():
                _table.put(guards, _memo_of(steps, args, result))
            return result
        if memo.step is not None:
            given = [*memo.given]
            for place, source in memo.tensors:
                given[place] = args[source]
            try:
                results, returned = memo.step(given), memo.returned
            except NoWorkspace:
                pass
            else:
                if returned is None:
                    return results
                if isinstance(returned, int):
                    return results[returned]
                return tuple([results[i] for i in returned])
        return memos.stepping(lambda: serve(*args, **kwargs))[0]

    return kernel


def _memo_of(steps: Sequence[memos.Step | None], args: Arguments, result: object) -> _Memo:
    if len(steps) != 1 or (step := steps[0]) is None:
        return _IN_FULL
    sources = {id(argument): i for i, argument in enumerate(args) if isinstance(argument, Tensor)}
    if len(sources) < sum([isinstance(argument, Tensor) for argument in args]):
        return _IN_FULL  # the next call may have two tensors where this one has one twice
    try:
        tensors = [(i, sources[id(t)]) for i, t in enumerate(step.given) if isinstance(t, Tensor)]
        returned: int | list[int] | None = None
        if result is not step.results:
            each = step.results if isinstance(step.results, (list, tuple)) else ()
            places = {id(value): i for i, value in enumerate(each)}
            if isinstance(result, (list, tuple)):
                returned = [places[id(value)] for value in result]
            else:
                returned = places[id(result)]
    except KeyError:
        return _IN_FULL
    given = [None if isinstance(value, Tensor) else value for value in step.given]
    return _Memo(step.function, given, tensors, returned)
