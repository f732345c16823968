"""PyTorch's settings, and the kernels that stock picks by them, through its private names."""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.core.tensors import looks_channels_last

_C: Any = torch._C

cudnn_enabled = _C._get_cudnn_enabled
SUGGEST_NHWC = "PYTORCH_MIOPEN_SUGGEST_NHWC"  # ROCm reads this variable on every convolution


def switches() -> Hashable:
    """The settings that may decide a hooked call, as `native/csrc/guards.h` has them."""
    return (
        _C.is_grad_enabled(),
        _C.is_inference_mode_enabled(),
        _C._is_any_autocast_enabled(),
        _C._get_deterministic_algorithms(),
        conv_switches(),
        attention_is_restricted(),
        _C._get_overrideable_sdp_enabled(),
        _C._get_fp32_precision_getter("cuda", "conv"),
        _C._get_fp32_precision_getter("cuda", "matmul"),
    )


def is_repeatable() -> bool:
    """Whether the program has asked for the same bits in every run."""
    return bool(_C._get_deterministic_algorithms() or _C._get_cudnn_deterministic())


def set_cudnn_benchmark(searches: bool) -> bool:
    """Gives the earlier value. PyTorch's public switch raises once a test has frozen it."""
    earlier = bool(_C._get_cudnn_benchmark())
    if earlier != searches:
        _C._set_cudnn_benchmark(searches)
    return earlier


def stock_conv_is_channels_last(x: Tensor, w: Tensor, settings: Sequence[Any]) -> bool:
    """The layout that stock gives a 2-D or 3-D convolution's output and gradients.

    `settings` are the arguments of `aten::convolution` after the bias.
    """
    if not x.is_cuda:  # the interpreter stands in for a GPU with cuDNN
        return bool(cudnn_enabled()) and (looks_channels_last(x) or looks_channels_last(w))
    backend = _C._select_conv_backend(x, w, None, *settings, None)
    return bool(_C._conv_determine_backend_memory_format(x, w, backend) != torch.contiguous_format)


def conv_switches() -> object:
    """The settings on which that layout, and the choice of a library, depend."""
    if torch.version.hip:
        return cudnn_enabled(), os.environ.get(SUGGEST_NHWC)
    return cudnn_enabled()


def _allows_tf32(op: str) -> bool:
    """The most specific of PyTorch's settings that is not "none" decides."""
    for scope in (("cuda", op), ("cuda", "all"), ("generic", "all")):
        precision = _C._get_fp32_precision_getter(*scope)
        if precision != "none":
            return bool(precision == "tf32")
    return False


def conv_may_use_tf32(on_rocm: bool) -> bool:
    """With the vendor's library off, stock's convolutions are GEMMs and follow matmul's setting.
    The setting for convolutions is on by default on ROCm too, but never reaches MIOpen."""
    if not cudnn_enabled():
        return _allows_tf32("matmul")
    return not on_rocm and _allows_tf32("conv")


def rnn_may_use_tf32(on_rocm: bool) -> bool:
    """As `conv_may_use_tf32`."""
    if not cudnn_enabled():
        return _allows_tf32("matmul")
    return not on_rocm and _allows_tf32("rnn")


def matmul_may_use_tf32() -> bool:
    return _allows_tf32("matmul")


def attention_is_restricted() -> bool:
    """Whether any of the platform's attention backends is switched off."""
    return not (
        (_C._get_cudnn_sdp_enabled() or torch.version.hip)
        and _C._get_flash_sdp_enabled()
        and _C._get_mem_efficient_sdp_enabled()
        and _C._get_math_sdp_enabled()
    )


def attention_order() -> tuple[int, ...] | None:
    """The order in which stock tries its backends, inside an `sdpa_kernel` block. Such a block is
    known by the "overrideable" backend, which it switches off."""
    return None if _C._get_overrideable_sdp_enabled() else tuple(_C._get_sdp_priority_order())


def attention_backend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> str:
    """The backend that stock would pick: "MATH", "FLASH", "EFFICIENT" or "CUDNN"."""
    try:
        chosen = torch._fused_sdp_choice(
            q, k, v, mask, dropout, causal, scale=scale, enable_gqa=grouped
        )
    except RuntimeError:  # since the forward pass, the program has switched every backend off
        return "MATH"
    return str(_C._SDPBackend(chosen).name).removesuffix("_ATTENTION")


def autocasts_to_fp32(op: str, device_type: str) -> bool:
    """Whether autocast widens this op to fp32. Some PyTorch versions leave it alone."""
    if not torch.is_autocast_enabled(device_type):
        return False
    key = f"Autocast{device_type.upper()}"
    return bool(_C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", key))
