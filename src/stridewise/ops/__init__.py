"""The operator families: for each, its problem, solvers, kernels and reference."""
