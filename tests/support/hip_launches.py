"""Launches a plan of every solver on the stand-in card: python hip_launches.py LIBRARY ARCH

It prints, for each solver, what its recipe asks for and what HIP got from each executor. It runs in
its own process, since one that interprets Triton cannot also compile it.
"""

import json
import re
import struct
import sys

import torch
from helpers import allocating_with, described
from hip_stand_in import STREAM, Card, Launched

from stridewise.cli.doctor import self_test
from stridewise.core.recipe import Const, Int, Iteration, Scalar
from stridewise.core.tensors import Output
from stridewise.core.view import View, make_view
from stridewise.device.arch import TARGETS
from stridewise.ops.common.layouts import KEPT
from stridewise.ops.layout import repack_family
from stridewise.ops.norm.operator import NORM
from stridewise.ops.norm.signature import Norm, NormArgs
from stridewise.ops.reduce.cases import ReductionCase
from stridewise.ops.reduce.nll.operator import NLL_LOSS, NllArgs
from stridewise.runtime.handle import Handle
from stridewise.runtime.jit.triton_api import compile_variant
from stridewise.runtime.jit.variant import lower
from stridewise.runtime.launch import loading
from stridewise.runtime.launch.plan import Plan, execute
from stridewise.runtime.launch.solution import Solution, Step
from stridewise.runtime.native import activation
from stridewise.runtime.native.plans import NativePlan, suits_the_core

HOST = torch.device("cpu")
INDEXED = torch.device("cpu", 0)  # Python asks for a stream only on a device that has an index
SLOTS = 32  # more than any solver has
ROWS = Norm(KEPT, None, (96,))  # a layer norm
CODES = {"i32": "i", "u32": "I", "i64": "q"}


def problems(arch):
    """The self-test's, and one for each solver that it lacks. The first gives `eps` at run time."""
    norm = NormArgs(torch.empty(8, 96, device="meta"), None, None, ROWS, Scalar("eps"))
    scores = torch.empty(2, 5, 8, 8, device="meta")
    source = make_view(0, "fp16", (2, 16, 8, 8), (1024, 64, 8, 1))
    for family, each, *_ in (
        described(NORM, norm, arch),
        *ReductionCase("", "sum", (64, 16, 49), (0, 2)).tasks("first", "fwd"),
        described(NLL_LOSS, NllArgs(scores, scores[:, 0].long()), arch),
        (repack_family.family, repack_family.RepackProblem(source)),
    ):
        yield from ((family, each, candidate) for candidate in family.candidates(each, arch))
    yield from self_test.jobs_for(Handle(HOST, arch))


def leaves(items):
    """The run-time arguments, depth first. This does not use the product's own lowering."""
    for item in items:
        if type(item) in (int, float, Int, Iteration, Scalar, View):
            yield item
        elif isinstance(item, tuple) and type(item) is not Const:
            yield from leaves(item)


def argument(item, addresses, scalars, iteration):
    if type(item) is View:
        return "global_buffer", struct.pack("Q", addresses[item.slot]).hex()
    if type(item) is Int:
        code, value = CODES[item.type], item.value
    elif type(item) is Iteration:
        code, value = "i", iteration
    elif type(item) is int:
        code, value = "i" if abs(item) < 1 << 31 else "q", item
    else:
        code, value = "f", scalars[item.name] if type(item) is Scalar else item
    return "by_value", struct.pack(code, value).hex()


def asked_for(launch, compiled, arch, addresses, scalars):
    """Triton ends every kernel's parameters with two pointers to scratch memory."""
    items = list(leaves(launch.arguments.values()))
    block = (launch.options.get("num_warps", 4) * arch.warp_size, 1, 1)
    shape = ((launch.grid, 1, 1), block, compiled.metadata.shared)
    for i in range(next((item.launches for item in items if type(item) is Iteration), 1)):
        arguments = [argument(item, addresses, scalars, i) for item in items]
        arguments += [("global_buffer", bytes(8).hex())] * 2
        yield Launched(launch.kernel.partition(":")[2], *shape, STREAM, arguments)


def declared_in_assembly(compiled):
    """The parameters as Triton's listing has them, which checks our reading of the binary."""
    found = re.findall(r"\.size: +(\d+)\s+\.value_kind: +(\w+)", compiled.asm["amdgcn"])
    return [(kind, int(size)) for size, kind in found if not kind.startswith("hidden")]


def run(card, arch, recipe, candidate):
    started = [launch for launch in recipe.launches if launch.grid]
    lowered = [lower(launch, "hip") for launch in started]
    binaries = [compile_variant(each.variant, arch) for each in lowered]
    bound = [
        loading.load(compiled, each.variant, arch, INDEXED).bind(each)
        for compiled, each in zip(binaries, lowered, strict=True)
    ]
    solution = Solution(INDEXED, candidate, recipe, bound)
    steps = (Step(solution, tuple(None if s in recipe.scratch else s for s in range(SLOTS))),)
    temporaries, positions = (Output((solution.workspace_bytes + 1,), torch.uint8),), {"eps": SLOTS}
    plans = {"python": Plan(HOST, (), temporaries, positions, steps, (), None, "", 0, None)}
    if suits_the_core((), steps):
        native = NativePlan(HOST, SLOTS + 1, (), temporaries, positions, steps)
        # With no steps, Python cannot make up for a core that fails.
        plans["native"] = plans["python"]._replace(steps=(), native=native)

    calls, memory = [], torch.empty(4, SLOTS + 1, 16)
    for i, executor in enumerate([*plans, *plans]):  # each call has new addresses and scalars
        (*operands, workspace), scalars = memory[i], {"eps": 0.5 + i}
        with allocating_with(lambda *_, given=workspace: given):
            execute(plans[executor], [*operands, scalars["eps"]])
        addresses = dict(enumerate(tensor.data_ptr() for tensor in operands))
        addresses |= {slot: workspace.data_ptr() + at for slot, at in solution.offsets.items()}
        asked = [
            launched
            for launch, compiled in zip(started, binaries, strict=True)
            for launched in asked_for(launch, compiled, arch, addresses, scalars)
        ]
        calls.append({"executor": executor, "asked": asked, "got": card.take_launches()})
    kinds = {type(item).__name__ for each in started for item in leaves(each.arguments.values())}
    listed = [declared_in_assembly(compiled) for compiled in binaries]
    return {"calls": calls, "kinds": sorted(kinds), "listed": listed}


def main(library, name):
    activation.describe()  # this waits for the core, unless it is switched off
    arch, results = TARGETS[name], {}
    with Card(name).plugged_in(library) as card:
        loading.require_launcher(arch)
        for family, problem, candidate in problems(arch):
            if (solver := f"{family.name}.{candidate.solver}") not in results:
                results[solver] = run(card, arch, family.build(problem, arch, candidate), candidate)
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
