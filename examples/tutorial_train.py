"""Ordinary DistributedDataParallel training with a common fault, for docs/tutorial.md.

The last rank's data lies on slow storage, and the loader reads it in the training process.
"""

import argparse
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

WIDTH, BATCH = 512, 256


class Shard(Dataset[torch.Tensor]):
    def __init__(self, batches: int, read_s: float) -> None:
        self.batches, self.read_s = batches, read_s

    def __len__(self) -> int:
        return self.batches

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(self.read_s)  # Stands for the storage.
        return torch.rand(BATCH, WIDTH)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small network with DDP.")
    parser.add_argument("--workers", type=int, default=0, help="the loader's num_workers")
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    is_last = dist.get_rank() == dist.get_world_size() - 1
    shard = Shard(batches=1000, read_s=0.15 if is_last else 0)
    loader = DataLoader(shard, batch_size=None, num_workers=arguments.workers)
    layers = [module for _ in range(12) for module in (nn.Linear(WIDTH, WIDTH), nn.GELU())]
    model = DistributedDataParallel(nn.Sequential(*layers), bucket_cap_mb=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    for inputs in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs).backward()
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
