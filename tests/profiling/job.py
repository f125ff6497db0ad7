"""A user's script for `record`: `job.py STEPS [HABIT]...`."""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress

import nvtx
import torch
import torch.distributed as dist


def train(steps, habits):
    if "distributed" in habits:
        rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
        dist.init_process_group("gloo", rank=rank, world_size=2)
    weights = [torch.zeros(4, requires_grad=True) for _ in range(2)]
    optimizers = [torch.optim.SGD([weight], lr=0.1) for weight in weights]
    for step in range(steps):
        with nvtx.annotate("compute:gemm"):
            (weights[0] @ weights[1]).backward()
        if dist.is_initialized():
            with nvtx.annotate("comm:all_reduce bytes=16 group_size=2"):
                dist.all_reduce(weights[0].grad)
        for optimizer in optimizers:
            optimizer.step()
        if "dies" in habits and step == 2:
            os.kill(os.getpid(), signal.SIGKILL)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def serve():
    """Work without steps, until Ctrl-C."""
    with suppress(KeyboardInterrupt):
        while True:
            torch.ones(64, 64) @ torch.ones(64, 64)
            time.sleep(0.01)


def main(steps, habits):
    print("out", sys.stdin.read() if "reads" in habits else "", end="")
    print("err", file=sys.stderr)
    if "serves" in habits:
        serve()
    elif "profiles" in habits:
        with torch.profiler.profile() as profile:
            train(steps, habits)
        assert profile.events()
    elif "captures" in habits:
        import overlaptrace

        with overlaptrace.capture("ignored") as capture:
            for _ in range(steps):
                train(2, ())
                capture.step()
    elif "forks" in habits:
        child = multiprocessing.get_context("fork").Process(target=train, args=(steps, ()))
        child.start()
        child.join()
    elif steps:
        train(steps, habits)
    sys.exit(7 if "fails" in habits else 0)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
