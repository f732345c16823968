"""The GEMM family."""

from stridewise.core.family import Family
from stridewise.ops.gemm import policy, problem, ranking, reference

family = Family(
    name="gemm",
    packages=("gemm", "layout", "common"),
    candidates=ranking.candidates,
    build=ranking.build,
    describe=problem.describe,
    proxies=reference.proxies,
    make_trial=reference.make_trial,
    require_gain=policy.require_gain,
    vendor_is_on=policy.vendor_is_trusted,
    vendor_call=reference.vendor_call,
)
