"""The algorithms, each under the name that a trace shows."""
