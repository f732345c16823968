"""Strips: the register blocking that the depthwise, narrow and head solvers share.

A strip is several neighbouring results along one axis, and each position of a tile owns one. The
kernel loads the source rows under a strip once, and reuses each row for every tap that lands on it.
The other two axes lie across the strip, and the kernel loops over their taps.
"""
