"""The vendors' attention libraries.

Choosing one leaves PyTorch's math backend as it is, for the calls that the library cannot take.
"""

import torch

from stridewise.device.arch import Arch
from stridewise.runtime.libraries import Library, Switch, accepts

_cuda = torch.backends.cuda
_FLASH = Switch(_cuda.flash_sdp_enabled, _cuda.enable_flash_sdp)
_EFFICIENT = Switch(_cuda.mem_efficient_sdp_enabled, _cuda.enable_mem_efficient_sdp)
_CUDNN = Switch(_cuda.cudnn_sdp_enabled, _cuda.enable_cudnn_sdp)
_ROCM = Switch(
    lambda: _cuda.preferred_rocm_fa_library(), lambda name: _cuda.preferred_rocm_fa_library(name)
)

_CK = ("gfx90a", "gfx942", "gfx950")  # PyTorch 2.14 drops the first, and then refuses the switch
_AOTRITON = (*_CK, "gfx1100", "gfx1101", "gfx1150", "gfx1151", "gfx1200", "gfx1201")
_FUSED = f"sm_80 and later, {', '.join(_AOTRITON)}"


def _only(chosen: Switch) -> dict[Switch, bool]:
    return {switch: switch is chosen for switch in (_FLASH, _EFFICIENT, _CUDNN)}


def _has_flash() -> bool:
    return _cuda.is_flash_attention_available()


def _is_recent(arch: Arch) -> bool:
    return arch.capability >= 80 or arch.name in _AOTRITON


LIBRARIES = {
    "aotriton": Library(
        "hip",
        {_ROCM: "aotriton"},
        _has_flash,
        "USE_FLASH_ATTENTION",
        lambda arch: arch.name in _AOTRITON,
        ", ".join(_AOTRITON),
    ),
    "ck": Library(
        "hip",
        {_ROCM: "ck"},
        lambda: accepts(_ROCM, "ck", ".ck"),
        "USE_ROCM_CK_SDPA, earlier USE_CK_FLASH_ATTENTION",
        lambda arch: arch.name in _CK,
        ", ".join(_CK),
    ),
    "cudnn": Library(
        "cuda",
        _only(_CUDNN),
        lambda: bool(torch.backends.cudnn.is_available()),
        "USE_CUDNN",
        lambda arch: arch.capability >= 80,
        "sm_80 and later",
    ),
    "flash": Library("", _only(_FLASH), _has_flash, "USE_FLASH_ATTENTION", _is_recent, _FUSED),
    "efficient": Library(
        "",
        _only(_EFFICIENT),
        supports=lambda arch: arch.platform == "cuda" or _is_recent(arch),
        needs=f"any of NVIDIA's, {', '.join(_AOTRITON)}",
    ),
}
