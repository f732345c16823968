"""Has Inductor generate reductions for a card that is not there, and compiles them for it.

python tests/support/inductor_stand_in.py gfx950   # prints each function's kernels as JSON
"""

import contextlib
import json
import sys
import types
from unittest import mock

import torch
import triton
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from triton.backends.compiler import GPUTarget

from stridewise.compiler.backend import our_reductions
from stridewise.device.arch import TARGETS
from stridewise.runtime import handle

FUNCTIONS = {
    "short rows": (lambda x: x.amax(1), (65536, 256)),
    "long rows": (lambda x: x.amax(1), (4096, 65536)),
    "few rows": (lambda x: x.sum(1), (4, 1 << 23)),
    "columns": (lambda x: x.sum(0), (32768, 4096)),
    "a row to a block": (lambda x: x.softmax(1), (64, 4096)),
}


@contextlib.contextmanager
def pretending(arch):
    hip = arch.platform == "hip"
    major = 9
    properties = DeviceProperties(
        type=arch.platform,
        index=0,
        multi_processor_count=arch.num_sms,
        cc=arch.capability or arch.name,
        major=major,
        regs_per_multiprocessor=arch.registers,
        max_threads_per_multi_processor=2048,
        warp_size=arch.warp_size,
    )
    card = types.SimpleNamespace(
        **properties._asdict(), minor=0, name=arch.name, gcnArchName=arch.name
    )
    with (
        mock.patch.object(torch.version, "hip", "7.0" if hip else None),
        mock.patch.object(DeviceProperties, "create", return_value=properties),
        mock.patch.object(handle, "arch_of", return_value=arch),
        mock.patch("torch.cuda.get_device_properties", return_value=card),
        mock.patch("torch.cuda.get_device_capability", return_value=(major, 0)),
        mock.patch("torch.utils._triton.triton_hash_with_backend", return_value=""),
        mock.patch("torch._inductor.scheduler.has_triton", return_value=True),
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"),
        torch._inductor.config.patch(compile_threads=1, pad_outputs=False),
    ):
        yield


def generated(function, shape):
    """The source of each kernel."""
    with torch._subclasses.FakeTensorMode(shape_env=ShapeEnv()) as mode:
        x = torch.empty(shape, dtype=torch.bfloat16, device="cuda")
        module = make_fx(lambda x: (function(x),), select_decomp_table())(x)
        graph = GraphLowering(module, [x], shape_env=mode.shape_env, is_inference=True)
        with (
            V.set_fake_mode(mode),
            V.set_graph_handler(graph),
            V.set_debug_handler(mock.MagicMock()),
        ):
            graph.run(x)
            graph.codegen()
    return list(graph.wrapper_code.src_to_kernel)


def compiled(source, arch):
    module = torch._inductor.codecache.PyCodeCache.load(source.replace("Placeholder.", ""))
    kernel = next(v for v in vars(module).values() if hasattr(v, "triton_meta"))
    (config,), meta = kernel.configs, kernel.triton_meta
    blocks = {k: v for k, v in config.kwargs.items() if k.endswith("BLOCK")}
    options = {k: v for k, v in config.all_kwargs().items() if k not in blocks}
    code = triton.compiler.ASTSource(
        kernel.fn, meta["signature"], meta["constants"] | blocks, meta["configs"][0]
    )
    target = GPUTarget(arch.platform, arch.capability or arch.name, arch.warp_size)
    binary = triton.compile(code, target, options)
    return {
        "source": source,
        "blocks": blocks,
        "warps": binary.metadata.num_warps,
        "waves_per_eu": getattr(binary.metadata, "waves_per_eu", None),
        "ttir": binary.asm["ttir"],
    }


if __name__ == "__main__":
    card = TARGETS[sys.argv[1]]
    with pretending(card):
        with our_reductions():
            found = {
                name: [compiled(source, card) for source in generated(*case)]
                for name, case in FUNCTIONS.items()
            }
        found["plain"] = generated(*FUNCTIONS["long rows"])
    print(json.dumps(found))
