"""Ordinary training on a 2D mesh, FSDP2 by tensor parallelism, which knows nothing of overlaptrace.

Neighbouring ranks split each layer between them, and the pairs shard the weights. When one rank's
data loader is slow, its pair waits for it first, and then everyone does.

    overlaptrace record --out runs/slow -- \\
        torchrun --nproc-per-node 4 mesh_train.py --slow-loader-ms 200
    overlaptrace explain runs/slow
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
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, Dataset

WIDTH, BATCH, TP = 256, 256, 2


class Batches(Dataset[torch.Tensor]):
    def __init__(self, count: int, read_ms: float) -> None:
        self.batches, self.read_ms = torch.randn(count, BATCH, WIDTH), read_ms

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> torch.Tensor:
        if self.read_ms:  # Even sleep(0) gives up the core, which ranks may share.
            time.sleep(self.read_ms / 1000)  # Stands for slow storage.
        return self.batches[index]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs + self.down(nn.functional.gelu(self.up(inputs)))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small network with FSDP2 and TP.")
    parser.add_argument("--slow-loader-ms", type=float, default=0, help="on the last rank")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--cuda", action="store_true", help="use NCCL and a GPU for each rank")
    arguments = parser.parse_args()

    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if arguments.cuda else "cpu")
    if arguments.cuda:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if arguments.cuda else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh(device.type, (ranks // TP, TP), mesh_dim_names=("dp", "tp"))

    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(3))).to(device)
    for block in model:
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        fully_shard(block, mesh=mesh["dp"])
    # A CPU has no second stream, so a gather can run beside compute only as an asynchronous call.
    fully_shard(model, mesh=mesh["dp"])._set_unshard_async_op(True)
    for block, following in pairwise(model):
        block.set_modules_to_forward_prefetch([following])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    torch.manual_seed(mesh["dp"].get_local_rank())  # The ranks of a pair read the same data.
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
