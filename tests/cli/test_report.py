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


ELSEWHERE = """
import threading, torch.autograd.profiler_legacy
def profiled(*_, profiler=torch.profiler.profile):
    with profiler() as profile:
        x.flip(0)
    events = profile.function_events if hasattr(profile, "function_events") else profile.events()
    print("aten::flip" in [event.name for event in events])
def on_a_thread():
    thread = threading.Thread(target=profiled)
    thread.start(), thread.join()
def in_a_backward_pass():
    y = x.clone().requires_grad_()
    y.register_hook(profiled)
    y.sum().backward()
def of_the_old_kind():
    profiled(profiler=torch.autograd.profiler_legacy.profile)
while not torch.autograd._profiler_enabled():
    time.sleep(0.01)
{}()
deadline = time.time() + 20
while torch.autograd._profiler_enabled() and time.time() < deadline:
    time.sleep(0.01)
print(time.time() < deadline)
profiled()
"""


@pytest.mark.parametrize("how", ["on_a_thread", "in_a_backward_pass", "of_the_old_kind"])
def test_the_programs_profiler_can_start_anywhere(tmp_path, how):
    done = run(tmp_path, ELSEWHERE.format(how), "--report")
    assert (done.returncode, done.stdout) == (0, "True\n" * 3), done.stderr


SERVER = """
import threading
from stridewise.runtime.report import spans
def serve():
    deadline, most = time.time() + 6, 0
    while time.time() < deadline:
        torch.conv1d(x, x), torch.conv1d(x, x[..., :2]), x.cumsum(2)
        most = max(most, len(getattr(spans.log, "spans", ())))
    print(0 < most < 10_000)
threading.Thread(target=serve).start()
"""


def test_a_worker_thread_is_timed_once_the_main_one_is_idle(tmp_path):
    done = run(tmp_path, SERVER, "--report", "out.json")
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
    rows = {row["op"]: row for row in report(tmp_path / "out.json")["timings"]}
    assert rows["convolution"]["shapes"][0] == rows["cumsum"]["shapes"][0] == [1, 2, 3]


ONE_REGION = """
from stridewise.runtime.report import sampling
sampling._LAST_GAP = 0.25
is_on = torch.autograd._profiler_enabled
def until(is_profiled):
    deadline = time.time() + 60
    while is_on() != is_profiled and time.time() < deadline:
        time.sleep(0.01)
@torch.compiler.disable
def stays_closed():
    if is_warm:
        until(False)
        print(not any(time.sleep(0.01) or is_on() for _ in range(150)))
step = torch.compile(lambda y: (y + 1, stays_closed()), backend="eager")
is_warm = False
step(x)
is_warm = True
until(False), until(True)
step(x)
"""


def test_no_window_opens_within_a_range_that_began_in_the_last(tmp_path):
    done = run(tmp_path, ONE_REGION, "--report")
    assert done.stdout == "True\n", done.stderr


SLOW_TO_CLOSE = """
import stridewise
from stridewise.core import torch_profiler
torch_profiler.finish_launches = lambda: [time.sleep(0.01) for _ in range(120)]
with stridewise.trace(timed=True) as trace:
    x.cumsum(2)
print("cumsum" in [each.op for each in trace.timings])
"""


def test_the_timer_leaves_a_window_alone_while_it_waits_for_the_gpu(tmp_path):
    done = run(tmp_path, SLOW_TO_CLOSE, "--report")
    assert (done.stdout, "timing the program failed" in done.stderr) == ("True\n", False), (
        done.stderr
    )


FORK_BESIDE = """
import threading, stridewise
from stridewise.core import torch_profiler
def timed():
    with stridewise.trace(timed=True):
        torch_profiler.finish_launches = lambda: (closing.set(), time.sleep(1))
closing = threading.Event()
threading.Thread(target=timed).start()
closing.wait()
if not (child := os.fork()):
    os._exit(0)
signal.signal(signal.SIGALRM, lambda *_: os.kill(child, signal.SIGKILL))
signal.alarm(20)
print(os.waitpid(child, 0)[1])
"""


def test_a_fork_while_another_thread_closes_its_window(tmp_path):
    done = run(tmp_path, FORK_BESIDE)
    assert done.stdout == "0\n", done.stderr
