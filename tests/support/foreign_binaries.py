"""Checks on an H100 the binaries of a Triton that is not installed beside it.

    python tests/support/foreign_binaries.py pack FILE     under that Triton, with or without a GPU
    python tests/support/foreign_binaries.py check FILE    on the H100, under any supported Triton

`check` compiles nothing. FILE is a pickle, so check only what you have packed yourself.
"""

import argparse
import functools
import lzma
import multiprocessing
import pickle
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from cross_compile import mask_gradient

from stridewise.cli.doctor import self_test
from stridewise.core.view import make_view
from stridewise.device.arch import TARGETS
from stridewise.ops.attention.cases import AttentionCase
from stridewise.ops.common.epilogue import Epilogue
from stridewise.ops.conv.cases import load_cases
from stridewise.ops.conv.family import family as conv
from stridewise.ops.conv.problem import BIAS, RESIDUAL
from stridewise.ops.gemm.cases import GemmCase
from stridewise.ops.layout.cases import LayoutCase
from stridewise.runtime import identity
from stridewise.runtime.handle import Handle, arch_of
from stridewise.runtime.jit import triton_api
from stridewise.runtime.jit.variant import lower
from stridewise.runtime.launch import cuda_driver
from stridewise.runtime.verify.spot_check import run_check

H100 = TARGETS["sm_90"]
METADATA = ("name", "shared", "num_warps", "global_scratch_size", "profile_scratch_size")
PATIENCE = 30  # seconds for one problem, after which its kernel counts as hung
RESTARTS = 4


@functools.cache
def self_test_jobs():
    return list(self_test.jobs_for(Handle(torch.device("cpu"), H100)))


@functools.cache
def families():
    return list(dict.fromkeys(job[0] for job in self_test_jobs()))


class Job(NamedTuple):
    family: int  # its place in `families()`, since several share a name
    problem: Any
    candidate: Any

    @property
    def kind(self):
        return families()[self.family]

    @property
    def variants(self):
        recipe = self.kind.build(self.problem, H100, self.candidate)
        return [lower(launch, H100.platform).variant for launch in recipe.launches]

    def __str__(self):
        return f"{self.candidate.solver} {' '.join(self.kind.describe(self.problem).split()[:6])}"


def best(family, problem, solver=None):
    ranked = family.candidates(problem, H100)
    return Job(
        families().index(family), problem, next(c for c in ranked if solver in (None, c.solver))
    )


def from_self_test():
    """Each solver once for each operation, and the Hopper solver every time."""
    kinds = {}
    for family, problem, candidate in self_test_jobs():
        job = Job(families().index(family), problem, candidate)
        words = family.describe(problem).split()
        kind = (candidate.solver, *words[:2], frozenset(v.kernel for v in job.variants))
        kinds.setdefault(job if candidate.solver == "hopper" else kind, job)
    return list(kinds.values())


def from_models():
    """Large tiles, and the branches that the self-test's small problems do not take."""
    cases = {case.name: case for case in load_cases()}
    for name, layout, which, solver in (
        ("resnet.stem", "last", "fwd", "narrow"),
        ("resnext.g32.56", "first", "fwd", "narrow"),
        ("resnet.3x3.14", "last", "fwd", "hopper"),
        ("resnet.3x3.14", "last", "wgrad", "hopper"),
        ("vae.128", "last", "fwd", "hopper"),
        ("vae.128", "last", "wgrad", "hopper"),
    ):
        yield best(conv, cases[name].problem(layout, which), solver)
    problem = cases["resnet.3x3.s2"].problem("last", "dgrad")
    bias, residual = make_view(BIAS, "bf16", (256,), (1,)), problem.x._replace(slot=RESIDUAL)
    yield best(conv, problem._replace(epilogue=Epilogue(bias, residual, 1.0, "gelu")), "hopper")
    for case, layout, which in (
        (GemmCase("", 4096, 4096, 4096, "nn"), "first", "fwd"),
        (GemmCase("", 768, 768, 25216, "tn"), "first", "fwd"),
        (AttentionCase("", (2, 4, 300, 128), (2, 2, 300, 128), masked=True), "first", "train"),
        (LayoutCase("", "nearest", (2, 32, 20, 24), (2.0, 2.0)), "last", "dgrad"),
    ):
        for family, problem, *_ in case.tasks(layout, which):
            yield best(family, problem)
    yield best(*mask_gradient()[:2])


