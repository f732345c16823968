"""The convolution family."""

from stridewise.core.family import Family
from stridewise.core.torch_api import cudnn_enabled
from stridewise.ops.conv import policy, problem, proxy, ranking, reference, stock

family = Family(
    name="conv",
    packages=("conv", "gemm", "layout", "reduce", "common"),
    solvers={**ranking.SOLVERS, "channel_sum": ranking.ChannelSum()},
    describe=problem.describe,
    proxies=proxy.proxies,
    make_trial=reference.make_trial,
    likely_next=proxy.likely_next,
    require_gain=policy.require_gain,
    vendor_is_on=cudnn_enabled,
    vendor_is_faulty=policy.vendor_is_faulty,
    vendor_call=stock.vendor_call,
)
