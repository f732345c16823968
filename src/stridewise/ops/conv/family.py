"""The convolution family."""

from stridewise.core.family import Family, is_not_miopens
from stridewise.core.torch_switches import cudnn_enabled
from stridewise.ops.conv import policy, problem, proxy, ranking, reference, stock

family = Family(
    name="conv",
    packages=("conv", "gemm", "layout", "reduce", "common"),
    solvers={**ranking.SOLVERS, "channel_sum": ranking.ChannelSum()},
    describe=problem.describe,
    proxies=proxy.proxies,
    make_trial=reference.make_trial,
    stock_can_stand_in=is_not_miopens,
    require_gain=policy.require_gain,
    vendor_is_on=cudnn_enabled,
    vendor_is_faulty=policy.vendor_is_faulty,
    vendor_call=stock.vendor_call,
)
