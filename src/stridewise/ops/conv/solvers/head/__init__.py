"""The head solver, for few result channels: RGB heads, and the input gradient of stems.

The innermost axis's taps become columns of the product, which they fill, and are added up
afterwards. So the wide source is read about once.
"""
