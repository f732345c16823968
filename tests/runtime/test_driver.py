"""What reaches the CUDA driver and Triton's launcher, seen through stand-ins for them."""

import ctypes
import itertools
import struct
import types

import pytest
import torch

from stridewise.core import torch_api
from stridewise.core.recipe import Recipe, Scalar, TensorMap
from stridewise.core.view import View
from stridewise.runtime.jit.triton_api import BoundKernel, TritonKernel
from stridewise.runtime.jit.variant import lower
from stridewise.runtime.launch import cuda_driver, cuda_graphs, solution

MAP = TensorMap(1, "fp16", (64, 64), (1, 64), (64, 64), (1, 1), 64, 64, 128)


class Driver:
    """Keeps the bytes of each parameter of each launch, and of each node of a graph."""

    def __init__(self):
        self.sizes, self.launches, self.nodes, self.replays = [], [], [], 0

    def parameters(self, table):
        places = (ctypes.c_void_p * len(self.sizes)).from_address(table)
        return [
            ctypes.string_at(place, size) for place, size in zip(places, self.sizes, strict=True)
        ]

    def cuLaunchKernelEx(self, config, function, table, extra):
        if table is not None:
            self.launches.append(self.parameters(ctypes.addressof(table._obj)))
            return
        _, start, _, size, _ = extra._obj
        self.launches.append(ctypes.string_at(start, ctypes.c_uint64.from_address(size).value))

    def cuGraphAddKernelNode(self, last, graph, before, count, node):
        self.nodes.append(self.parameters(cuda_driver._NODE.unpack(node)[2]))
        return 0

    def cuGraphLaunch(self, graph, stream):
        self.replays += 1

    def __getattr__(self, name):
        return lambda *arguments: 0


@pytest.fixture
def driver(monkeypatch):
    stand_in = Driver()
    for module in (cuda_driver, cuda_graphs):
        monkeypatch.setattr(module, "driver", lambda: stand_in)
    monkeypatch.setattr(cuda_driver, "_replace_address", lambda: stand_in.cuTensorMapReplaceAddress)
    monkeypatch.setattr(cuda_driver, "check_interface", lambda compiled, variant: None)
    return stand_in


def launch_of(*arguments):
    recipe = Recipe()
    recipe.launch("a:kernel", 1, {}, **{f"a{i}": value for i, value in enumerate(arguments)})
    return recipe.launches[0]


def loaded(driver, launch):
    lowered = lower(launch, "cuda")
    metadata = types.SimpleNamespace(shared=0, name="kernel", num_warps=4)
    compiled = types.SimpleNamespace(hash="", metadata=metadata, asm={"cubin": b""})
    kernel = cuda_driver.DriverKernel(compiled, lowered.variant, 0)
    kernel._function.value, driver.sizes = 1, cuda_driver.expected_sizes(lowered.variant)
    return BoundKernel(kernel, kernel.bind(lowered))


def pointer(slot):
    return View(slot, "fp16", (), ())


def test_parameters_are_laid_out_as_in_c(driver):
    arguments = (1, pointer(1), Scalar("eps"), 2.5, (7, Scalar("alpha")), pointer(0), 1 << 40, 9)
    bound = loaded(driver, launch_of(*arguments))
    for eps, alpha in ((1e-5, -3.0), (0.5, 0.0)):
        bound.launch([1000, 2000], {"alpha": alpha, "eps": eps}, 0)
        values = (1, 2000, eps, 2.5, 7, alpha, 1000, 1 << 40, 9, 0, 0)
        assert driver.launches.pop() == struct.pack("iQffifQqiQQ", *values)


def test_two_solutions_of_one_kernel_keep_their_own_numbers(driver):
    kernel, scaled = loaded(driver, launch_of(1, Scalar("alpha")))
    fixed = kernel.bind(lower(launch_of(2, 4.0), "cuda"))
    for launch in (scaled, fixed, scaled):
        launch([], {"alpha": 0.5}, 0)
    expected = [struct.pack("ifQQ", *values, 0, 0) for values in ((1, 0.5), (2, 4.0), (1, 0.5))]
    assert driver.launches == expected


def test_a_scalar_follows_a_tma_descriptor(driver):
    loaded(driver, launch_of(3, MAP, Scalar("alpha"), 4)).launch([0, 4096], {"alpha": 0.25}, 0)
    first, *_, alpha, last, _, _ = driver.launches[0]
    assert [first, alpha, last] == [
        struct.pack(*pair) for pair in (("i", 3), ("f", 0.25), ("i", 4))
    ]


def test_a_graph_is_replayed_only_with_the_scalars_that_it_was_made_with(driver, monkeypatch):
    monkeypatch.setattr(solution, "replays", cuda_graphs.Replays())
    monkeypatch.setattr(torch_api, "current_stream", lambda index: 0)
    bound = loaded(driver, launch_of(pointer(0), 5, Scalar("alpha")))
    twice = solution.Solution(torch.device("cuda", 0), None, Recipe(), [bound, bound])
    for alpha in (0.0,) * 4:
        twice.launch([1024], 0, {"alpha": alpha})
    assert [node[2] for node in driver.nodes] == [struct.pack("f", 0.0)] * 2
    assert (len(driver.launches), driver.replays) == (6, 1)
    for alpha in (-0.0, 2.0):
        twice.launch([1024], 0, {"alpha": alpha})
        assert driver.launches[-1] == struct.pack("QifQQ", 1024, 5, alpha, 0, 0)
    assert driver.replays == 1


def test_tritons_launcher_gets_addresses_and_scalars_in_their_tuples():
    seen = []
    metadata = types.SimpleNamespace(
        target=types.SimpleNamespace(backend="hip", warp_size=64), num_warps=4
    )
    compiled = types.SimpleNamespace(
        run=lambda *given: seen.append(given[9:]),
        hash="",
        metadata=metadata,
        function=0,
        packed_metadata=0,
    )
    arguments = (pointer(1), 3, (Scalar("eps"), (pointer(0), 2.5)), Scalar("alpha"))
    launch = TritonKernel(compiled).bind(lower(launch_of(*arguments), "hip"))
    for eps, alpha in itertools.product((0.5, 0.25), repeat=2):
        launch([1000, 2000], {"alpha": alpha, "eps": eps}, 0)
        assert seen.pop() == (2000, 3, (eps, (1000, 2.5)), alpha)
