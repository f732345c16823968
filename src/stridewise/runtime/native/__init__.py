"""The native core: a C++ kernel in front of the Python ones, which repeats what they did."""
