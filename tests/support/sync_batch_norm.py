"""Under torchrun: a synchronised batch norm over uneven shares of a batch, against one over all."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import DEVICE, ON_GPU, assert_right, exact, only_ours, randn, with_gradients
from torch.nn.modules._functions import SyncBatchNorm


def gathered(x, means, rstds, running_mean, running_var, momentum, eps, counts):
    """Stands in for the one step that is not ours, which PyTorch has only for GPUs."""
    shares = (counts / counts.sum())[:, None]
    mean = (means * shares).sum(0)
    return mean, ((rstds**-2 + (means - mean) ** 2) * shares).sum(0).rsqrt()


if not ON_GPU:
    torch.batch_norm_gather_stats_with_counts = gathered
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
own = slice(0, 2) if rank == 0 else slice(2, None)


def synchronised(x, weight, bias):
    running = torch.ones(2, 8, device=DEVICE)  # without them, stock refuses a 16-bit input
    return SyncBatchNorm.apply(x, weight, bias, *running, 1e-5, 0.1, dist.group.WORLD, ranks)


def whole(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, True)


torch.manual_seed(0)
for layout, dtype in (("first", torch.float32), ("last", torch.bfloat16)):
    x, grad = (randn(5, 8, 3, 4, dtype=dtype, layout=layout) for _ in range(2))
    parameters = [randn(8), randn(8)]
    with only_ours() as trace:
        y, dx, *others = with_gradients(synchronised, [x[own], *parameters], grad[own])
    assert [call.family for call in trace.calls].count("norm") == 4
    answers = with_gradients(whole, map(exact, (x, *parameters)), exact(grad))
    for partial in others:
        dist.all_reduce(partial)
    for result, answer in zip(
        (y, dx, *others), (answers[0][own], answers[1][own], *answers[2:]), strict=True
    ):
        assert_right(result, answer)
    assert y.stride() == dx.stride() == x[own].stride()
print("right")
