"""A DDP job whose lines of interest end in a tag, by which its test finds their numbers."""

import os
import sys
import threading

import torch
import torch.distributed as dist
from torch import nn


class SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        dist.reduce(gradient.clone(), 0)  # own backward
        return gradient


class Mlp(nn.Module):
    def __init__(self, gathers):
        super().__init__()
        self.gathers = gathers
        self.up = nn.Linear(8, 8)

    def forward(self, x):
        x = self.up(x)  # linear
        if self.gathers:
            x = SumGradients.apply(x)
            parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
            dist.all_gather(parts, x.detach())  # gather
        return x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.ModuleDict({"mlp": Mlp(at == 1)}) for at in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer.mlp(x)
        return x


def elsewhere():
    torch.eye(2)  # other thread


def is_traced_after_a_fork():
    if (child := os.fork()) == 0:
        os._exit(sys.getprofile() is not None)
    return os.waitpid(child, 0)[1] != 0


def main():
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for _ in range(8):
        loss = model(torch.ones(4, 8)).sum()
        loss.backward()
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()
        assert not is_traced_after_a_fork()
        if loss.detach():  # conversion
            optimizer.step()
    assert "__bool__" not in vars(torch.Tensor)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
