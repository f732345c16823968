"""The head solver, for few result channels: RGB heads, and the dgrad of stems.

So few channels cannot fill the GEMM's N. The taps of the innermost axis therefore become further
columns, which are added up afterwards. The wide source is then read about once.
"""
