"""`stridewise run --report` times a run of any length, beside whatever the program does."""

import json
import signal

import pytest
from helpers import cli

START = """
import os, signal, subprocess, sys, time, torch
x = torch.ones(1, 2, 3, dtype=torch.float64, device="cuda" if torch.cuda.is_available() else "cpu")
torch.conv1d(x, x)
"""


def run(tmp_path, source, *options, **variables):
    (tmp_path / "job.py").write_text(START + source)
    return cli("run", *options, "job.py", "--report=its-own", cwd=tmp_path, **variables)


def report(path):
    return json.loads(path.read_text())


LONG = """
def blocks():
    for _ in range(5000):
        torch.conv1d(x, x)
    return sys.getallocatedblocks()
print(-blocks() + min(blocks() for _ in range(4)) < 5000, flush=True)
signal.raise_signal(signal.SIGTERM)
"""


def test_a_report_keeps_no_call_and_is_given_on_termination(tmp_path):
    done = run(tmp_path, LONG, "--report", "out.json")
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "True\n"), done.stderr
    assert "Passed on" in done.stderr
    written = report(tmp_path / "out.json")
    assert ("convolution", 25001) in [(row["op"], row["count"]) for row in written["counts"]]
    assert written["timings"][0]["shapes"] == [[1, 2, 3]] * 2


WITHOUT_OUR_CALLS = """
def until(is_profiled):
    deadline = time.time() + 60
    while torch.autograd._profiler_enabled() != is_profiled and time.time() < deadline:
        x.cumsum(0), time.sleep(0.001)
    return time.time() < deadline
print(until(False), until(True), until(False), sys.argv[1:])
"""


def test_windows_end_and_begin_without_our_calls_and_the_first_is_dropped(tmp_path):
    done = run(tmp_path, WITHOUT_OUR_CALLS, "--report=out.txt")
    assert done.stdout == "True True True ['--report=its-own']\n", done.stderr
    ops = {row["op"] for row in report(tmp_path / "out.txt")["timings"]}
    assert "cumsum" in ops
    assert "convolution" not in ops


OTHERS = """
if not (child := os.fork()):
    os._exit(torch.autograd._profiler_enabled())
time.sleep(0.6)
with torch.profiler.profile() as profile:
    time.sleep(1.2)
    x.flip(0)
print(os.waitpid(child, 0)[1], "aten::flip" in [event.name for event in profile.events()])
"""


def test_a_forked_child_and_the_programs_own_profiler_are_left_alone(tmp_path):
    done = run(tmp_path, OTHERS, "--report")
    assert (done.stdout, "Passed on" in done.stderr) == ("0 True\n", True), done.stderr


def test_each_rank_has_its_own_file(tmp_path):
    child = "subprocess.run([sys.executable, 'job.py'], env=os.environ | {'RANK': '1'})"
    source = f"'RANK' in os.environ or {child}"
    run(tmp_path, source, "--backend", "auto", "--report", "out.json")
    assert [bool(report(tmp_path / name)["counts"]) for name in ("out.json", "out.1.json")] == [
        True
    ] * 2


@pytest.mark.parametrize("option", ["--report=missing/out.json", "--report=."])
def test_a_file_that_cannot_be_written_is_refused_before_the_run(tmp_path, option):
    done = run(tmp_path, "print(1)", option)
    assert (done.returncode, done.stdout) == (2, "")
    assert "cannot write the report" in done.stderr
