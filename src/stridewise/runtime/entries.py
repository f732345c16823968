"""The function that takes one kind of call: it tests the tensors, allocates and launches.

Its source is generated, as a dataclass's `__init__` is, since on a small tensor the loops of a
general one would cost a sixth of the call. For a norm with a weight it reads:

    def entry(op, tensors, rest):
        t0, t1, t2, = tensors
        if not (t1 is not None and t2 is None and fits0(t0) and fits1(t1) and rest == known):
            return None
        a0, a1, = t0.data_ptr(), t1.data_ptr(),
        if a0 & 15 != 0 or a1 & 15 != 0:
            return None
        r0 = memory.empty(*results[0])
        ran = start([a0, a1, 0, r0.data_ptr()], stream(0)) or plan
        if open_traces:
            record(op, family, ran.solver, None, ran.copies)
        return [r0]
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from stridewise.runtime.plan import Plan, Result
from stridewise.runtime.torch_api import tensor_guard
from stridewise.runtime.tracing import open_traces, record

Tensors = Sequence[Tensor | None]
# Takes the op's name, the tensors and the rest of the call. Gives None for another kind of call.
Entry = Callable[[str, Tensors, Any], Any]

_NAMES = (
    "known, guards, answer, results=(), family='', plan=None, memory=None, start=None, stream=None"
)


def answering(tensors: Tensors, rest: Any, answer: Any) -> Entry:
    """It only gives this answer, such as the reason why the call is not ours."""
    return _factory(_remainders(tensors), None, 0)(rest, _guards(tensors), answer)


def launching(
    tensors: Tensors,
    rest: Any,
    family: str,
    plan: Plan,
    results: Sequence[Result],
    slots: Sequence[int | None],
) -> Entry:
    """`slots` says which of the tensors fills each slot that is not a result's."""
    filled = ["0" if i is None or tensors[i] is None else f"a{i}" for i in slots]
    for i, result in enumerate(results):
        filled[result.slot] = f"r{i}.data_ptr()"
    make = _factory(_remainders(tensors), ", ".join(filled), len(results))
    shapes = [tuple(result[:3]) for result in results]
    calls = (plan.memory, plan.start, plan.stream)
    return make(rest, _guards(tensors), None, shapes, family, plan, *calls)


def _guards(tensors: Tensors) -> list[Callable[[Any], bool]]:
    return [tensor_guard(t) for t in tensors if t is not None]


def _remainders(tensors: Tensors) -> tuple[int | None, ...]:
    return tuple([None if t is None else t.data_ptr() & 15 for t in tensors])


@functools.lru_cache(512)
def _factory(
    remainders: tuple[int | None, ...], addresses: str | None, results: int
) -> Callable[..., Entry]:
    every = range(len(remainders))
    given = [i for i in every if remainders[i] is not None]

    def each(text: str, indices: Sequence[int], between: str = " ") -> str:
        return between.join([text.format(i=i, remainder=remainders[i]) for i in indices])

    present = "".join([f"t{i} is {'not ' * (i in given)}None and " for i in every[1:]])
    lines = [
        f"{each('t{i},', every)} = tensors",
        f"if not ({present}{each('fits{i}(t{i}) and', given)} rest == known): return None",
        f"{each('a{i},', given)} = {each('t{i}.data_ptr(),', given)}",
        f"if {each('a{i} & 15 != {remainder}', given, ' or ')}: return None",
        *[f"r{i} = memory.empty(*results[{i}])" for i in range(results)],
    ]
    if addresses is None:
        lines.append("return answer")
    else:
        lines.append(f"ran = start([{addresses}], stream(0)) or plan")
        lines.append("if open_traces: record(op, family, ran.solver, None, ran.copies)")
        lines.append(f"return [{', '.join(f'r{i}' for i in range(results))}]")
    outer = [f"{each('fits{i},', given)} = guards", "def entry(op, tensors, rest):"]
    outer += [*[f"    {line}" for line in lines], "return entry"]
    source = "\n    ".join([f"def make({_NAMES}):", *outer])
    names: dict[str, Any] = {"open_traces": open_traces, "record": record}
    exec(compile(source, f"{__file__}: an entry", "exec"), names)
    return names["make"]  # type: ignore[no-any-return]
