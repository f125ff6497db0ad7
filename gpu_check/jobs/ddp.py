"""Ordinary DistributedDataParallel training, for a recorder to capture from outside."""

import os
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gpu_check.jobs.job import Job
from reference_workloads.runtime import label

_STEPS = 20


def main(job: Job) -> str:
    def marked(name: str) -> AbstractContextManager[None]:
        # Without CUDA, Nsight Systems sees only such ranges.
        blind = not job.on_gpu and os.environ.get("OVERLAPTRACE_PROFILER") == "nsight"
        return label(name) if blind else nullcontext()

    # On a CPU, a step must be long beside the waking of gloo's threads, or `predict` refuses it.
    width, batch = (1024, 4096) if job.on_gpu else (512, 512)
    with job.process_group():
        layers = [module for _ in range(4) for module in (nn.Linear(width, width), nn.GELU())]
        model = DistributedDataParallel(nn.Sequential(*layers).to(job.device), bucket_cap_mb=1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        inputs = torch.randn(batch, width, device=job.device)
        for _ in range(_STEPS):
            optimizer.zero_grad()
            with marked("compute:model"):
                loss = nn.functional.mse_loss(model(inputs), inputs)
                loss.backward()
            total = loss.detach()
            with marked("comm:all_reduce"):
                dist.all_reduce(total)
            optimizer.step()
    return f"DDP, ranks: {job.ranks}"
