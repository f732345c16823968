"""The vendors' GEMM libraries. The architectures are those that PyTorch 2.14 admits."""

import torch

from stridewise.runtime.libraries import Library, Switch, accepts

_BLAS = Switch(
    lambda: torch.backends.cuda.preferred_blas_library(),
    lambda name: torch.backends.cuda.preferred_blas_library(name),
)
_CK = ("gfx90a", "gfx942", "gfx950")
_LT = (*_CK, "gfx1100", "gfx1101", "gfx1150", "gfx1151", "gfx1200", "gfx1201")

LIBRARIES = {
    "hipblas": Library("hip", {_BLAS: "hipblas"}),
    "hipblaslt": Library(
        "hip",
        {_BLAS: "hipblaslt"},
        lambda: accepts(_BLAS, "hipblaslt", "lt"),  # older ROCm releases serve fewer of these
        supports=lambda arch: arch.name in _LT,
        needs=", ".join(_LT),
    ),
    "ck": Library(
        "hip",
        {_BLAS: "ck"},
        lambda: accepts(_BLAS, "ck", ".ck"),
        "USE_ROCM_CK_GEMM",
        lambda arch: arch.name in _CK,
        ", ".join(_CK),
    ),
    "cublas": Library("cuda", {_BLAS: "cublas"}),
    "cublaslt": Library("cuda", {_BLAS: "cublaslt"}),
}
