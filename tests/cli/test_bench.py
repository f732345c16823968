"""`stridewise bench` of whole models and of host time."""

import dataclasses
import json
import os
from types import SimpleNamespace

import pytest
import torch
from helpers import DEVICE, ON_GPU, cli, python
from torch import nn
from typer.testing import CliRunner

import stridewise
from stridewise.cli.bench import host_time, model_timing, models, zoo
from stridewise.cli.bench.chart import draw
from stridewise.cli.bench.model_timing import EAGER, Run, setups_of, summarise, void_wrong_times
from stridewise.cli.bench.step import PLAIN, Outcome, Step, Workload, random_input
from stridewise.cli.bench.worker import Worker
from stridewise.cli.main import app
from stridewise.ops.families import benchmark_cases
from stridewise.runtime.settings import Settings

SMALL = zoo.workloads(small=True)
imports_libraries = pytest.mark.xdist_group("third party")


def small_step(name):
    try:
        pytest.importorskip(SMALL[name].package)
    except AttributeError as error:  # it uses a name that this PyTorch has removed
        pytest.skip(f"{SMALL[name].package} does not support this PyTorch: {error}")
    return Step(SMALL[name], DEVICE)


@imports_libraries
@pytest.mark.parametrize("name", SMALL)
def test_a_zoo_model_takes_a_step_that_leaves_its_weights_alone(name):
    step = small_step(name)
    weights = [p.detach().clone() for p in step.model.parameters()]
    step()
    assert all(map(torch.equal, weights, step.model.parameters()))
    gradients = [p.grad for p in step.model.parameters() if p.grad is not None]
    assert any(gradient.any() for gradient in gradients) == SMALL[name].trains


@imports_libraries
@pytest.mark.parametrize("name", ["wav2vec2_ctc", "bert_base", "llama_decode"])
def test_a_compared_step_is_close_to_fp32(name):
    found, answers = small_step(name).results(), Step(SMALL[name], DEVICE, exact=True).results()
    for result, answer in zip(found, answers, strict=True):
        assert torch.dist(result, answer) < 0.05 * answer.norm()


@imports_libraries
def test_compiling_reaches_a_model_that_is_run_by_another_method():
    graphs, step = [], small_step("wan_vae")
    step.compile(lambda graph, inputs: graphs.append(graph) or graph.forward, "default")
    step()
    assert graphs


def test_a_compared_step_keeps_batch_statistics_and_drops_nothing():
    def build():
        return nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())

    step = Step(Workload(build, random_input(8, 4), True, as_used=True), DEVICE, exact=True)
    output, _ = step.results()
    assert output.all()
    assert output.view(8, 4).mean(0).abs().max() < 1e-5
    assert all(layer.training for layer in step.model.modules())


def test_a_compared_step_keeps_gradients_that_fp16_would_lose():
    def forward(model, x):
        y = model(x)
        return Outcome(y, 1e-8 * y.float().sum())

    workload = Workload(lambda: nn.Linear(4, 4), random_input(8, 4), True, forward=forward)
    workload = workload._replace(dtype=torch.float16)
    found, answer = (Step(workload, DEVICE, exact=exact).results()[1] for exact in (False, True))
    assert torch.dist(found, answer) < 0.05 * answer.norm()


def test_every_name_means_one_thing():
    operators = {name for case in benchmark_cases() for name in (case.name, case.family)}
    names = [name for family in model_timing.FAMILIES.values() for name in family]
    names += [*model_timing.FAMILIES, *operators]
    assert len(names) == len(set(names))


def test_a_zoo_model_has_one_setup():
    assert setups_of("swin_t", "eager") == [("first", "eager")]
    assert setups_of("resnet50", "fused") == [("first", "fused")]
    assert setups_of("swin_t", "compiled") == [("first", "default")]


def test_kernel_time_counts_only_the_gpus_own_work():
    def event(device, microseconds, is_user_annotation=False):
        return SimpleNamespace(
            device_type=getattr(torch.autograd.DeviceType, device),
            time_range=SimpleNamespace(elapsed_us=lambda: microseconds),
            is_user_annotation=is_user_annotation,
        )

    events = [event("CUDA", 1000), event("CUDA", 500), event("CPU", 70), event("CUDA", 900, True)]
    assert model_timing.kernel_ms(events) == 1.5


def runs_of(name, error=0.01, setups=EAGER):
    runs = [
        Run(name, False, *setup, 2, 60 - 20 * i, 40, 9, 0.01, 0.01)
        for i, setup in enumerate(setups)
    ]
    runs += [Run(name, True, *setup, 1, 20, 10, 9, 0.01, error) for setup in setups]
    void_wrong_times(runs)
    return runs


def test_a_model_that_is_further_from_fp32_than_stock_has_no_speedup():
    found = summarise([*runs_of("right"), *runs_of("wrong", 0.02), *runs_of("lost", float("nan"))])
    gains = [(row["first_setup"], row["better_setup"], row["kernels"]) for row in found]
    assert gains == [(3, 2, 4), *[(None, None, None)] * 2]


def test_a_chart_of_models_with_different_setups(tmp_path):
    draw("a card", runs_of("one", setups=[PLAIN]) + runs_of("both"), chart := tmp_path / "a.svg")
    assert all(words in chart.read_text("utf-8") for words in ("both", "3.00", "2.00", "a card"))


