"""The reduction engine, which the reductions, softmax and the norms are all built on.

It splits a tensor's dimensions into reduced ones and kept (non-reduced) ones.
"""
