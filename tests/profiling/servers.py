"""An idle launcher of two ranks that serve for ever, each beside an idle twin of the same rank."""

import multiprocessing
import os
import time

import torch


def serve(rank, *, works):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    while works:
        with torch.profiler.record_function(f"request on rank {rank}"):
            torch.ones(512, 512) @ torch.ones(512, 512)
    time.sleep(600)


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    for works in (True, False):
        for rank in range(2):
            fork.Process(target=serve, args=(rank,), kwargs={"works": works}).start()
