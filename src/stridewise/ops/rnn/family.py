"""The family of recurrences."""

from stridewise.core.family import Family, is_not_miopens
from stridewise.core.torch_switches import cudnn_enabled
from stridewise.ops.rnn import persistent, policy, problem, reference, stepwise

family = Family(
    name="rnn",
    packages=("rnn", "common"),
    solvers={"persistent": persistent, "stepwise": stepwise},
    describe=problem.describe,
    proxies=reference.proxies,
    make_trial=reference.make_trial,
    stock_can_stand_in=is_not_miopens,
    require_gain=policy.require_gain,
    vendor_is_on=cudnn_enabled,
    vendor_call=reference.vendor_call,
)
