"""General matrix multiplication (GEMM), batched and with a fused epilogue."""
