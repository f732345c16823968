"""Compiles kernels for a card that need not be present: python cross_compile.py ARCH [--every-tile]

It runs in its own process, since one that interprets Triton cannot also compile it.
"""

import json
import re
import sys

import torch
from helpers import both_passes, described

from stridewise.core.view import make_view
from stridewise.device.arch import TARGETS
from stridewise.ops.attention.operator import ATTENTION, ATTENTION_BACKWARD
from stridewise.ops.attention.signature import AttentionArgs
from stridewise.ops.common.epilogue import Epilogue
from stridewise.ops.conv.cases import PASSES, load_cases
from stridewise.ops.conv.family import family
from stridewise.ops.conv.problem import BIAS, BIAS_GRAD, RESIDUAL, W
from stridewise.ops.families import benchmark_cases
from stridewise.ops.reduce.nll.operator import NLL_LOSS, NllArgs
from stridewise.runtime.jit.triton_api import compile_variant
from stridewise.runtime.jit.variant import lower
from stridewise.runtime.launch import cuda_driver, hip_driver

CASES = {case.name: case for case in load_cases()}


def choices(arch):
    """Each solver's best tile, and then the planner's pick for one problem of each kind."""
    for which, dtype in (("fwd", "bf16"), ("wgrad", "fp16"), ("dgrad", "fp32"), ("wgrad", "fp32")):
        problem = CASES["resnet.3x3.14"].problem("last", which, dtype)
        problem = problem._replace(tf32=problem.tf32 and arch.has_tf32)
        every_tile = "--every-tile" in sys.argv
        ranked = family.candidates(problem, arch)[::-1]
        tiles = {(c.solver, every_tile and c.config.tile): c for c in ranked}
        yield from ((problem, candidate) for candidate in tiles.values())
    problems = [CASES["gan.up"].problem("first", which) for which in PASSES]
    problems += [CASES["resnet.1x1.up"].problem("first", "fwd")]
    problems += [CASES["resnet.stem"].problem("last", "fwd", "fp32")._replace(tf32=False)]
    problems += [CASES["vae.128"]._replace(input=(33, 128, 1024, 1024)).problem("first", "wgrad")]
    mono = CASES["vae.out"]._replace(input=(1, 1, 46400, 46400), weight=(1, 1, 3, 3))
    problems += [mono.problem("first", which) for which in PASSES]  # 64-bit indices
    problems += [CASES["resnet.3x3.7"].problem("first", "fwd")]
    fused = CASES["resnet.3x3.s2"].problem("last", "dgrad")
    bias = make_view(BIAS, "bf16", (256,), (1,))
    problems += [
        fused._replace(epilogue=Epilogue(bias, fused.x._replace(slot=RESIDUAL), 1.0, "gelu"))
    ]
    problems += [fused._replace(direction=BIAS_GRAD, w=bias._replace(slot=W))]
    yield from ((problem, family.candidates(problem, arch)[0]) for problem in problems)


def specialists(arch):
    """Each of their kernels once, and padding and upsampling."""
    for name, layout, solver, passes in (
        ("mobilenet.dw3.s2", "last", "depthwise", ("dgrad", "wgrad")),
        ("conformer.dw1d", "first", "band", ("fwd", "wgrad")),
        ("resnext.g32.56", "first", "narrow", ("fwd", "wgrad")),
        ("resnet.stem", "last", "narrow", ("fwd",)),
        ("vae.out", "last", "head", ("fwd",)),
        ("vit.patch", "last", "patch", ("fwd",)),
    ):
        for problem in (CASES[name].problem(layout, which) for which in passes):
            best = next(c for c in family.candidates(problem, arch) if c.solver == solver)
            yield family.build(problem, arch, best)
    for case, layout, which in ((0, "last", "dgrad"), (4, "first", "fwd"), (6, "first", "dgrad")):
        on, problem, *_ = benchmark_cases("layout")[case].tasks(layout, which)[0]
        yield on.build(problem, arch, on.candidates(problem, arch, only_best=True)[0])


def reductions(arch):
    """The planner's pick for each kind of state, form, orientation and width of index."""
    cases = {case.name: case for case in benchmark_cases("reduce", "norm")}
    names = ["argmax.32768x4096.dim1", "var_mean.32768x4096.dim0", "amax.128x256x4096.dim1"]
    names += [
        "log_softmax.4096x50257.dim1",
        "layer_norm.96",
        "var_mean.16x8388608.dim1",
        "group_norm.unet",
    ]
    huge = cases["rms_norm.4096"]._replace(input=(2048 * 5247, 267))
    for case in (*map(cases.get, names), huge):
        for on, problem, *_ in case.tasks(case.layouts[0], case.passes[-1]):
            yield on.build(problem, arch, on.candidates(problem, arch, only_best=True)[0])


