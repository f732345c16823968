"""The band solver: channels-first depthwise convolution on tensor cores.

Along the innermost axis, a row of one channel's filter is a banded (Toeplitz) matrix, by which many
rows of that channel are multiplied at once. The longer the filter, the fuller the band.
"""
