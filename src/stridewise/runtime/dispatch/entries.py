"""An entry is the function for one kind of call: it tests the tensors, allocates and launches.

Its source is generated, as a dataclass's `__init__` is, since on a small tensor the loops of a
general function would cost a sixth of the call. For a norm with a weight it reads:

    def entry(op, tensors, rest):
        t0, t1, t2, = tensors
        if not (t1 is not None and t2 is None and fits(t0, t1) and rest == known):
            return None
        a0, a1, = t0.data_ptr(), t1.data_ptr(),
        if (a0 | a1) & 15:
            return None
        r0 = memory.empty(*result0)
        ran0 = start0((a0, a1, 0, r0.data_ptr(),), stream(0))
        if open_traces:
            note(op, ran0)
        return [r0]
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from stridewise.core.torch_api import tensor_guard
from stridewise.runtime.dispatch.tracing import open_traces, record
from stridewise.runtime.isolation import without_torch_function
from stridewise.runtime.launch.plan import NoWorkspace, Plan, Result

Tensors = Sequence[Tensor | None]
# Takes the op's name, the tensors and the rest of the call. Gives None for another kind of call.
Entry = Callable[[str, Tensors, Any], Any]


class Step(NamedTuple):
    plan: Plan
    results: Sequence[Result]  # to allocate
    slots: Sequence[int | None]  # which tensor fills each slot that is not a result's


class Steps(NamedTuple):
    """A call that returns a list. Each `Step` in `items` is replaced by its results, and any
    other item is returned as it is."""

    family: str
    items: Sequence[Any]
    copies: int = 0  # layout copies made before the call, which the trace counts


def make(tensors: Tensors, rest: Any, answer: Any) -> Entry:
    """An entry that launches `Steps`, or returns any other answer, such as a fallback's reason."""
    with without_torch_function():
        names = {"known": rest, "fits": tensor_guard(*[t for t in tensors if t is not None])}
        remainders = tuple([None if t is None else t.data_ptr() & 15 for t in tensors])
    if type(answer) is Steps:
        body = _launches(tensors, answer, names)
    else:
        names["answer"], body = answer, ["return answer"]
    return _factory(remainders, tuple(names), tuple(body))(*names.values())


def _launches(tensors: Tensors, steps: Steps, names: dict[str, Any]) -> list[str]:
    """The source lines that launch the steps. The objects that they use are added to `names`."""
    lines: list[str] = []
    given: list[str] = []
    plans: list[Plan] = []
    for item in steps.items:
        if type(item) is not Step:
            given.append(f"item{len(given)}")
            names[given[-1]] = item
            continue
        filled = ["0" if i is None or tensors[i] is None else f"a{i}" for i in item.slots]
        for i, result in enumerate(item.results, len(given)):
            names[f"result{i}"], filled[result.slot] = tuple(result[:3]), f"r{i}.data_ptr()"
            lines.append(f"r{i} = memory.empty(*result{i})")
            given.append(f"r{i}")
        plan, i = item.plan, len(plans)
        names |= {"memory": plan.memory, "stream": plan.stream, f"start{i}": plan.start}
        start = f"ran{i} = start{i}(({', '.join(filled)},), stream(0))"
        if plan.workspace_bytes:  # out of memory: fall back, since stock may need less
            lines += [f"try: {start}", "except NoWorkspace as reason: return str(reason)"]
        else:
            lines.append(start)
        plans.append(plan)
    if plans:
        names["note"] = functools.partial(_note, steps, plans)
        lines.append(f"if open_traces: note(op, {', '.join(f'ran{i}' for i in range(len(plans)))})")
    return [*lines, f"return [{', '.join(given)}]"]


def _note(steps: Steps, plans: Sequence[Plan], op: str, *instead: Plan | None) -> None:
    ran = [other or plan for plan, other in zip(plans, instead, strict=True)]
    solvers = "+".join(dict.fromkeys(plan.solver for plan in ran))
    record(op, steps.family, solvers, None, steps.copies + sum(plan.copies for plan in ran))


@functools.lru_cache(512)
def _factory(
    remainders: tuple[int | None, ...], names: tuple[str, ...], body: tuple[str, ...]
) -> Callable[..., Entry]:
    every = range(len(remainders))
    given = [i for i in every if remainders[i] is not None]

    def each(text: str, indices: Sequence[int], between: str = " ") -> str:
        return between.join([text.format(i=i) for i in indices])

    present = "".join([f"t{i} is {'not ' * (i in given)}None and " for i in every[1:]])
    offsets = [f"a{i} ^ {remainders[i]}" if remainders[i] else f"a{i}" for i in given]
    lines = [
        f"{each('t{i},', every)} = tensors",
        f"if not ({present}fits({each('t{i}', given, ', ')}) and rest == known): return None",
        f"{each('a{i},', given)} = {each('t{i}.data_ptr(),', given)}",
        f"if ({' | '.join(offsets)}) & 15: return None",
        *body,
    ]
    outer = ["def entry(op, tensors, rest):", *[f"    {line}" for line in lines], "return entry"]
    source = "\n    ".join([f"def make({', '.join(names)}):", *outer])
    scope: dict[str, Any] = {"open_traces": open_traces, "NoWorkspace": NoWorkspace}
    exec(compile(source, f"{__file__}: an entry", "exec"), scope)
    return scope["make"]  # type: ignore[no-any-return]
