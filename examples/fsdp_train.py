"""Ordinary FSDP2 training, which knows nothing of overlaptrace.

Each layer's weights are gathered just before it runs. With prefetching, that gather travels while
the layer before it computes. Without, compute waits for every gather.

    overlaptrace record --out runs/late -- torchrun --nproc-per-node 2 fsdp_train.py --no-prefetch
    overlaptrace explain runs/late
"""

import argparse
import os
import time
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, Dataset

WIDTH, BATCH = 512, 256


class Batches(Dataset[torch.Tensor]):
    def __init__(self, count: int, read_ms: float) -> None:
        self.batches, self.read_ms = torch.randn(count, BATCH, WIDTH), read_ms

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> torch.Tensor:
        if self.read_ms:  # Even sleep(0) gives up the core, which ranks may share.
            time.sleep(self.read_ms / 1000)  # Stands for slow storage.
        return self.batches[index]


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small network with FSDP2.")
    parser.add_argument("--no-prefetch", action="store_true")
    parser.add_argument("--slow-loader-ms", type=float, default=0, help="on the last rank")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--cuda", action="store_true", help="use NCCL and a GPU for each rank")
    arguments = parser.parse_args()

    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if arguments.cuda else "cpu")
    if arguments.cuda:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if arguments.cuda else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh(device.type, (ranks,), mesh_dim_names=("dp",))

    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(8))
    ).to(device)
    layers = [fully_shard(layer, mesh=mesh) for layer in model]
    # A CPU has no second stream, so a gather can run beside compute only as an asynchronous call.
    fully_shard(model, mesh=mesh)._set_unshard_async_op(True)
    if arguments.no_prefetch:
        for layer in layers:
            layer.set_modules_to_backward_prefetch([layer])  # The default is the layer before.
    else:
        for layer, following in pairwise(layers):
            layer.set_modules_to_forward_prefetch([following])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    torch.manual_seed(rank)
    batches = Batches(arguments.steps, arguments.slow_loader_ms if rank == ranks - 1 else 0)
    for step, batch in enumerate(DataLoader(batches, batch_size=None)):
        inputs = batch.to(device)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), inputs)
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 5 == 4:
            print(f"step {step + 1}: loss {loss.item():.4f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