def test_a_wrong_or_failing_model_costs_the_others_nothing(monkeypatch):
    def measure(names, level):
        if names == ["segresnet"]:
            raise torch.OutOfMemoryError
        return runs_of(names[0], 0.5 if names == ["swin_t"] else 0.01, [PLAIN])

    monkeypatch.setattr(model_timing, "measure", measure)
    monkeypatch.setattr(models, "_require", lambda package, purpose: None)
    monkeypatch.setattr(models, "gpu_handle", lambda purpose: None)
    monkeypatch.setattr(models, "versions", lambda: {"device": "a card"})
    done = CliRunner().invoke(app, ["bench", "zoo"])
    assert done.exit_code == 1
    assert [done.output.count(words) for words in ("3.00x", "4.00x", "WRONG")] == [10, 10, 2]
    assert "segresnet failed: the GPU has too little memory" in done.output
    assert "wrong results: swin_t" in done.output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("resnet50", "vae.128"), "unknown model 'vae.128'"),
        (("models", "--dtype", "fp32"), "for operators alone"),
        (("zoo", "--layout", "last"), "for operators alone"),
        (("--plot", "nowhere/chart.svg"), "a folder that exists"),
    ],
)
def test_bad_input_for_models(arguments, words):
    done = CliRunner().invoke(app, ["bench", *arguments])
    assert (done.exit_code, words in done.output) == (2, True), done.output


# A worker imports the main script again, so these stand-ins for a GPU reach it too.
ON_THE_CPU = """
import dataclasses, json, os, torch
from stridewise.cli.bench import model_timing as timing
from stridewise.cli.bench.step import Workload, random_input
from stridewise.runtime import settings

def note_turn():
    with open("turns", "a") as turns:
        print(os.getpid(), settings.active is not None, file=turns)

torch.cuda.synchronize = lambda: None
torch.cuda.reset_peak_memory_stats = note_turn
torch.cuda.memory_stats = lambda: {"requested_bytes.all.peak": 1e6}
timing._DEVICE, timing._MIN_SECONDS, timing._profiled_ms = "cpu", 0, lambda step: 1.0
timing.EVERY["tiny"] = Workload(torch.nn.GELU, random_input(64), False, as_used=True)
if __name__ == "__main__":
    print(json.dumps([dataclasses.asdict(run) for run in timing.measure(["tiny"], "eager")]))
"""


def test_the_sides_take_five_turns_in_their_own_processes(tmp_path):
    (tmp_path / "job.py").write_text(ON_THE_CPU)
    done = python("job.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    stock, ours = (Run(**run) for run in json.loads(done.stdout))
    assert min(stock.step_ms, ours.step_ms) > 0
    assert 0 < stock.output_error == ours.output_error < 0.01
    turns = [line.split() for line in (tmp_path / "turns").read_text().splitlines()]
    assert [enabled for _, enabled in turns] == ["False", "True"] * 5
    assert len({process for process, _ in turns}) == 2


def test_a_worker_outlives_an_error_and_names_it():
    with Worker(os.getpid) as worker:
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            worker.call(divmod, 0)
        assert worker.call(int) != os.getpid()


@pytest.mark.usefixtures("unchecked_when_interpreted")
def test_host_time_calls_our_kernels_and_one_call_that_auto_passes_on():
    assert len(host_time.calls_of(["dense", "gemm", "norm"], DEVICE)) == 4 + 2 + 10 + 1
    calls = host_time.calls_of(["gemm"], DEVICE)
    assert list(calls) == ["mm", "linear with bias", host_time.PASSED_ON]
    for name, call in calls.items():
        passed_on = name == host_time.PASSED_ON and ON_GPU  # interpreted, auto takes every call
        with stridewise.enabled(backend="auto" if passed_on else "triton"):
            with stridewise.trace() as trace:
                call()
            assert [c.backend == "triton" for c in trace.calls] == [not passed_on], str(trace)


def test_host_time_is_the_best_of_nine_alternating_rounds(monkeypatch):
    order, times = [], iter([9, 8, 7, 6, 2, 3, *range(10, 22)])

    @dataclasses.dataclass
    class Scripted:
        ours: Settings | None

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def call(self, method, name=None):
            if name is None:
                return ["mm"]
            order.append(self.ours)
            return next(times)

    monkeypatch.setattr(host_time, "Worker", lambda side, families, ours, device: Scripted(ours))
    ours = Settings("triton")
    assert host_time.measure(["gemm"], ours) == {"stock": {"mm": 2}, "ours": {"mm": 3}}
    assert order == [None, ours] * 9


def test_host_time_in_two_processes(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # it would run thousands of kernels
    found = host_time.measure(["reduce"], Settings("triton"), DEVICE)
    assert all(0 < found[side][host_time.PASSED_ON] < float("inf") for side in ("stock", "ours"))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "setups"), [("resnet18_batch1", 2), ("lstm_ctc", 1)])
def test_bench_of_a_model(name, setups):
    done = cli("bench", name, "--json")
    assert done.returncode == 0, done.stderr
    runs = json.loads(done.stdout)["runs"]
    assert len(runs) == 2 * setups
    assert all(run["step_ms"] > 0 and run["kernel_ms"] > 0 for run in runs)
