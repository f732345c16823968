"""The convolution family."""

from stridewise.core.family import Family
from stridewise.core.torch_api import cudnn_enabled
from stridewise.ops.conv import policy, precompile, problem, proxy, ranking, reference, stock

family = Family(
    name="conv",
    packages=("conv", "gemm", "layout", "reduce", "common"),
    candidates=ranking.candidates,
    build=ranking.build,
    describe=problem.describe,
    proxies=proxy.proxies,
    make_trial=reference.make_trial,
    likely_next=precompile.likely_next,
    require_gain=policy.require_gain,
    vendor_is_on=cudnn_enabled,
    vendor_is_faulty=policy.vendor_is_faulty,
    vendor_call=stock.vendor_call,
)
