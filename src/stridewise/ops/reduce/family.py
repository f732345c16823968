"""The reduction family."""

from functools import partial

from stridewise.core.family import Family
from stridewise.ops.reduce import policy, reference
from stridewise.ops.reduce.engine import problem, program, proxy
from stridewise.ops.reduce.formulas import arrange

family = Family(
    name="reduce",
    packages=("reduce", "common"),
    solvers=program.solvers(arrange),
    describe=problem.describe,
    proxies=partial(proxy.proxies, arrange, reference.proxy_options),
    make_trial=reference.make_trial,
    require_gain=policy.require_gain,
    vendor_call=reference.vendor_call,
)
