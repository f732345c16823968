"""Compiles kernels, in this process or in others."""
