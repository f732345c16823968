"""Launches that come back with the same addresses run as one CUDA graph."""

import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_right, exact, only_ours, randn

from stridewise.runtime.launch import cuda_graphs, solution

on_nvidia = pytest.mark.skipif(bool(torch.version.hip), reason="needs CUDA's graphs")


@pytest.fixture
def replays(monkeypatch):
    monkeypatch.setattr(solution, "replays", fresh := cuda_graphs.Replays())
    return fresh


@pytest.fixture
def made(monkeypatch):
    """The addresses of each graph, which launches nothing. Negative ones cannot be made."""
    found = []

    class Graph:
        def __init__(self, launches, addresses, scalars):
            found.append(addresses)
            if addresses < 0:
                raise RuntimeError
            self.launch = int

    monkeypatch.setattr(cuda_graphs, "Graph", Graph)
    monkeypatch.setattr(cuda_graphs, "_MAX_GRAPHS", 4)
    monkeypatch.setattr(cuda_graphs, "_CALLS_A_GRAPH", 10)
    return found


def replayed(keys):
    replays = cuda_graphs.Replays()
    return [bool(replays.replay(key) or replays.note(key, (), key, {})) for key in keys]


def test_a_graph_is_made_at_the_third_sighting(made):
    assert replayed([1, 2] * 4) == [False] * 6 + [True] * 2
    assert made == [1, 2]


def test_a_loop_with_more_calls_than_fit_keeps_its_first_graphs(made):
    assert replayed(list(range(6)) * 100)[-6:] == [True] * 4 + [False] * 2
    assert made == [0, 1, 2, 3]


def test_graphs_out_of_use_make_room_for_a_new_loop(made):
    assert all(replayed([0, 1, 2, 3] * 9 + [0, 4, 5, 6] * 4)[-4:])
    assert sorted(made) == list(range(7))


def test_few_graphs_are_made_if_none_is_ever_replayed(made):
    assert not any(replayed([key for key in range(100) for _ in range(3)]))
    assert len(made) <= 4 + 300 // 10


def test_a_failure_leaves_single_launches(made):
    assert not any(replayed([-1] * 4 + [1] * 4))
    assert made == [-1]


def test_a_graph_that_does_not_launch_is_not_made_again(made):
    replays = cuda_graphs.Replays()
    for _ in range(9):
        replays.note(1, (), 1, {})
    assert made == [1]


def step(x, w):
    y = F.batch_norm(F.conv2d(x, w, padding=1), None, None, training=True)
    return [y.detach(), *torch.autograd.grad(y, (x, w), x.detach())]


def operands(layout="last"):
    shapes = ((32, 64, 32, 32), (64, 64, 3, 3))
    return [randn(*s, dtype=torch.bfloat16, layout=layout).requires_grad_() for s in shapes]


@pytest.mark.gpu
@on_nvidia
@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_replay_reads_new_values_and_gives_the_same_bits(replays, layout):
    x, w = operands(layout)
    with only_ours():
        for _ in range(8):
            step(x, w)
        count = len(replays.graphs)
        x.data.normal_()
        results = [t.cpu() for t in step(x, w)]
        assert len(replays.graphs) == count >= 3
        with torch.cuda.stream(torch.cuda.Stream()):
            singly = [t.cpu() for t in step(x, w)]
        y = F.conv2d(x, w, padding=1)
    assert all(map(torch.equal, results, singly))
    assert_right(results[0], F.batch_norm(exact(y), None, None, training=True).detach().cpu())


@pytest.mark.gpu
@on_nvidia
def test_the_profiler_sees_each_kernel_under_its_op(replays):
    x, w = operands()
    with only_ours():
        for _ in range(8):
            step(x, w)
        with torch.profiler.profile(acc_events=True) as profile:
            step(x, w)
    assert replays.graphs
    counts = [len(e.kernels) for e in profile.events() if "native_batch_norm" in e.name]
    assert counts == [3, 3]


@pytest.mark.gpu
@on_nvidia
def test_making_a_graph_spoils_no_capture_on_another_thread(replays):
    x, total, graph = operands()[0].detach(), torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()

    def norms():
        for _ in range(6):
            F.batch_norm(x, None, None, training=True)

    with only_ours(), torch.cuda.stream(torch.cuda.Stream()):
        with torch.cuda.stream(torch.cuda.default_stream()):
            F.batch_norm(x, None, None, training=True)  # its memory is then at hand
        graph.capture_begin()
        (other := threading.Thread(target=norms)).start()
        other.join()
        total += 1
        graph.capture_end()
    graph.replay()
    assert (total.item(), len(replays.graphs)) == (1, 1)
