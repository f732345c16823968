"""Takes over PyTorch's own operators, so that an unmodified program runs on our kernels."""
