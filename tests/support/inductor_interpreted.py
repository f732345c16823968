"""Has Inductor treat the CPU as a card: it schedules and writes Triton kernels as it would for
that card, with our choices, and Triton's interpreter runs them."""

import contextlib
import re
import types
from unittest import mock

import numpy as np
import torch
import triton
from helpers import ON_GPU
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.hints import DeviceProperties
from triton.runtime.interpreter import ReduceOps

from stridewise.compiler import choices
from stridewise.device.arch import TARGETS
from stridewise.runtime.launch import interpreter

_HEURISTICS = "fixed_config", "pointwise", "reduction", "persistent_reduction"


def _by_halves(self, operands):
    """The interpreter would combine one element after another."""
    while operands[0].shape[self.axis] > 1:
        halves = [
            self.to_tensor(np.split(t.handle.data, 2, self.axis)[side], t.dtype)
            for side in (0, 1)
            for t in operands
        ]
        made = self.combine_fn.fn(*halves)
        operands = made if isinstance(made, tuple) else (made,)
    axes = () if self.keep_dims else self.axis
    return [self.to_tensor(t.handle.data.squeeze(axes), t.dtype) for t in operands]


def _own_block(name, given):
    return min(1024, triton.next_power_of_2(max(1, given[name.replace("BLOCK", "numel").lower()])))


class Kernel:
    """Launches with our config where it has one, and otherwise with few and large blocks."""

    def __init__(self, function, config, launches):
        self.function, self.config, self.launches = function, config, launches

    def run(self, *arguments, **_):
        names = self.function.arg_names
        given = dict(zip(names, arguments, strict=False))
        blocks = {
            name: self.config[name] if self.config else _own_block(name, given)
            for name in names[len(arguments) :]
        }
        axes = [axis for axis in "xyz" if f"{axis}numel" in given]
        grid = [triton.cdiv(given[f"{a}numel"], blocks.get(f"{a.upper()}BLOCK", 1)) for a in axes]
        if self.config:
            self.launches.append((self, given["xnumel"], given["r0_numel"]))
        with np.errstate(all="ignore"), mock.patch.object(ReduceOps, "generic_reduce", _by_halves):
            self.function[tuple(grid)](*arguments, **blocks)


def _loader(launches):
    def heuristic(config=None, **_):
        return lambda function: Kernel(function, config, launches)

    heuristics = types.SimpleNamespace(**dict.fromkeys(_HEURISTICS, heuristic))

    def load(self, name, source, device_str=None):
        # The interpreter has no libdevice, and the real heuristics would ask for a driver.
        source = re.sub(r"libdevice\.(?=(exp|log|sqrt|rsqrt|erf)\()", "tl.math.", source)
        source = source.replace("triton_helpers.set_driver", "# ")
        with mock.patch("torch._inductor.runtime.triton_heuristics", heuristics):
            return getattr(PyCodeCache.load(source + f"\n# {id(launches)}\n"), name)

    return load


@contextlib.contextmanager
def as_on_a_card(card="sm_90"):
    """Gives a list of each launch with a config of ours: the kernel, and its two lengths. On a GPU
    it changes nothing, and gives None."""
    if ON_GPU:
        yield None
        return
    interpreter._repair()
    arch, launches = TARGETS[card], []
    properties = DeviceProperties(
        type="cpu",
        index=0,
        multi_processor_count=arch.num_sms,
        cc=90,
        major=9,
        regs_per_multiprocessor=arch.registers,
        max_threads_per_multi_processor=2048,
        warp_size=arch.warp_size,
    )
    with (
        mock.patch.object(choices, "arch_of", return_value=arch),
        mock.patch.object(DeviceProperties, "create", return_value=properties),
        mock.patch.object(AsyncCompile, "triton", _loader(launches)),
        mock.patch("torch.utils._triton.triton_hash_with_backend", return_value=""),
        torch._inductor.config.patch(cpu_backend="triton", compile_threads=1),
        torch.compiler.config.patch(force_disable_caches=True),
    ):
        yield launches
