"""The family of padding and upsampling.

It has no vendor call to time, since coalescing has lost the dimensions of PyTorch's op.
"""

from stridewise.core.family import Family
from stridewise.ops.layout import policy, problem, reference, remap

family = Family(
    name="layout",
    packages=("layout", "common"),
    solvers={"remap": remap},
    describe=problem.describe,
    proxies=reference.proxies,
    make_trial=reference.make_trial,
    require_gain=policy.require_gain,
)
