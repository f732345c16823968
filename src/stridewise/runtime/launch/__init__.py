"""Runs plans: through the CUDA driver, or in the interpreter."""
