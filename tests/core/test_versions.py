"""What differs between the versions of PyTorch and Triton, and one that is too old."""

import json

import pytest
import torch
from helpers import python

from stridewise.core import versions

MESSAGE = "torch 2.8.0+rocm6.4 is too old, and 2.9 or newer is needed"


@pytest.mark.parametrize(
    ("version", "supported"),
    [
        ("1.13.1", False),
        ("2.8.0+rocm6.4", False),
        ("2.9.0a0+git1c57644", True),
        ("2.9.1+rocmsdk20260116", True),
        ("2.10.0", True),
        ("3.0.0.dev20270101", True),
    ],
)
def test_the_oldest_version(monkeypatch, version, supported):
    monkeypatch.setattr(torch, "__version__", version)
    assert versions.is_supported() == supported


# The names that 2.8 lacks are taken away, so that a use of one shows.
AS_OLD = """
import sys, torch
torch.__version__ = "2.8.0+rocm6.4"
del torch.library.get_kernel, torch._C._get_fp32_precision_getter
from stridewise.cli.main import main
main()
"""
PROGRAM = """
import stridewise, torch
import torch.nn.functional as F
from stridewise import functional
device = "cuda" if torch.cuda.is_available() else "cpu"
x, layer = torch.randn(2, 4, 8, 8, device=device), torch.nn.Conv2d(4, 4, 3, device=device)
expected = layer(x)
stridewise.enable()
stridewise.backends.prefer("conv", "auto")
with stridewise.enabled(keep_channels_last=True), stridewise.trace() as trace:
    pairs = [
        (functional.conv2d(x, layer.weight, layer.bias), expected),
        (stridewise.channels_last(layer)(x), expected),
        (functional.linear(x, x[0, 0]), F.linear(x, x[0, 0])),
        (functional.group_norm(x, 2), F.group_norm(x, 2)),
        (functional.scaled_dot_product_attention(x, x, x), F.scaled_dot_product_attention(x, x, x)),
    ]
for pair in pairs:
    torch.testing.assert_close(*pair)
print("ours:", sum(call.backend == "triton" for call in trace.calls))
"""


def test_an_old_pytorch_gets_one_message_and_then_stock(tmp_path):
    (job := tmp_path / "job.py").write_text(PROGRAM)
    done = python("-c", AS_OLD, "run", job)
    assert (done.returncode, done.stdout) == (0, "ours: 0\n"), done.stderr
    assert done.stderr.count(MESSAGE) == done.stderr.count("StridewiseWarning") == 1


@pytest.mark.parametrize(("options", "status"), [([], 0), (["--self-test"], 1)])
def test_doctor_says_once_that_pytorch_is_too_old(options, status, tmp_path):
    done = python("-c", AS_OLD, "doctor", *options, cwd=tmp_path)
    assert (done.returncode, (done.stdout + done.stderr).count(MESSAGE)) == (status, 1)
    assert "Traceback" not in done.stderr


KERNEL = """
import triton
import triton.language as tl

@triton.jit
def kernel(p_x, pairs, count):
    for i in range(count):
        tl.store(p_x + i, tl.load(p_x + i) * pairs[1][1] + pairs[0][1])
"""
COMPILE = """
import json
from stridewise.device.arch import TARGETS
from stridewise.core.recipe import Const, Launch
from stridewise.runtime.jit.triton_api import compile_variant
from stridewise.runtime.jit.variant import lower
from stridewise.core.view import make_view
pairs = ((1, Const(3.0)), (2, Const(5.0)))
x = make_view(0, "fp32", (9,), (1,))
launch = Launch.of("nested:kernel", 1, {"num_warps": 1}, p_x=x, pairs=pairs, count=9)
print(json.dumps(compile_variant(lower(launch, "cuda").variant, TARGETS["sm_90"]).asm["ptx"]))
"""


def test_nested_constants_keep_their_values_in_a_loop_and_products_are_fused(tmp_path):
    (tmp_path / "nested.py").write_text(KERNEL)
    variables = {"TRITON_INTERPRET": None, "TRITON_DEFAULT_FP_FUSION": "0"}
    done = python("-c", COMPILE, cwd=tmp_path, **variables)
    assert (done.returncode, done.stderr) == (0, "")
    fused = [line for line in json.loads(done.stdout).splitlines() if "fma.rn.f32" in line]
    assert fused
    assert all("0f40A00000, 0f40400000" in line for line in fused)  # 5.0 and 3.0