def gathers(arch):
    """Pooling, resampling and the loss, each in both passes; and an elementwise op."""
    cases = {case.name: case for case in benchmark_cases("pool", "resample")}
    wanted = (("max.stem", "last"), ("bilinear.logits", "first"), ("grid_sample", "last"))
    tasks = [task for name, layout in wanted for task in cases[name].tasks(layout, "train")]
    tasks += benchmark_cases("pointwise")[1].tasks("first", "fwd")
    x, loss = torch.empty(2, 21, 64, 64, device="meta"), torch.empty((), device="meta")
    # With a strided weight, a tuple has constants only in the tuple within it, which Triton
    # mistypes.
    args = NllArgs(x, x[:, 0].long(), torch.empty(42, device="meta")[::2])
    tasks += [
        described(NLL_LOSS, a) for a in (args, NLL_LOSS.save(args, [loss, loss])._replace(x=loss))
    ]
    for on, problem, *_ in tasks:
        yield on.build(problem, arch, on.candidates(problem, arch, only_best=True)[0])


def sequences(arch):
    """Each solver of the recurrence and the loss's kernels, in both passes."""
    cases = {case.name: case for case in benchmark_cases("rnn", "ctc")}
    for name in ("gru.train", "ctc.letters"):
        for on, problem in {task[:2]: None for task in cases[name].tasks("first", "train")}:
            leaders = {c.solver: c for c in on.candidates(problem, arch)[::-1] if on.name != "gemm"}
            yield from (on.build(problem, arch, candidate) for candidate in leaders.values())


def mask_gradient():
    """The backward pass of attention with a learned bias."""
    q, bias = (torch.empty(2, 4, 256, n, dtype=torch.half, device="meta") for n in (64, 256))
    return both_passes(ATTENTION, ATTENTION_BACKWARD, AttentionArgs(q, q, q, bias), [True] * 4)[-1]


def matrices(arch):
    """Each way out of a product, and each attention kernel with a narrow head and a wide one."""
    cases = {case.name: case for case in benchmark_cases("gemm", "attention")}
    names = ["square", "vit.mlp.wgrad", "vocabulary", "masked", "decode", "vae.512"]
    for case in map(cases.get, names):
        for on, problem, *_ in case.tasks("first", case.passes[-1]):
            yield on.build(problem, arch, on.candidates(problem, arch, only_best=True)[0])
    on, problem, *_ = mask_gradient()
    yield on.build(problem, arch, on.candidates(problem, arch, only_best=True)[0])


def is_serialised(compiled):
    """Whether ptxas gave up on keeping several matrix products in flight."""
    products = re.findall(r"HGMMA.*", compiled.asm["sass"])
    return len(products) > 1 and all("gsb0" in line for line in products)


def describe(launch, arch):
    variant = lower(launch, arch.platform).variant
    compiled = compile_variant(variant, arch)
    (cuda_driver if arch.platform == "cuda" else hip_driver).check_interface(compiled, variant)
    code = compiled.asm["ptx" if arch.platform == "cuda" else "amdgcn"]
    views = [a for a in launch.arguments.values() if hasattr(a, "span")]
    return {
        "kernel": launch.kernel,
        "half": any(getattr(a, "dtype", "fp32") != "fp32" for a in launch.arguments.values()),
        "matrix_units": bool(re.search(r"wgmma\.mma|mma\.sync|v_mfma|v_wmma", code)),
        "tma": "cp.async.bulk.tensor" in code,
        "serialised": "wgmma" in code and is_serialised(compiled),
        "spills": sum(map(int, re.findall(r"vgpr_spill_count:\s+(\d+)", code)))
        + (
            compiled.asm["sass"].count("STL")
            if ".engine." in launch.kernel and arch.capability
            else 0
        ),
        "past_2_gib": any(view.span * view.item_bytes >= 2**31 for view in views),
        "maximum": launch.arguments.get("KIND") in ("max", "argmax"),
        "propagates_nan": "maximumf" in compiled.asm["ttgir"],
        "flushes": ".ftz" in code,
        "options": launch.options,
        "buffer_loads": "buffer_load" in code,
    }


if __name__ == "__main__":
    arch = TARGETS[sys.argv[1]]
    recipes = [family.build(problem, arch, candidate) for problem, candidate in choices(arch)]
    recipes += [*reductions(arch), *specialists(arch), *matrices(arch), *gathers(arch)]
    recipes += sequences(arch)
    print(json.dumps([describe(launch, arch) for recipe in recipes for launch in recipe.launches]))
