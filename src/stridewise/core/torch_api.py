"""PyTorch's dispatcher and autograd, through its private names. `tests/core/test_private_names.py`
pins those of this module and of its `torch_` neighbours."""

from __future__ import annotations

import ctypes
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from itertools import dropwhile
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree

from stridewise.core import versions

_C: Any = torch._C
_KEY = _C.DispatchKey

is_jit_tracing = _C._is_tracing
uses_cxx11_abi = torch.compiled_with_cxx11_abi
has_torch_function = _C._has_torch_function  # takes a sequence; also true under a function mode
without_torch_function = _C.DisableTorchFunction
# A decorator that imports Dynamo only when its function is called.
outside_dynamo = torch._disable_dynamo  # type: ignore[attr-defined]
without_dispatch_modes = _python_dispatch._disable_current_modes
# Called with False, this gives the thread's (pack, unpack) hooks or None. Old PyTorch lacks it.
saved_tensor_hooks: Any = getattr(_C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)
# A CPU-only build lacks these two functions, and never calls them.
current_device: Any = getattr(_C, "_cuda_getDevice", None)
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
# Inductor's allocators for (shape, strides, dtype) on the current device. They skip the dispatcher.
empty: dict[str, Callable[..., Tensor]] = {
    "cuda": _C._dynamo.guards._empty_strided_cuda,
    "cpu": _C._dynamo.guards._empty_strided_cpu,
}
_has_names: Any = getattr(Tensor, "has_names", None)  # recent PyTorch has no named tensors
math_attention = torch._scaled_dot_product_attention_math
# A `view` without autograd's limits on views, for a new tensor that nothing else holds.
reshaped_result = torch.ops.aten._unsafe_view.default
SPARE_KEY = "TESTING_ONLY_GenericMode"  # PyTorch registers nothing under it
BACKEND_KEYS = {name: _C.DispatchKeySet(getattr(_KEY, name)) for name in ("CUDA", "CPU")}


def _key_bits(*keys: Any) -> int:
    key_set = _C.DispatchKeySet(keys[0])
    for key in keys[1:]:
        key_set = key_set.add(key)
    return int(key_set.raw_repr())


# An absent optional tensor that C++ passes on adds AutogradOther.
_PLAIN_KEYS = {
    _key_bits(device, *autograd, *other)
    for device, own in ((_KEY.CUDA, _KEY.AutogradCUDA), (_KEY.CPU, _KEY.AutogradCPU))
    for autograd in ((), (own,))
    for other in ((), (_KEY.AutogradOther,))
}


_HOST_BIT = _key_bits(_KEY.CPU) & ~_key_bits(_KEY.CUDA)


def is_plain_call(keys: Any, with_lengths: bool = False) -> bool:
    """Whether a composite op was called eagerly, with no tracer, subclass or transform. A call
    `with_lengths` may have tensors on the host beside those on a GPU."""
    bits = keys.raw_repr()
    is_plain = bits in _PLAIN_KEYS or (with_lengths and bits & ~_HOST_BIT in _PLAIN_KEYS)
    return is_plain and forward_ad._current_level < 0


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a kernel may read the tensor's values straight from its memory. A subclass qualifies
    once its `__torch_function__` has run, unless it has a `__torch_dispatch__`."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) and (
        not isinstance(tensor, Tensor)
        or _C._is_torch_function_enabled()
        or _C._dispatch_keys(tensor).has(_KEY.Python)
    ):
        return False
    return _C._has_storage(tensor) and not (
        tensor.is_neg() or tensor.is_nested or tensor._is_zerotensor()
    )


def are_plain(*tensors: Tensor | None) -> bool:
    """Whether every tensor `is_ordinary`, and no tracer, mode or transform is active."""
    watched = (
        torch.compiler.is_dynamo_compiling()
        or forward_ad._current_level >= 0
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or is_jit_tracing()
    )
    return not watched and all(t is None or is_ordinary(t) for t in tensors)


def is_recording(*tensors: Tensor | None) -> bool:
    """Whether autograd would record an op on these. Grad mode alone does not tell: a program can
    turn it on inside inference mode, where autograd's dispatch keys stay excluded."""
    if not torch.is_grad_enabled():
        return False
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return not _C._dispatch_tls_is_dispatch_key_excluded(_KEY.AutogradFunctionality)
    return False


