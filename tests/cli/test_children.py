"""`stridewise run` is on in every Python that its program starts, with its options."""

import os
import sys

import pytest
from helpers import ROOT, cli

from stridewise.cli.run import LIBRARIES
from stridewise.ops.families import selection

WHO = """
import torch
def who():
    import stridewise
    x = torch.ones(1, 2, 3, device="cuda" if torch.cuda.is_available() else "cpu")
    with stridewise.trace() as trace:
        torch.conv1d(x, x)
    print([call.backend for call in trace.calls], flush=True)
"""
OURS = "['triton']\n"


def run(tmp_path, source, *options, **variables):
    (tmp_path / "job.py").write_text(source)
    return cli("run", *options, "job.py", cwd=tmp_path, **variables)


def test_a_spawned_worker(tmp_path):
    main = """
if __name__ == "__main__":
    (child := torch.multiprocessing.get_context("spawn").Process(target=who)).start()
    child.join()
"""
    done = run(tmp_path, WHO + main, "--backend", "triton")
    assert done.stdout == OURS, done.stderr


@pytest.mark.skipif(os.name != "posix", reason="the command is a shell script")
def test_a_command_on_the_path_and_the_ranks_of_its_torchrun(tmp_path):
    torchrun = f'"{sys.executable}" -m torch.distributed.run --standalone --local-addr 127.0.0.1'
    (command := tmp_path / "train").write_text(f'#!/bin/sh\n{torchrun} "$@"\nexit 5\n')
    command.chmod(0o755)
    (script := tmp_path / "job.py").write_text(WHO + "who()")
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    done = cli("run", "--backend", "triton", "train", "--nproc-per-node", "2", script, PATH=path)
    assert (done.returncode, done.stdout.count(OURS.strip())) == (5, 2), done.stderr


def test_a_child_without_pytorch_loads_nothing_and_keeps_its_own_sitecustomize(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MINE = 7")
    child = (
        "import sys, sitecustomize as s; print(s.MINE, {'stridewise', 'torch'} & {*sys.modules})"
    )
    source = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    done = run(tmp_path, source, PYTHONPATH=f"{ROOT / 'src'}{os.pathsep}{tmp_path / 'site'}")
    assert (done.stdout, done.stderr) == ("7 set()\n", "")


def test_with_no_gpu_it_says_so_once(tmp_path):
    source = "import subprocess, sys, torch; subprocess.run([sys.executable, '-c', 'import torch'])"
    hidden = {"TRITON_INTERPRET": None, "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    assert run(tmp_path, source, **hidden).stderr.count("runs on PyTorch's own kernels") == 1


def test_the_libraries_are_those_of_the_families(tmp_path):
    assert set(LIBRARIES) == {name for names in selection.vendors.values() for name in names}
    source = "import os, torch; print(os.environ['STRIDEWISE_BACKEND'])"
    assert run(tmp_path, source, "--backend", "cuBLASLt").stdout == "cublaslt\n"


COMPILED = """
import torch
from stridewise.compiler import backend
backend.compile_graph = lambda graph, inputs, **options: print("ours", options) or graph
for options in ({}, {"backend": "inductor", "mode": "max-autotune"}, {"backend": "eager"}):
    torch.compiler.reset()
    torch.compile(**options)(lambda x: x + 1)(torch.ones(1))
"""


@pytest.mark.parametrize("command", ["run", "tune"])
def test_compile_takes_the_calls_that_name_inductor_or_nothing(tmp_path, command):
    (tmp_path / "job.py").write_text(COMPILED)
    done = cli(command, "--compile", "job.py", cwd=tmp_path)
    assert done.stdout == "ours {}\nours {'mode': 'max-autotune'}\n", done.stderr


CONVERTED = """
import torch, stridewise
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(*[nn.Conv2d(16, 16, 3), nn.ReLU()] * 3)
    def forward(self, x):
        return self.body(x).view(len(x), -1)
device = "cuda" if torch.cuda.is_available() else "cpu"
model, x = Net().to(device), torch.randn(2, 16, 8, 8, device=device)
with stridewise.trace() as trace:
    y = model(x)
answer = model.double()(x.double())
print(trace.calls[0].solver, (y - answer).abs().max().item() < 1e-3,
model.body[0].weight.is_contiguous())
"""


def test_channels_last_converts_a_model_whose_view_goes_on_working(tmp_path):
    done = run(tmp_path, CONVERTED, "--channels-last", "--backend", "triton")
    assert done.stdout == "layouts alone True True\n", done.stderr


WRITES = """
import torch
model = torch.nn.Conv2d(4, 4, 3)
model(torch.ones(1, 4, 3, 3))
model.weight.data.flatten()[:] = 0
print(model.weight.any().item(), __builtins__.len("ab"))
"""


def test_no_option_loses_a_programs_write_to_its_weights(tmp_path):
    done = run(tmp_path, WRITES, "--channels-last", "--fuse", "--backend", "vendor")
    assert done.stdout == "False 2\n", done.stderr


@pytest.mark.skipif(os.name != "posix", reason="the command is a shell")
def test_a_commands_pipes_close_as_under_a_shell():
    done = cli("run", "sh", "-c", "yes | head -1")
    assert (done.stdout, done.stderr) == ("y\n", "")
