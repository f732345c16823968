"""The reduction engine, which the reductions, softmax and the norms are all built on."""