def all_jobs():
    """The Hopper kernels come last, since a fault in them is the likeliest to end the process."""
    jobs = [*from_self_test(), *from_models()]
    return sorted(jobs, key=lambda job: job.candidate.solver == "hopper")


def binary_of(variant):
    """All that `DriverKernel` reads of a compiled kernel, in types that need no Triton."""
    compiled = triton_api.compile_variant(variant, H100)
    binary = SimpleNamespace(
        hash=compiled.hash,
        asm={"cubin": bytes(compiled.asm["cubin"]), "ptx": compiled.asm["ptx"]},
        metadata=SimpleNamespace(**{name: getattr(compiled.metadata, name) for name in METADATA}),
    )
    cuda_driver.check_interface(binary, variant)
    return binary


def source_digest():
    return identity.source_digest(("stridewise.ops",), mark="")


def pack(path, jobs):
    variants = dict.fromkeys(variant for job in jobs for variant in job.variants)
    binaries = {variant: binary_of(variant) for variant in variants}
    contents = (identity.compiler(), [tuple(job) for job in jobs], binaries, source_digest())
    path.write_bytes(lzma.compress(pickle.dumps(contents)))
    print(f"{identity.compiler()}: packed {len(binaries)} kernels for {len(jobs)} problems")


@functools.cache
def unpack(path):
    compiler, jobs, *rest = pickle.loads(lzma.decompress(path.read_bytes()))
    return compiler, [Job(*job) for job in jobs], *rest


class PackedHandle(Handle):
    """Takes its binaries from a file, and fails for a kernel that is not there."""

    has_workers = False

    def __init__(self, device, binaries):
        super().__init__(device, H100)
        self._binaries = binaries

    def _compile(self, variant):
        if variant not in self._binaries:
            raise triton_api.KernelError(f"{variant.kernel} is not in the file: pack it again")
        return self._binaries[variant]


@functools.cache
def open_card(path):
    if (name := arch_of(0).name) != H100.name:
        raise RuntimeError(f"the binaries are for {H100.name}, and this card is {name}")
    triton_api.compile_variant = None  # so that no other path can compile either
    torch.zeros(1, device="cuda:0")
    return PackedHandle(torch.device("cuda", 0), unpack(path)[2])


def fault_of(handle, job):
    """What went wrong, or "" if nothing did."""
    try:
        handle.bind(job.candidate, job.kind.build(job.problem, H100, job.candidate))
        run_check(handle, job.kind, job.problem, job.candidate, job.variants)
    except triton_api.KernelError as error:
        return str(error)
    return ""


def in_worker(path, index):
    """An error of CUDA's outlasts its launch, so the last line raises after any such one."""
    fault = fault_of(open_card(path), unpack(path)[1][index])
    torch.cuda.synchronize()
    return fault


def new_worker():
    """Waits for its imports, which must not count against a kernel."""
    worker = multiprocessing.get_context("spawn").Pool(1)
    worker.apply_async(time.monotonic).get(10 * PATIENCE)
    return worker


def check(path, work=in_worker):
    """The problems run in a worker, which is replaced after a kernel hangs or breaks its context.

    Returns the number that did not pass.
    """
    compiler, jobs, binaries, source = unpack(path)
    if source != source_digest():
        print("the operators' source has changed since this file was packed, so it may not fit")
    start, passed, restarts = time.monotonic(), 0, 0
    worker = new_worker()
    for index, job in enumerate(jobs):
        try:
            fault = worker.apply_async(work, (path, index)).get(PATIENCE)
        except Exception as error:
            hung = isinstance(error, multiprocessing.TimeoutError)
            fault = f"no result in {PATIENCE} s" if hung else str(error.__cause__ or error)
            worker.terminate()
            worker, restarts = new_worker(), restarts + 1
        passed += not fault
        print(f"{job}: {f'FAILED: {fault}' if fault else 'ok'}", flush=True)
        if restarts > RESTARTS:
            print(f"gave up after {restarts} broken workers")
            break
    worker.terminate()
    seconds = time.monotonic() - start
    print(f"{compiler}: {passed} of {len(jobs)} passed, {len(binaries)} kernels, {seconds:.0f} s")
    return len(jobs) - passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["pack", "check"])
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args()
    if arguments.action == "pack":
        pack(arguments.file, all_jobs())
    elif not torch.cuda.is_available():
        sys.exit("check needs an H100, and no GPU is visible")
    else:
        sys.exit(1 if check(arguments.file) else 0)
