"""Pins what `core/torch_*.py` take from PyTorch's internals. Triton's are pinned by the
cross-compilation and by every interpreted kernel."""

import itertools

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from stridewise.core import torch_api, torch_switches
from stridewise.core.tensors import looks_channels_last


def test_plain_tensors():
    x = torch.ones(2)
    assert torch_api.are_plain(x, None, torch.nn.Parameter(x))
    assert not torch_api.are_plain(x.to_sparse())
    assert not torch_api.are_plain(torch._neg_view(x))
    assert not torch_api.are_plain(FakeTensorMode().from_tensor(x))
    for watcher in (forward_ad.dual_level(), FlopCounterMode(display=False)):
        with watcher:
            assert not torch_api.are_plain(x)


def test_an_ops_defaults_are_those_of_its_schema():
    expected = [("self", None), ("dim", None), ("keepdim", False), ("dtype", None)]
    assert torch_api.defaults_of("aten::sum.dim_IntList") == expected


def test_an_unregistered_kernel_no_longer_serves_its_op():
    defined, kernels = (torch.library.Library("stridewise_pinned", k) for k in ("DEF", "IMPL"))
    defined.define("twice(Tensor x) -> Tensor")
    kernels.impl("twice", lambda x: 2 * x, "CPU")
    assert torch_api.kernel_of("stridewise_pinned::twice", "CPU")(torch.ones(())) == 2
    torch_api.unregister(kernels)
    with pytest.raises(RuntimeError):
        torch_api.kernel_of("stridewise_pinned::twice", "CPU")


@pytest.mark.skipif(not (torch.version.cuda or torch.version.hip), reason="needs a GPU build")
def test_pytorch_exports_its_current_stream():
    assert torch_api.stream_getter()


def test_a_checkpoints_frame_gives_both_passes_the_same_notes_and_positions():
    def block(x):
        for _ in range(2):
            frames.append(torch_api.checkpoint_frame())
            x = x.sin()
        return x

    frames, x = [], torch.ones(2, requires_grad=True)
    checkpoint(block, x, use_reentrant=False).sum().backward()
    places = [(frame.position, frame.recomputation is not None) for frame in frames]
    assert places == [(0, False), (1, False), (0, True), (1, True)]
    assert all(frame.notes is frames[0].notes for frame in frames)
    with torch.autograd.graph.save_on_cpu():
        assert torch_api.checkpoint_frame() is None


def test_a_backward_pass_is_known_with_its_node():
    seen, y = [], torch.ones(2, requires_grad=True).sin()
    y.register_hook(
        lambda _: seen.append((torch_api.is_in_backward(), torch_api.backward_node_name()))
    )
    y.sum().backward()
    assert seen == [(True, "SinBackward0")]
    assert not torch_api.is_in_backward()


def test_a_functions_forward_pass_is_known_whatever_the_grad_mode():
    def block(x):
        with torch.enable_grad():
            seen.append(torch_api.is_in_function_forward())
        return x + 1

    seen, x = [], torch.ones(2, requires_grad=True)
    checkpoint(block, x, use_reentrant=True), block(x)
    assert seen == [True, False]


def test_nothing_is_recorded_in_inference_mode():
    x = torch.ones(2, requires_grad=True)
    assert torch_api.is_recording(None, x)
    with torch.inference_mode(), torch.enable_grad():
        assert not torch_api.is_recording(x)


def test_plain_keys():
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    assert torch_api.is_plain_call(keys)
    assert torch_api.is_plain_call(keys.add(torch._C.DispatchKey.AutogradCUDA))
    assert not torch_api.is_plain_call(keys.add(torch._C.DispatchKey.Python))


def test_tf32_follows_both_of_pytorchs_switches():
    for allowed in (True, False):
        torch.backends.cudnn.allow_tf32 = allowed
        assert torch_switches.conv_may_use_tf32(False) == allowed
    for precision in ("tf32", "ieee"):
        torch.backends.cudnn.conv.fp32_precision = precision
        assert torch_switches.conv_may_use_tf32(False) == (precision == "tf32")


def test_tf32_follows_matmul_when_cudnn_is_off():
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=True):
        assert not torch_switches.conv_may_use_tf32(False)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="a build for the CPU alone")
def test_gpu_names_exist():
    assert callable(torch_api.current_device)
    assert callable(torch_api.current_stream)
    assert callable(torch_api.empty["cuda"])
    assert callable(torch.cuda._sleep)
    assert callable(torch._C._select_conv_backend)
    assert callable(torch._C._conv_determine_backend_memory_format)


def test_layout_is_judged_as_pytorch_judges_it():
    for shape in itertools.product([1, 2], repeat=4):
        for strides in itertools.product([0, 1, 2, 4, 8], repeat=4):
            tensor = torch.empty_strided(shape, strides)
            expected = torch.ops.aten.is_strides_like_format(tensor, torch.channels_last)
            assert looks_channels_last(tensor) == expected


def test_a_check_of_tensors_tells_every_difference_that_a_plan_depends_on():
    x = torch.ones(3, 3)
    check = torch_api.check_for([x, x[0]])
    assert check(x.clone(), x[1])
    others = [x.T, x[:2], x.half(), x.clone().requires_grad_(), torch._neg_view(x), x.to("meta")]
    assert not any(check(other, x[0]) for other in others)
    assert not check(x, x[:, 0])
