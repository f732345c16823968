"""The core builds itself once, in the background, and a program runs with or without it."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import cli, python

from stridewise.runtime.native.build import Build

pytestmark = pytest.mark.executor("native")

# It takes as long as the test says, and then copies the real build.
COMPILER = """#!{python}
import pathlib, shutil, sys, time
folder = pathlib.Path(__file__).parent
with open(folder / "runs", "a") as runs:
    runs.write("x")
while not (folder / "go").exists():
    time.sleep(0.05)
if (folder / "go").read_text():
    sys.exit("out of memory")
shutil.copy("{library}", sys.argv[-1])
"""
PROGRAM = """
import pathlib, sys, time, torch, stridewise
from stridewise.runtime.native import core
x = torch.ones(1, 8, 3, 3, device="cuda" if torch.cuda.is_available() else "cpu")
torch.use_deterministic_algorithms("repeatable" in sys.argv)
stridewise.enable(backend="triton")
y = torch.instance_norm(x.requires_grad_(), *[None] * 4, True, 0.1, 1.0, True)
print(torch.conv2d(x, x).item(), core.library is not None)
if "stay" in sys.argv:
    pathlib.Path(sys.argv[1], "go").touch()
    while core.library is None:
        assert torch.conv2d(x, x).item() == 72
    y.sum().backward()
    print([torch.conv2d(x, x).item() for _ in range(3)][-1], x.double().sum((1, 2, 3)).item())
"""


@pytest.fixture
def variables(tmp_path):
    (compiler := tmp_path / "c++").write_text(
        COMPILER.format(python=sys.executable, library=Build().library)
    )
    compiler.chmod(0o755)
    yield {
        "CXX": str(compiler),
        "STRIDEWISE_CACHE_DIR": str(tmp_path / "cache"),
        "STRIDEWISE_NATIVE": None,
    }
    (tmp_path / "go").touch()


def output(folder, variables, *arguments):
    done = python("-c", PROGRAM, folder, *arguments, **variables)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.split()


def test_ranks_share_one_build_that_outlives_them_and_a_running_program_takes_it(
    tmp_path, variables
):
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(output, [tmp_path] * 2, [variables] * 2)) == [["72.0", "False"]] * 2
    assert output(tmp_path, variables, "stay") == ["72.0", "False", "72.0", "72.0"]
    assert (tmp_path / "runs").read_text() == "x"


def test_a_repeatable_run_waits_and_a_damaged_library_is_built_again(tmp_path, variables):
    (tmp_path / "go").touch()
    (folder := tmp_path / "cache" / "core").mkdir(parents=True)
    (folder / Build().library.name).write_bytes(Build().library.read_bytes()[:20_000])
    assert output(tmp_path, variables, "repeatable") == ["72.0", "True"]


def test_a_failed_build_is_tried_again_only_by_doctor(tmp_path, variables):
    (tmp_path / "go").write_text("fail")
    assert "Python executor, because the compiler failed" in cli("doctor", **variables).stdout
    assert next(tmp_path.glob("cache/core/*.log")).read_text() == "out of memory\n"
    (tmp_path / "go").write_text("")
    assert output(tmp_path, variables, "repeatable") == ["72.0", "False"]
    assert "plans run in the native core" in cli("doctor", **variables).stdout
    assert (tmp_path / "runs").read_text() == "xx"


def test_doctor_names_a_missing_compiler(variables):
    said = cli("doctor", **variables | {"CXX": "no-such-compiler -O1"}).stdout
    assert "no C++ compiler is found: looked for no-such-compiler" in said


UNHOOKED = """
import torch, stridewise
from stridewise.runtime.dispatch import hooks
from stridewise.runtime.native import activation
def traced():
    with stridewise.trace() as trace:
        torch.conv1d(x, x), torch.layer_norm(x, [4]), x @ x, x.sum(1)
    print(*[call.op for call in trace.calls], sep=",")
x = torch.ones(1, 4, 4, device="cuda" if torch.cuda.is_available() else "cpu").double()
hooks._takes_every_call = lambda: False
stridewise.enable()
traced()
open(__import__("sys").argv[1], "w").close()
activation.describe()
traced()
"""


def test_auto_hooks_short_ops_only_once_the_core_is_there(tmp_path, variables):
    done = python("-c", UNHOOKED, tmp_path / "go", **variables)
    assert done.stdout.split() == ["convolution", "convolution,layer_norm,bmm,sum"], done.stderr


SHARED = """
import pathlib, sys, threading, torch, stridewise
from stridewise.runtime.native import activation
x = torch.ones(2, 2, device="cuda" if torch.cuda.is_available() else "cpu")
stridewise.enable(backend="triton")
theirs = torch.library.Library("aten", "IMPL")
theirs.impl("mm", lambda a, b: a * 7, x.device.type.upper(), allow_override=True)
called, finish = threading.Event(), threading.Event()
other = threading.Thread(target=lambda: (x.sum(0), called.set(), finish.wait()))
other.start(), called.wait()
pathlib.Path(sys.argv[1]).touch()
print("native" in activation.describe())
finish.set(), other.join()
print("native" in activation.describe(), *[(x @ x)[0, 0].item() for _ in range(2)])
"""


def test_a_late_core_waits_for_other_threads_and_leaves_other_packages_kernels(tmp_path, variables):
    done = python("-c", SHARED, tmp_path / "go", **variables)
    assert done.stdout.split() == ["False", "True", "7.0", "7.0"], done.stderr
