"""`stridewise inspect`, and through it what every card's default plans use of that card."""

import json
import re

import pytest
from helpers import cli

from stridewise.core.errors import refusal
from stridewise.device import arch as archs
from stridewise.device.arch import TARGETS
from stridewise.ops.attention.solver import SOLVERS as ATTENTION
from stridewise.ops.conv.ranking import SOLVERS
from stridewise.ops.reduce.engine.program import FORMS
from stridewise.runtime.jit.triton_api import require_target

# The benchmarks' vae.128, mobilenet.dw3, resnext.g32.14, vae.out, vit.patch, replk.dw31 and
# resnet.3x3.7, and a batch norm of small planes.
LOG = """
convbfp16 -n 1 -c 128 -H 1024 -W 1024 -k 128 -y 3 -x 3 -p 1 -q 1 -F 1 {last}
convfp16 -n 128 -c 144 -H 56 -W 56 -k 144 -y 3 -x 3 -p 1 -q 1 -g 144 -F 1 {last}
convbfp16 -n 128 -c 512 -H 14 -W 14 -k 512 -y 3 -x 3 -p 1 -q 1 -g 32 -F 1 {last}
convfp16 -n 1 -c 128 -H 1024 -W 1024 -k 3 -y 3 -x 3 -p 1 -q 1 -F 1 {last}
convbfp16 -n 128 -c 3 -H 224 -W 224 -k 768 -y 16 -x 16 -u 16 -v 16 -F 1 {last}
convbfp16 -n 32 -c 128 -H 56 -W 56 -k 128 -y 31 -x 31 -p 15 -q 15 -g 128 -F 1
convbfp16 -n 128 -c 512 -H 7 -W 7 -k 512 -y 3 -x 3 -p 1 -q 1 -F 1 {last}
bnormfp16 -n 8192 -c 128 -H 3 -W 3 -m 1 -F 1
""".format(last="--in_layout NHWC --fil_layout NHWC --out_layout NHWC")
SAMPLE = ["llm.decode", "vit", "decode", "sum.32768x4096.dim1", "sum.2097152x64.dim0"]
SAMPLE += ["softmax.2048x131072.dim1"]
FAMILIES = ["dense", "sequence", "thin", "grouped", "depthwise", "reduce", "norm", "gemm"]
FAMILIES += ["attention"]

MULTIPLIES = r"gemm|hopper|(narrow|head|band)\w+grad$|attention_(forward|backward_d[qk])"
STREAMS = MULTIPLIES + "|depthwise"  # the others repack, or add up partial results
# docs/cards.md gives the reason for each exception.
RAGGED = r"(1x1.down|dw5|batch_norm.14) first|x3x3$|stem .* (fwd|wgrad)|vae.out .* dgrad"
SLIDING = r"vae.out first fwd"


def inspect(target, *arguments):
    done = cli("inspect", "--arch", target, *arguments, "--json")
    assert done.returncode == 0, done.stderr  # each kernel compiles, and fits in LDS
    return json.loads(done.stdout)


def faults(plan, arch):
    name, hopper = plan["name"], arch.generation == "hopper"
    for kernel in plan["kernels"]:
        if kernel["spills"] and not (hopper and re.match("vae.512 |videovae.384 ", name)):
            yield f"{name}: {kernel['kernel']} spills"
        if re.search(MULTIPLIES, kernel["kernel"]) and not kernel["matrix_instruction"]:
            yield f"{name}: {kernel['kernel']} leaves the matrix units idle"
    reduces = plan["solver"] in FORMS
    streams = [k for k in plan["kernels"] if re.search(STREAMS, k["kernel"])]
    excused = re.search(f"{RAGGED}|{SLIDING}", name)
    if plan["solver"] == "depthwise":
        excused = excused or hopper or (" first " in name and arch.platform == "cuda")
    if not excused and any(k["load_bytes"] < 16 for k in streams + plan["kernels"][:reduces]):
        yield f"{name}: loads of less than 16 bytes"
    if plan["solver"] in ("pointer", "hopper") and "extra" in (tile := plan["config"]["tile"]):
        large = not re.search(r"3x3.56|1x1.up|unet3d.(32|up)", name)  # those have 64 channels or 32
        if large and tile["block_n"] * tile["block_m"] < 128 * 64:
            yield f"{name}: a small tile"


@pytest.mark.parametrize("target", TARGETS)
def test_every_solver_suits_every_card(target, tmp_path):
    (log := tmp_path / "log").write_text(LOG)
    if refusal(require_target, TARGETS[target]):
        done = cli("inspect", "--arch", target, log)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr[:300]
        assert f"has dropped {target}" in done.stderr
        return
    arch, plans = TARGETS[target], inspect(target, log, *SAMPLE, "--pass", "fwd")
    wanted = {*SOLVERS, *FORMS, *ATTENTION} - (set() if target == "sm_90" else {"hopper", "halo"})
    if not arch.matrix:
        assert {plan["solver"] for plan in plans} >= wanted - {"band", "narrow", "head"}
        return
    assert {plan["solver"] for plan in plans} == wanted
    assert not [fault for plan in plans for fault in faults(plan, arch)]
    (dense,) = plans[0]["kernels"]
    shape = (64, 128, 16) if target == "sm_90" else arch.matrix  # a wgmma is as wide as the layer
    assert "x".join(map(str, shape)) in re.sub(r"(?<=\d)[nk]", "x", dense["matrix_instruction"])
    assert 0 < dense["shared_bytes"] <= arch.shared_bytes
    assert 64 < dense["registers"] <= 256
    assert 1 <= dense["occupancy"] <= (16 if arch.generation.startswith("rdna") else 8)


def test_a_kernel_that_this_size_does_not_start_is_marked():
    done = cli("inspect", "--arch", "gfx942", "--units", "16", "decode")
    assert re.search(r"attention_forward, [1-9]\d* blocks", done.stdout), done.stderr
    assert "combine_splits, started only at other sizes" in done.stdout


@pytest.mark.survey
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("target", [name for name, arch in TARGETS.items() if arch.matrix])
def test_every_plan_of_the_benchmarks_suits_every_card(target, dtype):
    plans = inspect(target, *FAMILIES, "--dtype", dtype)
    assert all(plan["kernels"] for plan in plans)
    assert not [fault for plan in plans for fault in faults(plan, TARGETS[target])]


@pytest.mark.parametrize("name", ["h100", "gfx", "gfx906", "sm_70"])
def test_an_architecture_that_cannot_be_compiled_for_is_named(name):
    with pytest.raises(ValueError, match=name):
        archs.named(name)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--arch", "sm_99", "sum.32768x4096.dim1"], "Triton cannot compile for sm_99"),
        (["--arch", "gfx950", "missing.log"], "cannot read missing.log"),
        (["--arch", "gfx950", "LOG", "--solver", "fast"], "unknown solver 'fast'"),
        (["--arch", "gfx950", "LOG", "--pass", "wgrad"], "no problem in the log has such"),
    ],
)
def test_bad_arguments_are_named(arguments, cause, tmp_path):
    (log := tmp_path / "log").write_text(LOG)
    done = cli("inspect", *[log if word == "LOG" else word for word in arguments])
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
