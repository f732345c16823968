"""The Hopper implicit GEMM: persistent, warp-specialised Gluon kernels fed by TMA, for dense
channels-last operands."""
