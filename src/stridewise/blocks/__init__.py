"""`stridewise.fuse`: records what a module's `forward` does, and runs that with fused kernels."""