def is_in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def next_node_number() -> int:
    """The sequence number that autograd will give to this thread's next node."""
    return int(_C._autograd._get_sequence_nr())


def backward_node_number() -> int:
    """The sequence number of the node that autograd is running on this thread, or -1."""
    node = _C._current_autograd_node()
    return -1 if node is None else int(node._sequence_nr())


def is_in_function_forward() -> bool:
    """An autograd function switches forward-mode differentiation off for its forward pass.
    Inference mode does so too."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_called_by_autograd_function() -> bool:
    """Whether an autograd function is among the callers. It is slow, but sees past inference
    mode."""
    return any(
        isinstance(frame.f_locals.get(name), torch.autograd.function.FunctionCtx)
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_code.co_name == "forward"
        for name in frame.f_code.co_varnames[:1]
    )


def is_in_programs_function() -> bool:
    """In the forward pass of an autograd function that is not ours. Ours run only where gradients
    are recorded, and so never within a reentrant checkpoint's first pass."""
    return is_in_function_forward() and not any(
        (frame.f_code.co_name, frame.f_code.co_varnames[:1]) == ("forward", ("ctx",))
        and frame.f_globals.get("__name__", "").startswith("stridewise.")
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def may_be_checkpointed() -> bool:
    """A cheap test of whether a call could be in a checkpoint's forward pass or recomputation."""
    return bool(
        saved_tensor_hooks(False) or _C._current_graph_task_id() != -1 or is_in_function_forward()
    )


def backward_node_name() -> str:
    """The name of the node that autograd is running on this thread; empty if there is none."""
    node = _C._current_autograd_node()
    return "" if node is None else str(node.name())


def callers_of_kernel(module: str) -> list[str]:
    """The modules, innermost first, whose code has led to the running Python kernel of `module`."""
    names = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    outside = dropwhile(lambda name: name != module, names)
    return [name for name in outside if not name.startswith("stridewise.")]


def are_tracing(callers: Sequence[str]) -> bool:
    """A graph or a dispatch mode calls through `torch.ops` or from Inductor's code, and a transform
    is somewhere further out."""
    is_graph = any(name.startswith(("torch._ops", "torch._inductor")) for name in callers[:1])
    return is_graph or any(name.startswith("torch._functorch") for name in callers)


class CheckpointFrame(NamedTuple):
    """A call's place within a non-reentrant `torch.utils.checkpoint`."""

    notes: dict[object, object]  # our own storage, which lives as long as the checkpoint
    position: int  # how many tensors this pass has saved so far
    recomputation: object  # tells the recomputations apart; None in the forward pass


def checkpoint_frame() -> CheckpointFrame | None:
    """None unless the innermost saved-tensor hooks belong to a non-reentrant checkpoint."""
    hooks = saved_tensor_hooks(False)
    pack = hooks and inspect.unwrap(hooks[0])
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None
    cells = [cell.cell_contents for cell in pack.__closure__ or ()]
    closure = dict(zip(pack.__code__.co_freevars, cells, strict=True))
    if {"target_frame_ref", "gid"} <= closure.keys():
        frame = closure["target_frame_ref"]()
        position = frame.recomp_counter[closure["gid"]]
    elif frame := closure.get("frame"):
        position = len(frame.weak_holders)
    else:
        return None
    return CheckpointFrame(
        vars(frame).setdefault("stridewise_notes", {}), position, closure.get("gid")
    )


def generator_state(device: torch.device) -> object:
    """A key for the state of a device's default generator. None during graph capture."""
    if device.type == "cpu":
        with without_dispatch_modes():
            return hash(torch.default_generator.get_state().numpy().tobytes())
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return None
    generator = torch.cuda.default_generators[device.index]
    return generator.initial_seed(), generator.get_offset()


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Maps the tensors in nested containers. Returns `tree` itself if none changes."""
    leaves, shape = _pytree.tree_flatten(tree)
    mapped = [function(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    same = all(new is old for new, old in zip(mapped, leaves, strict=True))
    return tree if same else _pytree.tree_unflatten(mapped, shape)


def spare_key_on() -> Any:
    """A block in which this thread's ops, and their backward passes, carry `SPARE_KEY`."""
    return _C._IncludeDispatchKeyGuard(_C._parse_dispatch_key(SPARE_KEY))


def without_spare_key(keys: Any) -> Any:
    return keys.remove(_C._parse_dispatch_key(SPARE_KEY))


def defaults_of(op: str) -> list[tuple[str, object]]:
    """The name and the default of each argument of an op, such as "aten::sum.dim_IntList"."""
    name, _, overload = op.partition(".")
    return [(a.name, a.default_value) for a in _C._get_schema(name, overload).arguments]


def with_defaults(
    args: Sequence[Any], kwargs: Mapping[str, Any], defaults: Sequence[tuple[str, object]]
) -> tuple[Any, ...]:
    """A Python kernel's arguments, all of them, in the schema's order."""
    return *args, *[kwargs.get(name, value) for name, value in defaults[len(args) :]]


def kernel_of(op: str, device: str) -> Callable[..., Any]:
    """The kernel that now serves an op on "CUDA" or "CPU". Raises `RuntimeError` for none."""
    return functools.partial(torch.library.get_kernel(op, device).call_boxed, BACKEND_KEYS[device])


def origin_of_kernel(op: str, device: str) -> str:
    """Says where the kernel that now serves an op was registered."""
    try:
        return repr(torch.library.get_kernel(op, device))
    except RuntimeError:
        return ""


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def any_has_names(tensors: Sequence[Tensor]) -> bool:
    """A named tensor cannot pass between Python and a boxed kernel."""
    return bool(_has_names) and any(map(_has_names, tensors))


def linked_function(name: str) -> Any:
    """A C function of a library that PyTorch links to, on Linux. Raises `AttributeError`."""
    return getattr(ctypes.CDLL(_C.__file__), name)


def stream_getter() -> Any:
    """The C function that gives a GPU's current stream."""
    return linked_function("aoti_torch_get_current_cuda_stream")


def check_for(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Dynamo's test of whether tensors are like these: in type, dispatch keys, device, dtype,
    `requires_grad`, sizes and strides. It does not keep them."""
    sizes, strides = [[*t.shape] for t in tensors], [[*t.stride()] for t in tensors]
    guards = _C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[no-any-return]


def direct_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply` without its provisions for `torch.func`, which plain calls never need."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def ignoring_subclasses(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Hides a Function's backward pass from `__torch_function__`, as PyTorch's own nodes are."""

    @functools.wraps(backward)
    def wrapper(*arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return backward(*arguments)
        with _C.DisableTorchFunction():
            return backward(*arguments)

    return wrapper


def gradients_of(
    function: Callable[..., Any],
    operands: Sequence[Tensor | None],
    wanted: Sequence[bool],
    grad: Tensor | tuple[Tensor, ...],
) -> Sequence[Tensor]:
    """Within a backward pass, runs the function and gives the wanted operands' gradients."""
    inputs = [t for t, is_wanted in zip(operands, wanted, strict=True) if is_wanted]

    def of_inputs(*given: Any) -> Any:
        left = iter(given)
        return function(*[next(left) if w else t for t, w in zip(operands, wanted, strict=True)])

    if not inputs:
        return ()
    if torch.compiler.is_dynamo_compiling():  # compiled autograd cannot trace `autograd.grad`
        return torch.func.vjp(of_inputs, *inputs)[1](grad)  # type: ignore[no-any-return]
    differentiable = torch.is_grad_enabled()
    no_autocast = torch.autocast(
        next(t for t in inputs if t is not None).device.type, enabled=False
    )
    with torch.inference_mode(False), torch.enable_grad(), no_autocast:
        # A view of each, since one tensor may be several of the operands.
        leaves = [t.view_as(t) for t in inputs if t is not None]
        return torch.autograd.grad(of_inputs(*leaves), leaves, grad, create_graph=differentiable)


def gpu_sleep(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Acts as `torch.compiler.disable`, but adds no wrapper and does not import Dynamo."""
    if not versions.is_supported():
        return
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
