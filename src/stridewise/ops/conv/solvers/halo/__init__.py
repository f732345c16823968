"""The halo solver, for Hopper: a box of the source stays in shared memory for all its taps.

Threads gather the tensor cores' left operand from that box into registers, so a tap is only an
offset, and a channels-first box serves as well as a channels-last one. The kernels lay out shared
memory by themselves, in pages of 1 KiB, so the box's shape and the rings' depths are run-time
arguments.
"""
