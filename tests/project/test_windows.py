"""What Windows does differently, imitated on any system."""

import os

import pytest
from helpers import python

from stridewise.runtime import cache_files

WITHOUT_POSIX = """
import importlib, os, pkgutil, signal, sys
import torch, torch._dynamo, triton, typer  # these have their own branches for Windows

for name in ("fork", "register_at_fork", "sched_getaffinity", "getuid", "killpg", "setsid"):
    vars(os).pop(name, None)
for name in ("SIGKILL", "SIGHUP", "SIGALRM", "SIGPIPE"):
    vars(signal).pop(name, None)
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))

import stridewise
for module in pkgutil.walk_packages(stridewise.__path__, "stridewise."):
    importlib.import_module(module.name)

x = torch.ones(1, 8, 3, 3, device="cuda" if torch.cuda.is_available() else "cpu")
with stridewise.enabled(backend="triton"), stridewise.trace() as trace:
    y = torch.conv2d(x, x)
print(y.item(), trace.calls[0].backend)
sys.argv[1:] = ["doctor"]
stridewise.cli.main.main()
"""


def test_a_program_runs_with_no_posix_and_an_old_code_page(tmp_path):
    done = python(
        "-c",
        WITHOUT_POSIX,
        PYTHONIOENCODING="cp437",
        USERNAME="user",  # Windows always sets it, and without it Inductor asks `pwd`
        STRIDEWISE_CACHE_DIR=str(tmp_path / "Local Settings"),
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.startswith("72.0 triton")
    assert "Local Settings (writable)" in done.stdout


@pytest.mark.parametrize(("refusals", "kept"), [(2, "new"), (99, "old")])
def test_a_file_that_another_process_reads_is_waited_for(tmp_path, monkeypatch, refusals, kept):
    path, replace, left = tmp_path / "record.json", os.replace, [None] * refusals
    cache_files.write(path, "old")

    def busy(*paths):
        if left:
            left.pop()
            raise PermissionError(13, "Access is denied")
        replace(*paths)

    monkeypatch.setattr(os, "replace", busy)
    if kept == "old":
        with pytest.raises(OSError, match="Access is denied"):
            cache_files.write(path, "new")
    else:
        cache_files.write(path, "new")
    assert (cache_files.read(path), list(tmp_path.iterdir())) == (kept, [path])
