"""Convolution as an implicit GEMM: fprop (the forward pass), dgrad and wgrad (the gradients of the
input and of the weight). A tap is one position of the filter."""
