"""The engine under pooling and interpolation: each result combines a window of the source."""
