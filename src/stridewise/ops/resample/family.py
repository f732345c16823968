"""The family of interpolation. Sampling on a grid has problems of its own, in `grid/`."""

from stridewise.ops.gather.family import gather_family

family = gather_family("resample")
