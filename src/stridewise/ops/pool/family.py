"""The family of pooling."""

from stridewise.ops.gather.family import gather_family

family = gather_family("pool")
