"""Trains a small network to tell stripes apart, and prints its losses. It knows only PyTorch.

torchrun tests/support/train_shapes.py STEPS ddp fsdp2
"""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.SiLU(),
        nn.Conv2d(8, 8, 3, 2, 1),
        nn.GroupNorm(2, 8),
        nn.SiLU(),
        nn.Flatten(),
        nn.Linear(8 * 3 * 3, 2),
    ).to(DEVICE)


def batches(count, rank):
    """Noisy stripes, across or down."""
    generator = torch.Generator().manual_seed(rank)
    for _ in range(count):
        labels, phases = torch.arange(4) % 2, 6 * torch.rand(4, 1, 1, generator=generator)
        across = (2 * torch.arange(6) + phases).sin().expand(4, 6, 6)
        images = torch.where(labels.view(4, 1, 1) == 1, across, across.mT)
        images = images + 0.3 * torch.randn(images.shape, generator=generator)
        yield images.unsqueeze(1).to(DEVICE), labels.to(DEVICE)


def train(model, steps, rank=0):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5), []
    for images, labels in batches(steps, rank):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def distributed(way):
    if way == "ddp":
        return nn.parallel.DistributedDataParallel(network())
    from torch.distributed.fsdp import fully_shard

    model, mesh = network(), dist.init_device_mesh(DEVICE, (dist.get_world_size(),))
    for module in (model[0], model[3], model):
        fully_shard(module, mesh=mesh)
    return model


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    rank = int(os.environ["RANK"])
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    found = {way: train(distributed(way), int(sys.argv[1]), rank) for way in sys.argv[2:]}
    print(json.dumps([rank, found]) + "\n", end="", flush=True)
    dist.destroy_process_group()
