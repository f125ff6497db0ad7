"""Ordinary DistributedDataParallel training, for a recorder to capture: `ddp.py cpu|cuda`."""

import os
import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from reference_workloads.runtime import label
from tests.workloads.ranks import join_ranks


def train(device):
    # Without CUDA, Nsight Systems sees only such ranges.
    is_blind = device.type == "cpu" and os.environ.get("OVERLAPTRACE_PROFILER") == "nsight"
    marked = label if is_blind else nullcontext
    width, batch = (1024, 4096) if device.type == "cuda" else (512, 32)
    layers = [module for _ in range(4) for module in (nn.Linear(width, width), nn.GELU())]
    model = DistributedDataParallel(nn.Sequential(*layers).to(device), bucket_cap_mb=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    inputs = torch.randn(batch, width, device=device)
    for _ in range(20):
        optimizer.zero_grad()
        with marked("compute:model"):
            loss = nn.functional.mse_loss(model(inputs), inputs)
            loss.backward()
        total = loss.detach()
        with marked("comm:all_reduce"):
            dist.all_reduce(total)
        optimizer.step()
    total.item()


if __name__ == "__main__":
    train(join_ranks(sys.argv[1], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])))
    dist.destroy_process_group()
